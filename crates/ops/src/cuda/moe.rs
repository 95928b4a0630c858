//! The hinge of the alignment loss of a mixture of experts, and its gradient.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};

use super::launch::{are_vector_aligned, get_lane_count};
use super::stream::CudaStream;
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous};

static KERNELS: KernelSource = kernel_source!("gather.cu", "moe.cu");

/// Indexed by whether the kernel computes the gradient, then by whether it is vectorized.
const ENTRIES: [[&str; 2]; 2] = [
    ["apply_hinge<1, false>", "apply_hinge<4, false>"],
    ["apply_hinge<1, true>", "apply_hinge<4, true>"],
];

#[repr(C)]
struct HingeArgs {
    output: usize,
    /// `gates`, `groups`, `experts` and `dy`.
    inputs: [usize; 4],
    bad_index_flag: usize,
    row_count: usize,
    width: usize,
    group_count: usize,
    group_width: usize,
    lane_shift: u32,
}

/// `groups` and `experts` have an index for each row of `gates`. With `dy`, computes the gradient.
pub fn apply_hinge(
    [gates, groups, experts]: [&View; 3],
    dy: Option<&View>,
    group_count: usize,
    output: &View,
    cuda: CudaStream,
) -> Result<()> {
    let (count, row_count) = (output.element_count(), groups.element_count());
    if count == 0 {
        return Ok(());
    }
    let (width, inputs) = (count / row_count, [gates, groups, experts, dy.unwrap_or(gates)]);
    let expected_counts = [row_count * width, row_count, row_count, count];
    assert_eq!(inputs.map(View::element_count), expected_counts);
    with_contiguous(
        [output],
        inputs,
        InPlace::Unsupported,
        Some(cuda.stream),
        |[output], inputs| {
            let is_vectorized =
                width.is_multiple_of(4) && are_vector_aligned(&[output, inputs[0], inputs[3]]);
            let lane_count =
                get_lane_count(if is_vectorized { width / 4 } else { width }, 2).min(32);
            let args = HingeArgs {
                output,
                inputs,
                bad_index_flag: cuda.get_bad_index_flag()?,
                row_count,
                width,
                group_count,
                group_width: width / group_count,
                lane_shift: lane_count.ilog2(),
            };
            let entry = ENTRIES[usize::from(dy.is_some())][usize::from(is_vectorized)];
            let config = LaunchConfig::for_items(row_count * lane_count);
            // SAFETY: the arrays are contiguous with the asserted sizes, the output is disjoint,
            // and the kernel checks each index.
            unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
        },
    )
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES.concat());
}
