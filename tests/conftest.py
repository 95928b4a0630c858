import ctypes
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.fork_server import start_torch_servers
from support.hetu_checkout import HetuCheckout, find_checkout, get_short_host_name_prefix
from support.hetu_trees import ALL_LIBRARIES, get_hetu_source
from support.paths import LIB_DIRECTORY
from support.requirements import skip_or_fail


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


@functools.cache
def get_nccl_version():
    """Returns the version of the NCCL that ranks load, such as 22809, or 0 if there is none."""
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnccl.so.2")
    path = os.environ.get("HETU_NCCL_LIB") or next(wheels, "libnccl.so.2")
    query = "import ctypes as c, sys; v = c.c_int(); "
    query += "c.CDLL(sys.argv[1]).ncclGetVersion(c.byref(v)); print(v.value)"
    return int(subprocess.run([sys.executable, "-c", query, path], capture_output=True).stdout or 0)


def pytest_configure(config):
    # The workers of pytest-xdist inherit the servers of its controller.
    if not hasattr(config, "workerinput"):
        start_torch_servers()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("shared_nccl") and get_nccl_version() < 23000:
        pytest.skip(f"needs NCCL 2.30 or later as HETU_NCCL_LIB; found {get_nccl_version()}")
    if item.get_closest_marker("full_hetu") and not find_checkout("149095d"):
        pytest.skip("needs a full Hetu checkout at 149095d as HETU_SRC")


@pytest.fixture(scope="session")
def hetu_options(tmp_path_factory):
    """Options for a `Job` that imports a copy of HETU_SRC with copies of the four libraries."""
    source = get_hetu_source() or skip_or_fail("needs HETU_SRC")
    tree = tmp_path_factory.mktemp("hetu")
    shutil.copytree(source / "python", tree / "python", copy_function=shutil.copyfile)
    (tree / "build/lib").mkdir(parents=True)
    for name in ALL_LIBRARIES:
        shutil.copy(LIB_DIRECTORY / name, tree / "build/lib")
    return {"python_path": [tree / "python"], "prefix": get_short_host_name_prefix()}


@pytest.fixture(scope="session")
def get_cached_checkout(tmp_path_factory):
    return functools.cache(lambda commit: HetuCheckout(commit, tmp_path_factory.mktemp(commit)))


@pytest.fixture
def get_checkout(get_cached_checkout, tmp_path, monkeypatch):
    """Maps a commit to its `HetuCheckout`, or skips the test. Scripts run in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    return get_cached_checkout
