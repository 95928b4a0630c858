"""The methods that PyTorch calls on a backend, for either of its base classes.

A call with `asyncOp=False` returns None, as with ProcessGroupNCCL.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

from .._call_group import open_call_group
from .._native import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    ScaledSum,
    try_tensor_all_to_all_uneven,
)
from .barriers import run_barrier
from .launcher import Call, Launcher
from .tensor_lists import (
    allocate_flat,
    check_count,
    get_counts,
    get_single,
    pack_tensors,
    unpack_tensors,
)
from .work import Work

_SUM = ReduceOp.SUM
#: By the value of the enum, whose own comparison is slow.
_OP_NAMES = {
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}
_MIN_BROADCAST_BYTES = 128 << 10
_CPU = torch.device("cpu")


class Collectives:
    _launcher: Launcher
    _rank: int
    _size: int

    def allreduce(self, tensors: list[Any], opts: Any) -> Work | None:
        tensor = get_single(tensors, "tensors")
        op, source = _prepare_reduction(opts, tensor)
        return self._launcher.run_collective(ALL_REDUCE, source, tensor, opts.asyncOp, op)

    def allreduce_coalesced(self, tensors: list[Any], opts: Any) -> Work | None:
        prepared = [_prepare_reduction(opts, tensor) for tensor in tensors]
        op = prepared[0][0] if prepared else "sum"
        sources = [source for _, source in prepared]
        run = functools.partial(self._launcher.group.all_reduce, sources, tensors, op)
        return self._launcher.submit(Call(run, _get_device(tensors), tensors), opts.asyncOp)

    def reduce(self, tensors: list[Any], opts: Any) -> Work | None:
        tensor = get_single(tensors, "tensors")
        op, source = _prepare_reduction(opts, tensor)
        root = opts.rootRank
        return self._launcher.run_collective(REDUCE, source, tensor, opts.asyncOp, op, root)

    def broadcast(self, tensors: list[Any], opts: Any) -> Work | None:
        tensor, root = get_single(tensors, "tensors"), opts.rootRank
        return self._launcher.run_collective(BROADCAST, tensor, tensor, opts.asyncOp, "sum", root)

    def all_gather_single(self, output: Any, input: Any, opts: Any) -> Work | None:
        count = input.numel()
        check_count(output.numel(), count * self._size, "output")
        is_async = opts.asyncOp
        return self._launcher.run_collective(ALL_GATHER, input, output, is_async, "sum", 0, count)

    def all_gather_single_coalesced(
        self, outputs: list[Any], inputs: list[Any], opts: Any
    ) -> Work | None:
        check_count(len(outputs), len(inputs), "the list of outputs")
        runs = []
        for index, (output, input) in enumerate(zip(outputs, inputs)):
            count = input.numel()
            check_count(output.numel(), count * self._size, f"outputs[{index}]")
            runs.append(self._launcher.bind_collective(ALL_GATHER, input, output, count=count))
        return self._launcher.submit(_group_calls(runs, outputs), opts.asyncOp)

    def allgather(
        self, output_tensors: list[list[Any]], input_tensors: list[Any], opts: Any
    ) -> Work | None:
        outputs = get_single(output_tensors, "output_tensors")
        input, launcher = get_single(input_tensors, "input_tensors"), self._launcher
        if not self._prefers_broadcasts(input):
            is_submitted, work = launcher.try_block_list(
                ALL_GATHER, input, outputs, outputs, opts.asyncOp
            )
            if is_submitted:
                return work
        return launcher.submit(self._plan_all_gather(outputs, input), opts.asyncOp)

    def allgather_coalesced(
        self, output_lists: list[list[Any]], input_list: list[Any], opts: Any
    ) -> Work | None:
        """`output_lists[r]` gets the `input_list` of rank r."""
        check_count(len(output_lists), self._size, "output_lists")
        template = input_list[0] if input_list else torch.empty(0, device=_CPU)
        counts = get_counts(input_list, "input_list", template, len(input_list))
        for rank, outputs in enumerate(output_lists):
            name = f"output_lists[{rank}]"
            for index, count in enumerate(get_counts(outputs, name, template, len(counts))):
                check_count(count, counts[index], f"{name}[{index}]")
        outputs = [output for outputs in output_lists for output in outputs]
        source = pack_tensors(input_list, template, sum(counts))
        return self._launcher.submit(self._plan_gather(ALL_GATHER, source, outputs), opts.asyncOp)

    def gather(
        self, output_tensors: list[list[Any]], input_tensors: list[Any], opts: Any
    ) -> Work | None:
        input, root = get_single(input_tensors, "input_tensors"), opts.rootRank
        if root != self._rank:
            return self._launcher.run_collective(GATHER, input, None, opts.asyncOp, "sum", root)
        outputs = get_single(output_tensors, "output_tensors")
        is_submitted, work = self._launcher.try_block_list(
            GATHER, input, outputs, outputs, opts.asyncOp, "sum", root
        )
        if is_submitted:
            return work
        self._check_blocks(outputs, "gather_list", input)
        return self._launcher.submit(self._plan_gather(GATHER, input, outputs, root), opts.asyncOp)

    def gather_single(self, output: Any, input: Any, opts: Any) -> Work | None:
        count, root = input.numel(), opts.rootRank
        if root == self._rank:
            check_count(output.numel(), count * self._size, "output")
        target = output if root == self._rank else None
        is_async = opts.asyncOp
        return self._launcher.run_collective(GATHER, input, target, is_async, "sum", root, count)

    def scatter(
        self, output_tensors: list[Any], input_tensors: list[list[Any]], opts: Any
    ) -> Work | None:
        output, root = get_single(output_tensors, "output_tensors"), opts.rootRank
        count, source = output.numel(), None
        if root == self._rank:
            inputs = get_single(input_tensors, "input_tensors")
            is_submitted, work = self._launcher.try_block_list(
                SCATTER, output, inputs, [output], opts.asyncOp, "sum", root
            )
            if is_submitted:
                return work
            self._check_blocks(inputs, "scatter_list", output)
            source = pack_tensors(inputs, output, count * self._size)
        is_async = opts.asyncOp
        return self._launcher.run_collective(SCATTER, source, output, is_async, "sum", root, count)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any) -> Work | None:
        count, (op, source) = output.numel(), _prepare_reduction(opts, input)
        check_count(input.numel(), count * self._size, "input")
        is_async = opts.asyncOp
        return self._launcher.run_collective(REDUCE_SCATTER, source, output, is_async, op, 0, count)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Any], inputs: list[Any], opts: Any
    ) -> Work | None:
        check_count(len(outputs), len(inputs), "the list of outputs")
        runs = []
        for index, (output, input) in enumerate(zip(outputs, inputs)):
            count, (op, source) = output.numel(), _prepare_reduction(opts, input)
            check_count(input.numel(), count * self._size, f"inputs[{index}]")
            runs.append(
                self._launcher.bind_collective(REDUCE_SCATTER, source, output, op, 0, count)
            )
        return self._launcher.submit(_group_calls(runs, outputs), opts.asyncOp)

    def reduce_scatter(
        self, output_tensors: list[Any], input_tensors: list[list[Any]], opts: Any
    ) -> Work | None:
        output = get_single(output_tensors, "output_tensors")
        inputs = get_single(input_tensors, "input_tensors")
        if op_name := _get_op_name(opts.reduceOp):
            is_submitted, work = self._launcher.try_block_list(
                REDUCE_SCATTER, output, inputs, [output], opts.asyncOp, op_name
            )
            if is_submitted:
                return work
        counts = get_counts(inputs, "input_list", output, self._size)
        check_count(output.numel(), counts[self._rank], "output")
        if len(set(counts)) == 1:
            source = pack_tensors(inputs, output, sum(counts))
            return Collectives.reduce_scatter_single(self, output, source, opts)
        runs = []
        for root, input in enumerate(inputs):
            op, source = _prepare_reduction(opts, input)
            runs.append(self._launcher.bind_collective(REDUCE, source, output, op, root))
        return self._launcher.submit(_group_calls(runs, [output]), opts.asyncOp)

    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any,
    ) -> Work | None:
        in_counts = self._get_split_counts(input, input_split_sizes, "input")
        out_counts = self._get_split_counts(output, output_split_sizes, "output")
        if output_split_sizes or input_split_sizes:
            run = self._bind_all_to_all(input, output, in_counts, out_counts)
            return self._launcher.submit(Call(run, output.device, [output]), opts.asyncOp)
        is_async, count = opts.asyncOp, in_counts[0]
        return self._launcher.run_collective(ALL_TO_ALL, input, output, is_async, "sum", 0, count)

    def alltoall(
        self, output_tensors: list[Any], input_tensors: list[Any], opts: Any
    ) -> Work | None:
        check_count(len(input_tensors), self._size, "input_tensor_list")
        template = input_tensors[0]
        in_counts = get_counts(input_tensors, "input_tensor_list", template, self._size)
        out_counts = get_counts(output_tensors, "output_tensor_list", template, self._size)
        source = pack_tensors(input_tensors, template, sum(in_counts))
        target = allocate_flat(template, sum(out_counts))
        run = self._bind_all_to_all(source, target, in_counts, out_counts)
        unpack = functools.partial(unpack_tensors, target, output_tensors)
        return self._launcher.submit(Call(run, target.device, output_tensors, unpack), opts.asyncOp)

    def send(self, tensors: list[Any], dstRank: int, tag: int) -> Work:
        return self._launcher.start_message(True, get_single(tensors, "tensors"), dstRank, tag)

    def recv(self, tensors: list[Any], srcRank: int, tag: int) -> Work:
        return self._launcher.start_message(False, get_single(tensors, "tensors"), srcRank, tag)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Work:
        return self._launcher.start_message(False, get_single(tensors, "tensors"), None, tag)

    def barrier(self, opts: Any) -> Work | None:
        return run_barrier(self._launcher, opts)

    def _check_blocks(self, tensors: list[Any], name: str, template: Any) -> None:
        expected = template.numel()
        for index, count in enumerate(get_counts(tensors, name, template, self._size)):
            if count != expected:
                check_count(count, expected, f"{name}[{index}]")

    def _prefers_broadcasts(self, input: Any) -> bool:
        """Whether an all-gather is faster as broadcasts, which send a block once to each host."""
        return self._launcher.spans_hosts and (
            input.is_cpu and input.numel() * input.element_size() >= _MIN_BROADCAST_BYTES
        )

    def _plan_all_gather(self, outputs: list[Any], input: Any) -> Call:
        counts = get_counts(outputs, "tensor_list", input, self._size)
        check_count(input.numel(), counts[self._rank], "tensor")
        if len(set(counts)) == 1 and not self._prefers_broadcasts(input):
            return self._plan_gather(ALL_GATHER, input, outputs)
        unpack_tensors(input, [outputs[self._rank]])
        bind = self._launcher.bind_collective
        runs = [bind(BROADCAST, output, output, root=root) for root, output in enumerate(outputs)]
        return _group_calls(runs, outputs)

    def _plan_gather(self, kind: int, source: Any, outputs: list[Any], root: int = 0) -> Call:
        count = source.numel()
        target = allocate_flat(source, count * self._size)
        run = self._launcher.bind_collective(kind, source, target, "sum", root, count)
        return Call(run, source.device, outputs, functools.partial(unpack_tensors, target, outputs))

    def _get_split_counts(self, tensor: Any, split_sizes: list[int], name: str) -> list[int]:
        """Returns the number of elements for each rank. `split_sizes` counts rows."""
        row_count, *row_shape = tensor.shape or (1,)
        if not split_sizes and row_count % self._size == 0:
            return [tensor.numel() // self._size] * self._size
        if len(split_sizes) != self._size or sum(split_sizes) != row_count or min(split_sizes) < 0:
            raise ValueError(
                f"{name}_split_sizes is {split_sizes}, which does not divide the {row_count} rows "
                f"of {name} among {self._size} ranks"
            )
        row_length = math.prod(row_shape)
        return [split_size * row_length for split_size in split_sizes]

    def _bind_all_to_all(self, *arguments: Any) -> Callable[[], object]:
        launcher = self._launcher
        return lambda: (
            try_tensor_all_to_all_uneven(launcher.handle, *arguments)
            or launcher.group.all_to_all_uneven(*arguments)
        )


def _get_op_name(reduce_op: Any) -> str | None:
    return "sum" if reduce_op == _SUM else _OP_NAMES.get(reduce_op.op.value)


def _prepare_reduction(opts: Any, tensor: Any) -> tuple[str | ScaledSum, Any]:
    """Returns the package's op, and the tensor to reduce with it."""
    reduce_op = opts.reduceOp
    if name := _get_op_name(reduce_op):
        return name, tensor
    if reduce_op.op != ReduceOp.PREMUL_SUM:
        raise ValueError(f"op is {reduce_op.op}, but must be a reduction such as ReduceOp.SUM")
    _, factor = reduce_op.__getstate__()
    if isinstance(factor, torch.Tensor):
        # Reading a factor on a GPU would block the host, and fail during graph capture.
        return "sum", tensor.detach() * factor.detach().reshape(())
    return ScaledSum(factor), tensor


def _get_device(tensors: list[Any]) -> Any:
    return tensors[0].device if tensors else _CPU


def _group_calls(runs: list[Callable[[], None]], outputs: list[Any]) -> Call:
    """In a call group, an invalid argument of any call is raised before the first has run."""

    def run_all() -> None:
        with open_call_group():
            for run in runs:
                run()

    return Call(run_all, _get_device(outputs), outputs)
