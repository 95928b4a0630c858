//! Batch normalization. There are no atomics, so the same input gives the same bits in every run.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::Scratch;

use super::divisor::Divisor;
use super::launch::{BLOCK_SIZE, are_vector_aligned};
use super::stream::CudaStream;
use crate::params::BatchNormParams;

pub(super) static KERNELS: KernelSource = kernel_source!("batch_norm.cu");

/// Indexed by whether the kernel is vectorized.
type EntryNames = [&'static str; 2];
pub(super) const FORWARD_ENTRIES: EntryNames = ["batch_norm<1>", "batch_norm<4>"];
pub(super) const GRADIENT_ENTRIES: EntryNames =
    ["batch_norm_gradient<1>", "batch_norm_gradient<4>"];

const WARP_SIZE: usize = 32;
const MOMENTS_SIZE: usize = 5 * size_of::<f32>();
/// Splitting a channel needs a second launch, which takes longer than this many chunks.
const MAX_UNSPLIT_CHUNKS: usize = 4;
/// Enough blocks to saturate a large GPU.
const SATURATING_BLOCK_COUNT: usize = 1024;
const TARGET_BLOCK_COUNT: usize = 4 * SATURATING_BLOCK_COUNT;
/// Each block of the second launch merges the moments of all splits.
const MAX_SPLITS_PER_LANE: usize = 8;
/// A plane with fewer elements fills no memory sector, so adjacent threads take adjacent channels.
const MIN_COALESCED_PLANE_LEN: usize = 8;

#[repr(u32)]
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Fused,
    Reduce,
    Apply,
    Inference,
}

#[repr(C)]
#[derive(Default)]
struct BatchNormArgs {
    x: usize,
    dy: usize,
    scale: usize,
    bias: usize,
    output: usize,
    running_statistics: [usize; 2],
    saved_statistics: [usize; 2],
    parameter_gradients: [usize; 2],
    partials: usize,
    channel_count: usize,
    pack_count: usize,
    split_len: usize,
    position_step: usize,
    offset_step: usize,
    plane_len: Divisor,
    epsilon: f32,
    momentum: f32,
    phase: Phase,
}

/// # Safety
/// `inputs` are x, scale and bias; `outputs` are y, the running mean and variance, and optionally
/// the saved mean and inverse standard deviation, and overlap no other array. All are contiguous
/// float32 device arrays: x and y of `params.shape`, the others of one element for each channel.
pub unsafe fn run_training(
    params: &BatchNormParams,
    [x, scale, bias]: [usize; 3],
    outputs: &[usize],
    momentum: f32,
    cuda: CudaStream,
) -> Result<()> {
    let args = BatchNormArgs {
        x,
        scale,
        bias,
        output: outputs[0],
        running_statistics: [outputs[1], outputs[2]],
        saved_statistics: outputs[3..].try_into().unwrap_or_default(),
        momentum,
        ..BatchNormArgs::default()
    };
    // SAFETY: `args` has each array that training accesses.
    unsafe { args.launch(FORWARD_ENTRIES, params, cuda) }
}

/// # Safety
/// As for [`run_training`], with the running `mean` and `variance` as inputs.
pub unsafe fn run_inference(
    params: &BatchNormParams,
    [x, scale, bias, mean, variance]: [usize; 5],
    y: usize,
    cuda: CudaStream,
) -> Result<()> {
    let args = BatchNormArgs {
        x,
        scale,
        bias,
        output: y,
        running_statistics: [mean, variance],
        phase: Phase::Inference,
        ..BatchNormArgs::default()
    };
    // SAFETY: `args` has each array that inference accesses.
    unsafe { args.launch(FORWARD_ENTRIES, params, cuda) }
}

