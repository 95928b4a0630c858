//! The pinned shared memory in which the ranks of one device post their operations.
//!
//! A *queue* is a ring of *slots*. A slot holds one operation, as one *entry* per participant. One
//! queue serves the collectives, and one for each tag space, sender and receiver serves messages.
//! A slot's *generation* counts its uses; a flag holds the generation in which it was last set.
//!
//! Each rank also has a *gate* flag, which its streams wait on after every operation. An abort
//! blocks all gates and then sets the abort flag, which turns the queued kernels into no-ops. Only
//! its owner releases a gate, so no stream passes a skipped operation before its rank has seen the
//! failure.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use hetu_control::{OpDescriptor, TagSpace};
use hetu_core::Result;
use hetu_core::device::cuda::PinnedRange;
use hetu_core::device::flags::{FlagOp, ReleasableFlag, ReplicatedFlag, SkipCondition};
use hetu_core::device::{Gpu, Stream};

use super::export_table::ExportTable;
use super::freed_log::FreedLog;
use super::replay_slot::{REPLAY_SLOTS_PER_RANK, ReplaySlot};
use crate::transport::gpu::peer_memory::IpcDescriptor;
use crate::transport::segment::{CachePadded, Segment, SharedCell};

/// The number of slots in a queue. Beyond it, the host waits for the oldest operation.
const DEFAULT_DEPTH: usize = 256;
/// Queues of [`TagSpace::P2p`] are deeper: up to this, while together they fit `MAX_P2P_BYTES`.
const MAX_P2P_DEPTH: usize = 4096;
const MAX_P2P_BYTES: usize = 40 << 20;

// Streams wait for a gate to reach `GATE_OPEN` in cyclic order.
const GATE_BLOCKED: u32 = u32::MAX;
const GATE_OPEN: u32 = 0;
const GATE_RELEASED: u32 = 1;
const ABORTED: u32 = 1;

// The participants of a message.
pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;

#[repr(C)]
struct RankState {
    gate: CachePadded<AtomicU32>,
    freed_log: FreedLog,
    export_table: ExportTable,
}

/// One participant's part of one operation.
#[repr(C, align(64))]
pub struct RingEntry {
    /// In a slot's first entry only: the number of posts to the slot over all generations.
    arrival_count: AtomicU32,
    /// Set by the participant's host after it has written `contents`.
    posted: AtomicU32,
    /// Set by the participant's stream when its buffers may be accessed.
    pub ready: AtomicU32,
    /// Set by the launching stream when the operation has completed.
    pub done: AtomicU32,
    /// Set by the participant's host before it launches the operation for all participants.
    pub launched: AtomicU32,
    /// Set by the participant's host after an abort: the output's staging buffer may be unwritten.
    pub discarded: AtomicU32,
    /// Counts the posts of the participant's process, on all rings.
    post_index: AtomicU64,
    contents: SharedCell<EntryContents>,
}

#[derive(Clone, Copy)]
pub struct EntryContents {
    pub descriptor: OpDescriptor,
    /// The input and the output.
    pub buffers: [IpcDescriptor; 2],
    /// The participant's [`ReplaySlot`], if the operation is captured in a graph.
    pub replay_index: Option<u32>,
}

/// The position of one operation in the ring.
#[derive(Clone, Copy, PartialEq)]
pub struct Slot {
    first_entry_index: usize,
    participant_count: usize,
    pub generation: u32,
}

impl Slot {
    #[inline]
    pub fn participants(self) -> Range<usize> {
        0..self.participant_count
    }

    /// Whether `flag` has been set in this slot's generation or a later one.
    #[inline]
    pub fn is_flag_set(self, flag: &AtomicU32) -> bool {
        has_reached_generation(flag, self.generation)
    }
}

/// `sender` and `receiver` are local ranks.
#[derive(Clone, Copy)]
pub enum QueueId {
    Collectives,
    Messages { tag_space: TagSpace, sender: usize, receiver: usize },
}

