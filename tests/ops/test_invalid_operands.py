"""Hetu ignores an operator's status, so invalid input must terminate the process with the cause."""

import sys

import pytest

from support.paths import ROOT
from support.process import run_command

gpu = pytest.mark.gpu
PRELUDE = """
from operator_calls import *
x, images = sample_uniform((2, 3)), sample_uniform((1, 2, 4, 4))
filters = sample_uniform((1, 2, 3, 3))
"""


def run_python(code, **env):
    path = {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/ops"}
    return run_command([sys.executable, "-c", PRELUDE + code], path | env)


def assert_rejected(name, arguments, cause, **env):
    status, output = run_python(f"run_operator('{name}', {arguments})", **env)
    assert status == 1 and f"hetu-runtime: {name} on rank 0: " in output, output
    assert cause in output


CSRMV_ARGUMENTS = "sample_uniform(2), create_table({}), create_table({}), 2, 3, "
CSRMV_ARGUMENTS += "False, sample_uniform(3), Out(2)"


@gpu
@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuRelu", "x, Out(3, 2)", "shape [2, 3] where [3, 2] is expected"),
        ("DLGpuDot", "x, sample_uniform(2), Out(2, 3)", "6 elements need more than 2 factors"),
        ("DLGpuReduceSum", "x, Out(2), pack_int32(2), 1", "has no axis 2"),
        ("DLGpuMatrixMultiply", "x, False, x, False, Out(2, 3)", "do not multiply"),
        ("DLGpuSoftmaxCrossEntropy", "x, x, Out(3)", "shape [3] where [2] is expected"),
        ("DLGpuEmbeddingLookUp", "x, sample_uniform(4), Out(4, 2)", "is not 4 rows of 3"),
        ("CuSparse_DLGpuCsrmv", CSRMV_ARGUMENTS.format("0, 1, 2", "0, 3"), "index out of range"),
        ("CuSparse_DLGpuCsrmv", CSRMV_ARGUMENTS.format("0, 9, 2", "0, 1"), "index out of range"),
    ],
)
def test_invalid_operand_terminates_the_process_on_a_gpu(name, arguments, cause):
    assert_rejected(name, arguments, cause)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuRelu", "x, Out(2, 3)", "needs a real GPU, and HETU_GPUS emulates GPU 0"),
        ("DLGpuMatrixMultiply", "x, True, x, False, Out(3, 3)", "needs a real GPU"),
        ("DLGpuRelu", "x, None", "`y` is null"),
        ("DLGpuBroadcastTo", "x, Out(2, 4)", "cannot broadcast shape [2, 3] to [2, 4]"),
        ("DLGpuTranspose", "x, Out(2, 2), pack_int32(0, 0)", "is not a permutation of 2 axes"),
        ("DLGpuSlice", "x, Out(2, 2), pack_int64(0, 2)", "does not fit into [2, 3]"),
        ("DLGpuConcat", "x, x, Out(5, 3), 0", "do not concatenate"),
        (
            "DLGpuPad",
            "x, Out(2, 6), pack_int32(3, 0), 2, 1, 0",
            "exceed the maximum reflection width",
        ),
        (
            "DnnlConv2d",
            "images, filters, Out(1, 1, 4, 4), 0, 1",
            "require output shape [1, 1, 2, 2]",
        ),
        ("DnnlConv2d", "images, filters, Out(1, 1, 2, 2), 0, 0", "stride [0, 0]"),
        ("DnnlMaxPool", "images, 2, 2, Out(1, 2, 3, 3), 0, 2", "pool to [1, 2, 2, 2]"),
        ("cpu_Dropout", "x, 1.5, Out(2, 3)", "not between 0 and 1"),
        ("cpu_SGDOptimizerSparseUpdate", "InOut(x), np.float32([0, 2]), x, 0.1", "out of range"),
    ],
)
def test_invalid_operand_terminates_the_process(name, arguments, cause):
    assert_rejected(name, arguments, cause, HETU_GPUS="host")


def test_operators_with_a_cpu_implementation_run_on_an_emulated_gpu():
    status, output = run_python(
        "check_operator('DLGpuTranspose', [x, Out(3, 2), pack_int32(1, 0)], np.transpose);"
        "check_operator('SGDOptimizerUpdate', [InOut(x), x, 0.5], lambda p, g: p - g / 2);"
        "arguments = [images, 4, 4, Out(1, 2, 1, 1), 0, 1];"
        "check_operator('DLGpuMax_Pooling2d', arguments, lambda x: x.max((2, 3)))",
        HETU_GPUS="host",
    )
    assert status == 0, output


MATMUL_ARGUMENTS = "x, True, x, False, Out(3, 3)"


@gpu
def test_missing_library_is_reported():
    assert_rejected(
        "DLGpuMatrixMultiply", MATMUL_ARGUMENTS, "cannot load cuBLAS", HETU_CUBLAS_LIB="/none"
    )


@gpu
def test_invalid_setting_is_reported():
    assert_rejected(
        "DLGpuMatrixMultiply", MATMUL_ARGUMENTS, "HETU_TF32=half is not valid", HETU_TF32="half"
    )


@gpu
@pytest.mark.parametrize(
    ("setting", "min_error", "max_error"), [("", 0, 1e-6), (" On ", 1e-5, 1e-3)]
)
def test_tf32_is_used_only_when_enabled(setting, min_error, max_error):
    status, output = run_python(
        "a = sample_uniform((512, 512)); exact = a.astype(float) @ a;"
        "c = run_operator('DLGpuMatrixMultiply', a, False, a, False, Out(512, 512));"
        "print(np.linalg.norm(c - exact) / np.linalg.norm(exact))",
        HETU_TF32=setting,
    )
    assert status == 0 and min_error < float(output) < max_error, output
