"""Builds the wheel's contents with `make package`, which needs cargo and a C compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithMake(build_ext):
    def run(self) -> None:
        if not shutil.which(os.environ.get("CARGO", "cargo")):
            sys.exit("building hetu-runtime needs Rust, and cargo is not on PATH")
        subprocess.run(["make", "package"], check=True)
        package = Path(self.build_lib, "hetu_runtime")
        shutil.copytree("build/python/hetu_runtime", package, dirs_exist_ok=True)


setup(
    ext_modules=[Extension("hetu_runtime._native", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithMake},
    options={"bdist_wheel": {"py_limited_api": "cp39"}, "build": {"build_base": "build/wheel"}},
)
