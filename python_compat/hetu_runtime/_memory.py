"""Arrays in memory that the ranks of a host share."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from . import _native


def allocate_shared(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], int]:
    """Returns an uninitialized array and its address. `shape` and `dtype` must be valid."""
    return _native.allocate_shared(shape, dtype, math.prod(shape) * dtype.itemsize)


def wrap_as_tensor(data: NDArray[np.uint8], shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns a PyTorch tensor whose storage is `data`. It is not a view of another tensor."""
    torch = sys.modules["torch"]
    storage = torch.from_numpy(data).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = np.float64) -> Any:
    """Like numpy.empty, but ranks on one host access the array in place, with no copy.

    With a PyTorch dtype it returns a tensor.
    """
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        data = empty(lengths, f"V{dtype.itemsize}").reshape(-1).view(np.uint8)
        return wrap_as_tensor(data, lengths, dtype)
    dtype = np.dtype(dtype)
    byte_count = math.prod(lengths) * dtype.itemsize
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot be in shared memory")
    if min(lengths, default=0) < 0 or byte_count >= 2**63:
        raise ValueError(f"shape {lengths} has a negative length or needs 2**63 bytes or more")
    return allocate_shared(lengths, dtype)[0]


@contextlib.contextmanager
def use_shared_memory() -> Iterator[None]:
    """Makes numpy allocate arrays of 16 KiB or more in shared memory, as `empty` does.

    It applies to the current thread or asyncio task. The arrays may outlive the block. An array
    that does not fit in shared memory is allocated as usual.
    """
    scope = _native.NumpyAllocatorScope()
    try:
        yield
    finally:
        scope.close()
