"""The description of an array that the native module reads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._native import HOST
from ._retention import Allocation


@dataclass
class StridedView:
    """A non-empty array for which a call uses a contiguous staging buffer."""

    address: int
    element_size: int
    shape: Sequence[int]
    #: In bytes.
    strides: Sequence[int]
    #: Copies the array's elements to the staging buffer.
    load: Callable[[], None]
    #: For an output, copies them back.
    store: Callable[[], None] | None
    #: Whether `load` and `store` also change the values, which the library's own copy cannot.
    converts_values: bool = False


@dataclass
class Operand:
    """An array as contiguous memory: its own, or a staging buffer if it is strided."""

    address: int
    count: int
    shape: tuple[int, ...]
    dtype: str
    #: Keeps the memory allocated until the call has been submitted.
    owner: object
    device: int = HOST
    stream: int = 0
    view: StridedView | None = None
    #: GPU memory that its allocator could reuse before the queued call has run.
    allocation: Allocation | None = None
    #: Raises if the array's memory has since been freed or reallocated.
    check_memory: Callable[[], None] | None = None
    #: Keeps the stream from being destroyed before the call has been submitted.
    stream_owner: object = None
    #: The stream on which the array's framework uses it, if that must wait for the call.
    producer_stream: int | None = None


class DTypeName(str):
    """A call copies the bytes of a dtype whose name the library does not know."""

    itemsize: int

    def __new__(cls, name: str, itemsize: int) -> DTypeName:
        self = super().__new__(cls, name)
        self.itemsize = itemsize
        return self


@functools.cache
def get_dtype_name(dtype: Any) -> DTypeName:
    """`dtype` is numpy's or PyTorch's."""
    if getattr(dtype, "hasobject", False):
        raise TypeError(
            f"dtype {dtype} refers to Python objects; use broadcast_object or all_gather_object"
        )
    return DTypeName(str(dtype).removeprefix("torch."), dtype.itemsize)


def check_output_strides(shape: Sequence[int], strides: Sequence[int]) -> None:
    if any(length > 1 and not stride for length, stride in zip(shape, strides)):
        raise ValueError(
            f"the output is a broadcast view with strides {strides}; no stride may be 0"
        )


def get_stream_address(stream: Any) -> int:
    """Returns the cudaStream_t of a stream object. An int is the handle itself."""
    if isinstance(stream, int):
        # 0 to 2 name CUDA's default streams; any other handle is a pointer.
        if not (0 <= stream <= 2 or 1 << 16 <= stream < 1 << 63):
            raise ValueError(
                f"stream {stream} is not a cudaStream_t; expected 0, 1, 2 or a pointer"
            )
        return stream
    for name in ("ptr", "cuda_stream"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "handle"):
        return ctypes.c_size_t.from_address(stream.handle.contents.handle).value
    raise TypeError(f"expected a CuPy, PyTorch, Numba or Hetu stream, not {type(stream).__name__}")


@functools.cache
def get_device_of_cuda(cuda_index: int) -> int:
    return _native.get_device_of_cuda(cuda_index)
