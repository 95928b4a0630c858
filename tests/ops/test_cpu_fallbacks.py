"""CPU operators that replace a missing or wrong numpy fallback."""

import math

import numpy as np
import pytest
from operator_calls import Out, check_operator, pack_int32, run_operator, sample_uniform

from support.hetu_checkout import SCRIPTS

parametrize_shapes = pytest.mark.parametrize("shape", [(0,), (1,), (7, 3), (2, 33, 65)], ids=str)
parametrize_dtypes = pytest.mark.parametrize(
    "dtype", [np.float32, np.int32, np.uint32, np.int8, np.uint8, np.int16, np.uint16]
)


def compute_gelu(x):
    return x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2


@parametrize_shapes
def test_gelu_matches_erf_and_its_gradient_matches_finite_differences(shape):
    x, step = sample_uniform(shape, -6, 6), 1e-5
    check_operator("DnnlGelu", [x, Out(*shape)], compute_gelu, version=5)
    check_operator(
        "DnnlGelu_Gradient",
        [x, sample_uniform(shape), Out(*shape)],
        lambda x, dy: dy * (compute_gelu(x + step) - compute_gelu(x - step)) / (2 * step),
        version=5,
    )


@parametrize_dtypes
def test_fill_converts_the_value(dtype):
    arguments = [Out(7, 3, dtype=dtype), 3.0]
    check_operator("cpu_ArraySet", arguments, lambda: np.full((7, 3), 3), version=6)


@parametrize_shapes
def test_addition_matches_numpy(shape):
    arguments = [sample_uniform(shape), sample_uniform(shape), Out(*shape)]
    check_operator("DnnlMatrixElementwiseAdd", arguments, np.add, version=6)


@parametrize_dtypes
def test_addition_keeps_the_dtype(dtype):
    a, b = (sample_uniform((7, 3), 0, 127).astype(dtype) for _ in range(2))
    actual = run_operator("DnnlMatrixElementwiseAdd", a, b, Out(7, 3, dtype=dtype), version=6)
    np.testing.assert_array_equal(actual, a + b)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (7, 3), (2, 33, 650)], ids=str)
def test_softmax_cross_entropy_is_finite_for_large_logits(shape):
    def compute_expected(logits, labels):
        return (labels * (np.logaddexp.reduce(logits, -1, keepdims=True) - logits)).sum(-1)

    arguments = [sample_uniform(shape, -200, 200), sample_uniform(shape, 0, 1), Out(*shape[:-1])]
    check_operator("DnnlSoftmaxCrossEntropy", arguments, compute_expected)


@pytest.mark.parametrize(
    ("mode_code", "mode"), list(enumerate(["constant", "reflect", "symmetric"]))
)
@pytest.mark.parametrize(
    ("shape", "widths"), [((2, 3, 4, 5), [(1, 3), (4, 0)]), ((0, 2, 3), [(1, 1)])], ids=str
)
def test_pad_and_gradient_match_numpy(shape, widths, mode_code, mode):
    all_widths, count = [(0, 0)] * (len(shape) - len(widths)) + widths, math.prod(shape)
    # The source index of each padded element; `count` selects the constant.
    fill = {"constant_values": count} if mode == "constant" else {}
    source_indices = np.pad(np.arange(count).reshape(shape), all_widths, mode, **fill)
    pad_arguments = [pack_int32(*np.ravel(widths)), 2 * len(widths), mode_code]
    forward = [sample_uniform(shape), Out(*source_indices.shape), *pad_arguments, -0.5]
    check_operator("cpu_Pad", forward, lambda x: np.append(x, -0.5)[source_indices], 0)
    check_operator(
        "cpu_Pad_Gradient",
        [sample_uniform(source_indices.shape), Out(*shape), *pad_arguments],
        lambda dy: np.bincount(source_indices.ravel(), dy.ravel(), count)[:count],
    )


@pytest.mark.parametrize(
    ("commit", "id_dtype", "lookup_count"),
    [
        ("149095d", "float32", 1),
        ("6a501c9", "float32", 1),
        ("a1cb1bc", "int32", 1),
        ("a1cb1bc", "int32", 2),
    ],
)
def test_hetu_trains_an_embedding_without_copying_it(get_checkout, commit, id_dtype, lookup_count):
    options = ["--id-dtype", id_dtype, "--lookup-count", lookup_count]
    get_checkout(commit).check_output(SCRIPTS / "train_cpu_embedding.py", *options)
