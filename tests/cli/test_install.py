"""`hetu-runtime install` and `uninstall`: backups, recovery, and Hetu version detection."""

import ctypes
import itertools
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from support.hetu_trees import (
    ALL_LIBRARIES,
    ARRAY_LIBRARY,
    COMMUNICATOR_LIBRARIES,
    MPI_NCCL_LIBRARY,
    copy_hetu,
    run_install,
    run_uninstall,
)
from support.job import Job, run_job
from support.paths import CLI, LIB_DIRECTORY
from support.process import Process, compile_library, run_command
from support.ranks import print_line

BACKUP_DIRECTORY = "hetu-runtime-originals"


@pytest.fixture
def tree(tmp_path):
    """A built Hetu tree, in which one library is a symlink and one is missing."""
    tree = copy_hetu(tmp_path / "Hetu [1]")
    (tree / "build/lib").mkdir(parents=True)
    for name in [ARRAY_LIBRARY, MPI_NCCL_LIBRARY, "libps.so"]:
        (tree / "build/lib" / name).write_text(f"the original {name}")
    (tree / "build/lib" / ARRAY_LIBRARY).chmod(0o550)
    (tree / "build/lib/lib_nccl_runtime.so").symlink_to("libps.so")
    return tree


def take_snapshot(tree):
    def get_file_state(path):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return content, status.st_mode, status.st_mtime_ns, status.st_ino

    return {path: get_file_state(path) for path in (tree / "build/lib").rglob("*")}


def list_installed_libraries(tree):
    """Returns the libraries in `tree` that are copies of those in LIB_DIRECTORY."""
    present = [name for name in ALL_LIBRARIES if (tree / "build/lib" / name).exists()]
    return [
        name
        for name in present
        if (tree / "build/lib" / name).read_bytes() == (LIB_DIRECTORY / name).read_bytes()
    ]


def edit_module(tree, module, old, new):
    path = tree / "python/hetu" / module
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_uninstall_restores_exactly_after_repeated_installs(tree):
    before = take_snapshot(tree)
    assert run_install(tree).count("the original is in") == 3
    assert "the original" not in run_install(tree)
    assert list_installed_libraries(tree) == ALL_LIBRARIES
    assert run_uninstall(tree).count("restored") == 3
    assert take_snapshot(tree) == before
    assert "no hetu-runtime library" in run_uninstall(tree)
    assert take_snapshot(tree) == before


def test_symlink_to_a_replaced_library_is_restored(tree):
    (tree / "build/lib/lib_mpi_runtime_api.so").symlink_to("lib_nccl_runtime.so")
    before = take_snapshot(tree)
    run_install(tree)
    run_uninstall(tree)
    assert take_snapshot(tree) == before


def test_documented_backup_layout_is_written_and_read(tree, tmp_path):
    run_install(tree)
    backup = tree / "build/lib" / BACKUP_DIRECTORY / ARRAY_LIBRARY
    assert backup.read_text() == f"the original {ARRAY_LIBRARY}"
    directory = tmp_path / "other/build/lib"
    (directory / BACKUP_DIRECTORY).mkdir(parents=True)
    (directory / BACKUP_DIRECTORY / ARRAY_LIBRARY).write_text("kept by an earlier release")
    (directory / ARRAY_LIBRARY).write_text(
        "an earlier release, which names c_runtime__DLArrayAlloc"
    )
    run_uninstall(tmp_path / "other")
    assert [path.read_text() for path in directory.iterdir()] == ["kept by an earlier release"]


@pytest.mark.parametrize(
    "recovery", [[run_uninstall], [run_install, run_uninstall]], ids=["uninstall", "reinstall"]
)
@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_sigkill_at_any_step_loses_no_file(tree, tmp_path, command, recovery):
    preload_library = compile_library(
        Path(__file__).with_name("kill_at_rename.c").read_text(), tmp_path / "kill_at_rename.so"
    )
    before = take_snapshot(tree)
    for step in itertools.count():
        if command == "uninstall":
            run_install(tree)
        env = {"LD_PRELOAD": str(preload_library), "KILL_AT_RENAME": str(step)}
        status, output = run_command([CLI, command, tree], env)
        for action in recovery:
            action(tree)
        assert take_snapshot(tree) == before
        if status == 0:
            break
        assert status == -signal.SIGKILL, output
    assert step >= 3


