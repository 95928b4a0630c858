"""Sorting, top-k, cumulative sums, unique ids, and the merging of the rows of repeated ids."""

import ctypes
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from operator_timing import ATEN, Case, OperatorCall, create_random

#: The workspace, its size and the number of bits in an id, none of which is read.
WORKSPACE = None, ctypes.c_size_t(0), 32
#: float32 indices are exact up to this length.
MAX_ROW_LENGTH = 1 << 24


def get_cases(rows: int, width: int) -> Iterator[Case]:
    x = torch.randn(rows, width, device="cuda")
    yield from get_sort_cases(x)
    yield from get_top_k_cases(x)
    yield from get_cumulative_sum_cases(x)
    yield from get_unique_cases(26 * rows, "batch")
    yield from get_unique_cases(x.numel() // 4, "large batch")
    yield from get_segment_cases(x)


def view_as_long_rows(x: Tensor) -> Tensor:
    return x.view(-1, min(x.numel(), MAX_ROW_LENGTH))


def get_sort_cases(x: Tensor) -> Iterator[Case]:
    values, indices = torch.empty_like(x), torch.empty_like(x)
    matrices = {f"rows of {length}": x.view(-1, length) for length in (16, 128, 1024, 4096)}
    matrices |= {"medium rows": x.view(-1, min(x.numel(), 1 << 16))}
    matrices |= {"longest rows": view_as_long_rows(x)}
    for name, matrix in matrices.items():
        outputs = values.view_as(matrix), None, indices.view_as(matrix)
        call = OperatorCall("DLGpuArgsort", matrix, *outputs, 1, 0)
        yield f"sort, {name}", call, partial(torch.sort, matrix, dim=1)


def get_top_k_cases(x: Tensor) -> Iterator[Case]:
    long_rows, medium_rows = view_as_long_rows(x), x.view(-1, min(x.numel() // 2, 1 << 15))
    for name, matrix, k in (
        ("2 of 16", x.view(-1, 16)[: len(x)], 2),
        ("8 of 256", x.view(-1, 256), 8),
        ("1 of 1024", x.view(-1, 1024), 1),
        ("256 of 1024", x.view(-1, 1024), 256),
        ("50 of medium rows", medium_rows, 50),
        ("10 of longest rows", long_rows, 10),
        ("an eighth of longest rows", long_rows, long_rows.shape[1] // 8),
    ):
        call = OperatorCall("DLGpuTopKIdx", matrix, create_random(len(matrix), k), k)
        yield f"top-k, {name}", call, partial(torch.topk, matrix, k)


def get_cumulative_sum_cases(x: Tensor) -> Iterator[Case]:
    y = torch.empty_like(x)
    tokens = x.view(-1, 16)[: len(x)]
    for name, matrix, axis in (
        ("along rows", x, 1),
        ("along columns", x, 0),
        ("one row", x.view(-1), 0),
        ("tokens of 16 experts", tokens, 0),
    ):
        output = y.view(-1)[: matrix.numel()].view_as(matrix)
        call = OperatorCall("DLGpuCumsumWithBias", matrix, output, -1.0, axis)
        yield f"cumulative sum, {name}", call, partial(torch.cumsum, matrix, axis)


def create_ids(count: int) -> dict[str, Tensor]:
    ids = {
        "distinct": torch.randperm(count, device="cuda"),
        "Zipf": torch.exp2(15 * create_random(count)) - 1,
        "two-valued": 2 * create_random(count),
    }
    return {name: values.int() for name, values in ids.items()}


def create_unique_call(ids: Tensor) -> OperatorCall:
    outputs = torch.empty_like(ids), ids.new_empty(2 * len(ids) + 2)
    return OperatorCall("DLGpuUniqueIndices", ids, *outputs, *WORKSPACE, version=6)


def get_unique_cases(count: int, size_name: str) -> Iterator[Case]:
    for name, ids in create_ids(count).items():
        baseline = partial(torch.unique, ids, return_inverse=True)
        yield f"unique, {size_name}, {name} ids", create_unique_call(ids), baseline


def get_segment_cases(x: Tensor) -> Iterator[Case]:
    """The baselines of the sums are deterministic, and write as many rows as ours."""
    y = torch.empty_like(x)
    for name, ids in create_ids(len(x)).items():
        unique_call = create_unique_call(ids)
        unique_call.run()
        _, unique_ids, segments = unique_call.tensors
        distinct_ids, inverse = torch.unique(ids, return_inverse=True)
        baseline = partial(ATEN.embedding_dense_backward.default, x, inverse, len(x), -1, False)
        call = OperatorCall("DLGpuDedupGrad", x, segments, y, version=6)
        yield f"segment sums, {name} ids", call, baseline
        arguments = ids, x, unique_ids, y, *WORKSPACE
        call = OperatorCall("DLGpuReduceIndexedSlice", *arguments, version=6)
        yield f"reduce slices, {name} ids", call, baseline
        traffic_bytes = x[: len(distinct_ids)].nbytes + y.nbytes
        create_call = partial(OperatorCall, traffic_bytes=traffic_bytes, version=6)
        baseline = partial(torch.embedding, x, inverse)
        call = create_call("DLGPUReorderIntoLookup", segments, x, y)
        yield f"expand segments, {name} ids", call, baseline
        if name == "distinct":
            call = create_call("DLGpuDedupLookup", x, segments, y)
            yield "first rows of segments", call, baseline
