"""Reductions other than sums: extremes, products, norms, counts, and searches for an index."""

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    InOut,
    Out,
    check_operator,
    pack_int32,
    run_operator,
    sample_uniform,
)
from test_gradients import assert_matches_differences
from test_invalid_operands import assert_rejected

pytestmark = pytest.mark.gpu

# The last two need a second pass.
SHAPES_AND_AXES = [((1,), 0), ((5, 12), -1), ((3, 37, 8), 1), ((2, 70000), 1), ((9000, 4), 0)]


def create_output(shape, axes, dtype=np.float32):
    return Out(*np.delete(shape, axes), dtype=dtype)


def sample_with_ties(shape):
    return np.round(sample_uniform(shape) * np.float32(np.prod(shape) ** 0.5))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("DLGpuReduceMin", np.min),
        ("DLGpuReduceMul", np.prod),
        ("DLGpuReduceNorm1", lambda x, axes: abs(x).sum(axes)),
        ("DLGpuReduceNorm2", lambda x, axes: np.sqrt((x * x).sum(axes))),
    ],
)
@pytest.mark.parametrize(("shape", "axes"), [((3, 5, 2, 8), (0, 3)), ((1, 7), (0,))], ids=str)
def test_reduction_over_axes_matches_numpy(name, reference, shape, axes):
    arguments = [sample_uniform(shape), create_output(shape, axes), pack_int32(*axes), len(axes)]
    check_operator(name, arguments, lambda x: reference(x, axes), version=6)


@pytest.mark.parametrize(
    ("name", "expected"), [("Min", np.inf), ("Mul", 1), ("Norm1", 0), ("Norm2", 0)]
)
def test_reduction_of_no_terms_is_the_identity(name, expected):
    x = sample_uniform((0, 2))
    y = run_operator(f"DLGpuReduce{name}", x, Out(2), pack_int32(0), 1, version=6)
    assert y.tolist() == [expected] * 2


@pytest.mark.parametrize(("shape", "axis"), SHAPES_AND_AXES, ids=str)
def test_extremes_match_numpy(shape, axis):
    x, y = sample_uniform(shape, -9e12, -2e12), create_output(shape, axis)
    check_operator("DLGpuMax", [x, y, axis], lambda x: x.max(axis), 0, version=4)
    check_operator("DLGpuMin", [-x, y, axis], lambda x: x.min(axis), 0, version=4)


@pytest.mark.parametrize(("shape", "axis"), SHAPES_AND_AXES, ids=str)
def test_argmax_returns_the_first_maximum(shape, axis):
    arguments = [sample_with_ties(shape), create_output(shape, axis, np.int32), axis]
    check_operator("DLGpuArgmax", arguments, lambda x: x.argmax(axis), version=6)


def test_indices_are_float32_before_version_6():
    x = sample_with_ties((9, 7))
    check_operator("DLGpuArgmax", [x, Out(7), 0], lambda x: x.argmax(0), 0, version=5)
    check_operator(
        "DLGpuMax", [x, Out(1, 7), Out(1, 7), 0], lambda x: (x.argmax(0), x.max(0)), 0, version=3
    )


def test_extremes_handle_nan_infinity_and_signed_zero():
    x = np.float32([[1, np.nan, np.inf, -np.nan], [-np.inf] * 4, [-1, -0.0, 0, -2]])
    check_operator("DLGpuMax", [x, Out(3), 1], lambda x: x.max(1), version=6)
    check_operator("DLGpuMin", [x, Out(3), 1], lambda x: x.min(1), version=6)
    check_operator("DLGpuArgmax", [x, Out(3, dtype=np.int32), 1], lambda x: x.argmax(1), version=6)


@pytest.mark.parametrize(
    ("shape", "axis", "limit"),
    [((9, 3, 12), 2, 5), ((9, 7, 8), 1, 3), ((4, 1, 3), 1, 1), ((2, 70000), 1, 9)],
    ids=str,
)
def test_partial_argmax_limits_the_rows_that_are_not_full(shape, axis, limit):
    is_full = np.arange(shape[0], dtype=np.int32) % 3

    def compute_expected(x, _):
        limited = x.take(range(limit), axis).argmax(axis)
        return np.where(is_full.reshape(-1, *[1] * (x.ndim - 2)), x.argmax(axis), limited)

    indices = create_output(shape, axis, np.int32)
    arguments = [sample_with_ties(shape), FixedInput(is_full), indices, axis, limit]
    check_operator("DLGpuArgmaxPartial", arguments, compute_expected, version=6)


@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [
        ((5, 12), -1, 1),
        ((2, 70000), 1, 2),
        ((3, 1, 6, 1, 5), 2, 3),
        ((7,), 0, 11),
        ((0, 3), 1, 2),
    ],
    ids=str,
)
def test_norm_and_gradient_match_numpy(shape, axis, order):
    x, y = sample_uniform(shape), create_output(shape, axis)

    def compute_norm(x):
        return np.linalg.norm(x, order, axis, keepdims=True)

    def compute_gradient(x, norm, dy):
        return np.sign(x) * (abs(x) / norm) ** (order - 1) * np.expand_dims(dy, axis)

    check_operator("DLGpuNorm", [x, y, axis, order], compute_norm, version=4)
    arguments = [x, compute_norm(x), sample_uniform(y.values.shape), Out(*shape), axis, order]
    check_operator("DLGpuNormGradient", arguments, compute_gradient, version=4)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_norm_gradient_matches_differences_and_is_zero_at_zero(order):
    x, dy = sample_uniform((3, 5), 0.5, 2) * np.float32([1, -1, 1, -1, 1]), sample_uniform(3)
    x[0] = 0

    def run_forward(x):
        return run_operator("DLGpuNorm", x, Out(3), 1, order, version=4)

    dx = run_operator("DLGpuNormGradient", x, run_forward(x), dy, Out(3, 5), 1, order, version=4)
    assert_matches_differences(dx, run_forward, x, dy)


