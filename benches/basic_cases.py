"""Calls of the operators of ABI version 1, each with its PyTorch equivalent."""

import ctypes
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional as F

from operator_timing import ATEN, Case, OperatorCall, create_int_tensor, create_random


def get_memory_bound_cases(rows: int, width: int) -> Iterator[Case]:
    x, other, y, m, v = (create_random(rows, width) for _ in range(5))
    scale, bias, dscale, dbias = (create_random(width) for _ in range(4))
    mean = create_random(rows, 1)
    variance = create_random(rows, 1)
    size = x.nbytes
    seed = ctypes.c_uint64()
    yield "relu", OperatorCall("DLGpuRelu", x, y), partial(torch.relu, x)
    yield "tanh", OperatorCall("DLGpuTanh", x, y), partial(torch.tanh, x)
    add = partial(OperatorCall, "DLGpuMatrixElementwiseAdd")
    yield "add", add(x, other, y, 0), partial(torch.add, x, other)
    yield "add a row", add(x, bias, y, 0), partial(torch.add, x, bias)
    yield "scale", OperatorCall("DLGpuMatrixMultiplyByConst", x, 0.5, y), partial(torch.mul, x, 0.5)
    call = OperatorCall("DLGpuBroadcastShapeSimple", bias, y, None, create_int_tensor(1, width))
    yield "broadcast", call, bias.expand(rows, width).contiguous
    call = OperatorCall(
        "DLGpuTransposeSimple", x, y.view(width, rows), create_int_tensor(0, 0, 0, 0, 1, 0)
    )
    yield "transpose", call, x.T.contiguous
    part = create_random(rows, width // 2)
    call = OperatorCall(
        "DLGpuSliceSimple",
        x,
        part,
        create_int_tensor(0, width // 4, 0, 0, 0, 0),
        traffic_bytes=size,
    )
    yield "slice", call, x[:, width // 4 : -width // 4].contiguous
    halves = part, part.clone()
    yield "concat", OperatorCall("DLGpuConcat", *halves, y, 1), partial(torch.cat, halves, 1)
    images = x.view(-1, 4, 32, 32)
    padded = F.pad(images, (0, 1, 0, 1))
    call = OperatorCall("DLGpuPad", images, padded, (0, 1, 0, 1), 4, 0, 0)
    yield "pad 32 to 33", call, partial(F.pad, images, (0, 1, 0, 1))
    call = OperatorCall("DLGpuPad_gradient", padded, images, (0, 1, 0, 1), 4, 0)
    yield "crop 33 to 32", call, padded[..., :32, :32].contiguous
    yield "sum rows", OperatorCall("DLGpuReduceSum", x, mean, (1,), 1), partial(torch.sum, x, 1)
    yield "sum columns", OperatorCall("DLGpuReduceSum", x, dbias, (0,), 1), partial(torch.sum, x, 0)
    yield "softmax", OperatorCall("DLGpuSoftmax", x, y), partial(torch.softmax, x, 1)
    call = OperatorCall("CuDNN_DLGpuSoftmaxGradient", x, other, y)
    yield "softmax gradient", call, partial(torch._softmax_backward_data, other, x, 1, x.dtype)
    call = OperatorCall("DLGpuSoftmaxCrossEntropy", x, other, mean)
    yield "cross-entropy", call, partial(F.cross_entropy, x, other, reduction="none")
    call = OperatorCall("DLGpuLayerNormalization", x, scale, bias, mean, variance, y, 1e-5)
    yield "layer norm", call, partial(torch.layer_norm, x, (width,), scale, bias)
    arrays = other, x, scale, y, dscale, dbias, mean, variance
    backward = ATEN.native_layer_norm_backward.default
    baseline = partial(backward, other, x, (width,), mean, variance, scale, bias, (True,) * 3)
    yield (
        "layer norm gradient",
        OperatorCall("DLGpuLayerNormalizationGradient", *arrays, 1e-5),
        baseline,
    )
    call = OperatorCall("DLGpuDropout", x, 0.5, y, ctypes.byref(seed))
    yield "dropout", call, partial(torch.dropout, x, 0.5, True)
    ids = torch.randperm(rows, device="cuda")
    call = OperatorCall("DLGpuEmbeddingLookUp", x, ids.float(), y)
    yield "embedding", call, partial(torch.embedding, x, ids)
    call = OperatorCall("SGDOptimizerSparseUpdate", y, ids.float(), x, 1e-3, traffic_bytes=3 * size)
    yield "sparse SGD step", call, partial(y.index_add_, 0, ids, x, alpha=-1e-3)
    call = OperatorCall("SGDOptimizerUpdate", y, x, 1e-3, traffic_bytes=3 * size)
    yield "SGD step", call, partial(y.add_, x, alpha=-1e-3)
    call = OperatorCall(
        "AdamOptimizerUpdate", y, x, m, v, 1e-3, 0.9, 0.99, 0.5, 0.5, 1e-8, traffic_bytes=7 * size
    )
    state = [y], [x], [m], [v], [], [create_random() + 1]
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 1e-8}
    yield (
        "Adam step",
        call,
        partial(torch._fused_adam_, *state, **settings, amsgrad=False, maximize=False),
    )


def get_image_cases(*shape: int) -> Iterator[Case]:
    x, y, dy = (create_random(*shape) for _ in range(3))
    scale, bias, mean, variance, dscale, dbias = (create_random(shape[1]) for _ in range(6))
    name = "CuDNN_DLGpuBatch_Normalization"
    # Each reads its inputs twice: for the statistics, and for the output.
    arguments = x, scale, bias, y, 0.1, 1e-5, mean, variance, None, None
    call = OperatorCall(name, *arguments, traffic_bytes=3 * x.nbytes)
    yield "batch norm", call, partial(F.batch_norm, x, mean, variance, scale, bias, True)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, scale, bias)]
    output = F.batch_norm(leaves[0], None, None, *leaves[1:], True)
    arguments = dy, x, scale, y, dscale, dbias, 1e-5, None, None
    call = OperatorCall(f"{name}_gradient", *arguments, traffic_bytes=5 * x.nbytes)
    yield "batch norm gradient", call, partial(torch.autograd.grad, output, leaves, dy, True)
    call = OperatorCall("CuDNN_DLGpuMax_Pooling2d", x, 2, 2, F.max_pool2d(x, 2), 0, 2)
    yield "max pool", call, partial(F.max_pool2d, x, 2)


