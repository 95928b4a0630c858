//! The arguments of a sparse call.

use std::fmt;

use hetu_control::OpType;
use hetu_core::Result;
use hetu_core::device::Stream;

use crate::matrix::{Format, Matrix, MatrixMetadata};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SparseOp {
    Sum,
    /// The element-wise product.
    Prod,
    /// The matrix product of the root's matrix and then the others in rank order.
    Matmul,
}

/// Allocates the arrays of an output. It is called once per output, in rank order.
pub type AllocateFn = dyn Fn(MatrixMetadata) -> Result<Matrix<'static>> + Send;

/// The arguments that are local to a rank.
pub struct SparseArgs<'a> {
    /// The format of all inputs and outputs.
    pub format: Format,
    pub inputs: Vec<Matrix<'a>>,
    pub allocate: Box<AllocateFn>,
    /// The stream for GPU arrays; `None` for host arrays.
    pub stream: Option<Stream>,
}

/// The arguments of a collective that must be equal on all ranks.
#[derive(Clone, Copy)]
pub struct SparseDescriptor {
    pub(crate) op_type: OpType,
    pub(crate) op: SparseOp,
    pub(crate) root: usize,
}

impl SparseDescriptor {
    /// `op` and `root` are ignored if `op_type` does not use them.
    pub fn new(op_type: OpType, op: SparseOp, root: usize) -> Self {
        let op = if op_type.is_reduction() { op } else { SparseOp::Sum };
        Self { op_type, op, root: if op_type.has_root() { root } else { 0 } }
    }

    pub(crate) fn has_input(self, rank: usize) -> bool {
        self.op_type.has_input(rank, self.root)
    }

    /// Whether `rank` allocates an output. The root of a broadcast keeps its input instead.
    pub(crate) fn allocates_output(self, rank: usize) -> bool {
        let is_broadcast_root = self.op_type == OpType::Broadcast && rank == self.root;
        self.op_type.has_output(rank, self.root) && !is_broadcast_root
    }

    /// Returns the index of the input that a rank sends to `receiver`.
    pub(crate) fn get_input_index(self, receiver: usize) -> usize {
        if self.op_type.has_per_rank_input() { receiver } else { 0 }
    }

    /// Validates `args`, and clears its inputs if `rank` has none in this collective.
    pub(crate) fn validate(self, args: &mut SparseArgs, rank: usize, size: usize) -> Result<()> {
        self.op_type.validate_root(self.root, size)?;
        ensure!(
            self.op != SparseOp::Matmul || args.format != Format::Rows,
            "op is matmul and format is {}; the matrix product requires CSR, CSC or COO",
            args.format
        );
        match self.op_type.get_block_counts(rank, self.root, size) {
            [0, _] => args.inputs.clear(),
            [expected_count, _] => {
                ensure!(
                    args.inputs.len() == expected_count,
                    "input_count is {}, but {} on {size} ranks takes {expected_count} inputs",
                    args.inputs.len(),
                    self.op_type
                );
            }
        }
        Ok(())
    }
}

impl fmt::Display for SparseDescriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sparse {}", self.op_type)?;
        if self.op_type.is_reduction() {
            write!(f, ", {}", format!("{:?}", self.op).to_lowercase())?;
        }
        if self.op_type.has_root() { write!(f, ", root {}", self.root) } else { Ok(()) }
    }
}
