//! Hetu's compute operators, and the strided array views that they work on.
//!
//! Imports point down this list only:
//! 1. The operator families, which are the public modules other than `tensor`. An
//!    operator validates its shapes and selects a backend. Its arrays are in one memory location,
//!    and its stream is `None` for host arrays.
//! 2. The backends: `vendor` (cuBLAS, cuDNN, cuSPARSE), then `cuda` (our kernels) and `cpu`.
//! 3. `params`, the validated parameters that a family passes to its backends, and `tensor`.
//! 4. `bad_index`, the flag through which kernels report an index that is out of range.

#[macro_use]
extern crate hetu_core;

pub mod batch_norm;
pub mod compression;
pub mod conv;
pub mod elementwise;
pub mod embedding;
pub mod indexed_slices;
pub mod indexing;
pub mod interpolate;
pub mod layout;
pub mod loss;
pub mod matmul;
pub mod moe;
pub mod norm;
pub mod optimizer;
pub mod pad;
pub mod pool;
pub mod random;
pub mod reduce;
pub mod scan;
pub mod seed;
pub mod softmax;
pub mod sort;
pub mod sparse;

mod cpu;
mod cuda;
mod vendor;

mod params;
pub mod tensor;

mod bad_index;

pub use cuda::common_kernels::register_common_kernels;
