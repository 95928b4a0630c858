"""Quantized, pruned and sparse embedding tables."""

from ctypes import c_bool
from functools import partial

import numpy as np
import pytest
from operator_calls import (
    MEMORY_LAYOUTS,
    FixedInput,
    InOut,
    OperatorCall,
    Out,
    create_table,
    sample_uniform,
)
from operator_calls import check_operator as check_any_version
from operator_calls import run_operator as run_any_version

from support import abi

pytestmark = pytest.mark.gpu
check_operator = partial(check_any_version, version=6)
run_operator = partial(run_any_version, version=6)

ROW_COUNT = 9
# Distinct ids in range, and padding.
IDS = np.array([[4, -1, 8, 0], [ROW_COUNT, 2, -(2**31), 2**31 - 1]], np.int32)
IS_VALID = (IDS >= 0) & (IDS < ROW_COUNT)
# Powers of two keep the float32 arithmetic exact, so the codes must equal the reference.
SCALE, OFFSET = 0.25, -3.0
NEAREST, STOCHASTIC = c_bool(False), c_bool(True)
bit_counts = pytest.mark.parametrize("bit_count", [8, 16])
widths = pytest.mark.parametrize("width", [1, 12, 144])


def sample_codes(shape, dtype):
    limits = np.iinfo(dtype)
    return np.floor(sample_uniform(shape, limits.min, limits.max)).astype(dtype)


def sample_ratios(shape, dtype):
    """Returns multiples of 1/4, of which some are outside the range of `dtype`."""
    limits = np.iinfo(dtype)
    margin = (limits.max - limits.min) / 8
    return np.round(4 * sample_uniform(shape, limits.min - margin, limits.max + margin)) / 4


def sample_scales(*shape):
    return 2 ** np.floor(sample_uniform(shape, -3, 2))


def sample_pairs():
    return np.hstack([sample_scales(ROW_COUNT, 1), np.round(sample_uniform((ROW_COUNT, 1)))])


def round_to_codes(ratios, dtype):
    return np.clip(np.floor(ratios + 0.5), np.iinfo(dtype).min, np.iinfo(dtype).max)


def gather_rows(table):
    return np.where(IS_VALID[..., None], table[IDS % ROW_COUNT], 0)


def assign_rows(table, rows):
    table = table.copy()
    table[IDS[IS_VALID]] = rows[IS_VALID]
    return table


def get_conversion_names(dtype):
    if np.iinfo(dtype).min < 0:
        return "DLGpuRoundingToSignedInt", "DLGpuDequantizeSigned"
    return "DLGpuRoundingToInt", "DLGpuDequantize"


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantize_and_dequantize(dtype):
    (quantize, dequantize), bit_count = get_conversion_names(dtype), np.iinfo(dtype).bits
    for shape in (3, 5, 71), (0, 3):
        x = sample_ratios(shape, dtype) * SCALE + OFFSET
        check_operator(
            quantize,
            [x, Out(*shape, dtype=dtype), SCALE, OFFSET, bit_count, NEAREST],
            lambda x: round_to_codes((x - OFFSET) / SCALE, dtype),
        )
        check_operator(
            dequantize,
            [sample_codes(shape, dtype), Out(*shape), bit_count, SCALE, OFFSET],
            lambda codes: codes * SCALE + OFFSET,
        )


@pytest.mark.parametrize("scale", [1 / 255, -0.3, 1e-41, 3e33])
def test_quantize_rounds_as_float32_division_does(scale):
    """Each quotient is at or next to the boundary between two codes."""
    boundaries = np.float32((np.arange(6000) * 7 + 0.5) * np.float32(scale))
    x = np.stack([boundaries, np.nextafter(boundaries, 0), np.nextafter(boundaries, np.inf)])
    arguments = x, Out(*x.shape, dtype=np.uint16), scale, 0.0, 16, False
    codes = run_operator("DLGpuRoundingToInt", *arguments)
    np.testing.assert_array_equal(codes, np.floor(np.float64(x / np.float32(scale)) + 0.5))


