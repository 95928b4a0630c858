//! Orders a caller's stream after a posted operation.

use std::sync::Arc;

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::{Scratch, Span};
use hetu_core::reduce::copy_unless;

use super::command_ring::{CommandRing, Slot};
use super::request::{LaunchMode, Request};

/// The waits of a posted operation. They are also queued on drop, since peers can access the
/// buffers from the moment of posting.
pub struct Completion {
    ring: Arc<CommandRing>,
    local_rank: usize,
    slot: Slot,
    participant: usize,
    /// `None` for a buffered send or a captured operation, and once the waits are queued.
    stream: Option<Stream>,
    needs_waits: bool,
    /// For an input and an output that peers cannot map.
    staging_buffers: [Option<Scratch>; 2],
    output: Span<'static>,
    captured_receive: Option<CapturedReceive>,
}

/// Adds the nodes of a receive to its capture.
pub type CapturedReceive = Box<dyn FnOnce() -> Result<()>>;

impl Completion {
    pub fn new(
        ring: &Arc<CommandRing>,
        local_rank: usize,
        request: &Request,
        slot: Slot,
        staging_buffers: [Option<Scratch>; 2],
    ) -> Self {
        Self {
            ring: ring.clone(),
            local_rank,
            slot,
            participant: request.participant,
            stream: (!matches!(request.mode, LaunchMode::Buffered | LaunchMode::Captured))
                .then_some(request.stream),
            needs_waits: true,
            staging_buffers,
            output: request.output,
            captured_receive: None,
        }
    }

    pub fn with_captured_receive(mut self, receive: CapturedReceive) -> Self {
        self.captured_receive = Some(receive);
        self
    }

    /// For an operation that was launched on the caller's own stream, with its wait for the gate.
    pub fn omit_waits(&mut self) {
        self.needs_waits = false;
    }

    pub fn slot(&self) -> Slot {
        self.slot
    }

    pub fn finish(mut self) -> Result<()> {
        match self.captured_receive.take() {
            Some(queue_nodes) => queue_nodes(),
            None => self.queue_waits_once(),
        }
    }

    fn queue_waits_once(&mut self) -> Result<()> {
        let Some(stream) = self.stream.take() else { return Ok(()) };
        let (ring, generation) = (&*self.ring, self.slot.generation);
        let entry = ring.get_entry(self.slot, self.participant);
        if self.needs_waits {
            let done_wait = ring.create_wait(&entry.done, generation);
            ring.queue_flag_ops(stream, [done_wait, ring.create_gate_wait(self.local_rank)])?;
        }
        let [_, Some(output_staging)] = &self.staging_buffers else { return Ok(()) };
        // Not the abort flag: an operation that was reported as complete must deliver its output.
        let skip_condition = ring.create_skip_condition(&entry.discarded, generation);
        copy_unless(skip_condition, output_staging.span(), &[self.output], stream)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        // `stream` is still set only while an earlier error propagates.
        let _ = self.queue_waits_once();
    }
}
