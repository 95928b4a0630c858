//! Supervises the replays of captured calls, in which no host thread takes part.
//!
//! Each captured call is enclosed in stream operations on its own flags in pinned memory:
//!
//! 1. Set `is_running`, and wait at the call's *gate*.
//! 2. The transport's work.
//! 3. Wait at the gate again, clear `is_running`, and record an event.
//!
//! The watchdog finds stalled replays by `is_running`. A failure or a close blocks all gates, and
//! they are released only after the program has been told that a replay is invalid. The event shows
//! a replay that has been launched but has not reached the call.
//!
//! NCCL matches operations by their order alone. So ranks on different devices exchange *tokens*
//! that identify the captured call, and a wrong token blocks the gate (`token`).

mod flags;
mod open_call;
mod registry;
mod token;

pub use open_call::OpenCall;
pub use registry::{CapturedCalls, ReplayPeers};
pub use token::{CAPTURED_COLLECTIVE, CAPTURED_MESSAGE};