def test_quantize_saturates_infinities_and_maps_nan_to_zero():
    x = np.array([np.inf, -np.inf, np.nan, 1e30], np.float32)
    codes = run_operator("DLGpuRoundingToSignedInt", x, Out(4, dtype=np.int8), 1.0, 0.0, 8, NEAREST)
    assert codes.tolist() == [127, -128, 0, 127]


@pytest.mark.parametrize("declared_dtype", [np.uint32, np.int32])
def test_initial_table_holds_float32_values_of_any_declared_dtype(declared_dtype):
    x, codes = np.float32([[0, 7, 255]]).view(declared_dtype), Out(1, 3, dtype=np.uint8)
    results = [
        run_operator("DLGpuRoundingToInt", x, codes, 1.0, 0.0, 8, STOCHASTIC),
        run_operator("DLGpuPrepackEmbedding", x, codes, Out(1, 2), 8)[0],
    ]
    assert [result.tolist() for result in results] == [[[0, 7, 255]]] * 2
    arguments = x, np.float32([[1]]), Out(1, 3, dtype=np.int16), 0.0, 16
    assert run_operator("DLGpuQuantizeEmbeddingWithScale", *arguments).tolist() == [[0, 7, 255]]


def test_float32_array_holds_packed_codes():
    x = np.arange(15, dtype=np.float32).reshape(3, 5) * 1000
    packed = run_operator("DLGpuRoundingToInt", x, Out(3, 5), 1.0, 0.0, 16, STOCHASTIC)
    np.testing.assert_array_equal(packed.view(np.uint16).flat[:15], x.flat)
    np.testing.assert_array_equal(
        run_operator("DLGpuDequantize", packed, Out(3, 5), 16, 1.0, 0.0), x
    )


@pytest.mark.parametrize("fraction", [0, 0.25, 0.875])
def test_stochastic_rounding_is_unbiased(fraction):
    count, lower = 1 << 14, 60000
    x = np.full(count, lower + fraction, np.float32)
    output = Out(count, dtype=np.uint16)
    increments = run_operator("DLGpuRoundingToInt", x, output, 1.0, 0.0, 16, STOCHASTIC) - lower
    assert increments.max() <= 1
    assert abs(increments.mean() - fraction) <= 5 * np.sqrt(fraction * (1 - fraction) / count)


def test_stochastic_rounding_follows_the_global_random_state():
    arguments = np.full(256, 0.5, np.float32), Out(256, dtype=np.uint8), 1.0, 0.0, 8, STOCHASTIC
    first, second = (run_operator("DLGpuRoundingToInt", *arguments) for _ in range(2))
    assert (first != second).any()
    abi.get_runtime(6).StepSeqNum(-1)
    np.testing.assert_array_equal(run_operator("DLGpuRoundingToInt", *arguments), second)


@bit_counts
@widths
def test_quantize_with_row_scales(bit_count, width):
    """Stochastic rounding keeps integers."""
    dtype, scales = f"int{bit_count}", sample_scales(ROW_COUNT, 1)
    x = sample_codes((ROW_COUNT, width), dtype) * scales + OFFSET
    check_operator(
        "DLGpuQuantizeEmbeddingWithScale",
        [x, scales, Out(*x.shape, dtype=dtype), OFFSET, bit_count],
        lambda x, scales: (x - OFFSET) / scales,
    )


@bit_counts
@pytest.mark.parametrize("shape", [(37, 1), (37, 3), (5, 260), (3, 131), (0, 4)])
def test_prepack_spans_the_range_of_each_row(bit_count, shape):
    max_code = 2**bit_count - 1
    outputs = Out(*shape, dtype=f"uint{bit_count}"), Out(shape[0], 2)
    for layout in MEMORY_LAYOUTS:
        arguments = [sample_uniform(shape), *outputs, bit_count]
        call = OperatorCall("DLGpuPrepackEmbedding", arguments, layout, version=6)
        (x,), (codes, pairs) = call.get_inputs(), call.run()
        scales, offsets = np.ptp(x, 1, keepdims=True) / max_code, x.min(1, keepdims=True)
        np.testing.assert_allclose(pairs, np.hstack([scales, offsets]), rtol=1e-6)
        assert (abs(codes * scales + offsets - x) <= 1.02 * scales).all()


