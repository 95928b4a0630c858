//! Concatenates two arrays.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::divisor::Divisor;
use super::launch::are_vector_aligned;
use super::stream::CudaStream;
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous};

static KERNELS: KernelSource = kernel_source!("concat.cu");

/// Indexed by whether the kernel is vectorized.
const ENTRIES: [&str; 2] = ["concat_rows<1>", "concat_rows<4>"];

#[repr(C)]
struct ConcatArgs {
    /// `output`, `first` and `second`.
    addresses: [usize; 3],
    count: usize,
    first_width: usize,
    width: Divisor,
}

/// Treats each array as `row_count` rows, and concatenates the corresponding rows of the inputs.
pub fn concat_rows(
    inputs: [&View; 2],
    row_count: usize,
    output: &View,
    cuda: CudaStream,
) -> Result<()> {
    let (count, [first_count, second_count]) =
        (output.element_count(), inputs.map(View::element_count));
    if count == 0 {
        return Ok(());
    }
    let (first_width, width) = (first_count / row_count, count / row_count);
    assert!(first_count == row_count * first_width);
    assert!(first_count + second_count == row_count * width);
    let [first, second] = inputs.map(|input| input.view_bits_as(DType::F32));
    let (first, second, output) = (first?, second?, output.view_bits_as(DType::F32)?);
    let (inputs, output, stream) = ([&*first, &*second], &*output, Some(cuda.stream));
    with_contiguous([output], inputs, InPlace::Unsupported, stream, |[output], [first, second]| {
        let addresses = [output, first, second];
        let is_vectorized =
            (first_width | width).is_multiple_of(4) && are_vector_aligned(&addresses);
        let [count, first_width, width] =
            [count, first_width, width].map(|len| if is_vectorized { len / 4 } else { len });
        let args = ConcatArgs { addresses, count, first_width, width: Divisor::new(width) };
        let entry = ENTRIES[usize::from(is_vectorized)];
        // SAFETY: the arrays are contiguous, the output is disjoint, and the sizes are asserted.
        unsafe { KERNELS.launch(entry, cuda.stream, LaunchConfig::for_items(count), &args) }
    })
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES);
}
