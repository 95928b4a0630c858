"""Asynchronous calls: their results, their order, their buffers and their failures."""

import contextlib
import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetu_runtime
from support import ranks
from support.abi import NDArray, Stream
from support.job import Job, run_expecting_failure, run_job
from support.layouts import parametrize_layouts

#: Beyond every transport's limit for buffered sends, in float32 elements.
LARGE_COUNT = 1_200_000
GPU_LAYOUTS = ["emulated", "emulated_multi_host", "cuda_ipc", "nccl"]


def create_array(values):
    return NDArray(np.asarray(values, np.float32), ranks.get_device())


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def start_every_call(rank, size):
    comm, peer = ranks.create_group(), 1 - rank
    blocks = np.arange(8).reshape(2, 2, 2)
    matrix, row, total = create_array(blocks[rank]), create_array(blocks[rank, 0]), blocks.sum(0)
    calls = [
        ("all_reduce", matrix, [], total),
        ("all_reduce", matrix, [hetu_runtime.ScaledSum(2)], 2 * total),
        ("reduce", matrix, [1], total * (rank == 1)),
        ("all_gather", row, [2], blocks[:, 0]),
        ("reduce_scatter", matrix, [2], total[rank]),
        ("scatter", matrix, [1], blocks[1, rank]),
        ("gather", row, [0], blocks[:, 0] * (rank == 0)),
        ("all_to_all", matrix, [], blocks[:, rank]),
        ("all_to_all_uneven", matrix, [[2, 2], [2, 2]], blocks[:, rank]),
        ("send_recv", matrix, [peer], blocks[peer]),
    ]
    started = []
    for name, source, arguments, expected in calls:
        target = create_array(np.zeros_like(expected))
        request = getattr(comm, name)(source, target, *arguments, async_op=True)
        started.append((name, request, target, expected))
    started.append(("broadcast", comm.broadcast(row, 1, async_op=True), row, blocks[1, 0]))
    comm.barrier(async_op=True).wait()
    for name, request, target, expected in reversed(started):
        request.wait()
        assert request.is_completed() and request.source is None
        assert_array_equal(target.get(), expected, name)


def start_in_opposite_orders(rank, size):
    comms = [ranks.create_group(), ranks.create_group()]
    arrays = [create_array(np.full(LARGE_COUNT, index + 1)) for index in range(2)]
    order = [rank, 1 - rank]
    requests = [comms[i].all_reduce(arrays[i], arrays[i], async_op=True) for i in order]
    for request in requests:
        request.wait()
    assert [set(array.get()) for array in arrays] == [{2}, {4}]


def receive_during_collective(rank, size):
    comm, total = ranks.create_group(), create_array([1])
    message = create_array(np.full(LARGE_COUNT, rank))
    if rank == 0:
        request = comm.recv(message, 1, async_op=True)
        with pytest.raises(TimeoutError, match=r"still pending after timeout=0\.02 s"):
            request.wait(0.02)
        assert not request.is_completed()
    comm.all_reduce(total, total)
    assert total.get() == 2
    if rank == 1:
        request = comm.send(message, 0, async_op=True)
    request.wait(60)
    assert set(message.get()) == {1}


def run_basic_requests(rank, size):
    start_every_call(rank, size)
    start_in_opposite_orders(rank, size)
    receive_during_collective(rank, size)


@parametrize_layouts("host", "multi_host", *GPU_LAYOUTS)
def test_requests_give_the_blocking_results_and_do_not_deadlock(layout):
    run_job(run_basic_requests, 2, layout=layout)


def reduce_for_the_first_time_during_a_receive(rank, size):
    """Loading a kernel would wait for the receive, so the generic kernel runs each reduction."""
    comm, message, rng = ranks.create_group(), create_array([0]), np.random.default_rng(0)
    receive = comm.recv(message, 1 - rank, async_op=True)
    references = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    references |= {"avg": lambda a, b: (a + b) / 2, "bxor": np.bitwise_xor, "band": np.bitwise_and}
    names = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
    for dtype in map(np.dtype, names):
        op_count = {"c": 2, "f": 5}.get(dtype.kind, len(references))
        for op, reference in list(references.items())[:op_count]:
            inputs = rng.integers(10, size=(size, 70_001)).astype(dtype)
            array = NDArray(inputs[rank], rank)
            comm.all_reduce(array, array, op)
            assert_array_equal(array.get(), reference(*inputs).astype(dtype), f"{dtype} {op}")
        if dtype.kind == "f":
            array = NDArray(inputs[rank], rank)
            comm.all_reduce(array, array, hetu_runtime.ScaledSum(0.5))
            assert_array_equal(array.get(), inputs.sum(0) / 2, f"{dtype} scaled")
    comm.send(create_array([7]), 1 - rank)
    receive.wait()
    assert message.get() == 7


