"""The convolution and batch-norm calls of the ABI versions after the first."""

import ctypes

import numpy as np
import pytest
from operator_calls import InOut, Out, check_operator, list_gpu_and_cpu, sample_uniform
from reference_operators import compute_norm_gradient, extract_windows, normalize, sum_windows
from test_invalid_operands import run_python

gpu = pytest.mark.gpu
# The Winograd algorithm's error is several times a direct sum's.
CONVOLUTION_TOLERANCE = 5e-5
# The padding and the stride for the height and the width.
GEOMETRIES = [((2, 0), (1, 3)), ((0, 1), (2, 1))]
X_SHAPE, FILTER_SHAPE = (2, 3, 7, 9), (4, 3, 3, 2)


def extract_patches(x, padding, stride):
    padded = np.pad(x, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
    return extract_windows(padded, FILTER_SHAPE[2:], 0, 1)[:, :, :: stride[0], :: stride[1]]


def convolve(x, weights, padding, stride):
    return np.einsum("nchwij,kcij->nkhw", extract_patches(x, padding, stride), weights)


def check_convolution(padding, stride):
    x, weights = sample_uniform(X_SHAPE), sample_uniform(FILTER_SHAPE)
    dy = sample_uniform(convolve(x, weights, padding, stride).shape)

    def compute_data_gradient(weights, dy):
        padded_shape = np.add(X_SHAPE, (0, 0, 2 * padding[0], 2 * padding[1]))
        terms = np.zeros(extract_patches(x, padding, (1, 1)).shape)
        terms[:, :, :: stride[0], :: stride[1]] = np.einsum("kcij,nkhw->nchwij", weights, dy)
        padded = sum_windows(terms, padded_shape, 0, 1)
        return padded[:, :, padding[0] :, padding[1] :][:, :, : X_SHAPE[2], : X_SHAPE[3]]

    def compute_filter_gradient(x, dy):
        return np.einsum("nchwij,nkhw->kcij", extract_patches(x, padding, stride), dy)

    for suffix, arrays, reference in [
        ("", [x, weights, Out(*dy.shape)], lambda x, w: convolve(x, w, padding, stride)),
        ("_Gradient_of_Data", [weights, dy, Out(*X_SHAPE)], compute_data_gradient),
        ("_Gradient_of_Filter", [x, dy, Out(*FILTER_SHAPE)], compute_filter_gradient),
    ]:
        name, arguments = f"CuDNN_DLGpuConv2d{suffix}", [*arrays, *padding, *stride]
        check_operator(name, arguments, reference, CONVOLUTION_TOLERANCE, version=2)


@gpu
@pytest.mark.parametrize(("padding", "stride"), GEOMETRIES, ids=str)
def test_convolution_takes_padding_and_stride_for_each_axis(padding, stride):
    check_convolution(padding, stride)


@gpu
def test_convolution_with_bias_matches_numpy():
    x, weights, (padding, stride) = (
        sample_uniform(X_SHAPE),
        sample_uniform(FILTER_SHAPE),
        GEOMETRIES[0],
    )
    y = Out(*convolve(x, weights, padding, stride).shape)
    check_operator(
        "Cudnn_Conv2dAddBias",
        [x, weights, sample_uniform(FILTER_SHAPE[0]), y, *padding, *stride],
        lambda x, weights, bias: convolve(x, weights, padding, stride) + bias[:, None, None],
        CONVOLUTION_TOLERANCE,
        version=2,
    )


def check_batch_norm(device, shape, version):
    axes, channel = (0, *range(2, len(shape))), (shape[1], *[1] * (len(shape) - 2))
    x, dy = sample_uniform(shape, 1, 5), sample_uniform(shape)
    scale, bias = sample_uniform(channel), sample_uniform(channel)
    running = [sample_uniform(channel), sample_uniform(channel, 0.5, 2)]
    momentum, epsilon, count = 0.75, 0.125, np.prod(shape) / shape[1]

    def compute_training(x, scale, bias, old_mean, old_variance):
        normalized, mean, variance = normalize(x, axes, epsilon)
        return (
            normalized * scale + bias,
            (old_mean + 3 * mean) / 4,
            (old_variance + 3 * variance * count / (count - 1)) / 4,
            mean,
            variance if device == "cpu" else (variance + epsilon) ** -0.5,
        )

    def compute_inference(x, scale, bias, mean, variance):
        return (x - mean) / np.sqrt(variance + epsilon) * scale + bias

    def compute_gradient(dy, x, scale, *_):
        normalized, _, variance = normalize(x, axes, epsilon)
        dx = compute_norm_gradient(dy * scale, normalized, variance, axes, epsilon)
        return dx, (dy * normalized).sum(axes), dy.sum(axes)

    def check_call(names, arrays, constants, statistics, reference):
        if device == "cpu":
            name, arguments = names[0], [*arrays, *statistics, *constants]
        else:
            name, arguments = names[1], [*arrays, *map(ctypes.c_double, constants), *statistics]
        check_operator(name, arguments, reference, 1e-5, version)

    forward_arrays, channel_outputs = [x, scale, bias, Out(*shape)], [Out(shape[1])] * 2
    check_call(
        ["DnnlBatchNorm", "CuDNN_DLGpuBatch_Normalization"],
        forward_arrays,
        [momentum, epsilon],
        [*map(InOut, running), *channel_outputs],
        compute_training,
    )
    check_call(
        ["DnnlBatchNorm_Inference", "CuDNN_DLGpuBatch_Normalization_inference"],
        forward_arrays,
        [epsilon],
        running,
        compute_inference,
    )
    # The saved statistics are of another batch, as in a pipeline.
    check_call(
        ["DnnlBatchNorm_Gradient", "CuDNN_DLGpuBatch_Normalization_gradient"],
        [dy, x, scale, Out(*shape), *channel_outputs],
        [epsilon],
        running,
        compute_gradient,
    )


@pytest.mark.parametrize("device", list_gpu_and_cpu("gpu", "cpu"))
@pytest.mark.parametrize(("shape", "version"), [((3, 2, 5, 7), 5), ((4, 3, 5), 6), ((9, 4), 6)])
def test_batch_norm_saves_the_statistics_of_the_batch(device, shape, version):
    check_batch_norm(device, shape, version)


def test_cudnn_signatures_run_on_an_emulated_gpu():
    status, output = run_python(
        "from test_cnn_versions import *\n"
        "for geometry in GEOMETRIES: check_convolution(*geometry)\n"
        "check_batch_norm('gpu', (3, 2, 5, 7), 5)",
        HETU_GPUS="host",
    )
    assert status == 0, output


def test_batch_norm_of_three_axes_uses_the_first_of_surplus_parameters():
    x, mean, variance = sample_uniform((4, 3, 5)), sample_uniform(3), sample_uniform(3, 0.5, 2)
    arguments = [x, sample_uniform(5), sample_uniform(5), Out(4, 3, 5), mean, variance, 0.125]

    def compute_inference(x, *parameters):
        scale, bias, mean, variance = (values[:3, None] for values in parameters)
        return (x - mean) / np.sqrt(variance + 0.125) * scale + bias

    check_operator("DnnlBatchNorm_Inference", arguments, compute_inference, 1e-5, version=6)
