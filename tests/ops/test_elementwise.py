import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    Out,
    check_operator,
    create_table,
    run_operator,
    sample_uniform,
)
from scipy.special import expit

pytestmark = pytest.mark.gpu

parametrize_shapes = pytest.mark.parametrize(
    "shape",
    [(), (0,), (3, 0, 2), (1,), (7,), (5, 1, 3), (6, 8), (2, 3, 4, 5), (1031, 1021)],
    ids=str,
)

# The arguments before the output, and the reference. A pair is the value range of an array.
ANY, POSITIVE, PROBABILITY = (-4, 4), (0.1, 4), (0.01, 0.99)
OPERATORS = {
    "DLGpuOpposite": ([ANY], np.negative),
    "DLGpuSqrt": ([POSITIVE], np.sqrt),
    "DLGpuReciprocalSqrt": ([POSITIVE], lambda x: x**-0.5),
    "DLGpuSigmoid": ([(-100, 100)], expit),
    "DLGpuTanh": ([ANY], np.tanh),
    "DLGpuRelu": ([ANY], lambda x: np.maximum(x, 0)),
    "DLGpuReluGradient": ([ANY, ANY], lambda x, dy: np.heaviside(x, 0.5) * dy),
    "DLGpuLeakyRelu": ([ANY, 0.25], lambda x: np.maximum(x, x / 4)),
    "DLGpuLeakyReluGradient": ([ANY, ANY, 0.25], lambda x, dy: np.where(x < 0, dy / 4, dy)),
    "DLGpuMatrixElementwiseAddSimple": ([ANY, ANY], np.add),
    "DLGpuMatrixElementwiseAddByConst": ([ANY, 1.5], lambda x: x + 1.5),
    "DLGpuMatrixElementwiseMultiply": ([ANY, ANY], np.multiply),
    "DLGpuMatrixMultiplyByConst": ([ANY, -1.5], lambda x: x * -1.5),
    "DLGpuMatrixElementwiseDivide": ([ANY, POSITIVE], np.divide),
    "DLGpuMatrixDivConst": ([1.5, POSITIVE], lambda x: 1.5 / x),
    "DLGpuBinaryCrossEntropy": (
        [PROBABILITY, PROBABILITY],
        lambda p, label: -label * np.log(p) - (1 - label) * np.log(1 - p),
    ),
    "DLGpuBinaryCrossEntropy_Gradient": (
        [PROBABILITY, PROBABILITY, ANY],
        lambda p, label, dloss: dloss * (p - label) / (p * (1 - p)),
    ),
}


@parametrize_shapes
@pytest.mark.parametrize("name", OPERATORS)
def test_elementwise_operator_matches_numpy(name, shape):
    argument_specs, reference = OPERATORS[name]
    arguments = [
        sample_uniform(shape, *spec) if isinstance(spec, tuple) else spec for spec in argument_specs
    ]
    check_operator(name, [*arguments, Out(*shape)], reference)


@parametrize_shapes
def test_where_matches_numpy(shape):
    condition = np.array(np.round(sample_uniform(shape)))
    check_operator(
        "DLGpuWhere",
        [condition, sample_uniform(shape), sample_uniform(shape), Out(*shape)],
        np.where,
    )


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 8), (8,)),
        ((5, 72), (72,)),
        ((2, 3, 34), (3, 1)),
        ((1,), (3, 7)),
        ((2, 1, 4), (3, 1)),
        ((0, 4), (4,)),
        ((0, 4), (0, 1)),
        ((4, 3, 6, 8), (3, 1, 1)),
    ],
    ids=str,
)
def test_add_broadcasts(a_shape, b_shape):
    arrays = [
        sample_uniform(a_shape),
        sample_uniform(b_shape),
        Out(*np.broadcast_shapes(a_shape, b_shape)),
    ]
    check_operator("DLGpuMatrixElementwiseAdd", [*arrays, False], np.add)
    check_operator(
        "DLGpuMatrixElementwiseAddLazy",
        [*arrays, create_table(0)],
        lambda a_shape, b_shape, _: a_shape + b_shape,
    )


@pytest.mark.parametrize(
    ("shape", "factor_count"), [((8, 8), 8), ((3, 5), 4), ((2,), 9), ((0, 3), 2)]
)
def test_dot_matches_numpy(shape, factor_count):
    def compute_expected(a, b):
        return a.ravel() * b[np.arange(a.size) // factor_count]

    check_operator(
        "DLGpuDot",
        [sample_uniform(shape), sample_uniform(factor_count), Out(*shape)],
        compute_expected,
    )


def test_nan_infinity_and_saturated_probabilities_are_handled():
    x = np.array([np.nan, -np.inf, np.inf, 0], np.float32)
    np.testing.assert_array_equal(run_operator("DLGpuRelu", x, Out(4)), [np.nan, 0, np.inf, 0])
    np.testing.assert_array_equal(run_operator("DLGpuSigmoid", x, Out(4)), [np.nan, 0, 1, 0.5])
    saturated = FixedInput(np.array([0, 1], np.float32))
    np.testing.assert_array_equal(
        run_operator("DLGpuBinaryCrossEntropy", saturated, saturated, Out(2)), [0, 0]
    )
