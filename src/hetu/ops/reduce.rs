//! Reductions over axes.

use hetu_ops::reduce::ReduceOp::{Max, Mean, Min, Norm, Product, ScaledSum};
use hetu_ops::reduce::{self, compute_sum, reduce_axes};

use super::read_i32_list;
use crate::boundary::to_usize;
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuReduceSum = |x: Input, y: Output, axes: *const i32, count: i32, stream: Stream| {
        // SAFETY: `axes` is null or points to `count` values.
        compute_sum(x, unsafe { read_i32_list(axes, count, "axes") }?, y, stream)
    },
    DLGpuReduceMean = |x: Input, y: Output, axes: *const i32, count: i32, stream: Stream| {
        // SAFETY: `axes` is null or points to `count` values.
        reduce_axes(Mean, x, unsafe { read_i32_list(axes, count, "axes") }?, y, stream)
    },
    DLGpuReduceMin[6..] = |x: Input, y: Output, axes: *const i32, count: i32, stream: Stream| {
        // SAFETY: `axes` is null or points to `count` values.
        reduce_axes(Min, x, unsafe { read_i32_list(axes, count, "axes") }?, y, stream)
    },
    DLGpuReduceMul[6..] = |x: Input, y: Output, axes: *const i32, count: i32, stream: Stream| {
        // SAFETY: `axes` is null or points to `count` values.
        reduce_axes(Product, x, unsafe { read_i32_list(axes, count, "axes") }?, y, stream)
    },
    DLGpuReduceNorm1[6..] = |x: Input, y: Output, axes: *const i32, count: i32, stream: Stream| {
        // SAFETY: `axes` is null or points to `count` values.
        reduce_axes(Norm(1), x, unsafe { read_i32_list(axes, count, "axes") }?, y, stream)
    },
    DLGpuReduceNorm2[6..] = |x: Input, y: Output, axes: *const i32, count: i32, stream: Stream| {
        // SAFETY: `axes` is null or points to `count` values.
        reduce_axes(Norm(2), x, unsafe { read_i32_list(axes, count, "axes") }?, y, stream)
    },
    /// Writes the 2-norm to `y[index]`, and leaves the rest of `y` unchanged.
    DLGpuReduceNorm2Raw[6..] = |
        x: Input, y: Output, axes: *const i32, count: i32, index: i32, stream: Stream
    | {
        // SAFETY: `axes` is null or points to `count` values.
        let axes = unsafe { read_i32_list(axes, count, "axes") }?;
        reduce::reduce_into_row(Norm(2), x, axes, y, to_usize(index, "index")?, stream)
    },
    DLGpuReduceSumAxisZero = |x: Input, y: Output, stream: Stream| {
        compute_sum(x, &[0], y, stream)
    },
    _DLGpuReduceSumAxisZero = |x: Input, y: Output, _workspace: Unused, stream: Stream| {
        compute_sum(x, &[0], y, stream)
    },
    /// Sums each channel of the images `x`.
    DLGpuConv2d_reduce_sum = |x: Input, y: Output, stream: Stream| {
        compute_sum(x, &[0, 2, 3], y, stream)
    },
    /// `daddend` is `beta` times the sum of `dc` over `axis`.
    DLGpuAddmmGradient = |dc: Input, daddend: Output, axis: i32, beta: f32, stream: Stream| {
        reduce_axes(ScaledSum(beta), dc, &[axis], daddend, stream)
    },
    /// `indices` receives the index of each first maximum, as a float32 value.
    DLGpuMax[..4] = |x: Input, indices: Output, y: Output, axis: i32, stream: Stream| {
        reduce::find_maxima(x, axis, [indices, y], stream)
    },
    DLGpuMax[4..] = |x: Input, y: Output, axis: i32, stream: Stream| {
        reduce_axes(Max, x, &[axis], y, stream)
    },
    DLGpuMin = |x: Input, y: Output, axis: i32, stream: Stream| {
        reduce_axes(Min, x, &[axis], y, stream)
    },
    /// `order` is 1 or more.
    DLGpuNorm = |x: Input, y: Output, axis: i32, order: i32, stream: Stream| {
        reduce_axes(Norm(order), x, &[axis], y, stream)
    },
    /// `y` is the output of the forward call.
    DLGpuNormGradient = |
        x: Input, y: Input, dy: Input, dx: Output, axis: i32, order: i32, stream: Stream
    | {
        reduce::run_norm_backward([x, y, dy], axis, order, dx, stream)
    },
    /// `indices` receives the index of each first maximum in its own dtype, float32 or int32. NaN
    /// is the greatest value.
    DLGpuArgmax = |x: Input, indices: Output, axis: i32, stream: Stream| {
        reduce::find_max_indices(x, axis, indices, stream)
    },
    /// Where `is_full[i]` is 0, searches only the first `limit` elements along `axis` of `x[i]`.
    /// `is_full` and `indices` are int32.
    DLGpuArgmaxPartial[6..] = |
        x: Input, is_full: Input, indices: Output, axis: i32, limit: i32, stream: Stream
    | {
        reduce::find_partial_max_indices([x, is_full], axis, limit, indices, stream)
    },
    /// Counts the elements with `|x| < threshold` over `axes` of `workspace`, which is not
    /// accessed. It has the shape of `x`, or one axis that stands for all of them.
    DLGpuNumLessThan[6..] = |
        x: Input, workspace: Input, y: Output, threshold: f32, axes: *const i32, count: i32,
        stream: Stream
    | {
        // SAFETY: `axes` is null or points to `count` values.
        let axes = unsafe { read_i32_list(axes, count, "axes") }?;
        reduce::count_below(x, workspace, threshold, axes, y, stream)
    },
    /// `flags` receives `|x| < thresholds` as float32 values, whichever 4-byte dtype it declares,
    /// and `y` their sum over `axes`. `thresholds` is broadcast to the shape of `x`.
    DLGpuNumLessThanTensorThreshold[6..] = |
        x: Input, flags: Output, y: Output, thresholds: Input, axes: *const i32, count: i32,
        stream: Stream
    | {
        // SAFETY: `axes` is null or points to `count` values.
        let axes = unsafe { read_i32_list(axes, count, "axes") }?;
        reduce::flag_and_count_below([x, thresholds], axes, [flags, y], stream)
    },
    /// For each row `r` of `queries`, finds the first row of `codewords` with the least Euclidean
    /// distance, or else inner product. Stores it in `y[r]`, and its index in `codes[ids[r]]`.
    /// `codes` is float32, and `ids` float32 or int32. Rows with equal ids must be equal.
    DLGpuMinDist[6..] = |
        queries: Input, codewords: Input, codes: Output, ids: Input, y: Output, is_euclidean: u8,
        stream: Stream
    | {
        let inputs = [queries, codewords, ids];
        reduce::find_nearest_codewords(inputs, is_euclidean != 0, [y, codes], stream)
    },
};
