"""One rank's part in the all-reduces of processes that share GPU 0. `gpu.py` launches it."""

import ctypes
import os
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from common import report_speedup
from gpu import MIB, measure_copy_bandwidth, report_comparison
from hetu_runtime.distributed import init_process_group

BYTE_COUNTS = [4096, 100_000, 3_000_000, 16 * MIB, 256 * MIB]
HETU_FLOAT32, HETU_SUM, NCCL_FLOAT32, NCCL_SUM = 10, 0, 7, 0
#: The first version that has NCCL_MULTI_RANK_GPU_ENABLE.
MIN_NCCL_VERSION = 23000


def measure_all_reduce(
    comm: Any, all_reduce: Callable[[Any], object], array: Any
) -> tuple[float, float]:
    """Returns the slowest rank's seconds for a single call, and for each call of a queued batch."""

    def time_batches(batch_size: int, batch_count: int) -> float:
        times = np.zeros(batch_count)
        for index in range(batch_count):
            torch.cuda.synchronize()
            comm.barrier()
            start = time.perf_counter()
            for _ in range(batch_size):
                all_reduce(array)
            torch.cuda.synchronize()
            times[index] = time.perf_counter() - start
        comm.all_reduce(times, times, "max")
        return float(np.median(times)) / batch_size

    array.zero_()
    call_count = int(np.clip(0.01 / time_batches(1, 5), 1, 50))
    results = time_batches(1, 2 * call_count + 1), time_batches(call_count, 5)
    array.fill_(1)
    all_reduce(array)
    assert (array == comm.size).all()
    return results


