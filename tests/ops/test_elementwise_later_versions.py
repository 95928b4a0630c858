"""The elementwise operators and dtypes that Hetu added after ABI version 1."""

import numpy as np
import pytest
import scipy
from operator_calls import FixedInput, InOut, Out, check_operator, run_operator, sample_uniform
from test_gradients import assert_matches_differences
from test_invalid_operands import assert_rejected

from support import abi

pytestmark = pytest.mark.gpu

# A pair is the value range of an input array. WHOLE has integer values, for ties and zeros.
ANY, POSITIVE, PROBABILITY, WHOLE, OUTPUT = (-4, 4), (0.1, 4), (0, 1), "whole", "output"
COMPARISONS = [np.equal, np.less, np.greater, np.less_equal, np.greater_equal]
NAN, INF = np.nan, np.inf


def compute_gelu_slope(x):
    return scipy.special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def compute_step_slope(x):
    return np.select([abs(x) > 1, abs(x) > 0.4], [0, 0.4], 2 - 4 * abs(x))


#: The name without `DLGpu`, the ABI version, the arguments, and the reference.
OPERATORS = [
    ("Abs", 4, [ANY, OUTPUT], np.abs),
    ("AbsGradient", 4, [ANY, WHOLE, OUTPUT], lambda dy, x: dy * np.sign(x)),
    ("Exp", 4, [ANY, OUTPUT], np.exp),
    ("Sin", 4, [(-100, 100), OUTPUT], np.sin),
    ("Cos", 4, [(-100, 100), OUTPUT], np.cos),
    ("Floor", 4, [ANY, OUTPUT], np.floor),
    ("Sign", 6, [WHOLE, OUTPUT], np.sign),
    ("Log", 5, [ANY, OUTPUT], np.log),
    ("Log", 6, [ANY, OUTPUT, 0.25], lambda x: np.log(np.maximum(x, 0.25))),
    ("LogGrad", 5, [ANY, POSITIVE, OUTPUT], np.divide),
    ("LogGrad", 6, [ANY, ANY, OUTPUT, 0.25], lambda dy, x: dy / np.maximum(x, 0.25)),
    ("Pow", 4, [POSITIVE, OUTPUT, -1.5], lambda x: x**-1.5),
    ("Power", 6, [ANY, OUTPUT, 1.0], lambda x: x),
    ("Power", 6, [ANY, OUTPUT, 2.0], np.square),
    ("Power", 6, [ANY, OUTPUT, 3.0], lambda x: x**3),
    ("PowGradient", 4, [POSITIVE, ANY, OUTPUT, 2.5], lambda x, dy: 2.5 * x**1.5 * dy),
    ("PowGradient", 4, [WHOLE, ANY, OUTPUT, 2.0], lambda x, dy: 2 * x * dy),
    ("PowGradient", 4, [WHOLE, ANY, OUTPUT, 3.0], lambda x, dy: 3 * x * x * dy),
    ("PowGradient", 4, [WHOLE, ANY, OUTPUT, 0.0], lambda x, dy: 0 * dy),
    ("ConstPow", 4, [ANY, 1.5, OUTPUT], lambda x: 1.5**x),
    ("ConstPowGradient", 4, [POSITIVE, ANY, 1.5, OUTPUT], lambda y, dy: y * dy * np.log(1.5)),
    ("TanhGradient", 4, [(-1, 1), ANY, OUTPUT], lambda y, dy: (1 - y * y) * dy),
    ("Gelu", 2, [ANY, OUTPUT], lambda x: x * scipy.special.ndtr(x)),
    ("GeluGradient", 2, [ANY, ANY, OUTPUT], lambda x, dy: compute_gelu_slope(x) * dy),
    ("Bool", 3, [WHOLE, OUTPUT], lambda x: 1.0 * (x > 0)),
    ("IsPositive", 6, [WHOLE, OUTPUT], lambda x: 1.0 * (x > 0)),
    ("BinaryStepBackward", 6, [(-1.5, 1.5), OUTPUT], compute_step_slope),
    ("MinusElewise", 3, [ANY, ANY, OUTPUT], np.subtract),
    ("MinusByConst", 4, [ANY, OUTPUT, 1.5], lambda x: 1.5 - x),
    ("MatrixElementwiseDivideHandleZero", 6, [ANY, WHOLE, OUTPUT], lambda a, b: a / (b + (b == 0))),
    ("Clone", 3, [ANY, OUTPUT], lambda x: x),
    ("MaxMat", 4, [ANY, ANY, OUTPUT], np.maximum),
    ("MinMat", 4, [ANY, ANY, OUTPUT], np.minimum),
    ("Clamp", 4, [ANY, -1.0, 2.0, OUTPUT], lambda x: np.clip(x, -1, 2)),
    ("Clamp", 4, [ANY, 2.0, -1.0, OUTPUT], lambda x: np.full_like(x, -1)),
    ("ClampMin", 4, [ANY, -1.0, OUTPUT], lambda x: np.maximum(x, -1)),
    ("ClampMax", 4, [ANY, 2.0, OUTPUT], lambda x: np.minimum(x, 2)),
    ("ClampMat", 4, [ANY, ANY, ANY, OUTPUT], np.clip),
    ("ClampMat", 4, [ANY, ANY, None, OUTPUT], np.maximum),
    ("ClampMat", 4, [ANY, None, ANY, OUTPUT], np.minimum),
    ("ClampMat", 4, [ANY, None, None, OUTPUT], lambda x: x),
    ("MaskedFill", 4, [ANY, WHOLE, -9.0, OUTPUT], lambda x, mask: np.where(mask == 1, -9, x)),
    ("WhereConst", 4, [WHOLE, ANY, -9.0, OUTPUT], lambda condition, a: np.where(condition, a, -9)),
    (
        "BinaryCrossEntropyWithLogits",
        6,
        [(-100, 100), PROBABILITY, OUTPUT],
        lambda logit, label: np.logaddexp(0, logit) - label * logit,
    ),
    (
        "BinaryCrossEntropyWithLogits_Gradient",
        6,
        [(-100, 100), PROBABILITY, ANY, OUTPUT],
        lambda logit, label, dloss: (scipy.special.expit(logit) - label) * dloss,
    ),
]


