"""The handles of asynchronous calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import CommError
from .._native import Request
from .errors import WaitTimeoutError, convert_error


class Work(dist.Work):
    """A call on CPU tensors. In a coalescing block it has no request until the block ends."""

    _future: Any = None
    #: Copies the call's flat output to the program's tensors. None once it has run.
    _unpack: Callable[[], None] | None = None

    def __init__(self, request: Request | None, outputs: list[Any], source_rank: int = -1) -> None:
        dist.Work.__init__(self)
        self._request, self._outputs, self._source = request, outputs, source_rank

    def attach_request(self, request: Request, unpack: Callable[[], None] | None) -> None:
        self._request = request
        if unpack:
            self._unpack, self._unpack_lock = unpack, threading.Lock()
            request.add_done_callback(lambda _: self._unpack_unless_failed())

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in PyTorch, a `timeout` of 0 is no limit."""
        try:
            self._get_request().wait(timeout.total_seconds() if timeout else None)
        except CommError as error:
            raise convert_error(error) from None
        except TimeoutError as error:
            raise WaitTimeoutError(str(error)) from None
        if self._unpack:
            self._run_unpack()
        return True

    def is_completed(self) -> bool:
        """A call that has failed has completed, and `wait` raises its failure."""
        try:
            return self._poll()
        except CommError:
            return True

    def exception(self) -> Exception | None:
        try:
            self._poll()
        except CommError as error:
            return convert_error(error)
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        source = self._get_request().source
        if source is None and self._source < 0:
            raise ValueError("the source rank is unknown: the call is not a completed receive")
        return self._source if source is None else source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            self._future = self._create_future()
        return self._future

    def _create_future(self) -> Any:
        # C++ callers see a failure only if a callback raised it, not after `set_exception`.
        trigger = torch.futures.Future()
        future = trigger.then(lambda completed: completed.value()())
        if self.is_completed():
            trigger.set_result(self.result)
        else:
            self._get_request().add_done_callback(lambda _: trigger.set_result(self.result))
        return future

    def _get_request(self) -> Request:
        if self._request is None:
            raise ValueError("the call has not started: its coalescing block has not ended")
        return self._request

    def _poll(self) -> bool:
        is_completed = self._get_request().is_completed()
        if is_completed and self._unpack:
            self._run_unpack()
        return is_completed

    def _unpack_unless_failed(self) -> None:
        with contextlib.suppress(CommError):
            self._poll()

    def _run_unpack(self) -> None:
        with self._unpack_lock:
            if self._unpack:
                self._unpack()
                self._unpack = None


class CudaWork(Work):
    """As with ProcessGroupNCCL, `wait` and the future make a stream wait, and not the host."""

    _unpack_event: Any = None

    def __init__(self, outputs: list[Any], source_rank: int, device: Any, stream: Any) -> None:
        """`stream` may be made to wait for the call. With None, it is one from PyTorch's pool."""
        super().__init__(None, outputs, source_rank)
        self._device, self._stream = device, stream

    def attach_request(self, request: Request, unpack: Callable[[], None] | None) -> None:
        self._request = request
        if unpack:
            with self._select_waiting_stream():
                unpack()
                self._unpack_event = torch.cuda.current_stream(self._device).record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a `timeout`, it also blocks the host."""
        if timeout:
            super().wait(timeout)
        self._block_stream(torch.cuda.current_stream(self._device))
        return True

    def _poll(self) -> bool:
        return super()._poll() and (self._unpack_event is None or self._unpack_event.query())

    def _create_future(self) -> Any:
        future = torch.futures.Future(devices=[self._device])
        with self._select_waiting_stream():
            future.set_result(self._outputs)
        return future

    def _select_waiting_stream(self) -> Any:
        stream = self._stream or torch.cuda.Stream(self._device)
        self._block_stream(stream)
        return torch.cuda.stream(stream)

    def _block_stream(self, stream: Any) -> None:
        try:
            self._get_request().wait_stream(stream)
        except CommError as error:
            raise convert_error(error) from None
        if self._unpack_event is not None:
            stream.wait_event(self._unpack_event)
