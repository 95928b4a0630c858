"""Elementwise and random operators: each kernel path, and the formulas with the most arithmetic."""

import ctypes
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional as F

from operator_timing import ATEN, Case, OperatorCall, create_random


def get_cases(rows: int, width: int) -> Iterator[Case]:
    x, other, y = (create_random(rows, width) for _ in range(3))
    integers, integer_output = (100 * x).int(), (100 * y).int()
    size, create_call = x.nbytes, partial(OperatorCall, version=6)
    yield "GELU", create_call("DLGpuGelu", x, y), partial(F.gelu, x)
    call = create_call("DLGpuGeluGradient", x, other, y)
    yield "GELU gradient", call, partial(ATEN.gelu_backward.default, other, x)
    yield "power", create_call("DLGpuPower", x, y, 1.7), partial(torch.pow, x, 1.7)
    yield "sine", create_call("DLGpuSin", x, y), partial(torch.sin, x)
    call = create_call("DLGpuBinaryCrossEntropyWithLogits", x, other, y)
    baseline = partial(F.binary_cross_entropy_with_logits, x, other, reduction="none")
    yield "cross-entropy of logits", call, baseline
    call = create_call("DLGpuArange", 0.0, float(x.numel()), 1.0, y.view(-1))
    yield "arange", call, partial(torch.arange, x.numel(), dtype=x.dtype, device="cuda")

    a, b, total = (integers.view(torch.int8).clone() for _ in range(3))
    call = create_call("DLGpuMatrixElementwiseAddSimple", a, b, total)
    yield "add int8", call, partial(torch.add, a, b)
    thresholds = create_random(rows, 1)
    call = create_call("DLGpuGetLargerThan", x, thresholds, integer_output)
    yield "threshold of each row", call, lambda: (x.abs() >= thresholds).int()
    alpha, odd_x, odd_y = create_random(1), x.view(-1)[:-1], y.view(-1)[:-1]
    call = create_call("DLGpuAdd_", odd_y, odd_x, alpha, 1e-3, traffic_bytes=3 * size)
    yield "add with a device scalar", call, partial(odd_y.addcmul_, odd_x, alpha, value=1e-3)

    call = create_call("DLGpuDropoutGradient_recompute", x, 0.5, y, ctypes.c_uint64(1))
    yield "dropout gradient, recomputed", call, partial(torch.dropout, x, 0.5, True)
    call = create_call("DLGpuRandomInt", integer_output, 0, 1000)
    yield "random integers", call, partial(integer_output.random_, 0, 1000)
