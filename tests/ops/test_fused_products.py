"""Matrix products with an addend."""

import numpy as np
import pytest
from operator_calls import Out, check_operator, sample_uniform
from test_invalid_operands import assert_rejected

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (5, 7, 12), (3, 0, 2), (0, 2, 3)])
def test_linear_matches_numpy(transpose_a, transpose_b, m, k, n):
    a = sample_uniform((k, m) if transpose_a else (m, k))
    b = sample_uniform((n, k) if transpose_b else (k, n))
    check_operator(
        "DLGpuLinear",
        [a, transpose_a, b, transpose_b, sample_uniform(n), Out(m, n)],
        lambda a, b, bias: (a.T if transpose_a else a) @ (b.T if transpose_b else b) + bias,
        version=2,
    )


@pytest.mark.parametrize(
    ("name", "batch_shape", "addend_shape"),
    [("DLGpuAddmm", (), (5, 3)), ("DLGpuAddmm", (), (3,)), ("DLGpuBaddbmm", (2, 4), (2, 4, 5, 3))],
)
def test_scaled_product_with_addend_matches_numpy(name, batch_shape, addend_shape):
    a, b = sample_uniform((*batch_shape, 5, 7)), sample_uniform((*batch_shape, 7, 3))
    check_operator(
        name,
        [sample_uniform(addend_shape), a, b, 0.5, -1.5, Out(*batch_shape, 5, 3)],
        lambda addend, a, b: 0.5 * a @ b - 1.5 * addend,
        version=4,
    )


def test_addend_is_not_read_if_beta_is_zero():
    addend, a = np.full((3, 3), np.nan, np.float32), sample_uniform((3, 3))
    arguments = [addend, a, a, 2.0, 0.0, Out(3, 3)]
    check_operator("DLGpuAddmm", arguments, lambda _, a, b: 2 * a @ b, version=4)


def test_wrong_bias_length_terminates_the_process():
    arguments = "x, False, x, True, sample_uniform(3), Out(2, 2)"
    assert_rejected("DLGpuLinear", arguments, "cannot broadcast shape [3] to [2, 2]")
