"""Messages with tags, and receives from any source."""

import concurrent.futures

import numpy as np
import pytest

import hetu_runtime
from support import ranks
from support.abi import create_floats
from support.job import run_job
from support.layouts import parametrize_layouts

#: Empty, inline, in the byte ring, and beyond the limit for buffered sends.
COUNTS = [0, 1, 3000, 100_000]


def receive_in_reverse_order(comm, allocate):
    messages = [(tag, count) for tag, count in enumerate(COUNTS * 3)]
    for tag, count in messages if comm.rank == 0 else reversed(messages):
        # Two messages with one tag keep their order.
        for value in (tag, -tag):
            array = allocate(count, np.int64)
            array[:] = value if comm.rank == 0 else 99
            if comm.rank == 0:
                comm.send(array, comm.size - 1, tag=tag)
            elif comm.rank == comm.size - 1:
                assert comm.recv(array, 0, tag=tag) is None and (array == value).all()


def receive_from_any_source(comm):
    for count in COUNTS[1:]:
        if comm.rank:
            for _ in range(3):
                comm.send(np.full(count, comm.rank), 0, tag=count)
            continue
        sources, matrix = [], np.zeros((3, count, 2), int)
        for _ in range(1, comm.size):
            arrays = [np.zeros(count, int), matrix[0, :, 0], np.zeros(count, int)]
            request = comm.recv(arrays[2], None, async_op=True, tag=count)
            received = [comm.recv(array, None, tag=count) for array in arrays[:2]]
            request.wait()
            received.append(request.source)
            assert [set(array) for array in arrays] == [{source} for source in received]
            sources += received
        assert sorted(sources) == sorted([*range(1, comm.size)] * 3)


def receive_in_threads(comm):
    def receive_value(tag):
        array = np.zeros(COUNTS[-1])
        comm.recv(array, 0, tag=tag)
        return set(array)

    if comm.rank == 0:
        for tag in reversed(range(4)):
            comm.send(np.full(COUNTS[-1], tag, float), 1, tag=tag)
    elif comm.rank == 1:
        with concurrent.futures.ThreadPoolExecutor(4) as executor:
            assert list(executor.map(receive_value, range(4))) == [{0}, {1}, {2}, {3}]


def post_many_receives(comm):
    values, peer = np.zeros((1000, 1)), comm.size - 1
    if comm.rank == 0:
        requests = [comm.recv(row, peer, async_op=True, tag=tag) for tag, row in enumerate(values)]
    comm.barrier()
    if comm.rank == peer:
        for tag in reversed(range(len(values))):
            comm.send(np.full(1, tag, float), 0, tag=tag)
    elif comm.rank == 0:
        for tag, request in enumerate(requests):
            request.wait()
            assert values[tag] == tag


def match_host_messages(rank, size):
    comm = ranks.create_group()
    receive_in_reverse_order(comm, np.empty)
    receive_in_reverse_order(comm, hetu_runtime.empty)
    receive_from_any_source(comm)
    receive_in_threads(comm)
    post_many_receives(comm)


@parametrize_layouts("host", "multi_host")
def test_host_messages_match_by_tag_and_source(layout):
    run_job(match_host_messages, 3, layout=layout)


def pass_invalid_tags(rank, size):
    comm, array = ranks.create_group(), np.ones(2)
    with pytest.raises(ValueError, match="`tag` is negative: -1"):
        comm.send(array, 1 - rank, tag=-1)
    with pytest.raises(ValueError, match="`peer` is negative: -2"):
        comm.recv(array, -2)
    with comm.group(), pytest.raises(ValueError, match="cannot return its source"):
        comm.recv(array, None)
    with pytest.raises(ValueError, match="needs 2 or more ranks"):
        comm.split(rank).recv(array, None)
    if rank == 0:
        comm.send(array, 1, tag=1)
        comm.send(array, 1, tag=2)
    else:
        comm.recv(array, 0, tag=2)
    with pytest.raises(hetu_runtime.MismatchError, match=r"2 x \w+, tag 1.*3 x \w+, tag 1"):
        comm.recv(np.ones(3), 1 - rank, tag=1)


def test_invalid_tags_and_sizes_are_reported():
    run_job(pass_invalid_tags, 2)


def outlive_senders(rank, size):
    comm, other, array = ranks.create_group(), ranks.create_group(), np.ones(1)
    if rank == 0:
        request = comm.recv(array, None, async_op=True)
        with pytest.raises(TimeoutError, match="still pending"):
            request.wait(0.5)
    elif rank == 1:
        comm.stop()
    other.barrier()
    if rank == 2:
        comm.send(array, 0)
        comm.stop()
    elif rank == 0:
        request.wait()
        assert request.source == 2
        with pytest.raises(hetu_runtime.PeerError, match=r"rank 1 has .* and rank 2 has"):
            comm.recv(array, None)


def test_receive_from_any_source_fails_once_no_sender_remains():
    run_job(outlive_senders, 3)


def mismatch_gpu_tags(rank, size):
    comm, array = ranks.create_group(), create_floats([rank], rank)
    with pytest.raises(ValueError, match="only host arrays take any source"):
        comm.recv(array, None)
    comm.send_recv(array, array, 1 - rank, tag=7)
    assert array.get() == 1 - rank
    comm.barrier()
    with pytest.raises(hetu_runtime.MismatchError, match=r"sent .*tag \d.* expected .*tag \d"):
        comm.send_recv(array, array, 1 - rank, tag=rank + 1)
        comm.stop()


@parametrize_layouts("emulated", "emulated_multi_host", "cuda_ipc", "nccl")
def test_differing_tags_on_gpus_are_a_mismatch(layout):
    run_job(mismatch_gpu_tags, 2, layout=layout)
