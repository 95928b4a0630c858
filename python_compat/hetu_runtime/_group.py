"""ProcessGroup: the methods of cupyx.distributed's backend, and a few more."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _messages, _native, _objects, _retention
from ._call_group import open_call_group, start_request, submit_call
from ._errors import CommError
from ._lifecycle import Communicator
from ._native import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    Request,
    ScaledSum,
    try_run_collective,
)
from ._operands import describe_array
from ._sparse import SparseCall
from ._sparse_adapters import is_sparse

if TYPE_CHECKING:
    from typing_extensions import Self


class ProcessGroup:
    """A communicator. All its ranks make the same collective calls in the same order.

    Calls on host arrays block. Calls on GPU arrays are queued on `stream`, or if that is None on
    the arrays' current stream. An output may be the input. With `async_op=True` a call only
    starts, and returns a `Request`.

    Calls on sparse matrices block also on a GPU. They replace the output's contents, or append to
    an output list.
    """

    def __init__(self, handle: _native.Handle) -> None:
        if not isinstance(handle, _native.Handle):
            raise TypeError(f"cannot create a group from {handle!r}; call init_process_group")
        self.rank: int = handle.rank
        self.size: int = handle.size
        self._n_devices = self.size  # read by programs written for cupyx.distributed
        self._handle = handle
        self._communicator = Communicator(handle)
        # At exit the library closes the group itself, and can then still fail the process.
        weakref.finalize(self, self._communicator.release).atexit = False

    def __repr__(self) -> str:
        return f"<ProcessGroup rank {self.rank} of {self.size}>"

    def all_reduce(
        self,
        in_array: Any,
        out_array: Any,
        op: str | ScaledSum = "sum",
        stream: Any = None,
        async_op: bool = False,
    ) -> Request | None:
        """Reduces to every rank, with a `ScaledSum` or one of the ops "sum", "prod", "max", "min",
        "avg", "band", "bor" and "bxor".

        Two lists of arrays are reduced as one operation for each dtype.
        """
        if async_op:
            return self._start_collective(ALL_REDUCE, in_array, out_array, stream, op=op)
        if not try_run_collective(self._handle, ALL_REDUCE, in_array, out_array, op, 0, None):
            self._run_collective(ALL_REDUCE, in_array, out_array, stream, op=op)
        return None

    def reduce(
        self,
        in_array: Any,
        out_array: Any,
        root: int = 0,
        op: str | ScaledSum = "sum",
        stream: Any = None,
        async_op: bool = False,
    ) -> Request | None:
        """Reduces to `root`. The other ranks' `out_array` is unused."""
        if async_op:
            return self._start_collective(REDUCE, in_array, out_array, stream, op=op, root=root)
        if not try_run_collective(self._handle, REDUCE, in_array, out_array, op, root, None):
            self._run_collective(REDUCE, in_array, out_array, stream, op=op, root=root)
        return None

    def broadcast(
        self, in_out_array: Any, root: int = 0, stream: Any = None, async_op: bool = False
    ) -> Request | None:
        """Copies the array of `root` to every rank."""
        if async_op:
            return self._start_collective(BROADCAST, in_out_array, in_out_array, stream, root=root)
        if not try_run_collective(
            self._handle, BROADCAST, in_out_array, in_out_array, "sum", root, None
        ):
            self._run_collective(BROADCAST, in_out_array, in_out_array, stream, root=root)
        return None

    def reduce_scatter(
        self,
        in_array: Any,
        out_array: Any,
        count: int,
        op: str | ScaledSum = "sum",
        stream: Any = None,
        async_op: bool = False,
    ) -> Request | None:
        """Reduces the r-th block of `count` elements to rank r."""
        if async_op:
            return self._start_collective(
                REDUCE_SCATTER, in_array, out_array, stream, op=op, count=count
            )
        if not try_run_collective(self._handle, REDUCE_SCATTER, in_array, out_array, op, 0, count):
            self._run_collective(REDUCE_SCATTER, in_array, out_array, stream, op=op, count=count)
        return None

    def all_gather(
        self, in_array: Any, out_array: Any, count: int, stream: Any = None, async_op: bool = False
    ) -> Request | None:
        """Concatenates the first `count` elements of each rank, in rank order, on every rank."""
        if async_op:
            return self._start_collective(ALL_GATHER, in_array, out_array, stream, count=count)
        if not try_run_collective(self._handle, ALL_GATHER, in_array, out_array, "sum", 0, count):
            self._run_collective(ALL_GATHER, in_array, out_array, stream, count=count)
        return None

    def scatter(
        self,
        in_array: Any,
        out_array: Any,
        root: int = 0,
        stream: Any = None,
        async_op: bool = False,
    ) -> Request | None:
        """Copies `in_array[r]` of `root` to rank r. The other ranks' `in_array` is unused."""
        if async_op:
            return self._start_collective(SCATTER, in_array, out_array, stream, root=root)
        if not try_run_collective(self._handle, SCATTER, in_array, out_array, "sum", root, None):
            self._run_collective(SCATTER, in_array, out_array, stream, root=root)
        return None

    def gather(
        self,
        in_array: Any,
        out_array: Any,
        root: int = 0,
        stream: Any = None,
        async_op: bool = False,
    ) -> Request | None:
        """Copies rank r's array to `out_array[r]` of `root`. The others' `out_array` is unused."""
        if async_op:
            return self._start_collective(GATHER, in_array, out_array, stream, root=root)
        if not try_run_collective(self._handle, GATHER, in_array, out_array, "sum", root, None):
            self._run_collective(GATHER, in_array, out_array, stream, root=root)
        return None

    def all_to_all(
        self, in_array: Any, out_array: Any, stream: Any = None, async_op: bool = False
    ) -> Request | None:
        """Copies `in_array[r]` of rank s to `out_array[s]` of rank r."""
        if async_op:
            return self._start_collective(ALL_TO_ALL, in_array, out_array, stream)
        if not try_run_collective(self._handle, ALL_TO_ALL, in_array, out_array, "sum", 0, None):
            self._run_collective(ALL_TO_ALL, in_array, out_array, stream)
        return None

    def all_to_all_uneven(
        self,
        in_array: Any,
        out_array: Any,
        in_counts: Sequence[int],
        out_counts: Sequence[int],
        stream: Any = None,
        async_op: bool = False,
    ) -> Request | None:
        """Sends the next `in_counts[r]` elements to rank r, and receives `out_counts[r]`."""
        if async_op:
            return start_request(
                self.all_to_all_uneven, in_array, out_array, in_counts, out_counts, stream
            )
        source = describe_array(in_array, stream, is_output=False)
        target = describe_array(out_array, stream, is_output=True)
        arguments = source, target, in_counts, out_counts
        submit_call(self._communicator, [source, target], _native.run_all_to_all_uneven, arguments)
        return None

    def send(
        self, array: Any, peer: int, stream: Any = None, async_op: bool = False, tag: int = 0
    ) -> Request | None:
        """Sends to `peer`. A small send completes before its receive is posted."""
        if async_op or not _native.try_numpy_send(self._handle, array, peer, tag):
            return _messages.send_array(self._communicator, array, peer, tag, stream, async_op)
        return None

    def recv(
        self,
        out_array: Any,
        peer: int | None,
        stream: Any = None,
        async_op: bool = False,
        tag: int = 0,
    ) -> Any:
        """Receives the next message with `tag` from `peer`, which must have this size and dtype.

        With `peer=None` a host array takes a message from any rank. The call then returns that
        rank, or its request has it as `source`.
        """
        if (
            async_op
            or peer is None
            or not _native.try_numpy_recv(self._handle, out_array, peer, tag)
        ):
            return _messages.receive_array(
                self._communicator, out_array, peer, tag, stream, async_op
            )
        return None

    def send_recv(
        self,
        in_array: Any,
        out_array: Any,
        peer: int,
        stream: Any = None,
        async_op: bool = False,
        tag: int = 0,
    ) -> Request | None:
        """Sends to `peer` and receives from it concurrently."""
        if (
            async_op
            or tag != 0
            or not _native.try_numpy_send_recv(self._handle, in_array, out_array, peer)
        ):
            return _messages.exchange_arrays(
                self._communicator, in_array, out_array, peer, tag, stream, async_op
            )
        return None

    def broadcast_object(self, value: Any = None, root: int = 0) -> Any:
        """Returns the picklable `value` of `root`. The other ranks' `value` is unused."""
        return _objects.broadcast_object(self._communicator, value, root)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's picklable `value`, in rank order."""
        return _objects.all_gather_object(self._communicator, value)

    def barrier(self, async_op: bool = False) -> Request | None:
        """Returns when all ranks have called it. It does not wait for queued GPU work."""
        if async_op:
            return start_request(self.barrier)
        _native.run_barrier(self._handle)
        return None

    @staticmethod
    def group(async_op: bool = False) -> contextlib.AbstractContextManager[Request | None]:
        """Defers this thread's calls, and runs them at the end of the block.

        The results are those of program order, but sends and receives progress
        concurrently, so that their order cannot deadlock. With `async_op=True` the calls only
        start, as the request that `as` binds.
        """
        return open_call_group(async_op)

    def split(self, color: int | None, key: int = 0) -> ProcessGroup | None:
        """Returns the group of the ranks with this `color`, ordered by `key`. All ranks call it."""
        handle = _native.split_communicator(self._handle, color, key)
        return ProcessGroup(handle) if handle else None

    def synchronize(self) -> None:
        """Waits for this rank's requests and queued GPU calls, and raises any failure."""
        try:
            self._handle.synchronize()
        finally:
            _retention.release_completed()

    def stop(self) -> None:
        """Waits for queued calls and closes the group. Leaving a `with` block does the same.

        It raises a failure that no call has raised yet. Calls that wait in other threads raise.
        """
        self._communicator.close()

    def abort(self, reason: str | None = None) -> None:
        """Fails the group on all its ranks, without waiting for them. Any thread may call it.

        Their waiting, queued and later calls raise PeerError, which names this rank and `reason`.
        The processes and their other groups are unaffected. `stop` still frees the group.
        """
        self._handle.abort(reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, exception: BaseException | None, _traceback: object) -> None:
        if isinstance(exception, (Exception, KeyboardInterrupt)) and _native.has_started_requests():
            # The peers may need a call that was skipped before they join a pending request.
            self._handle.interrupt(f"has failed with {exception!r:.300}")
        if not isinstance(exception, KeyboardInterrupt):
            return self.stop()
        # Ctrl-C also fails the queued calls, which must not hide it.
        with contextlib.suppress(CommError):
            return self.stop()

    def _start_collective(
        self,
        kind: int,
        in_array: Any,
        out_array: Any,
        stream: Any,
        op: str | ScaledSum = "sum",
        root: int = 0,
        count: int | None = None,
    ) -> Request | None:
        if request := _native.try_start_collective(
            self._handle, kind, in_array, out_array, op, root, count
        ):
            return request
        if is_sparse(in_array) or is_sparse(out_array):
            return SparseCall(in_array, out_array, stream).run(
                self._handle, kind, root, op, async_op=True
            )
        return start_request(
            self._run_collective, kind, in_array, out_array, stream, op, root, count
        )

    def _run_collective(
        self,
        kind: int,
        in_array: Any,
        out_array: Any,
        stream: Any,
        op: str | ScaledSum = "sum",
        root: int = 0,
        count: int | None = None,
    ) -> None:
        """The general path, for the calls that `try_run_collective` does not run."""
        if is_sparse(in_array) or is_sparse(out_array):
            SparseCall(in_array, out_array, stream).run(self._handle, kind, root, op)
            return None
        if kind == ALL_REDUCE and isinstance(in_array, (list, tuple)):
            return self._run_all_reduce_list(in_array, out_array, op, stream)
        usage = _native.get_buffer_usage(self._handle, kind, root)
        source = target = None
        operands = []
        if usage.has_output:
            target = describe_array(out_array, stream, is_output=usage.writes_output)
            operands.append(target)
        if usage.has_input and target and in_array is out_array:
            source = target
        elif usage.has_input:
            source = describe_array(in_array, stream, is_output=False)
            operands.append(source)
        arguments = kind, source, target, op, root, count
        return submit_call(self._communicator, operands, _native.run_collective, arguments)

    def _run_all_reduce_list(
        self, in_arrays: Sequence[Any], out_arrays: Any, op: str | ScaledSum, stream: Any
    ) -> None:
        if not isinstance(out_arrays, (list, tuple)):
            raise ValueError(
                f"in_array is a list, so out_array must be a list, not {type(out_arrays).__name__}"
            )
        targets = [describe_array(array, stream, is_output=True) for array in out_arrays]
        sources, operands = [], targets.copy()
        for index, array in enumerate(in_arrays):
            if index < len(targets) and array is out_arrays[index]:
                sources.append(targets[index])
            else:
                sources.append(describe_array(array, stream, is_output=False))
                operands.append(sources[-1])
        arguments = sources, targets, op
        # A group validates the operation of each dtype before it runs the first.
        is_mixed = any(target.dtype != targets[0].dtype for target in targets)
        with open_call_group() if is_mixed else contextlib.nullcontext():
            submit_call(self._communicator, operands, _native.run_all_reduce_list, arguments)