@parametrize_layouts("emulated", "cuda_ipc")
def test_pending_receive_does_not_block_the_first_use_of_a_reduction(layout):
    run_job(reduce_for_the_first_time_during_a_receive, 2, layout=layout)


def order_streams(rank, size):
    comm, stream = ranks.create_group(), Stream(rank)
    array, copy = create_array(np.ones(LARGE_COUNT)), create_array(np.zeros(LARGE_COUNT))
    single = comm.split(rank)
    time.sleep(0.1 * rank)
    for _ in range(5):
        request = comm.all_reduce(array, array, async_op=True)
    request.wait_stream(stream)
    stream.sync()
    assert set(array.get()) == {32}
    comm.all_reduce(array, array, async_op=True)
    single.all_reduce(array, copy, stream=stream)
    stream.sync()
    assert set(copy.get()) == {64}


@parametrize_layouts("emulated", "cuda_ipc", "nccl")
def test_streams_wait_for_gpu_requests(layout):
    run_job(order_streams, 2, layout=layout)


def progress_without_waits(rank, size):
    comm = ranks.create_group()
    total, message = np.ones(LARGE_COUNT), np.full(LARGE_COUNT, rank)
    comm.all_reduce(total, total, async_op=True)
    (comm.send if rank else comm.recv)(message, 1 - rank, async_op=True)
    wait_until(lambda: (total == 2).all() and (message == 1).all())

    source, target = np.full(LARGE_COUNT, rank + 1.0), np.zeros((LARGE_COUNT, 2))
    reference = weakref.ref(source)
    time.sleep(0.1 * rank)
    comm.all_reduce(source, target[:, 1], async_op=True)
    del source
    gc.collect()
    comm.barrier()
    assert (target == [0, 3]).all()
    wait_until(lambda: comm.synchronize() or reference() is None)

    last = np.ones(3)
    time.sleep(0.1 * rank)
    request = comm.all_reduce(last, last, async_op=True)
    comm.stop()
    assert request.is_completed() and (last == 2).all()


def test_dropped_requests_progress_and_retain_their_arrays():
    run_job(progress_without_waits, 2)


def pass_invalid_arguments(rank, size):
    comm, array = ranks.create_group(), np.ones(4)
    with pytest.raises(ValueError, match="the output has 3 elements"):
        comm.all_reduce(array, np.ones(3), async_op=True)
    with pytest.raises(ValueError, match="can send to itself only"):
        comm.send(array, rank, async_op=True)
    with comm.group(), pytest.raises(ValueError, match=r"needs group\(async_op=True\)"):
        comm.barrier(async_op=True)
    with comm.group(async_op=True) as request:
        assert comm.all_reduce(array, array, async_op=True) is request
        with pytest.raises(ValueError, match="has not started"):
            request.wait()
    with pytest.raises(ValueError, match="the timeout is -1 s"):
        request.wait(-1)
    if not (child := os.fork()):
        with pytest.raises(ValueError, match="forked process"):
            request.wait()
        del request
        os._exit(0)
    request.wait()
    assert (array == 2).all() and os.waitpid(child, 0)[1] == 0


def test_invalid_requests_leave_the_group_usable():
    run_job(pass_invalid_arguments, 2)


def fail_requests(rank, size):
    comm, array = ranks.create_group(), create_array(np.ones(4 + rank))
    with pytest.raises(hetu_runtime.MismatchError):
        comm.all_reduce(array, array, async_op=True).wait()
        comm.synchronize()
    comm.stop()


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_wait_raises_the_failure_of_a_request(layout):
    run_job(fail_requests, 2, layout=layout)


def fail_dependent_request(rank, size):
    first, second, array = ranks.create_group(), ranks.create_group(), np.ones(4)
    if rank == 0:
        first.recv(array, 1, async_op=True)
        second.send(array, 1, async_op=True)
    ranks.create_group().barrier()
    if rank == 1:
        first.stop()
    with pytest.raises(hetu_runtime.PeerError, match="rank 1 has destroyed its communicator"):
        second.recv(array, 0) if rank else second.synchronize()
    if rank == 0:
        with pytest.raises(hetu_runtime.PeerError, match="so recv of"):
            first.stop()


def test_failure_reaches_the_requests_that_need_its_data():
    run_job(fail_dependent_request, 2)


def fail_request_in_wait_for_another(rank, size):
    world = ranks.create_group()
    for _ in range(20):
        comm = world.split(0)
        if rank == 1:
            comm.send(np.ones(1), 0, tag=1)
            comm.send(np.ones(2), 0, tag=2)
        world.barrier()
        if rank == 0:
            request = comm.recv(np.ones(1), 1, async_op=True, tag=1)
            with pytest.raises(hetu_runtime.MismatchError, match="tag 2"):
                # The start raises if a worker has already found the mismatch.
                comm.recv(np.ones(3), 1, async_op=True, tag=2)
                request.wait()
                comm.stop()
        world.barrier()
        if rank == 1:
            with contextlib.suppress(hetu_runtime.MismatchError):
                comm.stop()


