"""Losses, and the reductions other than sums."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional as F

from operator_timing import ATEN, Case, OperatorCall, create_random

create_call = partial(OperatorCall, version=6)
BERT_VOCABULARY_SIZE = 30522
NO_REDUCTION, IGNORED_LABEL = 0, -1


def get_cases(rows: int, width: int) -> Iterator[Case]:
    yield from get_reduction_cases(rows, width)
    yield from get_loss_cases(rows, width, "")
    vocabulary_rows = max(rows * width // BERT_VOCABULARY_SIZE, 1)
    yield from get_loss_cases(vocabulary_rows, BERT_VOCABULARY_SIZE, ", 30522 columns")


def get_reduction_cases(rows: int, width: int) -> Iterator[Case]:
    x, dx, total = create_random(rows, width), create_random(rows, width), create_random(1)
    for axis, name in [(1, "rows"), (0, "columns")]:
        y = create_random(x.shape[1 - axis])
        yield f"max of {name}", create_call("DLGpuMax", x, y, axis), partial(x.amax, axis)
        call = create_call("DLGpuArgmax", x, y.int(), axis)
        yield f"argmax of {name}", call, partial(x.argmax, axis)
    call = create_call("DLGpuReduceNorm2", x, total, (0, 1), 2)
    yield "2-norm", call, partial(torch.linalg.vector_norm, x)
    norms, dnorms = torch.linalg.vector_norm(x, 3, 1, keepdim=True), create_random(rows, 1)
    call = create_call("DLGpuNorm", x, norms, 1, 3)
    yield "3-norm of rows", call, partial(torch.linalg.vector_norm, x, 3, 1)
    call = create_call("DLGpuNormGradient", x, norms, dnorms, dx, 1, 3)
    yield "3-norm gradient", call, lambda: x * x.abs() * (dnorms / norms**2)
    call = create_call("DLGpuNumLessThan", x, dx, total, 0.5, (0, 1), 2, traffic_bytes=x.nbytes)
    yield "count below a constant", call, lambda: (x.abs() < 0.5).sum()
    thresholds = create_random(width)
    call = create_call("DLGpuNumLessThanTensorThreshold", x, dx, total, thresholds, (0, 1), 2)
    yield "flag and count below thresholds", call, lambda: (x.abs() < thresholds).float().sum()


def get_loss_cases(rows: int, width: int, suffix: str) -> Iterator[Case]:
    x, dy, y = (create_random(rows, width) for _ in range(3))
    loss, dloss, total = create_random(rows), create_random(rows), create_random(1)
    classes = torch.randint(width, (rows,), device="cuda")
    labels, p, log_p = classes.float(), x.softmax(1), x.log_softmax(1)
    call = create_call("CuDNN_DLGpuLogSoftmax", x, y)
    yield f"log-softmax{suffix}", call, partial(x.log_softmax, 1)
    call = create_call("CuDNN_DLGpuLogSoftmaxGradient", log_p, dy, y)
    reference = partial(ATEN._log_softmax_backward_data, dy, log_p, 1, x.dtype)
    yield f"log-softmax gradient{suffix}", call, reference
    call = create_call("DLGpuSoftmaxCrossEntropySparse", x, labels, IGNORED_LABEL, loss)
    reference = partial(F.cross_entropy, x, classes, reduction="none")
    yield f"sparse softmax cross-entropy{suffix}", call, reference
    run_nll_backward = partial(
        ATEN.nll_loss_backward, dloss, log_p, classes, None, NO_REDUCTION, IGNORED_LABEL, total[0]
    )
    call = create_call(
        "DLGpuSoftmaxCrossEntropySparse_Gradient", x, labels, dloss, IGNORED_LABEL, y
    )
    yield (
        f"sparse softmax cross-entropy gradient{suffix}",
        call,
        lambda: ATEN._log_softmax_backward_data(run_nll_backward(), log_p, 1, x.dtype),
    )
    arguments = dloss, p, labels, IGNORED_LABEL, y
    call = create_call("DLGpuCrossEntropySparseGradient", *arguments, traffic_bytes=y.nbytes)
    yield f"sparse cross-entropy gradient{suffix}", call, run_nll_backward
    if width == BERT_VOCABULARY_SIZE:
        yield f"softmax{suffix}", create_call("CuDNN_DLGpuSoftmax", x, y), partial(x.softmax, 1)
        call = create_call("CuDNN_DLGpuSoftmaxGradient", p, dy, y)
        yield (
            f"softmax gradient{suffix}",
            call,
            partial(ATEN._softmax_backward_data, dy, p, 1, x.dtype),
        )
    else:
        call = create_call("DLGpuCrossEntropy", p, dy, loss)
        yield "cross-entropy of probabilities", call, lambda: -(dy * p.log()).sum(1)
        call = create_call("DLGpuCrossEntropyGradient", dloss, p, dy, y)
        yield "cross-entropy gradient of probabilities", call, lambda: dy / p * -dloss[:, None]
