"""Hetu's own operator tests, call by call, from unchanged checkouts."""

import json
import re
from pathlib import Path

import pytest
from scripts.run_test_calls import list_calls

from support.hetu_checkout import SCRIPTS, find_checkout
from support.requirements import require_module

pytestmark = pytest.mark.full_hetu

LATER_FILES = ["ops", "gpu_op", "optimizer", "sparse"]
TEST_FILES = {
    "149095d": ["gpu_initializers", "gpu_op", "sparse", "sparse_op", "datatransfer_op"],
    "6a501c9": LATER_FILES,
    "a1cb1bc": [*LATER_FILES, "unique", "reorder_lookup"],
}
CALLS_PER_PROCESS = 10
#: Every fourth initializer call spends many seconds in numpy and scipy.
INITIALIZER_CALLS_PER_PROCESS = 4
#: The gradient of a sum of normalized values is zero, but the test's formula gives other values.
INSTANCE_NORM_FAILURE = {"test_instance_norm2d_gradient()": r"\Arelative error 1\n.*Not equal"}
#: For each file, the calls that fail because of a bug in Hetu, and a pattern of their failure.
EXPECTED_FAILURES = {
    ("149095d", "gpu_op"): INSTANCE_NORM_FAILURE,
    ("6a501c9", "gpu_op"): INSTANCE_NORM_FAILURE,
    ("a1cb1bc", "gpu_op"): INSTANCE_NORM_FAILURE,
    # These tests, which the file does not call, pass two floats where an array is now required.
    ("a1cb1bc", "optimizer"): {
        f"test_{name}()": r"assert isinstance\(betats, NDArray\)"
        for name in ["adamw", "lamb", "adamw_sparse", "lamb_sparse"]
    },
    ("a1cb1bc", "ops"): {
        # The test declares the mask as float32.
        "test_argmax_partial()": r"assert use_full.dtype == np.int32",
        # For Adam, which is the last case, the tester passes a device as a dtype.
        "test_optimizers()": r"line 540, in test_optimizers.*arg 1 must be a class\n\Z",
    },
}
#: The tests that compare with float32 results of numpy or PyTorch at a tolerance that a different
#: order of additions, a fused multiply-add or another math library can exceed.
ROUNDING_SENSITIVE_TESTS = {
    "datatransfer_op": ["dense"],
    "gpu_op": ["conv2d_add_bias"],
    "ops": [
        *["linear", "conv2d_add_bias", "batch_norm_inference", "batch_norm_train", "reduce_sum"],
        *["tanh_gradient", "power", "log", "hash", "softmax", "log_softmax"],
        *["bce_with_logits", "bce_with_logits_gradient", "optimizers"],
    ],
}
#: The error that those tests may have, as a fraction of the largest expected magnitude.
MAX_ROUNDING_ERROR = 4e-6


def list_call_groups():
    for commit, names in TEST_FILES.items():
        for name in names if (source := find_checkout(commit)) else []:
            calls = list_calls(source / f"tests/test_{name}.py")
            size = INITIALIZER_CALLS_PER_PROCESS if "initializers" in name else CALLS_PER_PROCESS
            for device, marks in ("cpu", []), ("gpu", [pytest.mark.gpu]):
                selected = [call for call in calls if ("cpu" in call) == (device == "cpu")]
                for start in range(0, len(selected), size):
                    values = commit, name, selected[start : start + size]
                    yield pytest.param(*values, id=f"{commit}-{name}-{device}{start}", marks=marks)


def run_calls(checkout, name, calls):
    """Returns each call's result. After a call ends its process, the rest run in a new one."""
    path, result_path, results = checkout.path / f"tests/test_{name}.py", Path("results"), []
    while remaining := calls[len(results) :]:
        result_path.write_text("")
        status, output = checkout.run_python(
            SCRIPTS / "run_test_calls.py", path, result_path, *remaining
        )
        results += map(json.loads, result_path.read_text().splitlines())
        if len(results) == len(calls):
            assert status == 0, output
        else:
            results.append({"exception": f"exit status {status}\n{output}", "mismatches": []})
    return results


@pytest.mark.parametrize(("commit", "name", "calls"), list(list_call_groups()))
def test_calls_pass_or_fail_as_listed(get_checkout, commit, name, calls):
    errors = []
    for call, result in zip(calls, run_calls(get_checkout(commit), name, calls), strict=True):
        is_sensitive = call[len("test_") : -len("()")] in ROUNDING_SENSITIVE_TESTS.get(name, [])
        print(call, "relative errors:", [error for error, _ in result["mismatches"]])
        failure = result["exception"] + "".join(
            f"relative error {error:.4g}\n{message}\n"
            for error, message in result["mismatches"]
            if not (is_sensitive and error <= MAX_ROUNDING_ERROR)
        )
        pattern = EXPECTED_FAILURES.get((commit, name), {}).get(call, r"\A\Z")
        if not re.search(pattern, failure, re.DOTALL):
            errors.append(f"{call} does not match {pattern}:\n{failure[:4000] or 'it passed'}")
    if errors:
        pytest.fail("\n\n".join(errors), pytrace=False)


@pytest.mark.gpu
def test_resnet_block_matches_pytorch(get_checkout):
    """The script asserts nothing. For each step it prints the error and the mean magnitude."""
    checkout = get_checkout("6a501c9")
    require_module("torch")
    output = checkout.check_output(checkout.path / "tests/test_resnet_block.py")
    steps = re.findall(r"^\d (\S+) (\S+)$", output, re.MULTILINE)
    assert len(steps) == 10
    assert all(float(error) < 1e-3 * float(magnitude) for error, magnitude in steps)


@pytest.mark.gpu
def test_later_resnet_block_fails_in_hetu_after_one_step(get_checkout):
    """The script expects one result for `minimize`, which returns a node for each parameter."""
    checkout = get_checkout("a1cb1bc")
    require_module("torch")
    status, output = checkout.run_python(checkout.path / "tests/test_resnet_block.py")
    assert status == 1 and "too many values to unpack (expected 2" in output, output
