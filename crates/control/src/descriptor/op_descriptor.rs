//! The parameters of an operation that must be equal on all its ranks.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;
use hetu_core::reduce::{ReduceOp, Reduction};
use serde::{Deserialize, Serialize};

use super::custom_op::{CustomOp, find_label};
use super::op_type::OpType;

/// 16 bytes of plain data, so that it shares a cache line with a synchronization flag.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
pub struct OpDescriptor {
    /// The elements in a block.
    count: u64,
    /// For `AllReduceCoalesced`, a hash of the arrays' lengths. For a message, its tag.
    root: u32,
    op_type: u8,
    dtype: u8,
    /// The `ReduceOp` of a reduction, or the tag of a custom operation.
    op_code: u8,
    is_on_gpu: u8,
}

const _: () = assert!(size_of::<OpDescriptor>() == 16);

impl OpDescriptor {
    /// `count` is the elements in a block. `reduce_op` and `root` are ignored if `op_type` has none.
    #[inline(always)]
    pub fn new(
        op_type: OpType,
        count: usize,
        dtype: DType,
        reduce_op: ReduceOp,
        root: usize,
    ) -> Result<Self> {
        let reduce_op = if op_type.is_reduction() {
            Reduction::new(dtype, reduce_op)?.op()
        } else {
            ReduceOp::Sum
        };
        ensure!(
            count.checked_mul(dtype.size()).is_some_and(|len| len <= isize::MAX as usize),
            "{count} elements of {dtype} overflow the limit of isize::MAX bytes"
        );
        Ok(Self {
            count: count as u64,
            root: if op_type.has_root() { u32::try_from(root).unwrap_or(u32::MAX) } else { 0 },
            op_type: op_type as u8,
            dtype: dtype as u8,
            op_code: reduce_op as u8,
            is_on_gpu: 0,
        })
    }

    /// An operation that has neither a reduction nor a root.
    #[inline(always)]
    pub fn new_non_reducing(op_type: OpType, count: usize, dtype: DType) -> Result<Self> {
        Self::new(op_type, count, dtype, ReduceOp::Sum, 0)
    }

    /// A step of `op` whose blocks have `byte_count` bytes.
    pub fn new_custom(op: CustomOp, byte_count: usize) -> Result<Self> {
        Ok(Self {
            op_code: op.tag,
            ..Self::new_non_reducing(OpType::Custom, byte_count, DType::U8)?
        })
    }

    #[inline]
    pub fn new_barrier() -> Self {
        Self { op_type: OpType::Barrier as u8, ..Self::zeroed() }
    }

    /// Records whether the operation runs on a GPU.
    #[inline]
    pub fn with_stream(self, stream: Option<Stream>) -> Self {
        Self { is_on_gpu: stream.is_some().into(), ..self }
    }

    pub fn with_block_size(self, byte_count: usize) -> Self {
        Self { count: (byte_count / self.dtype().size()) as u64, ..self }
    }

    pub fn with_root(self, root: usize) -> Self {
        Self { root: root as u32, ..self }
    }

    /// For a message.
    #[inline]
    pub fn with_tag(self, tag: u32) -> Self {
        Self { root: tag, ..self }
    }

    #[inline]
    pub fn tag(self) -> u32 {
        self.root
    }

    pub fn with_op_type(self, op_type: OpType) -> Self {
        Self { op_type: op_type as u8, ..self }
    }

    #[inline]
    pub fn op_type(self) -> OpType {
        OpType::from_discriminant(self.op_type)
    }

    /// The elements in a block.
    #[inline]
    pub fn count(self) -> usize {
        self.count as usize
    }

    #[inline]
    pub fn dtype(self) -> DType {
        DType::ALL[usize::from(self.dtype)]
    }

    #[inline]
    pub fn root(self) -> usize {
        self.root as usize
    }

    #[inline(always)]
    pub fn reduction(self) -> Option<Reduction> {
        let decode = || Reduction::new(self.dtype(), ReduceOp::ALL[usize::from(self.op_code)]).ok();
        self.op_type().is_reduction().then(decode).flatten()
    }

    /// The bytes in a block.
    #[inline]
    pub fn block_size(self) -> usize {
        self.count() * self.dtype().size()
    }

    #[inline]
    pub fn has_input(self, rank: usize) -> bool {
        self.op_type().has_input(rank, self.root())
    }

    #[inline]
    pub fn has_output(self, rank: usize) -> bool {
        self.op_type().has_output(rank, self.root())
    }

    /// The number of blocks in the input and in the output of `rank`: 0, 1 or `size`.
    #[inline(always)]
    pub fn get_block_counts(self, rank: usize, size: usize) -> [usize; 2] {
        self.op_type().get_block_counts(rank, self.root(), size)
    }

    /// The number of elements in the input and in the output of `rank`. Saturates on overflow.
    #[inline]
    pub fn get_element_counts(self, rank: usize, size: usize) -> [usize; 2] {
        self.get_block_counts(rank, size)
            .map(|block_count| block_count.saturating_mul(self.count()))
    }

    /// The number of bytes in the input and in the output of `rank`. Saturates on overflow.
    #[inline]
    pub fn get_buffer_sizes(self, rank: usize, size: usize) -> [usize; 2] {
        let block_size = self.block_size();
        self.get_block_counts(rank, size).map(|block_count| block_count.saturating_mul(block_size))
    }

    /// The index of the input block that `sender` contributes to `receiver`, and the index of the
    /// output block that receives it. This defines each collective: a reduction combines all
    /// contributions to one output block.
    #[inline(always)]
    pub fn get_route(self, sender: usize, receiver: usize) -> Option<(usize, usize)> {
        let input_index = if self.op_type().has_per_rank_input() { receiver } else { 0 };
        let output_index = if self.op_type().has_per_rank_output() { sender } else { 0 };
        (self.has_input(sender) && self.has_output(receiver)).then_some((input_index, output_index))
    }
}

impl fmt::Display for OpDescriptor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (op_type, dtype) = (self.op_type(), self.dtype());
        match op_type {
            OpType::Barrier => return op_type.fmt(formatter),
            OpType::Custom => {
                return match find_label(self.op_code) {
                    Some(label) => formatter.write_str(label),
                    None => write!(formatter, "{op_type} with tag {}", self.op_code),
                };
            }
            OpType::AllToAllv => write!(formatter, "{op_type}({dtype}")?,
            _ => write!(formatter, "{op_type}({} x {dtype}", self.count)?,
        }
        if let Some(reduction) = self.reduction() {
            write!(formatter, ", {}", reduction.op())?;
        }
        if op_type.has_root() {
            write!(formatter, ", root {}", self.root)?;
        } else if op_type == OpType::AllReduceCoalesced {
            write!(formatter, ", lengths #{:08x}", self.root)?;
        } else if op_type == OpType::P2p && self.tag() != 0 {
            write!(formatter, ", tag {}", self.tag())?;
        }
        formatter.write_str(if self.is_on_gpu == 0 { ")" } else { ", on a GPU)" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    crate::define_custom_op!(FIRST_OP, tag = 200, label = "the first operation");
    crate::define_custom_op!(SECOND_OP, tag = 201, label = "the second operation");

    #[test]
    fn custom_operations_differ_by_tag_and_display_their_label() {
        let [first, second] =
            [FIRST_OP, SECOND_OP].map(|op| OpDescriptor::new_custom(op, 8).unwrap());
        assert_ne!(first, second);
        assert_eq!([first.to_string(), second.to_string()], [FIRST_OP.label, SECOND_OP.label]);
        assert_eq!(first.get_buffer_sizes(0, 3), [8, 24]);
    }
}
