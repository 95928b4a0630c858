"""Behavior that depends on NCCL: several ranks in one process, averages, and shutdown."""

import contextlib
import ctypes
import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetu_runtime
from support import c_api, ranks
from support.abi import NDArray
from support.job import Job, run_expecting_failure, run_job
from support.layouts import get_layout, parametrize_layouts
from support.process import wait_until
from support.reference import (
    COPYING_COLLECTIVES,
    REDUCING_COLLECTIVES,
    list_dtypes,
    list_ops,
    reduce_in_rank_order,
    sample_inputs,
)

NONBLOCKING = {"NCCL_COMM_BLOCKING": "0"}


def run_multi_collective(kind, sources, targets, count, op="sum", root=0):
    pairs = enumerate(zip(sources, targets, strict=True))
    fields = [
        field for gpu, (source, target) in pairs for field in (gpu, source.address, target.address)
    ]
    status = c_api.lib.hetu_multi_collective(
        getattr(c_api, kind.upper()),
        (ctypes.c_size_t * len(fields))(*fields),
        *map(ctypes.c_size_t, [len(sources), count]),
        *(c_api.DTYPES[str(sources[0].dtype)], c_api.OPS[op], root, c_api.Place(0, None)),
    )
    c_api.check_status(status)
    sources[0].get()  # waits for the caller's stream, which is the default stream of GPU 0


def check_single_process_collectives(rank, size, gpu_count):
    rng = np.random.default_rng(gpu_count)
    cases = [
        (kind, dtype, op)
        for kind in REDUCING_COLLECTIVES
        for dtype in list_dtypes()
        for op in list_ops(dtype)
    ]
    cases += itertools.product(COPYING_COLLECTIVES * 6, [np.dtype("h")], ["sum"])
    for kind, dtype, op in cases:
        count, root = int(rng.choice([37, 2111])), int(rng.integers(gpu_count))
        inputs = sample_inputs(rng, dtype, (gpu_count, gpu_count, count), op, True)
        sources = [NDArray(blocks, gpu) for gpu, blocks in enumerate(inputs)]
        separate = [NDArray(np.zeros_like(blocks), gpu) for gpu, blocks in enumerate(inputs)]
        # Outputs are separate, on the rank's own input, or on the next rank's input.
        targets = [separate, sources, sources[1:] + sources[:1]][rng.integers(3)]
        run_multi_collective(kind, sources, targets, count, op, root)
        for gpu in [root] if kind in ("reduce", "gather") else range(gpu_count):
            blocks = inputs[:, gpu if kind in ("reduce_scatter", "scatter", "all_to_all") else 0]
            if kind in REDUCING_COLLECTIVES:
                blocks = reduce_in_rank_order(op, blocks)[None]
            elif kind in ("broadcast", "scatter"):
                blocks = blocks[root][None]
            actual = targets[gpu].get()[: len(blocks)]
            assert np.array_equal(actual, blocks, equal_nan=True), (kind, dtype, op, gpu)
    c_api.check_status(c_api.lib.hetu_multi_clear_cache())


@pytest.mark.parametrize(("gpu_count", "env"), [(3, {}), (2, NONBLOCKING)], ids=str)
@parametrize_layouts("emulated", "shared_nccl")
def test_single_process_collectives_match_numpy(layout, gpu_count, env):
    rank_env = {0: get_layout(layout).get_environment(0, gpu_count) | env}
    run_job(check_single_process_collectives, 1, gpu_count, layout=layout, rank_env=rank_env)


def check_averages(rank, size):
    comm, rng = ranks.create_group(), np.random.default_rng(0)
    for dtype, count, offset in itertools.product(map(np.dtype, "fd"), [1, 4099], [0, 1]):
        integers = rng.integers(-1000, 1000, (size, offset + count)).astype(dtype)
        # The sums are exact in any order; multiples of 1 / size are not.
        for inputs in integers, integers * np.finfo(dtype).smallest_subnormal:
            array = NDArray(inputs[rank], ranks.get_device())
            view = array.view(offset * dtype.itemsize, (count,), dtype)
            comm.all_reduce(view, view, "avg")
            assert_array_equal(array.get()[:offset], inputs[rank, :offset])
            assert_array_equal(array.get()[offset:], inputs.sum(0)[offset:] / size)
    target = NDArray(np.zeros(5, np.int16), ranks.get_device())
    with comm.group():
        comm.send(NDArray(np.full(5, rank, np.int16), ranks.get_device()), (rank + 1) % size)
        comm.recv(target, (rank - 1) % size)
    assert_array_equal(target.get(), (rank - 1) % size)


