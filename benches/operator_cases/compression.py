"""The embedding-compression operators."""

from collections.abc import Iterator
from ctypes import c_bool
from functools import partial

import torch
from torch import Tensor

from operator_timing import Case, OperatorCall, create_random

create_call = partial(OperatorCall, version=6)
SCALE = 1 / 255


def create_ids(limit: int, *shape: int) -> Tensor:
    return torch.randint(1, limit, shape, dtype=torch.int32, device="cuda")


def quantize(x: Tensor, scale: Tensor | float = SCALE) -> Tensor:
    return (x / scale).add_(torch.rand_like(x)).clamp_(0, 255).byte()


def calibrate_and_quantize(x: Tensor) -> Tensor:
    low, high = torch.aminmax(x, dim=1, keepdim=True)
    return quantize(x - low, (high - low) / 255)


def get_cases(rows: int, width: int) -> Iterator[Case]:
    x, y = create_random(rows, width), create_random(rows, width)
    codes, pairs, stochastic = quantize(x), create_random(rows, 2), c_bool(True)
    long_ids = torch.randperm(rows, device="cuda")
    ids = long_ids.int()

    call = create_call("DLGpuRoundingToInt", x, codes, SCALE, 0.0, 8, stochastic)
    yield "quantize", call, partial(quantize, x)
    call = create_call("DLGpuDequantize", codes, y, 8, SCALE, 0.0)
    yield "dequantize", call, partial(torch.mul, codes, SCALE)
    call = create_call("DLGpuPrepackEmbedding", x, codes, pairs, 8)
    yield "quantize to each row's range", call, partial(calibrate_and_quantize, x)
    call = create_call("DLGpuQuantizedEmbeddingLookup", codes, ids, y, pairs, 8)
    yield (
        "quantized lookup",
        call,
        lambda: codes[long_ids].mul(pairs[long_ids, :1]).add_(pairs[long_ids, 1:]),
    )
    call = create_call(
        "DLGpuAssignQuantizedEmbeddingUnified", codes, ids, x, SCALE, 0.0, 8, stochastic
    )
    yield "quantized assignment", call, lambda: codes.index_copy_(0, long_ids, quantize(x))

    table = (x * (x < 0.25)).to_sparse_csr()
    offsets, columns = table.crow_indices().int(), table.col_indices().int()
    call = create_call("DLGpuCSREmbeddingLookUp", table.values(), offsets, columns, ids, y)
    yield "CSR lookup of all rows", call, table.to_dense

    keys, hashes = create_ids(1 << 30, rows, width), create_ids(2, rows, width)
    yield (
        "remainder hash",
        create_call("DLGpuModHash", keys, hashes, 97),
        partial(torch.fmod, keys, 97),
    )
    slopes, biases, primes = (create_ids(10**6, width) for _ in range(3))
    call = create_call("DLGpuLearnHash", ids, slopes, biases, primes, y, 1001, c_bool(False), 1e-12)
    yield (
        "dense hash encoding (compute-bound)",
        call,
        lambda: (ids[:, None] * slopes + biases) % primes % 1001 / 500 - 1,
    )
