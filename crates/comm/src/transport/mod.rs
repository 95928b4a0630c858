//! Transports, and the interface of those that move host arrays.
//!
//! To add a host transport, implement [`HostTransport`] and [`Connection`] in a new module, and
//! list it in [`selection`]. Every collective then runs over its point-to-point messages; the
//! methods with defaults are optional. Device transports have their own interface in [`gpu`].

mod backlog;
mod byte_transport;
pub mod gpu;
pub(crate) mod host;
mod inter_node;
mod link;
pub(crate) mod mailbox;
mod mpi;
mod progress;
mod segment;
pub(crate) mod selection;
mod shm;
#[cfg(test)]
pub(crate) mod test_transport;

use std::sync::Arc;

use hetu_control::{
    AllToAllvArgs, CollectiveArgs, Direction, Group, OpDescriptor, P2pOp, TagSpace, WaitPolicy,
};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::os::doorbell::Doorbell;

use crate::block_list::BlockListArgs;
use crate::topology::HostTopology;

/// Moves host arrays between this rank and some of its peers in one group.
pub trait HostTransport: Send + Sync {
    type Connection<'a>: Connection
    where
        Self: Sized + 'a;

    /// Collective over `group`. Returns `None` if the transport is unavailable or not needed.
    /// A transport that fails to share memory within a node splits that node in `topology`.
    fn create(group: &Arc<Group>, topology: &mut HostTopology) -> Result<Option<Self>>
    where
        Self: Sized;

    /// Whether the transport connects only ranks of one node.
    fn is_intra_node() -> bool
    where
        Self: Sized,
    {
        false
    }

    /// The name in log messages.
    fn name(&self) -> &'static str;

    /// Both ends must give the same result, because each selects its transport independently.
    fn can_reach(&self, peer: usize) -> bool;

    /// Locks `endpoint` until the result is dropped. `has_receives` tells whether the caller also
    /// waits for receives, in which case buffering a send gains little.
    fn connect(&self, endpoint: Endpoint, has_receives: bool) -> Result<Self::Connection<'_>>
    where
        Self: Sized;

    /// How waits should use the CPU, if the transport has a preference.
    fn get_wait_policy(&self) -> Option<WaitPolicy> {
        None
    }

    /// A doorbell that rings whenever a connection can make progress. Without one, waits poll.
    fn get_doorbell(&self) -> Option<&Doorbell> {
        None
    }

    /// Collectives that are faster than the algorithms over point-to-point messages.
    fn get_native_collectives(&self) -> Option<&dyn NativeCollectives> {
        None
    }

    /// Direct access to the memory of the ranks that the transport reaches.
    fn get_remote_memory(&self) -> Option<&dyn RemoteMemory> {
        None
    }

    /// Whether a watchdog thread must call [`Self::make_background_progress`]. Equal on all ranks.
    fn needs_background_progress(&self) -> bool {
        false
    }

    /// Advances the buffered sends without blocking. A later call reports any error.
    fn make_background_progress(&self) {}

    /// Waits for the buffered sends that need this process to stay alive.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a live peer has yet to read a buffered send, so that the transport must not drop.
    fn has_unreceived_messages(&self) -> bool {
        false
    }
}

/// One direction to one peer in one tag space. Its messages are delivered in order.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub tag_space: TagSpace,
    pub direction: Direction,
    /// The peer's rank in the group.
    pub peer: usize,
}

impl Endpoint {
    /// The number of endpoints of one rank in a group of `size` ranks.
    fn count(size: usize) -> usize {
        4 * size
    }

    /// An index below [`Self::count`].
    fn get_index(self, size: usize) -> usize {
        (self.tag_space as usize * 2 + self.direction as usize) * size + self.peer
    }
}

/// Exclusive use of an [`Endpoint`]. Dropping it aborts an incomplete operation, after which the
/// transport must not access that operation's buffer.
pub trait Connection {
    /// Advances `op` without blocking. The caller passes the same `op` until it is complete.
    ///
    /// A receive fails, and writes nothing, if the sender's descriptor differs from its own.
    /// `is_stalled` tells that the peer is late, so that a send should be buffered if possible.
    fn make_progress(&mut self, op: &P2pOp, is_stalled: bool) -> Result<Progress>;

