"""Invalid input to a compression operator terminates the process with the cause."""

import pytest
from test_invalid_operands import assert_rejected

IDS = "create_table(0, 1)"
CODES = "np.zeros((4, 3), np.uint8)"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuModHash", f"{IDS}, Out(2), 0", "`divisor` is 0; expected at least 1"),
        ("DLGpuRobeSign", f"{IDS}, {IDS}, Out(2, 3), 3, 0", "2 elements; expected at least 9"),
        ("DLGpuRobeHash", f"{IDS}, {IDS}, Out(2, 3), 5, 3, 2, 0", "expected a divisor of `width`"),
        ("DLGpuLearnHash", f"{IDS}, x[0], x[0], x[0], Out(2, 3), 9, 1, 0.1", "an even number"),
        ("DLGpuLearnHash", f"{IDS}, x[0], {IDS}, x[0], Out(2, 3), 9, 0, 0.1", "[3] is expected"),
        ("DLGpuDequantize", f"{CODES}, Out(4, 3), 4, 1.0, 0.0", "is 4; expected 8 or 16"),
        ("DLGpuDequantize", f"{CODES}, Out(4, 3), 16, 1.0, 0.0", "u8; expected 16-bit integers"),
        ("DLGpuLSQRounding", "x, x[0], Out(2, 3), 8, 0.0", "cannot broadcast shape [3] to [2, 3]"),
        pytest.param(
            "DLGpuQuantizedEmbeddingLookup",
            f"{CODES}, {IDS}, Out(2, 3), x[:, :2], 8",
            "shape [2, 1] where [4, 1] is expected",
            marks=pytest.mark.gpu,
        ),
        pytest.param(
            "DLGpuCOOEmbeddingLookUp",
            f"x[0], {IDS}, x[0], {IDS}, Out(2, 3)",
            "shape [2] where [3] is expected",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_invalid_operand_terminates_the_process(request, name, arguments, cause):
    env = {} if request.node.get_closest_marker("gpu") else {"HETU_GPUS": "host"}
    assert_rejected(name, f"{arguments}, version=6", cause, **env)
