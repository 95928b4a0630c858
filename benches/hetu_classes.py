"""Hetu's own communicator classes, from the full checkout at HETU_SRC.

mpi_comm.py is compared with mpi4py. nccl_comm.py and mpi_nccl_comm.py run on ranks that share
GPU 0, and are compared with the same calls through NCCL, which needs 2.30 or later for that.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import ROOT, find_open_mpi, get_mpirun_prefix, get_output
from markdown_table import print_header, print_row

BYTE_COUNTS = [64, 5000, 20_000, 1_000_000, 9_000_000, 100_000_000]
#: Microseconds by method, for each of BYTE_COUNTS.
Times = dict[str, list[float]]


def measure_queued_call(call: Callable[[], object], synchronize: Callable[[], object]) -> float:
    """Returns the median microseconds of one call in a batch. All ranks make equally many."""
    batch_size, times = 20, []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(batch_size):
            call()
        synchronize()
        times.append(time.perf_counter() - start)
    return float(np.median(times[2:])) / batch_size * 1e6


def time_mpi_comm(_rank_count: int) -> Times:
    from hetu import ndarray
    from python_api import Benchmark

    benchmark = Benchmark()
    from hetu.communicator.mpi_comm import mpi_communicator

    comm, times = mpi_communicator(), {"allReduce": [], "mpi4py": []}
    for byte_count in BYTE_COUNTS:
        baseline = np.zeros(byte_count // 4, np.float32)
        array = ndarray.array(baseline, ndarray.cpu(0))
        memory = ctypes.c_float * baseline.size
        view = np.ctypeslib.as_array(memory.from_address(array.handle.contents.data))
        all_reduce = partial(benchmark.world.Allreduce, benchmark.mpi.IN_PLACE, baseline)
        times["mpi4py"].append(benchmark.measure_seconds(all_reduce, [baseline]) * 1e6)
        times["allReduce"].append(
            benchmark.measure_seconds(partial(comm.allReduce, array), [view]) * 1e6
        )
        assert (view == baseline).all()
    return times


def time_nccl_comm(rank_count: int) -> Times:
    from hetu.communicator.nccl_comm import nccl_communicator

    from hetu import ndarray

    comm, times = nccl_communicator(range(rank_count), rank_count), []
    comm._create_streams()
    comm._init_NCCL()
    for byte_count in BYTE_COUNTS:
        ones, devices = np.ones(byte_count // 4, np.float32), range(rank_count)
        inputs, outputs = ([ndarray.array(ones, ndarray.gpu(i)) for i in devices] for _ in range(2))
        call = partial(comm.All_Reduce_Ndarray, inputs, outputs)
        times.append(measure_queued_call(call, comm._stream_sync))
        assert (outputs[-1].asnumpy() == rank_count).all()
    comm._destroy_streams()
    comm._destroy_NCCL_comms()
    return {"All_Reduce_Ndarray": times}


def time_mpi_nccl_comm(rank_count: int) -> Times:
    from hetu.communicator import mpi_nccl_comm

    from hetu import ndarray

    comm, times = mpi_nccl_comm.mpi_communicator().ncclInit(), {}
    dtype, op = mpi_nccl_comm.ncclDataType_t.ncclFloat32, mpi_nccl_comm.ncclRedOp_t.ncclSum

    def send_to_rank_one(array: Any) -> None:
        if comm.rank < 2:
            (comm.dlarraySend, comm.dlarrayRecv)[comm.rank](array, dtype, 1 - comm.rank)

    for byte_count in BYTE_COUNTS:
        ones, device = np.ones(byte_count // 4, np.float32), ndarray.gpu(comm.dev_id)
        source, target = ndarray.array(ones, device), ndarray.array(ones, device)
        table = ndarray.empty((rank_count, ones.size), device)
        calls = {
            "dlarraySend": partial(send_to_rank_one, target),
            "dlarrayBroadcast": partial(comm.dlarrayBroadcast, source, target, dtype, 0),
            "dlarrayAllGather": partial(comm.dlarrayAllGather, source, table, dtype),
            "dlarrayNcclAllReduce": partial(comm.dlarrayNcclAllReduce, source, target, dtype, op),
        }
        for name, call in calls.items():
            times.setdefault(name, []).append(measure_queued_call(call, comm.stream.sync))
        assert (target.asnumpy() == rank_count).all() and (table.asnumpy() == 1).all()
    return times


PARTS = {
    "mpi_comm": time_mpi_comm,
    "nccl_comm": time_nccl_comm,
    "mpi_nccl_comm": time_mpi_nccl_comm,
}


def run_part(part: str, rank_count: int, env: dict[str, str]) -> Times:
    """Returns the slowest rank's times."""
    from support.hetu_checkout import get_short_host_name_prefix

    command = [sys.executable, __file__, "--parts", part, "--ranks", str(rank_count), "--is-rank"]
    if part != "nccl_comm":
        launcher = get_mpirun_prefix(find_open_mpi(), rank_count)
        command = [*get_short_host_name_prefix(), *launcher, *command]
    ranks = [json.loads(line) for line in get_output(command, env).splitlines() if line[:1] == "{"]
    return {name: np.max([times[name] for times in ranks], axis=0).tolist() for name in ranks[0]}


def report_part(part: str, rank_count: int, env: dict[str, str]) -> None:
    times = run_part(part, rank_count, env)
    if part == "mpi_comm":
        peer, baselines = "mpi4py", {"allReduce": times.pop("mpi4py")}
    else:
        try:
            peer, baselines = "NCCL", run_part(part, rank_count, env | {"HETU_SHARED_GPU": "nccl"})
        except subprocess.CalledProcessError:
            baselines = {}
    print_header(f"{part}.py, {rank_count} ranks", *(f"{size:,} B" for size in BYTE_COUNTS))
    for name, our_times in times.items():
        print_row(f"{name} (us)", *our_times)
        if name in baselines:
            print_row(f"vs. {peer}", *np.divide(baselines[name], our_times).tolist())


def main() -> None:
    has_gpu = os.path.exists("/dev/nvidiactl")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS if has_gpu else ["mpi_comm"]
    )
    parser.add_argument("--is-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.is_rank:
        os.write(1, f"\n{json.dumps(PARTS[options.parts[0]](options.ranks[0]))}\n".encode())
        return
    sys.path.insert(0, str(ROOT / "tests"))
    from support.hetu_checkout import HetuCheckout, find_checkout

    if not find_checkout("149095d"):
        return print("Skipped: needs a full Hetu checkout at 149095d as HETU_SRC")
    with tempfile.TemporaryDirectory() as directory:
        env = HetuCheckout("149095d", Path(directory)).env
        env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'build/python'}"
        for part in options.parts:
            for rank_count in options.ranks:
                report_part(part, rank_count, env)


if __name__ == "__main__":
    main()
