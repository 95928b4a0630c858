"""Sparse calls with async_op=True and with tags, and their order among other requests."""

import time

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import hetu_runtime
from hetu_runtime import IndexedSlices
from support import ranks
from support.job import run_expecting_failure, run_job
from support.layouts import parametrize_layouts


def create_matrix(value, size=3):
    return scipy.sparse.csr_array(value * scipy.sparse.eye_array(size))


def get_value(matrix):
    assert matrix.nnz == matrix.shape[0]
    return np.unique(matrix.data).item()


def start_every_call(comm):
    rank, peer = comm.rank, 1 - comm.rank
    matrix, matrices = create_matrix(rank + 1), [create_matrix(10 * rank + i + 1) for i in (0, 1)]
    calls = [
        ("all_reduce", matrix, [], 3),
        ("reduce", matrix, [1], 3 if rank else 99),
        ("reduce_scatter", matrices, [0], 12 + 2 * rank),
        ("scatter", matrices, [1], 11 + rank),
        ("send_recv", matrix, [peer], peer + 1),
        ("all_gather", matrix, [0], [1, 2]),
        ("gather", matrix, [0], [] if rank else [1, 2]),
        ("all_to_all", matrices, [], [rank + 1, rank + 11]),
    ]
    started = []
    for name, source, arguments, expected in calls:
        target = [] if isinstance(expected, list) else create_matrix(99)
        request = getattr(comm, name)(source, target, *arguments, async_op=True)
        started.append((name, request, target, expected))
    started.append(("broadcast", comm.broadcast(matrix, 1, async_op=True), matrix, 2))
    for name, request, target, expected in reversed(started):
        request.wait()
        actual = list(map(get_value, target)) if isinstance(target, list) else get_value(target)
        assert actual == expected, name


def match_tags(comm):
    peer, targets = 1 - comm.rank, [create_matrix(99) for _ in range(3)]
    tags = [2, 1, 1]
    receives = [
        comm.recv(it, peer, async_op=True, tag=tag) for it, tag in zip(targets, tags, strict=True)
    ]
    comm.barrier()
    for value, tag in [(5, 1), (6, 1), (7, 2)]:
        comm.send(create_matrix(value, 100_000), peer, tag=tag)
    for request in receives:
        request.wait()
    assert list(map(get_value, targets)) == [7, 5, 6]


def follow_earlier_requests(comm, other):
    matrix, total = create_matrix(comm.rank + 1), create_matrix(99)
    for async_op in (False, True):
        if comm.rank == 0:
            other.recv(matrix.data, 1, async_op=True)
        else:
            time.sleep(0.1)
            other.send(np.full(3, 5.0 + async_op), 0)
        comm.all_reduce(matrix, total, async_op=async_op)
        comm.synchronize()
        assert get_value(total) == 7 + async_op
    time.sleep(0.1 * comm.rank)
    comm.all_reduce(total, total, async_op=True)
    other.all_reduce(total, total, async_op=True)
    comm.all_reduce(total, total)
    assert get_value(total) == 64

    comms, matrices = [comm, other], [create_matrix(1), create_matrix(2)]
    for index in (comm.rank, 1 - comm.rank):
        comms[index].all_reduce(matrices[index], matrices[index], async_op=True)
    comm.stop()
    other.stop()
    assert list(map(get_value, matrices)) == [2, 4]


def run_sparse_requests(rank, size):
    comm = ranks.create_group()
    start_every_call(comm)
    match_tags(comm)
    follow_earlier_requests(comm, ranks.create_group())


@parametrize_layouts("host", "multi_host")
def test_sparse_requests_give_the_blocking_results(layout):
    run_job(run_sparse_requests, 2, layout=layout)


def run_gpu_requests(rank, size):
    from hetu import ndarray

    def create_slices(value):
        arrays = (ndarray.array(data, ndarray.gpu(rank)) for data in ([value], [[value, 1]]))
        return ndarray.IndexedSlices(*arrays, (9, 2))

    comm, total, received = ranks.create_group(), create_slices(rank), create_slices(8)
    dense = ndarray.array(np.ones(2), ndarray.gpu(rank))
    requests = [
        comm.recv(received, 1 - rank, async_op=True, tag=3),
        comm.all_reduce(total.values, total.values, async_op=True),
        comm.all_reduce(total, total, async_op=True),
        comm.all_reduce(dense, dense, async_op=True),
    ]
    requests[-1].wait()
    comm.send(create_slices(rank + 4), 1 - rank, tag=3)
    for request in requests:
        request.wait()
    assert_array_equal(total.indices.asnumpy(), [0, 1])
    assert_array_equal(total.values.asnumpy(), [[1, 2], [1, 2]])
    assert_array_equal(received.values.asnumpy(), [[5 - rank, 1]])
    assert_array_equal(dense.asnumpy(), [2, 2])


@parametrize_layouts("emulated", "cuda_ipc")
def test_sparse_requests_run_on_gpus(layout, hetu_options):
    run_job(run_gpu_requests, 2, layout=layout, **hetu_options)


def fail_sparse_requests(rank, size):
    world, matrix = ranks.create_group(timeout=30), create_matrix(1)
    for start, pattern in [
        (lambda: world.all_reduce(matrix, matrix, "max", async_op=True), "only sum and prod"),
        (lambda: world.all_to_all([matrix], [], async_op=True), "takes 2 inputs"),
        (lambda: world.send(matrix, 2, async_op=True), "peer 2 is not one of 2 ranks"),
        (lambda: world.send(matrix, rank, async_op=True), "only in a send_recv"),
        (lambda: world.send(matrix, 1 - rank, tag=-1), "`tag` is negative"),
        (lambda: world.recv(matrix, None, async_op=True), "not peer=None"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            start()
    with pytest.raises(ValueError, match="call group"), world.group(async_op=True):
        world.all_reduce(matrix, matrix, async_op=True)

    comm, output = world.split(0), IndexedSlices()
    slices = IndexedSlices(np.array([10 * rank]), np.ones((1, 2)), (5, 2))
    with pytest.raises(hetu_runtime.CommError, match="out of range"):
        comm.all_reduce(slices, output, async_op=True).wait()
    assert output.values is None

    class FrozenList(list):
        append = None

    with pytest.raises(TypeError, match="not callable"):
        world.all_gather(matrix, FrozenList(), 0, async_op=True).wait()
    world.recv(matrix, 1 - rank, async_op=True)
    with pytest.raises(hetu_runtime.PeerError, match="has destroyed its communicator"):
        world.stop()


def test_sparse_requests_report_their_errors():
    run_job(fail_sparse_requests, 2)


def exit_with_pending_request(rank, size, is_matched):
    ranks.config["group"] = comm = ranks.create_group()
    time.sleep(1.5 * rank * is_matched)
    if is_matched:
        comm.all_reduce(create_matrix(1), create_matrix(1), async_op=True)
    else:
        comm.recv(create_matrix(1), 1 - rank, async_op=True)


def test_interpreter_exit_waits_for_sparse_requests():
    run_job(exit_with_pending_request, 2, True)
    assert "cannot finish" in run_expecting_failure(exit_with_pending_request, 2, False)
