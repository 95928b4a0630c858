//! Bicubic resizing of image planes, and its gradient.

use hetu_core::Result;
use hetu_core::device::kernel::KernelSource;

use super::divisor::Divisor;
use super::launch::BLOCK_SIZE;
use super::sort::create_config;
use super::stream::CudaStream;
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous};

static KERNELS: KernelSource = kernel_source!("interpolate.cu");

/// Indexed by whether the kernel computes the gradient.
const ENTRIES: [&str; 2] = ["resize_planes", "resize_gradient"];
const PLANES_PER_THREAD: usize = 4;
/// A longer strip of rows filters fewer input rows twice, but leaves fewer threads.
const MAX_STRIP_LEN: usize = 32;
const MIN_THREAD_COUNT: usize = 1 << 18;

/// The largest height or width.
pub const MAX_LEN: usize = 1 << 30;

#[repr(C)]
#[derive(Clone, Copy)]
struct ResizeAxis {
    step: Divisor,
    denominator: Divisor,
    offset: usize,
    x_len: i32,
    y_len: i32,
    inverse_denominator: f32,
}

#[repr(C)]
struct ResizeArgs {
    output: usize,
    input: usize,
    plane_count: usize,
    thread_count: usize,
    strip_count: Divisor,
    output_width: Divisor,
    axes: [ResizeAxis; 2],
    strip_len: i32,
}

impl ResizeAxis {
    fn new(x_len: usize, y_len: usize, aligns_corners: bool) -> Self {
        // With one element in x, all coordinates give the same value.
        let (step, denominator, offset) = if aligns_corners && x_len > 1 {
            (x_len - 1, y_len.max(2) - 1, y_len.max(2) - 1)
        } else {
            (2 * x_len, 2 * y_len, x_len + y_len)
        };
        Self {
            step: Divisor::new(step),
            denominator: Divisor::new(denominator),
            offset,
            x_len: x_len as i32,
            y_len: y_len as i32,
            inverse_denominator: 1.0 / denominator as f32,
        }
    }
}

/// The arrays have four axes and equal numbers of planes, and are not empty. For the gradient,
/// `input` has the shape of the resized images.
pub fn resize_planes(
    input: &View,
    aligns_corners: bool,
    is_gradient: bool,
    output: &View,
    cuda: CudaStream,
) -> Result<()> {
    let (x, y) = if is_gradient { (output, input) } else { (input, output) };
    let (x, y, shape) = (x.shape(), y.shape(), output.shape());
    assert!(
        x[..2] == y[..2] && x[2..].iter().chain(&y[2..]).all(|len| (1..=MAX_LEN).contains(len))
    );
    let axes = [2, 3].map(|axis| ResizeAxis::new(x[axis], y[axis], aligns_corners));
    let plane_count = shape[0] * shape[1];
    let column_count = plane_count.div_ceil(PLANES_PER_THREAD) * shape[3];
    let strip_len = (column_count * shape[2] / MIN_THREAD_COUNT).clamp(2, MAX_STRIP_LEN);
    let strip_count = shape[2].div_ceil(strip_len);
    let thread_count = column_count * strip_count;
    let entry = ENTRIES[usize::from(is_gradient)];
    let config = create_config(thread_count.div_ceil(BLOCK_SIZE), BLOCK_SIZE);
    let stream = Some(cuda.stream);
    with_contiguous([output], [input], InPlace::Unsupported, stream, |[output], [input]| {
        let args = ResizeArgs {
            output,
            input,
            plane_count,
            thread_count,
            strip_count: Divisor::new(strip_count),
            output_width: Divisor::new(shape[3]),
            axes,
            strip_len: strip_len as i32,
        };
        // SAFETY: the arrays are contiguous and disjoint, and the kernel clamps each index to the
        // lengths in `axes`.
        unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
    })
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES);
}
