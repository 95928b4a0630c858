"""Collectives on pickled Python objects."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._call_group import is_call_group_open
from ._errors import UnavailableError
from ._lifecycle import Communicator
from ._native import ALL_GATHER, BROADCAST, HOST
from ._operand import Operand


def broadcast_object(communicator: Communicator, value: Any, root: int) -> Any:
    def broadcast_array(array: NDArray[Any]) -> NDArray[Any]:
        return _run_collective(communicator, BROADCAST, array, array, root)

    if communicator.handle.rank == root:
        _exchange_pickles(broadcast_array, value, [root])
        return value
    return pickle.loads(_exchange_pickles(broadcast_array, None, [root])[0])


def all_gather_object(communicator: Communicator, value: Any) -> list[Any]:
    size = communicator.handle.size

    def all_gather_array(array: NDArray[Any]) -> NDArray[Any]:
        output = np.empty(size * array.size, array.dtype)
        return _run_collective(communicator, ALL_GATHER, array, output, 0)

    return list(map(pickle.loads, _exchange_pickles(all_gather_array, value, list(range(size)))))


def _exchange_pickles(
    exchange: Callable[[NDArray[Any]], NDArray[Any]], value: Any, senders: list[int]
) -> list[memoryview]:
    """Returns the pickle of each of `senders`. If one cannot pickle its value, all ranks raise."""
    if is_call_group_open():
        raise ValueError("a call that returns objects cannot be deferred by a group() block")
    error = None
    try:
        payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as cause:
        error, payload = cause, f"{type(cause).__name__}: {cause}".encode(errors="replace")
    headers = exchange(np.array([len(payload), error is not None], np.int64)).reshape(-1, 2)
    block = np.zeros(max(len(payload), headers[:, 0].max()), np.uint8)
    block[: len(payload)] = np.frombuffer(payload, np.uint8)
    blocks = exchange(block[: headers[:, 0].max()]).reshape(len(senders), -1)
    if error is not None:
        raise error
    payloads = [received[:length].data for received, length in zip(blocks, headers[:, 0])]
    for rank, message, has_failed in zip(senders, payloads, headers[:, 1]):
        if has_failed:
            raise pickle.PicklingError(
                f"rank {rank} cannot pickle its value: {str(message, 'utf-8')}"
            )
    return payloads


def _run_collective(
    communicator: Communicator, kind: int, source: NDArray[Any], target: NDArray[Any], root: int
) -> NDArray[Any]:
    """Runs on the host, or through the GPUs if only they connect the ranks. Returns `target`."""
    handle = communicator.handle
    try:
        _native.try_run_collective(handle, kind, source, target, "sum", root, source.size)
        return target
    except UnavailableError:
        device = handle.get_device()
        device = _native.get_current_device() if device == HOST else device
        if device == HOST:
            raise
    buffers = [_native.Memory(array.nbytes, device) for array in (source, target)]
    operands = [
        Operand(buffer.address, array.size, array.shape, array.dtype.name, buffer, device)
        for buffer, array in zip(buffers, (source, target))
    ]

    def copy_bytes(byte_count: int, *ends: tuple[int, int]) -> None:
        arrays = [(address, (), location) for address, location in ends]
        _native.copy_strided((), byte_count, HOST, 0, *arrays)

    copy_bytes(source.nbytes, (source.ctypes.data, HOST), (buffers[0].address, device))
    has_input = _native.get_buffer_usage(handle, kind, root).has_input
    in_operand = operands[0] if has_input else None
    _native.run_collective(handle, kind, in_operand, operands[1], "sum", root, source.size)
    handle.synchronize()
    copy_bytes(target.nbytes, (buffers[1].address, device), (target.ctypes.data, HOST))
    return target
