"""Each collective, dtype, op and memory kind, on every transport, against numpy."""

import ctypes
import itertools
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetu_runtime
from support import c_api, ranks
from support.abi import NDArray
from support.job import run_job
from support.layouts import parametrize_layouts
from support.reference import (
    COPYING_COLLECTIVES,
    REDUCING_COLLECTIVES,
    check_collective,
    is_narrow_float,
    list_dtypes,
    list_ops,
    reduce_in_rank_order,
    sample_inputs,
)


def has_unspecified_order():
    """Whether the layout uses NCCL or a hierarchical reduction, which ignore rank order."""
    return ranks.config["layout"] in ("multi_host", "nccl")


def select_memory_kind(rng, rank):
    """Selects private memory on all ranks, shared memory on all ranks, or a mixture."""
    patterns = [["private"], ["shared"], ["private", "shared"], ["shared", "private"]]
    choices = patterns[rng.integers(len(patterns))]
    return "gpu" if ranks.uses_gpu() else choices[rank % len(choices)]


def check_all_combinations(rank, size):
    comm, rng = ranks.create_group(), np.random.default_rng(size)
    reducing_cases = [
        (kind, dtype, op)
        for kind in REDUCING_COLLECTIVES
        for dtype in list_dtypes()
        for op in list_ops(dtype)
    ]
    copying_cases = [
        (kind, dtype, "sum") for kind in COPYING_COLLECTIVES for dtype in list_dtypes()
    ]
    for (kind, dtype, op), in_place in itertools.product(
        reducing_cases + copying_cases, (False, True)
    ):
        count, memory_kind = int(rng.choice([37, 2111])), select_memory_kind(rng, rank)
        any_order = has_unspecified_order()
        check_collective(
            comm, rng, kind, dtype, op, count, in_place, memory_kind, any_order=any_order
        )


@pytest.mark.parametrize(
    ("launcher", "size"),
    [
        *[("manual", size) for size in (1, 2, 3)],
        ("mpi", 2),
        pytest.param("manual", 5, marks=pytest.mark.endurance),
        *[pytest.param("mpi", size, marks=pytest.mark.endurance) for size in (1, 3, 5)],
    ],
)
@parametrize_layouts("host", "emulated", "cuda_ipc", "nccl")
def test_every_collective_dtype_and_op_matches_numpy(layout, launcher, size):
    run_job(check_all_combinations, size, layout=layout, launcher=launcher)


@pytest.mark.parametrize("size", [3, pytest.param(5, marks=pytest.mark.endurance)])
@parametrize_layouts("multi_host", "emulated_multi_host", "mixed")
def test_every_collective_dtype_and_op_matches_numpy_across_hosts(layout, size):
    run_job(check_all_combinations, size, layout=layout)


