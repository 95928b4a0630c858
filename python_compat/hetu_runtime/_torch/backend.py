"""Creates the backend of a process group, as the class that the installed PyTorch supports."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from . import memory
from .barriers import run_monitored_barrier
from .base import CommonBackend, hide_from_dynamo
from .process_group import HetuProcessGroup
from .work import CudaWork, Work

#: Before this version `Backend` has no Python constructor, or hides most methods of its works.
_FIRST_BACKEND_VERSION = "2.16"
_FLIGHT_RECORDER_VARIABLES = {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}


class HetuBackend(CommonBackend, Backend):
    supports_splitting = True

    def __init__(self, options: Any) -> None:
        Backend.__init__(self, options.group_rank, options.group_size)
        self._connect(options)
        # The flight recorder costs more than a small call, so the program must ask for it.
        if _FLIGHT_RECORDER_VARIABLES.isdisjoint(os.environ):
            getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("hetu")

    def split(self, store: Any, ranks: list[int], opts: Any) -> HetuBackend | None:
        """Returns the backend of the group of `ranks`, or None if this rank is not one of them."""
        if self._rank not in ranks:
            return None
        options = _DistributedBackendOptions()
        options.store, options.group_id, options.timeout = store, opts.group_name, opts._timeout
        options.group_rank, options.group_size = ranks.index(self._rank), len(ranks)
        options.global_ranks_in_group = [self._launcher.global_ranks[rank] for rank in ranks]
        return HetuBackend(options)

    def perform_nocolor_split(self, _device: object) -> None:
        """A new group needs no call from the ranks that are not in it."""

    def start_coalescing(self) -> None:
        self._launcher.start_coalescing()

    def end_coalescing(self) -> Work:
        return self._launcher.end_coalescing()

    def monitored_barrier(self, opts: Any, _wait_all_ranks: bool) -> None:
        run_monitored_barrier(self._launcher, opts.timeout)


hide_from_dynamo(HetuBackend, HetuProcessGroup, CudaWork)


def create_backend(options: Any) -> object:
    """`options` is PyTorch's `_DistributedBackendOptions`."""
    memory.install_hooks(_is_hetu_group)
    if torch.__version__ >= _FIRST_BACKEND_VERSION:
        return HetuBackend(options)
    return HetuProcessGroup(options)


def _is_hetu_group(group: Any) -> bool:
    """Whether this backend runs the CPU collectives of `group`."""
    cpu = torch.device("cpu")
    return cpu in group._device_types and isinstance(group._get_backend(cpu), CommonBackend)