    /// Between receives: returns the descriptor of the next message, if it has begun to arrive.
    fn peek_descriptor(&mut self) -> Result<Option<OpDescriptor>>;
}

/// Returns a mismatch error unless `receive` expects the descriptor that its peer has sent.
#[inline]
fn check_received_descriptor(group: &Group, sent: OpDescriptor, receive: &P2pOp) -> Result<()> {
    if sent == receive.descriptor {
        return Ok(());
    }
    Err(group.create_p2p_mismatch_error((receive.peer, sent), (group.rank(), receive.descriptor)))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// Nothing has changed.
    Blocked,
    /// The operation has advanced, but is not complete.
    Partial,
    Complete,
}

impl Progress {
    /// The result of a step that was not blocked.
    #[inline]
    pub fn from_completion(is_complete: bool) -> Self {
        if is_complete { Self::Complete } else { Self::Partial }
    }
}

/// Collectives among [`Self::ranks`]. Each fails on all ranks if their descriptors differ.
pub trait NativeCollectives {
    /// The participating ranks of the group, in ascending order. A root is an index in this list.
    fn ranks(&self) -> &[usize];

    fn run_collective(&self, args: &CollectiveArgs) -> Result<()>;

    /// No output of `args` overlaps another array, except in place.
    fn run_block_list(&self, args: BlockListArgs) -> Result<()> {
        args.run_packed(|args| self.run_collective(args))
    }

    /// A barrier that also compares the ranks' descriptors.
    fn compare_descriptors(&self, descriptor: OpDescriptor) -> Result<()>;

    /// Whether [`Self::run_collective`] accepts an all-to-all whose input is its output.
    fn supports_in_place_all_to_all(&self) -> bool {
        false
    }

    /// Reduces each `[input, output]` pair. Returns false, on all ranks and with nothing written,
    /// if the caller must fall back to another algorithm.
    fn try_all_reduce_coalesced(
        &self,
        _descriptor: OpDescriptor,
        _pairs: &[[Span; 2]],
    ) -> Result<bool> {
        Ok(false)
    }

    /// Returns false as [`Self::try_all_reduce_coalesced`] does.
    fn try_all_to_allv(&self, _args: &AllToAllvArgs) -> Result<bool> {
        Ok(false)
    }
}

/// What peers do with the buffers of an RMA epoch.
#[derive(Clone, Copy, PartialEq)]
pub enum RmaAccess {
    /// A buffer that cannot be exported is replaced by a copy.
    Read,
    /// A buffer that cannot be exported cancels the epoch on all ranks.
    Write,
}

/// Identifies an exported host buffer to its transport, for example by offset and length.
pub type BufferHandle = [usize; 2];

/// Remote memory access (RMA). During an *epoch*, ranks access each other's buffers directly.
pub trait RemoteMemory {
    /// Returns `None` if peers cannot map `buffer`.
    fn export_buffer(&self, buffer: Span) -> Option<BufferHandle>;

    /// Collective. Publishes `table`, runs `body`, and waits until all ranks have run theirs.
    /// Returns false without running `body` if any rank gives no table or one that is too large.
    /// Peers have `access` to `exposed_buffers`, which a failed epoch protects from late accesses.
    fn run_epoch(
        &self,
        descriptor: OpDescriptor,
        table: Option<&[u8]>,
        exposed_buffers: &[Span],
        access: RmaAccess,
        body: &mut dyn FnMut(&mut dyn RmaEpoch) -> Result<()>,
    ) -> Result<bool>;
}

/// The tables and buffers of all ranks, which are valid for `'a`.
pub trait RmaEpoch<'a> {
    /// Host memory that starts with the table that `rank` has published.
    fn get_table(&self, rank: usize) -> Span<'a>;

    /// Maps the buffer that `rank` has exported as `handle`.
    fn map_buffer(&mut self, rank: usize, handle: BufferHandle) -> Result<Span<'a>>;
}
