"""Runs the backend's calls on the package's process groups."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from .. import _native
from .._call_group import open_call_group
from .._errors import CommError, MismatchError, WaitTimeoutError
from .._native import ScaledSum, try_run_block_list, try_run_collective, try_start_collective
from .._operand import get_device_of_cuda
from ..distributed import ProcessGroup, init_process_group
from .errors import ERROR_TYPES, RendezvousError, convert_error, convert_errors
from .gloo import GlooTransport
from .work import CudaWork, Work

_logger = logging.getLogger("hetu_runtime")


class Call(NamedTuple):
    #: Makes the blocking calls of the package, which a call group can defer.
    run: Callable[[], object]
    device: Any
    outputs: list[Any]
    #: Copies a flat output to `outputs`.
    unpack: Callable[[], None] | None = None
    #: Starts the same call by itself, which a sparse tensor requires.
    start: Callable[[], Any] | None = None


class Launcher:
    """Makes a call blocking, asynchronous or part of a coalescing block."""

    def __init__(self, options: Any) -> None:
        """`options` is PyTorch's `_DistributedBackendOptions`."""
        self._store, self._name = options.store, options.group_id
        self.timeout: timedelta = options.timeout
        self.global_ranks = list(options.global_ranks_in_group or range(options.group_size))
        transport = GlooTransport(self._store)
        self.group = self._create_group(
            self.global_ranks, options.group_rank, self._name, transport
        )
        self.handle = self.group._handle
        self.spans_hosts = transport.has_links
        self.call_count = 0
        #: The calls of the open coalescing block.
        self._deferred: list[tuple[Call, Work]] | None = None
        self._unpacking_works: WeakValueDictionary[int, Work] = WeakValueDictionary()
        self._pair_groups: dict[int, ProcessGroup] = {}
        #: Set by the first call on CUDA tensors that all ranks take part in.
        self.cuda_stream: Any = None

    def run_collective(
        self,
        kind: int,
        source: Any,
        target: Any,
        is_async: bool,
        op: str | ScaledSum = "sum",
        root: int = 0,
        count: int | None = None,
    ) -> Work | None:
        """The fast paths for plain tensors, and otherwise `submit`."""
        if self._deferred is None:
            try:
                if not is_async:
                    if try_run_collective(
                        self.handle, kind, source, target, op, root, count
                    ) or self._try_queue(kind, (source, target), op, root, count):
                        self.call_count += 1
                        return None
                elif request := try_start_collective(
                    self.handle, kind, source, target, op, root, count
                ):
                    self.call_count += 1
                    return Work(request, [] if target is None else [target])
            except CommError as error:
                raise convert_error(error) from None
        run = self.bind_collective(kind, source, target, op, root, count)
        start = partial(self.group._start_collective, kind, source, target, None, op, root, count)
        if target is None:
            return self.submit(Call(run, source.device, [], start=start), is_async)
        return self.submit(Call(run, target.device, [target], start=start), is_async)

    def try_block_list(
        self,
        kind: int,
        tensor: Any,
        blocks: list[Any],
        outputs: list[Any],
        is_async: bool,
        op: str = "sum",
        root: int = 0,
    ) -> tuple[bool, Work | None]:
        """The fast path for plain CPU tensors, with one like `tensor` for each rank in `blocks`.

        Returns whether it has made the call, and its work. Other ranks may pack their lists.
        """
        if self._deferred is not None:
            return False, None
        try:
            if is_async:
                request = _native.try_start_block_list(self.handle, kind, tensor, blocks, op, root)
                is_submitted, work = bool(request), Work(request, outputs) if request else None
            else:
                is_submitted = try_run_block_list(self.handle, kind, tensor, blocks, op, root)
                work = None
        except CommError as error:
            raise convert_error(error) from None
        self.call_count += is_submitted
        return is_submitted, work

    def bind_collective(
        self,
        kind: int,
        source: Any,
        target: Any,
        op: str | ScaledSum = "sum",
        root: int = 0,
        count: int | None = None,
    ) -> Callable[[], None]:
        def run() -> None:
            if not try_run_collective(self.handle, kind, source, target, op, root, count):
                self.group._run_collective(kind, source, target, None, op, root, count)

        return run

    def start_message(self, is_send: bool, tensor: Any, peer: int | None, tag: int) -> Work:
        """A receive with `peer=None` takes any source."""
        source_rank = -1 if is_send or peer is None else peer
        group = self.group
        if peer is not None and self._deferred is None:
            try:
                request = _native.try_start_tensor_message(self.handle, is_send, tensor, peer, tag)
            except CommError as error:
                raise convert_error(error) from None
            if request:
                return Work(request, [tensor], source_rank)
            if tensor.is_cuda and (pair_group := self._get_pair_group(peer)):
                group, peer = pair_group, 1 - pair_group.rank
        method: Callable[..., object] = group.send if is_send else group.recv
        run = partial(method, tensor, peer, tag=tag)
        call = Call(run, tensor.device, [tensor], start=partial(run, async_op=True))
        return self._start(call, _create_work(call.device, call.outputs, source_rank))

    def submit(self, call: Call, is_async: bool) -> Work | None:
        """Runs, starts or defers a collective."""
        self.call_count += 1
        self._register_device(call.device)
        if is_async or self._deferred is not None:
            work = self._start(call, _create_work(call.device, call.outputs, -1, self.cuda_stream))
            return work if is_async else None
        try:
            call.run()
        except CommError as error:
            raise convert_error(error) from None
        if call.unpack:
            call.unpack()
        return None

    def start_coalescing(self) -> None:
        self._deferred = []

    def end_coalescing(self) -> Work:
        """Starts the block's calls as one request."""
        deferred, self._deferred = self._deferred or [], None
        device = deferred[0][0].device if deferred else torch.device("cpu")
        self._register_device(device)
        request = self._start_request(deferred)
        unpacking_works = [work for call, work in deferred if call.unpack]

        def wait_for_unpacking() -> None:
            for work in unpacking_works:
                work.wait()

        outputs = [output for call, _ in deferred for output in call.outputs]
        block_work = _create_work(device, outputs)
        block_work.attach_request(request, wait_for_unpacking if unpacking_works else None)
        return block_work

    def wait_for_unpacking(self) -> None:
        # Unlike iteration, `valuerefs` is safe while another thread starts a call.
        for reference in self._unpacking_works.valuerefs():
            if work := reference():
                work.wait()

    def set_timeout(self, timeout: timedelta) -> None:
        for group in [*self._pair_groups.values(), self.group]:
            group._handle.set_timeout(timeout.total_seconds())
        self.timeout = timeout

    @contextlib.contextmanager
    def extend_timeout(self, timeout: timedelta) -> Iterator[None]:
        """For a call that has its own `timeout`. At its end, the group has its timeout again."""
        self.handle.set_timeout((self.timeout + timeout).total_seconds())
        try:
            yield
        finally:
            self.handle.set_timeout(self.timeout.total_seconds())

    def abort(self, reason: str | None) -> None:
        for group in [*self._pair_groups.values(), self.group]:
            group.abort(reason)

    def close(self) -> None:
        """Waits for the pending calls, and logs their failure, which their works also raise.

        An exception here would leave PyTorch unable to initialize again.
        """
        for group in [*self._pair_groups.values(), self.group]:
            try:
                group.stop()
            except MismatchError as error:
                # Through NCCL, this can be the first report of an invalid result.
                raise convert_error(error) from None
            except CommError as error:
                _logger.warning(
                    "process group %s was destroyed after a failure: %s", self._name, error
                )

    def _try_queue(
        self, kind: int, tensors: tuple[Any, Any], op: str | ScaledSum, root: int, count: int | None
    ) -> bool:
        """Queues a call on plain CUDA tensors on the current stream."""
        tensor = tensors[tensors[0] is None]
        if self.cuda_stream is None or not tensor.is_cuda:
            return False
        index = tensor.get_device()
        place = index, get_device_of_cuda(index), torch._C._cuda_getCurrentRawStream(index)
        self.group._communicator.register_gpu_thread()
        return _native.try_queue_cuda_collective(self.handle, kind, tensors, op, root, count, place)

    def _start(self, call: Call, work: Work) -> Work:
        if self._deferred is not None:
            self._deferred.append((call, work))
        elif call.start:
            with convert_errors():
                work.attach_request(call.start(), None)
        else:
            self._start_request([(call, work)])
        return work

    def _start_request(self, calls: list[tuple[Call, Work]]) -> _native.Request:
        with convert_errors(), open_call_group(async_op=True) as request:
            for call, _ in calls:
                call.run()
        assert request
        for call, work in calls:
            work.attach_request(request, call.unpack)
            if call.unpack and call.device.type == "cpu":
                self._unpacking_works[id(work)] = work
        return request

    def _register_device(self, device: Any) -> None:
        if self.cuda_stream is None and device.type == "cuda":
            self.cuda_stream = torch.cuda.Stream(device)

    def _get_pair_group(self, peer: int) -> ProcessGroup | None:
        """A group's first call on a GPU needs all its ranks, so until then two ranks use their own.

        Both ranks decide alike, since creating it blocks.
        """
        rank, size = self.group.rank, self.group.size
        is_required = self.cuda_stream is None and size > 2 and peer != rank and 0 <= peer < size
        if is_required and peer not in self._pair_groups:
            first, second = sorted((rank, peer))
            name = f"{self._name}/pair {first} {second}"
            global_ranks = [self.global_ranks[first], self.global_ranks[second]]
            self._pair_groups[peer] = self._create_group(global_ranks, int(rank > peer), name)
        return self._pair_groups.get(peer)

    def _create_group(
        self, global_ranks: list[int], rank: int, name: str, transport: GlooTransport | None = None
    ) -> ProcessGroup:
        # A program may select its GPU later, so the first call on CUDA tensors initializes it.
        try:
            group = init_process_group(
                len(global_ranks),
                rank,
                backend="host",
                timeout=self.timeout,
                store=self._store,
                group_name=name,
                global_ranks=global_ranks,
                transport=transport,
            )
        except CommError as error:
            if isinstance(error, WaitTimeoutError) or error.__cause__:
                raise RendezvousError(str(error)) from error.__cause__
            raise convert_error(error) from None
        group._communicator.exception_types = ERROR_TYPES
        return group


def _create_work(
    device: Any, outputs: list[Any], source_rank: int = -1, cuda_stream: Any = None
) -> Work:
    if device.type == "cuda":
        return CudaWork(outputs, source_rank, device, cuda_stream)
    return Work(None, outputs, source_rank)
