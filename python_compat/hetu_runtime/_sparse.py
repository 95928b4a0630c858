"""Unpacks the sparse objects of a call into operands, and stores the call's results in them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import _native
from ._native import HOST, RECV, ROWS, SEND, SEND_RECV, Request
from ._operand import Operand
from ._operands import allocate_like, describe_array
from ._sparse_adapters import SparseAdapter, SparseContents, find_adapter

_Shape = tuple[int, ...]
_StreamContext = Callable[[], contextlib.AbstractContextManager[object]]

#: The asynchronous calls that have not stored their results, each with its request once it has one.
_pending_calls: dict[SparseCall, list[Request]] = {}
os.register_at_fork(after_in_child=_pending_calls.clear)


class _InputMatrix(NamedTuple):
    shape: tuple[int, int]
    major: Operand
    minor: Operand | None
    values: Operand


class _SparseInputs(NamedTuple):
    format: int
    is_prod_matmul: bool
    matrices: list[_InputMatrix]


class SparseCall:
    """One rank's part in one call. The outputs change only after the call has succeeded.

    `_native.run_sparse` calls `describe_inputs`, reads `device` and `stream`, and then calls
    `allocate_result` for each result. A request does that on any thread, and then calls `finish`.
    """

    def __init__(self, in_array: Any, out_array: Any, stream: Any) -> None:
        self._in_array, self._out_array, self._stream_argument = in_array, out_array, stream
        self._results: list[SparseContents] = []
        self._enter_stream: _StreamContext = contextlib.nullcontext
        self.device, self.stream = HOST, 0

    def run(
        self,
        handle: _native.Handle,
        kind: int,
        peer: int,
        op: str | _native.ScaledSum = "sum",
        tag: int = 0,
        async_op: bool = False,
    ) -> Request | None:
        """`peer` is the root of a collective, or the peer of a point-to-point call."""
        if kind in (SEND, RECV, SEND_RECV):
            self._has_input, self._has_output = kind != RECV, kind != SEND
            self._is_input_list = self._is_output_list = False
        else:
            usage = _native.get_buffer_usage(handle, kind, peer)
            self._has_input, self._has_output = usage.has_input, usage.writes_output
            self._is_input_list, self._is_output_list = usage.splits_input, usage.joins_output
        self._is_async = bool(async_op)
        self._wait_for_conflicts()
        if not async_op:
            _native.run_sparse(handle, kind, self, op, peer, tag, False)
            self.finish(True)
            return None
        requests = _pending_calls[self] = []
        try:
            request = _native.run_sparse(handle, kind, self, op, peer, tag, True)
        except BaseException:
            _pending_calls.pop(self, None)
            raise
        assert request
        requests.append(request)
        # The request needs the interpreter, whose exit waits only for requests with callbacks.
        request.add_done_callback(lambda _: None)
        return request

    def finish(self, has_succeeded: bool) -> None:
        try:
            with self._enter_stream():
                for contents in self._results if has_succeeded else ():
                    if self._is_output_list:
                        matrix = self._adapter.create_empty(self._template)
                        self._adapter.set_contents(matrix, contents)
                        self._out_array.append(matrix)
                    else:
                        self._adapter.set_contents(self._out_array, contents)
        finally:
            _pending_calls.pop(self, None)

    def _wait_for_conflicts(self) -> None:
        """The library cannot order calls by the arrays that a pending call has yet to allocate."""
        for earlier, requests in _pending_calls.copy().items():
            if requests and (self._writes_object_of(earlier) or earlier._writes_object_of(self)):
                requests[0].wait()

    def _writes_object_of(self, other: SparseCall) -> bool:
        inputs = other._in_array if isinstance(other._in_array, (list, tuple)) else ()
        objects = [other._in_array, other._out_array, *inputs]
        return self._has_output and any(self._out_array is item for item in objects)

    def describe_inputs(self) -> _SparseInputs:
        inputs = self._get_input_matrices()
        matrices = inputs
        if self._has_output and not self._is_output_list:
            matrices = [*inputs, self._out_array]
        elif self._has_output and not isinstance(self._out_array, list):
            raise ValueError(
                "out_array must be a list, to which the matrices are appended, "
                f"not {type(self._out_array).__name__}"
            )
        # The device is set first, because a send reports its error on the peer's transport.
        self._template_array = _find_template_array(matrices)
        operand = describe_array(self._template_array, self._stream_argument, is_output=False)
        self.device, self.stream = operand.device, operand.stream
        if self._is_async and self.device != HOST:
            self._enter_stream = _bind_current_stream(self._template_array)

        adapters = [_get_adapter(matrix) for matrix in matrices]
        self._template, self._adapter = matrices[-1], adapters[-1]
        self._format = self._adapter.get_format(self._template)
        for adapter, matrix in zip(adapters, matrices):
            if adapter.get_format(matrix) != self._format:
                raise ValueError(
                    "the sparse matrices of a call must have one format, but one is a "
                    f"{type(matrix).__name__} and another a {type(self._template).__name__}"
                )
        described = list(map(self._describe_matrix, adapters, inputs))
        return _SparseInputs(self._format, adapters[0].is_prod_matmul, described)

    def allocate_result(
        self,
        shape: tuple[int, int],
        array_shapes: tuple[_Shape, _Shape, _Shape],
        index_dtype: str,
        value_dtype: str,
        is_canonical: bool,
    ) -> tuple[int, int, int]:
        """Allocates the major index, minor index and value arrays, and returns their addresses."""
        required_dtypes = self._adapter.required_dtypes
        if required_dtypes and required_dtypes != (index_dtype, value_dtype):
            raise TypeError(
                f"Hetu's sparse arrays cannot hold {index_dtype} indices with {value_dtype} "
                f"values, only {required_dtypes[0]} with {required_dtypes[1]}"
            )
        # A request has its own stream. Given any stream, an allocation waits for the current one.
        template = self._template_array
        stream = self.stream if self._is_async else self._stream_argument
        minor, minor_address = None, 0
        with self._enter_stream():
            major, major_address = allocate_like(template, array_shapes[0], index_dtype, stream)
            values, values_address = allocate_like(template, array_shapes[2], value_dtype, stream)
            if self._format != ROWS:
                minor, minor_address = allocate_like(template, array_shapes[1], index_dtype, stream)
        self._results.append(SparseContents(shape, major, minor, values, is_canonical))
        return major_address, minor_address, values_address

    def _get_input_matrices(self) -> list[Any]:
        if not self._has_input:
            return []
        if not self._is_input_list:
            return [self._in_array]
        if not isinstance(self._in_array, (list, tuple)) or not self._in_array:
            raise ValueError(
                "in_array must be a list or a tuple with a sparse matrix for each rank, "
                f"not {self._in_array!r:.100}"
            )
        return list(self._in_array)

    def _describe_matrix(self, adapter: SparseAdapter, matrix: Any) -> _InputMatrix:
        contents, stream = adapter.get_contents(matrix), self._stream_argument
        major = adapter.describe_indices(contents.major, stream)
        minor = None if self._format == ROWS else adapter.describe_indices(contents.minor, stream)
        values = describe_array(contents.values, stream, is_output=False)
        return _InputMatrix(contents.shape, major, minor, values)


def _bind_current_stream(array: Any) -> _StreamContext:
    """Returns a context that gives another thread this thread's stream in the array's framework."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return functools.partial(torch.cuda.stream, torch.cuda.current_stream(array.device))
    if not (cupy and isinstance(array, cupy.ndarray)):
        return contextlib.nullcontext
    stream = cupy.cuda.get_current_stream(array.device.id)

    @contextlib.contextmanager
    def enter_stream() -> Iterator[None]:
        with array.device, stream:
            yield

    return enter_stream


def _get_adapter(matrix: Any) -> SparseAdapter:
    if adapter := find_adapter(matrix):
        return adapter
    raise TypeError(
        f"expected a sparse matrix, since another argument is sparse, not {type(matrix).__name__}"
    )


def _find_template_array(matrices: list[Any]) -> Any:
    """Returns an array of the results' framework and device: the output's, or else an input's."""
    for matrix in reversed(matrices):
        adapter = find_adapter(matrix)
        if adapter and (array := adapter.get_template_array(matrix)) is not None:
            return array
    raise TypeError("expected a sparse matrix with arrays, to determine the framework and device")
