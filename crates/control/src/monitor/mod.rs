//! Waits for other ranks, and the detection of the failures that would make them hang.

mod background;
mod contention;
mod root_cause;
mod stall;
mod verification;
mod wait;

pub use background::run_with_background_task;
pub use stall::{
    RequiredRanks, StallInfo, StallMonitor, is_interrupt_requested, set_interrupt_check,
};
pub use wait::{POLL_INTERVAL, Wait, WaitPolicy};
