"""Selection of NVIDIA's libraries by driver version and compute capability, with mock libraries."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.hetu_trees import ARRAY_LIBRARY, copy_hetu, run_install, run_uninstall
from support.paths import CLI, LIB_DIRECTORY, ROOT
from support.process import check_output, compile_library, run_command

NVRTC_TARGETS = {"12.4": "50,60,70,75,90", "12.9": "50,70,75,90,100,120", "13.0": "75,90,100,120"}
# The versions in each CUDA release.
RELEASES = {
    "13.0": {"cuBLAS": "13.1.0", "cuDNN": "9.19.0", "cuSPARSE": "12.6.3", "NCCL": "2.28.9"},
    "12.4": {"cuBLAS": "12.4.5", "cuDNN": "9.1.0", "cuSPARSE": "12.3.1", "NCCL": "2.21.5"},
    "12.9": {"cuBLAS": "12.9.1", "cuDNN": "9.10.2", "cuSPARSE": "12.5.10", "NCCL": "2.27.5"},
}
LIBRARY_NAMES = ["NVRTC", "cuBLAS", "cuDNN", "cuSPARSE", "NCCL"]
STUB_SOURCE = "int cuDriverGetVersion(void) { return 34; } int cuInit(void) { return 34; }"


def encode_cuda_version(version):
    major, minor = map(int, version.split("."))
    return major * 1000 + minor * 10


def build_library(source, path, *options, **macros):
    definitions = [f"-D{name}={value}" for name, value in macros.items()]
    return compile_library(source, path, f"-Wl,-soname,{path.name}", *definitions, *options)


def build_driver(directory, version, capabilities, **macros):
    source = Path(__file__).with_name("mock_driver.c").read_text()
    version = encode_cuda_version(version)
    path = directory / "libcuda.so.1"
    return build_library(source, path, VERSION=version, CAPABILITIES=capabilities, **macros)


def build_nvrtc(directory, version, release=None):
    major, minor = version.split(".")
    return build_library(
        Path(__file__).with_name("mock_nvrtc.c").read_text(),
        directory / f"libnvrtc.so.{major}",
        MAJOR=major,
        MINOR=minor,
        TARGETS=NVRTC_TARGETS[version],
        RELEASE=f'"{release or version}"',
    )


def format_get_property(prefix, version):
    parts = version.replace(".", ",")
    return (
        f"int {prefix}GetProperty(int i, int *part) {{ *part = (int[]){{{parts}}}[i]; return 0; }}"
    )


def build_cudnn(directory, version, cuda):
    source = format_get_property("cudnn", version)
    source += f"long cudnnGetCudartVersion(void) {{ return {encode_cuda_version(cuda)}; }}"
    build_library(source, directory / "libcudnn_graph.so.9")
    return build_library(source, directory / "libcudnn.so.9")


def build_release(directory, cuda):
    versions = RELEASES[cuda]
    major, minor, patch = map(int, versions["NCCL"].split("."))
    # Like NCCL, it calls its own exported functions, which a global copy could interpose.
    nccl = f"""const char *banner = "NCCL version {versions["NCCL"]}+cuda{cuda}";
        int get_number(void) {{ return {major * 10000 + minor * 100 + patch}; }}
        int ncclGetVersion(int *version) {{ *version = get_number(); return 0; }}"""
    cublas = format_get_property("cublas", versions["cuBLAS"])
    cusparse = format_get_property("cusparse", versions["cuSPARSE"])
    return {
        "NVRTC": build_nvrtc(directory, cuda),
        "cuBLAS": build_library(cublas, directory / f"libcublas.so.{cuda[:2]}"),
        "cuDNN": build_cudnn(directory, versions["cuDNN"], cuda),
        "cuSPARSE": build_library(cusparse, directory / "libcusparse.so.12"),
        "NCCL": build_library(nccl, directory / "libnccl.so.2"),
    }


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("venv")


@pytest.fixture(scope="module")
def wheels(prefix):
    """The libraries' paths by CUDA release. The search visits them in the order of RELEASES."""
    nvidia = prefix / "lib/python3.12/site-packages/nvidia"
    return {cuda: build_release(nvidia / f"{i}/lib", cuda) for i, cuda in enumerate(RELEASES)}


@pytest.fixture
def create_environment(tmp_path, prefix, wheels):
    def create_for_driver(driver_version, capabilities, **macros):
        driver = build_driver(tmp_path / "driver", driver_version, capabilities, **macros)
        return {
            "HETU_CUDA_LIB": str(driver),
            "HETU_CACHE_DIR": str(tmp_path / "cache"),
            "VIRTUAL_ENV": str(prefix),
        }

    return create_for_driver


