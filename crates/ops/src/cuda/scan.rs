//! Cumulative sums along one axis. The same input gives the same bits in every run.

use hetu_core::Result;
use hetu_core::device::kernel::KernelSource;

use super::divisor::Divisor;
use super::launch::{BLOCK_SIZE, are_vector_aligned, get_lane_count};
use super::sort::{Workspace, create_config};
use super::stream::CudaStream;

static KERNELS: KernelSource = kernel_source!("scan.cu");

/// Indexed by whether the kernel is vectorized, then by whether a warp has the usual number of
/// sequences for that: 32 columns, or one row.
const ENTRIES: [[&str; 2]; 2] = [
    ["cumulative_sum<0, 1>", "cumulative_sum<32, 1>"],
    ["cumulative_sum<0, 4>", "cumulative_sum<1, 4>"],
];
/// The elements of each thread.
const SCAN_ITEMS: usize = 32;
const WARPS_PER_BLOCK: usize = BLOCK_SIZE / 32;

#[repr(C)]
struct ScanArgs {
    output: usize,
    input: usize,
    nodes: usize,
    stride: Divisor,
    len: usize,
    sequence_count: usize,
    lane_sequence_count: u32,
    warp_count: u32,
    tile_count: u32,
    strip_count: u32,
    bias: f32,
}

/// Stores the inclusive sums along the middle axis of `shape`, plus `bias`.
///
/// # Safety
/// `input` and `output` are contiguous float32 device arrays of `shape`, which has no length 0.
/// They are disjoint or the same.
pub unsafe fn compute_cumulative_sum(
    input: usize,
    output: usize,
    shape: [usize; 3],
    bias: f32,
    cuda: CudaStream,
) -> Result<()> {
    let [outer_count, len, stride] = shape;
    let sequence_count = outer_count * stride;
    let is_vectorized =
        stride == 1 && len.is_multiple_of(4) && are_vector_aligned(&[input, output]);
    let [len, pack_count] =
        [len, SCAN_ITEMS].map(|count| if is_vectorized { count / 4 } else { count });
    // Adjacent sequences get adjacent lanes, and the remaining lanes go along the axis.
    let lane_count = (32 / stride.next_power_of_two()).clamp(1, get_lane_count(len, pack_count));
    let lane_sequence_count = 32 / lane_count;
    let total_warp_count = len.div_ceil(lane_count * pack_count);
    let warp_count = total_warp_count.next_power_of_two().min(WARPS_PER_BLOCK);
    let tile_count = total_warp_count.div_ceil(warp_count);
    let strip_count = sequence_count.div_ceil(lane_sequence_count * WARPS_PER_BLOCK / warp_count);

    let arity = BLOCK_SIZE / lane_sequence_count;
    let level_sizes = std::iter::successors(Some(tile_count), |count| Some(count.div_ceil(arity)));
    let node_count: usize = level_sizes.take_while(|&count| count > 1).sum();
    let sizes = [node_count * sequence_count * size_of::<u64>()];
    let workspace = (node_count > 0).then(|| Workspace::new(sizes, 1, cuda)).transpose()?;
    let args = ScanArgs {
        output,
        input,
        nodes: workspace.as_ref().map_or(0, |workspace| workspace.addresses[0]),
        stride: Divisor::new(stride),
        len,
        sequence_count,
        lane_sequence_count: lane_sequence_count as u32,
        warp_count: warp_count as u32,
        tile_count: tile_count as u32,
        strip_count: strip_count as u32,
        bias,
    };
    let config = create_config(tile_count * strip_count, BLOCK_SIZE);
    let is_usual = lane_sequence_count == if is_vectorized { 1 } else { 32 };
    let entry = ENTRIES[usize::from(is_vectorized)][usize::from(is_usual)];
    // SAFETY: the arrays have the sizes in `args`, and the nodes are cleared.
    unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES.concat());
}
