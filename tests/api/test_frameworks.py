"""Real CuPy arrays and PyTorch tensors, with their current streams."""

import sys
import time

import numpy as np
import pytest

from support import ranks
from support.job import run_job
from support.layouts import parametrize_layouts
from support.paths import PYTHON_DIRECTORY, ROOT
from support.process import find_free_port, run_command
from support.requirements import skip_without_modules

pytestmark = [pytest.mark.gpu, skip_without_modules("cupy", "torch")]


def check_cupyx_cases(rank, size):
    """The dense cases of cupyx.distributed's tests, with only the import changed."""
    import cupy
    from cupy.testing import assert_array_equal

    from hetu_runtime.distributed import init_process_group

    port = ranks.config["port"]
    comm = init_process_group(size, rank, port=port, use_mpi=not port)
    for dtype in "bBhHiIlLqQefdFD":
        unit = 1 + 1j if dtype in "FD" else 1
        all_inputs = (np.arange(size * size * 6).reshape(size, size, 6) * unit).astype(dtype)
        local_input, peer = cupy.asarray(all_inputs[rank]), 1 - rank

        def run_call(call, shape, *arguments, source=local_input):
            target = cupy.zeros(shape, source.dtype)
            call(source, target, *arguments)
            return target

        assert_array_equal(run_call(comm.all_reduce, local_input.shape), all_inputs.sum(0))
        assert_array_equal(run_call(comm.reduce_scatter, 6, 6), all_inputs.sum(0)[rank])
        assert_array_equal(run_call(comm.all_gather, local_input.shape, 6), all_inputs[:, 0])
        assert_array_equal(run_call(comm.all_to_all, local_input.shape), all_inputs[:, rank])
        for root in range(size):
            array, is_root = local_input.copy(), rank == root
            comm.broadcast(array, root)
            assert_array_equal(array, all_inputs[root])
            assert_array_equal(
                run_call(comm.reduce, local_input.shape, root), all_inputs.sum(0) * is_root
            )
            assert_array_equal(run_call(comm.scatter, 6, root), all_inputs[root, rank])
            assert_array_equal(run_call(comm.gather, all_inputs.shape, root), all_inputs * is_root)
            (comm.send if is_root else comm.recv)(array := local_input.copy(), peer)
            assert_array_equal(array, all_inputs[root])
        for other_rank in range(size):
            assert_array_equal(
                run_call(comm.send_recv, local_input.shape, other_rank), all_inputs[other_rank]
            )
    comm.barrier()
    start = time.monotonic()
    time.sleep(0.3 * rank)
    comm.barrier()
    assert time.monotonic() - start > 0.2


@pytest.mark.parametrize("launcher", ["manual", "mpi"])
@parametrize_layouts("cuda_ipc", "nccl")
def test_cupyx_distributed_dense_cases_pass(layout, launcher):
    run_job(check_cupyx_cases, 2, layout=layout, launcher=launcher)


def check_cupy_streams_and_allocators(rank, size):
    import cupy

    comm = ranks.create_group()
    code = (
        'extern "C" __global__ void delay() { for (int i = 0; i < 50; i++) __nanosleep(1000000); }'
    )
    delay = cupy.RawKernel(code, "delay")
    allocators = [
        cupy.cuda.MemoryPool().malloc,
        cupy.cuda.malloc_async,
        cupy.cuda.malloc_managed,
        None,
    ]
    for step, allocator in enumerate(allocators + allocators[-1:] * 3):
        with cupy.cuda.using_allocator(allocator), cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.zeros((300, 400), cupy.float32)
            delay((1,), (1,), ())
            array += rank + step
            comm.all_reduce(array, array)
            comm.all_reduce(array[:, ::2], array[:, 1::2], "sum", stream)
            total = sum(range(size)) + step * size
            assert array[-1, -2:].get().tolist() == [total, total * size]
    stream.use()
    comm.all_reduce(array[:, ::2], array[:, 1::2])
    assert cupy.cuda.get_current_stream() is stream


@parametrize_layouts("cuda_ipc", "nccl")
def test_cupy_streams_views_and_allocators_are_supported(layout):
    run_job(check_cupy_streams_and_allocators, 2, layout=layout)


def check_torch_tensors(rank, size):
    import torch

    torch.cuda.set_device(0)
    comm = ranks.create_group(device=None)
    for device in ("cpu", "cuda"):
        for dtype in (torch.bfloat16, torch.float32, torch.int16, torch.complex64):
            with torch.cuda.stream(torch.cuda.Stream()):
                base = torch.arange(12, device=device).reshape(3, 4).to(dtype)
                torch.cuda._sleep(20_000_000)
                source, target = base + rank, torch.zeros(4, 3, dtype=dtype, device=device)
                comm.all_reduce(source, target.T)
                assert torch.equal(target.T, base * size + 1)
        weight = torch.full((5,), 1j, device=device, requires_grad=True)
        comm.all_reduce([weight.conj()], [weight], "sum")
        assert weight.tolist() == [-2j] * 5


@parametrize_layouts("cuda_ipc", "nccl")
def test_torch_dtypes_views_and_streams_are_supported(layout):
    run_job(check_torch_tensors, 2, layout=layout)


def test_training_example_runs_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address_options = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    env = {"PYTHONPATH": str(PYTHON_DIRECTORY)}
    status, output = run_command(
        [*launcher, *address_options, ROOT / "examples/data_parallel.py"], env
    )
    assert status == 0 and output.count("step 0 ") == 1, output
