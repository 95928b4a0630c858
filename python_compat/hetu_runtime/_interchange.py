"""Describes arrays that offer DLPack or `__cuda_array_interface__` as operands."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from . import _native
from ._dlpack import CPU_DEVICE_TYPES, CUDA_DEVICE_TYPES, ExportedArray, export_array
from ._native import HOST
from ._operand import (
    Operand,
    StridedView,
    check_output_strides,
    get_device_of_cuda,
    get_dtype_name,
    get_stream_address,
)
from ._retention import Allocation

#: How both protocols name the stream whose `cudaStream_t` is usually written 0.
_LEGACY_DEFAULT_STREAM = 1


def describe_interchange_array(array: Any, stream: Any, is_output: bool) -> Operand | None:
    """Returns None if `array` has neither protocol."""
    interface = getattr(array, "__cuda_array_interface__", None)
    has_dlpack = hasattr(array, "__dlpack__")
    # Before version 3 the interface does not say which stream writes the array.
    if interface and (interface.get("version", 0) >= 3 or not has_dlpack):
        return _describe_cuda_array(array, interface, stream, is_output)
    if not has_dlpack:
        return None
    device_type, index = array.__dlpack_device__()
    if device_type in CPU_DEVICE_TYPES:
        return _create_operand(array, export_array(array, None), HOST, 0, is_output)
    if device_type not in CUDA_DEVICE_TYPES:
        raise TypeError(
            f"a {type(array).__name__} has DLPack device type {device_type}; expected CPU or CUDA"
        )
    address = 0 if stream is None else get_stream_address(stream)
    exported = export_array(array, address or _LEGACY_DEFAULT_STREAM)
    if interface and interface["data"][0] == exported.address:
        exported = exported._replace(is_writable=not interface["data"][1])
    return _create_operand(array, exported, get_device_of_cuda(index), address, is_output)


def _describe_cuda_array(
    array: Any, interface: dict[str, Any], stream: Any, is_output: bool
) -> Operand:
    if interface.get("mask") is not None:
        raise TypeError(f"a {type(array).__name__}'s mask would be ignored; pass a plain array")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        dtype = np.dtype(interface.get("descr", dtype))
    layout = address or 0, shape, interface.get("strides"), get_dtype_name(dtype)
    exported = ExportedArray(*layout, not is_read_only, array)
    # An empty array has no address.
    device = _native.get_device_of_pointer(address) if address else _native.get_current_device()
    device = get_device_of_cuda(0) if device == HOST else device

    producer_stream = interface.get("stream")
    if producer_stream == _LEGACY_DEFAULT_STREAM:
        producer_stream = 0
    call_stream = get_stream_address(stream if stream is not None else producer_stream or 0)
    if producer_stream in (None, call_stream):
        return _create_operand(array, exported, device, call_stream, is_output)
    _native.wait_for_stream(device, call_stream, get_stream_address(producer_stream))
    operand = _create_operand(array, exported, device, call_stream, is_output)
    operand.producer_stream = producer_stream
    return operand


def _create_operand(
    array: Any, exported: ExportedArray, device: int, stream: int, is_output: bool
) -> Operand:
    address, shape, strides, dtype, is_writable, owner = exported
    if is_output and not is_writable:
        raise ValueError(f"the output, a {type(array).__name__} of shape {shape}, is read-only")
    count, itemsize = math.prod(shape), dtype.itemsize
    operand = Operand(address, count, shape, dtype, owner, device, stream)
    packed_strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = list(zip(shape, strides or packed_strides, packed_strides))
    if count and any(length > 1 and stride != packed for length, stride, packed in axes):
        strides = tuple(stride for _, stride, _ in axes)
        if is_output:
            check_output_strides(shape, strides)
        buffer = _native.Memory(count * itemsize, device)
        original, staged = (address, strides, device), (buffer.address, packed_strides, device)
        copy = functools.partial(_native.copy_strided, shape, itemsize, device, stream)
        load = functools.partial(copy, original, staged)
        store = functools.partial(copy, staged, original) if is_output else None
        load()
        operand.view = StridedView(address, itemsize, shape, strides, load, store)
        operand.address, operand.owner = buffer.address, (buffer, owner)
    if device != HOST:
        storage = None if operand.owner is array else operand.owner
        operand.allocation = Allocation(array, count * itemsize, storage)
    return operand
