"""Convolution, pooling and batch normalization."""

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    InOut,
    Out,
    check_operator,
    list_gpu_and_cpu,
    run_operator,
    sample_uniform,
)
from reference_operators import compute_norm_gradient, extract_windows, normalize, sum_windows

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    "name",
    [*list_gpu_and_cpu("CuDNN_DLGpuConv2d", "DnnlConv2d"), pytest.param("DLGpuConv2d", marks=gpu)],
)
@pytest.mark.parametrize(
    ("input_shape", "filter_shape", "padding", "stride"),
    [
        ((1, 1, 1, 1), (1, 1, 1, 1), 0, 1),
        ((2, 3, 7, 9), (4, 3, 3, 2), 1, 1),
        ((3, 2, 10, 8), (5, 2, 3, 3), 0, 2),
        ((2, 2, 2, 3), (3, 2, 5, 5), 3, 3),
        ((0, 2, 4, 4), (3, 2, 3, 3), 1, 1),
        ((3, 40, 24, 24), (40, 40, 3, 3), 1, 1),
        # Our own kernels serve some or all passes of these.
        ((19, 32, 24, 24), (32, 32, 3, 3), 1, 1),
        ((1, 1, 2, 4), (8, 1, 3, 3), 1, 1),
        ((5, 3, 6, 20), (16, 3, 3, 3), 1, 1),
        ((3, 24, 10, 4), (5, 24, 3, 3), 1, 1),
        ((7, 64, 4, 8), (56, 64, 3, 3), 1, 1),
    ],
    ids=str,
)
def test_convolution_and_gradients_match_numpy(name, input_shape, filter_shape, padding, stride):
    x, weights = sample_uniform(input_shape), sample_uniform(filter_shape)

    def extract_patches(x):
        return extract_windows(x, filter_shape[2:], padding, stride)

    def run_einsum(axes, a, b):
        return np.einsum(axes, a, b, optimize=True)

    dy = sample_uniform((input_shape[0], filter_shape[0], *extract_patches(x).shape[2:4]))
    workspace = [None] if name == "DLGpuConv2d" else []
    # The Winograd algorithm's error is several times a direct sum's; TF32's is 1e-3.
    tolerance = 5e-5
    check_operator(
        name,
        [x, weights, Out(*dy.shape), *workspace, padding, stride],
        lambda x, weights: run_einsum("nchwij,kcij->nkhw", extract_patches(x), weights),
        tolerance,
    )
    check_operator(
        f"{name}_Gradient_of_Data",
        [weights, dy, Out(*input_shape), *workspace, padding, stride],
        lambda w, dy: sum_windows(
            run_einsum("kcij,nkhw->nchwij", w, dy), input_shape, padding, stride
        ),
        tolerance,
    )
    check_operator(
        f"{name}_Gradient_of_Filter",
        [x, dy, Out(*filter_shape), *workspace * 2, padding, stride],
        lambda x, dy: run_einsum("nchwij,nkhw->kcij", extract_patches(x), dy),
        tolerance,
    )


class Pool:
    def __init__(self, shape, size, padding, stride, cropped_count=0):
        self.shape, self.size, self.padding_and_stride = shape, size, (padding, stride)
        full_shape = extract_windows(np.zeros(shape), size, *self.padding_and_stride).shape[:4]
        self.output_shape = (
            *full_shape[:2],
            full_shape[2] - cropped_count,
            full_shape[3] - cropped_count,
        )

    def get_windows(self, x, fill):
        return extract_windows(x, self.size, *self.padding_and_stride, fill)[
            :, :, : self.output_shape[2], : self.output_shape[3]
        ]

    def compute_max(self, x):
        return self.get_windows(x, -np.inf).max((4, 5))

    def compute_average(self, x):
        return self.get_windows(x, 0).mean((4, 5))

    def scatter_gradient(self, dy, weights):
        return sum_windows(dy[..., None, None] * weights, self.shape, *self.padding_and_stride)

    def compute_max_gradient(self, x, dy):
        return self.scatter_gradient(
            dy, self.get_windows(x, -np.inf) == self.compute_max(x)[..., None, None]
        )

    def compute_average_gradient(self, dy):
        return self.scatter_gradient(dy, np.ones(self.size) / np.prod(self.size))

    def sample_distinct_input(self):
        """Returns distinct values, which are negative so that zero padding would exceed them."""
        order = sample_uniform(np.prod(self.shape)).argsort().reshape(self.shape)
        return np.float32(-1 - order / 1024)

    def list_arguments(self, *inputs, output_shape):
        return [*inputs, *self.size, Out(*output_shape), *self.padding_and_stride]


