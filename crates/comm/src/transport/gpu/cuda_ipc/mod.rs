//! The transport between ranks that share a physical device, which NCCL rejects by default.
//!
//! Processes on one GPU are time-sliced, so one rank launches the whole operation: the last to
//! post it. Each rank writes the IPC descriptors of its buffers to the command ring, and queues a
//! store to its `ready` flag and a wait for its `done` flag. The last rank queues a wait for every
//! `ready`, the fused kernel, and a store to every `done`. So a host thread waits for a peer only
//! when a queue is full, and no background thread launches GPU work.
//!
//! A *local rank* is an index among the ranks of the device. A *participant* is an index among the
//! ranks of one operation: the local rank in a collective, and the sender or receiver in a message.

mod backlog;
mod capture;
mod captured_ops;
mod cleanup;
mod command_ring;
mod completion;
mod deferred_launch;
mod entries;
mod export_table;
mod freed_log;
pub mod fused;
mod import_cache;
mod ipc_cache;
mod launch;
mod monitor;
mod p2p;
mod pending;
mod replay_slot;
mod request;
mod transport;
mod virtual_exports;
mod virtual_imports;

use std::sync::Arc;

use hetu_control::{CollectiveArgs, Group, TagSpace};
use hetu_core::Result;
use hetu_core::device::{Gpu, Stream};
use hetu_core::memory::Span;
use hetu_core::os::lock;
pub use transport::CudaIpcTransport;

use self::command_ring::{QueueId, SENDER};
use super::interface::{DeviceTransport, ExchangeOptions, P2pBatch, PendingP2p};
use super::peer_memory::{IpcDescriptor, PeerMapping, PeerMemory};
use super::replay::ReplayPeers;
use super::topology::DeviceTopology;

impl CudaIpcTransport {
    /// Collective over `group`. Returns `None` if no other rank is on this rank's device.
    pub fn new(group: &Arc<Group>, gpu: Gpu, topology: &DeviceTopology) -> Result<Option<Self>> {
        let transport = Self::connect(group, gpu, topology.get_ranks_on_same_device(group.rank()))?;
        transport.iter().try_for_each(Self::spawn_cleanup_thread)?;
        Ok(transport)
    }
}

impl DeviceTransport for CudaIpcTransport {
    fn name(&self) -> &'static str {
        "the fused kernel"
    }

    fn can_reach(&self, peer: usize) -> bool {
        self.find_local_rank(peer).is_some()
    }

    fn try_run_collective(&self, args: &CollectiveArgs, stream: Stream) -> Result<bool> {
        if !self.covers_group() {
            return Ok(false);
        }
        self.queue_collective(args, stream).map(|()| true)
    }

    fn start_p2p(
        &self,
        options: ExchangeOptions,
        batches: &[P2pBatch],
    ) -> Result<Option<Box<dyn PendingP2p>>> {
        p2p::start_batches(options, batches).map(Some)
    }

    fn probe_message(&self, peer: usize) -> Option<bool> {
        let (sender, receiver) = (self.find_local_rank(peer)?, self.local_rank);
        let queue = QueueId::Messages { tag_space: TagSpace::P2p, sender, receiver };
        Some(self.ring.has_posted(lock(&self.pending).get_next_slot(queue), SENDER))
    }

    fn blocks_stream(&self) -> bool {
        false
    }

    fn poll_work(&self) -> Result<bool> {
        self.poll_pending_ops(false)
    }

    fn poll_buffered_sends(&self) -> Result<bool> {
        Ok(self.poll_pending_ops(true)? & self.poll_replayed_sends()?)
    }

    fn poll_replays(&self, _peers: &[ReplayPeers]) -> Result<Vec<usize>> {
        let local_ranks = lock(&self.captured_ops).list_missing_ranks();
        Ok(local_ranks.into_iter().map(|local_rank| self.group_ranks[local_rank]).collect())
    }

    fn notify_idle(&self) {
        self.wake_cleanup_thread();
    }

    fn has_unfinished_work(&self) -> bool {
        let mut pending = lock(&self.pending);
        pending.retire_completed();
        pending.has_unbuffered_ops()
    }

    fn get_peer_memory(&self) -> Option<&dyn PeerMemory> {
        self.covers_group().then_some(self)
    }

    fn release_streams(&self) {
        self.abort_pending_ops();
    }

    fn close(&self) {
        self.shut_down();
    }
}

impl PeerMemory for CudaIpcTransport {
    fn export_buffer(&self, buffer: Span) -> Result<Option<IpcDescriptor>> {
        let mut state = lock(&self.state);
        self.reclaim_before_post(&mut state);
        state.ipc_cache.export_buffer(buffer)
    }

    unsafe fn import_buffer<'a>(
        &self,
        rank: usize,
        descriptor: &IpcDescriptor,
        mappings: &mut Vec<Arc<dyn PeerMapping>>,
    ) -> Result<Span<'a>> {
        // SAFETY: the buffer and `mappings` outlive the result, as this method requires too.
        // `rank` is a local rank, because `get_peer_memory` requires `covers_group`.
        unsafe { self.import_with_retry(&mut lock(&self.state), rank, descriptor, mappings) }
    }
}
