"""The two versions of PyTorch that the torch.distributed backend is tested with."""

import os
import sys

import pytest

from support.process import find_free_port
from support.requirements import require_module, skip_or_fail

INTERPRETERS = {"oldest": sys.executable, "newest": os.environ.get("HETU_TEST_NEWEST_TORCH", "")}

#: Repeats a test for each `torch_version` of `Job`.
parametrize_torch_versions = pytest.mark.parametrize("torch_version", INTERPRETERS)


def find_interpreter(torch_version):
    """Returns the path of the Python that has `torch_version`, or calls `skip_or_fail`."""
    if torch_version == "oldest":
        require_module("torch")
    elif not os.path.exists(INTERPRETERS[torch_version]):
        skip_or_fail("needs a Python with the newest PyTorch as HETU_TEST_NEWEST_TORCH")
    return INTERPRETERS[torch_version]


def get_torchrun_environments(size):
    """Returns each rank's variables for the env:// rendezvous of a job on one host."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    common |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
