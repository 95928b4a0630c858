"""Seeded random programs of blocking, grouped, asynchronous and tagged calls, against numpy."""

import contextlib
import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetu_runtime
from support import ranks
from support.abi import NDArray
from support.job import Job, run_job
from support.layouts import parametrize_layouts
from support.requirements import require_module, skip_without_modules

ROWS, COLUMNS = 6, 8


class NumpyBackend:
    has_strided_views = True

    def __init__(self, values):
        allocate = hetu_runtime.empty if ranks.config["rank"] % 2 else np.empty
        self.base = allocate(values.shape, values.dtype)
        self.base[...] = values

    def select(self, index):
        return self.base[index]

    def read(self):
        return self.base


class TorchBackend(NumpyBackend):
    def __init__(self, values):
        import torch

        self.base = torch.tensor(values, device="cuda" if ranks.uses_gpu() else "cpu")

    def read(self):
        return self.base.cpu().numpy()


class CupyBackend(NumpyBackend):
    def __init__(self, values):
        import cupy

        self.base = cupy.array(values)

    def read(self):
        return self.base.get()


class HetuBackend:
    has_strided_views = False

    def __init__(self, values):
        self.base = NDArray(values, ranks.get_device())

    def select(self, index):
        rows = index[0]
        row_bytes = self.base.shape[1] * self.base.shape[2] * 8
        shape = (rows.stop - rows.start, *self.base.shape[1:])
        return self.base.view(int(rows.start) * row_bytes, shape, self.base.dtype)

    def read(self):
        return self.base.get()


BACKENDS = {"numpy": NumpyBackend, "torch": TorchBackend, "cupy": CupyBackend, "hetu": HetuBackend}


