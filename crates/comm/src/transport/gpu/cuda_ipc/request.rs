//! One rank's part in one operation.

use hetu_control::OpDescriptor;
use hetu_core::device::Stream;
use hetu_core::memory::Span;

use super::command_ring::{QueueId, Slot};

#[derive(Clone, Copy)]
pub struct Request {
    pub queue: QueueId,
    pub participant: usize,
    pub descriptor: OpDescriptor,
    pub input: Span<'static>,
    pub output: Span<'static>,
    pub stream: Stream,
    pub mode: LaunchMode,
    /// For a message whose launch is deferred.
    pub launch_step: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LaunchMode {
    /// The only operation of its call. It is launched on the caller's stream.
    Standalone,
    /// One of several operations. It is launched on an auxiliary stream.
    Grouped,
    /// A send from a copy of the input. The caller's stream does not wait for the receive.
    Buffered,
    /// An operation on a stream that is in a capture. Only replays launch it.
    Captured,
}

/// The participants whose `ready` flags the launching stream waits for. On the caller's own
/// stream, the launcher's flag needs no wait.
pub fn iter_awaited_participants(
    slot: Slot,
    launcher: usize,
    mode: LaunchMode,
) -> impl Iterator<Item = usize> {
    slot.participants()
        .filter(move |&participant| participant != launcher || mode != LaunchMode::Standalone)
}