def test_concurrent_installs_are_serialized(tree):
    before = take_snapshot(tree)
    processes = [Process([CLI, "install", tree]) for _ in range(6)]
    assert [process.wait() for process in processes] == [0] * 6
    for process in processes:
        process.close()
    run_uninstall(tree)
    assert take_snapshot(tree) == before


def test_failed_copy_changes_nothing(tree, tmp_path):
    before, prefix = take_snapshot(tree), tmp_path / "incomplete"
    shutil.copytree(LIB_DIRECTORY, prefix / "lib", ignore=shutil.ignore_patterns(ARRAY_LIBRARY))
    shutil.copytree(CLI.parent, prefix / "bin")
    status, output = run_command([prefix / "bin/hetu-runtime", "install", tree])
    assert status == 1 and f"copying {prefix}/lib/{ARRAY_LIBRARY}" in output
    assert take_snapshot(tree) == before


def test_library_rebuilt_after_install_is_preserved(tree):
    library = tree / "build/lib" / ARRAY_LIBRARY
    backup_directory = tree / "build/lib" / BACKUP_DIRECTORY
    run_install(tree)
    library.write_text("built again")
    assert "which is not a hetu-runtime library" in run_uninstall(tree)
    assert library.read_text() == "built again"
    run_install(tree)
    run_uninstall(tree)
    assert library.read_text() == "built again"
    assert (backup_directory / f"{ARRAY_LIBRARY}.1").read_text() == f"the original {ARRAY_LIBRARY}"


def test_comm_only_keeps_or_restores_the_original_array_library(tree):
    for _ in range(2):
        run_install(tree, "--comm-only")
        assert list_installed_libraries(tree) == COMMUNICATOR_LIBRARIES
        assert (tree / "build/lib" / ARRAY_LIBRARY).read_text() == f"the original {ARRAY_LIBRARY}"
        run_install(tree)


def reduce_until_file_exists(rank, size, stop_path):
    from hetu.communicator.mpi_comm import mpi_communicator

    from hetu import ndarray

    comm, should_stop = mpi_communicator(), 0
    print_line("<running>")
    while not should_stop:
        array = ndarray.array([1, Path(stop_path).exists()], ndarray.cpu(0))
        comm.allReduce(array)
        count, should_stop = array.asnumpy()
        assert count == size
        time.sleep(0.005)


def test_running_job_is_unaffected(tmp_path):
    tree = copy_hetu(tmp_path)
    run_install(tree)
    with Job(reduce_until_file_exists, 2, str(tree / "stop"), python_path=[tree / "python"]) as job:
        job.wait_for_output("<running>", 2)
        run_install(tree)
        run_uninstall(tree)
        (tree / "stop").touch()
        assert job.wait() == [0], job.output


LAST_FIELD = '("stride", ctypes.POINTER(ctypes.c_int64))'


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (LAST_FIELD, LAST_FIELD + ', ("bits", ctypes.c_int)', "stride, bits"),
        ("_LIB.DLArrayFree(", "_LIB.DLArrayFree(0, ", "DLArrayFree has an argument count of 2"),
        ("_LIB.DLArrayFree(", "_LIB.Release(", "Release is not in the library"),
    ],
)
def test_changed_array_abi_installs_only_the_communicators(tree, old, new, reason):
    run_install(tree)
    edit_module(tree, "ndarray.py", old, new)
    output = run_install(tree)
    assert "communicators only" in output and reason in output
    assert list_installed_libraries(tree) == COMMUNICATOR_LIBRARIES


def test_unrelated_edits_do_not_affect_version_detection(tree):
    edit_module(tree, "ndarray.py", "_LIB.DLArrayFree(", "_LIB.DLArrayFree(  # _LIB.Old()\n  ")
    edit_module(tree, "ndarray.py", "import numpy as np", "import numpy as np, json")
    (tree / "python/hetu/.#ndarray.py").symlink_to("editor lock file")
    run_install(tree)
    assert list_installed_libraries(tree) == ALL_LIBRARIES


@pytest.mark.parametrize(
    ("module", "old", "new", "message"),
    [
        (
            "communicator/mpi_comm.py",
            "lib_mpi.MPIInit(",
            "lib_mpi.MPIInit(1",
            "MPIInit has an argument count of 1",
        ),
        ("ndarray.py", '("ndim"', '("kind", ctypes.c_int), ("ndim"', "ctx, kind, ndim"),
        ("ndarray.py", "class DLArray(", "class Other(", "is not a Hetu tree"),
    ],
)
def test_incompatible_tree_is_rejected(tree, module, old, new, message):
    before = take_snapshot(tree)
    edit_module(tree, module, old, new)
    status, output = run_command([CLI, "install", tree])
    assert status == 1 and message in output
    assert take_snapshot(tree) == before


