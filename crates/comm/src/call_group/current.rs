//! This thread's open call group. Between its start and its end, calls are validated and deferred.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use hetu_control::{AllToAllvArgs, CollectiveArgs, OpDescriptor, P2pOp};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::trace::TraceRange;

use super::{CallGroup, CopyDirection, Operation, StagedView, exchange_p2p};
use crate::block_list;
use crate::communicator::Communicator;
use crate::request::{Request, has_pending_requests, has_started_requests};

#[derive(Default)]
struct OpenGroup {
    nesting_depth: usize,
    calls: CallGroup<'static>,
    retained_objects: Vec<Arc<dyn Any>>,
}

thread_local! {
    static OPEN_GROUP: RefCell<Option<Box<OpenGroup>>> = const { RefCell::new(None) };
}

/// Opens a group, or adds a level of nesting to the open one.
pub fn start_group() {
    OPEN_GROUP.with_borrow_mut(|group| group.get_or_insert_default().nesting_depth += 1);
}

/// Ends one level of nesting. The outermost end runs the calls.
pub fn end_group() -> Result<()> {
    let mut group = OPEN_GROUP.take().ok_or_else(|| error!(Invalid, "no group was started"))?;
    group.nesting_depth -= 1;
    if group.nesting_depth > 0 {
        OPEN_GROUP.set(Some(group));
        return Ok(());
    }
    let _trace_range = TraceRange::begin(&"call group");
    if has_pending_requests() {
        group.calls.wait_for_dependencies()?;
    }
    if has_started_requests() {
        group.calls.copy_views(CopyDirection::ToBuffer)?;
    }
    group.calls.run()
}

/// Ends the group, which must be the outermost one, and starts its calls as one request.
pub fn end_group_async() -> Result<Arc<Request>> {
    update_group(|OpenGroup { nesting_depth, .. }| {
        ensure!(
            *nesting_depth == 1,
            "{nesting_depth} groups are open, but only the outermost can end asynchronously"
        );
        Ok(())
    })?;
    OPEN_GROUP.take().expect("a group is open").calls.start_request()
}

/// Discards the deferred calls, at every level of nesting.
pub fn cancel_group() {
    OPEN_GROUP.take();
}

#[inline]
pub fn is_group_open() -> bool {
    OPEN_GROUP.try_with(|group| group.borrow().is_some()).unwrap_or(false)
}

fn update_group(update: impl FnOnce(&mut OpenGroup) -> Result<()>) -> Result<()> {
    OPEN_GROUP.with_borrow_mut(|group| {
        update(group.as_deref_mut().ok_or_else(|| error!(Invalid, "no group was started"))?)
    })
}

/// Keeps `object` alive until the open group, if there is one, has ended.
pub fn retain_object(object: Arc<dyn Any>) {
    OPEN_GROUP
        .with_borrow_mut(|group| group.as_mut().map(|group| group.retained_objects.push(object)));
}

/// Registers the strided array whose contiguous copy is at `buffer_address`.
pub fn add_view(buffer_address: usize, view: StagedView) -> Result<()> {
    update_group(|group| {
        group.calls.add_view(buffer_address, view);
        Ok(())
    })
}

/// [`submit_operation`] for the hot path.
#[inline]
pub fn submit_collective(comm: &Arc<Communicator>, args: CollectiveArgs<'static>) -> Result<()> {
    #[cold]
    fn submit_indirectly(comm: &Arc<Communicator>, args: &CollectiveArgs<'static>) -> Result<()> {
        submit_operation(comm, Operation::Collective(*args))
    }
    if can_run_directly() { comm.run_collective(&args) } else { submit_indirectly(comm, &args) }
}

#[inline(always)]
fn can_run_directly() -> bool {
    !is_group_open() && !has_pending_requests()
}

/// Defers a call if a group is open, and otherwise runs it after the requests that it depends on.
#[inline]
pub fn submit_operation(comm: &Arc<Communicator>, operation: Operation<'static>) -> Result<()> {
    if is_group_open() {
        return update_group(|group| group.calls.add_call(comm, operation));
    }
    if has_pending_requests() {
        wait_for_dependencies(|group| group.add_call(comm, operation.clone()))?;
    }
    match operation {
        // Its inputs are scaled before the communicator sees them.
        Operation::ScaledSum(..) => operation.validate(comm)?.run(comm),
        _ => operation.run(comm),
    }
}

#[cold]
fn wait_for_dependencies(
    add_calls: impl FnOnce(&mut CallGroup<'static>) -> Result<()>,
) -> Result<()> {
    let mut group = CallGroup::default();
    add_calls(&mut group).and_then(|()| group.wait_for_dependencies())
}

/// [`submit_operation`] that copies the counts only if the call is deferred.
pub fn submit_all_to_allv(comm: &Arc<Communicator>, args: &AllToAllvArgs<'static>) -> Result<()> {
    if can_run_directly() {
        return comm.all_to_allv(args);
    }
    let operation = Operation::AllToAllv {
        descriptor: args.descriptor,
        buffers: [args.input, args.output],
        counts: [args.send_counts.to_vec(), args.recv_counts.to_vec()],
        stream: args.stream,
    };
    submit_operation(comm, operation)
}

/// [`submit_operation`] for a host collective whose `blocks`, one for each rank, are separate arrays.
/// `buffer` is the rank's other buffer. Each array has the block size of `descriptor`.
pub fn submit_block_list(
    comm: &Arc<Communicator>,
    descriptor: OpDescriptor,
    buffer: Span<'static>,
    blocks: Vec<Span<'static>>,
) -> Result<()> {
    let base =
        block_list::create_base_args(descriptor, buffer, &blocks, (comm.rank(), comm.size()))?;
    submit_operation(comm, Operation::BlockList(base, blocks))
}

/// Defers `ops` if a group is open, and otherwise runs them as a group of their own.
#[inline]
pub fn submit_p2p(comm: &Arc<Communicator>, ops: &[P2pOp<'static>]) -> Result<()> {
    if is_group_open() {
        return update_group(|group| group.calls.add_p2p_ops(comm, ops));
    }
    if has_pending_requests() {
        wait_for_dependencies(|group| group.add_p2p_ops(comm, ops))?;
    }
    exchange_p2p(comm, ops)
}
