"""Call groups, and the work on a call's operands that follows its submission."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from . import _native, _retention
from ._lifecycle import Communicator
from ._native import HOST, Request
from ._operand import Operand

if TYPE_CHECKING:
    from typing_extensions import TypeVar, TypeVarTuple, Unpack

    _Arguments = TypeVarTuple("_Arguments")
    _Result = TypeVar("_Result")


class _ThreadState(threading.local):
    #: The operands of the open group's calls, or None if no group is open.
    group_operands: list[Operand] | None = None


_state = _ThreadState()
atexit.register(Request._shut_down_callbacks)


def is_call_group_open() -> bool:
    return _state.group_operands is not None


@contextlib.contextmanager
def open_call_group(async_op: bool = False) -> Iterator[Request | None]:
    """Defers this thread's calls, and runs or starts them at the end of the outermost block.

    With `async_op` it yields the request of the outermost block.
    """
    if _state.group_operands is not None:
        request = _native.get_group_request() if async_op else None
        if async_op and not request:
            raise ValueError("async_op=True inside a group() block needs group(async_op=True)")
        yield request
        return
    operands: list[Operand] = []
    try:
        _state.group_operands = operands
        request = _native.start_group(bool(async_op))
        yield request
        for operand in operands:
            if operand.check_memory:
                operand.check_memory()
        if request:
            _native.end_group_async(operands)
            for operand in operands:
                if operand.allocation:
                    _retain_in_graph(operand)
            return
        try:
            _native.end_group()
        finally:
            _protect_queued_buffers(operands)
    finally:
        _state.group_operands = None
        _native.cancel_group()


def start_request(
    function: Callable[[Unpack[_Arguments]], object], *arguments: Unpack[_Arguments]
) -> Request | None:
    """Starts the calls that `function` makes, as one request."""
    with open_call_group(async_op=True) as request:
        function(*arguments)
    return request


def submit_call(
    communicator: Communicator,
    operands: list[Operand],
    function: Callable[[_native.Handle, Unpack[_Arguments]], _Result],
    arguments: tuple[Unpack[_Arguments]],
) -> _Result:
    """Calls a `_native.run_*` function, writes back strided outputs and retains GPU buffers.

    In a call group, the last two steps happen when the group ends.
    """
    group_operands = _state.group_operands
    has_views = False
    for operand in operands:
        if operand.view:
            has_views = True
            if operand.view.converts_values and _native.get_group_request():
                raise ValueError(
                    "async_op=True cannot take a lazily conjugated or negated tensor; "
                    "pass tensor.resolve_conj().resolve_neg()"
                )
    if has_views and group_operands is None and Request._check_recent_activity():
        # In a group the library knows the views' memory, and orders the call after requests.
        with open_call_group():
            return submit_call(communicator, operands, function, arguments)
    is_on_gpu = bool(operands) and operands[0].device != HOST
    # Queued work can fail at any time after the call, also while an output is written back.
    if is_on_gpu:
        communicator.register_gpu_thread()
    try:
        result = function(communicator.handle, *arguments)
        if group_operands is not None:
            group_operands += operands
        if has_views:
            for operand in operands:
                if operand.view and group_operands is not None:
                    _native.add_group_view(operand.address, operand.view)
                elif operand.view and operand.view.store:
                    operand.view.store()
        return result
    finally:
        if is_on_gpu and group_operands is None:
            _protect_queued_buffers(operands)


def _retain_in_graph(operand: Operand) -> bool:
    """Returns whether the call is captured. Its graph then keeps the array and its buffer."""
    return _native.retain_in_graph(operand.device, operand.stream, operand)


def _protect_queued_buffers(operands: list[Operand]) -> None:
    """Keeps the arrays' frameworks from using or reusing them before the call has run."""
    by_stream: dict[tuple[int, int], list[_retention.Allocation]] = {}
    for operand in operands:
        if operand.producer_stream is not None:
            _native.wait_for_stream(operand.device, operand.producer_stream, operand.stream)
        if operand.allocation and not _retain_in_graph(operand):
            by_stream.setdefault((operand.device, operand.stream), []).append(operand.allocation)
    for (device, stream), allocations in by_stream.items():
        _retention.retain_allocations(allocations, device, stream)