def get_report(env):
    report = json.loads(check_output(CLI, "info", "--json", env=env))
    return report | {entry["name"]: entry for entry in report["libraries"]}


def run_kernel(env):
    """Returns the exit status, the output, and the images that the mock driver loaded."""
    code = "from operator_calls import *; "
    code += "run_operator('DLGpuRelu', sample_uniform((2, 3)), Out(2, 3))"
    path = {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/ops"}
    status, output = run_command([sys.executable, "-c", code], env | path)
    return status, output, re.findall("loaded <(.*)>", output)


@pytest.mark.parametrize(
    ("driver", "capabilities", "expected", "reason"),
    [
        ("13.0", "90", "13.0", None),
        ("12.0", "90", "12.4", "is built for CUDA 13, but the driver supports CUDA 12.0"),
        ("13.0", "70", "12.4", "needs compute capability 7.5 or later, but the GPU has 7.0"),
        ("12.8", "120", "12.9", "is built for CUDA 13, but the driver supports CUDA 12.8"),
        ("13.0", "120,70", "12.9", "needs compute capability 7.5 or later, but the GPU has 7.0"),
    ],
)
def test_selection_follows_driver_and_gpus(
    create_environment, wheels, driver, capabilities, expected, reason
):
    env = create_environment(driver, capabilities)
    report, text = get_report(env), check_output(CLI, "info", env=env)
    for name in LIBRARY_NAMES:
        entry = report[name]
        assert entry["path"] == str(wheels[expected][name])
        assert entry["version"] == RELEASES[expected].get(name, expected)
        assert entry["problem"] is entry["note"] is None
        rejected_paths = [rejection["path"] for rejection in entry["rejected"]]
        assert rejected_paths == ([str(wheels["13.0"][name])] if reason else [])
        for rejection in entry["rejected"]:
            assert reason in rejection["reason"]
            assert "skipped {path}: {reason}".format(**rejection) in text


KERNEL_PROGRAM = """
import ctypes as c, sys
library, array = c.CDLL(sys.argv[1]), c.c_void_p()
first_gpu = c.c_int64(2 << 32)
library.DLArrayAlloc((c.c_int64 * 1)(4), None, 1, first_gpu, c.byref(array))
library.DLGpuRelu(array, array, None)
"""


def test_installed_libraries_find_the_wheels_beside_the_command(create_environment, tmp_path):
    package = tmp_path / "pipx [1]/site-packages/hetu_runtime"
    for directory in CLI.parent, LIB_DIRECTORY:
        shutil.copytree(directory, package / directory.name)
    build_nvrtc(package.parent / "nvidia/cuda_nvrtc/lib", "12.9", "12.9.7")
    tree = copy_hetu(tmp_path / "Hetu")
    link = tree / "build/lib/hetu-runtime-nvidia"
    env = create_environment("13.0", "70") | {"VIRTUAL_ENV": "", "CONDA_PREFIX": ""}
    for remove_link in run_install, run_uninstall:
        for _ in range(2):
            check_output(package / "bin/hetu-runtime", "install", tree)
        program = [sys.executable, "-S", "-c", KERNEL_PROGRAM, link.with_name(ARRAY_LIBRARY)]
        assert "loaded <12.9.7 cubin sm_70>" in check_output(*program, env=env)
        assert f"removed {link}" in remove_link(tree) and not link.is_symlink()
    assert not list(link.parent.iterdir())


def test_gpus_outside_hetu_gpus_do_not_affect_selection(create_environment, wheels):
    report = get_report(create_environment("13.0", "70,90") | {"HETU_GPUS": "1"})
    for name in LIBRARY_NAMES:
        assert report[name]["path"] == str(wheels["13.0"][name])


def test_incompatible_loaded_copy_is_skipped(create_environment, wheels):
    preload = {"LD_PRELOAD": " ".join(map(str, wheels["13.0"].values()))}
    report = get_report(create_environment("12.4", "90") | preload)
    for name in LIBRARY_NAMES:
        assert report[name]["path"] == str(wheels["12.4"][name])
    assert report["NCCL"]["version"] == "2.21.5"


def test_cudnn_versions_are_not_mixed(create_environment, wheels):
    graph = wheels["13.0"]["cuDNN"].with_name("libcudnn_graph.so.9")
    report = get_report(create_environment("12.4", "90") | {"LD_PRELOAD": str(graph)})
    assert f"has loaded {graph} of version 9.19.0" in report["cuDNN"]["problem"]


def test_incompatible_explicit_library_is_an_error(create_environment, wheels):
    env = create_environment("12.4", "90")
    env |= {f"HETU_{name.upper()}_LIB": str(path) for name, path in wheels["13.0"].items()}
    report = get_report(env)
    for name in LIBRARY_NAMES:
        assert report[name]["path"] is None
        assert f"{wheels['13.0'][name]}: version" in report[name]["problem"]
        assert "built for CUDA 13, but the driver supports CUDA 12.4" in report[name]["problem"]
    text = check_output(CLI, "info", env=env)
    assert text.count("incompatible; needed for") == len(LIBRARY_NAMES)
    status, output, _ = run_kernel(env)
    assert status == 1 and report["NVRTC"]["problem"] in output, output


def test_cudnn_9_11_is_rejected_on_volta(create_environment, tmp_path):
    env = {"HETU_CUDNN_LIB": str(build_cudnn(tmp_path, "9.11.0", "12.9"))}
    assert (
        "use cuDNN 9.10" in get_report(create_environment("12.9", "70") | env)["cuDNN"]["problem"]
    )
    assert get_report(create_environment("12.9", "75") | env)["cuDNN"]["problem"] is None


def test_gpu_newer_than_nvrtc_gets_ptx(create_environment, wheels):
    env = create_environment("12.8", "120") | {"HETU_NVRTC_LIB": str(wheels["12.4"]["NVRTC"])}
    assert "predates compute capability 12.0" in get_report(env)["NVRTC"]["note"]
    status, output, images = run_kernel(env)
    assert (status, images) == (0, ["12.4 PTX compute_90"]), output


def test_gpu_older_than_volta_is_reported(create_environment):
    env = create_environment("12.4", "61")
    problem = get_report(env)["gpus"][0]["card"]["problem"]
    assert problem == "GPU kernels need compute capability 7.0 or later, but the GPU has 6.1"
    assert problem in check_output(CLI, "info", env=env)
    status, output, _ = run_kernel(env)
    assert status == 1 and problem in output, output


def test_kernel_cache_distinguishes_patch_releases(create_environment, tmp_path):
    env, file_counts = create_environment("13.0", "70"), []
    for release in ["12.9.41", "12.9.86"]:
        nvrtc = build_nvrtc(tmp_path / release, "12.9", release)
        for _ in range(2):
            status, output, images = run_kernel(env | {"HETU_NVRTC_LIB": str(nvrtc)})
            assert (status, images) == (0, [f"{release} cubin sm_70"]), output
            file_counts.append(len(list((tmp_path / "cache").iterdir())))
    # The number of kernels that compile together depends on the number of cores.
    assert file_counts[0] > 0 and file_counts == [n * file_counts[0] for n in (1, 1, 2, 2)]


@pytest.mark.parametrize("name", ["libcuda.so", "libcuda.so.1"])
def test_toolkit_stub_does_not_hide_the_driver(tmp_path, name):
    stub = compile_library(STUB_SOURCE, tmp_path / "stubs" / name, "-Wl,-soname,libcuda.so.1")
    driver = build_driver(tmp_path / "driver", "12.0", "80")
    report = get_report({"LD_LIBRARY_PATH": f"{stub.parent}:{driver.parent}"})
    assert report["CUDA driver"]["path"] == str(driver)
    assert report["gpus"][0]["card"] == {
        "cuda_index": 0,
        "name": "Mock 0",
        "memory_bytes": 16 << 30,
        "compute_capability": [8, 0],
        "problem": None,
    }
    assert "toolkit's stub" in get_report({"HETU_CUDA_LIB": str(stub)})["CUDA driver"]["problem"]


@pytest.mark.parametrize("function", ["cuDriverGetVersion", "cuInit", "cuLaunchKernelEx"])
def test_missing_driver_function_is_reported(create_environment, wheels, function):
    env = create_environment("12.0", "90", **{function: "renamed"})
    status, output, _ = run_kernel(env | {"HETU_NVRTC_LIB": str(wheels["12.4"]["NVRTC"])})
    assert status == 1 and "panicked" not in output, output
    assert f"{env['HETU_CUDA_LIB']}: the CUDA driver lacks {function}" in output


@pytest.mark.parametrize(
    "path", [LIB_DIRECTORY / "lib_nccl_runtime.so", CLI], ids=["library", "command"]
)
def test_cudarc_loader_is_not_linked(path):
    """A direct call of a cudarc function would bypass the selected library."""
    symbols = check_output("nm", "--defined-only", path)
    assert "LazyLibrary" in symbols
    assert not re.findall(r"\S*cudarc\S*culib\S*", symbols)
