//! Collective and point-to-point operations on sparse matrices, built on the communicator.
//!
//! A call's steps block, because the size of its result depends on the data. The ranks exchange
//! their arguments and validation results before any entry is transferred, so an invalid input is
//! an error on all ranks, and in a blocking call leaves the communicator usable.
//!
//! Terms:
//! - *major axis*: the axis that entries are sorted by first: columns for CSC, otherwise rows.
//! - *entry*: one stored value, or one row of a row-sparse matrix.
//! - *key*: an entry's major and minor index, packed into one integer.
//! - *canonical*: sorted by key and without duplicate keys.
//! - *run*: a canonical sequence of entries.

#[macro_use]
extern crate hetu_core;

mod args;
mod call;
mod collectives;
mod context;
mod entries;
mod kernels;
mod local_ops;
mod matmul;
mod matrix;
mod p2p;
mod session;
mod wire;

pub use args::{AllocateFn, SparseArgs, SparseDescriptor, SparseOp};
pub use call::{SparseCall, SparseCallKind};
pub use matrix::{Format, IndexType, Matrix, MatrixMetadata, ValueType};
