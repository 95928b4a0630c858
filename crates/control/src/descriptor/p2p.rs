//! Point-to-point operations.

use std::fmt;
use std::sync::atomic::AtomicI32;

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::{DType, Span};

use super::location::validate_location;
use super::op_descriptor::OpDescriptor;
use super::op_type::OpType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Send,
    Receive,
}

/// Separates the program's messages from those that implement a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagSpace {
    P2p,
    Collective,
}

/// The peer of a host receive that accepts a message from any other rank.
pub const ANY_SOURCE: usize = usize::MAX;

/// One send or receive. Messages with one tag between two ranks are matched in order.
#[derive(Clone, Copy, Debug)]
pub struct P2pOp<'a> {
    pub direction: Direction,
    pub peer: usize,
    /// Must be equal for the send and its receive.
    pub descriptor: OpDescriptor,
    pub buffer: Span<'a>,
    pub stream: Option<Stream>,
    /// For a receive from [`ANY_SOURCE`]: gets the sender's rank on completion.
    pub source_output: Option<&'static AtomicI32>,
    /// If not 0, a device transport may defer its launch until the call group reaches this step.
    pub launch_step: u32,
}

impl<'a> P2pOp<'a> {
    #[inline(always)]
    pub fn new(
        direction: Direction,
        peer: usize,
        buffer: Span<'a>,
        dtype: DType,
        stream: Option<Stream>,
    ) -> Result<Self> {
        validate_location(buffer, dtype, stream)?;
        let count = buffer.len() / dtype.size();
        let descriptor =
            OpDescriptor::new_non_reducing(OpType::P2p, count, dtype)?.with_stream(stream);
        Ok(Self::with_descriptor(direction, peer, descriptor, buffer, stream))
    }

    /// Validates nothing.
    #[inline(always)]
    pub fn with_descriptor(
        direction: Direction,
        peer: usize,
        descriptor: OpDescriptor,
        buffer: Span<'a>,
        stream: Option<Stream>,
    ) -> Self {
        Self { direction, peer, descriptor, buffer, stream, source_output: None, launch_step: 0 }
    }

    /// The same operation on `buffer`, whose lifetime may differ.
    #[inline]
    pub fn with_buffer(self, buffer: Span<'_>) -> P2pOp<'_> {
        let Self { direction, peer, descriptor, stream, source_output, launch_step, .. } = self;
        P2pOp { direction, peer, descriptor, buffer, stream, source_output, launch_step }
    }
}

impl fmt::Display for P2pOp<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.descriptor.op_type(), self.direction) {
            (OpType::P2p, Direction::Send) => write!(formatter, "send of {}", self.descriptor),
            (OpType::P2p, Direction::Receive) => write!(formatter, "recv of {}", self.descriptor),
            _ => self.descriptor.fmt(formatter),
        }
    }
}
