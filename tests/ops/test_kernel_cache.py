"""The compilation of common kernels ahead of their first use."""

import os
from ctypes import c_float

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.abi import create_floats, runtime
from support.job import run_job


def apply_common_operators(rank, size, directory):
    x, y = create_floats([-1, 2], 0), create_floats([0, 0], 0)
    runtime.DLGpuRelu(x.handle, y.handle, None)
    assert_array_equal(y.get(), [0, 2])
    names = set(os.listdir(directory)) if os.path.isdir(directory) else None
    runtime.DLGpuMatrixMultiplyByConst(x.handle, c_float(3), y.handle, None)
    assert_array_equal(y.get(), np.float32([-3, 6]))
    assert names is None or set(os.listdir(directory)) == names


@pytest.mark.gpu
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("is_writable", [True, False])
def test_first_common_kernel_compiles_the_others(tmp_path, is_writable):
    directory = str(tmp_path) if is_writable else "/dev/null/cache"
    run_job(
        apply_common_operators, 1, directory, layout="cuda_ipc", env={"HETU_CACHE_DIR": directory}
    )