impl QueueId {
    pub fn get_local_rank(self, participant: usize) -> usize {
        match self {
            Self::Collectives => participant,
            Self::Messages { sender, receiver, .. } => [sender, receiver][participant],
        }
    }
}

/// The segment holds the abort flag, a [`RankState`] for each local rank, all entries, and then all
/// replay slots.
pub struct CommandRing {
    // Declared first, so that the memory is unpinned before it is unmapped.
    _pinned_range: Option<PinnedRange>,
    segment: Segment,
    rank_count: usize,
    p2p_depth: usize,
    replay_slots_offset: usize,
    /// The segment's address on the device.
    device_address: usize,
}

/// The bytes of the abort flag and of `rank_count` rank states.
fn get_header_len(rank_count: usize) -> usize {
    size_of::<ReplicatedFlag>() + rank_count * size_of::<RankState>()
}

fn count_ordered_pairs(rank_count: usize) -> usize {
    rank_count * (rank_count - 1)
}

fn get_p2p_depth(rank_count: usize) -> usize {
    let depth = MAX_P2P_BYTES / (2 * count_ordered_pairs(rank_count) * size_of::<RingEntry>());
    1 << depth.clamp(DEFAULT_DEPTH, MAX_P2P_DEPTH).ilog2()
}

/// Compares in cyclic order, as a stream's wait does.
fn has_reached_generation(flag: &AtomicU32, generation: u32) -> bool {
    flag.load(SeqCst).wrapping_sub(generation) as i32 >= 0
}

fn count_entries(rank_count: usize) -> usize {
    rank_count * DEFAULT_DEPTH
        + 2 * count_ordered_pairs(rank_count) * (DEFAULT_DEPTH + get_p2p_depth(rank_count))
}

fn get_replay_slots_offset(rank_count: usize) -> usize {
    get_header_len(rank_count) + count_entries(rank_count) * size_of::<RingEntry>()
}

impl CommandRing {
    pub fn get_segment_len(rank_count: usize) -> usize {
        let slot_count = rank_count * REPLAY_SLOTS_PER_RANK as usize;
        (get_replay_slots_offset(rank_count) + slot_count * size_of::<ReplaySlot>())
            .next_multiple_of(64 << 10)
    }

    pub fn new(segment: Segment, gpu: Gpu, rank_count: usize) -> Result<Self> {
        let span = segment.get_span(0, Self::get_segment_len(rank_count));
        // SAFETY: the range stays mapped while it is pinned, since `segment` is dropped later.
        let pin_range = |device| unsafe { PinnedRange::new(device, span.address(), span.len()) };
        let pinned_range = gpu.cuda_device().map(pin_range).transpose()?;
        let device_address =
            pinned_range.as_ref().map_or(Ok(span.address()), PinnedRange::get_device_address)?;
        let p2p_depth = get_p2p_depth(rank_count);
        let replay_slots_offset = get_replay_slots_offset(rank_count);
        Ok(Self {
            _pinned_range: pinned_range,
            segment,
            rank_count,
            p2p_depth,
            replay_slots_offset,
            device_address,
        })
    }

    pub fn rank_count(&self) -> usize {
        self.rank_count
    }

    /// The number of slots in `queue`.
    pub fn get_depth(&self, queue: QueueId) -> usize {
        match queue {
            QueueId::Messages { tag_space: TagSpace::P2p, .. } => self.p2p_depth,
            _ => DEFAULT_DEPTH,
        }
    }

    /// A unique key of `queue`: the index of its first entry.
    pub fn get_queue_key(&self, queue: QueueId) -> usize {
        let QueueId::Messages { tag_space, sender, receiver } = queue else { return 0 };
        let pair_index = sender * (self.rank_count - 1) + receiver - usize::from(receiver > sender);
        let tag_space_offset = if tag_space == TagSpace::P2p { DEFAULT_DEPTH } else { 0 };
        self.rank_count * DEFAULT_DEPTH
            + 2 * (pair_index * (DEFAULT_DEPTH + self.p2p_depth) + tag_space_offset)
    }

