"""A call group gives the results of its calls in program order, and does not deadlock."""

import contextlib
import time

import numpy as np
import pytest

from support import ranks
from support.abi import NDArray, Stream
from support.job import run_job
from support.layouts import parametrize_layouts

#: Beyond every transport's limit for buffered sends, in float32 elements.
LARGE_COUNT = 1_200_000


def create_array(value, count=LARGE_COUNT):
    return NDArray(np.full(count, value, np.float32), ranks.get_device())


def run_crossed_orders(rank, size):
    """Each of these call groups would deadlock if its calls ran sequentially."""
    comm, peer = ranks.create_group(), 1 - rank
    total, sent, received = create_array(1), create_array(rank + 5), create_array(0)
    with comm.group():
        if rank == 0:
            comm.send(sent, peer)
        comm.all_reduce(total, total)
        if rank == 1:
            comm.recv(received, peer)
    assert (total.get()[-1], received.get()[-1]) == (2, 5 * rank)
    with comm.group():
        if rank == 0:
            comm.recv(total, peer)
        comm.all_reduce(total, total)
        if rank == 1:
            comm.send(sent, peer)
    assert total.get()[-1] == 8
    with comm.group():
        comm.all_reduce(total, total)
        comm.recv(received, peer)
        comm.send(total, peer)
    assert received.get()[-1] == 16


@parametrize_layouts("host", "multi_host", "emulated", "emulated_multi_host", "cuda_ipc", "nccl")
def test_messages_progress_concurrently_with_collectives(layout):
    run_job(run_crossed_orders, 2, layout=layout)


def forward_around_ring(rank, size):
    """The independent messages at the end must not wait for the forwarding send."""
    comm, previous_rank, next_rank = ranks.create_group(), (rank - 1) % size, (rank + 1) % size
    sent, forwarded, returned = (np.full(LARGE_COUNT, rank) for _ in range(3))
    with comm.group():
        comm.recv(forwarded, previous_rank)
        comm.send(forwarded, previous_rank)
        comm.send(sent, next_rank)
        comm.recv(returned, next_rank)
    assert (returned == rank).all() and (forwarded == previous_rank).all()


def test_independent_messages_do_not_wait_for_dependent_ones():
    run_job(forward_around_ring, 3)


def send_many_then_reduce(rank, size):
    comm, message, total = ranks.create_group(), create_array(3, 1), create_array(1, 1)
    with comm.group() if rank == 0 else contextlib.nullcontext():
        for _ in range(4200):
            comm.recv(message, 0) if rank else comm.send(message, 1)
        comm.all_reduce(total, total)
    assert total.get() == 2


@parametrize_layouts("emulated")
def test_sends_beyond_the_gpu_queue_precede_a_later_collective(layout):
    run_job(send_many_then_reduce, 2, layout=layout)


def use_temporary_stream(rank, size):
    comm, total = ranks.create_group(), create_array(1)
    with comm.group():
        comm.all_reduce(total, total, stream=Stream(rank))
    assert (total.get() == 2).all()


@parametrize_layouts("emulated", "cuda_ipc")
def test_call_group_retains_its_streams(layout):
    run_job(use_temporary_stream, 2, layout=layout)


def run_halo_exchange(rank, size):
    comm, peer = ranks.create_group(), 1 - rank
    grid = np.tile(np.arange(4.0) + 10 * rank, (20_000, 1))
    with comm.group():
        comm.recv(grid[:, 0], peer)
        comm.recv(grid[:, 3], peer)
        comm.send(grid[:, 2], peer)
        comm.send(grid[:, 1], peer)
        comm.send(grid[:, 0], rank)
        comm.recv(grid[:, 1], rank)
    assert (grid == [10 * peer + 2, 10 * peer + 2, 10 * rank + 2, 10 * peer + 1]).all()


def test_interleaved_views_do_not_wait_for_each_other():
    run_job(run_halo_exchange, 2)


def run_invalid_call_groups(rank, size):
    comm, array, other = ranks.create_group(), np.ones(4), np.ones(6)
    complex_array = np.ones(4, complex)
    for pattern, make_invalid_call in [
        ("overlaps", lambda: comm.all_reduce([other[:4], other[2:]], [other[:4], other[2:]])),
        ("not defined", lambda: comm.all_reduce([complex_array], [complex_array], "max")),
        ("sends itself", lambda: comm.all_to_all_uneven(other[:2], other[2:], [1, 1], [2, 2])),
        ("peer 7", lambda: comm.send(other, 7)),
        ("send to itself", lambda: comm.send(other, rank)),
        ("resized", lambda: (comm.broadcast(other), other.resize(10**6, refcheck=False))),
    ]:
        with pytest.raises(ValueError, match=pattern), comm.group():
            comm.all_reduce(array, array)
            comm.send_recv(array * 3, array, 1 - rank)
            make_invalid_call()
        assert (array == 1).all()
    comm.all_reduce(array, array)
    assert (array == 2).all()


def test_invalid_call_group_writes_nothing():
    run_job(run_invalid_call_groups, 2)


def compare_call_group_durations(rank, size):
    comm, peer = ranks.create_group(), 1 - rank
    for name, create_buffers in {
        "rows": lambda count: list(np.zeros((count, 4))),
        "columns": lambda count: list(np.zeros((4, count)).T),
        "one buffer": lambda count: [np.zeros(4)] * count,
    }.items():
        durations = []
        for count in (1000, 16_000):
            buffers, sent = create_buffers(count), np.ones(4)
            with comm.group():
                for buffer in buffers:
                    comm.send(sent, peer)
                    comm.recv(buffer, peer)
                start = time.thread_time()
            durations.append(time.thread_time() - start)
            assert np.all(buffers)
        # Quadratic growth would be a factor of 256.
        assert durations[1] < 80 * durations[0], (name, durations)


@pytest.mark.timing
def test_call_group_time_is_linear_in_its_message_count():
    run_job(compare_call_group_durations, 2)
