"""Sorting, top-k and cumulative sums."""

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    Out,
    check_operator,
    run_operator,
    sample_ids,
    sample_uniform,
)

pytestmark = pytest.mark.gpu

SPECIAL_VALUES = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -1e30, 1e-45, -1e-45]


def sample_values(distribution, shape):
    values = sample_uniform(shape)
    if distribution == "ties":
        return np.round(values)
    if distribution == "adjacent":
        return np.float32(1) + np.round(values * 300) * np.float32(2**-23)
    if distribution == "special":
        choices = np.array(SPECIAL_VALUES, np.float32)[(values * 1000).astype(int) % 9]
        return np.where(values > 1, choices, values)
    return values


def argsort(x, axis=-1, is_descending=True):
    """Is stable, with NaN above every number."""
    keys = np.nan_to_num(np.asarray(x, np.float64), nan=1e301, posinf=1e300)
    return np.argsort(-keys if is_descending else keys, axis, kind="stable")


@pytest.mark.parametrize(
    ("distribution", "shape", "axis", "is_descending"),
    [
        ("uniform", (0, 5), 1, False),
        ("uniform", (3, 0), 1, False),
        ("uniform", (3, 1), 1, True),
        ("ties", (131, 7), 1, True),
        ("special", (9, 33), -1, False),
        ("special", (5, 256), 1, True),
        ("ties", (4, 19, 3), 1, False),
        ("special", (2, 257), 1, False),
        ("adjacent", (1000, 2), 0, True),
        ("ties", (2, 1025), 1, True),
        ("uniform", (4096,), 0, False),
        ("special", (2, 4099), 1, True),
    ],
)
def test_argsort(distribution, shape, axis, is_descending):
    def sort(x):
        indices = argsort(x, axis, is_descending)
        return np.take_along_axis(x, indices, axis), indices

    x = sample_values(distribution, shape)
    check_operator(
        "DLGpuArgsort", [x, Out(*shape), None, Out(*shape), axis, is_descending], sort, 0
    )


@pytest.mark.parametrize("distribution", ["uniform", "ties"])
def test_argsort_of_many_tiles(distribution):
    x = sample_values(distribution, (2, 30_011))
    values, indices = run_operator("DLGpuArgsort", x, Out(*x.shape), None, Out(*x.shape), 1, False)
    np.testing.assert_array_equal(indices, argsort(x, is_descending=False))
    np.testing.assert_array_equal(values, np.sort(x))


@pytest.mark.parametrize(
    ("distribution", "shape", "k"),
    [
        ("uniform", (0, 4), 2),
        ("ties", (37, 16), 2),
        ("special", (2, 3, 100), 100),
        ("uniform", (3, 300), 1),
        ("special", (2, 5000), 7),
    ],
)
def test_top_k(distribution, shape, k):
    arguments = [sample_values(distribution, shape), Out(*shape[:-1], k), k]
    check_operator("DLGpuTopKIdx", arguments, lambda x: argsort(x)[..., :k], 0)


@pytest.mark.parametrize(
    ("distribution", "shape", "k"),
    [
        ("special", (132, 500), 50),
        ("ties", (66, 1000), 300),
        ("adjacent", (33, 2001), 1),
        ("uniform", (17, 4096), 2048),
        ("ties", (1, 20_000), 4500),
        ("adjacent", (3, 9000), 300),
        ("uniform", (1, 150_000), 10),
    ],
)
def test_top_k_by_radix_selection(distribution, shape, k):
    x = sample_values(distribution, shape)
    indices = run_operator("DLGpuTopKIdx", x, Out(shape[0], k), k)
    np.testing.assert_array_equal(indices, argsort(x)[:, :k])


@pytest.mark.parametrize(("shape", "k"), [((37, 16), 3), ((5, 9), 1), ((1, 300), 129)])
def test_top_k_values(shape, k):
    arguments = [sample_uniform(shape), sample_ids((shape[0], k), shape[1]), Out(shape[0], k), k]
    check_operator("DLGpuTopKVal", arguments, lambda x, i: np.take_along_axis(x, i.astype(int), 1))


@pytest.mark.parametrize(
    ("row_count", "group_count", "group_size", "k"),
    [(37, 2, 8, 2), (5, 3, 1, 1), (3, 2, 300, 9), (2, 2, 4100, 3)],
)
def test_top_k_in_groups(row_count, group_count, group_size, k):
    def find_top_k(x, groups):
        columns = groups.astype(int) * group_size + np.arange(group_size)
        return columns[:, :1] + argsort(np.take_along_axis(x, columns, 1))[:, :k]

    x = sample_values("ties", (row_count, group_count * group_size))
    arguments = [x, sample_ids((row_count, 1), group_count), Out(row_count, k), k, group_count]
    check_operator("DLGpuGroupTopKIdx", arguments, find_top_k, 0)


@pytest.mark.parametrize("group", [-1, 2, 1e20, np.nan])
def test_group_out_of_range_is_reported(group):
    groups = FixedInput(np.array([[0], [group]], np.float32))
    arguments = sample_uniform((2, 8)), groups, Out(2, 2), 2, 2
    run_operator("DLGpuGroupTopKIdx", *arguments, expects_index_error=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((0, 3), 0),
        ((1,), 0),
        ((300, 5), 1),
        ((7, 131), -1),
        ((3, 1000), 1),
        ((2, 9001), 1),
        ((70, 4), 1),
        ((9, 200), 1),
        ((2, 20004), 1),
        ((1000, 16), 0),
        ((3, 700, 5), 1),
        ((5, 3, 70), 1),
        ((2500, 33), 0),
    ],
)
def test_cumulative_sum(shape, axis):
    arguments = [sample_uniform(shape), Out(*shape), 0.5, axis]
    check_operator("DLGpuCumsumWithBias", arguments, lambda x: np.cumsum(x, axis) + 0.5, 1e-5)


def test_cumulative_sum_of_a_long_row_is_exact():
    """The tree of its tile sums has two levels."""
    x = sample_ids(2_200_000, 3).values
    sums = run_operator("DLGpuCumsumWithBias", x, Out(*x.shape), 0.0, 0)
    np.testing.assert_array_equal(sums, np.cumsum(x))


def test_cumulative_sum_of_one_hot_rows_is_exact():
    """The MoE gates use the sums as each token's index within its expert."""
    mask = np.eye(17, dtype=np.float32)[sample_ids(9000, 17).values.astype(int)]
    sums = run_operator("DLGpuCumsumWithBias", mask, Out(*mask.shape), -1.0, 0)
    np.testing.assert_array_equal(sums, np.cumsum(mask, 0) - 1)