    /// The slot of the operation that is posted to `queue` after `op_index` others.
    pub fn get_slot(&self, queue: QueueId, op_index: u64) -> Slot {
        let participant_count = match queue {
            QueueId::Collectives => self.rank_count,
            QueueId::Messages { .. } => 2,
        };
        let depth = self.get_depth(queue) as u64;
        let first_entry_index =
            self.get_queue_key(queue) + (op_index % depth) as usize * participant_count;
        Slot { first_entry_index, participant_count, generation: (op_index / depth + 1) as u32 }
    }

    pub fn get_entry(&self, slot: Slot, participant: usize) -> &RingEntry {
        let entry_index = slot.first_entry_index + participant;
        let offset = get_header_len(self.rank_count) + entry_index * size_of::<RingEntry>();
        // SAFETY: entries follow the header. Every field is an atomic or a `SharedCell`, and is
        // valid when zeroed.
        unsafe { self.segment.get_ref(offset) }
    }

    pub fn get_replay_slot(&self, index: u32) -> &ReplaySlot {
        let offset = self.replay_slots_offset + index as usize * size_of::<ReplaySlot>();
        // SAFETY: the replay slots follow the entries, and all their fields are atomic.
        unsafe { self.segment.get_ref(offset) }
    }

    pub fn is_aborted(&self) -> bool {
        self.get_abort_flag().first_replica().load(SeqCst) == ABORTED
    }

    fn get_abort_flag(&self) -> &ReplicatedFlag {
        // SAFETY: the segment starts with this flag, which all ranks access atomically.
        unsafe { self.segment.get_ref(0) }
    }

    fn get_rank_state(&self, local_rank: usize) -> &RankState {
        assert!(local_rank < self.rank_count);
        // SAFETY: the rank states follow the abort flag, and all their fields are atomic.
        unsafe { self.segment.get_ref(get_header_len(local_rank)) }
    }

    fn get_gate(&self, local_rank: usize) -> &AtomicU32 {
        &self.get_rank_state(local_rank).gate.0
    }

    pub fn get_freed_log(&self, local_rank: usize) -> &FreedLog {
        &self.get_rank_state(local_rank).freed_log
    }

    pub fn get_export_table(&self, local_rank: usize) -> &ExportTable {
        &self.get_rank_state(local_rank).export_table
    }

    /// If true, no operation whose `done` flag was read earlier has had a kernel skipped.
    pub fn is_gate_open(&self, local_rank: usize) -> bool {
        self.get_gate(local_rank).load(SeqCst) == GATE_OPEN
    }

    /// Blocks every open gate, then makes every kernel that has not started a no-op.
    pub fn abort(&self) {
        for local_rank in 0..self.rank_count {
            let gate = self.get_gate(local_rank);
            let _ = gate.compare_exchange(GATE_OPEN, GATE_BLOCKED, SeqCst, SeqCst);
        }
        self.get_abort_flag().store(ABORTED);
    }

    /// Lets the streams of `local_rank` pass its gate permanently. Only that rank calls it.
    pub fn release_gate(&self, local_rank: usize) {
        self.get_gate(local_rank).store(GATE_RELEASED, SeqCst);
    }

    /// The participant that launches the operation in `slot`, once there is one.
    pub fn find_launcher(&self, slot: Slot) -> Option<usize> {
        slot.participants()
            .find(|&participant| slot.is_flag_set(&self.get_entry(slot, participant).launched))
    }

    /// If true, [`Self::write_entry`] will return true for the participant that has not called it.
    pub fn is_one_arrival_missing(&self, slot: Slot) -> bool {
        let arrival_count = self.get_entry(slot, 0).arrival_count.load(SeqCst);
        arrival_count.wrapping_add(1) == slot.generation.wrapping_mul(slot.participant_count as u32)
    }

