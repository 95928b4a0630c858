"""Converts between a list of tensors and the flat tensor that a collective takes."""

from __future__ import annotations

from typing import Any

import torch

from .._memory import empty
from .._native import try_copy_tensor_list

#: A smaller flat tensor gains less from shared memory than its allocation costs.
_MIN_SHARED_BYTES = 128 << 10


def get_single(items: list[Any], name: str) -> Any:
    if len(items) != 1:
        raise ValueError(f"{name} has {len(items)} entries, but must have 1: a rank has one device")
    return items[0]


def get_counts(tensors: list[Any], name: str, template: Any, size: int) -> list[int]:
    """Checks that there are `size` tensors like `template`, and returns their element counts."""
    if len(tensors) != size:
        raise ValueError(f"{name} has {len(tensors)} tensors, but must have {size}")
    expected = template.dtype, template.device, torch.strided
    for index, tensor in enumerate(tensors):
        if (actual := (tensor.dtype, tensor.device, tensor.layout)) != expected:
            raise ValueError(
                f"{name}[{index}] has the dtype, device and layout {actual}, but needs {expected}"
            )
    return [tensor.numel() for tensor in tensors]


def check_count(actual: int, expected: int, name: str) -> None:
    if actual != expected:
        raise ValueError(f"{name} has {actual} elements, but must have {expected}")


def allocate_flat(template: Any, count: int) -> Any:
    if template.is_cpu and count * template.element_size() >= _MIN_SHARED_BYTES:
        return empty(count, template.dtype)
    return torch.empty(count, dtype=template.dtype, device=template.device)


def pack_tensors(tensors: list[Any], template: Any, count: int) -> Any:
    flat = allocate_flat(template, count)
    if not try_copy_tensor_list(flat, tensors, True):
        with torch.no_grad():
            for block, tensor in zip(_split_like(flat, tensors), tensors):
                block.copy_(tensor)
    return flat


def unpack_tensors(flat: Any, tensors: list[Any]) -> None:
    if try_copy_tensor_list(flat, tensors, False):
        return
    # `data` has its own version counter, and only this mode may write to inference tensors.
    with torch.inference_mode():
        for block, tensor in zip(_split_like(flat, tensors), tensors):
            tensor.data.copy_(block)
    if flat.is_cuda:
        stream = torch.cuda.current_stream(flat.device)
        for tensor in (flat, *tensors):
            tensor.record_stream(stream)


def _split_like(flat: Any, tensors: list[Any]) -> list[Any]:
    blocks = flat.reshape(-1).split([tensor.numel() for tensor in tensors])
    return [block.view(tensor.shape) for block, tensor in zip(blocks, tensors)]