def test_prepack_rounds_each_element_independently():
    x = np.full((1, 4096), 100.25, np.float32)
    x[0, :2] = 0, 255
    codes, _ = run_operator("DLGpuPrepackEmbedding", x, Out(1, 4096, dtype=np.uint8), Out(1, 2), 8)
    assert abs(codes[0, 2:].mean() - 100.25) < 0.035


@bit_counts
@widths
def test_quantized_lookups(bit_count, width):
    unsigned, signed = (
        sample_codes((ROW_COUNT, width), f"{kind}{bit_count}") for kind in ("uint", "int")
    )
    output = Out(*IDS.shape, width)
    check_operator(
        "DLGpuUnifiedQuantizedEmbeddingLookup",
        [unsigned, IDS, output, bit_count, SCALE, OFFSET],
        lambda codes, _: gather_rows(codes * SCALE + OFFSET),
    )
    check_operator(
        "DLGpuQuantizedEmbeddingLookup",
        [unsigned, IDS, output, sample_pairs(), bit_count],
        lambda codes, _, pairs: gather_rows(codes * pairs[:, :1] + pairs[:, 1:]),
    )
    check_operator(
        "DLGpuQuantizedEmbeddingLookupWithScale",
        [signed, IDS, sample_scales(ROW_COUNT, 1), output, bit_count, OFFSET],
        lambda codes, _, scales: gather_rows(codes * scales + OFFSET),
    )


@bit_counts
@widths
def test_quantized_assignments(bit_count, width):
    def check_assignment(name, dtype, parameters, scales, offsets):
        table = InOut(sample_codes((ROW_COUNT, width), dtype))
        x = np.float32(sample_ratios((*IDS.shape, width), dtype) * scales + offsets)
        check_operator(
            name,
            [table, FixedInput(IDS), x, *parameters, bit_count, NEAREST],
            lambda table, _, x, *__: assign_rows(
                table, round_to_codes((x - offsets) / scales, dtype)
            ),
        )

    unsigned, pairs, scales = f"uint{bit_count}", sample_pairs(), sample_scales(*IDS.shape, 1)
    check_assignment(
        "DLGpuAssignQuantizedEmbeddingUnified", unsigned, [SCALE, OFFSET], SCALE, OFFSET
    )
    check_assignment(
        "DLGpuAssignQuantizedEmbedding", unsigned, [pairs], *np.split(pairs[IDS % ROW_COUNT], 2, -1)
    )
    check_assignment(
        "DLGPUAssignALPTEmbedding", f"int{bit_count}", [scales, OFFSET], scales, OFFSET
    )


def test_assignment_rounds_each_element_independently():
    table, x = InOut(np.zeros((2, 4096), np.uint8)), np.full((1, 4096), 7.25, np.float32)
    arguments = table, create_table(1), x, 1.0, 0.0, 8, STOCHASTIC
    codes = run_operator("DLGpuAssignQuantizedEmbeddingUnified", *arguments)
    assert not codes[0].any() and abs(codes[1].mean() - 7.25) < 0.035


@bit_counts
@widths
def test_learned_step_rounding(bit_count, width):
    dtype, limit = f"int{bit_count}", 2 ** (bit_count - 1)
    x = sample_ratios((5, 7, width), dtype)
    check_operator(
        "DLGpuLSQRounding",
        [x, sample_uniform((5, 7, 1)), Out(*x.shape), bit_count, OFFSET],
        lambda x, scales: round_to_codes(x, dtype) * scales + OFFSET,
    )
    check_operator(
        "DLGpuLSQRoundingGradient",
        [x, Out(*x.shape), bit_count],
        lambda x: round_to_codes(x, dtype) - np.where((-limit < x) & (x < limit - 1), x, 0),
        tolerance=0,
    )


