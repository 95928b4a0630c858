"""Invalid operands of the sorting and sparse-gradient operators terminate the process."""

import pytest
from test_invalid_operands import assert_rejected

IDS = "create_table(4, 2), Out(2, dtype=np.int32)"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("cpu_UniqueIndices", IDS + ", Out(5, dtype=np.int32)", "shape [5]; expected 6 elements"),
        ("cpu_DedupGrad", "x, create_table(*[0] * 10), Out(2, 3)", "one row for each of 4 ids"),
        ("cpu_DedupGrad", "x, create_table(1, 0, 2, 0, 2, 2), Out(2, 3)", "not a table for 2 ids"),
        ("cpu_DedupLookup", "x, create_table(0, 0, 0), Out(2, 3)", "`segments` has 3 elements"),
        ("DLGpuTopKIdx", "x, Out(2, 4), 4", "`k` is 4; expected at most 3"),
        ("DLGpuGroupTopKIdx", "x, x[:, 0], Out(2, 1), 1, 2", "is 2; expected a divisor of 3"),
        ("DLGpuArgsort", "x, Out(2, 3), None, Out(2, 3), 2, 0", "has no axis 2"),
        ("DLGpuCumsumWithBias", "x, Out(3, 2), 0.0, 0", "shape [3, 2] where [2, 3] is expected"),
    ],
)
def test_invalid_operand_terminates_the_process(name, arguments, cause):
    assert_rejected(name, arguments + ", version=6", cause, HETU_GPUS="host")
