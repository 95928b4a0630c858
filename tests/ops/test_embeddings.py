"""Embedding tables with int32 ids, on the CPU, and with repeated ids."""

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    InOut,
    Out,
    check_operator,
    list_gpu_and_cpu,
    run_operator,
    sample_ids,
    sample_uniform,
)
from reference_optimizers import get_valid_mask, sample_padded_ids, sum_rows_by_id

gpu = pytest.mark.gpu
LOOKUP_NAMES = list_gpu_and_cpu("DLGpuEmbeddingLookUp", "cpu_EmbeddingLookup")
TABLE_DTYPES = [np.float32, np.int32, np.uint32, np.int8, np.uint8, np.int16, np.uint16]

parametrize_tables = pytest.mark.parametrize(
    ("table_shape", "id_shape"),
    [((5, 3), (0,)), ((9, 1), (8,)), ((20, 16), (3, 5)), ((700, 131), (2, 300))],
    ids=str,
)


def gather_rows(table, ids):
    is_valid = get_valid_mask(ids, len(table))
    return np.where(is_valid[..., None], table[np.where(is_valid, ids, 0)], 0)


def assign_rows(table, ids, rows):
    is_valid, table = get_valid_mask(ids, len(table)), table.copy()
    table[ids[is_valid]] = rows[is_valid]
    return table


@parametrize_tables
@pytest.mark.parametrize("name", LOOKUP_NAMES)
def test_lookup_gives_zeros_for_padding(name, table_shape, id_shape):
    ids = sample_padded_ids(id_shape, table_shape[0])
    arguments = [sample_uniform(table_shape), ids, Out(*id_shape, table_shape[1])]
    check_operator(name, arguments, gather_rows, 0, version=6)


@pytest.mark.parametrize("dtype", TABLE_DTYPES)
@pytest.mark.parametrize("name", LOOKUP_NAMES)
def test_lookup_keeps_the_dtype(name, dtype):
    for width in (3, 32):
        table = sample_uniform((20, width), 0, 120).astype(dtype)
        ids, output = sample_padded_ids((3, 5), 20), Out(3, 5, width, dtype=dtype)
        actual = run_operator(name, table, ids, output, version=6)
        np.testing.assert_array_equal(actual, gather_rows(table, ids.values))


@parametrize_tables
def test_cpu_lookup_takes_float32_ids(table_shape, id_shape):
    ids = sample_ids(id_shape, table_shape[0])
    arguments = [sample_uniform(table_shape), ids, Out(*id_shape, table_shape[1])]
    check_operator("cpu_EmbeddingLookup", arguments, lambda table, ids: table[ids.astype(int)], 0)


@parametrize_tables
@pytest.mark.parametrize(
    "name", list_gpu_and_cpu("DLGpuAssignWithIndexedSlices", "cpu_AssignWithIndexedSlices")
)
def test_assignment_skips_padding(name, table_shape, id_shape):
    ids = sample_padded_ids(id_shape, table_shape[0], is_unique=True)
    rows = sample_uniform((*id_shape, table_shape[1]))
    check_operator(name, [InOut(sample_uniform(table_shape)), ids, rows], assign_rows, 0, version=6)


@parametrize_tables
@pytest.mark.parametrize(
    "name", list_gpu_and_cpu("IndexedSlicesOneSideAdd", "cpu_SparseAddToDense")
)
def test_addition_sums_repeated_ids_and_skips_padding(name, table_shape, id_shape):
    ids = sample_padded_ids(id_shape, table_shape[0])
    check_operator(
        name,
        [ids, sample_uniform((*id_shape, table_shape[1])), InOut(sample_uniform(table_shape))],
        lambda ids, rows, table: table + sum_rows_by_id(ids, rows, table_shape),
        version=6,
    )


@gpu
@pytest.mark.parametrize("id_count", [33, 1024, 1025, 5000])
@pytest.mark.parametrize(("version", "id_dtype"), [(5, np.float32), (6, np.int32)])
def test_addition_with_many_repeats_is_deterministic(version, id_dtype, id_count):
    ids = FixedInput((sample_uniform(id_count, 0, 1) ** 4 * 50).astype(int).astype(id_dtype))
    table, rows = sample_uniform((50, 12)), sample_uniform((id_count, 12))
    results = [
        run_operator("IndexedSlicesOneSideAdd", ids, rows, InOut(table), version=version)
        for _ in range(3)
    ]
    expected = table + sum_rows_by_id(ids.values.astype(int), rows, table.shape)
    np.testing.assert_allclose(results[0], expected, atol=2e-4)
    np.testing.assert_array_equal(results[1:], results[:-1])


@gpu
def test_addition_of_many_rows_reports_a_float32_id_out_of_range():
    ids, rows, table = np.zeros(1500, np.float32), np.ones((1500, 4), np.float32), np.zeros((2, 4))
    ids[:4] = [-1, 2, np.nan, 1e30]
    arguments = [ids, rows, InOut(np.float32(table))]
    actual = run_operator("IndexedSlicesOneSideAdd", *arguments, expects_index_error=True)
    np.testing.assert_array_equal(actual, [[1496] * 4, [0] * 4])


@gpu
@parametrize_tables
@pytest.mark.parametrize("version", [5, 6])
def test_conversion_to_dense_overwrites_only_its_rows(version, table_shape, id_shape):
    def compute_expected(rows, ids, table):
        ids = ids.astype(int)
        is_selected = np.isin(np.arange(len(table)), ids)[:, None]
        return np.where(is_selected, sum_rows_by_id(ids, rows, table_shape), table)

    ids = sample_padded_ids(id_shape, table_shape[0])
    if version == 5:
        permutation = sample_uniform(table_shape[0]).argsort()
        ids = FixedInput(np.float32(permutation[: ids.values.size]).reshape(id_shape))
    rows, table = sample_uniform((*id_shape, table_shape[1])), InOut(sample_uniform(table_shape))
    check_operator("IndexedSlices2Dense", [rows, ids, table], compute_expected, version=version)


@parametrize_tables
def test_cpu_conversion_to_dense_clears_the_other_rows(table_shape, id_shape):
    ids = sample_padded_ids(id_shape, table_shape[0])
    check_operator(
        "cpu_IndexedSlices2Dense",
        [ids, sample_uniform((*id_shape, table_shape[1])), Out(*table_shape)],
        lambda ids, rows: sum_rows_by_id(ids, rows, table_shape),
        version=6,
    )


@gpu
@parametrize_tables
def test_sparse_weight_decay_matches_numpy(table_shape, id_shape):
    rows = InOut(sample_uniform((*id_shape, table_shape[1])))
    check_operator(
        "AddL2RegularizationSparse",
        [sample_uniform(table_shape), sample_ids(id_shape, table_shape[0]), rows, 0.25],
        lambda table, ids, rows: rows + 0.25 * table[ids.astype(int)],
        version=5,
    )