parametrize_pools = pytest.mark.parametrize(
    "pool",
    [
        Pool((2, 3, 8, 8), (2, 2), 0, 2),
        Pool((2, 2, 7, 10), (3, 2), 1, 1),
        Pool((1, 2, 9, 8), (3, 3), 1, 3),
        Pool((2, 1, 8, 8), (2, 2), 0, 1, cropped_count=3),
        Pool((0, 2, 4, 4), (2, 2), 0, 2),
        Pool((8, 16, 55, 55), (3, 3), 1, 2),
    ],
    ids=lambda pool: str(pool.shape),
)


@parametrize_pools
@pytest.mark.parametrize(
    "names", list_gpu_and_cpu("DLGpuMax_Pooling2d _gradient", "DnnlMaxPool _Gradient")
)
def test_max_pool_and_gradient_match_numpy(names, pool):
    name, suffix = names.split()
    x = pool.sample_distinct_input()
    dy = sample_uniform(pool.output_shape)
    check_operator(
        name, pool.list_arguments(x, output_shape=pool.output_shape), pool.compute_max, tolerance=0
    )
    check_operator(
        name + suffix,
        pool.list_arguments(FixedInput(x), dy, output_shape=pool.shape),
        pool.compute_max_gradient,
    )


@parametrize_pools
@pytest.mark.parametrize(
    "names", list_gpu_and_cpu("DLGpuAvgerage_Pooling2d _gradient", "DnnlAvgPool _Gradient")
)
def test_average_pool_and_gradient_match_numpy(names, pool):
    (name, suffix), dy = names.split(), sample_uniform(pool.output_shape)
    check_operator(
        name,
        pool.list_arguments(sample_uniform(pool.shape), output_shape=pool.output_shape),
        pool.compute_average,
    )
    check_operator(
        name + suffix,
        pool.list_arguments(dy, output_shape=pool.shape),
        pool.compute_average_gradient,
    )


@pytest.mark.parametrize("output_size", [(1, 1), (5, 2), (2, 4), (4, 3), (0, 4)], ids=str)
@pytest.mark.parametrize(
    ("max_name", "average_name", "suffix"),
    [
        pytest.param("DLGpuMax_Pooling2d", "DLGpuAvgerage_Pooling2d", "_gradient", marks=gpu),
        ("DnnlMaxPool", "DnnlAvgPool", "_Gradient"),
    ],
)
def test_small_pooling_output_gets_the_top_left_part(max_name, average_name, suffix, output_size):
    """The NaN guard values around each array must not be read or written."""
    pool = Pool((2, 3, 9, 8), (3, 3), 1, 2)
    assert pool.output_shape == (2, 3, 5, 4)
    pool.output_shape = (2, 3, *output_size)
    x, dy = pool.sample_distinct_input(), sample_uniform(pool.output_shape)
    arguments = pool.list_arguments(x, output_shape=pool.output_shape)
    check_operator(max_name, arguments, pool.compute_max, tolerance=0)
    check_operator(
        average_name, pool.list_arguments(x, output_shape=pool.output_shape), pool.compute_average
    )
    check_operator(
        max_name + suffix,
        pool.list_arguments(FixedInput(x), dy, output_shape=pool.shape),
        pool.compute_max_gradient,
    )
    check_operator(
        average_name + suffix,
        pool.list_arguments(dy, output_shape=pool.shape),
        pool.compute_average_gradient,
    )


@gpu
@parametrize_pools
def test_cudnn_pooling_and_gradients_match_numpy(pool):
    x, dy = pool.sample_distinct_input(), sample_uniform(pool.output_shape)
    for kind, compute_forward, compute_gradient in (
        ("Max", pool.compute_max, lambda _, dy, x: pool.compute_max_gradient(x, dy)),
        ("Avgerage", pool.compute_average, lambda _, dy, x: pool.compute_average_gradient(dy)),
    ):
        name = f"CuDNN_DLGpu{kind}_Pooling2d"
        check_operator(
            name, pool.list_arguments(x, output_shape=pool.output_shape), compute_forward
        )
        arguments = pool.list_arguments(
            FixedInput(compute_forward(x)), dy, FixedInput(x), output_shape=pool.shape
        )
        check_operator(f"{name}_gradient", arguments, compute_gradient)


