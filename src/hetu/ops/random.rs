//! The random state, initializers and dropout.

use std::ffi::c_void;

use hetu_core::Result;
use hetu_ops::random::{self, Distribution};
use hetu_ops::seed::{self, Seed, get_global_seed, get_step_seed, take_global_seed};

use crate::boundary::{try_mut, try_ref};
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

/// Generates a seed, stores it at `pointer`, and returns it.
///
/// # Safety
/// `pointer` is null or valid for writes.
unsafe fn store_new_seed(pointer: *mut u64) -> Result<u64> {
    // SAFETY: `pointer` is null or valid for writing a `u64`.
    let seed = unsafe { try_mut(pointer, "seed") }?;
    *seed = seed::generate_seed()?;
    Ok(*seed)
}

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// The random state is a seed and a sequence number, both 0 at first. Each random operator
    /// increments the sequence number and then uses the pair. This leaves the number unchanged.
    SetRandomSeed[6..] = |seed: u64| {
        seed::set_global_key(seed);
        Ok(())
    },
    GetSeed[6..] = |_void: Void| -> Result<u64> Ok(get_global_seed().key),
    GetSeedSeqNum[6..] = |_void: Void| -> Result<u64> Ok(get_global_seed().sequence_number),
    /// Adds `step` to the sequence number, modulo 2^64.
    StepSeqNum[6..] = |step: u64| {
        seed::advance_global_seed(step);
        Ok(())
    },
    DLGpuUniformInit[..6] = |array: Output, low: f32, high: f32, seed: u64, stream: Stream| {
        Distribution::Uniform.fill_array(array, [low, high], seed.into(), stream)
    },
    DLGpuNormalInit[..6] = |array: Output, mean: f32, stddev: f32, seed: u64, stream: Stream| {
        Distribution::Normal.fill_array(array, [mean, stddev], seed.into(), stream)
    },
    DLGpuTruncatedNormalInit[..6] = |
        array: Output, mean: f32, stddev: f32, seed: u64, stream: Stream
    | {
        Distribution::TruncatedNormal.fill_array(array, [mean, stddev], seed.into(), stream)
    },
    DLGpuUniformInit[6..] = |array: Output, low: f32, high: f32, stream: Stream| {
        Distribution::Uniform.fill_array(array, [low, high], take_global_seed(), stream)
    },
    DLGpuNormalInit[6..] = |array: Output, mean: f32, stddev: f32, stream: Stream| {
        Distribution::Normal.fill_array(array, [mean, stddev], take_global_seed(), stream)
    },
    DLGpuTruncatedNormalInit[6..] = |array: Output, mean: f32, stddev: f32, stream: Stream| {
        Distribution::TruncatedNormal.fill_array(array, [mean, stddev], take_global_seed(), stream)
    },
    /// Samples only values that are at least two standard deviations from the mean.
    DLGpuReversedTruncatedNormalInit[6..] = |
        array: Output, mean: f32, stddev: f32, stream: Stream
    | {
        let seed = take_global_seed();
        Distribution::ReversedTruncatedNormal.fill_array(array, [mean, stddev], seed, stream)
    },
    DLGpuGumbelInit[6..] = |array: Output, stream: Stream| {
        random::fill_gumbel(array, take_global_seed(), stream)
    },
    /// Writes int32 values from `low` to `high - 1`.
    DLGpuRandomInt[6..] = |array: IntOutput, low: i32, high: i32, stream: Stream| {
        random::fill_integers(array, [low, high], take_global_seed(), stream)
    },
    /// Zeroes each element with `drop_probability`. `*seed` receives the seed of the mask, which
    /// the gradient takes.
    DLGpuDropout[..6] = |
        x: Input, drop_probability: f32, y: Output, seed: *mut u64, stream: Stream
    | {
        // SAFETY: `seed` is null or valid for writing a `u64`.
        let seed = unsafe { store_new_seed(seed) }?;
        random::apply_dropout(x, drop_probability, y, seed.into(), stream)
    },
    DLGpuDropoutGradient[..3] = |
        dy: Input, drop_probability: f32, dx: Output, seed: u64, stream: Stream
    | {
        random::apply_dropout(dy, drop_probability, dx, seed.into(), stream)
    },
    /// Zeroes each element with `drop_probability`. `GetSeedSeqNum` then returns the sequence
    /// number of the mask.
    DLGpuDropout[6..] = |x: Input, drop_probability: f32, y: Output, stream: Stream| {
        random::apply_dropout(x, drop_probability, y, take_global_seed(), stream)
    },
    /// Takes the zeros of the forward output `y` as the mask.
    DLGpuDropoutGradient[3..] = |
        dy: Input, y: Input, drop_probability: f32, dx: Output, stream: Stream
    | {
        random::compute_dropout_gradient([y, dy], drop_probability, dx, stream)
    },
    DLGpuDropoutGradient_recompute[3..6] = |
        dy: Input, drop_probability: f32, dx: Output, seed: u64, stream: Stream
    | {
        random::apply_dropout(dy, drop_probability, dx, seed.into(), stream)
    },
    /// Leaves the random state unchanged.
    DLGpuDropoutGradient_recompute[6..] = |
        dy: Input, drop_probability: f32, dx: Output, sequence_number: u64, stream: Stream
    | {
        let seed = Seed { sequence_number, ..get_global_seed() };
        random::apply_dropout(dy, drop_probability, dx, seed, stream)
    },
    /// Drops whole channels of each image.
    DLGpuDropout2d = |x: Input, drop_probability: f32, y: Output, seed: *mut u64, stream: Stream| {
        // SAFETY: `seed` is null or valid for writing a `u64`.
        let seed = unsafe { store_new_seed(seed) }?;
        random::apply_channel_dropout(x, drop_probability, y, seed.into(), stream)
    },
    DLGpuDropout2dGradient = |
        dy: Input, drop_probability: f32, dx: Output, seed: u64, stream: Stream
    | {
        random::apply_channel_dropout(dy, drop_probability, dx, seed.into(), stream)
    },
    /// Allocates nothing: `*reserve` receives the seed, not an address, and `*reserve_size` 0.
    CuDNN_DLGpuDropout = |
        x: Input, drop_probability: f32, y: Output, reserve_size: *mut i32,
        reserve: *mut *mut c_void, _allocate: i32, stream: Stream
    | {
        // SAFETY: `reserve_size` is null or valid for writing an `i32`.
        *unsafe { try_mut(reserve_size, "reserve_size") }? = 0;
        // SAFETY: `reserve` is null or valid for writing a pointer, which has the size of a `u64`.
        let seed = unsafe { store_new_seed(reserve.cast()) }?;
        random::apply_dropout(x, drop_probability, y, seed.into(), stream)
    },
    CuDNN_DLGpuDropout_gradient = |
        dy: Input, drop_probability: f32, dx: Output, _reserve_size: *mut i32,
        reserve: *mut *mut c_void, stream: Stream
    | {
        // SAFETY: `reserve` is null or points to the seed that the forward call stored.
        let seed = *unsafe { try_ref(reserve.cast::<u64>(), "reserve") }?;
        random::apply_dropout(dy, drop_probability, dx, seed.into(), stream)
    },
    /// Keeps each element with `keep_probability`. The masks change with the first call after a
    /// gradient call.
    cpu_Dropout[..6] = |x: Input, keep_probability: f32, y: Output| {
        let seed = get_step_seed(x.shape(), false)?;
        random::apply_dropout(x, 1.0 - keep_probability, y, seed.into(), None)
    },
    cpu_Dropout_Gradient[..6] = |dy: Input, keep_probability: f32, dx: Output| {
        let seed = get_step_seed(dy.shape(), true)?;
        random::apply_dropout(dy, 1.0 - keep_probability, dx, seed.into(), None)
    },
    /// Keeps each element with `keep_probability`. `GetSeedSeqNum` then returns the sequence number
    /// of the mask.
    cpu_Dropout[6..] = |x: Input, keep_probability: f32, y: Output| {
        random::apply_dropout(x, 1.0 - keep_probability, y, take_global_seed(), None)
    },
    cpu_Dropout_Gradient[6..] = |
        dy: Input, keep_probability: f32, dx: Output, sequence_number: u64
    | {
        let seed = Seed { sequence_number, ..get_global_seed() };
        random::apply_dropout(dy, 1.0 - keep_probability, dx, seed, None)
    },
    cpu_UniformInit[..6] = |array: Output, low: f32, high: f32, seed: u64| {
        Distribution::Uniform.fill_array(array, [low, high], seed.into(), None)
    },
    cpu_NormalInit[..6] = |array: Output, mean: f32, stddev: f32, seed: u64| {
        Distribution::Normal.fill_array(array, [mean, stddev], seed.into(), None)
    },
    cpu_TruncatedNormalInit[..6] = |array: Output, mean: f32, stddev: f32, seed: u64| {
        Distribution::TruncatedNormal.fill_array(array, [mean, stddev], seed.into(), None)
    },
    cpu_UniformInit[6..] = |array: Output, low: f32, high: f32| {
        Distribution::Uniform.fill_array(array, [low, high], take_global_seed(), None)
    },
    cpu_NormalInit[6..] = |array: Output, mean: f32, stddev: f32| {
        Distribution::Normal.fill_array(array, [mean, stddev], take_global_seed(), None)
    },
    cpu_TruncatedNormalInit[6..] = |array: Output, mean: f32, stddev: f32| {
        Distribution::TruncatedNormal.fill_array(array, [mean, stddev], take_global_seed(), None)
    },
    /// Samples only values that are at least two standard deviations from the mean.
    cpu_ReversedTruncatedNormalInit[6..] = |array: Output, mean: f32, stddev: f32| {
        let seed = take_global_seed();
        Distribution::ReversedTruncatedNormal.fill_array(array, [mean, stddev], seed, None)
    },
};
