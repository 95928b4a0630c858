"""Mixture of experts, gathers, scatters, interpolation and the later layout operators."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from operator_timing import ATEN, Case, OperatorCall, create_random

EXPERT_COUNT = 8


def get_cases(rows: int, width: int) -> Iterator[Case]:
    yield from get_moe_cases(rows, width)
    yield from get_layout_cases(rows, width)
    yield from get_indexing_cases(rows, width)


def get_moe_cases(rows: int, width: int) -> Iterator[Case]:
    """No token is dropped, which spares PyTorch a mask. It also gets each slot as one int64."""
    token_count, capacity = rows // 2, rows // EXPERT_COUNT
    tokens, slots = create_random(token_count, width), create_random(rows, width)
    token_output, slot_output = torch.empty_like(tokens), torch.empty_like(slots)
    first, second = torch.randperm(rows, device="cuda").chunk(2)
    experts = [(choice // capacity).float() for choice in (first, second)]
    locations = [(choice % capacity).float() for choice in (first, second)]
    gates = [create_random(token_count, 1) for _ in range(2)]

    def dispatch_tokens(*choices: Tensor) -> Tensor:
        result = torch.zeros_like(slots)
        for choice in choices:
            result.index_copy_(0, choice, tokens)
        return result

    def combine_tokens() -> Tensor:
        return (slots.index_select(0, first) * gates[0]).addcmul_(
            slots.index_select(0, second), gates[1]
        )

    def compute_slot_gradient() -> Tensor:
        result = torch.zeros_like(slots).index_add_(0, first, tokens * gates[0])
        return result.index_add_(0, second, tokens * gates[1])

    name = "DLGpuLayoutTransformTop"
    call = OperatorCall(f"{name}1", tokens, experts[0], locations[0], slot_output, capacity)
    yield "MoE dispatch, top-1", call, partial(dispatch_tokens, first)
    call = OperatorCall(f"{name}2", tokens, *experts, *locations, slot_output, capacity)
    yield "MoE dispatch, top-2", call, partial(dispatch_tokens, first, second)
    name, routes = "DLGpuReverseLayoutTransformTop", (*experts, *locations, *gates)
    call = OperatorCall(f"{name}2", slots, *routes, token_output, capacity)
    yield "MoE combination, top-2", call, combine_tokens
    call = OperatorCall(f"{name}2GradientData", tokens, *routes, slot_output, capacity)
    yield "MoE combination gradient", call, compute_slot_gradient
    arrays = tokens, slots, experts[0], locations[0], create_random(token_count)
    call = OperatorCall(f"{name}1GradientGate", *arrays, capacity, traffic_bytes=2 * tokens.nbytes)
    yield "MoE gate gradient", call, lambda: (tokens * slots.index_select(0, first)).sum(1)
    call = OperatorCall("DLGpuHA2ALayoutTransform", slots, slot_output, 2, 4)
    yield "all-to-all regrouping", call, slots.view(4, 8, -1).transpose(0, 1).contiguous
    zeros, mask = torch.zeros(rows, device="cuda"), torch.arange(width, device="cuda") >= width // 2
    # The gates of a token's own group, which are half of all, need not be read.
    arrays = slots, zeros, zeros, slot_output
    call = OperatorCall("DLGpuSamMax", *arrays, 2, traffic_bytes=3 * slots.nbytes // 2)
    yield "alignment hinge", call, lambda: (slots - slots[:, :1]).relu_().mul_(mask)


def get_layout_cases(rows: int, width: int) -> Iterator[Case]:
    x, y, half = (create_random(rows, length) for length in (width, width, width // 2))
    call = OperatorCall("DLGpuConcatenate", half, y, 1, width // 2, traffic_bytes=x.nbytes)
    yield "concatenate a part", call, partial(y[:, width // 2 :].copy_, half)
    yield "repeat", OperatorCall("DLGpuRepeat", half, y), partial(half.repeat, 1, 2)
    call = OperatorCall("DLGpuRepeatGradient", x, half)
    yield "repeat gradient", call, partial(x.view(rows, 2, -1).sum, 1)
    yield "roll", OperatorCall("DLGpuRoll", x, (3,), (1,), 1, y), partial(torch.roll, x, 3, 1)
    bounds = (0, 0), (rows, width // 8), (0, 0)
    call = OperatorCall("DLGpuSliceAssignMatrix", x, half, y, *bounds, traffic_bytes=2 * x.nbytes)
    values = half[:, : width // 8]
    yield "slice assignment", call, partial(torch.slice_scatter, x, values, 1, 0, width // 8)


def get_indexing_cases(rows: int, width: int) -> Iterator[Case]:
    x, y = create_random(rows, width), create_random(rows, width)
    row_ids = torch.randperm(rows, device="cuda")
    call = OperatorCall("DLGpuIndexing", x, row_ids.float(), y)
    yield "gather rows", call, partial(x.index_select, 0, row_ids)
    ids = torch.randint(width, (rows, width), device="cuda")
    call = OperatorCall("DLGpuGather", x, ids.float(), y, 1)
    yield "gather elements", call, partial(torch.gather, x, 1, ids)
    call = OperatorCall("DLGpuGatherGradient", x, ids.float(), y, 1)
    yield "gather elements gradient", call, lambda: torch.zeros_like(x).scatter_add_(1, ids, x)

    matrices, (i, j) = x.view(-1, 32, 32), torch.tril_indices(32, 32, -1, device="cuda")
    packed, offsets = create_random(len(matrices), len(i)), i * 32 + j
    flat = matrices.flatten(1)
    create_call = partial(OperatorCall, version=6)
    # Memory is read in whole sectors of 32 bytes.
    traffic_bytes = len(matrices) * len((offsets // 8).unique()) * 32 + packed.nbytes
    call = create_call("DLGpuTrilLookup", matrices, packed, -1, traffic_bytes=traffic_bytes)
    yield "lower triangle", call, partial(flat.index_select, 1, offsets)
    call = create_call("DLGpuTrilLookupGradient", packed, y.view(-1, 32, 32), -1)
    yield (
        "lower triangle gradient",
        call,
        lambda: torch.zeros_like(flat).index_copy_(1, offsets, packed),
    )

    large = x.view(-1, 8, 32, 32)
    small = create_random(len(large), 8, 16, 16)
    call = OperatorCall("DLGpuBicubicInterpolate", small, y.view_as(large), 0)
    yield "bicubic, 16 to 32", call, partial(F.interpolate, small, (32, 32), mode="bicubic")
    call = OperatorCall("DLGpuBicubicInterpolateGradient", small, large, 0)
    arguments = large, (32, 32), small.shape, False
    yield "bicubic gradient", call, partial(ATEN.upsample_bicubic2d_backward, *arguments)