@pytest.mark.parametrize("device", list_gpu_and_cpu("gpu", "cpu"))
@pytest.mark.parametrize(
    "shape",
    [
        *[(2, 1, 1, 1), (5, 3, 7, 3), (9, 4), (3, 2, 5), (3, 37, 2, 2), (7, 35, 3, 4)],
        # These divide each channel among several blocks.
        *[(32, 16, 32, 32), (201, 3, 7, 7), (1, 2, 4, 4999), (2203, 33), (500, 5, 3)],
    ],
    ids=str,
)
def test_batch_norm_and_gradient_match_numpy(device, shape):
    axes, channel = (0, *range(2, len(shape))), (1, shape[1], *[1] * (len(shape) - 2))
    x = sample_uniform(shape, 1, 5)
    scale = sample_uniform(channel)
    bias = sample_uniform(channel)
    dy = sample_uniform(shape)
    running = [sample_uniform(channel), sample_uniform(channel, 0.5, 2)]
    momentum, epsilon, count = 0.75, 0.125, np.prod(shape) / shape[1]

    def compute_training(x, scale, bias, old_mean, old_variance):
        normalized, mean, variance = normalize(x, axes, epsilon)
        unbiased = variance * count / (count - 1)
        return (
            normalized * scale + bias,
            (old_mean + 3 * mean) / 4,
            (old_variance + 3 * unbiased) / 4,
        )

    def compute_inference(x, scale, bias, mean, variance):
        return (x - mean) / np.sqrt(variance + epsilon) * scale + bias

    def compute_gradient(dy, x, scale, *_):
        normalized, _, variance = normalize(x, axes, epsilon)
        dx = compute_norm_gradient(dy * scale, normalized, variance, axes, epsilon)
        return dx, (dy * normalized).sum(axes), dy.sum(axes)

    forward_arguments, updated = [x, scale, bias, Out(*shape)], [InOut(array) for array in running]
    gradients = [Out(*shape), Out(*channel), Out(*channel)]
    if device == "gpu":
        name = "CuDNN_DLGpuBatch_Normalization"
        check_operator(
            name,
            [*forward_arguments, momentum, epsilon, *updated, None, None],
            compute_training,
            1e-5,
        )
        check_operator(
            f"{name}_inference", [*forward_arguments, epsilon, *running], compute_inference, 1e-5
        )
        check_operator(
            f"{name}_gradient",
            [dy, x, scale, *gradients, epsilon, *running],
            compute_gradient,
            1e-5,
        )
    else:
        name = "DnnlBatchNorm"
        check_operator(
            name, [*forward_arguments, *updated, momentum, epsilon], compute_training, 1e-5
        )
        check_operator(
            f"{name}_Inference",
            [*forward_arguments, *running, momentum, epsilon],
            compute_inference,
            1e-5,
        )
        check_operator(
            f"{name}_Gradient",
            [dy, x, scale, bias, *gradients, *running, epsilon],
            compute_gradient,
            1e-5,
        )


@gpu
@pytest.mark.parametrize("shape", [(3, 4, 5, 7), (24, 4, 32, 32), (2500, 4)], ids=str)
def test_batch_norm_is_accurate_and_reproducible_for_ill_conditioned_channels(shape):
    axes, epsilon = (0, *range(2, len(shape))), 1e-5
    x, dy = sample_uniform(shape), sample_uniform(shape)
    x[:, 0] += 1000  # The mean of the squares would lose every digit of this variance.
    x[:, 1] = 1234.567
    x[(0, 2, *[0] * (len(shape) - 2))] = 1e5
    x[:, 3] *= 1e-10
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)

    def run_both_passes():
        name, running = "CuDNN_DLGpuBatch_Normalization", [InOut(zeros), InOut(zeros)]
        arguments = x, ones, zeros, Out(*shape), 1.0, epsilon, *running, None, None
        gradient_arguments = dy, x, ones, Out(*shape), Out(4), Out(4), epsilon, None, None
        return run_operator(name, *arguments) + run_operator(
            f"{name}_gradient", *gradient_arguments
        )

    y, mean, variance, dx, dscale, _ = results = run_both_passes()
    exact_x = x.astype(np.float64)
    normalized, _, exact_variance = normalize(exact_x, axes, epsilon)
    np.testing.assert_allclose(mean, exact_x.mean(axes), rtol=2e-6, atol=1e-12)
    np.testing.assert_allclose(variance, exact_x.var(axes, ddof=1), rtol=1e-4)
    np.testing.assert_allclose(y, normalized, rtol=1e-5, atol=5e-4)
    expected_dx = compute_norm_gradient(dy, normalized, exact_variance, axes, epsilon)
    np.testing.assert_allclose(dx, expected_dx, rtol=1e-4, atol=5e-4)
    tolerance = 2e-4 * np.sqrt(x.size)
    np.testing.assert_allclose(dscale, (dy * normalized).sum(axes), rtol=1e-5, atol=tolerance)
    for first, second in zip(results, run_both_passes(), strict=True):
        np.testing.assert_array_equal(first, second)
