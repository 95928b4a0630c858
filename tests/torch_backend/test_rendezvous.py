"""The backend finds its ranks through the store of each of PyTorch's init methods."""

import os
from datetime import timedelta

import pytest

from support.job import Job, run_job
from support.paths import PYTHON_DIRECTORY, ROOT
from support.process import find_free_port, run_command
from support.pytorch import find_interpreter, parametrize_torch_versions

pytestmark = parametrize_torch_versions
#: Rank 1 exits after the first rendezvous of the first attempt, and leaves its keys in the store.
RESTARTED_PROGRAM = """
import os, torch, torch.distributed as dist
dist.init_process_group("hetu")
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if (attempt, dist.get_rank()) == (0, 1):
    os._exit(3)
dist.all_reduce(total := torch.ones(1))
os.write(1, f"attempt {attempt}: total {total.item()}\\n".encode())
"""


def use_each_init_method(rank, size, port, directory, job_index):
    import torch
    import torch.distributed as dist

    shared_store = dist.FileStore(os.path.join(directory, "store"), size)
    for index, options in enumerate(
        [
            {},
            {"init_method": f"tcp://127.0.0.1:{port}"},
            {"init_method": f"file://{directory}/file"},
            {"store": shared_store},
            {"store": shared_store},
        ]
    ):
        dist.init_process_group("hetu", rank=rank, world_size=size, **options)
        for group in (None, dist.new_group()):
            dist.all_reduce(tensor := torch.tensor([index, job_index]), group=group)
            assert tensor.tolist() == [index * size, job_index * size]
        dist.destroy_process_group()


def test_concurrent_jobs_use_each_init_method(torch_version, tmp_path_factory):
    def start_job(index):
        arguments = find_free_port(), str(tmp_path_factory.mktemp("job")), index
        return Job(use_each_init_method, 2, *arguments, torch_version=torch_version)

    with start_job(1) as first, start_job(2) as second:
        assert first.wait() + second.wait() == [0] * 4, first.output + second.output


def wait_for_missing_rank(rank, size):
    import torch.distributed as dist

    timeout = timedelta(seconds=0.5)
    with pytest.raises(dist.DistStoreError, match=r"the timeout expired.* rank 1"):
        dist.init_process_group(
            "hetu", store=dist.HashStore(), rank=0, world_size=2, timeout=timeout
        )
    assert not dist.is_initialized()


def test_a_missing_rank_is_named(torch_version):
    run_job(wait_for_missing_rank, 1, torch_version=torch_version)


def run_torchrun(torch_version, *arguments):
    command = [find_interpreter(torch_version), "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}", *arguments]
    env = {"PYTHONPATH": str(PYTHON_DIRECTORY), "CUDA_VISIBLE_DEVICES": ""}
    status, output = run_command(command, env)
    assert status == 0, output
    return output


def test_torchrun_restarts_the_job(torch_version, tmp_path):
    (program := tmp_path / "program.py").write_text(RESTARTED_PROGRAM)
    output = run_torchrun(torch_version, "--max-restarts=1", program)
    assert output.count("attempt 1: total 2.0") == 2 and "attempt 0" not in output, output


def test_example_trains_under_torchrun(torch_version):
    output = run_torchrun(torch_version, ROOT / "examples/torch_ddp.py")
    assert "2 ranks agree on the weights" in output, output
