"""Gathers, scatters, lower triangles and bicubic interpolation."""

import numpy as np
import pytest
from operator_calls import InOut, Out, check_operator, run_operator, sample_ids, sample_uniform
from test_gradients import assert_matches_differences
from test_invalid_operands import assert_rejected

pytestmark = pytest.mark.gpu


def add_at(shape, index, values):
    sums = np.zeros(shape)
    np.add.at(sums, index, values)
    return sums


@pytest.mark.parametrize(("row_count", "width"), [(9, 5), (40, 132), (1500, 1), (0, 4), (3, 0)])
@pytest.mark.parametrize(
    ("name", "suffix", "lengths"),
    [("DLGpuIndexing", "Grad", (7,)), ("DLGpuSliceByMatrix", "Gradient", (3, 5))],
)
def test_row_gather_and_its_gradient(name, suffix, lengths, row_count, width):
    x_shape, y_shape = (*lengths, width), (row_count, width)
    indices = [sample_ids(row_count, length) for length in lengths]
    index = tuple(ids.values.astype(int) for ids in indices)
    check_operator(name, [sample_uniform(x_shape), *indices, Out(*y_shape)], lambda x, *_: x[index])
    arguments = [sample_uniform(y_shape), *indices, Out(*x_shape)]
    check_operator(name + suffix, arguments, lambda dy, *_: add_at(x_shape, index, dy), 1e-5)


def test_repeated_rows_are_summed_in_a_fixed_order():
    dy, indices = sample_uniform((2000, 4)), sample_ids(2000, 5)
    expected = np.zeros((5, 4), np.float32)
    np.add.at(expected, indices.values[::-1].astype(int), dy[::-1])
    actual = run_operator("DLGpuIndexingGrad", dy, indices, Out(5, 4))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("count", [1, 37, 1500])
def test_vector_scatter_and_its_gradient(count):
    def compute_expected(x, indices):
        y = np.zeros(count)
        for index, value in zip(indices, x, strict=True):
            y[int(index)] = value
        return y

    arguments = [sample_uniform(count), sample_ids(count, count), Out(count)]
    check_operator("DLGpuScatter1D", arguments, compute_expected)
    check_operator("DLGpuScatter1DGrad", arguments, lambda dy, indices: dy[indices.astype(int)])


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        ((7,), (11,), 0),
        ((15, 300), (15, 270), -1),
        ((5, 2048), (5, 1100), 1),
        ((70, 2), (70, 45), 1),
        ((2, 3, 700), (2, 4, 700), 1),
        ((3, 4, 5), (3, 9, 5), 1),
        ((3, 4, 5), (6, 2, 3), 0),
        ((3, 4), (3, 0), 1),
        ((3, 4), (0, 4), 1),
    ],
)
def test_element_gather_and_scatter(x_shape, y_shape, axis):
    x, y = sample_uniform(x_shape), sample_uniform(y_shape)
    indices, grids = sample_ids(y_shape, x_shape[axis]), np.indices(y_shape)
    grids[axis] = indices.values
    index = tuple(grids)

    def assign_in_order(target, _, values):
        for position in np.ndindex(y_shape):
            target[tuple(grid[position] for grid in grids)] = values[position]
        return target

    check_operator("DLGpuGather", [x, indices, Out(*y_shape), axis], lambda x, _: x[index])
    arguments = [y, indices, Out(*x_shape), axis]
    check_operator("DLGpuGatherGradient", arguments, lambda dy, _: add_at(x_shape, index, dy))
    check_operator("DLGpuScatter", [InOut(x), axis, indices, y], assign_in_order)


@pytest.mark.parametrize("bad_index", [-1, 3, 2**32, np.inf, np.nan])
def test_index_out_of_range_is_skipped_and_reported(bad_index):
    x, indices = np.float32([1, 2, 3]), np.float32([2, bad_index, 0])
    for name, arguments in [
        ("DLGpuIndexing", [x, indices, Out(3)]),
        ("DLGpuIndexingGrad", [x, indices, Out(3)]),
        ("DLGpuSliceByMatrix", [x[None], 0 * x, indices, Out(3)]),
        ("DLGpuGather", [x, indices, Out(3), 0]),
        ("DLGpuScatter", [InOut(0 * x), 0, indices, x]),
    ]:
        assert run_operator(name, *arguments, expects_index_error=True).tolist() == [3, 0, 1], name


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 6, 6), (5, 27, 27), (2, 48, 48), (0, 4, 4)])
@pytest.mark.parametrize("diagonal", [-(2**31), -2, -1, 0, 3, 2**31 - 1])
def test_lower_triangle_and_its_gradient(shape, diagonal):
    index = (..., *np.tril_indices(shape[-1], np.clip(diagonal, -99, 99)))
    x = sample_uniform(shape)
    arguments = [x, Out(*x[index].shape), diagonal]
    check_operator("DLGpuTrilLookup", arguments, lambda x: x[index], version=6)
    arguments = [x[index], Out(*shape), diagonal]
    name = "DLGpuTrilLookupGradient"
    check_operator(name, arguments, lambda dy: add_at(shape, index, dy), version=6)


