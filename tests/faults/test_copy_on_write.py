"""Communication buffers, which a fork isolates without copying them."""

import contextlib
import os
import resource
import socket
import threading

import numpy as np
import pytest

from hetu_runtime import _native
from support import arena, ranks
from support.arena import MIB, fork_paused_child
from support.arena import create_copy_on_write_buffer as create_buffer
from support.job import run_job


def is_shared(buffer):
    return arena.find_shared_mapping(buffer.ctypes.data) is not None


def check_and_overwrite(buffers, expected):
    """Also frees the buffers, and reuses their memory."""
    for buffer in buffers:
        assert (buffer == expected).all()
        buffer[:] = -1
    byte_counts = [buffer.nbytes for buffer in buffers]
    del buffer, buffers[:]
    assert all((create_buffer(byte_count, -2) == -2).all() for byte_count in byte_counts)


def check_fork_isolation(comm):
    inodes = comm.all_gather_object(arena.get_arena_inode())
    buffers = [create_buffer(byte_count, 1) for byte_count in (40_004, 3 * MIB + 4, 32 * MIB)]
    committed_bytes = arena.get_committed_bytes()
    anonymous_bytes = arena.get_anonymous_bytes(field="Anonymous:")

    def reduce_buffers():
        for buffer in buffers:
            comm.all_reduce(buffer, buffer)

    with contextlib.ExitStack() as children:
        for value in (1, 2, 4):
            for _ in range(2):
                child = fork_paused_child(lambda value=value: check_and_overwrite(buffers, value))
                pid = children.enter_context(child)
                assert arena.get_anonymous_bytes(pid, "Anonymous:") < anonymous_bytes + 4 * MIB
            assert arena.measure_peer_access(inodes, reduce_buffers) >= 16 * MIB
            assert all(map(is_shared, buffers))
    assert all((buffer == 8).all() for buffer in buffers)
    reduce_buffers()
    assert arena.get_committed_bytes() < committed_bytes + MIB


def check_writes_between_forks(comm):
    buffers = [create_buffer(4 * MIB, 1)]
    with fork_paused_child(lambda: check_and_overwrite(buffers, 1)):
        buffers[0][:] = 2
        with fork_paused_child(lambda: check_and_overwrite(buffers, 2)):
            # A collective on a part of the buffer cannot move it.
            comm.all_reduce(buffers[0][:-1], buffers[0][:-1])
            assert not is_shared(buffers[0])
            comm.all_reduce(buffers[0], buffers[0])
    assert is_shared(buffers[0]) and (buffers[0][:-1] == 8).all() and buffers[0][-1] == 4


def check_detached_grandchild():
    """The child exits, and the grandchild closes the descriptors that it has inherited."""
    buffer, (parent_end, child_end) = create_buffer(4 * MIB, 7), socket.socketpair()
    if (pid := os.fork()) == 0:
        if os.fork() == 0:
            os.closerange(3, child_end.fileno())
            os.closerange(child_end.fileno() + 1, 1024)
            child_end.sendall(b"r")
            child_end.recv(1)
            child_end.sendall(b"%d" % (buffer == 7).all())
        os._exit(0)
    with parent_end, child_end:
        assert os.waitpid(pid, 0)[1] == 0 and parent_end.recv(1) == b"r"
        del buffer
        replacements = [create_buffer(4 * MIB, 8) for _ in range(4)]
        parent_end.sendall(b"g")
        assert parent_end.recv(1) == b"1" and all(map(is_shared, replacements))


def check_fork_without_descriptors(comm):
    """A fork that cannot create its token copies the buffers, also those that are frozen."""
    buffers = [create_buffer(MIB, 1)]
    with fork_paused_child(lambda: None):
        buffers.append(create_buffer(MIB, 1))
    limits, (reader, writer) = resource.getrlimit(resource.RLIMIT_NOFILE), os.pipe()
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    if (pid := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(int(any((buffer != 1).any() for buffer in buffers)))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for buffer in buffers:
        comm.all_reduce(buffer, buffer)
    os.write(writer, b"g")
    assert os.waitpid(pid, 0)[1] == 0


def fork_children(rank, size):
    comm = ranks.create_group()
    check_fork_isolation(comm)
    check_writes_between_forks(comm)
    check_detached_grandchild()
    check_fork_without_descriptors(comm)


def test_fork_copies_nothing_and_each_process_keeps_its_values():
    run_job(fork_children, 2)


def fork_during_calls(rank, size):
    comm, buffer = ranks.create_group(), create_buffer(MIB + 12, 0)
    received, is_finished, statuses = np.empty_like(buffer), threading.Event(), []

    def fork_repeatedly():
        while not is_finished.wait(0.002):
            if (pid := os.fork()) == 0:
                buffer[:] = -1
                os._exit(0)
            statuses.append(os.waitpid(pid, 0)[1])

    thread = threading.Thread(target=fork_repeatedly, daemon=True)
    thread.start()
    for step in range(100):
        buffer[:] = step + rank
        comm.send_recv(buffer, received, rank ^ 1)
        if step % 2:
            comm.all_reduce(buffer, buffer)
        else:
            comm.all_reduce(buffer, buffer, async_op=True).wait()
        assert (received == step + (rank ^ 1)).all() and (buffer == 2 * step + 1).all()
    is_finished.set()
    thread.join()
    assert set(statuses) == {0}


def test_fork_during_a_call_does_not_change_its_result():
    run_job(fork_during_calls, 2)


def allocate_and_free(rank, size):
    committed_bytes = arena.get_committed_bytes()
    buffers = [create_buffer(byte_count, 1) for byte_count in [33 * MIB] + [40_000] * 100]
    assert 36 * MIB < arena.get_committed_bytes() - committed_bytes < 40 * MIB
    del buffers
    assert arena.get_committed_bytes() == committed_bytes

    # A size that recurs is cached, and a child neither copies nor reuses the cached region.
    address = create_buffer(33 * MIB, 2).ctypes.data
    with fork_paused_child(lambda: create_buffer(33 * MIB, 3)):
        pass
    reused = np.asarray(_native.Memory.allocate_copy_on_write(33 * MIB)).view(np.int32)
    assert reused.ctypes.data == address and (reused == 2).all()
    for byte_count in (1 << 50, 2**64 - 1):
        with pytest.raises(MemoryError):
            _native.Memory.allocate_copy_on_write(byte_count)
    with pytest.raises(ValueError, match="padding 9 exceeds the buffer's size 8"):
        _native.Memory.allocate_copy_on_write(8, 9)


def test_freed_buffers_are_returned_unless_their_size_recurs():
    run_job(allocate_and_free, 1)