def test_source_prefix_is_rejected_as_the_target(tmp_path):
    prefix = tmp_path / "build"
    shutil.copytree(LIB_DIRECTORY, prefix / "lib")
    shutil.copytree(CLI.parent, prefix / "bin")
    status, output = run_command([prefix / "bin/hetu-runtime", "uninstall", tmp_path])
    assert status == 1
    assert "own library directory" in output
    assert list_installed_libraries(tmp_path) == ALL_LIBRARIES


def check_host_hash(rank, size, path, modulus):
    library, comm, local_rank = ctypes.CDLL(path), ctypes.c_int64(), ctypes.c_int32()
    hashes = (ctypes.c_uint64 * size)()
    library.MPIGetComm(ctypes.byref(comm))
    library.getLocalRank(ctypes.byref(comm), size, rank, ctypes.byref(local_rank), hashes)
    digits = [5381, *socket.gethostname().encode()]
    full_hash = sum(digit * 33**power for power, digit in enumerate(reversed(digits)))
    assert (local_rank.value, list(hashes)) == (rank, [full_hash % modulus] * size)


@pytest.mark.parametrize("modulus", [2**64, 1000003])
def test_host_hash_matches_the_modulus_of_the_tree(tree, modulus):
    (tree / "python/hetu/communicator/mpi_nccl_comm.py").write_text(f"MODULUS = {modulus}\n")
    assert ("modulo 1000003" in run_install(tree)) == (modulus == 1000003)
    run_job(check_host_hash, 2, str(tree / "build/lib" / MPI_NCCL_LIBRARY), modulus)


def test_install_skips_symlink_cycles(tree):
    package = tree / "python/hetu"
    for name in "a", "b":
        (package / name).mkdir()
        (package / name / "parent").symlink_to("..")
        (package / name / "root").symlink_to(tree)
        (package / name / "self").symlink_to("self")
    (package / "a/sibling").symlink_to("../b")
    (package / "b/sibling").symlink_to("../a")
    (tree / "outside_the_package.py").write_text("lib_mpi.NewCall()")
    run_install(tree)
    assert list_installed_libraries(tree) == ALL_LIBRARIES


def test_install_reads_symlinked_directories(tree, tmp_path):
    communicator = tree / "python/hetu/communicator"
    communicator.symlink_to(communicator.rename(tmp_path / "communicator"))
    (tree / "python/hetu/alias").symlink_to(tmp_path / "communicator")
    (communicator / "package").symlink_to(tree / "python/hetu")
    with (communicator / "mpi_nccl_comm.py").open("a") as module:
        module.write("\nMODULUS = 1000003\n")
    assert "modulo 1000003" in run_install(tree)
    (communicator / "extra.py").write_text("lib_mpi.NewCall()")
    status, output = run_command([CLI, "install", tree])
    assert status == 1 and "extra.py:1: NewCall is not in the library" in output


def test_absent_parameter_server_library_is_reported(tree):
    assert "libps.so is absent" not in run_install(tree)
    (tree / "build/lib/libps.so").unlink()
    assert "libps.so is absent: only the parameter server needs it" in run_install(tree)


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("from . import stream; print('output')", "works with {python}"),
        ("\nimport absent", "fails with {python}: python/hetu/__init__.py:2: ModuleNotFoundError"),
        ("from collections import Iterable", "this tree needs Python 3.9 or older"),
        ("if True\n", "SyntaxError: expected ':' (__init__.py, line 1)"),
        ("import os; os.kill(os.getpid(), 9)", "fails with {python}: signal: 9"),
    ],
)
def test_import_is_checked_without_changing_the_tree(tree, source, outcome):
    (tree / "python/hetu/__init__.py").write_text(source)
    files = set((tree / "python").rglob("*"))
    python = f"Python {sys.version.split()[0]} ({sys.executable})"
    assert outcome.format(python=python) in run_install(tree, "--python", sys.executable)
    assert set((tree / "python").rglob("*")) == files


def test_missing_interpreter_does_not_prevent_the_install(tree):
    assert "`import hetu` was not checked" in run_install(tree, "--python", tree / "absent")
    assert list_installed_libraries(tree) == ALL_LIBRARIES
