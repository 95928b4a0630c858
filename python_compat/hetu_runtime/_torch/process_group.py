"""The backend as a `ProcessGroup`, which replaces PyTorch's own, for the versions before 2.16."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from .barriers import run_monitored_barrier
from .base import CommonBackend
from .work import Work


def _add_overloads(
    method: Callable[..., Any], options_type: Any, depths: tuple[int, ...], fields: str = ""
) -> Callable[..., Any]:
    """Gives `method` the other signatures of the C++ method that it hides.

    `depths` has the nesting of lists that each operand needs. The operands are followed by the
    options, or by the values of their `fields` and a timeout.
    """
    operand_names = method.__code__.co_varnames[1 : len(depths) + 1]
    field_names = {name: {"root": "rootRank", "op": "reduceOp"}[name] for name in fields.split()}
    field_names["timeout"] = "timeout"

    def call_overload(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[-1]) is options_type and not kwargs:
            return method(self, *args)
        operands = [*args[: len(depths)], *map(kwargs.pop, operand_names[len(args) :])]
        values = dict(zip(field_names, args[len(depths) :]), **kwargs)
        opts = values.pop("opts", None) or options_type()
        for name, value in values.items():
            if name not in field_names:
                raise TypeError(f"{method.__name__}() got an unexpected argument {name}={value!r}")
            if value is not None:
                setattr(opts, field_names[name], value)
        return method(self, *map(_nest_operand, operands, depths), opts)

    return call_overload


def _nest_operand(operand: Any, depth: int) -> Any:
    if depth and isinstance(operand, torch.Tensor):
        return [operand]
    return [operand] if depth == 2 and operand and isinstance(operand[0], torch.Tensor) else operand


class HetuProcessGroup(CommonBackend, dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        dist.ProcessGroup.__init__(self, options.group_rank, options.group_size)
        self._store, self._group_name, self._group_desc = options.store, options.group_id, ""
        self._connect(options)
        if torch.__version__ < "2.14":
            _wrap_functions()

    allreduce = _add_overloads(CommonBackend.allreduce, c10d.AllreduceOptions, (1,), "op")
    allreduce_coalesced = _add_overloads(
        CommonBackend.allreduce_coalesced, c10d.AllreduceCoalescedOptions, (1,)
    )
    reduce = _add_overloads(CommonBackend.reduce, c10d.ReduceOptions, (1,), "root op")
    broadcast = _add_overloads(CommonBackend.broadcast, c10d.BroadcastOptions, (1,), "root")
    allgather = _add_overloads(CommonBackend.allgather, c10d.AllgatherOptions, (2, 1))
    allgather_coalesced = _add_overloads(
        CommonBackend.allgather_coalesced, c10d.AllgatherOptions, (0, 0)
    )
    all_gather_single = _allgather_base = _add_overloads(
        CommonBackend.all_gather_single, c10d.AllgatherOptions, (0, 0)
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _add_overloads(
        CommonBackend.all_gather_single_coalesced, c10d.AllgatherOptions, (0, 0)
    )
    gather = _add_overloads(CommonBackend.gather, c10d.GatherOptions, (2, 1), "root")
    scatter = _add_overloads(CommonBackend.scatter, c10d.ScatterOptions, (1, 2), "root")
    reduce_scatter = _add_overloads(
        CommonBackend.reduce_scatter, c10d.ReduceScatterOptions, (1, 2), "op"
    )
    reduce_scatter_single = _reduce_scatter_base = _add_overloads(
        CommonBackend.reduce_scatter_single, c10d.ReduceScatterOptions, (0, 0)
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _add_overloads(
        CommonBackend.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions, (0, 0)
    )
    all_to_all_single = alltoall_base = _add_overloads(
        CommonBackend.all_to_all_single, c10d.AllToAllOptions, (0, 0, 0, 0)
    )
    alltoall = _add_overloads(CommonBackend.alltoall, c10d.AllToAllOptions, (0, 0))
    barrier = _add_overloads(CommonBackend.barrier, c10d.BarrierOptions, ())

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        run_monitored_barrier(self._launcher, timeout)

    def _start_coalescing(self, _device: object) -> None:
        self._launcher.start_coalescing()

    def _end_coalescing(self, _device: object) -> Work:
        return self._launcher.end_coalescing()

    @property
    def _device_types(self) -> list[Any]:
        """Empty during creation, when PyTorch would attach a flight recorder to a C++ backend."""
        return [torch.device("cpu"), torch.device("cuda")] if self._is_registered() else []

    @property
    def supports_splitting(self) -> bool:
        """True only during creation, when PyTorch reads it to decide on connecting `device_id`."""
        return not self._is_registered()

    def _is_registered(self) -> bool:
        return self in distributed_c10d._world.pg_map

    def _get_backend(self, _device: object) -> HetuProcessGroup:
        return self

    def _get_backend_name(self) -> str:
        return self.getBackendName()

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return str(self._group_name)

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._group_desc

    def setGroupDesc(self, description: str) -> None:
        self._group_desc = description


@functools.cache
def _wrap_functions() -> None:
    """Extends two functions that test for a built-in backend, wherever they have been imported."""
    batch_isend_irecv, monitored_barrier = dist.batch_isend_irecv, dist.monitored_barrier

    @functools.wraps(batch_isend_irecv)
    def start_batch(p2p_op_list: list[Any]) -> Any:
        if not torch.cuda.is_initialized():
            return batch_isend_irecv(p2p_op_list)
        distributed_c10d._check_p2p_op_list(p2p_op_list)
        group, tensor = p2p_op_list[0].group or dist.group.WORLD, p2p_op_list[0].tensor
        if not (isinstance(group, HetuProcessGroup) and tensor.is_cuda):
            return batch_isend_irecv(p2p_op_list)
        # Through NCCL, a send and a receive progress together only as one request.
        group._start_coalescing(tensor.device)
        try:
            return batch_isend_irecv(p2p_op_list)
        finally:
            group._end_coalescing(tensor.device)

    @functools.wraps(monitored_barrier)
    def run_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        backend = group or dist.group.WORLD
        if not isinstance(backend, HetuProcessGroup):
            return monitored_barrier(group, timeout, wait_all_ranks)
        if isinstance(timeout, (int, float)):
            timeout = timedelta(seconds=timeout)
        return backend.monitored_barrier(timeout)

    replacements: list[tuple[object, Any]] = [
        (batch_isend_irecv, start_batch),
        (monitored_barrier, run_barrier),
    ]
    for members in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
        for original, wrapper in replacements:
            if members.get(wrapper.__name__) is original:
                members[wrapper.__name__] = wrapper
