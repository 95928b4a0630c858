"""Runs a function of a test module on each rank of a multi-process job."""

import inspect
import json
import os
import subprocess
import sys

import pytest

from support import fork_server
from support.layouts import get_layout
from support.mpirun import find_mpi_library, get_mpirun_command
from support.paths import CLI, PYTHON_DIRECTORY, ROOT
from support.process import TIMEOUT, Process, find_free_port, wait_for_combined_output
from support.pytorch import find_interpreter, get_torchrun_environments


class Job:
    """Calls `body(rank, size, *arguments)` on each rank. `arguments` are passed as JSON.

    `launcher` is "builtin" (`hetu-runtime run`), "manual" (one process for each rank), "mpi" (any
    implementation) or one of MPI_IMPLEMENTATIONS. `prefix` precedes the launcher's command.
    `rank_env` maps ranks to additional variables, and `python_path` extends PYTHONPATH.

    By default the launcher starts proxies, whose ranks are forked from `fork_server`. With
    `use_exec`, a `prefix` or HETU_TEST_WRAPPER it starts the ranks themselves. Tests of launcher
    detection need that, and so do tests that inspect or signal `processes`.

    With `torch_version` ("oldest" or "newest") the ranks have that PyTorch, and the variables that
    torchrun sets. The default launcher is then "manual". Only a GPU layout makes CUDA visible.
    """

    def __init__(
        self,
        body,
        size,
        *arguments,
        launcher=None,
        layout="host",
        env=(),
        rank_env=(),
        prefix=(),
        python_path=(),
        use_exec=False,
        torch_version=None,
    ):
        placement = get_layout(layout)
        interpreter, torchrun_environments = sys.executable, [{}] * size
        if torch_version:
            interpreter = find_interpreter(torch_version)
            torchrun_environments = get_torchrun_environments(size)
            launcher = launcher or "manual"
            if placement.gpu == "0":
                use_exec = True
            else:
                env = {"CUDA_VISIBLE_DEVICES": "", **dict(env)}
        launcher = launcher or ("mpi" if placement.needs_mpi else "builtin")
        config = {
            "file": inspect.getfile(body),
            "body": body.__name__,
            "arguments": arguments,
            "environments": [
                torchrun_environments[rank]
                | placement.get_environment(rank, size)
                | dict(rank_env).get(rank, {})
                for rank in range(size)
            ],
            "layout": layout,
            "port": find_free_port() if launcher == "manual" else None,
        }
        search_path = [PYTHON_DIRECTORY, *python_path, ROOT / "tests"]
        env = {"PYTHONPATH": os.pathsep.join(map(str, search_path)), **dict(env)}
        wrapper = os.environ.get("HETU_TEST_WRAPPER", "").split()
        # The dynamic loader reads its variables only at exec.
        if use_exec or wrapper or prefix or any(name.startswith("LD_") for name in env):
            program = [*wrapper, interpreter, "-P", ROOT / "tests/support/ranks.py"]
        else:
            program = fork_server.get_proxy_command(torch_version)
            # A forked rank is not a descendant of mpirun, so it cannot locate mpirun's library.
            if launcher not in ("builtin", "manual") and (
                library_path := find_mpi_library(launcher)
            ):
                env.setdefault("HETU_MPI_LIB", os.environ.get("HETU_MPI_LIB", library_path))
        program = [*program, json.dumps(config)]

        if launcher == "manual":
            launches = [(program, env | {"TEST_RANK": str(rank)}) for rank in range(size)]
        else:
            launches = [([*get_launcher_command(launcher, size), *program], env)]
        self.processes = [Process([*prefix, *command], env) for command, env in launches]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.close()

    @property
    def output(self):
        return "".join(process.output for process in self.processes)

    def wait_for_output(self, text, count=1, timeout=TIMEOUT):
        wait_for_combined_output(self.processes, text, count, timeout)

    def wait(self, timeout=TIMEOUT):
        """Returns the exit statuses of `processes`."""
        try:
            return [process.wait(timeout) for process in self.processes]
        except subprocess.TimeoutExpired:
            pytest.fail(f"the job timed out after {timeout} s:\n{self.output}", pytrace=False)


def get_launcher_command(launcher, size):
    return [CLI, "run", "-n", size] if launcher == "builtin" else get_mpirun_command(launcher, size)


def run_job(body, size, *arguments, timeout=TIMEOUT, **options):
    """Runs a job that must succeed on every rank, and returns its output."""
    with Job(body, size, *arguments, **options) as job:
        statuses = job.wait(timeout)
    assert not any(statuses) and job.output.count("<finished>") == size, job.output
    assert "Exception ignored" not in job.output, job.output
    return job.output


def run_expecting_failure(body, size, *arguments, **options):
    """Runs a job that must fail, and returns its output."""
    with Job(body, size, *arguments, **options) as job:
        statuses = job.wait()
    assert any(statuses), job.output
    return job.output
