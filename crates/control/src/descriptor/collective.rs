//! One rank's arguments to a collective.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::Span;

use super::location::validate_location;
use super::op_descriptor::OpDescriptor;
use super::op_type::OpType;
use super::p2p::{Direction, P2pOp};

/// A buffer that the collective does not use on this rank is ignored.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveArgs<'a> {
    pub descriptor: OpDescriptor,
    pub input: Span<'a>,
    pub output: Span<'a>,
    /// The stream for GPU arrays. `None` for host arrays, in which case the call blocks.
    pub stream: Option<Stream>,
}

impl<'a> CollectiveArgs<'a> {
    /// Validates the buffers against the descriptor. In the result, those that `rank` does not use
    /// are empty.
    #[inline(always)]
    pub fn validate(&self, rank: usize, size: usize) -> Result<Self> {
        let descriptor = self.descriptor.with_stream(self.stream);
        descriptor.op_type().validate_root(descriptor.root(), size)?;
        let [input_block_count, output_block_count] = descriptor.get_block_counts(rank, size);
        let input = self.validate_buffer("input", self.input, input_block_count, size)?;
        let output = self.validate_buffer("output", self.output, output_block_count, size)?;
        Ok(Self { descriptor, input, output, stream: self.stream })
    }

    #[inline(always)]
    fn validate_buffer(
        &self,
        name: &str,
        buffer: Span<'a>,
        block_count: usize,
        size: usize,
    ) -> Result<Span<'a>> {
        let descriptor = self.descriptor;
        if block_count == 0 {
            return Ok(Span::EMPTY);
        }
        ensure!(
            descriptor.block_size().checked_mul(block_count) == Some(buffer.len()),
            "the {name} has {} elements, but {descriptor} on {size} ranks needs {}",
            buffer.len() / descriptor.dtype().size(),
            descriptor.count() as u128 * block_count as u128
        );
        validate_location(buffer, descriptor.dtype(), self.stream).map(|()| buffer)
    }

    /// Whether the output overlaps the input other than in the collective's in-place layout, in
    /// which the block of `rank` has the same address in both.
    #[inline(always)]
    pub fn overwrites_input(&self, rank: usize) -> bool {
        let op_type = self.descriptor.op_type();
        let get_block_address = |buffer: Span, is_per_rank: bool| {
            buffer.address() + if is_per_rank { rank * self.descriptor.block_size() } else { 0 }
        };
        self.input.overlaps(self.output)
            && (op_type == OpType::AllToAll
                || get_block_address(self.input, op_type.has_per_rank_input())
                    != get_block_address(self.output, op_type.has_per_rank_output()))
    }

    #[inline(always)]
    pub fn get_input_block(&self, index: usize) -> Span<'a> {
        self.input.slice(index * self.descriptor.block_size(), self.descriptor.block_size())
    }

    #[inline(always)]
    pub fn get_output_block(&self, index: usize) -> Span<'a> {
        self.output.slice(index * self.descriptor.block_size(), self.descriptor.block_size())
    }
}

/// An all-to-all whose blocks differ in size. They are contiguous and in rank order.
#[derive(Clone, Copy)]
pub struct AllToAllvArgs<'a> {
    pub descriptor: OpDescriptor,
    pub input: Span<'a>,
    pub output: Span<'a>,
    /// The number of elements to send to each rank.
    pub send_counts: &'a [usize],
    /// The number of elements to receive from each rank.
    pub recv_counts: &'a [usize],
    pub stream: Option<Stream>,
}

impl<'a> AllToAllvArgs<'a> {
    /// The descriptor of the message that transfers a block of `byte_count` bytes.
    pub fn get_block_descriptor(&self, byte_count: usize) -> OpDescriptor {
        self.descriptor.with_op_type(OpType::P2p).with_block_size(byte_count)
    }

    /// One send or receive for each rank, including this one.
    pub fn iter_p2p_ops(&self, direction: Direction) -> impl Iterator<Item = P2pOp<'a>> {
        let (blocks, counts) = match direction {
            Direction::Send => (self.input, self.send_counts),
            Direction::Receive => (self.output, self.recv_counts),
        };
        counts.iter().enumerate().scan(0, move |offset, (peer, count)| {
            let buffer = blocks.slice(*offset, count * self.descriptor.dtype().size());
            *offset += buffer.len();
            let descriptor = self.get_block_descriptor(buffer.len());
            Some(P2pOp::with_descriptor(direction, peer, descriptor, buffer, self.stream))
        })
    }
}

/// The offset and length of the chunk of `rank` when `len` bytes are divided among `size` ranks.
#[inline]
pub fn get_chunk(len: usize, rank: usize, size: usize) -> (usize, usize) {
    // A cache line, which is a multiple of every element size.
    const CHUNK_ALIGNMENT: usize = 64;
    let chunk_len = len.div_ceil(size).next_multiple_of(CHUNK_ALIGNMENT);
    let offset = len.min(rank * chunk_len);
    (offset, chunk_len.min(len - offset))
}
