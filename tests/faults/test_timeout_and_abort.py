"""The timeout of one communicator, and aborts that leave the processes alive."""

import contextlib
import math
import os
import signal
import threading
import time
from ctypes import byref, c_size_t, c_void_p
from datetime import timedelta

import numpy as np
import pytest

import hetu_runtime
from hetu_runtime import PeerError, WaitTimeoutError
from support import abi, c_api, ranks
from support.job import run_job
from support.layouts import parametrize_layouts


def assert_reduces(group):
    array = abi.create_floats([group.rank + 1], ranks.get_device())
    group.all_reduce(array, array)
    group.synchronize()
    assert array.get()[0] == group.size * (group.size + 1) // 2


def exceed_timeout(rank, size):
    unlimited = ranks.create_group(timeout=math.inf)
    limited = ranks.create_group(timeout=timedelta(seconds=2)).split(0)
    array = abi.create_floats([1], ranks.get_device())
    if rank == 0:
        start_time = time.monotonic()
        with pytest.raises(WaitTimeoutError, match=r"timeout expired.* for rank 1 in all_reduce"):
            limited.all_reduce(array, array)
            limited.synchronize()
        assert time.monotonic() - start_time >= 2
    assert_reduces(unlimited)
    with pytest.raises(WaitTimeoutError):
        limited.barrier()
        limited.barrier()


@parametrize_layouts("host", "multi_host", "emulated")
def test_timeout_applies_to_one_group_and_its_splits(layout):
    run_job(exceed_timeout, 2, layout=layout, env={"HETU_TIMEOUT": "0.5"})


def initialize_alone(rank, size):
    for timeout in (0, -1, math.nan, timedelta(0)):
        with pytest.raises(ValueError, match=r"timeout is .*, but must be a positive number"):
            ranks.create_group(timeout=timeout)
    for timeout in ("1", True):
        with pytest.raises(TypeError, match="timeout is"):
            ranks.create_group(timeout=timeout)
    group = ranks.create_group(timeout=1e300)
    if rank == 0:
        with pytest.raises(WaitTimeoutError, match="for rank 1 in initialization"):
            ranks.create_group(timeout=0.2)
    group.barrier()


@pytest.mark.parametrize("launcher", ["builtin", "manual"])
def test_timeout_is_validated_and_applies_to_initialization(launcher):
    run_job(initialize_alone, 2, launcher=launcher)


def abort_waiting_calls(rank, size):
    """Rank 0 waits in a collective, rank 1 in a receive, and rank 2 makes no call."""
    parent = ranks.create_group()
    group = parent.split(0)
    array = abi.create_floats(np.ones(1 << 16), ranks.get_device())
    assert_reduces(group)
    if rank < 2:
        with pytest.raises(PeerError, match=r"rank 1 has aborted the communicator: a test$"):
            if rank == 1:
                threading.Timer(0.3, group.abort, ["a test"]).start()
            group.recv(array, 2) if rank else group.all_reduce(array, array)
            group.synchronize()
        with pytest.raises(PeerError, match="rank 1 has aborted"):
            group.barrier()
        if ranks.config["layout"] == "emulated_multi_host":
            # This transport also returns its failure from the GPU's next synchronization.
            with pytest.raises(AssertionError):
                array.get()
    assert_reduces(parent)
    if rank == 0:
        group.abort()
        group.stop()
        group.abort()
    assert_reduces(ranks.create_group())


@parametrize_layouts()
def test_abort_ends_all_waits_and_leaves_processes_usable(layout):
    run_job(abort_waiting_calls, 3, layout=layout)


def abort_blocked_stream(rank, size):
    parent = ranks.create_group()
    group, array = parent.split(0), abi.create_floats([1], rank)
    if rank == 0:
        with pytest.raises(PeerError, match="rank 0 has aborted"):
            group.all_reduce(array, array)
            threading.Timer(0.2, group.abort).start()
            ranks.print_line("continued with", array.get())
    parent.barrier()

    group = parent.split(0)
    if rank == 0:
        with pytest.raises(PeerError, match="rank 0 has aborted"):
            group.all_reduce(array, array)
            threading.Timer(0.2, group.abort).start()
            group.stop()
    parent.barrier()

    comm = c_void_p()
    assert c_api.lib.hetu_comm_init(rank, byref(comm)) == 0
    if rank == 0:
        address, float32 = c_void_p(array.address), c_api.DTYPES["float32"]
        arguments = address, address, c_size_t(1), float32, 0, c_api.Place(0)
        assert c_api.lib.hetu_all_reduce(comm, *arguments) == 0
    parent.barrier()
    if rank == 1:
        assert c_api.lib.hetu_comm_abort(comm, None) == 0
    lost_work = pytest.raises(PeerError, match="rank 1 has aborted")
    with contextlib.nullcontext() if rank else lost_work:
        c_api.check_status(c_api.lib.hetu_comm_destroy(comm))


@parametrize_layouts("emulated", "cuda_ipc")
def test_abort_reports_lost_gpu_work_to_readers_and_on_closing(layout):
    assert "continued" not in run_job(abort_blocked_stream, 2, layout=layout)


def abort_from_signal_handler(rank, size):
    """Rank 0, which runs the relay server, has closed all its groups by then."""
    parent = ranks.create_group()
    group = parent.split(0 if rank else None)
    parent.stop()
    if rank == 0:
        return time.sleep(1.5)
    if not (child_pid := os.fork()):
        with contextlib.suppress(ValueError):
            group.abort()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child_pid, 0)[1] == 0
    if rank == 1:
        signal.signal(signal.SIGALRM, lambda *_: group.abort())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(PeerError, match=r"rank 0 \(rank 1 of the job\) has aborted"):
        group.recv(hetu_runtime.empty(1, np.float32), 1 - group.rank)
    return None


def test_signal_handler_aborts_a_subgroup_but_forked_child_cannot():
    run_job(abort_from_signal_handler, 3, launcher="manual")
