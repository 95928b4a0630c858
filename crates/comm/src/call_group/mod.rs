//! Call groups, as in `ncclGroupStart`, which may span communicators. The results are those of the
//! calls in program order, but sends and receives progress concurrently and so cannot deadlock.

mod asynchronous;
pub mod current;
mod custom;
mod execution;
mod host_messages;
mod operation;
mod plan;
mod schedule;

use std::collections::BTreeMap;
use std::sync::Arc;

use hetu_control::{ANY_SOURCE, P2pOp};
use hetu_core::device::Stream;
use hetu_core::memory::Span;
use hetu_core::trace::TraceRange;
use hetu_core::{Error, ErrorKind, Result};

pub use self::custom::{CustomCall, CustomCallKind};
pub use self::operation::Operation;
use self::plan::Plan;
use crate::communicator::Communicator;
use crate::region::Region;

#[derive(Clone, Copy, PartialEq)]
pub enum CopyDirection {
    ToBuffer,
    ToView,
}

/// Copies between an array and its buffer, on the stream of the call.
pub type ViewCopy = Box<dyn Fn(CopyDirection, Option<Stream>) -> Result<()> + Send>;

/// A strided array for which a call of the group was given a contiguous copy.
pub struct StagedView {
    pub buffer_bytes: usize,
    pub region: Region,
    pub copy: ViewCopy,
    /// Whether `copy` calls the program, which needs the thread and the stream of its call.
    pub has_callback: bool,
}

#[derive(Default)]
struct CallGroup<'a> {
    calls: Vec<(Arc<Communicator>, Operation<'a>)>,
    /// By the address of their buffers.
    views: BTreeMap<usize, StagedView>,
}

impl<'a> CallGroup<'a> {
    /// Validates a call and appends it.
    fn add_call(&mut self, comm: &Arc<Communicator>, operation: Operation<'a>) -> Result<()> {
        self.calls.push((comm.clone(), operation.validate(comm)?));
        Ok(())
    }

    /// Appends all of `ops`, or none if one is invalid.
    fn add_p2p_ops(&mut self, comm: &Arc<Communicator>, ops: &[P2pOp<'a>]) -> Result<()> {
        let call_count = self.calls.len();
        let mut operations = ops.iter().copied().map(Operation::P2p);
        let result = operations.try_for_each(|operation| self.add_call(comm, operation));
        result.inspect_err(|_| self.calls.truncate(call_count))
    }

    fn add_view(&mut self, buffer_address: usize, view: StagedView) {
        self.views.insert(buffer_address, view);
    }

    fn find_view(&self, span: Span) -> Option<&StagedView> {
        let (&address, view) = self.views.range(..=span.address()).next_back()?;
        (span.address() < address + view.buffer_bytes).then_some(view)
    }

    /// Copies the views of `operation` to their buffers, or its results from them.
    fn copy_call_views(&self, operation: &Operation, direction: CopyDirection) -> Result<()> {
        (operation.get_accesses().into_iter())
            .filter(|access| access.is_write || direction == CopyDirection::ToBuffer)
            .filter_map(|access| self.find_view(access.span))
            .try_for_each(|view| (view.copy)(direction, operation.get_stream()))
    }

    /// The program's memory that `span` stands for.
    fn get_region(&self, span: Span) -> Region {
        self.find_view(span).map_or_else(|| Region::from(span), |view| view.region.clone())
    }

    /// Queues the calls on GPU arrays and completes those on host arrays. If the group is invalid,
    /// nothing is written. Any later error aborts all of its communicators.
    fn run(&self) -> Result<()> {
        self.run_with_hook(&|| {})
    }

    /// Calls `on_issued` when the collectives have run and all messages are posted.
    fn run_with_hook(&self, on_issued: &dyn Fn()) -> Result<()> {
        let plan = Plan::new(self)?;
        execution::run_plan(&plan, on_issued).map_err(|cause| {
            let cause = match cause.kind {
                ErrorKind::Invalid => Error::new(ErrorKind::System, cause),
                _ => cause,
            };
            plan.iter_communicators().fold(cause, |cause, comm| comm.abort(cause))
        })
    }
}

/// Runs `ops` as a group of their own.
#[inline]
pub fn exchange_p2p(comm: &Arc<Communicator>, ops: &[P2pOp]) -> Result<()> {
    let _trace_range = TraceRange::begin(&std::fmt::from_fn(|f| match ops {
        [op @ P2pOp { peer: ANY_SOURCE, .. }] => write!(f, "{op}, any source"),
        [op] => write!(f, "{op}, peer {}", op.peer),
        _ => f.write_str("grouped messages"),
    }));
    if can_skip_planning(comm, ops) {
        comm.check_usable()?;
        return comm.mailbox().exchange_messages(ops).map_err(|cause| comm.abort(cause));
    }
    let mut group = CallGroup::default();
    group.add_p2p_ops(comm, ops).and_then(|()| group.run())
}

/// Whether `ops` are one or two independent host operations on one node, which need no plan.
#[inline]
fn can_skip_planning(comm: &Communicator, ops: &[P2pOp]) -> bool {
    let is_host_op_to_peer =
        |op: &P2pOp| op.stream.is_none() && op.peer < comm.size() && op.peer != comm.rank();
    comm.host_router().is_single_node()
        && match ops {
            [op] => is_host_op_to_peer(op),
            [first, second] => {
                is_host_op_to_peer(first)
                    && is_host_op_to_peer(second)
                    && !first.buffer.overlaps(second.buffer)
            }
            _ => false,
        }
}
