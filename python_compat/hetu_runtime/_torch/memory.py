"""Allocates DDP's buckets and FSDP2's communication buffers in shared memory.

A buffer is in shared memory from its creation, so every view of it stays valid. PyTorch's own hook,
`Backend.allocate_tensor`, does not serve: a Python backend has it only in later versions, FSDP2
uses it only on request, and DDP only with a variable that also changes the process's NCCL groups.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import _python_dispatch

from .. import _native
from .._memory import wrap_as_tensor

GroupPredicate = Callable[[Any], bool]

#: A smaller buffer gains less from the zero-copy path than its own memory mapping costs.
_MIN_SHARED_BYTES = 32 << 10
_FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP_ALLOCATORS = ("DefaultAllocMixin.allocate", "ProcessGroupAllocMixin.allocate")


def allocate_tensor(element_count: int, dtype: torch.dtype, spare_count: int = 0) -> torch.Tensor:
    """Returns an uninitialized CPU tensor, in shared memory unless it is small or does not fit.

    PyTorch cannot reallocate shared memory, so `resize_` can add only `spare_count` elements.
    """
    byte_count, padding = element_count * dtype.itemsize, spare_count * dtype.itemsize
    # A dispatch mode, such as that of fake tensors, must see the allocation.
    if byte_count >= _MIN_SHARED_BYTES and _python_dispatch._get_current_dispatch_mode() is None:
        with contextlib.suppress(MemoryError):
            data = np.asarray(_native.Memory.allocate_copy_on_write(byte_count + padding, padding))
            tensor: torch.Tensor = wrap_as_tensor(data, (element_count,), dtype)
            return tensor
    return torch.empty(element_count, dtype=dtype, device="cpu")


@functools.cache
def install_hooks(is_hetu_group: GroupPredicate) -> None:
    """Affects the CPU modules that are later wrapped with a group that `is_hetu_group` accepts."""

    def is_shared_group(group: Any) -> bool:
        is_enabled = os.environ.get("DDP_DISABLE_COMM_MEM") != "1"
        return is_enabled and group.size() > 1 and is_hetu_group(group)

    _patch_reducer(is_shared_group)
    _call_after_import(_FSDP_MODULE, lambda module: _patch_fsdp(module, is_shared_group))


class _BucketAllocationMode(_python_dispatch.TorchDispatchMode):
    """Serves the `at::empty` calls with which DDP's reducer allocates its buckets."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is torch.ops.aten.empty.memory_format
            and len(args[0]) == 1
            and kwargs.get("device") == torch.device("cpu")
            and kwargs.get("dtype") is not None
            and not kwargs.get("pin_memory")
        ):
            (element_count,) = args[0]
            # A hook may pad the bucket in place, as batched PowerSGD does to a square matrix.
            return allocate_tensor(element_count, kwargs["dtype"], 2 * math.isqrt(element_count))
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Affects only this thread, whereas `__enter__` also sets flags of the whole process."""
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            _python_dispatch._pop_mode()


def _patch_reducer(is_shared_group: GroupPredicate) -> None:
    """Replaces `dist.Reducer`, which allocates when it is constructed and when it rebuilds."""
    base: Any = dist.Reducer
    mode = _BucketAllocationMode()

    class SharedMemoryReducer(base):
        def __new__(cls, params: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            arguments = (*args, *kwargs.values())
            groups = (value for value in arguments if isinstance(value, dist.ProcessGroup))
            if any(map(is_shared_group, groups)) and any(tensor.is_cpu for tensor in params):
                return super().__new__(cls)
            return base(params, *args, **kwargs)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            with mode.activate():
                super().__init__(*args, **kwargs)

        @torch._disable_dynamo  # type: ignore[untyped-decorator]
        def _rebuild_buckets(self) -> Any:
            with mode.activate():
                return super()._rebuild_buckets()

    dist.Reducer = SharedMemoryReducer


def _allocate_fsdp_buffer(
    size: Sequence[int], *, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if torch.compiler.is_compiling() or device.type != "cpu" or len(size) != 1:
        return torch.empty(size, dtype=dtype, device=device)
    return allocate_tensor(size[0], dtype)


def _patch_fsdp(module: ModuleType, is_shared_group: GroupPredicate) -> None:
    """Replaces the allocator of each parameter group, unless the program has set its own."""
    lazy_init = module.FSDPParamGroup.lazy_init

    @functools.wraps(lazy_init)
    def initialize_group(self: Any, *args: Any, **kwargs: Any) -> None:
        lazy_init(self, *args, **kwargs)
        if self.device.type == "cpu" and any(
            map(is_shared_group, self.mesh_info.mesh.get_all_groups())
        ):
            for collective in (self._all_gather_comm, self._reduce_scatter_comm):
                if collective.allocate.__qualname__ in _FSDP_ALLOCATORS:
                    collective.allocate = _allocate_fsdp_buffer

    module.FSDPParamGroup.lazy_init = initialize_group


def _call_after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Passes the module to `callback` once the program has imported it, which takes seconds."""

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path, target) if name == module_name else None
            if spec is not None:
                loader: Any = spec.loader
                exec_module = loader.exec_module

                def execute_module(module: ModuleType) -> None:
                    exec_module(module)
                    callback(module)

                loader.exec_module = execute_module
            return spec

    if module_name in sys.modules:
        callback(importlib.import_module(module_name))
    else:
        sys.meta_path.insert(0, Finder())
