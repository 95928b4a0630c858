"""Runs calls of a Hetu test file in one process: `run_test_calls.py FILE RESULT_FILE CALL...`.

Appends a JSON line to RESULT_FILE after each call. A failed `assert_allclose` is recorded and does
not end its call, so that the call's other comparisons still run.
"""

import ast
import contextlib
import io
import json
import sys
import traceback
from pathlib import Path

import numpy as np

ORIGINAL_ASSERT_ALLCLOSE = np.testing.assert_allclose
ORIGINAL_UNIQUE = np.unique
FLAT_INVERSE_CALL = "test_reduce_indexedslice()"


def find_unique_with_flat_inverse(array, *arguments, **options):
    """As `np.unique` before numpy 2, which the reference in FLAT_INVERSE_CALL relies on."""
    return ORIGINAL_UNIQUE(np.ravel(array), *arguments, **options)


def is_test_call(statement):
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith(
        ("test", "compare")
    )


def list_calls(path):
    """Returns the file's top-level calls, or if it has none, a call of each test function."""
    body = ast.parse(path.read_text()).body
    names = [statement.name for statement in body if isinstance(statement, ast.FunctionDef)]
    calls = [ast.unparse(statement) for statement in body if is_test_call(statement)]
    return calls or [f"{name}()" for name in names if name.startswith("test")]


def get_relative_error(actual, expected):
    """Returns the largest difference as a fraction of the largest expected magnitude."""
    if np.shape(actual) != np.shape(expected):
        return np.inf
    return float(np.abs(np.subtract(actual, expected, dtype=float)).max() / np.abs(expected).max())


def run_call(call, namespace):
    result = {"call": call, "exception": "", "mismatches": []}

    def record_mismatch(actual, expected, *arguments, **options):
        try:
            ORIGINAL_ASSERT_ALLCLOSE(actual, expected, *arguments, **options)
        except AssertionError as error:
            location = "".join(traceback.format_stack(limit=3)[:-1])
            result["mismatches"].append(
                [get_relative_error(actual, expected), f"{location}{error}"]
            )

    np.testing.assert_allclose = record_mismatch
    np.unique = find_unique_with_flat_inverse if call == FLAT_INVERSE_CALL else ORIGINAL_UNIQUE
    np.random.seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(call, namespace)
    except Exception:
        result["exception"] = traceback.format_exc()
    return result


def main(path, result_path, *calls):
    tree = ast.parse(Path(path).read_text())
    tree.body = [statement for statement in tree.body if not is_test_call(statement)]
    sys.path.insert(0, str(Path(path).parent))
    namespace = {"__name__": "__main__"}
    exec(compile(tree, path, "exec"), namespace)
    for call in calls:
        result = run_call(call, namespace)
        with open(result_path, "a") as file:
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
