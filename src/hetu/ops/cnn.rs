//! Convolution, pooling and batch normalization, over images in NCHW order.

use hetu_ops::batch_norm;
use hetu_ops::conv::ConvPass::{DataGradient, FilterGradient, Forward};
use hetu_ops::conv::{run_convolution, run_convolution_with_bias};
use hetu_ops::pool::{self, PoolMode};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    CuDNN_DLGpuConv2d[..2] = |
        x: Input, filters: Input, y: Output, padding: i32, stride: i32, stream: Stream
    | {
        run_convolution(Forward, [x, filters, y], [padding; 2], [stride; 2], stream)
    },
    CuDNN_DLGpuConv2d_Gradient_of_Data[..2] = |
        filters: Input, dy: Input, dx: Output, padding: i32, stride: i32, stream: Stream
    | {
        run_convolution(DataGradient, [dx, filters, dy], [padding; 2], [stride; 2], stream)
    },
    CuDNN_DLGpuConv2d_Gradient_of_Filter[..2] = |
        x: Input, dy: Input, dfilters: Output, padding: i32, stride: i32, stream: Stream
    | {
        run_convolution(FilterGradient, [x, dfilters, dy], [padding; 2], [stride; 2], stream)
    },
    CuDNN_DLGpuConv2d[2..] = |
        x: Input, filters: Input, y: Output, padding_h: i32, padding_w: i32, stride_h: i32,
        stride_w: i32, stream: Stream
    | {
        let (padding, stride) = ([padding_h, padding_w], [stride_h, stride_w]);
        run_convolution(Forward, [x, filters, y], padding, stride, stream)
    },
    CuDNN_DLGpuConv2d_Gradient_of_Data[2..] = |
        filters: Input, dy: Input, dx: Output, padding_h: i32, padding_w: i32, stride_h: i32,
        stride_w: i32, stream: Stream
    | {
        let (padding, stride) = ([padding_h, padding_w], [stride_h, stride_w]);
        run_convolution(DataGradient, [dx, filters, dy], padding, stride, stream)
    },
    CuDNN_DLGpuConv2d_Gradient_of_Filter[2..] = |
        x: Input, dy: Input, dfilters: Output, padding_h: i32, padding_w: i32, stride_h: i32,
        stride_w: i32, stream: Stream
    | {
        let (padding, stride) = ([padding_h, padding_w], [stride_h, stride_w]);
        run_convolution(FilterGradient, [x, dfilters, dy], padding, stride, stream)
    },
    /// `bias` has one element for each channel of `y`.
    Cudnn_Conv2dAddBias = |
        x: Input, filters: Input, bias: Input, y: Output, padding_h: i32, padding_w: i32,
        stride_h: i32, stride_w: i32, stream: Stream
    | {
        let (padding, stride) = ([padding_h, padding_w], [stride_h, stride_w]);
        run_convolution_with_bias([x, filters, bias, y], padding, stride, stream)
    },
    DLGpuConv2d = |
        x: Input, filters: Input, y: Output, _workspace: Unused, padding: i32, stride: i32,
        stream: Stream
    | {
        run_convolution(Forward, [x, filters, y], [padding; 2], [stride; 2], stream)
    },
    DLGpuConv2d_Gradient_of_Data = |
        filters: Input, dy: Input, dx: Output, _workspace: Unused, padding: i32, stride: i32,
        stream: Stream
    | {
        run_convolution(DataGradient, [dx, filters, dy], [padding; 2], [stride; 2], stream)
    },
    DLGpuConv2d_Gradient_of_Filter = |
        x: Input, dy: Input, dfilters: Output, _workspace: Unused, _second_workspace: Unused,
        padding: i32, stride: i32, stream: Stream
    | {
        run_convolution(FilterGradient, [x, dfilters, dy], [padding; 2], [stride; 2], stream)
    },
    /// Writes all of `y` and nothing else. If `y` has fewer rows or columns than the full result,
    /// it receives the top-left part of each plane.
    CuDNN_DLGpuMax_Pooling2d = |
        x: Input, height: i32, width: i32, y: Output, padding: i32, stride: i32, stream: Stream
    | {
        pool::run_forward(PoolMode::Max, x, [height, width, padding, stride], y, stream)
    },
    /// Writes all of `dx` and nothing else. If `dy` has fewer rows or columns than the full result,
    /// the omitted windows contribute 0.
    CuDNN_DLGpuMax_Pooling2d_gradient = |
        y: Input, dy: Input, x: Input, height: i32, width: i32, dx: Output, padding: i32,
        stride: i32, stream: Stream
    | {
        let window = [height, width, padding, stride];
        pool::run_backward(PoolMode::Max, [Some(x), Some(y)], dy, window, dx, stream)
    },
    /// Writes all of `y` and nothing else. If `y` has fewer rows or columns than the full result,
    /// it receives the top-left part of each plane.
    CuDNN_DLGpuAvgerage_Pooling2d = |
        x: Input, height: i32, width: i32, y: Output, padding: i32, stride: i32, stream: Stream
    | {
        pool::run_forward(PoolMode::Average, x, [height, width, padding, stride], y, stream)
    },
    /// Writes all of `dx` and nothing else. If `dy` has fewer rows or columns than the full result,
    /// the omitted windows contribute 0.
    CuDNN_DLGpuAvgerage_Pooling2d_gradient = |
        y: Input, dy: Input, x: Input, height: i32, width: i32, dx: Output, padding: i32,
        stride: i32, stream: Stream
    | {
        let window = [height, width, padding, stride];
        pool::run_backward(PoolMode::Average, [Some(x), Some(y)], dy, window, dx, stream)
    },
    /// Writes all of `y` and nothing else. If `y` has fewer rows or columns than the full result,
    /// it receives the top-left part of each plane.
    DLGpuMax_Pooling2d = |
        x: Input, height: i32, width: i32, y: Output, padding: i32, stride: i32, stream: Stream
    | {
        pool::run_forward(PoolMode::Max, x, [height, width, padding, stride], y, stream)
    },
    /// Writes all of `dx` and nothing else. If `dy` has fewer rows or columns than the full result,
    /// the omitted windows contribute 0.
    DLGpuMax_Pooling2d_gradient = |
        x: Input, dy: Input, height: i32, width: i32, dx: Output, padding: i32, stride: i32,
        stream: Stream
    | {
        let window = [height, width, padding, stride];
        pool::run_backward(PoolMode::Max, [Some(x), None], dy, window, dx, stream)
    },
    /// Writes all of `y` and nothing else. If `y` has fewer rows or columns than the full result,
    /// it receives the top-left part of each plane.
    DLGpuAvgerage_Pooling2d = |
        x: Input, height: i32, width: i32, y: Output, padding: i32, stride: i32, stream: Stream
    | {
        pool::run_forward(PoolMode::Average, x, [height, width, padding, stride], y, stream)
    },
    /// Writes all of `dx` and nothing else. If `dy` has fewer rows or columns than the full result,
    /// the omitted windows contribute 0.
    DLGpuAvgerage_Pooling2d_gradient = |
        dy: Input, height: i32, width: i32, dx: Output, padding: i32, stride: i32, stream: Stream
    | {
        let window = [height, width, padding, stride];
        pool::run_backward(PoolMode::Average, [None, None], dy, window, dx, stream)
    },
    /// `mean` and `variance` are the running statistics, and `momentum` is the new batch's weight.
    CuDNN_DLGpuBatch_Normalization[..5] = |
        x: Input, scale: Input, bias: Input, y: Output, momentum: f32, epsilon: f32, mean: Output,
        variance: Output, _batch_mean: Unused, _batch_variance: Unused, stream: Stream
    | {
        let outputs = [y, mean, variance];
        batch_norm::run_training([x, scale, bias], outputs, None, momentum, epsilon, stream)
    },
    CuDNN_DLGpuBatch_Normalization_inference[..5] = |
        x: Input, scale: Input, bias: Input, y: Output, epsilon: f32, mean: Input, variance: Input,
        stream: Stream
    | {
        batch_norm::run_inference([x, scale, bias, mean, variance], y, epsilon, stream)
    },
    /// Uses the statistics of `x` itself.
    CuDNN_DLGpuBatch_Normalization_gradient[..5] = |
        dy: Input, x: Input, scale: Input, dx: Output, dscale: Output, dbias: Output, epsilon: f32,
        _mean: Unused, _variance: Unused, stream: Stream
    | {
        batch_norm::run_backward([dy, x, scale], [dx, dscale, dbias], epsilon, stream)
    },
    /// `mean` and `variance` are the running statistics, and `momentum` is the new batch's weight.
    /// `batch_inverse_stddev` receives `1 / sqrt(biased batch variance + epsilon)`.
    CuDNN_DLGpuBatch_Normalization[5..] = |
        x: Input, scale: Input, bias: Input, y: Output, momentum: f64, epsilon: f64, mean: Output,
        variance: Output, batch_mean: Output, batch_inverse_stddev: Output, stream: Stream
    | {
        let (inputs, outputs) = ([x, scale, bias], [y, mean, variance]);
        let saved = Some([batch_mean, batch_inverse_stddev]);
        batch_norm::run_training(inputs, outputs, saved, momentum as f32, epsilon as f32, stream)
    },
    CuDNN_DLGpuBatch_Normalization_inference[5..] = |
        x: Input, scale: Input, bias: Input, y: Output, epsilon: f64, mean: Input, variance: Input,
        stream: Stream
    | {
        batch_norm::run_inference([x, scale, bias, mean, variance], y, epsilon as f32, stream)
    },
    /// Uses the statistics of `x` itself.
    CuDNN_DLGpuBatch_Normalization_gradient[5..] = |
        dy: Input, x: Input, scale: Input, dx: Output, dscale: Output, dbias: Output, epsilon: f64,
        _batch_mean: Unused, _batch_inverse_stddev: Unused, stream: Stream
    | {
        batch_norm::run_backward([dy, x, scale], [dx, dscale, dbias], epsilon as f32, stream)
    },
    // From version 2, Hetu's executor passes tuples that ctypes rejects if these three exist, and
    // uses NumPy if they do not.
    DnnlConv2d[..2] = |x: Input, filters: Input, y: Output, padding: i32, stride: i32| {
        run_convolution(Forward, [x, filters, y], [padding; 2], [stride; 2], None)
    },
    DnnlConv2d_Gradient_of_Data[..2] = |
        filters: Input, dy: Input, dx: Output, padding: i32, stride: i32
    | {
        run_convolution(DataGradient, [dx, filters, dy], [padding; 2], [stride; 2], None)
    },
    DnnlConv2d_Gradient_of_Filter[..2] = |
        x: Input, dy: Input, dfilters: Output, padding: i32, stride: i32
    | {
        run_convolution(FilterGradient, [x, dfilters, dy], [padding; 2], [stride; 2], None)
    },
    /// Writes all of `y` and nothing else. If `y` has fewer rows or columns than the full result,
    /// it receives the top-left part of each plane.
    DnnlMaxPool = |x: Input, height: i32, width: i32, y: Output, padding: i32, stride: i32| {
        pool::run_forward(PoolMode::Max, x, [height, width, padding, stride], y, None)
    },
    /// Writes all of `dx` and nothing else. If `dy` has fewer rows or columns than the full result,
    /// the omitted windows contribute 0.
    DnnlMaxPool_Gradient = |
        x: Input, dy: Input, height: i32, width: i32, dx: Output, padding: i32, stride: i32
    | {
        let window = [height, width, padding, stride];
        pool::run_backward(PoolMode::Max, [Some(x), None], dy, window, dx, None)
    },
    /// Writes all of `y` and nothing else. If `y` has fewer rows or columns than the full result,
    /// it receives the top-left part of each plane.
    DnnlAvgPool = |x: Input, height: i32, width: i32, y: Output, padding: i32, stride: i32| {
        pool::run_forward(PoolMode::Average, x, [height, width, padding, stride], y, None)
    },
    /// Writes all of `dx` and nothing else. If `dy` has fewer rows or columns than the full result,
    /// the omitted windows contribute 0.
    DnnlAvgPool_Gradient = |
        dy: Input, height: i32, width: i32, dx: Output, padding: i32, stride: i32
    | {
        let window = [height, width, padding, stride];
        pool::run_backward(PoolMode::Average, [None, None], dy, window, dx, None)
    },
    DnnlBatchNorm[..5] = |
        x: Input, scale: Input, bias: Input, y: Output, mean: Output, variance: Output,
        momentum: f32, epsilon: f32
    | {
        let outputs = [y, mean, variance];
        batch_norm::run_training([x, scale, bias], outputs, None, momentum, epsilon, None)
    },
    DnnlBatchNorm_Inference[..5] = |
        x: Input, scale: Input, bias: Input, y: Output, mean: Input, variance: Input,
        _momentum: f32, epsilon: f32
    | {
        batch_norm::run_inference([x, scale, bias, mean, variance], y, epsilon, None)
    },
    DnnlBatchNorm_Gradient[..5] = |
        dy: Input, x: Input, scale: Input, _bias: Unused, dx: Output, dscale: Output, dbias: Output,
        _mean: Unused, _variance: Unused, epsilon: f32
    | {
        batch_norm::run_backward([dy, x, scale], [dx, dscale, dbias], epsilon, None)
    },
    /// `mean` and `variance` are the running statistics, and `momentum` is the new batch's weight.
    /// `batch_variance` receives the biased variance.
    DnnlBatchNorm[5..] = |
        x: Input, scale: Input, bias: Input, y: Output, mean: Output, variance: Output,
        batch_mean: Output, batch_variance: Output, momentum: f32, epsilon: f32
    | {
        let (outputs, saved) = ([y, mean, variance], Some([batch_mean, batch_variance]));
        batch_norm::run_training([x, scale, bias], outputs, saved, momentum, epsilon, None)
    },
    DnnlBatchNorm_Inference[5..] = |
        x: Input, scale: Input, bias: Input, y: Output, mean: Input, variance: Input, epsilon: f32
    | {
        batch_norm::run_inference([x, scale, bias, mean, variance], y, epsilon, None)
    },
    /// Uses the statistics of `x` itself.
    DnnlBatchNorm_Gradient[5..] = |
        dy: Input, x: Input, scale: Input, dx: Output, dscale: Output, dbias: Output,
        _batch_mean: Unused, _batch_variance: Unused, epsilon: f32
    | {
        batch_norm::run_backward([dy, x, scale], [dx, dscale, dbias], epsilon, None)
    },
};