def test_stop_raises_a_failure_that_the_wait_for_another_request_has_found():
    run_job(fail_request_in_wait_for_another, 2)


def overtake_pending_messages(rank, size):
    comm, matrix, array = ranks.create_group(timeout=30), np.zeros((4, 2)), np.zeros(4)
    # Rank 1 sends only after rank 0's later receive has completed.
    for is_planned in (False, True):
        if rank == 0:
            with comm.group(async_op=True) as request:
                if is_planned:
                    comm.send(matrix[:, 0], 1)
                comm.recv(matrix[:, 0], 1)
            assert comm.recv(array, None) == 2
        elif rank == 2:
            comm.send(array, 0)
        comm.barrier()
        if rank == 0:
            request.wait()
            assert (matrix == [1 + is_planned, 0]).all()
        elif rank == 1:
            if is_planned:
                comm.recv(array, 0)
            comm.send(array + 1, 0)
    if rank < 2:
        comm.send_recv(array, array, 1 - rank, async_op=True, tag=rank)
        with pytest.raises(hetu_runtime.PeerError, match="so recv of"):
            comm.stop()
    else:
        with contextlib.suppress(hetu_runtime.PeerError):
            comm.stop()


def test_pending_views_and_groups_do_not_delay_later_messages():
    run_job(overtake_pending_messages, 3)


def forward_through_dependent_requests(rank, size):
    comm, array = ranks.create_group(timeout=30), np.full(1, rank)
    for _ in range(10):
        for _ in range(100):
            comm.send(array, 1 - rank, async_op=True)
            request = comm.recv(array, 1 - rank, async_op=True)
        request.wait(60)
        assert array == rank


def test_long_chains_of_dependent_messages_complete():
    run_job(forward_through_dependent_requests, 2)


def read_view_after_request(rank, size):
    comm, matrix, total = ranks.create_group(), np.zeros((4, 2)), np.zeros(4)
    for step in range(3):
        if rank == 0:
            comm.recv(matrix, 1, async_op=True)
        else:
            time.sleep(0.05)
            comm.send(np.full((4, 2), float(step)), 0)
        for _ in range(3):
            comm.all_reduce(matrix[:, 0], total)
            assert (total == step).all()


def test_blocking_call_on_a_view_follows_the_request_that_writes_it():
    run_job(read_view_after_request, 2)


def exit_with_unmatched_receives(rank, size):
    ranks.create_group().recv(np.ones(4), 1 - rank, async_op=True)


def test_failure_without_a_waiter_fails_the_process():
    output = run_expecting_failure(exit_with_unmatched_receives, 2)
    assert "so recv of" in output, output


def stop_during_wait(rank, size):
    comm, other = ranks.create_group(), ranks.create_group()
    if rank == 0:
        request = comm.barrier(async_op=True)
        (timer := threading.Timer(0.1, comm.stop)).start()
        with pytest.raises(hetu_runtime.CommError, match="closed"):
            request.wait(60)
        timer.join()
    other.barrier()
    if rank == 1:
        with pytest.raises(hetu_runtime.PeerError, match="while requests were pending"):
            comm.recv(np.ones(1), 0)


def test_stop_ends_a_wait_in_another_thread():
    run_job(stop_during_wait, 2)


def interrupt_wait(rank, size):
    comm = ranks.create_group()
    request = comm.recv(np.ones(1), 1 - rank, async_op=True)
    if rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(hetu_runtime.PeerError if rank else KeyboardInterrupt):
        request.wait()


def test_ctrl_c_ends_a_wait():
    with Job(interrupt_wait, 2, launcher="manual") as job:
        assert job.wait() == [0, 0], job.output


def end_pending_requests(rank, size):
    comm, other, array = ranks.create_group(), ranks.create_group(), np.ones(1)
    if rank == 0:
        comm.barrier(async_op=True)
    other.barrier()
    if rank == 1:
        comm.abort()
    else:
        with pytest.raises(hetu_runtime.PeerError, match="rank 1 has aborted"):
            comm.stop()

    request = (comm := ranks.create_group(timeout=1)).recv(array, 1 - rank, async_op=True)
    with pytest.raises(hetu_runtime.WaitTimeoutError, match="in recv of"):
        request.wait()

    comm = ranks.create_group()
    if rank == 0:
        with pytest.raises(ZeroDivisionError), comm:
            comm.barrier(async_op=True)
            raise ZeroDivisionError
    else:
        with pytest.raises(hetu_runtime.PeerError, match="rank 0 has failed with ZeroDivision"):
            comm.recv(array, 0)


def test_abort_timeout_and_exception_end_pending_requests():
    run_job(end_pending_requests, 2)
