"""Runs scripts against an unchanged copy of a full Hetu checkout."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.hetu_trees import get_hetu_source, run_install
from support.mpirun import get_mpirun_command, get_mpirun_path
from support.paths import ROOT
from support.process import TIMEOUT, Process

SOURCE_VARIABLES = {
    "149095d": "HETU_SRC",
    "15209eb": "HETU_PIPELINE_SRC",
    "6a501c9": "HETU_MOE_SRC",
    "a1cb1bc": "HETU_LATER_SRC",
}
SCRIPTS = ROOT / "tests/ops/scripts"
COPIED_DIRECTORIES = ["bin", "python", "tests", "examples", "tools/EmbeddingMemoryCompression"]
#: Before a90db0f, Hetu's Python cannot look up a longer host name, with any library.
MAX_HOST_NAME_LENGTH = 10
LOCALHOST_PREFIX = ["unshare", "--uts", "--map-root-user"]
LOCALHOST_PREFIX += ["sh", "-c", 'hostname localhost && exec "$@"', "-"]


def get_short_host_name_prefix():
    """Returns the command prefix that gives a job a host name that Hetu can look up."""
    return LOCALHOST_PREFIX * (len(socket.gethostname()) > MAX_HOST_NAME_LENGTH)


def find_checkout(commit):
    """Returns the full checkout of `commit` that the environment names, or None."""
    source = get_hetu_source(SOURCE_VARIABLES[commit])
    return source if source and (source / "python/hetu/gpu_ops").is_dir() else None


def run_with_timeout(command, env, timeout):
    """Returns the exit status and the output, also if the timeout terminated `command`."""
    with contextlib.closing(Process(command, env)) as process:
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None, f"{process.output}\ntimed out after {timeout} s"
    return process.returncode, process.output


class HetuCheckout:
    """A copy of `commit` in `path`, with the libraries installed."""

    def __init__(self, commit, path):
        source = find_checkout(commit)
        if source is None:
            pytest.skip(f"needs a full Hetu checkout at {commit} as {SOURCE_VARIABLES[commit]}")
        self.path = path
        for name in COPIED_DIRECTORIES:
            if (source / name).is_dir():
                shutil.copytree(source / name, path / name)
        run_install(path)
        python_path = [path / "python", SCRIPTS / "site", os.environ.get("PYTHONPATH")]
        self.env = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, python_path))),
            "HETU_GPUS": ",".join("0" * 8),
        }

    def run_python(self, *arguments, rank_count=None, env=(), timeout=TIMEOUT):
        """Runs Python with 8 logical GPUs on GPU 0. Returns the exit status and the output."""
        command = [sys.executable, *arguments]
        if rank_count:
            launcher = get_mpirun_command("mpi", rank_count)
            command = [*get_short_host_name_prefix(), *launcher, *command]
        return run_with_timeout(command, self.env | dict(env), timeout)

    def check_output(self, *arguments, **options):
        """Like `run_python`, but asserts exit status 0, and prints and returns the output."""
        status, output = self.run_python(*arguments, **options)
        print(output)
        assert status == 0
        return output

    def run_heturun(self, worker_count, *arguments):
        """Runs Python under heturun, which does not report its workers' exit status."""
        directories = Path(sys.executable).parent, get_mpirun_path("openmpi4").parent
        env = self.env | {
            "PATH": os.pathsep.join([*map(str, directories), os.environ["PATH"]]),
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        }
        # heturun resolves the host name, which must not need DNS.
        is_listed = socket.gethostname() in Path("/etc/hosts").read_text().split()
        command = [*LOCALHOST_PREFIX * (not is_listed), "bash", self.path / "bin/heturun"]
        command += ["-w", worker_count, sys.executable, *arguments]
        print(run_with_timeout(command, env, TIMEOUT)[1])