def check_threshold_lengths(rank, size, case_count):
    comm, rng = ranks.create_group(), np.random.default_rng(100 + size)
    # Each transport threshold is a power of two, for one block or for all blocks together.
    thresholds = [(1 << bits) // block_count for bits in range(4, 20) for block_count in (1, size)]
    for case_index in range(case_count):
        kind = rng.choice(REDUCING_COLLECTIVES + COPYING_COLLECTIVES)
        dtype = list_dtypes()[rng.integers(len(list_dtypes()))]
        near_threshold = max(0, rng.choice(thresholds) // dtype.itemsize + rng.integers(-1, 2))
        count = int(rng.integers(size + 1) if case_index % 6 == 0 else near_threshold)
        misalignment = int(rng.integers(16)) * (dtype.itemsize if ranks.uses_gpu() else 1)
        op = rng.choice(list_ops(dtype))
        in_place = case_index % 2
        memory_kind = select_memory_kind(rng, rank)
        options = {"misalignment": misalignment, "any_order": has_unspecified_order()}
        check_collective(comm, rng, kind, dtype, op, count, in_place, memory_kind, **options)


@pytest.mark.parametrize("size", [2, 3, pytest.param(5, marks=pytest.mark.endurance)])
@parametrize_layouts("host", "multi_host", "emulated", "cuda_ipc")
def test_threshold_lengths_and_misaligned_pointers_match_numpy(layout, size):
    run_job(check_threshold_lengths, size, 500 if layout == "host" else 150, layout=layout)


@parametrize_layouts("emulated_multi_host", "nccl", "mixed")
def test_threshold_lengths_match_numpy_across_gpus(layout):
    run_job(check_threshold_lengths, 3, 100, layout=layout)


def check_chained_reductions(rank, size):
    """Lengths from the chain's threshold to several passes over its ring, between other calls."""
    comm, rng = ranks.create_group(), np.random.default_rng(size)
    cases = [(dtype, op) for dtype in list_dtypes() for op in list_ops(dtype)]
    for case_index, (dtype, op) in enumerate(cases):
        byte_count = size * (16 << 10) * (40 if case_index % 16 == 0 else rng.integers(1, 3))
        count = int(byte_count // dtype.itemsize + rng.integers(-1, 70))
        kind = rng.choice(["all_reduce", "all_reduce", "reduce"])
        options = {"misalignment": int(rng.integers(16))}
        memory_kind = select_memory_kind(rng, rank)
        check_collective(comm, rng, kind, dtype, op, count, rng.integers(2), memory_kind, **options)
        check_collective(comm, rng, "all_gather", dtype, "sum", 300, False, "private")


@pytest.mark.parametrize("size", [4, pytest.param(7, marks=pytest.mark.endurance)])
def test_large_reductions_of_many_ranks_keep_rank_order(size):
    run_job(check_chained_reductions, size)


def check_large_copies(rank, size):
    """Copies that exceed the caches use other paths, with non-temporal stores."""
    comm, rng = ranks.create_group(), np.random.default_rng(5)
    for kind, memory_kind in itertools.product(
        COPYING_COLLECTIVES, ["shared", "private", ["shared", "private"][rank % 2]]
    ):
        count = 20_000_003 // (1 if kind in ("broadcast", "scatter") else size)
        dtype, in_place = np.dtype("B"), rng.integers(2)
        check_collective(
            comm, rng, kind, dtype, "sum", count, in_place, memory_kind, misalignment=3
        )


@pytest.mark.endurance
def test_outputs_larger_than_the_caches_match_numpy():
    run_job(check_large_copies, 3)


def create_array(data, is_shared=True):
    if ranks.uses_gpu():
        return NDArray(data, ranks.get_device())
    array = (hetu_runtime.empty if is_shared else np.empty)(data.shape, data.dtype)
    array[...] = data
    return array


def read_array(array):
    return array.get() if ranks.uses_gpu() else array


def reduce_large_array(rank, size):
    """The array exceeds the scratch buffer of an inter-host reduction."""
    comm, count = ranks.create_group(), 35_000_011
    array = create_array((np.arange(count, dtype=np.int32) % 251 + rank).astype(np.int16))
    comm.all_reduce(array, array, "max")
    assert_array_equal(read_array(array), np.arange(count, dtype=np.int32) % 251 + size - 1)


@parametrize_layouts("multi_host", "nccl")
def test_reduction_larger_than_the_scratch_buffer_matches_numpy(layout):
    run_job(reduce_large_array, 2, layout=layout)


def check_list_all_reduce(rank, size):
    comm, rng = ranks.create_group(), np.random.default_rng(1)
    comm.all_reduce([], [])
    for dtype, op, is_shared in [
        ("f", "sum", 1),
        ("e", "avg", 0),
        ("h", "min", rank),
        ("D", "prod", 1),
    ]:
        counts = [0, 1, 1_100_003 if dtype == "f" else 9, *rng.integers(1, 12_000, 40)]
        inputs = [sample_inputs(rng, np.dtype(dtype), (size, count), op, True) for count in counts]
        sources = [create_array(array[rank], is_shared) for array in inputs]
        targets = [
            source if index % 2 else create_array(read_array(source) * 0, is_shared)
            for index, source in enumerate(sources)
        ]
        comm.all_reduce(sources, targets, op)
        for array, target in zip(inputs, targets, strict=True):
            assert_array_equal(read_array(target), reduce_in_rank_order(op, array))
    with pytest.raises(ValueError, match="overlaps"):
        comm.all_reduce([sources[1]] * 2, [sources[1]] * 2)


def check_uneven_all_to_all(rank, size):
    comm, rng = ranks.create_group(), np.random.default_rng(2)
    for max_count, is_shared in itertools.product([1, 4, 3000, 90_000], [0, 1, rank % 2]):
        counts = rng.integers(0, max_count, (size, size))
        blocks = [[rng.normal(size=count) for count in row] for row in counts]
        expected = np.concatenate([row[rank] for row in blocks])
        source = create_array(np.concatenate(blocks[rank]), is_shared)
        target = create_array(expected * 0, is_shared)
        comm.all_to_all_uneven(source, target, counts[rank].tolist(), counts[:, rank].tolist())
        assert_array_equal(read_array(target), expected)


def check_messages(rank, size):
    comm, next_rank, previous_rank = ranks.create_group(), (rank + 1) % size, (rank - 1) % size
    for count, is_shared in itertools.product([0, 1, 8, 9, 600, 17_000, 70_001, 1_200_000], [0, 1]):
        values = np.arange(count, dtype=np.float32) + rank
        source, target = create_array(values, is_shared), create_array(values * 0, is_shared)
        with comm.group():
            comm.recv(target, previous_rank)
            comm.send(source, next_rank)
        assert_array_equal(read_array(target), values - rank + previous_rank)
        partner = rank ^ 1 if rank ^ 1 < size else rank
        comm.send_recv(source, source, partner)
        assert_array_equal(read_array(source), values - rank + partner)
        if rank == 0:
            comm.send(create_array(values + 5, is_shared), size - 1)
        if rank == size - 1:
            comm.recv(target, 0)
            assert_array_equal(read_array(target), values - rank + 5)
    # More messages than the rings hold must arrive in order.
    arrays = [create_array(np.zeros(1 + index % 70, np.int32)) for index in range(300)]
    for index, array in enumerate(arrays):
        if rank == 0:
            comm.send(create_array(np.full(array.shape, index, np.int32)), 1)
        elif rank == 1:
            comm.recv(array, 0)
    assert rank != 1 or [read_array(array)[-1] for array in arrays] == list(range(300))


def check_split(rank, size):
    comm = ranks.create_group()
    subgroup, pair = comm.split(rank % 2, -rank), comm.split(0 if rank < 2 else None)
    members = list(range(rank % 2, size, 2))[::-1]
    assert (subgroup.rank, subgroup.size) == (members.index(rank), len(members))
    assert (pair is None) == (rank >= 2)
    gathered, total = create_array(np.zeros(len(members), np.int64)), create_array(np.ones(3))
    sent = create_array(np.full(1_200_000, rank, np.float32))
    received = create_array(np.zeros(1_200_000, "f"))
    with comm.group():
        subgroup.all_gather(create_array(np.array([rank])), gathered, 1)
        comm.all_reduce(total, total)
        comm.barrier()
        if rank == 0:
            pair.send(sent, 1)
            comm.recv(received, 1)
        elif rank == 1:
            comm.send(sent, 0)
            pair.recv(received, 0)
    assert (read_array(gathered).tolist(), read_array(total)[0]) == (members, size)
    assert rank >= 2 or (read_array(received) == 1 - rank).all()
    comm.stop()
    subgroup.all_reduce(total, total)
    subgroup.synchronize()
    assert read_array(total)[0] == size * len(members)


@pytest.mark.parametrize(
    "body",
    [check_list_all_reduce, check_uneven_all_to_all, check_messages, check_split],
    ids=lambda body: body.__name__,
)
@parametrize_layouts()
def test_lists_uneven_blocks_messages_and_splits_match_numpy(layout, body):
    run_job(body, 2 if layout == "nccl" else 3, layout=layout)


def reduce_on_two_threads(rank, size):
    groups, correct_counts = [ranks.create_group(), ranks.create_group()], {}

    def reduce_repeatedly(index):
        array = hetu_runtime.empty(3000 * index + 1, np.int64)
        for step in range(1500):
            array[:] = step + index
            groups[index].all_reduce(array, array)
            correct_counts[index] = correct_counts.get(index, 0) + int(
                array[-1] == (step + index) * size
            )

    threads = [threading.Thread(target=reduce_repeatedly, args=[index]) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert correct_counts == {0: 1500, 1: 1500}


@parametrize_layouts("host", "multi_host")
def test_two_communicators_work_concurrently_on_two_threads(layout):
    run_job(reduce_on_two_threads, 3, layout=layout)


def check_all_fused_kernels(rank, size):
    """`hetu_multi_*` runs the fused kernel in one process, which compute-sanitizer can trace."""
    rng = np.random.default_rng(0)
    for dtype, count, offset in itertools.product(list_dtypes(), (1, 1027), (0, 1)):
        for op in list_ops(dtype):
            inputs = sample_inputs(rng, dtype, (3, offset + count), op, False)
            arrays = [NDArray(row, 0) for row in inputs]
            addresses = [array.address + offset * dtype.itemsize for array in arrays]
            elements = (ctypes.c_size_t * 9)(
                *[field for address in addresses for field in (0, address, address)]
            )
            arguments = (
                ctypes.c_size_t(3),
                ctypes.c_size_t(count),
                c_api.DTYPES[str(dtype)],
                c_api.OPS[op],
            )
            c_api.check_status(
                c_api.lib.hetu_multi_all_reduce(elements, *arguments, c_api.Place(0, None))
            )
            expected = np.concatenate(
                [inputs[2, :offset], reduce_in_rank_order(op, inputs)[offset:]]
            )
            compared_dtype = np.float32 if is_narrow_float(dtype) else dtype
            actual, expected = (
                values.astype(compared_dtype) for values in (arrays[2].get(), expected)
            )
            assert_array_equal(actual, expected, f"{op} of {dtype}")


@pytest.mark.sanitizer
@parametrize_layouts("emulated", "cuda_ipc")
def test_every_fused_kernel_matches_numpy_in_one_process(layout):
    run_job(check_all_fused_kernels, 1, layout=layout)
