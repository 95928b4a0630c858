//! The interface of the libraries that move bytes between nodes.

use std::sync::Arc;

use hetu_control::{Group, WaitPolicy};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::os::doorbell::Doorbell;

use super::Endpoint;

/// Transfers bytes, in order for each endpoint. A receive may be longer than its send.
pub trait ByteTransport: Send + Sync + Sized + 'static {
    /// A started transfer. Once it is dropped, a borrowed buffer is no longer accessed.
    type Request: Send;

    /// The name in log messages.
    const NAME: &'static str;
    /// A payload up to this size is sent in one transfer with its descriptor.
    const MAX_INLINE_BYTES: usize;
    const SLICE_BYTES: usize;
    /// Whether it can cancel a transfer, and therefore accepts [`TransferBuffer::Borrowed`].
    const IS_ZERO_COPY: bool;
    /// Whether an inline send leaves when it starts, so that a collective need not wait for it.
    const HAS_EAGER_SENDS: bool;
    const WAIT_POLICY: Option<WaitPolicy> = None;

    /// Collective over `group`. Returns `None` if the transport is unavailable.
    fn create(group: &Arc<Group>) -> Result<Option<Self>>;

    fn start_transfer(&self, endpoint: Endpoint, buffer: TransferBuffer) -> Result<Self::Request>;

    /// Returns the buffer if the transfer has completed, after which `request` must be dropped.
    fn try_complete(&self, request: &mut Self::Request) -> Result<Option<TransferBuffer>>;

    /// A doorbell that rings when a transfer completes.
    fn get_doorbell(&self) -> Option<&Doorbell> {
        None
    }

    /// Waits until the data of the completed sends no longer depends on this process.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

pub enum TransferBuffer {
    Staged(Vec<u8>),
    /// A caller's memory, which is valid until the request is dropped.
    Borrowed(Span<'static>),
}

impl TransferBuffer {
    pub fn get_span(&mut self) -> Span<'_> {
        match self {
            Self::Staged(buffer) => Span::from_mut_slice(buffer),
            Self::Borrowed(span) => *span,
        }
    }
}
