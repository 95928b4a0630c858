"""The general path of sends and receives, for the calls that the numpy fast path does not run."""

from __future__ import annotations

from typing import Any

from . import _native
from ._call_group import is_call_group_open, open_call_group, start_request, submit_call
from ._lifecycle import Communicator
from ._native import Request
from ._operand import Operand
from ._operands import describe_array
from ._sparse import SparseCall
from ._sparse_adapters import is_sparse


def send_array(
    communicator: Communicator, array: Any, peer: int, tag: int, stream: Any, async_op: bool = False
) -> Request | None:
    if is_sparse(array):
        call = SparseCall(array, None, stream)
        return call.run(communicator.handle, _native.SEND, peer, tag=tag, async_op=async_op)
    source = describe_array(array, stream, is_output=False)
    if async_op:
        return start_request(
            submit_call, communicator, [source], _native.run_send, (source, peer, tag)
        )
    return submit_call(communicator, [source], _native.run_send, (source, peer, tag))


def receive_array(
    communicator: Communicator,
    array: Any,
    peer: int | None,
    tag: int,
    stream: Any,
    async_op: bool = False,
) -> Request | int | None:
    """Returns the sender's rank if `peer` is None and the call blocks."""
    if is_sparse(array):
        if peer is None:
            raise ValueError("a sparse matrix needs a rank as peer, not peer=None")
        call = SparseCall(None, array, stream)
        return call.run(communicator.handle, _native.RECV, peer, tag=tag, async_op=async_op)
    target = describe_array(array, stream, is_output=True)
    if async_op:
        return start_request(_submit_receive, communicator, target, peer, tag)
    if peer is not None or not target.view or is_call_group_open():
        return _submit_receive(communicator, target, peer, tag)
    # A view may need a call group, from which only a request can return the source.
    request = start_request(_submit_receive, communicator, target, peer, tag)
    assert request
    request.wait()
    return request.source


def exchange_arrays(
    communicator: Communicator,
    in_array: Any,
    out_array: Any,
    peer: int,
    tag: int,
    stream: Any,
    async_op: bool = False,
) -> Request | None:
    if is_sparse(in_array) or is_sparse(out_array):
        call = SparseCall(in_array, out_array, stream)
        return call.run(communicator.handle, _native.SEND_RECV, peer, tag=tag, async_op=async_op)
    source = describe_array(in_array, stream, is_output=False)
    target = describe_array(out_array, stream, is_output=True)
    with open_call_group(async_op) as request:
        submit_call(communicator, [source], _native.run_send, (source, peer, tag))
        submit_call(communicator, [target], _native.run_recv, (target, peer, tag))
    return request


def _submit_receive(
    communicator: Communicator, target: Operand, peer: int | None, tag: int
) -> int | None:
    if peer is None:
        return submit_call(communicator, [target], _native.run_recv_any_source, (target, tag))
    return submit_call(communicator, [target], _native.run_recv, (target, peer, tag))
