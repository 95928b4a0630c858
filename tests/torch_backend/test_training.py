"""PyTorch's parallel training methods on the backend, compared with single-process runs."""

import importlib
import os
import time
from pathlib import Path

import pytest

from support.job import run_job
from support.layouts import parametrize_layouts
from support.process import TIMEOUT
from support.pytorch import parametrize_torch_versions
from support.ranks import print_line

#: With "gloo", a failure shows whether the scenario or the backend is at fault.
BACKEND = os.environ.get("HETU_TEST_TORCH_BACKEND", "hetu")
FAMILIES = ["ddp", "sharding", "compile"]


def run_scenarios(rank, size, family, directory):
    import torch
    import torch.distributed as dist
    from training_reference import Context

    # As in a user's program, only PyTorch tells the backend which GPU a rank has.
    device = "cuda" if os.environ.pop("HETU_GPUS", None) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(0)
        # Otherwise DeviceMesh would select the device LOCAL_RANK.
        torch.cuda.init()
    dist.init_process_group(BACKEND)
    for scenario in importlib.import_module(f"{family}_scenarios").SCENARIOS:
        start = time.monotonic()
        scenario(Context(rank, size, device, Path(directory)))
        print_line(f"rank {rank} passed {scenario.__name__} in {time.monotonic() - start:.1f} s")
    dist.destroy_process_group()


@pytest.fixture
def run_family(tmp_path):
    def run(family, size, compiler="aot_eager", torch_version="oldest", **options):
        env = {
            "TEST_COMPILER": compiler,
            "NVIDIA_TF32_OVERRIDE": "0",
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            # Skips the probes of the CPU, each of which imports PyTorch in a new process.
            "TORCHINDUCTOR_VEC_ISA_OK": "1",
        }
        options |= {"env": env, "torch_version": torch_version, "timeout": 3 * TIMEOUT}
        print(run_job(run_scenarios, size, family, str(tmp_path), **options))

    return run


@parametrize_torch_versions
@pytest.mark.parametrize("family", FAMILIES)
def test_cpu_training_matches_single_process(run_family, family, torch_version):
    run_family(family, 2 if family == "compile" else 4, torch_version=torch_version)


@pytest.mark.endurance
@parametrize_torch_versions
@pytest.mark.parametrize(("family", "size"), [("ddp", 3), ("sharding", 2), ("sharding", 8)])
def test_other_rank_counts_match_single_process(run_family, family, size, torch_version):
    run_family(family, size, torch_version=torch_version)


@pytest.mark.endurance
@parametrize_torch_versions
def test_inductor_matches_single_process(run_family, torch_version):
    run_family("compile", 2, "inductor", torch_version)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("family", [*FAMILIES, "cuda_graph"])
def test_shared_gpu_training_matches_single_process(run_family, family, size):
    run_family(family, size, "inductor" if size == 2 else "aot_eager", layout="cuda_ipc")


@parametrize_layouts("nccl", "mixed")
@pytest.mark.parametrize("family", ["ddp", "cuda_graph"])
def test_training_through_nccl_matches_single_process(run_family, family, layout):
    run_family(family, 4, layout=layout)
