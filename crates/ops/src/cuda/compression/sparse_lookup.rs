//! Expands rows of a sparse table to dense rows.

use hetu_core::Result;
use hetu_core::device::kernel::KernelSource;

use super::configure_row_launch;
use crate::cuda::CudaStream;
use crate::cuda::launch::are_vector_aligned;

static KERNELS: KernelSource = kernel_source!("sparse_lookup.cu");

/// Indexed by the format, then by whether the kernel is vectorized.
const ENTRIES: [[&str; 2]; 2] = [
    ["gather_sparse_rows<find_csr_row, 1>", "gather_sparse_rows<find_csr_row, 4>"],
    ["gather_sparse_rows<find_coo_row, 1>", "gather_sparse_rows<find_coo_row, 4>"],
];

#[derive(Clone, Copy, PartialEq)]
pub enum SparseFormat {
    /// `rows` has the index in `values` at which each row starts, then the number of values.
    Csr,
    /// `rows` has the row of each value, in ascending order.
    Coo,
}

#[repr(C)]
pub struct SparseLookupArgs {
    pub output: usize,
    pub values: usize,
    /// The rows, the columns and the ids.
    pub indices: [usize; 3],
    pub bad_index_flag: usize,
    pub id_count: usize,
    pub width: usize,
    pub nnz: usize,
    pub rows_len: usize,
}

/// Skips an invalid offset or column, and sets the bad-index flag.
///
/// # Safety
/// The addresses in `args` are of aligned, contiguous device arrays of the sizes that it states,
/// and the output is disjoint. `rows_len` is `nnz` in the COO format.
pub unsafe fn gather_rows(
    format: SparseFormat,
    args: &SparseLookupArgs,
    cuda: CudaStream,
) -> Result<()> {
    let is_vectorized = args.width.is_multiple_of(4) && are_vector_aligned(&[args.output]);
    let entry = ENTRIES[format as usize][usize::from(is_vectorized)];
    let config = configure_row_launch(args.id_count, args.width);
    // SAFETY: the arrays have the sizes in `args`, and the kernel checks each index.
    unsafe { KERNELS.launch(entry, cuda.stream, config, args) }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES.as_flattened());
}
