//! Softmax, its logarithm, and layer and instance normalization.

use hetu_ops::{norm, softmax};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuSoftmax = |x: Input, y: Output, stream: Stream| softmax::run_forward(x, y, stream),
    CuDNN_DLGpuSoftmax = |x: Input, y: Output, stream: Stream| softmax::run_forward(x, y, stream),
    CuDNN_DLGpuSoftmaxGradient = |y: Input, dy: Input, dx: Output, stream: Stream| {
        softmax::run_backward(y, dy, dx, stream)
    },
    CuDNN_DLGpuLogSoftmax[6..] = |x: Input, y: Output, stream: Stream| {
        softmax::run_log_forward(x, y, stream)
    },
    /// `y` is the output of the forward call.
    CuDNN_DLGpuLogSoftmaxGradient[6..] = |y: Input, dy: Input, dx: Output, stream: Stream| {
        softmax::run_log_backward(y, dy, dx, stream)
    },
    DLGpuLayerNormalization = |
        x: Input, scale: Input, bias: Input, mean: Output, variance: Output, y: Output,
        epsilon: f32, stream: Stream
    | {
        norm::run_layer_forward([x, scale, bias], y, Some([mean, variance]), epsilon, stream)
    },
    /// Uses the statistics of `x` itself.
    DLGpuLayerNormalizationInference = |
        x: Input, scale: Input, bias: Input, _mean: Unused, _variance: Unused, y: Output,
        epsilon: f32, stream: Stream
    | {
        norm::run_layer_forward([x, scale, bias], y, None, epsilon, stream)
    },
    DLGpuLayerNormalizationGradient = |
        dy: Input, x: Input, scale: Input, dx: Output, dscale: Output, dbias: Output, mean: Input,
        variance: Input, epsilon: f32, stream: Stream
    | {
        let (inputs, outputs) = ([dy, x, mean, variance, scale], [dx, dscale, dbias]);
        norm::run_layer_backward(inputs, outputs, epsilon, stream)
    },
    DLGpuInstanceNormalization2d = |
        x: Input, mean: Output, variance: Output, y: Output, epsilon: f32, stream: Stream
    | {
        norm::run_instance_forward(x, [y, mean, variance], epsilon, stream)
    },
    DLGpuInstanceNormalization2dGradient = |
        dy: Input, x: Input, dx: Output, mean: Input, variance: Input, epsilon: f32, stream: Stream
    | {
        norm::run_instance_backward([dy, x, mean, variance], dx, epsilon, stream)
    },
};
