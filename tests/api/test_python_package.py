"""The Python package: rendezvous, argument validation, views and errors."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetu_runtime
from hetu_runtime.distributed import init_process_group
from support import ranks
from support.job import run_job
from support.layouts import parametrize_layouts
from support.mpirun import MPI_IMPLEMENTATIONS
from support.paths import CLI, PYTHON_DIRECTORY, ROOT
from support.process import find_free_port, run_command


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((1, 0), {"backend": "mpi"}),
        ((0, 0), {}),
        ((-1, 0), {}),
        ((2, -1), {}),
        ((2, 3), {}),
        ((2,), {}),
        ((2, 0), {"port": 70_000}),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, options):
    with pytest.raises(ValueError):
        init_process_group(*arguments, **options)


def check_rank_sum(comm):
    array = np.array([comm.rank])
    comm.all_reduce(array, array)
    assert array == sum(range(comm.size))


def check_detected_rank(rank, size):
    with init_process_group() as comm:
        assert (comm.rank, comm.size) == (rank, size)
        check_rank_sum(comm)


@pytest.mark.parametrize("launcher", ["builtin", *MPI_IMPLEMENTATIONS])
def test_rank_is_detected_under_each_launcher(launcher):
    run_job(check_detected_rank, 3, launcher=launcher, use_exec=True)


@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "slurm_with_pmix"])
def test_rank_is_detected_from_launcher_variables(launcher):
    port = find_free_port()
    variables = {
        "torchrun": f"RANK=# WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={port - 1}",
        "slurm": f"SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=n1 HETU_PORT={port}",
    }[launcher.split("_")[0]] + " PMIX_RANK=# HETU_MPI_LIB=/no/libmpi.so" * ("pmix" in launcher)
    rank_env = {
        rank: dict(pair.split("=") for pair in variables.replace("#", str(rank)).split())
        for rank in range(3)
    }
    run_job(check_detected_rank, 3, launcher="manual", rank_env=rank_env, use_exec=True)


def test_slurm_batch_script_is_a_single_rank():
    env = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    run_job(check_detected_rank, 1, launcher="manual", env=env, use_exec=True)


def reverse_mpi_ranks(rank, size):
    comm = init_process_group(size, size - 1 - rank, use_mpi=True)
    gathered = np.zeros(size, int)
    comm.all_gather(np.array([rank]), gathered, 1)
    assert gathered.tolist() == list(range(size))[::-1]
    with pytest.raises(ValueError, match="claim these"):
        init_process_group(size, 0, use_mpi=True)


def test_use_mpi_keeps_the_given_rank():
    run_job(reverse_mpi_ranks, 3, launcher="mpi")


def create_groups_repeatedly(rank, size):
    for _ in range(5):
        check_rank_sum(init_process_group(size, rank))


def test_consecutive_groups_reuse_one_port():
    env = {"CUPYX_DISTRIBUTED_PORT": f" {find_free_port()} "}
    run_job(create_groups_repeatedly, 3, launcher="manual", env=env)
    run_job(create_groups_repeatedly, 3)


def run_ranks_as_threads(rank, size, port):
    results = []

    def run_rank(rank):
        comm, array = init_process_group(3, rank, port=port), hetu_runtime.empty(5000)
        array[:] = rank
        comm.all_reduce(array, array)
        results.append(array[-1])

    threads = [threading.Thread(target=run_rank, args=[rank]) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [3, 3, 3]


def test_ranks_may_be_threads():
    run_job(run_ranks_as_threads, 1, find_free_port())


def check_views(rank, size):
    comm, base = ranks.create_group(), np.arange(240.0).reshape(6, 40)
    target = np.zeros((20, 6))
    comm.all_reduce(base[::-1, ::2], target.T, op=" Sum")
    assert_array_equal(target.T, base[::-1, ::2] * size)
    fortran = np.asfortranarray(base) if rank else base.copy()
    comm.all_reduce(fortran, fortran, "avg")
    assert_array_equal(fortran, base)
    comm.broadcast(np.broadcast_to(7.0, (20,)) if rank == 0 else target[:, 1])
    assert rank == 0 or (target[:, 1] == 7).all()
    scalar, longer = np.array(1.5), np.full(4 * size + 1, -1.0)
    comm.all_reduce(scalar, scalar)
    comm.all_gather(base[0] + rank, longer[::-1], 4)
    assert (scalar, longer[0], longer[1]) == (1.5 * size, -1, 3 + size - 1)
    total = None if rank else base * 0
    comm.reduce(base, total)
    assert rank or (total == base * size).all()
    with comm.group():
        comm.send(base[:, 0] + rank, 1 - rank)
        comm.recv(target[0, ::-1], 1 - rank)
    assert_array_equal(target[0, ::-1], base[:, 0] + 1 - rank)
    large = np.arange(60_000.0)
    comm.all_reduce(large[::3], large[1::3])
    assert_array_equal(
        large.reshape(-1, 3).T, np.arange(0, 60_000, 3) * [[1], [size], [1]] + [[0], [0], [2]]
    )
    shifted = np.arange(5001.0)
    comm.all_reduce(shifted[:-1], shifted[1:])
    assert_array_equal(shifted[1:], np.arange(5000.0) * size)


def test_strided_and_overlapping_views_are_supported():
    run_job(check_views, 2)


def make_invalid_calls(rank, size):
    comm, array = ranks.create_group(), np.ones(4, np.float32)
    read_only = np.broadcast_to(array, (4,))
    complex_array, flags = array.astype("F"), array.astype(bool)
    for error, pattern, call in [
        (RuntimeError, "Unknown op", lambda: comm.all_reduce(array, array, "median")),
        (ValueError, "not defined", lambda: comm.all_reduce(complex_array, complex_array, "max")),
        (ValueError, "avg is not defined", lambda: comm.all_reduce(flags, flags, "avg")),
        (TypeError, "byte order", lambda: comm.all_reduce(*[array.astype(">f4")] * 2)),
        (TypeError, "Python objects", lambda: comm.send(array.astype(object), 0)),
        (TypeError, "float32 and another int32", lambda: comm.all_reduce(array, array.view("i"))),
        (TypeError, "expected an array", lambda: comm.broadcast([1, 2])),
        (TypeError, "expected an array", lambda: comm.send_recv(array, None, 0)),
        (ValueError, "has 3 elements", lambda: comm.all_reduce(array, array[:3])),
        (ValueError, "read-only", lambda: comm.all_reduce(array, read_only)),
        (ValueError, "root 2", lambda: comm.reduce(array, array, 2)),
        (ValueError, "root", lambda: comm.broadcast(array, -1)),
        (ValueError, "peer 2", lambda: comm.recv(array, 2)),
        (ValueError, "count 3 needs", lambda: comm.all_gather(array, array, 3)),
        (ValueError, "count -1 needs", lambda: comm.reduce_scatter(array, array, -1)),
        (ValueError, "does not split", lambda: comm.all_to_all_uneven(array, array, [4], [2, 2])),
        (RuntimeError, "first dimension", lambda: comm.all_to_all(array, array)),
        (RuntimeError, "first dimension", lambda: comm.scatter(array, array[:2], rank)),
        (ValueError, "negative", lambda: hetu_runtime.empty((2, -1))),
        (MemoryError, "available", lambda: hetu_runtime.empty(2**48)),
    ]:
        with pytest.raises(error, match=pattern):
            call()
    with pytest.raises(KeyError), comm.group():
        comm.all_reduce(array, array)
        raise KeyError
    assert (array == 1).all()
    check_rank_sum(comm)
    comm.stop()
    with pytest.raises(ValueError):
        comm.barrier()


def test_invalid_call_raises_and_leaves_the_group_usable():
    run_job(make_invalid_calls, 2)


def check_hetu_arrays(rank, size):
    from hetu import ndarray, stream

    # The first call that needs the GPU initializes it.
    comm = ranks.create_group(device=None, backend="host")
    ctx = ndarray.gpu(rank) if ranks.uses_gpu() else ndarray.cpu(0)
    stream_handle = stream.create_stream_handle(ctx) if ranks.uses_gpu() else None
    row, view = ndarray.array(np.arange(4) + rank, ctx), ndarray.NDArray(None)
    row.broadcast_to((3, 4), view)
    total = ndarray.empty((3, 4), ctx)
    comm.all_reduce(view, total, stream=stream_handle)
    assert_array_equal(total.asnumpy(), [[1, 3, 5, 7]] * 3)


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_hetu_arrays_and_streams_are_supported(hetu_options, layout):
    run_job(check_hetu_arrays, 2, layout=layout, **hetu_options)


def test_training_example_matches_a_single_process(tmp_path):
    def train_model(size):
        output_path = tmp_path / f"{size}.npy"
        script = [sys.executable, ROOT / "examples/data_parallel.py", "--save", output_path]
        status, output = run_command(
            [CLI, "run", "-n", size, *script], {"PYTHONPATH": str(PYTHON_DIRECTORY)}
        )
        assert status == 0, output
        losses = [float(line.split()[-1]) for line in output.splitlines()]
        assert losses[-1] < losses[0] / 5
        return np.load(output_path)

    np.testing.assert_allclose(train_model(3), train_model(1), rtol=1e-9, atol=1e-12)


def test_all_reduce_example_verifies_its_results():
    script = [sys.executable, ROOT / "examples/all_reduce.py", ROOT / "build/lib"]
    output = subprocess.check_output([CLI, "run", "-n", "2", *script], text=True)
    assert output.count(" ok\n") == 6
