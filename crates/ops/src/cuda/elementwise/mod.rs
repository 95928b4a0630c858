//! Applies a scalar formula to contiguous arrays, to strided ones, or to indexed rows of tables.

mod direct;
mod indexed;
pub mod op;

pub use indexed::{IndexedOperand, encode_one_hot};
pub use op::ElementwiseOp;
pub(crate) use op::define_ops;
