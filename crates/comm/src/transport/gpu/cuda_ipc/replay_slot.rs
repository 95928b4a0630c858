//! The shared flags through which the replays of one captured operation synchronize.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use hetu_core::device::flags::ReleasableFlag;

/// The limit on one rank's captured operations in live graphs.
pub const REPLAY_SLOTS_PER_RANK: u32 = 1 << 15;

/// A collective has one slot for each rank, and a message has one.
#[repr(C)]
pub struct ReplaySlot {
    pub ready: ReleasableFlag,
    pub done: ReleasableFlag,
    /// For a message, by participant.
    pub is_waiting: [AtomicU32; 2],
    /// One reference for the rank that owns the slot, and one for the rank that posted last.
    pub reference_count: AtomicU32,
    /// Links the slots of a collective in a cycle, once all ranks have captured it.
    pub next_index: AtomicU32,
}

impl ReplaySlot {
    /// Prepares the unreferenced slot at `index` for a new operation.
    pub fn initialize(&self, index: u32, is_message: bool) {
        self.ready.initialize(false);
        self.done.initialize(is_message);
        self.is_waiting.iter().for_each(|flag| flag.store(0, SeqCst));
        self.next_index.store(index, SeqCst);
        self.reference_count.store(2, SeqCst);
    }

    /// The flag that the sender or the receiver of a message waits on.
    pub fn get_awaited_flag(&self, participant: usize) -> &ReleasableFlag {
        [&self.done, &self.ready][participant]
    }
}
