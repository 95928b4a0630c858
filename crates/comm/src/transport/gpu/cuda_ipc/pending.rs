//! This rank's posted operations that are not known to have completed. It never calls CUDA.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hetu_control::{OpDescriptor, StallMonitor};
use hetu_core::memory::Buffer;

use super::command_ring::{CommandRing, QueueId, Slot};
use super::request::{LaunchMode, Request, iter_awaited_participants};
use crate::transport::gpu::peer_memory::PeerMapping;

/// The limit on the bytes of unreceived buffered sends to one peer.
pub const MAX_BUFFERED_BYTES: usize = 1 << 30;

#[derive(Clone, Copy)]
pub struct PostedOp {
    /// Counts this rank's operations across all queues.
    pub sequence_number: u64,
    pub queue: QueueId,
    pub slot: Slot,
    pub participant: usize,
    pub descriptor: OpDescriptor,
    pub mode: LaunchMode,
}

/// An operation and the resources that it holds.
struct PendingOp {
    op: PostedOp,
    /// The import cache holds another reference to each, so dropping these closes nothing.
    mappings: Vec<Arc<dyn PeerMapping>>,
    send_buffer: Option<Buffer>,
}

/// The operations of one ring queue, oldest first.
#[derive(Default)]
struct QueueState {
    entries: VecDeque<PendingOp>,
    posted_count: u64,
    unbuffered_count: usize,
    buffered_bytes: usize,
    /// Whether the receiver has exited without receiving these buffered sends.
    is_canceled: bool,
}

pub struct PendingOps {
    ring: Arc<CommandRing>,
    local_rank: usize,
    /// By [`CommandRing::get_queue_key`].
    queues: BTreeMap<usize, QueueState>,
    posted_count: u64,
    /// The buffers of completed sends. Freeing takes the allocator's lock, so it happens elsewhere.
    retired_buffers: Vec<Buffer>,
    /// The sequence number of the operation that is being monitored, and its monitor.
    pub stall_monitor: Option<(u64, StallMonitor)>,
}

impl QueueState {
    /// Removes the oldest operations while they have completed with valid results.
    fn retire_completed(
        &mut self,
        ring: &CommandRing,
        local_rank: usize,
        retired_buffers: &mut Vec<Buffer>,
    ) {
        // The gate is read after `done`, so that a skipped operation is never removed.
        let is_complete = |entry: &mut PendingOp| {
            ring.is_done(entry.op.slot, entry.op.participant) && ring.is_gate_open(local_rank)
        };
        while let Some(entry) = self.entries.pop_front_if(is_complete) {
            match entry.send_buffer {
                Some(buffer) => {
                    self.buffered_bytes -= buffer.span().len();
                    retired_buffers.push(buffer);
                }
                None => self.unbuffered_count -= 1,
            }
        }
    }
}

impl PendingOps {
    pub fn new(ring: Arc<CommandRing>, local_rank: usize) -> Self {
        let (queues, retired_buffers) = Default::default();
        Self { ring, local_rank, queues, posted_count: 0, retired_buffers, stall_monitor: None }
    }

    pub fn get_next_slot(&self, queue: QueueId) -> Slot {
        let state = self.queues.get(&self.ring.get_queue_key(queue));
        self.ring.get_slot(queue, state.map_or(0, |state| state.posted_count))
    }

    /// The slot for `request`, or `None` if its queue is at the limit of operations or of bytes.
    pub fn find_free_slot(&mut self, request: &Request) -> Option<Slot> {
        let state = self.queues.entry(self.ring.get_queue_key(request.queue)).or_default();
        state.retire_completed(&self.ring, self.local_rank, &mut self.retired_buffers);
        let added_bytes =
            if request.mode == LaunchMode::Buffered { request.input.len() } else { 0 };
        let has_capacity = state.entries.len() < self.ring.get_depth(request.queue)
            && state.buffered_bytes + added_bytes <= MAX_BUFFERED_BYTES;
        has_capacity.then(|| self.get_next_slot(request.queue))
    }

    pub fn push(&mut self, request: &Request, slot: Slot, send_buffer: Option<Buffer>) {
        let &Request { queue, participant, descriptor, mode, .. } = request;
        let sequence_number = self.posted_count;
        let op = PostedOp { sequence_number, queue, slot, participant, descriptor, mode };
        self.posted_count += 1;
        let state = self.queues.entry(self.ring.get_queue_key(queue)).or_default();
        state.posted_count += 1;
        match &send_buffer {
            Some(buffer) => state.buffered_bytes += buffer.span().len(),
            None => state.unbuffered_count += 1,
        }
        state.entries.push_back(PendingOp { op, mappings: Vec::new(), send_buffer });
    }

