"""Installing the package registers the backend, and changes nothing else."""

import pytest

from support.job import run_job
from support.paths import PYTHON_DIRECTORY
from support.process import run_command
from support.pytorch import find_interpreter, parametrize_torch_versions

pytestmark = parametrize_torch_versions
GLOO_ENV = {"GLOO_SOCKET_IFNAME": "lo"}
IMPORT_PROGRAM = """
import sys, torch
assert [name for name in sys.modules if "hetu" in name] == ["_hetu_runtime_torch"]
assert torch.distributed.is_backend_available("hetu")
torch.distributed.init_process_group(
    "cpu:gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
assert torch.distributed.group.WORLD.name() == "gloo"
"""


def test_importing_torch_registers_the_backend_without_loading_the_package(torch_version):
    command = [find_interpreter(torch_version), "-c", IMPORT_PROGRAM]
    status, output = run_command(command, {"PYTHONPATH": str(PYTHON_DIRECTORY), **GLOO_ENV})
    assert status == 0, output


def use_gloo_and_hetu(rank, size):
    import torch
    import torch.distributed as dist
    from torch.distributed import monitored_barrier

    globals()["monitored_barrier"] = monitored_barrier
    dist.init_process_group("cpu:gloo")
    names = ["gloo", "hetu", "HETU", "cpu:hetu", "cpu:gloo,cuda:hetu"]
    groups = [dist.new_group(backend=name) for name in names]
    for group in groups:
        dist.all_reduce(tensor := torch.ones(1), group=group)
        assert tensor == size
    for group in groups[:2]:
        globals()["monitored_barrier"](group)
    with pytest.raises(ValueError, match="p2p_op_list"):
        dist.batch_isend_irecv([None])
    dist.destroy_process_group()


def test_the_backend_coexists_with_gloo(torch_version):
    run_job(use_gloo_and_hetu, 2, torch_version=torch_version, env=GLOO_ENV)


def initialize_with_old_version(rank, size):
    import torch

    torch.__version__ = type(torch.__version__)("2.9.1+cpu")
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.11 or later, not 2\.9\.1"):
        torch.distributed.init_process_group("hetu")


def test_an_unsupported_pytorch_is_reported(torch_version):
    run_job(initialize_with_old_version, 1, torch_version=torch_version)
