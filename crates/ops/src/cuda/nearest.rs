//! The search for the nearest codeword.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};

use super::stream::CudaStream;

static KERNELS: KernelSource =
    kernel_source!(shared ["label.cu", "power.cu", "reductions.cu"], "nearest.cu");

/// Indexed by whether the distance is Euclidean.
const ENTRIES: [&str; 2] = ["find_nearest<false>", "find_nearest<true>"];
const TILE: usize = 32;
const WARP_COUNT: u32 = 8;

/// `output` and `queries` are `query_count` x `width`, and `codewords` `codeword_count` x `width`.
/// `ids` has `query_count` elements, and `codes` has `code_count`.
#[repr(C)]
pub struct NearestArgs {
    pub output: usize,
    pub codes: usize,
    pub queries: usize,
    pub codewords: usize,
    pub ids: usize,
    pub bad_index_flag: usize,
    pub query_count: usize,
    pub codeword_count: usize,
    pub width: usize,
    pub code_count: usize,
    pub has_int_ids: bool,
}

/// # Safety
/// The addresses are of contiguous device arrays with the sizes in `args`, and the outputs overlap
/// no other array. `args.codeword_count` is between 1 and 2^32.
pub unsafe fn find_nearest(args: &NearestArgs, is_euclidean: bool, cuda: CudaStream) -> Result<()> {
    let config = LaunchConfig {
        blocks: [args.query_count.div_ceil(TILE).clamp(1, 1 << 20) as u32, 1, 1],
        threads: [TILE as u32, WARP_COUNT, 1],
        shared_bytes: 0,
    };
    // SAFETY: the arrays have the sizes in `args`, and the kernel checks each id.
    unsafe { KERNELS.launch(ENTRIES[usize::from(is_euclidean)], cuda.stream, config, args) }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES);
}
