//! This rank's captured operations, and what their graphs use. It never calls CUDA.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use hetu_control::{OpDescriptor, StallMonitor};
use hetu_core::Result;
use hetu_core::device::Capture;
use hetu_core::memory::GraphBuffer;

use super::command_ring::{CommandRing, QueueId, SENDER};
use super::replay_slot::{REPLAY_SLOTS_PER_RANK, ReplaySlot};
use super::request::Request;
use crate::transport::gpu::peer_memory::PeerMapping;

pub enum Role {
    Participant,
    /// This rank's graph has the kernel of a collective, whose slots these are.
    Launcher(Vec<u32>),
}

pub struct CapturedOp {
    capture: Weak<Capture>,
    queue: QueueId,
    participant: usize,
    descriptor: OpDescriptor,
    pub role: Role,
    pub replay_index: u32,
    pub mappings: Vec<Arc<dyn PeerMapping>>,
    /// The buffer of a message, if this rank owns it and its slot.
    pub staging: Option<GraphBuffer>,
}

impl CapturedOp {
    pub fn new(capture: &Arc<Capture>, request: &Request, replay_index: u32, role: Role) -> Self {
        let &Request { queue, participant, descriptor, .. } = request;
        let (capture, mappings) = (Arc::downgrade(capture), Vec::new());
        Self {
            capture,
            queue,
            participant,
            descriptor,
            role,
            replay_index,
            mappings,
            staging: None,
        }
    }

    fn is_message(&self) -> bool {
        matches!(self.queue, QueueId::Messages { .. })
    }

    /// The local rank at the other end of a message.
    fn get_peer(&self) -> usize {
        self.queue.get_local_rank(1 - self.participant)
    }

    fn get_launched_indices(&self) -> &[u32] {
        match &self.role {
            Role::Launcher(indices) => indices,
            Role::Participant => &[],
        }
    }
}

pub struct CapturedOps {
    ring: Arc<CommandRing>,
    local_rank: usize,
    ops: Vec<CapturedOp>,
    /// Where the search for a free slot continues.
    next_offset: u32,
    /// For [`Self::find_unreceived_send`].
    pub stall_monitor: Option<StallMonitor>,
}

impl CapturedOps {
    pub fn new(ring: Arc<CommandRing>, local_rank: usize) -> Self {
        Self { ring, local_rank, ops: Vec::new(), next_offset: 0, stall_monitor: None }
    }

    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    /// Returns the index of an initialized slot of this rank.
    pub fn allocate_slot(&mut self, is_message: bool) -> Result<u32> {
        for _ in 0..REPLAY_SLOTS_PER_RANK {
            let index = self.local_rank as u32 * REPLAY_SLOTS_PER_RANK + self.next_offset;
            self.next_offset = (self.next_offset + 1) % REPLAY_SLOTS_PER_RANK;
            let slot = self.ring.get_replay_slot(index);
            if slot.reference_count.load(SeqCst) == 0 {
                slot.initialize(index, is_message);
                return Ok(index);
            }
        }
        Err(error!(
            OutOfMemory,
            "the live CUDA graphs have {REPLAY_SLOTS_PER_RANK} operations of this communicator, \
             which is the limit on a shared GPU; destroy unused graphs on all ranks"
        ))
    }

    pub fn push(&mut self, op: CapturedOp) {
        self.ops.push(op);
    }

    /// Removes the operations whose graph has been destroyed. A staging buffer stays while the peer
    /// has a graph that uses it, unless `is_peer_stopped` holds for that local rank.
    pub fn take_unused_ops(&mut self, is_peer_stopped: impl Fn(usize) -> bool) -> Vec<CapturedOp> {
        let ring = &*self.ring;
        let is_unused = |op: &mut CapturedOp| {
            let is_shared =
                || ring.get_replay_slot(op.replay_index).reference_count.load(SeqCst) > 1;
            op.capture.strong_count() == 0
                && (op.staging.is_none() || !is_shared() || is_peer_stopped(op.get_peer()))
        };
        let unused_ops: Vec<_> = self.ops.extract_if(.., is_unused).collect();
        for op in &unused_ops {
            for &index in op.get_launched_indices().iter().chain([&op.replay_index]) {
                ring.get_replay_slot(index).reference_count.fetch_sub(1, SeqCst);
            }
        }
        unused_ops
    }

    fn iter_slots(&self) -> impl Iterator<Item = (&CapturedOp, &ReplaySlot)> {
        self.ops.iter().map(|op| (op, self.ring.get_replay_slot(op.replay_index)))
    }

    /// The owners of the other slots of a collective that have not reached it.
    fn iter_unready_ranks(&self, own_index: u32) -> impl Iterator<Item = usize> {
        let get_next =
            |&index: &u32| Some(self.ring.get_replay_slot(index).next_index.load(SeqCst));
        // The cycle can break if the other ranks destroy their graphs and reuse the slots.
        std::iter::successors(get_next(&own_index), get_next)
            .take_while(move |&index| index != own_index)
            .take(self.ring.rank_count())
            .filter(|&index| !self.ring.get_replay_slot(index).ready.is_set())
            .map(|index| (index / REPLAY_SLOTS_PER_RANK) as usize)
    }

    /// The local ranks that this rank's running replays wait for.
    pub fn list_missing_ranks(&self) -> Vec<usize> {
        let mut ranks = Vec::new();
        for (op, slot) in self.iter_slots() {
            if !op.is_message() && slot.ready.is_set() {
                ranks.extend(self.iter_unready_ranks(op.replay_index));
            } else if op.is_message()
                && slot.is_waiting[op.participant].load(SeqCst) != 0
                && !slot.get_awaited_flag(op.participant).is_set()
            {
                ranks.push(op.get_peer());
            }
        }
        ranks
    }

    /// Whether a peer's kernel may be accessing this rank's buffers, before [`Self::release_waits`].
    pub fn may_have_running_kernel(&self) -> bool {
        self.iter_slots().any(|(op, slot)| {
            !op.is_message()
                && slot.ready.is_set()
                && !slot.done.is_released()
                && slot.next_index.load(SeqCst) != op.replay_index
                && self.iter_unready_ranks(op.replay_index).next().is_none()
        })
    }

    /// After an abort, releases every flag that this rank's graphs wait on.
    pub fn release_waits(&self) {
        for (op, slot) in self.iter_slots() {
            let awaited =
                if op.is_message() { slot.get_awaited_flag(op.participant) } else { &slot.done };
            awaited.release();
            for &index in op.get_launched_indices() {
                self.ring.get_replay_slot(index).ready.release();
            }
        }
    }

    /// A replayed send that is still in this rank's memory, and its receiver, for which
    /// `can_receive` holds.
    pub fn find_unreceived_send(
        &self,
        can_receive: impl Fn(usize) -> bool,
    ) -> Option<(OpDescriptor, usize)> {
        let is_unreceived = |(op, slot): &(&CapturedOp, &ReplaySlot)| {
            op.staging.is_some()
                && op.participant == SENDER
                && !slot.done.is_set()
                && slot.reference_count.load(SeqCst) > 1
                && can_receive(op.get_peer())
        };
        self.iter_slots().find(is_unreceived).map(|(op, _)| (op.descriptor, op.get_peer()))
    }
}
