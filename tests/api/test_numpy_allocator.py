"""`use_shared_memory`, which makes numpy allocate in the arena."""

import asyncio
import contextlib
import io
import pickle
import resource
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hetu_runtime import use_shared_memory
from support import arena, ranks
from support.arena import MIB
from support.job import run_job

COUNT = 100_000


def is_shared(array):
    return arena.find_shared_mapping(array.ctypes.data) is not None


def reduce_numpy_arrays(rank, size):
    comm = ranks.create_group()
    inodes = comm.all_gather_object(arena.get_arena_inode())
    with use_shared_memory():
        shared = np.arange(MIB) * (rank + 1)
    private = np.arange(MIB) * (rank + 1)
    assert arena.measure_peer_access(inodes, lambda: comm.all_reduce(shared, shared)) >= 4 * MIB
    assert arena.measure_peer_access(inodes, lambda: comm.all_reduce(private, private)) < 4 * MIB
    assert np.array_equal(shared, np.arange(MIB) * 3) and np.array_equal(private, shared)


def test_unchanged_array_code_is_zero_copy():
    run_job(reduce_numpy_arrays, 2)


def check_scope():
    with pytest.raises(KeyError), use_shared_memory():
        with use_shared_memory():
            assert is_shared(np.empty(16 << 10, np.uint8))
        assert is_shared(np.ones(COUNT)) and not is_shared(np.empty((16 << 10) - 1, np.uint8))
        raise KeyError
    assert not is_shared(np.ones(COUNT))

    async def allocate_in_block():
        with use_shared_memory():
            await asyncio.sleep(0)
            return is_shared(np.ones(COUNT))

    async def allocate_outside_block():
        return is_shared(np.ones(COUNT))

    async def run_tasks():
        return await asyncio.gather(allocate_in_block(), allocate_outside_block())

    assert asyncio.run(run_tasks()) == [True, False]


@use_shared_memory()
def check_constructors():
    address = np.full(COUNT, 7).ctypes.data
    zeros = np.zeros(COUNT, int)
    assert zeros.ctypes.data == address and not zeros.any()
    expected = np.arange(COUNT)
    with tempfile.TemporaryFile() as file:
        expected.tofile(file, sep=" ")
        file.seek(0)
        # This one grows its array without the GIL.
        parsed = np.fromfile(file, int, sep=" ")
    arrays = [
        parsed,
        np.fromiter(iter(range(COUNT)), int),
        np.loadtxt(io.StringIO("\n".join(map(str, range(COUNT)))), int),
        np.sort(expected[::-1]),
        expected.astype(object),
    ]
    assert all(is_shared(array) and array.tolist() == list(range(COUNT)) for array in arrays)
    assert np.array_equal(pickle.loads(pickle.dumps(expected)), expected)


def check_resizing():
    with use_shared_memory():
        array = np.arange(10)
    for count in (100, COUNT, COUNT + 1, 5 * COUNT, 3 * COUNT, COUNT, 20, 0, COUNT):
        expected = np.concatenate([array[:count], np.zeros(max(count - len(array), 0), int)])
        array.resize(count, refcheck=False)
        assert np.array_equal(array, expected) and is_shared(array) == (count >= COUNT)
        array[:] = np.arange(count) + count
    addresses = set()
    for count in range(COUNT, 2 * COUNT, 100):
        array.resize(count, refcheck=False)
        addresses.add(array.ctypes.data)
    assert len(addresses) <= 3


def check_threads():
    barrier = threading.Barrier(4)

    def allocate_arrays(index):
        with use_shared_memory() if index else contextlib.nullcontext():
            barrier.wait()
            arrays = [np.full(50 * count, index) + count for count in range(300)]
            barrier.wait()
        return arrays

    with ThreadPoolExecutor(4) as pool:
        for index, arrays in enumerate(pool.map(allocate_arrays, range(4))):
            assert is_shared(arrays[-1]) == (index > 0)
            assert all((array == index + count).all() for count, array in enumerate(arrays))


@use_shared_memory()
def check_fork():
    arrays = [np.full(COUNT, 1), np.full(COUNT, 1)]

    def check_child():
        assert (arrays.pop() == 1).all()
        arrays[0].resize(4 * COUNT, refcheck=False)
        assert arrays[0].sum() == COUNT and not np.zeros(COUNT, int).any()
        arrays[0][:] = -1

    with arena.fork_paused_child(check_child):
        arrays[1][:] = 2
    assert (arrays[0] == 1).all() and (arrays[1] == 2).all()


@use_shared_memory()
def check_reuse_and_exhaustion():
    np.ones(MIB)
    committed_bytes = arena.get_committed_bytes()
    assert all(np.ones(MIB)[-1] == 1 for _ in range(20))
    assert arena.get_committed_bytes() == committed_bytes
    # The cache of freed memory holds at most 1 GiB.
    assert is_shared(np.empty(1025 * MIB, np.uint8))
    assert arena.get_committed_bytes() <= committed_bytes

    array = np.arange(COUNT)
    for allocate in (np.empty, np.zeros, lambda count: array.resize(count, refcheck=False)):
        with pytest.raises(MemoryError):
            allocate(1 << 57)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    array.resize(16 * MIB, refcheck=False)
    zeros, ones = np.zeros(16 * MIB), np.ones(16 * MIB)
    assert not any(map(is_shared, [array, zeros, ones]))
    assert array.sum() == sum(range(COUNT)) and not zeros.any() and ones.all()


def use_allocator(rank, size):
    check_scope()
    check_constructors()
    check_resizing()
    check_threads()
    check_fork()
    check_reuse_and_exhaustion()
    # This array is freed during the interpreter's finalization.
    with use_shared_memory():
        ranks.config["array"] = np.ones(COUNT)


def test_arrays_behave_as_with_the_default_allocator():
    run_job(use_allocator, 1)