def get_product_cases() -> Iterator[Case]:
    for *batch, m, k, n in (128, 3072, 256), (1024,) * 3, (4096,) * 3, (64, 512, 64, 512):
        a = create_random(*batch, m, k)
        b = create_random(*batch, k, n)
        c = create_random(*batch, m, n)
        call = OperatorCall("DLGpuBatchMatrixMultiply", a, 0, b, 0, c)
        yield f"matmul {'x'.join(map(str, (*batch, m, k, n)))}", call, partial(torch.matmul, a, b)
    for n, c, side, k, size, step in (
        (128, 16, 32, 16, 3, 1),
        (128, 32, 16, 32, 3, 1),
        (128, 64, 8, 64, 3, 1),
        (128, 128, 4, 128, 3, 1),
        (32, 32, 112, 32, 3, 1),
        (64, 64, 56, 64, 3, 1),
        (64, 256, 14, 1024, 1, 1),
        (64, 3, 224, 64, 7, 2),
    ):
        x = create_random(n, c, side, side)
        filters = create_random(k, c, size, size)
        pad = size // 2
        baseline = partial(torch.conv2d, x, filters, None, step, pad)
        y, title = baseline(), f"{n}x{c}x{side}x{side}, {k} of {size}x{size}"
        yield f"conv {title}", OperatorCall("CuDNN_DLGpuConv2d", x, filters, y, pad, step), baseline
        settings = None, (step,) * 2, (pad,) * 2, (1, 1), False, (0, 0), 1
        backward = partial(ATEN.convolution_backward.default, y, x, filters, *settings)
        call = OperatorCall("CuDNN_DLGpuConv2d_Gradient_of_Data", filters, y, x.clone(), pad, step)
        yield "its data gradient", call, partial(backward, (True, False, False))
        call = OperatorCall(
            "CuDNN_DLGpuConv2d_Gradient_of_Filter", x, y, filters.clone(), pad, step
        )
        yield "its filter gradient", call, partial(backward, (False, True, False))