@pytest.mark.parametrize("shape", [(1,), (6, 7)], ids=str)
def test_raw_norm_writes_one_element(shape):
    axes = range(len(shape))
    check_operator(
        "DLGpuReduceNorm2Raw",
        [sample_uniform(shape, -2, -1), InOut(sample_uniform(4)), pack_int32(*axes), len(axes), 2],
        lambda x, y: np.where(np.arange(4) == 2, np.linalg.norm(x), y),
        version=6,
    )


def test_addmm_gradient_scales_the_column_sums():
    arguments = [sample_uniform((37, 12)), Out(12), 0, 0.75]
    check_operator("DLGpuAddmmGradient", arguments, lambda dc: 0.75 * dc.sum(0), version=4)


@pytest.mark.parametrize(
    ("workspace_shape", "axes", "counted_axes"),
    [((9, 12), (0, 1), (0, 1)), ((9, 12), (1,), (1,)), ((9,), (0,), (0, 1)), ((12,), (0,), (0, 1))],
)
def test_count_below_a_constant_matches_numpy(workspace_shape, axes, counted_axes):
    x, y = sample_with_ties((9, 12)), create_output((9, 12), counted_axes)
    arguments = [x, sample_uniform(workspace_shape), y, 5.0, pack_int32(*axes), len(axes)]
    check_operator(
        "DLGpuNumLessThan", arguments, lambda x, _: (abs(x) < 5).sum(counted_axes), 0, version=6
    )


@pytest.mark.parametrize("threshold_shape", [(9, 12), (9, 1), (12,), (1,)], ids=str)
def test_count_below_broadcast_thresholds_matches_numpy(threshold_shape):
    name, x = "DLGpuNumLessThanTensorThreshold", sample_uniform((9, 12))
    thresholds = sample_uniform(threshold_shape, 0, 2)
    arguments = [Out(1), thresholds, pack_int32(0, 1), 2]
    check_operator(
        name,
        [x, Out(9, 12), *arguments],
        lambda x, thresholds: (1.0 * (abs(x) < thresholds), (abs(x) < thresholds).sum()),
        0,
        version=6,
    )
    _, count = run_operator(name, x, Out(9, 12, dtype=np.int32), *arguments, version=6)
    assert count == (abs(x) < thresholds).sum()


@pytest.mark.parametrize(("is_euclidean", "id_dtype"), [(True, np.float32), (False, np.int32)])
@pytest.mark.parametrize(
    ("id_shape", "codeword_count", "width"), [((0,), 1, 2), ((3,), 1, 1), ((5, 9), 70, 37)], ids=str
)
def test_nearest_codeword_matches_numpy(is_euclidean, id_dtype, id_shape, codeword_count, width):
    ids = (2 * np.arange(np.prod(id_shape))).reshape(id_shape)

    def compute_expected(queries, codewords, codes, _):
        distances = queries @ codewords.T
        if is_euclidean:
            distances = ((queries[..., None, :] - codewords) ** 2).sum(-1)
        codes[ids] = distances.argmin(-1)
        return codes, codewords[distances.argmin(-1)]

    # Integer values make the distances exact, and some of them equal.
    queries = np.round(sample_uniform((*id_shape, width)))
    codewords = np.round(sample_uniform((codeword_count, width)))
    codes, typed_ids = InOut(sample_uniform(100)), FixedInput(ids.astype(id_dtype))
    arguments = [queries, codewords, codes, typed_ids, Out(*queries.shape), is_euclidean]
    check_operator("DLGpuMinDist", arguments, compute_expected, 0, version=6)


@pytest.mark.parametrize("id_dtype", [np.float32, np.int32])
def test_nearest_codeword_skips_ids_out_of_range(id_dtype):
    x, ids = np.eye(3, dtype=np.float32), np.array([-1, 0, 2], id_dtype)
    arguments = [x, x, InOut(np.float32([7, 7])), ids, Out(3, 3), True]
    codes, y = run_operator(
        "DLGpuMinDist", *arguments, expects_index_error=id_dtype == np.float32, version=6
    )
    assert codes.tolist() == [1, 7] and np.array_equal(y, x)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuNorm", "x, Out(2), 1, 0", "`order` is 0; expected 1 or more"),
        ("DLGpuArgmax", "x[:0], Out(3), 0", "the searched axis has length 0"),
        ("DLGpuReduceNorm2Raw", "x, Out(2), pack_int32(0, 1), 2, 2", "start 2 and length 1"),
        ("DLGpuArgmaxPartial", "x, create_table(0, 1), Out(3), 0, 1", "`axis` is 0"),
    ],
)
def test_invalid_reduction_terminates_the_process(name, arguments, cause):
    assert_rejected(name, f"{arguments}, version=6", cause)