def create_argument(spec, shape):
    if spec == OUTPUT:
        return Out(*shape)
    if spec == WHOLE:
        return np.array(np.round(sample_uniform(shape)))
    return sample_uniform(shape, *spec) if isinstance(spec, tuple) else spec


def sample_values(shape, dtype):
    """Integers cover the whole range of their dtype."""
    if dtype == np.float32:
        return sample_uniform(shape)
    return sample_uniform(shape, -(2**31), 2**31).view(np.uint32).astype(dtype)


def create_floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("name", "version", "specs", "reference"), OPERATORS, ids=[row[0] for row in OPERATORS]
)
def test_operator_matches_numpy(name, version, specs, reference):
    for shape in (), (3, 0), (3, 1, 43):
        arguments = [create_argument(spec, shape) for spec in specs]
        check_operator(f"DLGpu{name}", arguments, reference, version=version)


@pytest.mark.parametrize("dtype", abi.DTYPES, ids=str)
def test_add_and_opposite_take_each_dtype(dtype):
    for shape in (3, 37), (3, 32):
        a, b, row = (sample_values(size, dtype) for size in (shape, shape, shape[1]))
        output = Out(*shape, dtype=dtype)
        check_operator("DLGpuMatrixElementwiseAddSimple", [a, b, output], np.add, version=6)
        check_operator("DLGpuMatrixElementwiseAdd", [a, row, output, False], np.add, version=6)
    x, output = sample_values((3, 37), dtype), Out(3, 37, dtype=dtype)
    check_operator("DLGpuOpposite", [x, output], np.negative, version=6)


def test_int32_products_and_constants_are_exact():
    x, output = sample_values((5, 7), np.int32), Out(5, 7, dtype=np.int32)
    for name, argument, reference in (
        ("DLGpuMatrixMultiplyByConstInt", -16_777_217, lambda x: x * np.int32(-16_777_217)),
        ("DLGpuMatrixElementwiseAddByConst", -3.0, lambda x: x - np.int32(3)),
        ("DLGpuMatrixElementwiseMultiply", sample_values((5, 7), np.int32), np.multiply),
    ):
        check_operator(name, [x, argument, output], reference, version=6)


@pytest.mark.parametrize("condition", range(5))
def test_comparisons_have_a_tolerance_and_broadcast(condition):
    def compare(a, b):
        return 1.0 * COMPARISONS[condition](np.round(a, 4), np.round(b, 4))

    x = create_floats(0, 1, 1 + 5e-7, 1 - 5e-7, 1.001, 0.999, INF, -INF, NAN)
    check_operator("DLGpuBoolVal", [x, 1.0, Out(9), condition], lambda x: compare(x, 1), version=4)
    for other, output in (x[::-1], Out(9)), (x[:, None], Out(9, 9)):
        check_operator("DLGpuBoolMatrix", [x, other, output, condition], compare, version=4)


@pytest.mark.parametrize("threshold_shape", [(1,), (8,), (5, 1), (5, 8)], ids=str)
def test_threshold_mask_broadcasts(threshold_shape):
    x, threshold = (create_argument(WHOLE, shape) for shape in ((5, 8), threshold_shape))
    arguments = [x, threshold, Out(5, 8, dtype=np.int32)]
    check_operator("DLGpuGetLargerThan", arguments, lambda x, limit: abs(x) >= limit, version=6)


