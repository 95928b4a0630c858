"""Unique ids, and the merging of the rows of repeated ids."""

import ctypes
from functools import partial

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    Out,
    check_operator,
    list_gpu_and_cpu,
    run_operator,
    sample_uniform,
)

from support import abi

PREFIXES = list_gpu_and_cpu("DLGpu", "cpu_")
check = partial(check_operator, version=6)
run = partial(run_operator, version=6)


def sample_int_ids(distribution, shape):
    rng = np.random.default_rng(3)
    ids = {
        "distinct": lambda: rng.permutation(np.prod(shape)).reshape(shape),
        "full_range": lambda: rng.integers(-(2**31), 2**31, shape),
        "padded": lambda: rng.integers(-1, 20, shape),
        "two_values": lambda: rng.integers(0, 2, shape),
        "constant": lambda: np.full(shape, 2**31 - 1),
        "zipf": lambda: rng.zipf(1.3, shape) % 100_003,
    }
    return ids[distribution]().astype(np.int32)


def get_workspace_arguments(prefix):
    return [None, ctypes.c_size_t(0), 32] if prefix == "DLGpu" else []


def find_unique(ids):
    """Returns the padded unique ids and the segment table."""
    ids = ids.ravel()
    positions = np.argsort(ids, kind="stable")
    unique_ids, starts = np.unique(ids[positions], return_index=True)
    padding = ids.size - unique_ids.size
    segments = np.concatenate([[unique_ids.size], positions, starts, [ids.size] * (padding + 1)])
    return np.append(unique_ids, [-1] * padding), segments.astype(np.int32)


def sum_rows(ids, rows):
    rows = rows.reshape(ids.size, rows.shape[-1])
    sums = np.zeros_like(rows)
    np.add.at(sums, np.unique(ids.ravel(), return_inverse=True)[1], rows)
    return sums


def select_first_rows(ids, rows):
    rows = rows.reshape(ids.size, rows.shape[-1])
    first_positions = np.unique(ids, return_index=True)[1]
    return np.concatenate([rows[first_positions], np.zeros_like(rows[first_positions.size :])])


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    ("distribution", "shape"),
    [
        ("padded", (0,)),
        ("padded", (1,)),
        ("padded", (3, 4, 5, 7)),
        ("full_range", (513,)),
        ("zipf", (41, 27)),
        ("constant", (4096,)),
        ("full_range", (4097,)),
        ("zipf", (9001,)),
    ],
)
def test_unique_ids(prefix, distribution, shape):
    ids = sample_int_ids(distribution, shape)
    outputs = Out(*shape, dtype=np.int32), Out(2 * ids.size + 2, dtype=np.int32)
    check(prefix + "UniqueIndices", [ids, *outputs, *get_workspace_arguments(prefix)], find_unique)


ROW_CASES = [
    ("padded", (0,), 3),
    ("padded", (3, 4), 16),
    ("distinct", (17, 31), 19),
    ("zipf", (700,), 1),
    ("two_values", (4500,), 4),
]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(("distribution", "shape", "width"), ROW_CASES)
def test_deduplication(prefix, distribution, shape, width):
    ids, rows = sample_int_ids(distribution, shape), sample_uniform((*shape, width))
    arguments = [rows, FixedInput(find_unique(ids)[1]), Out(*rows.shape)]
    check(prefix + "DedupLookup", arguments, lambda rows, _: select_first_rows(ids, rows), 0)
    check(prefix + "DedupGrad", arguments, lambda rows, _: sum_rows(ids, rows), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("distribution", "shape", "width"), ROW_CASES)
def test_reorder_into_lookup(distribution, shape, width):
    ids, rows = sample_int_ids(distribution, shape), sample_uniform((*shape, width))
    inverse = np.unique(ids.ravel(), return_inverse=True)[1]
    arguments = [FixedInput(find_unique(ids)[1]), rows, Out(*rows.shape)]
    check("DLGPUReorderIntoLookup", arguments, lambda _, rows: rows.reshape(-1, width)[inverse], 0)


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(("distribution", "shape", "width"), ROW_CASES[:4])
def test_reduce_slices(prefix, distribution, shape, width):
    ids = sample_int_ids(distribution, shape)
    rows, lookups = (sample_uniform((*shape, width)) for _ in range(2))
    outputs = Out(*shape, dtype=np.int32), Out(*rows.shape)
    workspace = get_workspace_arguments(prefix)

    def reduce_slices(ids, rows):
        return find_unique(ids)[0], sum_rows(ids, rows)

    check(prefix + "ReduceIndexedSlice", [ids, rows, *outputs, *workspace], reduce_slices, 1e-5)
    check(
        prefix + "ReduceIndexedSliceWithEmbedding",
        [ids, rows, lookups, *outputs, Out(*rows.shape), *workspace],
        lambda ids, rows, lookups: (*reduce_slices(ids, rows), select_first_rows(ids, lookups)),
        1e-5,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("distribution", "id_count"), [("padded", 420), ("zipf", 140_001)])
def test_gpu_and_cpu_sums_are_bit_identical(distribution, id_count):
    ids, rows = sample_int_ids(distribution, id_count), sample_uniform((id_count, 4))
    arguments = [ids, rows, Out(id_count, dtype=np.int32), Out(*rows.shape)]
    expected = run("cpu_ReduceIndexedSlice", *arguments)
    actual = run("DLGpuReduceIndexedSlice", *arguments, *get_workspace_arguments("DLGpu"))
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_array_equal(actual[1], expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("index", [0, 1, 201])
@pytest.mark.parametrize("value", [-1, 201])
def test_invalid_segment_table_is_reported(index, value):
    segments = find_unique(sample_int_ids("two_values", 200))[1]
    segments[index] = value
    rows, output = sample_uniform((200, 4)), Out(200, 4)
    run("DLGpuDedupGrad", rows, segments, output, expects_index_error=True)
    run("DLGpuDedupLookup", rows, segments, output, expects_index_error=True)
    if index < 201:
        run("DLGPUReorderIntoLookup", segments, rows, output, expects_index_error=True)


@pytest.mark.parametrize("operator", ["GetUnique", "ReduceIndexedSliceGet"])
def test_workspace_size_is_positive(operator):
    size = ctypes.c_size_t()
    function = getattr(abi.get_runtime(6), f"DLGpu{operator}WorkspaceSize")
    assert function(ctypes.c_size_t(1000), ctypes.byref(size)) == 0
    assert size.value > 0