/// # Safety
/// The outputs overlap no other array. All are contiguous float32 device arrays: `dy`, `x` and `dx`
/// of `params.shape`, and the others of one element for each channel.
pub unsafe fn run_backward(
    params: &BatchNormParams,
    [dy, x, scale]: [usize; 3],
    [dx, dscale, dbias]: [usize; 3],
    cuda: CudaStream,
) -> Result<()> {
    let parameter_gradients = [dscale, dbias];
    let args =
        BatchNormArgs { x, dy, scale, output: dx, parameter_gradients, ..BatchNormArgs::default() };
    // SAFETY: `args` has each array that the gradient accesses.
    unsafe { args.launch(GRADIENT_ENTRIES, params, cuda) }
}

impl BatchNormArgs {
    /// # Safety
    /// `self` has the arrays that `entries` access in its phase, with the shapes of `params`.
    unsafe fn launch(
        mut self,
        entries: EntryNames,
        params: &BatchNormParams,
        cuda: CudaStream,
    ) -> Result<()> {
        let [_, channel_count, height, width] = params.shape;
        let is_vectorized = (height * width).is_multiple_of(4)
            && are_vector_aligned(&[self.x, self.dy, self.output]);
        let entry = entries[usize::from(is_vectorized)];
        let config = self.plan_launch(params, if is_vectorized { 4 } else { 1 });
        // SAFETY: the kernel addresses only elements of `params.shape`, as vectors only if aligned,
        // and `partials` only in the phases for which it is set below.
        let launch_kernel =
            |args: &Self| unsafe { KERNELS.launch(entry, cuda.stream, config, args) };
        let split_count = config.blocks[1] as usize;
        if split_count == 1 || self.phase == Phase::Inference {
            return launch_kernel(&self);
        }
        let partials = Scratch::new(cuda.stream, channel_count * split_count * MOMENTS_SIZE)?;
        self.partials = partials.span().address();
        [Phase::Reduce, Phase::Apply].into_iter().try_for_each(|phase| {
            self.phase = phase;
            launch_kernel(&self)
        })
    }

    /// Sets the fields that follow from `params`, for packs of `pack_len` elements.
    fn plan_launch(&mut self, params: &BatchNormParams, pack_len: usize) -> LaunchConfig {
        let [image_count, channel_count, height, width] = params.shape;
        let chunk_len = if pack_len == 1 { 8 } else { 4 };
        let plane_len = height * width / pack_len;
        let pack_count = image_count * plane_len;
        let channels_per_block = match height * width {
            ..MIN_COALESCED_PLANE_LEN => WARP_SIZE,
            _ => (BLOCK_SIZE * chunk_len / pack_count.next_power_of_two()).clamp(1, WARP_SIZE),
        };
        let channels_per_block = channels_per_block.min(channel_count.next_power_of_two());
        let lane_count = BLOCK_SIZE / channels_per_block;
        let group_count = channel_count.div_ceil(channels_per_block);
        let chunk_count = pack_count.div_ceil(chunk_len * lane_count);
        let max_split_count = match chunk_count {
            ..=MAX_UNSPLIT_CHUNKS => 1,
            _ if group_count >= SATURATING_BLOCK_COUNT => 1,
            _ => TARGET_BLOCK_COUNT.div_ceil(group_count).min(MAX_SPLITS_PER_LANE * lane_count),
        };
        self.split_len = chunk_count.div_ceil(max_split_count) * chunk_len * lane_count;
        self.position_step = lane_count % plane_len;
        self.offset_step = lane_count / plane_len * channel_count * plane_len + self.position_step;
        self.plane_len = Divisor::new(plane_len);
        (self.channel_count, self.pack_count) = (channel_count, pack_count);
        self.epsilon = params.epsilon;
        let split_count = pack_count.div_ceil(self.split_len);
        LaunchConfig {
            blocks: [group_count as u32, split_count as u32, 1],
            threads: [channels_per_block as u32, lane_count as u32, 1],
            shared_bytes: 0,
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles([FORWARD_ENTRIES, GRADIENT_ENTRIES].concat());
}