def test_mask_reads_int32():
    mask = create_argument(WHOLE, (5, 7)).astype(np.int32)
    arguments = [sample_uniform((5, 7)), mask, Out(5, 7)]
    check_operator("DLGpuMask", arguments, lambda x, mask: np.where(mask, x, 0), version=6)


@pytest.mark.parametrize("shape", [(0,), (1,), (3,), (5, 8), (31, 37)], ids=str)
def test_in_place_operators_match_numpy(shape):
    y, x = InOut(sample_uniform(shape)), sample_uniform(shape)
    alpha = FixedInput(create_floats(0.75))
    for name, arguments, reference in (
        ("DLGpuAdd_", [y, x, alpha, -2.0], lambda y, x, alpha: y - 2 * alpha * x),
        ("DLGpuDivMul", [y, alpha, -2.0], lambda y, alpha: -2 * y / alpha),
        ("DLGpuClipping", [y, -1.0, 0.5], lambda y: np.clip(y, -1, 0.5)),
    ):
        check_operator(name, arguments, reference, version=6)


@pytest.mark.parametrize("count", [0, 1, 1031])
def test_arange_matches_numpy(count):
    arguments = [5.0, 5 - count / 4, -0.25, Out(count)]
    check_operator("DLGpuArange", arguments, lambda: 5 - np.arange(count) / 4, 0, version=4)


@pytest.mark.parametrize(
    ("name", "constants", "expected"),
    [
        ("Gelu", [], [NAN, 0, INF, 0]),
        ("Sign", [], [NAN, -1, 1, 0]),
        ("Clamp", [-1.0, 1.0], [NAN, -1, 1, 0]),
        ("ClampMin", [1.0], [NAN, 1, INF, 1]),
        ("ClampMax", [1.0], [NAN, -INF, 1, 0]),
        ("BinaryStepBackward", [], [NAN, 0, 0, 2]),
        ("GeluGradient", [create_floats(1, 1, 1, 1)], [NAN, 0, 1, 0.5]),
        ("BinaryCrossEntropyWithLogits", [create_floats(0, 0, 1, NAN)], [NAN, 0, 0, NAN]),
    ],
)
def test_nan_propagates_and_infinity_gives_the_limit(name, constants, expected):
    x = create_floats(NAN, -INF, INF, 0)
    actual = run_operator(f"DLGpu{name}", x, *constants, Out(4), version=6)
    np.testing.assert_array_equal(actual, expected)


def test_gradients_match_differences():
    x, dy, output = sample_uniform(6, 0.5, 2), sample_uniform(6), Out(6)
    labels = sample_uniform(6, 0, 1)

    def run(name, *arguments, version=6):
        return run_operator(f"DLGpu{name}", *arguments, version=version)

    logit_loss = "BinaryCrossEntropyWithLogits"
    for dx, run_forward in (
        (-run("AbsGradient", dy, -x, output), lambda x: run("Abs", -x, output)),
        (run("GeluGradient", x, dy, output), lambda x: run("Gelu", x, output)),
        (run("TanhGradient", np.tanh(x), dy, output), lambda x: run("Tanh", x, output)),
        (run("LogGrad", dy, x, output, version=5), lambda x: run("Log", x, output, version=5)),
        (run("LogGrad", dy, x, output, 1e-7), lambda x: run("Log", x, output, 1e-7)),
        (run("PowGradient", x, dy, output, 1.5), lambda x: run("Pow", x, output, 1.5)),
        (run("ConstPowGradient", 2**x, dy, 2.0, output), lambda x: run("ConstPow", x, 2.0, output)),
        (
            run(f"{logit_loss}_Gradient", x, labels, dy, output),
            lambda x: run(logit_loss, x, labels, output),
        ),
    ):
        assert_matches_differences(dx, run_forward, x, dy)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuBoolVal", "x, 0.0, Out(2, 3), 5", "`condition` is 5"),
        ("DLGpuBoolMatrix", "x, x.T, Out(2, 3), 0", "cannot broadcast shape [3, 2] to [2, 3]"),
        ("DLGpuExp", "x.astype('i1'), Out(2, 3)", "dtype i8 where f32 is expected"),
        ("DLGpuOpposite", "x, Out(2, 3, dtype='i2')", "dtype f32 where i16 is expected"),
        ("DLGpuRandomInt", "Out(2, dtype='i4'), 3, 3", "`low` is 3 and `high` is 3"),
    ],
)
def test_invalid_operand_terminates_the_process(name, arguments, cause):
    assert_rejected(name, f"{arguments}, version=6", cause)
