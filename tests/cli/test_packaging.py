"""`pip install` and `make install`, each used from outside the checkout."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from mock_libraries import build_mock_nccl

from support.hetu_trees import copy_hetu
from support.paths import ROOT
from support.process import check_output, run_command
from support.requirements import skip_or_fail

# All builds share the checkout's compiled dependencies.
BUILD_OPTIONS = {
    "env": {"CARGO_TARGET_DIR": str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target"))},
    "timeout": 1200,
}
HEADERS = sorted(os.listdir(ROOT / "include/hetu"))
# The builds use every core, and cargo locks the target directory.
pytestmark = pytest.mark.serial


@pytest.fixture
def source(tmp_path):
    """A new git repository with a copy of the checkout's current files."""
    source = tmp_path / "source"
    listing = check_output("git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard")
    for name in filter(lambda name: (ROOT / name).is_file(), listing.split("\0")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, source / name)
    # Equal modification times prevent cargo from recompiling.
    for directory in source.rglob("*/"):
        shutil.copystat(ROOT / directory.relative_to(source), directory)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        check_output(*git, *arguments)
    return source


def run_c_example(prefix, directory):
    if not shutil.which("pkg-config"):
        skip_or_fail("needs pkg-config")
    shutil.copytree(ROOT / "examples/c", directory)
    check_output("make", "-C", directory, env={"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")})
    output = check_output(prefix / "bin/hetu-runtime", "run", "-n", 3, directory / "all_reduce")
    assert sorted(output.splitlines()) == [f"rank {rank} of 3 has 6" for rank in range(3)]
    dynamic_section = check_output("readelf", "-d", directory / "all_reduce")
    assert "[libhetu_runtime.so.0]" in dynamic_section and "lib_nccl_runtime" not in dynamic_section


PROGRAM = """
import hetu_runtime, numpy, sys
from hetu import ndarray
from hetu.communicator.mpi_comm import mpi_communicator
array = ndarray.array(numpy.ones(3), ndarray.cpu(0))
mpi_communicator().allReduce(array)
hetu_runtime.distributed.init_process_group().all_reduce(array, array)
sys.stdout.write(f"{array.asnumpy()} {hetu_runtime.__file__.startswith(sys.prefix)}\\n")
"""
HETU_PROGRAM = """
import sys
from hetu import ndarray
from hetu.communicator.mpi_comm import mpi_communicator
array = ndarray.array([1, 1, 1], ndarray.cpu(0))
mpi_communicator().allReduce(array)
sys.stdout.write(f"{array.asnumpy()}\\n")
"""


# A source distribution and a clone have new modification times, so cargo compiles them again.
@pytest.mark.parametrize(
    "method",
    ["checkout", *(pytest.param(name, marks=pytest.mark.endurance) for name in ("wheel", "git"))],
)
def test_pip_install_provides_the_package_cli_and_c_library(source, tmp_path, method):
    venv = tmp_path / "venv"
    python, command = venv / "bin/python", venv / "bin/hetu-runtime"
    pip_install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    check_output(sys.executable, "-m", "venv", venv)
    requirement = f"git+{source.as_uri()}" if method == "git" else source
    if method == "wheel":
        # `build` creates the wheel from the source distribution, which is thus checked too.
        check_output(*pip_install, "build")
        check_output(python, "-m", "build", "--outdir", tmp_path / "dist", source, **BUILD_OPTIONS)
        [requirement] = tmp_path.glob("dist/*abi3*.whl")
    check_output(*pip_install, requirement, "scipy", **BUILD_OPTIONS)
    shutil.rmtree(source)

    [site] = venv.glob("lib/python*/site-packages")
    nccl = build_mock_nccl(site / "nvidia/nccl/lib", 22101)
    report = json.loads(check_output(command, "info", "--json"))
    assert str(nccl) in [entry["path"] for entry in report["libraries"]]
    assert [path.name for path in site.glob(f"hetu_runtime-{report['version']}.*")]
    prefix = Path(report["prefix"])
    assert prefix.parent == site and sorted(os.listdir(prefix / "include/hetu")) == HEADERS
    run_c_example(prefix, tmp_path / "c")

    tree = copy_hetu(tmp_path / "Hetu")
    check_output(command, "install", tree)
    job = [command, "run", "-n", 2, python, "-W", "ignore", "-c", PROGRAM]
    assert check_output(*job, env={"PYTHONPATH": str(tree / "python")}) == "[4. 4. 4.] True\n" * 2


@pytest.mark.endurance
def test_oldest_python_runs_the_package_and_serves_an_older_one(source, tmp_path):
    oldest, hetu_python = (
        os.environ.get(name) or skip_or_fail(f"needs {name}")
        for name in ("HETU_TEST_PYTHON39", "HETU_TEST_PYTHON37")
    )
    venv = tmp_path / "venv"
    python, command = venv / "bin/python", venv / "bin/hetu-runtime"
    check_output(oldest, "-m", "venv", venv)
    check_output(python, "-m", "pip", "install", "--quiet", source, "scipy", **BUILD_OPTIONS)
    launcher = [command, "run", "-n", 2]
    program = Path(__file__).with_name("package_program.py")
    status, output = run_command([*launcher, python, program], {"HETU_GPUS": "host,host"})
    assert status and output.count("<finished>") == 2, output
    assert "PeerError" in output and "has failed with SystemExit(3)" in output

    wheels, tree = venv / "lib/python3.9/site-packages/nvidia", copy_hetu(tmp_path / "Hetu")
    wheels.mkdir()
    assert "works with Python 3.7" in check_output(
        command, "install", tree, "--python", hetu_python
    )
    assert (tree / "build/lib/hetu-runtime-nvidia").resolve() == wheels
    job = [*launcher, hetu_python, "-W", "ignore", "-c", HETU_PROGRAM]
    assert check_output(*job, env={"PYTHONPATH": str(tree / "python")}) == "[2. 2. 2.]\n" * 2


def test_make_install_is_relocatable_with_pkg_config_and_cmake(source, tmp_path):
    if not shutil.which("cmake"):
        skip_or_fail("needs cmake")
    variables = [f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt"]
    check_output("make", "-C", source, "install", *variables, **BUILD_OPTIONS)
    prefix = (tmp_path / "a stage/opt").rename(tmp_path / "moved")
    shutil.rmtree(source)
    run_c_example(prefix, tmp_path / "c")

    project = shutil.copytree(ROOT / "examples/cpp", tmp_path / "cpp")
    configure = ["cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
    check_output(*configure)
    check_output("cmake", "--build", project / "build")
    job = [prefix / "bin/hetu-runtime", "run", "-n", 3, project / "build/all_gather"]
    assert check_output(*job) == "squares: 0 1 4\n"

    cmake_lists = project / "CMakeLists.txt"
    cmake_lists.write_text(cmake_lists.read_text().replace("HetuRuntime 0.1", "HetuRuntime 99"))
    status, output = run_command(configure)
    assert status and 'version "99"' in output