    /// Records that this rank launches the operation in `slot`, which uses `mappings`.
    pub fn mark_launched(
        &mut self,
        queue: QueueId,
        slot: Slot,
        mappings: Vec<Arc<dyn PeerMapping>>,
    ) {
        let state = self.queues.get_mut(&self.ring.get_queue_key(queue));
        let entry = state
            .and_then(|state| state.entries.iter_mut().rfind(|entry| entry.op.slot == slot))
            .expect("the operation was pushed");
        entry.mappings = mappings;
        self.ring.get_entry(slot, entry.op.participant).launched.store(slot.generation, SeqCst);
    }

    pub fn retire_completed(&mut self) {
        for state in self.queues.values_mut() {
            state.retire_completed(&self.ring, self.local_rank, &mut self.retired_buffers);
        }
    }

    pub fn take_retired_buffers(&mut self) -> Vec<Buffer> {
        std::mem::take(&mut self.retired_buffers)
    }

    /// Removes every operation, and returns all send buffers. No stream may have work left.
    pub fn take_all_buffers(&mut self) -> Vec<Buffer> {
        let mut buffers = self.take_retired_buffers();
        // The counts stay, so that skipped operations are still reported as unfinished.
        let entries = self.queues.values_mut().flat_map(|state| state.entries.drain(..));
        buffers.extend(entries.filter_map(|entry| entry.send_buffer));
        buffers
    }

    /// Drops the mappings of operations whose kernel has ended, as any participant's `done` shows.
    pub fn drop_unused_mappings(&mut self) {
        for entry in self.queues.values_mut().flat_map(|state| &mut state.entries) {
            let slot = entry.op.slot;
            if slot.participants().any(|participant| self.ring.is_done(slot, participant)) {
                entry.mappings.clear();
            }
        }
    }

    pub fn has_unbuffered_ops(&self) -> bool {
        self.queues.values().any(|state| state.unbuffered_count > 0)
    }

    pub fn get_oldest_op(&self, queue: QueueId) -> Option<PostedOp> {
        Some(self.queues.get(&self.ring.get_queue_key(queue))?.entries.front()?.op)
    }

    /// The oldest operation that a stream may be waiting in. `include_unmatched` adds the buffered
    /// sends whose receive is not posted.
    pub fn find_oldest_op(&self, include_unmatched: bool) -> Option<PostedOp> {
        let candidates =
            self.queues.values().filter(|state| !state.is_canceled).filter_map(|state| {
                let op = state.entries.front()?.op;
                let is_matched = || self.ring.find_launcher(op.slot).is_some();
                (include_unmatched || state.unbuffered_count > 0 || is_matched()).then_some(op)
            });
        candidates.min_by_key(|op| op.sequence_number)
    }

    /// Stops tracking the buffered sends of `queue`, whose receiver has exited.
    pub fn cancel_sends(&mut self, queue: QueueId) {
        self.queues.entry(self.ring.get_queue_key(queue)).or_default().is_canceled = true;
    }

    fn iter_ops(&self) -> impl Iterator<Item = PostedOp> {
        self.queues.values().flat_map(|state| &state.entries).map(|entry| entry.op)
    }

    /// The operations whose kernel may be running, each with the participant that launched it.
    pub fn iter_running_ops(&self) -> impl Iterator<Item = (PostedOp, usize)> {
        let ring = &*self.ring;
        self.iter_ops().filter_map(move |op| {
            let launcher = ring.find_launcher(op.slot)?;
            let is_running = !ring.is_done(op.slot, op.participant)
                && op.slot.participants().all(|participant| ring.is_ready(op.slot, participant));
            is_running.then_some((op, launcher))
        })
    }

    /// After an abort, sets every operation's flags that a stream of this rank waits on.
    pub fn force_flags(&self) {
        for PostedOp { slot, participant, mode, .. } in self.iter_ops() {
            let entry = self.ring.get_entry(slot, participant);
            entry.discarded.store(slot.generation, SeqCst);
            if slot.is_flag_set(&entry.launched) {
                for awaited in iter_awaited_participants(slot, participant, mode) {
                    self.ring.get_entry(slot, awaited).ready.store(slot.generation, SeqCst);
                }
            }
            entry.done.store(slot.generation, SeqCst);
        }
    }
}
