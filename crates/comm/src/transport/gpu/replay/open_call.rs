//! Captures the stream operations that enclose one call.

use std::ops::Range;
use std::sync::Arc;

use hetu_control::OpDescriptor;
use hetu_core::Result;
use hetu_core::device::{Capture, Event, Stream};
use hetu_core::memory::Span;

use super::flags::DeviceFlags;
use super::registry::{CapturedCalls, ReplayPeers};
use super::token::Tokens;

/// A captured call whose start is in the graph, but not its end.
pub struct OpenCall {
    stream: Stream,
    flags: DeviceFlags,
    end_event: Arc<Event>,
    /// The tokens to check at the end.
    expected_tokens: Option<Tokens>,
    /// Kept until the end, so that no other work reuses its memory earlier.
    sent_token: Option<Tokens>,
}

impl OpenCall {
    /// `stream` is in `capture`.
    pub fn begin(
        calls: &Arc<CapturedCalls>,
        (capture, stream): (&Arc<Capture>, Stream),
        descriptor: OpDescriptor,
        peers: ReplayPeers,
    ) -> Result<Self> {
        let end_event = Arc::new(Event::new(stream.gpu())?);
        let flags = calls.add_call((capture, stream), descriptor, peers, end_event.clone())?;
        // SAFETY: `add_call` has made the graph keep the flags.
        unsafe { stream.queue_flag_ops(flags.create_entry_ops()) }?;
        Ok(Self { stream, flags, end_event, expected_tokens: None, sent_token: None })
    }

    /// Returns the memory into which the call must receive token `number` from each of `ranks`.
    pub fn expect_tokens(&mut self, number: u32, ranks: Range<usize>) -> Result<&Tokens> {
        Ok(self.expected_tokens.insert(Tokens::new(self.stream, number, ranks)?))
    }

    /// Returns the memory from which the call must send token `number`.
    pub fn create_token(&mut self, number: u32) -> Result<Span<'_>> {
        self.sent_token.insert(Tokens::new(self.stream, number, 0..1)?).queue_store(0)
    }

    pub fn finish(self) -> Result<()> {
        // SAFETY: the graph keeps the flags.
        unsafe {
            self.expected_tokens.iter().try_for_each(|tokens| tokens.queue_check(self.flags))?;
            self.stream.queue_flag_ops(self.flags.create_exit_ops())?;
        }
        self.end_event.record_external(self.stream)
    }
}
