"""Shared memory under resource limits, in namespaces, and across forks."""

import ctypes
import os
import resource
import signal
import socket
import time

import numpy as np
import psutil
import pytest

import hetu_runtime
from support import ranks
from support.arena import MIB, get_anonymous_bytes
from support.job import run_job
from support.paths import CLI
from support.process import run_command
from support.requirements import skip_or_fail

CLONE_NEWNET = 0x4000_0000
PR_SET_DUMPABLE = 4
libc = ctypes.CDLL(None)


def require_root():
    if os.geteuid() or run_command(["unshare", "--net", "--pid", "--fork", "true"])[0]:
        skip_or_fail("needs root and permission to create namespaces")


def check_all_reduce(comm, byte_count):
    array = hetu_runtime.empty(byte_count // 4, np.int32)
    array[:] = comm.rank
    comm.all_reduce(array, array)
    assert (array == sum(range(comm.size))).all()
    return array


def check_communicator(comm):
    check_all_reduce(comm, MIB)
    sent, received = hetu_runtime.empty(MIB // 8), np.empty(MIB // 8)
    sent[:] = comm.rank
    comm.send_recv(sent, received, comm.rank ^ 1)
    assert (received == comm.rank ^ 1).all()


def join_with_restriction(rank, size, restriction):
    hetu_runtime.empty(1)
    if restriction == "non_dumpable":
        assert libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
    comm = ranks.create_group()
    check_communicator(comm)
    # The control connections stay open, but each rank now has its own abstract sockets.
    if restriction == "network_namespace":
        assert libc.unshare(CLONE_NEWNET) == 0
    with comm.split(0) as subgroup:
        check_communicator(subgroup)


@pytest.mark.parametrize(
    ("restriction", "wrapper"),
    [
        ("non_dumpable", "setpriv --bounding-set=-all --inh-caps=-all"),
        ("pid_namespace", "unshare --pid --fork --kill-child --mount-proc"),
        ("network_namespace", ""),
    ],
)
def test_isolated_ranks_share_memory(restriction, wrapper, monkeypatch):
    require_root()
    monkeypatch.setenv("HETU_TEST_WRAPPER", wrapper)
    run_job(join_with_restriction, 2, restriction, launcher="manual")


def split_as_another_user(rank, size):
    comm = ranks.create_group()
    if rank == 1:
        os.seteuid(65534)
    with comm.split(0) as subgroup, pytest.raises(Exception, match="belongs to another user"):
        check_all_reduce(subgroup, MIB)
    os.seteuid(0)


def test_memory_is_not_passed_to_another_user():
    require_root()
    run_job(split_as_another_user, 2)


def run_under_address_space_limit(rank, size):
    limit = psutil.Process().memory_info().vms + 500 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    comm = ranks.create_group()
    check_communicator(comm)
    # Mapping these arrays of all peers at once would exceed the limit.
    check_all_reduce(comm, 120 * MIB)
    arrays = [check_all_reduce(comm, 6 * MIB) for _ in range(24)]
    comm.all_reduce(arrays, arrays)
    assert all((array == size * sum(range(size))).all() for array in arrays)


def test_peer_mappings_fit_a_limited_address_space():
    run_job(run_under_address_space_limit, 4)


def run_under_file_size_limit(rank, size):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * MIB, 6 * MIB))
    comm = ranks.create_group()
    check_communicator(comm)
    array = check_all_reduce(comm, 16 * MIB)
    if (child := os.fork()) == 0:
        os._exit(int((array != sum(range(size))).any()))
    assert os.waitpid(child, 0)[1] == 0


def test_arrays_may_exceed_the_file_size_limit():
    run_job(run_under_file_size_limit, 4)


def test_file_size_limit_below_the_segment_size_is_reported():
    bench = [CLI, "run", "-n", "2", CLI, "bench", "-b", "1M", "-e", "1M", "-s", "0.01"]
    status, output = run_command(["prlimit", "--fsize=65536", *bench])
    assert status and "ulimit -f" in output and "SIGXFSZ" not in output, output


def run_worker(index, array, connection):
    connection.sendall(b"r")
    connection.recv(1)
    expected = np.ones_like(array)
    expected[: index + 1, -1] = 2
    is_exact = np.array_equal(array, expected)
    array[:] = 99
    os._exit(0 if is_exact else 1)


def fork_workers(rank, size):
    comm, array = ranks.create_group(), hetu_runtime.empty((32, MIB), np.uint8)
    array[:] = 1
    comm.all_reduce(array, array, "max")
    baseline, workers = get_anonymous_bytes("self"), []
    for index in range(4):
        array[index, -1] = 2
        parent_end, child_end = socket.socketpair()
        if (pid := os.fork()) == 0:
            run_worker(index, array, child_end)
        parent_end.recv(1)
        workers.append((pid, parent_end))
    total = sum(map(get_anonymous_bytes, ["self", *(pid for pid, _ in workers)]))
    assert total - baseline < 1.75 * array.nbytes
    array[:] = rank + 3
    for pid, connection in workers:
        connection.sendall(b"g")
        assert os.waitpid(pid, 0)[1] == 0
    deadline = time.monotonic() + 5
    while get_anonymous_bytes("self") - baseline > array.nbytes / 4:
        assert time.monotonic() < deadline, "the snapshot was not released"
        time.sleep(0.01)
    comm.all_reduce(array, array)
    assert (array == 7).all()


def test_forked_workers_share_one_copy_and_see_the_values_at_their_fork():
    # A forked rank's PSS would depend on the number of other ranks that share the server's pages.
    run_job(fork_workers, 2, use_exec=True)