def sample_index(rng, has_strided_views):
    """Selects the equivalent of two rows of a (ROWS, COLUMNS, depth) array."""
    row = rng.integers(ROWS - 3)
    column = rng.integers(COLUMNS // 2)
    parity = rng.integers(2)
    choices = [
        np.s_[row : row + 2, :],
        np.s_[row + 2 : row + 4, :],
        np.s_[row : row + 4 : 2, :],
        np.s_[row : row + 4, parity::2],
        np.s_[row : row + 4, column : column + COLUMNS // 2],
    ]
    return choices[rng.integers(len(choices) if has_strided_views else 2)]


def run_random_call(rng, comm, backend, expected, async_op, is_grouped):
    """Makes one call, and applies it to `expected`, which holds the arrays of all ranks.

    Returns the call's request, if it has one.
    """
    rank, size = comm.rank, comm.size
    sources, targets = (
        [sample_index(rng, backend.has_strided_views) for _ in range(size)] for _ in range(2)
    )
    kind = rng.choice(
        ["all_reduce", "in_place", "list", "broadcast", "message", "message", "swap", "reordered"]
    )
    first, second = map(int, rng.permutation(size)[:2])
    # No other message has the tag of a receive from any source.
    is_any_source = rng.random() < 0.3 and not ranks.uses_gpu()
    tag = int(rng.integers(10, 1 << 31) if is_any_source else rng.integers(3))
    inputs = [expected[r][sources[r]].flatten() for r in range(size)]
    source, target = backend.select(sources[rank]), backend.select(targets[rank])
    outputs, request = dict.fromkeys(range(size), sum(inputs)), None
    if kind == "all_reduce":
        request = comm.all_reduce(source, target, async_op=async_op)
    elif kind == "in_place":
        request = comm.all_reduce(source, source, async_op=async_op)
        targets = sources
    elif kind == "list":
        request = comm.all_reduce([source], [source], async_op=async_op)
        targets = sources
    elif kind == "broadcast":
        request = comm.broadcast(source, first, async_op=async_op)
        targets, outputs = sources, dict.fromkeys(range(size), inputs[first])
    elif kind == "swap":
        if rank in (first, second):
            peer = first + second - rank
            request = comm.send_recv(source, target, peer, async_op=async_op, tag=tag)
        outputs = {first: inputs[second], second: inputs[first]}
    else:
        # The receiver takes this message after the one that is sent after it.
        overtaken = np.zeros(20_000) if kind == "reordered" and not ranks.uses_gpu() else None
        if rank == first:
            if overtaken is not None:
                comm.send(overtaken, second, async_op=async_op, tag=5)
            request = comm.send(source, second, async_op=async_op, tag=tag)
        if rank == second:
            peer = None if is_any_source and not is_grouped else first
            request = comm.recv(target, peer, async_op=async_op, tag=tag)
            if peer is None and not async_op:
                assert request == first
                request = None
            if overtaken is not None:
                comm.recv(overtaken, first, async_op=async_op, tag=5)
        outputs = {second: inputs[first]}
    for r, values in outputs.items():
        expected[r][targets[r]] = values.reshape(expected[r][targets[r]].shape)
    return request


def run_random_program(comms, backend_name, seed, has_requests, inject_fault=None):
    rank, size = comms[0].rank, comms[0].size
    # Each rank decides independently how it makes the calls.
    rng, rank_rng = np.random.default_rng(seed), np.random.default_rng([seed, rank])
    # The largest depth exceeds the limit for buffered host sends.
    depth = int(rng.choice([1, 1, 40, 700]))
    expected = rng.integers(1000, size=(size, ROWS, COLUMNS, depth))
    backend, requests = BACKENDS[backend_name](expected[rank]), []
    for block_index in range(3):
        if inject_fault and block_index == 2:
            inject_fault()
        is_grouped = rank_rng.random() < (0.4 if has_requests else 0.75)
        is_async_group = has_requests and rank_rng.random() < 0.5
        with comms[0].group(is_async_group) if is_grouped else contextlib.nullcontext() as request:
            for _ in range(rng.integers(1, 8)):
                async_op = has_requests and not is_grouped and rank_rng.random() < 0.7
                comm = comms[rng.integers(2)]
                requests.append(run_random_call(rng, comm, backend, expected, async_op, is_grouped))
        requests.append(request)
    rank_rng.shuffle(requests)
    for request in filter(None, requests):
        request.wait()
    assert_array_equal(backend.read(), expected[rank], f"seed {seed}")


def run_random_programs(rank, size, backend_name, program_count):
    comms = [ranks.create_group(), ranks.create_group()]
    for seed in range(program_count):
        run_random_program(comms, backend_name, seed, has_requests=seed >= program_count // 2)


@pytest.mark.parametrize("size", [2, 3])
@parametrize_layouts("host", "multi_host")
def test_random_programs_on_numpy_views_match_program_order(layout, size):
    run_job(run_random_programs, size, "numpy", 150, layout=layout)


def test_random_programs_on_cpu_tensors_match_program_order():
    require_module("torch")
    run_job(run_random_programs, 2, "torch", 100)


@parametrize_layouts("emulated", "emulated_multi_host", "cuda_ipc", "nccl", "mixed")
def test_random_programs_on_gpus_match_program_order(layout):
    run_job(run_random_programs, 2 if layout == "nccl" else 3, "hetu", 25, layout=layout)


@pytest.mark.gpu
@pytest.mark.parametrize("queue_count", ["1", "2"])
def test_random_programs_need_no_hardware_queue_for_each_stream(queue_count):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": queue_count}
    run_job(run_random_programs, 3, "hetu", 25, layout="cuda_ipc", env=env)


@skip_without_modules("cupy", "torch")
@pytest.mark.parametrize("backend", ["torch", "cupy"])
@parametrize_layouts("cuda_ipc", "nccl")
def test_random_programs_on_gpu_views_match_program_order(layout, backend):
    run_job(run_random_programs, 2, backend, 25, layout=layout)


def run_until_failure(rank, size, fault, first_seed):
    """A rank is killed, or aborts, with requests pending. The programs before that are checked."""
    rng = np.random.default_rng(first_seed)
    for seed in range(first_seed, first_seed + (30 if fault == "abort" else 10), 10):
        comms = [ranks.create_group(), ranks.create_group()]
        victim, failing_seed = int(rng.integers(size)), seed + int(rng.integers(5))

        def inject_fault(comms=comms):
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            for comm in comms:
                comm.abort()

        for earlier_seed in range(seed, failing_seed):
            run_random_program(comms, "numpy", earlier_seed, True)
        # The first barrier can already fail on a rank that is slow to leave it.
        with pytest.raises(hetu_runtime.PeerError, match=f"rank {victim} has (died|aborted)"):
            comms[0].barrier()
            run_random_program(
                comms, "numpy", failing_seed, True, inject_fault if rank == victim else None
            )
            comms[0].barrier(async_op=True).wait()
        for comm in comms:
            with contextlib.suppress(hetu_runtime.PeerError):
                comm.stop()


@pytest.mark.parametrize("seed", [0, 100])
def test_killed_rank_fails_random_programs(seed):
    with Job(run_until_failure, 3, "kill", seed, launcher="manual") as job:
        statuses = job.wait()
    assert job.output.count("<finished>") == 2 and statuses.count(0) == 2, job.output


def test_abort_fails_random_programs():
    run_job(run_until_failure, 3, "abort", 200)