def measure_sizes(
    comm: Any, all_reduce: Callable[[Any], object], array: Any
) -> list[tuple[float, float]]:
    return [measure_all_reduce(comm, all_reduce, array[: count // 4]) for count in BYTE_COUNTS]


def report_sizes(
    label: str,
    times: list[tuple[float, float]],
    baseline_times: list[tuple[float, float]],
    target: float,
) -> None:
    print(f"{label}, in us")
    for index, mode in enumerate(["single", "queued"]):
        pairs = [(it[index], base[index]) for it, base in zip(times, baseline_times, strict=True)]
        cells = [
            f"{count} B: {ours * 1e6:.0f} vs. {baseline * 1e6:.0f}"
            for count, (ours, baseline) in zip(BYTE_COUNTS, pairs, strict=True)
        ]
        print(f"  {mode}: " + "; ".join(cells))
        report_speedup("", [baseline / ours for ours, baseline in pairs], min_target=target)


def allocate_in_expandable_segments(count: int) -> Any:
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    array = torch.empty(count, device="cuda")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    return array


def allocate_in_default_pool(count: int) -> Any:
    """Returns a tensor in cudaMallocAsync's memory, which is never freed."""
    address = c_uint64()
    status = ctypes.CDLL("libcuda.so.1").cuMemAllocAsync(byref(address), c_size_t(4 * count), None)
    assert status == 0
    interface = {"shape": (count,), "typestr": "<f4", "data": (address.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def load_nccl() -> Any:
    return ctypes.CDLL(os.getenv("HETU_NCCL_LIB", "libnccl.so.2"))


def get_loaded_library() -> Any:
    """Returns the copy that the package has loaded, which owns its communicators."""
    return ctypes.CDLL("lib_nccl_runtime.so", mode=os.RTLD_NOLOAD)


def create_nccl_comm(nccl: Any, comm: Any) -> c_void_p:
    class NcclUniqueId(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_uint8 * 128),)

    unique_id, nccl_comm = NcclUniqueId(), c_void_p()
    if comm.rank == 0:
        nccl.ncclGetUniqueId(byref(unique_id))
    comm.broadcast(np.frombuffer(unique_id, np.uint8))
    assert nccl.ncclCommInitRank(byref(nccl_comm), comm.size, unique_id, comm.rank) == 0
    return nccl_comm


def create_multi_rank_nccl_comm(nccl: Any, comm: Any) -> c_void_p | None:
    """Returns None if `nccl` cannot have several ranks on a GPU."""
    version = c_int()
    nccl.ncclGetVersion(byref(version))
    if version.value < MIN_NCCL_VERSION:
        return None
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    # The kernels of all ranks must fit the GPU together.
    os.environ.setdefault("NCCL_MAX_CTAS", "32" if comm.size == 2 else "8")
    return create_nccl_comm(nccl, comm)


def benchmark_shared_gpu(comm: Any, nccl: Any, nccl_comm: c_void_p | None) -> None:
    """Compares ordinary memory with other kinds, and with direct calls of NCCL."""
    library, handle, device = get_loaded_library(), c_void_p(comm._handle.address), c_int64(0)

    def run_ours(array: Any) -> None:
        comm.all_reduce(array, array)

    def run_c_api(array: Any) -> None:
        data, count = c_void_p(array.data_ptr()), c_size_t(array.numel())
        status = library.hetu_all_reduce(
            handle, data, data, count, HETU_FLOAT32, HETU_SUM, device, None
        )
        assert status == 0

    def run_nccl(array: Any) -> None:
        data, count = c_void_p(array.data_ptr()), c_size_t(array.numel())
        assert nccl.ncclAllReduce(data, data, count, NCCL_FLOAT32, NCCL_SUM, nccl_comm, None) == 0

    count = max(BYTE_COUNTS) // 4
    ordinary_array = torch.empty(count, device="cuda")
    measure_sizes(comm, run_ours, ordinary_array)  # the first measurement is slower
    ordinary_times = measure_sizes(comm, run_ours, ordinary_array)
    allocators = {
        "expandable segments": allocate_in_expandable_segments,
        "cudaMallocAsync": allocate_in_default_pool,
    }
    for name, allocate in allocators.items():
        times = measure_sizes(comm, run_ours, allocate(count))
        if comm.rank == 0:
            label = f"{comm.size} ranks, {name} vs. ordinary memory"
            report_sizes(label, times, ordinary_times, round(1 / 1.2, 2))
    if nccl_comm:
        nccl_times = measure_sizes(comm, run_nccl, ordinary_array)
        c_api_times = measure_sizes(comm, run_c_api, ordinary_array)
        if comm.rank == 0:
            for name, times in [("the C API", c_api_times), ("the package", ordinary_times)]:
                report_sizes(f"{comm.size} ranks, {name} vs. NCCL's C API", times, nccl_times, 2)
        nccl.ncclCommDestroy(nccl_comm)
    elif comm.rank == 0:
        print("no comparison with NCCL: set HETU_NCCL_LIB to version 2.30 or later")


def benchmark_gloo(comm: Any) -> None:
    bandwidth = measure_copy_bandwidth(torch) if comm.rank == 0 else 0
    address = f"tcp://127.0.0.1:{os.environ['BENCH_PORT']}"
    dist.init_process_group("gloo", address, rank=comm.rank, world_size=comm.size)
    for byte_count in [min(BYTE_COUNTS), max(BYTE_COUNTS)]:
        array = torch.empty(byte_count // 4, device="cuda")
        our_time, _ = measure_all_reduce(comm, lambda it: comm.all_reduce(it, it), array)
        gloo_time, _ = measure_all_reduce(comm, dist.all_reduce, array)
        if comm.rank == 0:
            label = f"all-reduce of {byte_count} B on one GPU"
            report_comparison(label, our_time, "Gloo", gloo_time, 4)
    if comm.rank == 0:
        ratio = 2 * comm.size * byte_count / our_time / bandwidth
        report_speedup("  of the copy bandwidth", [ratio], min_target=0.85)
    dist.destroy_process_group()


def benchmark_nccl_overhead(nccl: Any, rank: int) -> None:
    """Compares the host time to queue an all-reduce through the C API and directly on NCCL."""
    # Ranks whose host ids differ use NCCL, of any version, although they share a GPU.
    os.environ["NCCL_HOSTID"] = str(rank)
    comm = init_process_group(device=0)
    nccl_comm = create_nccl_comm(nccl, comm)
    library = get_loaded_library()
    array, stream = torch.zeros(256, device="cuda"), torch.cuda.Stream()
    data, count, handle = c_void_p(array.data_ptr()), c_size_t(256), c_void_p(comm._handle.address)
    raw_stream, device = c_void_p(stream.cuda_stream), c_int64(0)
    calls = [
        # A hetu_place is passed as these two words, so ctypes has equal overhead in both calls.
        lambda: library.hetu_all_reduce(handle, data, data, count, 10, 0, device, raw_stream),
        lambda: nccl.ncclAllReduce(data, data, count, 7, 0, nccl_comm, raw_stream, device),
    ]
    times: list[list[float]] = [[], []]
    for _ in range(6):
        for call, samples in zip(calls, times, strict=True):
            for _ in range(25):
                start = time.perf_counter()
                status = call()
                samples.append(time.perf_counter() - start)
                assert status == 0
            stream.synchronize()
    our_time, baseline_time = (statistics.median(samples) * 1e6 for samples in times)
    if rank == 0:
        verdict = "meets" if our_time - baseline_time <= 1 else "MISSES"
        print(
            f"queueing a call for NCCL: {our_time:.2f} us; "
            f"directly: {baseline_time:.2f} us ({verdict} +1 us)"
        )
    nccl.ncclCommDestroy(nccl_comm)


def main() -> None:
    torch.cuda.set_device(0)
    comm, nccl = init_process_group(device=0), load_nccl()
    if sys.argv[1] == "gloo":
        benchmark_gloo(comm)
        benchmark_nccl_overhead(nccl, comm.rank)
    else:
        benchmark_shared_gpu(comm, nccl, create_multi_rank_nccl_comm(nccl, comm))


if __name__ == "__main__":
    main()
