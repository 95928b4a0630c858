"""Every commit of Hetu is served. hetu_calls.txt has the calls of each."""

import ctypes
import filecmp
import functools
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from support.hetu_trees import ARRAY_LIBRARY, MPI_NCCL_LIBRARY, run_install
from support.paths import LIB_DIRECTORY, ROOT, get_array_library_path
from support.process import check_output

#: Each library's file, the Python variable that holds it, and its headers.
LIBRARIES = {
    "array": (ARRAY_LIBRARY, "_LIB", ["c_runtime_api.h", "operators.h"]),
    "nccl": ("lib_nccl_runtime.so", "lib_nccl", ["nccl_runtime.h"]),
    "mpi": ("lib_mpi_runtime_api.so", "lib_mpi", ["mpi_runtime_api.h"]),
    "mpi_nccl": (MPI_NCCL_LIBRARY, "lib_mpi_nccl", ["mpi_nccl_runtime_api.h"]),
}
EXPRESSIONS = {
    "i": "c_int(x)",
    "l": "c_int64(x)",
    "f": "c_float(x)",
    "d": "c_double(x)",
    "p": "byref(x)",
    "?": "x",
}


class Call(NamedTuple):
    library: str
    symbol: str
    kinds: str
    is_optional: bool


class Commit(NamedTuple):
    version: int
    has_modular_hash: bool
    calls: list[Call]


def read_commits():
    commits = {}
    for line in Path(__file__).with_name("hetu_calls.txt").read_text().splitlines():
        match line.split():
            case ["commit", name, version, host_hash]:
                commits[name] = Commit(int(version), host_hash == "modular", [])
            case ["call", first, last, library, symbol, kinds, *flags]:
                names = list(commits)
                for name in names[names.index(first) : names.index(last) + 1]:
                    commits[name].calls.append(Call(library, symbol, kinds[1:-1], bool(flags)))
    return commits


COMMITS = read_commits()


def create_tree(tree, commit):
    """Writes a package that makes the calls of `commit`."""
    fields = ["data", "ctx", "ndim", "shape", "stride"] + ["nbits", "dtype"] * (commit.version == 6)
    lines = []
    for call in commit.calls:
        guard = f"if DNNL_LIB['{call.symbol}']: " * call.is_optional
        arguments = ", ".join(EXPRESSIONS[kind] for kind in call.kinds)
        lines.append(f"{guard}{LIBRARIES[call.library][1]}.{call.symbol}({arguments})\n")
    modules = {
        "ndarray.py": f"class DLArray(Structure):\n    _fields_ = {fields}\n",
        "communicator/mpi_nccl_comm.py": "MODULUS = 1000003\n" * commit.has_modular_hash,
        "calls.py": "".join(lines),
    }
    (tree / "python/hetu/communicator").mkdir(parents=True)
    for name, source in modules.items():
        (tree / "python/hetu" / name).write_text(source)
    return tree


def get_expected_path(library, commit):
    name, shim_directory = LIBRARIES[library][0], ROOT / "build/libexec/hetu-runtime"
    if library == "array":
        return get_array_library_path(commit.version)
    if library != "nccl" and commit.version == 6:
        return shim_directory / "v6" / name
    is_modular = library == "mpi_nccl" and commit.has_modular_hash
    return (shim_directory if is_modular else LIB_DIRECTORY) / name


@functools.cache
def count_parameters(library, version):
    """Returns the parameter count of each function in the library's headers."""
    headers = [ROOT / "include/hetu" / name for name in LIBRARIES[library][2]]
    text = check_output("cc", "-E", "-P", f"-DHETU_ABI_VERSION={version}", *headers)
    prototypes = re.findall(r"(\w+)\(([^()]*)\);", text)
    return {name: (items != "void") + items.count(",") for name, items in prototypes}


def test_table_has_every_commit():
    names = list(COMMITS)
    assert (len(names), names[0], names[-1]) == (55, "149095d", "a1cb1bc")
    for commit in COMMITS.values():
        assert {call.library for call in commit.calls} == set(LIBRARIES)


