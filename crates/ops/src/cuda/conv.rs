//! Direct 3 x 3 convolution. With few channels, most of a tile of cuDNN's matrix products is empty.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::Scratch;

use super::divisor::Divisor;
use super::launch::are_vector_aligned;
use super::reduce::{ReductionParams, get_column_axes};
use super::reductions::SUM;
use super::stream::CudaStream;
use crate::params::{ConvParams, ConvPass};

pub(super) static CONVOLVE_SOURCE: KernelSource =
    kernel_source!(shared["conv.cu"], "conv_forward.cu");
pub(super) static FILTER_GRADIENT_SOURCE: KernelSource =
    kernel_source!(shared["conv.cu"], "conv_filter_gradient.cu");

pub(super) const CONVOLVE_ENTRY: &str = "convolve";
pub(super) const FILTER_GRADIENT_ENTRY: &str = "sum_filter_gradient";

const TILE_HEIGHT: usize = 2;
const TILE_WIDTH: usize = 4;
const GROUP_LEN: usize = 8;
const WARP_COUNT: usize = 4;
const MAX_CHANNELS: usize = 64;
/// With more channels, cuDNN's Winograd engines are faster, except on small planes.
const MAX_CHANNELS_FOR_LARGE_PLANES: usize = 32;
const MAX_SMALL_PLANE_LEN: usize = 64;
/// For the filter gradient: about as many blocks as a large GPU runs at once.
const TARGET_BLOCK_COUNT: usize = 384;

#[repr(C)]
struct ConvArgs {
    x: usize,
    factor: usize,
    output: usize,
    tiles_per_row: Divisor,
    tiles_per_column: Divisor,
    tile_count: u32,
    height: u32,
    width: u32,
    channel_counts: [u32; 2],
    is_transposed: bool,
}

/// Returns the channel counts of the kernel's x and y, which the data gradient swaps.
fn get_channel_counts(params: &ConvParams) -> [usize; 2] {
    match params.pass {
        ConvPass::DataGradient => [params.y_shape[1], params.x_shape[1]],
        _ => [params.x_shape[1], params.y_shape[1]],
    }
}

/// Whether [`run_convolution`] serves this pass on the arrays at `addresses`.
pub fn is_supported(params: &ConvParams, addresses: &[usize; 3]) -> bool {
    let ([image_count, _, height, width], window) = (params.x_shape, params.window);
    let [x_channel_count, y_channel_count] = get_channel_counts(params);
    let channel_count = x_channel_count.max(y_channel_count);
    let max_channel_count =
        match height * width <= MAX_SMALL_PLANE_LEN && params.pass != ConvPass::FilterGradient {
            true => MAX_CHANNELS,
            false => MAX_CHANNELS_FOR_LARGE_PLANES,
        };
    (window.size, window.padding, window.stride) == ([3; 2], [1; 2], [1; 2])
        && channel_count <= max_channel_count
        && y_channel_count.is_multiple_of(GROUP_LEN)
        && height.is_multiple_of(TILE_HEIGHT)
        && width.is_multiple_of(TILE_WIDTH)
        && image_count * channel_count * height * width < 1 << 31
        && are_vector_aligned(addresses)
}

/// # Safety
/// The addresses are of contiguous, non-empty float32 device arrays with the shapes in `params`, in
/// the order of `ConvPass::order_operands`, and [`is_supported`] accepts them. `output` is disjoint
/// from the inputs.
pub unsafe fn run_convolution(
    params: &ConvParams,
    [a, b]: [usize; 2],
    output: usize,
    cuda: CudaStream,
) -> Result<()> {
    let [image_count, _, height, width] = params.x_shape;
    let channel_counts @ [x_channel_count, y_channel_count] = get_channel_counts(params);
    let tile_count = image_count * height * width / (TILE_HEIGHT * TILE_WIDTH);
    let is_transposed = params.pass == ConvPass::DataGradient;
    let [x, factor] = if is_transposed { [b, a] } else { [a, b] };
    let args = ConvArgs {
        x,
        factor,
        output,
        tiles_per_row: Divisor::new(width / TILE_WIDTH),
        tiles_per_column: Divisor::new(height / TILE_HEIGHT),
        tile_count: tile_count as u32,
        height: height as u32,
        width: width as u32,
        channel_counts: channel_counts.map(|count| count as u32),
        is_transposed,
    };
    let create_config = |blocks: [usize; 3]| LaunchConfig {
        blocks: blocks.map(|count| count as u32),
        threads: [32, WARP_COUNT as u32, 1],
        shared_bytes: 0,
    };
    let (warp_count, group_count) = (tile_count.div_ceil(32), y_channel_count / GROUP_LEN);
    if params.pass != ConvPass::FilterGradient {
        let config = create_config([warp_count, group_count, 1]);
        // SAFETY: the tiles cover exactly the arrays, whose rows are aligned for vectors.
        return unsafe { CONVOLVE_SOURCE.launch(CONVOLVE_ENTRY, cuda.stream, config, &args) };
    }
    let x_group_count = x_channel_count.div_ceil(WARP_COUNT);
    let split_count = (TARGET_BLOCK_COUNT / (group_count * x_group_count)).min(warp_count);
    let config = create_config([split_count, group_count, x_group_count]);
    let filter_len: usize = params.filter_shape.iter().product();
    let partials = Scratch::new(cuda.stream, split_count * filter_len * size_of::<f32>())?;
    let args = ConvArgs { output: partials.span().address(), ..args };
    let axes = get_column_axes([split_count, filter_len]);
    // SAFETY: as above, and `partials` has a copy of the filters for each split.
    unsafe {
        FILTER_GRADIENT_SOURCE.launch(FILTER_GRADIENT_ENTRY, cuda.stream, config, &args)?;
        SUM.launch(output, args.output, &axes, ReductionParams::from_constant(1.0), cuda)
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    CONVOLVE_SOURCE.assert_compiles([CONVOLVE_ENTRY]);
    FILTER_GRADIENT_SOURCE.assert_compiles([FILTER_GRADIENT_ENTRY]);
}
