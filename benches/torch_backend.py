"""The backend "hetu" versus Gloo through torch.distributed: collectives, overhead and a DDP step.

Tensors are ordinary ones. A size is that of the largest buffer of a rank. Inputs are rewritten
before each call, and each time is the median of the slowest rank's times.
"""

import argparse
import functools
import os
import sys
import time
import timeit
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers "fake"

from common import find_free_port, get_output, report_speedup
from markdown_table import print_header, print_row

KIB_COUNTS = [4**exponent for exponent in range(9)]
MAX_OVERHEAD_MICROSECONDS = 5
Call = Callable[[], object]


def measure_seconds(call: Call, prepare: Call, duration: float) -> float:
    """Repeats `prepare` and `call` for about `duration` seconds, and returns the time of `call`."""

    def measure_calls(count: int) -> float:
        times = []
        for _ in range(count):
            prepare()
            dist.barrier()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        max_times = torch.tensor(times)
        dist.all_reduce(max_times, dist.ReduceOp.MAX)
        return max_times.median().item()

    measure_calls(1)  # The warm-up.
    seconds = measure_calls(3)
    count = min(int(duration / seconds), 200)
    return measure_calls(count) if count > 3 else seconds


def create_calls(
    full: torch.Tensor, output: torch.Tensor, block: torch.Tensor, group: dist.ProcessGroup
) -> dict[str, tuple[Call, torch.Tensor]]:
    """Returns each call with its input. `full` and `output` have a `block` for each rank."""
    rank, size = group.rank(), group.size()
    blocks = list(full.chunk(size))
    root_blocks = blocks if rank == 0 else None
    # The old names are deprecated where the new ones exist.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def exchange_with_neighbors() -> None:
        operations = [
            dist.P2POp(dist.isend, full, (rank + 1) % size, group),
            dist.P2POp(dist.irecv, output, (rank - 1) % size, group),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    return {
        "all_reduce": (lambda: dist.all_reduce(full, group=group), full),
        "reduce": (lambda: dist.reduce(full, 0, group=group), full),
        "broadcast": (lambda: dist.broadcast(full, 0, group), full),
        "all_gather": (lambda: dist.all_gather(blocks, block, group), block),
        "all_gather_into_tensor": (lambda: all_gather(full, block, group), block),
        "reduce_scatter": (lambda: dist.reduce_scatter(block, blocks, group=group), full),
        "reduce_scatter_tensor": (lambda: reduce_scatter(block, full, group=group), full),
        "gather": (lambda: dist.gather(block, root_blocks, 0, group), block),
        "scatter": (lambda: dist.scatter(block, root_blocks, 0, group), full),
        "all_to_all_single": (lambda: dist.all_to_all_single(output, full, group=group), full),
        "batch_isend_irecv": (exchange_with_neighbors, full),
    }


def run_collectives(gloo: dist.ProcessGroup, options: argparse.Namespace) -> None:
    size = gloo.size()
    # For each collective and size, the times of Gloo and of our backend.
    times: dict[str, list[list[float]]] = {}
    for kib_count in KIB_COUNTS:
        count = max(kib_count * 256 // size, 1)
        tensors = [torch.zeros(length) for length in (count * size, count * size, count)]
        calls = [create_calls(*tensors, group) for group in (gloo, dist.group.WORLD)]
        for name in options.calls or calls[0]:
            times.setdefault(name, []).append(
                [
                    measure_seconds(call, functools.partial(source.fill_, 1), options.seconds)
                    for call, source in (backend_calls[name] for backend_calls in calls)
                ]
            )
    gloo_barrier_time, barrier_time = (
        measure_seconds(functools.partial(dist.barrier, group), lambda: None, options.seconds)
        for group in (gloo, dist.group.WORLD)
    )

    print_header("us: Gloo / ours", *(f"{kib_count} KiB" for kib_count in KIB_COUNTS))
    for name, pairs in times.items():
        print_row(name, *(f"{baseline * 1e6:.0f} / {ours * 1e6:.0f}" for baseline, ours in pairs))
    print()
    for name, pairs in times.items():
        targets = (10, 3) if name == "all_reduce" else (4, 1)
        ratios = [baseline / ours for baseline, ours in pairs]
        report_speedup(f"{name} versus Gloo, {size} ranks", ratios, *targets)
    report_speedup(f"barrier versus Gloo, {size} ranks", [gloo_barrier_time / barrier_time], 4)


def run_overhead(gloo: dist.ProcessGroup, options: argparse.Namespace) -> None:
    """Compares a group of one rank with PyTorch's C++ backend that does nothing."""
    groups = [dist.new_group([0], backend=backend) for backend in ("fake", "hetu")]
    tensor = torch.zeros(256)

    def measure_microseconds(group: dist.ProcessGroup) -> float:
        times = timeit.repeat(lambda: dist.all_reduce(tensor, group=group), number=500, repeat=20)
        return min(times) / 500 * 1e6

    if gloo.rank() == 0:
        baseline, ours = map(measure_microseconds, groups)
        verdict = "meets" if ours - baseline <= MAX_OVERHEAD_MICROSECONDS else "MISSES"
        print(
            f"all_reduce of 1 KiB on 1 rank: {ours:.1f} us, and {baseline:.1f} us with the no-op "
            f"backend; overhead {ours - baseline:.1f} us ({verdict} {MAX_OVERHEAD_MICROSECONDS} us)"
        )
    # The other ranks sleep here.
    dist.barrier(gloo)


def run_ddp(gloo: dist.ProcessGroup, options: argparse.Namespace) -> None:
    inputs = torch.randn(options.batch_size, 1024)

    def measure_step_seconds(group: dist.ProcessGroup, communicates: bool = True) -> float:
        layers = (nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Tanh()) for _ in range(16))
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        if not communicates:
            model.register_comm_hook(None, noop_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def run_step() -> None:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        # DDP rebuilds its buckets in the second step.
        run_step()
        run_step()
        return measure_seconds(run_step, lambda: None, 20 * options.seconds)

    baseline, ours = map(measure_step_seconds, (gloo, dist.group.WORLD))
    limit = measure_step_seconds(gloo, communicates=False)
    report_speedup(
        f"DDP step, 64 MiB, {gloo.size()} ranks: {ours * 1e3:.0f} ms, Gloo {baseline * 1e3:.0f} ms",
        [baseline / ours],
        2 if gloo.size() == 8 else 0,
    )
    report_speedup(f"  the limit, with no all-reduce: {limit * 1e3:.0f} ms", [baseline / limit])


if __name__ == "__main__":
    parts = {"collectives": run_collectives, "overhead": run_overhead, "ddp": run_ddp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--calls", nargs="+", help="the collectives to time; all by default")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each collective and size")
    parser.add_argument("--batch-size", type=int, default=8, help="of each rank in the DDP step")
    arguments = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group("hetu")
        if dist.get_rank() > 0:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        gloo_group = dist.new_group(backend="gloo")
        for part in arguments.parts:
            parts[part](gloo_group, arguments)
        dist.destroy_process_group()
        sys.exit()
    for rank_count in arguments.ranks:
        print(f"\nPyTorch {torch.__version__}, {rank_count} ranks", flush=True)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        torchrun += [f"--master-port={find_free_port()}", f"--nproc-per-node={rank_count}"]
        print(get_output([*torchrun, *sys.argv]), end="")