def create_bicubic_matrix(x_len, y_len, align_corners):
    """Returns the weights of each output pixel along one axis, from Keys' kernel with a = -3/4."""
    matrix, a = np.zeros((y_len, x_len)), -0.75
    for row in range(y_len):
        center = (row + 0.5) * x_len / y_len - 0.5
        if align_corners:
            center = row * (x_len - 1) / max(y_len - 1, 1)
        for tap in np.floor(center) + np.arange(-1, 3):
            distance = abs(tap - center)
            factors = [a + 2, -a - 3, 0, 1] if distance <= 1 else [a, -5 * a, 8 * a, -4 * a]
            matrix[row, int(np.clip(tap, 0, x_len - 1))] += np.polyval(factors, distance)
    return matrix


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("x_size", "y_size"),
    [
        ((5, 7), (10, 17)),
        ((3, 2), (40, 33)),
        ((9, 40), (3, 2)),
        ((23, 9), (4, 9)),
        ((1, 6), (5, 1)),
        ((2, 3), (19, 2)),
        ((2, 3), (0, 2)),
    ],
)
def test_bicubic_interpolation_and_its_gradient(x_size, y_size, align_corners):
    x_shape, y_shape = (3, 3, *x_size), (3, 3, *y_size)
    rows, columns = map(create_bicubic_matrix, x_size, y_size, [align_corners] * 2)
    arguments = [sample_uniform(x_shape), Out(*y_shape), align_corners]
    check_operator("DLGpuBicubicInterpolate", arguments, lambda x: rows @ x @ columns.T)
    arguments = [Out(*x_shape), sample_uniform(y_shape), align_corners]
    check_operator("DLGpuBicubicInterpolateGradient", arguments, lambda dy: rows.T @ dy @ columns)


def test_bicubic_interpolation_of_many_planes():
    """With this many columns, a thread computes a strip of several rows."""
    x, dy = sample_uniform((1, 1 << 14, 13, 16)), sample_uniform((1, 1 << 14, 19, 16))
    rows = create_bicubic_matrix(13, 19, False)
    y = run_operator("DLGpuBicubicInterpolate", x, Out(*dy.shape), False)
    np.testing.assert_allclose(y, rows @ x, atol=1e-5)
    dx = run_operator("DLGpuBicubicInterpolateGradient", Out(*x.shape), dy, False)
    np.testing.assert_allclose(dx, rows.T @ dy, atol=1e-5)


def test_gradients_match_finite_differences():
    x, dy = sample_uniform((1, 1, 3, 3)), sample_uniform((1, 1, 3, 5))
    indices = sample_ids(dy.shape, 3)
    dx = run_operator("DLGpuGatherGradient", dy, indices, Out(*x.shape), 3)
    assert_matches_differences(
        dx, lambda x: run_operator("DLGpuGather", x, indices, Out(*dy.shape), 3), x, dy
    )
    dx = run_operator("DLGpuBicubicInterpolateGradient", Out(*x.shape), dy, False)
    assert_matches_differences(
        dx, lambda x: run_operator("DLGpuBicubicInterpolate", x, Out(*dy.shape), False), x, dy
    )


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuIndexing", "x, x[0], Out(2, 3)", "shape [2, 3] where [3, 3] is expected"),
        ("DLGpuGather", "x, x.T, Out(3, 2), 1", "`indices` has shape [3, 2]; expected at most"),
        ("DLGpuTrilLookup", "x, Out(3), 0, version=6", "expected two equal last axes"),
        ("DLGpuBicubicInterpolate", "images, Out(1, 3, 4, 4), 0", "cannot resize shape"),
    ],
)
def test_invalid_input_is_rejected(name, arguments, cause):
    assert_rejected(name, arguments, cause)
