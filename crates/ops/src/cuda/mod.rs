//! The CUDA backend: the few general kernels that most operators are built from. Each `.rs` file
//! plans the launches of the `.cu` file beside it, and its `repr(C)` structs mirror those there.

/// Concatenates the shared definitions and the named files into one `KernelSource`. The paths in
/// `shared` are relative to this directory, and the others to the calling file.
macro_rules! kernel_source {
    ($(shared [$($shared:literal),+],)? $name:literal $(, $other:literal)*) => {
        hetu_core::device::kernel::KernelSource::new(
            $name,
            concat!(
                kernel_source!(@include_shared "../dependent_launch.cu"),
                kernel_source!(@include_shared "common.cu"),
                $($(kernel_source!(@include_shared $shared),)+)?
                include_str!($name)
                $(, include_str!($other))*
            ),
        )
        .with_dependent_launch()
    };
    (@include_shared $path:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/", $path))
    };
}

pub mod batch_norm;
pub mod common_kernels;
pub mod compression;
pub mod concat;
pub mod conv;
pub mod csr;
pub mod divisor;
pub mod elementwise;
pub mod elementwise_ops;
pub mod gather;
pub mod index_add;
pub mod indexed_slices;
pub mod interpolate;
pub mod label;
mod launch;
pub mod moe;
pub mod nearest;
pub mod optimizer;
pub mod random_ops;
pub mod reduce;
pub mod reduce_formulas;
pub mod reductions;
pub mod remap;
pub mod rowwise;
pub mod scan;
pub mod sort;
mod stream;
pub mod top_k;
pub mod triangle;

pub use stream::CudaStream;