@pytest.mark.parametrize("name", COMMITS)
def test_install_selects_four_libraries_of_the_commit(tmp_path, name):
    commit = COMMITS[name]
    output = run_install(create_tree(tmp_path, commit))
    assert f"has ABI version {commit.version}," in output, output
    for library, (file_name, _, _) in LIBRARIES.items():
        installed = tmp_path / "build/lib" / file_name
        assert filecmp.cmp(installed, get_expected_path(library, commit), shallow=False), file_name
    shutil.rmtree(tmp_path / "build")


@pytest.mark.parametrize("name", COMMITS)
def test_every_call_resolves_with_its_argument_count(name):
    commit = COMMITS[name]
    # The later shims are not in the directory of the core library.
    ctypes.CDLL(str(get_expected_path("nccl", commit)))
    libraries = {key: ctypes.CDLL(str(get_expected_path(key, commit))) for key in LIBRARIES}
    for call in commit.calls:
        if hasattr(libraries[call.library], call.symbol):
            parameter_counts = count_parameters(call.library, commit.version)
            assert parameter_counts.get(call.symbol) == len(call.kinds), call
        else:
            assert call.is_optional, call


@pytest.mark.parametrize("name", ["149095d", "d70ca1c", "6a501c9", "a1cb1bc"])
def test_fork_with_python_only_operators_keeps_its_version(tmp_path, name):
    tree = create_tree(tmp_path, COMMITS[name])
    (tree / "python/hetu/new_operator.py").write_text(
        '"""Unlike _LIB.DLGpuNew(x), this needs no native code."""\n'
        "def shift(x, y, stream):\n"
        "    _LIB.DLGpuMatrixElementwiseAddByConst(\n"
        "        x.handle, ctypes.c_float(max(1, 2)), y.handle,  # (\n"
        "        stream.handle if stream else None,\n"
        "    )\n"
        "    _LIB.DLGpuRelu(*[x.handle, y.handle, None])\n"
        "    if hasattr(_LIB, 'cpu_New'):\n"
        "        _LIB.cpu_New(x.handle)\n"
    )
    assert f"has ABI version {COMMITS[name].version}," in run_install(tree)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("_LIB.DLGpuNew(x)", "DLGpuNew is not in the library"),
        ("function = _LIB.DLGpuNew", "DLGpuNew is not in the library"),
        ("_LIB.DnnlRelu_New(x, y)", "DnnlRelu_New is not in the library"),
        ("_LIB.DLGpuRelu(x, y)", "DLGpuRelu has an argument count of 2; expected 3"),
        (
            "_LIB.DLGpuArraySet(x, c_double(1), None)",
            "DLGpuArraySet gets a double as argument 2; expected a float",
        ),
        (
            "_LIB.DLArrayCopyFromToOffset(x, 4, y, z, z, None)",
            "DLArrayCopyFromToOffset gets an int as argument 2; expected a 64-bit integer",
        ),
    ],
)
def test_unsupported_call_is_named(tmp_path, source, reason):
    tree = create_tree(tmp_path, COMMITS["a1cb1bc"])
    (tree / "python/hetu/fork.py").write_text(f"\n{source}\n")
    (tree / "python/hetu/probe.py").write_text("DNNL_LIB['DnnlRelu_New']")
    output = run_install(tree)
    assert "communicators only" in output and f"python/hetu/fork.py:2: {reason}" in output
    assert not (tree / "build/lib" / ARRAY_LIBRARY).exists()


@pytest.mark.parametrize(
    ("source", "report"),
    [
        ("from .gpu_links import wrapper", "only dead code calls them: cpu_New"),
        ("from .cpu_links import wrapper\nif DNNL_LIB['cpu_New']: wrapper()", "has ABI version"),
        ("from .cpu_links import (\n  other,\n  wrapper as f,\n)", "cpu_New is not in the library"),
        ("from . import cpu_links as links\nlinks.wrapper()", "cpu_New is not in the library"),
    ],
)
def test_cpu_function_is_required_only_if_a_module_uses_it_untested(tmp_path, source, report):
    package = create_tree(tmp_path, COMMITS["149095d"]) / "python/hetu"
    (package / "cpu_links").mkdir()
    (package / "cpu_links/dnnl_op.py").write_text("def wrapper():\n    _LIB.cpu_New()\n")
    (package / "user.py").write_text(source)
    assert report in run_install(tmp_path)