@pytest.mark.parametrize("env", [{}, NONBLOCKING], ids=["blocking", "nonblocking"])
@parametrize_layouts("emulated", "nccl")
def test_average_is_the_sum_divided_once(layout, env):
    run_job(check_averages, 3, layout=layout, env=env)


def count_nccl_threads():
    names = []
    for thread_id in os.listdir("/proc/self/task"):
        # The thread may have exited since the listing.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append(Path(f"/proc/self/task/{thread_id}/comm").read_text())
    return sum(name.startswith(("NCCL Service", "NCCL Progress", "hetu-nccl")) for name in names)


def close_sequentially(rank, size, path):
    """Rank 0 closes while rank 1 is idle, and rank 1 closes after rank 0 has exited."""
    import psutil

    comm, array = ranks.create_group(), NDArray(np.ones(100_000, np.float32), ranks.get_device())
    comm.all_reduce(array, array)
    comm.synchronize()
    assert count_nccl_threads() > 0 or ranks.config["layout"] != "nccl"
    if rank == 1:
        wait_until(Path(path).exists, 60, f"{path} was not created")
        while psutil.pid_exists(int(Path(path).read_text())):
            time.sleep(0.01)
    start = time.monotonic()
    comm.stop()
    seconds = time.monotonic() - start
    ranks.print_line(f"rank {rank} closed in {seconds:.2f} s")
    assert seconds < 2
    time.sleep(0.1)
    assert count_nccl_threads() == 0
    assert_array_equal(array.get(), size)
    if rank == 0:
        Path(path + ".new").write_text(str(os.getpid()))
        os.rename(path + ".new", path)


@pytest.mark.timing
@parametrize_layouts("emulated", "nccl")
def test_closing_neither_waits_for_peers_nor_leaks(layout, tmp_path):
    env = {"NCCL_SET_THREAD_NAME": "1"}
    print(run_job(close_sequentially, 2, str(tmp_path / "pid"), layout=layout, env=env))


def send_and_close(rank, size):
    comm, array = ranks.create_group(), NDArray(np.full(1000, rank, np.float32), ranks.get_device())
    if rank == 1:
        comm.send(array, 0)
    else:
        time.sleep(2)
        comm.recv(array, 1)
    assert_array_equal(array.get(), 1)
    comm.stop()


@parametrize_layouts("emulated", "nccl")
def test_message_survives_close_until_it_is_received(layout):
    run_job(send_and_close, 2, layout=layout)


def fill_launch_queue(rank, size):
    comm, array = ranks.create_group(), NDArray(np.ones(1000, np.float32), ranks.get_device())
    comm.barrier()
    if rank == 1:
        time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(hetu_runtime.PeerError, match="rank 1"):
        while True:
            comm.all_reduce(array, array)
    comm.stop()


# The queued kernels end slowly while other processes take time slices of the GPU.
@pytest.mark.serial
@pytest.mark.parametrize("env", [{}, NONBLOCKING], ids=["blocking", "nonblocking"])
@parametrize_layouts("emulated", "nccl")
def test_caller_blocked_inside_nccl_is_released(layout, env):
    with Job(fill_launch_queue, 2, layout=layout, launcher="manual", env=env) as job:
        assert job.wait() == [0, -signal.SIGKILL], job.output


def join_group(rank, size):
    ranks.create_group()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" NCCL", "HETU_SHARED_GPU differs between ranks 0, 1"),
        ("1", "HETU_SHARED_GPU=1 is not valid; expected fused or nccl"),
    ],
)
def test_invalid_shared_gpu_setting_is_reported(value, expected):
    rank_env = {1: {"HETU_SHARED_GPU": value}}
    assert expected in run_expecting_failure(join_group, 2, layout="emulated", rank_env=rank_env)
