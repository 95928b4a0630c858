//! The validated parameters that an operator family passes to its backends.

mod conv;
mod pool;
pub mod segments;
mod window;

pub use conv::{ConvParams, ConvPass};
use hetu_core::Result;
pub use pool::{PoolMode, PoolParams, RawWindow};

pub struct BatchNormParams {
    /// In NCHW order.
    pub shape: [usize; 4],
    pub epsilon: f32,
}

/// `batch_size` products of `row_count` x `inner_len` by `inner_len` x `column_count`, where the
/// shapes are those after any transposition.
pub struct MatmulParams {
    pub batch_size: usize,
    pub row_count: usize,
    pub column_count: usize,
    pub inner_len: usize,
    pub is_transposed: [bool; 2],
    /// The factor of the product.
    pub alpha: f32,
    /// Whether the result is added to the output instead of overwriting it.
    pub accumulates: bool,
}

/// A CSR matrix as the addresses of its contiguous arrays.
pub struct RawCsr {
    /// `nnz` float32 values.
    pub values: usize,
    /// `shape[0] + 1` int32 values.
    pub offsets: usize,
    /// `nnz` int32 values.
    pub columns: usize,
    pub shape: [usize; 2],
    pub nnz: usize,
}

/// `table[ids[r]] += scale * rows[r]`, over contiguous float32 arrays given by their addresses.
#[derive(Clone, Copy)]
pub struct IndexAddParams {
    pub table: usize,
    pub rows: usize,
    pub ids: usize,
    pub id_count: usize,
    /// The number of elements in each row.
    pub width: usize,
    pub table_row_count: usize,
    pub scale: f32,
}

/// Converts sizes to the `int`s that NVIDIA's libraries take.
pub fn to_i32_sizes<const N: usize>(sizes: [usize; N]) -> Result<[i32; N]> {
    ensure!(
        sizes.iter().all(|&size| i32::try_from(size).is_ok()),
        "sizes {sizes:?} exceed {}, the maximum of NVIDIA's libraries",
        i32::MAX
    );
    Ok(sizes.map(|size| size as i32))
}
