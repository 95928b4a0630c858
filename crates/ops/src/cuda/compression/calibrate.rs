//! Quantizes each row of a matrix to its own range.

use hetu_core::Result;
use hetu_core::device::kernel::KernelSource;
use hetu_core::memory::DType;

use super::configure_row_launch;
use crate::cuda::CudaStream;
use crate::seed::Seed;

static KERNELS: KernelSource =
    kernel_source!(shared["random.cu"], "quantize_formulas.cu", "calibrate.cu");

/// Indexed by whether a code has 16 bits, then by whether the kernel is vectorized.
const ENTRIES: [[&str; 2]; 2] = [
    ["calibrate_and_quantize<unsigned char, 1>", "calibrate_and_quantize<unsigned char, 4>"],
    ["calibrate_and_quantize<unsigned short, 1>", "calibrate_and_quantize<unsigned short, 4>"],
];

#[repr(C)]
pub struct CalibrateArgs {
    pub codes: usize,
    pub pairs: usize,
    pub values: usize,
    pub row_count: usize,
    pub width: usize,
    pub seed: Seed,
}

/// # Safety
/// The addresses in `args` are of aligned, contiguous, disjoint device arrays of the sizes that it
/// states. The codes have `dtype`, which has 8 or 16 bits.
pub unsafe fn quantize_rows(args: &CalibrateArgs, dtype: DType, cuda: CudaStream) -> Result<()> {
    let is_vectorized = args.width.is_multiple_of(4)
        && args.values.is_multiple_of(16)
        && args.codes.is_multiple_of(4 * dtype.size());
    let entry = ENTRIES[usize::from(dtype.size() == 2)][usize::from(is_vectorized)];
    let pack_count = if is_vectorized { args.width / 4 } else { args.width };
    let config = configure_row_launch(args.row_count, pack_count);
    // SAFETY: the arrays have the sizes in `args`, and are accessed as vectors only where aligned.
    unsafe { KERNELS.launch(entry, cuda.stream, config, args) }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES.as_flattened());
}
