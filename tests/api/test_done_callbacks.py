"""Request.add_done_callback: its order, blocking callbacks, failures, fork and interpreter exit."""

import os
import queue
import sys
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

import hetu_runtime
from support import ranks
from support.abi import NDArray
from support.job import Job, run_job
from support.layouts import parametrize_layouts


def create_future(request):
    future = Future()
    request.add_done_callback(future.set_result)
    return future


def call_in_completion_order(rank, size):
    comm, results = ranks.create_group(), queue.Queue()
    arrays = [NDArray(np.full(3, index, np.float32), ranks.get_device()) for index in range(50)]
    for array in arrays:
        request = comm.all_reduce(array, array, async_op=True)
        request.add_done_callback(
            lambda done, array=array: results.put((done.is_completed(), array))
        )
    for index, expected_array in enumerate(arrays):
        is_completed, array = results.get(timeout=60)
        assert is_completed and array is expected_array and set(array.get()) == {index * size}
    assert create_future(request).result(60) is request and results.empty()


@parametrize_layouts("host", "emulated", "cuda_ipc", "nccl")
def test_callbacks_run_once_in_completion_order(layout):
    run_job(call_in_completion_order, 2, layout=layout)


def block_in_callbacks(rank, size):
    comm, barrier, totals = ranks.create_group(), ranks.create_group(), queue.Queue()
    has_started_all = threading.Event()

    def reduce_twice(index):
        has_started_all.wait()
        array = np.full(index + 1, index)
        # Longer than a stall, but rank 0 waits for it in a child or in a blocking call.
        end_time = time.monotonic() + 0.8 * rank * (index < 2)
        while time.monotonic() < end_time:
            time.sleep(0.01)
        if index == 0:
            comm.all_reduce(array, array)
        else:
            create_future(comm.all_reduce(array, array, async_op=True)).result(60)
        comm.all_reduce(array, array, async_op=True).wait()
        totals.put(array[0])

    for index in range(8):
        request = comm.barrier(async_op=True)
        request.add_done_callback(lambda _, index=index: reduce_twice(index))
    barrier.barrier()
    has_started_all.set()
    assert [totals.get(timeout=60) for _ in range(8)] == [4 * index for index in range(8)]

    later_future, results = Future(), queue.Queue()
    comm.barrier(async_op=True).add_done_callback(lambda _: results.put(later_future.result(60)))
    comm.barrier(async_op=True).add_done_callback(lambda _: later_future.set_result(7))
    assert results.get(timeout=60) == 7


def test_callbacks_may_communicate_and_wait_for_other_callbacks():
    run_job(block_in_callbacks, 2)


def fail_and_fork(rank, size):
    comm, exceptions = ranks.create_group(), queue.Queue()
    with comm.group(async_op=True) as request:
        comm.barrier()
        with pytest.raises(ValueError, match="has not started"):
            request.add_done_callback(print)
    with pytest.raises(TypeError, match="function=3 is not callable"):
        request.add_done_callback(3)
    sys.unraisablehook = lambda unraisable: exceptions.put(unraisable.exc_type)
    request.add_done_callback(lambda _: 1 / 0)
    assert exceptions.get(timeout=60) is ZeroDivisionError
    if not (child := os.fork()):
        with pytest.raises(ValueError, match="forked process"):
            request.add_done_callback(print)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    array = np.ones(1 + rank)
    comm.all_reduce(array, array, async_op=True).add_done_callback(hetu_runtime.Request.wait)
    assert exceptions.get(timeout=60) is hetu_runtime.MismatchError
    comm.stop()


def test_callbacks_see_failures_and_their_exceptions_are_reported():
    run_job(fail_and_fork, 2)


def exit_with_pending_callbacks(rank, size, has_unmatched_receive):
    ranks.config["group"] = comm = ranks.create_group()
    array = np.ones(1)

    def reduce_again(request):
        comm.all_reduce(array, array)
        ranks.print_line("total", array[0])

    def print_failure(request):
        with pytest.raises(hetu_runtime.PeerError):
            request.wait()
        ranks.print_line("receive failed")

    time.sleep(0.2 * rank)
    comm.all_reduce(array, array, async_op=True).add_done_callback(reduce_again)
    if has_unmatched_receive:
        comm.recv(np.ones(1), 1 - rank, async_op=True).add_done_callback(print_failure)


def test_interpreter_exit_runs_the_remaining_callbacks():
    assert run_job(exit_with_pending_callbacks, 2, False).count("total 4.0") == 2
    with Job(exit_with_pending_callbacks, 2, True, launcher="manual") as job:
        assert job.wait() == [1, 1], job.output
    assert job.output.count("total 4.0") == job.output.count("receive failed") == 2, job.output
