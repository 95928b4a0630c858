"""A missing, outdated or invalid library or setting is reported with its cause."""

from ctypes import byref

import pytest

from support import abi, ranks
from support.job import run_expecting_failure, run_job
from support.mpirun import resolve_implementation
from support.process import compile_library


def initialize_mpi(rank, size):
    abi.mpi.getMPICommSize(byref(abi.get_world_comm()), byref(abi.c_int()))


@pytest.mark.parametrize(
    ("env", "fragments"),
    [
        ({"HETU_MPI_LIB": "/no/libmpi.so"}, ["cannot load Open MPI", "/no/libmpi.so", "install"]),
        ({"HETU_MPI_LIB": "libm.so.6"}, ["Open MPI lacks MPI_Init_thread", "HETU_MPI_LIB"]),
        ({"HETU_TIMEOUT": "soon"}, ["HETU_TIMEOUT=soon is not valid", "number of seconds"]),
        ({"HETU_LOG": "loud"}, ["HETU_LOG=loud is not valid", "info"]),
    ],
)
def test_invalid_mpi_or_setting_fails_instead_of_running_a_single_rank(env, fragments):
    output = run_expecting_failure(initialize_mpi, 2, launcher="openmpi4", env=env)
    assert all(fragment in output for fragment in fragments) and "<finished>" not in output, output


def test_mpi_that_does_not_match_the_launcher_is_reported():
    missing_peers = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    resolve_implementation("openmpi4")
    output = run_expecting_failure(initialize_mpi, 1, launcher="manual", env=missing_peers)
    assert "the launcher started 2 ranks but MPI sees 1" in output


def reduce_on_gpu(rank, size):
    comm, array = ranks.create_group(device=rank), abi.create_floats([1], rank)
    comm.all_reduce(array, array, "max")
    comm.synchronize()


def test_old_driver_is_reported(tmp_path):
    source = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"
    path = str(compile_library(source, tmp_path / "libcuda.so.1"))
    output = run_expecting_failure(
        reduce_on_gpu, 1, env={"HETU_CUDA_LIB": path, "LD_LIBRARY_PATH": str(tmp_path)}
    )
    assert "the driver is for CUDA 11.4; install an NVIDIA driver for CUDA 12" in output


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "variable", "path", "expected"),
    [
        ("nccl", "HETU_NCCL_LIB", "/no/libnccl.so", "cannot load NCCL (tried /no/libnccl.so"),
        ("nccl", "HETU_NCCL_LIB", "libm.so.6", "NCCL lacks ncclGetVersion"),
        (
            "cuda_ipc",
            "HETU_NVRTC_LIB",
            "/no/libnvrtc.so",
            "cannot load NVRTC (tried /no/libnvrtc.so",
        ),
    ],
)
def test_missing_gpu_library_is_reported_with_an_install_hint(layout, variable, path, expected):
    output = run_expecting_failure(reduce_on_gpu, 2, layout=layout, env={variable: path})
    assert expected in output and "pip install nvidia-" in output, output


@pytest.mark.gpu
def test_corrupt_kernel_cache_entry_is_replaced(tmp_path):
    run_job(reduce_on_gpu, 2, layout="cuda_ipc", env={"HETU_CACHE_DIR": str(tmp_path)})
    kernels = list(tmp_path.iterdir())
    for kernel in kernels:
        kernel.write_bytes(kernel.read_bytes()[:500])
    run_job(reduce_on_gpu, 2, layout="cuda_ipc", env={"HETU_CACHE_DIR": str(tmp_path)})
    assert min(kernel.stat().st_size for kernel in kernels) > 500
