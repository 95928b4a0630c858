"""Paths of the checkout and of the outputs of `make package`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIB_DIRECTORY = ROOT / "build/lib"
#: The directory that contains the `hetu_runtime` package.
PYTHON_DIRECTORY = ROOT / "build/python"
CLI = ROOT / "build/bin/hetu-runtime"


def get_array_library_path(version):
    directory = ROOT / f"build/libexec/hetu-runtime/v{version}" if version > 1 else LIB_DIRECTORY
    return directory / "libc_runtime_api.so"