def test_learned_step_gradient_matches_finite_differences():
    """The estimator adds a slope of 1 by the unclamped ratio to the true derivative."""
    weights, step = np.array([[-300, -17.3, 0.2, 5.8, 200]]), 2.0**-9

    def round_weights(scale):
        inputs = np.float32(weights / scale), np.float32([[scale]])
        return run_operator("DLGpuLSQRounding", *inputs, Out(1, 5), 8, 0.0)

    derivative = (round_weights(1 + step) - round_weights(1 - step)) / (2 * step)
    gradient = run_operator("DLGpuLSQRoundingGradient", np.float32(weights), Out(1, 5), 8)
    np.testing.assert_allclose(gradient, derivative - weights * (abs(weights) < 127), atol=1e-4)


def test_pruning():
    x = sample_uniform((7, 13))
    x[0, :3] = 0.5, -0.5, np.nan

    def prune(x):
        return np.where(abs(x) < 0.5, 0, x)

    check_operator("DLGpuSetLessThan", [InOut(x), 0.5], prune)
    arguments = [InOut(x), Out(7, 13, dtype=np.int32), 0.5]
    check_operator("DLGpuSetMaskLessThan", arguments, lambda x: (prune(x), prune(x) != 0))


@widths
def test_scaling_by_group(width):
    x, factors = sample_uniform((IDS.size, width)), sample_uniform((ROW_COUNT, width))
    check_operator(
        "DLGpuMultiplyGroupingAlpha",
        [InOut(x), FixedInput(IDS.reshape(-1, 1)), factors],
        lambda x, _, factors: x * gather_rows(factors).reshape(x.shape),
    )


@widths
def test_sparse_set(width):
    table, rows = (sample_codes((count, width), np.int32) for count in (ROW_COUNT, IDS.size))
    check_operator(
        "DLGpuSparseSet",
        [InOut(table), FixedInput(IDS), rows],
        lambda table, _, rows: assign_rows(table, rows.reshape(*IDS.shape, width)),
    )


@pytest.mark.parametrize("sparse_format", ["CSR", "COO"])
@pytest.mark.parametrize(
    ("width", "nnz"), [(1, 3), (5, 0), (12, 40), (131, 900), (1024, 3000), (1028, 3000)]
)
def test_sparse_lookup(sparse_format, width, nnz):
    """The columns of a row are unordered and may repeat, and row 2 is empty."""
    rng = np.random.default_rng(nnz)
    rows = np.sort(rng.choice([0, 1, 3, 4, 7, 8], nnz)).astype(np.int32)
    columns = rng.integers(0, width, nnz, np.int32)
    offsets = np.searchsorted(rows, range(ROW_COUNT + 1)).astype(np.int32)

    def look_up(values, *_):
        table = np.zeros((ROW_COUNT, width))
        np.add.at(table, (rows, columns), values)
        return gather_rows(table)

    indices = offsets if sparse_format == "CSR" else rows, columns, IDS
    arguments = [sample_uniform(nnz), *indices, Out(*IDS.shape, width)]
    check_operator(f"DLGpu{sparse_format}EmbeddingLookUp", arguments, look_up)


@pytest.mark.parametrize(
    ("offsets", "columns"),
    [((0, 2), (3, -1)), ((0, 3), (0, 1)), ((-1, 1), (0, 1)), ((2, 1), (0, 1))],
)
def test_sparse_lookup_reports_an_invalid_table(offsets, columns):
    table = sample_uniform(2), create_table(*offsets), create_table(*columns)
    arguments = *table, create_table(0), Out(1, 3)
    assert not run_operator("DLGpuCSREmbeddingLookUp", *arguments, expects_index_error=True).any()


@pytest.mark.parametrize("index_dtype", [np.int32, np.float32])
def test_csr_products_read_int32_indices_of_either_declared_dtype(index_dtype):
    indices = (np.int32(values).view(index_dtype) for values in ([0, 2, 3], [0, 2, 1]))
    matrix = np.float32([1, 2, 3]), *indices, 2, 3, False
    x = np.float32([[1], [10], [100]])
    assert run_operator("CuSparse_DLGpuCsrmv", *matrix, x, Out(2)).tolist() == [201, 30]
    product = run_operator("CuSparse_DLGpuCsrmm", *matrix, x, False, Out(2, 1), -1, -1)
    assert product.tolist() == [[201], [30]]
