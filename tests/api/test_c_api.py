"""The headers, the exported symbols, and C and C++ programs under AddressSanitizer."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.layouts import get_layout, parametrize_layouts
from support.mpirun import MPI_IMPLEMENTATIONS, get_mpirun_command, get_mpirun_path
from support.paths import CLI, LIB_DIRECTORY, ROOT, get_array_library_path
from support.process import run_command
from support.requirements import skip_or_fail

HEADER_DIRECTORY = ROOT / "include/hetu"
COMPILER_OPTIONS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT / 'include'}"]
COMPILERS = {"c": ["cc", "-std=c11"], "c++": ["c++", "-std=c++17"]}
HEADERS_BY_LIBRARY = {
    "libc_runtime_api.so": ["c_runtime_api.h", "operators.h"],
    "lib_mpi_runtime_api.so": ["mpi_runtime_api.h"],
    "lib_mpi_nccl_runtime_api.so": ["mpi_nccl_runtime_api.h"],
    "lib_nccl_runtime.so": ["nccl_runtime.h", "hetu.h", "sparse.h"],
}


def assert_compiles(language, headers, *options):
    source = "".join(f"#include <{header}>\n" for header in headers)
    command = [*COMPILERS[language], *COMPILER_OPTIONS, *options]
    command += ["-fsyntax-only", "-x", language, "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def get_mpi_options(implementation):
    """Returns the options of the MPI's compiler wrapper, with its headers as system headers."""
    launcher = get_mpirun_path(implementation)
    wrapper = launcher.with_name(launcher.name.replace("mpirun", "mpicc"))
    if not wrapper.exists():
        skip_or_fail(f"needs {wrapper.name}")
    options = subprocess.check_output([wrapper, "-show"], text=True).split()[1:]
    return [
        option.replace("-I", "-isystem", 1) if option[:2] == "-I" else option for option in options
    ]


@pytest.mark.parametrize("language", COMPILERS)
def test_each_header_is_self_contained(language):
    for header in HEADER_DIRECTORY.iterdir():
        assert_compiles(language, [f"hetu/{header.name}"])


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("implementation", MPI_IMPLEMENTATIONS)
def test_headers_compile_with_mpi_nccl_and_cuda_headers(language, implementation):
    directories = [
        *Path(sysconfig.get_path("purelib")).glob("nvidia/*/include"),
        Path("/usr/local/cuda/include"),
    ]
    nvidia_headers = ["nccl.h", "cuda_runtime.h"]
    if not all(
        any((directory / name).exists() for directory in directories) for name in nvidia_headers
    ):
        skip_or_fail("needs nccl.h and cuda_runtime.h; `make lint` installs them")
    options = [
        *(option for option in get_mpi_options(implementation) if "-isystem" in option),
        *(f"-isystem{directory}" for directory in directories),
    ]
    # The two MPI libraries give dlarrayAllReduce different parameters.
    for excluded in ("mpi_runtime_api.h", "mpi_nccl_runtime_api.h"):
        hetu_headers = [
            f"hetu/{header.name}"
            for header in HEADER_DIRECTORY.iterdir()
            if header.name != excluded
        ]
        for headers in (
            [*hetu_headers, "mpi.h", *nvidia_headers],
            ["mpi.h", *nvidia_headers, *hetu_headers],
        ):
            assert_compiles(
                language, headers, "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", *options
            )


@pytest.mark.parametrize(
    ("library", "version"),
    [(name, 1) for name in HEADERS_BY_LIBRARY] + [("libc_runtime_api.so", n) for n in range(2, 7)],
)
def test_library_exports_match_its_headers(library, version):
    headers = [HEADER_DIRECTORY / name for name in HEADERS_BY_LIBRARY[library]]
    text = subprocess.check_output(
        ["cc", "-E", f"-DHETU_ABI_VERSION={version}", *headers], text=True
    )
    declared = set(re.findall(r"^(?!typedef)\w[\w ]* \*?(\w+)\(", text, re.M))
    path = get_array_library_path(version).with_name(library)
    symbol_table = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    exported = {line.split()[-1] for line in symbol_table.splitlines()}
    assert {name for name in exported if "__" not in name} == declared
    dynamic_section = subprocess.check_output(["readelf", "-d", path], text=True)
    assert not re.search(r"NEEDED.*\[lib(cu|nccl|mpi|nvrtc)", dynamic_section)


def build_program(directory, source, *options):
    """Links `source` against copies of the libraries in `directory`, to check relocation."""
    for library in LIB_DIRECTORY.iterdir():
        shutil.copy(library, directory)
    compiler, program = COMPILERS["c++" if source.endswith("pp") else "c"], directory / "program"
    link_options = [f"-L{directory}", f"-Wl,-rpath,{directory}", *options]
    command = [*compiler, *COMPILER_OPTIONS, "-g", ROOT / "tests/api/c" / source, *link_options]
    subprocess.run([*command, "-o", program], check=True)
    return program


def assert_passes(command, size, env=()):
    status, output = run_command(command, env)
    assert (status, output.count("passed")) == (0, size), output


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("source", ["api.c", "sparse.c", "requests.c"])
def test_c_api_program_passes_under_sanitizers(tmp_path, source, size):
    program = build_program(tmp_path, source, "-fsanitize=address,undefined", "-l_nccl_runtime")
    assert_passes([CLI, "run", "-n", size, program], size)


def test_store_timeout_and_abort_pass_under_sanitizers(tmp_path):
    options = ["-fsanitize=address,undefined", "-pthread", "-l_nccl_runtime"]
    assert_passes([CLI, "run", "-n", 2, build_program(tmp_path, "config.c", *options), tmp_path], 2)


def test_c_api_program_passes_under_valgrind(tmp_path):
    """AddressSanitizer checks the library's libc calls; Valgrind checks its loads and stores."""
    if not shutil.which("valgrind"):
        skip_or_fail("needs valgrind")
    options = ["-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite"]
    program = build_program(tmp_path, "api.c", "-l_nccl_runtime")
    assert_passes([CLI, "run", "-n", 2, "valgrind", *options, program], 2)


@pytest.mark.parametrize("implementation", MPI_IMPLEMENTATIONS)
def test_program_that_initializes_mpi_passes(tmp_path, implementation):
    libraries = ["-l_mpi_runtime_api", "-l_nccl_runtime", *get_mpi_options(implementation)]
    assert_passes(
        [
            *get_mpirun_command(implementation, 3),
            build_program(tmp_path, "external_mpi.c", *libraries),
        ],
        3,
    )


@parametrize_layouts("emulated", "cuda_ipc", "shared_nccl")
def test_multi_gpu_api_program_passes(tmp_path, layout):
    libraries = ["-lc_runtime_api", "-l_mpi_nccl_runtime_api", "-l_nccl_runtime", "-pthread"]
    sanitizer = ["-fsanitize=address,undefined"] * (layout == "emulated")
    program = build_program(tmp_path, "multi_gpu.cpp", *sanitizer, *libraries)
    assert_passes([CLI, "run", "-n", 2, program], 2, get_layout(layout).get_environment(0, 3))