    /// Writes `contents` to the entry of `participant`, whose previous operation
    /// must have completed. Returns true if `participant` arrived last and must launch.
    pub fn write_entry(&self, slot: Slot, participant: usize, contents: EntryContents) -> bool {
        let entry = self.get_entry(slot, participant);
        assert!(has_reached_generation(&entry.done, slot.generation.wrapping_sub(1)));
        // SAFETY: the only reader, the previous generation's launcher, read the cell before it
        // queued the store to `done` that was observed above.
        unsafe { entry.contents.write(contents) };
        static POST_COUNT: AtomicU64 = AtomicU64::new(0);
        entry.post_index.store(POST_COUNT.fetch_add(1, Relaxed), Relaxed);
        entry.posted.store(slot.generation, Release);
        let arrival_count =
            self.get_entry(slot, 0).arrival_count.fetch_add(1, AcqRel).wrapping_add(1);
        arrival_count == slot.generation.wrapping_mul(slot.participant_count as u32)
    }

    /// # Safety
    /// [`Self::write_entry`] returned true for `slot`, and the operation is not launched yet.
    pub unsafe fn read_entry(&self, slot: Slot, participant: usize) -> EntryContents {
        let entry = self.get_entry(slot, participant);
        // SAFETY: every participant has written its cell, and none writes again before `done`.
        unsafe { entry.contents.read() }
    }

    pub fn has_posted(&self, slot: Slot, participant: usize) -> bool {
        slot.is_flag_set(&self.get_entry(slot, participant).posted)
    }

    pub fn get_post_index(&self, slot: Slot, participant: usize) -> Option<u64> {
        let post_index = &self.get_entry(slot, participant).post_index;
        self.has_posted(slot, participant).then(|| post_index.load(Relaxed))
    }

    pub fn is_ready(&self, slot: Slot, participant: usize) -> bool {
        slot.is_flag_set(&self.get_entry(slot, participant).ready)
    }

    pub fn is_done(&self, slot: Slot, participant: usize) -> bool {
        slot.is_flag_set(&self.get_entry(slot, participant).done)
    }

    pub fn create_store(&self, flag: &AtomicU32, value: u32) -> FlagOp {
        FlagOp::Store { address: self.get_device_address(flag), value }
    }

    pub fn create_ready_store(&self, slot: Slot, participant: usize) -> FlagOp {
        self.create_store(&self.get_entry(slot, participant).ready, slot.generation)
    }

    pub fn create_wait(&self, flag: &AtomicU32, value: u32) -> FlagOp {
        FlagOp::Wait { address: self.get_device_address(flag), value }
    }

    pub fn create_flag_wait(&self, flag: &ReleasableFlag) -> FlagOp {
        FlagOp::WaitUntilSet { address: self.get_device_address(&flag.value) }
    }

    pub fn create_gate_wait(&self, local_rank: usize) -> FlagOp {
        self.create_wait(self.get_gate(local_rank), GATE_OPEN)
    }

    /// Queues `flag_ops`, which this ring created, as one batch.
    pub fn queue_flag_ops(
        &self,
        stream: Stream,
        flag_ops: impl IntoIterator<Item = FlagOp>,
    ) -> Result<()> {
        // SAFETY: the flags stay pinned, since the transport drops the ring only after it has
        // synchronized the device and its graphs have been destroyed.
        unsafe { stream.queue_flag_ops(flag_ops) }
    }

    pub fn create_skip_condition(&self, flag: &AtomicU32, value: u32) -> SkipCondition {
        // SAFETY: the flag stays pinned, since the transport drops the ring only after it has
        // synchronized the device and its graphs have been destroyed.
        unsafe { SkipCondition::new(self.get_device_address(flag), value) }
    }

    pub fn create_abort_condition(&self) -> SkipCondition {
        let address = self.get_device_address(self.get_abort_flag().first_replica());
        // SAFETY: the flag stays pinned, as in `create_skip_condition`.
        unsafe { SkipCondition::new_replicated(address, ABORTED) }
    }

    fn get_device_address(&self, flag: &AtomicU32) -> usize {
        self.device_address + (flag.as_ptr() as usize - self.segment.get_span(0, 0).address())
    }
}

#[test]
fn p2p_depth_matches_the_documented_limits() {
    assert_eq!([2, 4, 5, 8, 9, 12, 64].map(get_p2p_depth), [4096, 4096, 2048, 1024, 512, 256, 256]);
}
