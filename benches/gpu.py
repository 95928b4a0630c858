"""GPU work versus the fastest baselines: PyTorch's Gloo and NCCL, and CUDA's own calls.

It needs a GPU, CuPy and PyTorch. All ranks share GPU 0, which NCCL permits from 2.30 on;
HETU_NCCL_LIB selects such a library. `scripts/gpu-check mps` repeats the collectives under MPS.
"""

# ruff: noqa: B023 - each closure is called only during its own iteration
import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from common import COMMAND, ROOT, find_free_port, get_output, report_speedup

MIB = 1 << 20


def measure_seconds(
    call: Callable[[], object], synchronize: Callable[[], object], batch_size: int = 1
) -> float:
    """Returns the median duration of `call` in seconds, sampled for about 0.3 s."""
    times: list[float] = []
    while len(times) < 4 or (sum(times[1:]) < 0.3 and len(times) < 200):
        start = time.perf_counter()
        for _ in range(batch_size):
            call()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / batch_size


def report_comparison(
    label: str, our_time: float, baseline: str, baseline_time: float, target: float
) -> None:
    print(f"{label}: {our_time * 1e6:.2f} us; {baseline}: {baseline_time * 1e6:.2f} us")
    report_speedup(f"  against {baseline}", [baseline_time / our_time], min_target=target)


def measure_copy_bandwidth(torch: Any) -> float:
    """Returns the bytes per second that a large copy reads and writes."""
    source, target = torch.rand(2, 64 * MIB, device="cuda")
    duration = measure_seconds(lambda: target.copy_(source), torch.cuda.synchronize, 10)
    return 2 * source.nbytes / duration


class DLContext(ctypes.Structure):
    _fields_ = (("device_id", c_int), ("device_type", c_int))


class DLArray(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("ctx", DLContext),
        ("ndim", c_int),
        ("shape", ctypes.POINTER(c_int64)),
        ("stride", ctypes.POINTER(c_int64)),
    )


def to_dlarray(tensor: Any) -> Any:
    shape, stride = ((c_int64 * tensor.ndim)(*row) for row in (tensor.shape, tensor.stride()))
    return byref(
        DLArray(tensor.data_ptr(), DLContext(0, 1 + tensor.is_cuda), tensor.ndim, shape, stride)
    )


def benchmark_arrays() -> None:
    import torch

    library = ctypes.CDLL(str(ROOT / "build/lib/libc_runtime_api.so"))
    cuda = ctypes.CDLL("libcuda.so.1")
    bandwidth = measure_copy_bandwidth(torch)
    stream = c_void_p()
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e9:.0f} GB/s")
    library.DLStreamCreate(0, byref(stream))
    benchmark_allocations(library, cuda)
    benchmark_host_copies(torch, library)
    benchmark_kernels(torch, library, stream, bandwidth)


def benchmark_host_copies(torch: Any, library: Any) -> None:
    synchronize = torch.cuda.synchronize
    for count in (256, MIB // 4, 4 * MIB, 64 * MIB + 77):
        host = torch.from_numpy(np.ones(count, np.float32))
        device = torch.empty(count, device="cuda")
        source = to_dlarray(host)
        target = to_dlarray(device)
        min_speedup = 3 if count >= 4 * MIB else 1
        upload_time = measure_seconds(
            lambda: library.DLArrayCopyFromTo(source, target, None), synchronize
        )
        report_comparison(
            f"{4 * count} B to the GPU",
            upload_time,
            "PyTorch",
            measure_seconds(lambda: device.copy_(host), synchronize),
            min_speedup,
        )

        def copy_to_new_array() -> None:
            new_array = np.empty(count, np.float32)
            source._obj.data = new_array.ctypes.data
            library.DLArrayCopyFromTo(target, source, None)

        download_time = measure_seconds(
            lambda: torch.from_numpy(np.empty(count, np.float32)).copy_(device), synchronize
        )
        report_comparison(
            f"{4 * count} B to a new numpy array",
            measure_seconds(copy_to_new_array, synchronize),
            "PyTorch",
            download_time,
            min_speedup,
        )


def benchmark_kernels(torch: Any, library: Any, stream: c_void_p, bandwidth: float) -> None:
    synchronize = torch.cuda.synchronize
    base, out = torch.rand(8200, 8200, device="cuda"), torch.empty(8200, 8200, device="cuda")
    views = {
        "transposed": base.T,
        "sliced": base[:, :8000],
        "odd slice": base[:, 1:8000],
        "broadcast": base[0].expand(8200, 8200),
    }
    for name, view in views.items():
        contiguous = torch.empty(view.shape, device="cuda")
        source, target = to_dlarray(view), to_dlarray(contiguous)
        our_time = measure_seconds(
            lambda: library.DLGpuArrayLazyCallback(source, target, stream), synchronize, 10
        )
        assert torch.equal(contiguous, view)
        report_comparison(
            f"copy, {name}",
            our_time,
            "PyTorch",
            measure_seconds(lambda: contiguous.copy_(view), synchronize, 10),
            1,
        )
        report_speedup(
            "  of the copy bandwidth",
            [(1 + (name != "broadcast")) * contiguous.nbytes / our_time / bandwidth],
            min_target=0.8,
        )
    target = to_dlarray(out)
    our_time = measure_seconds(
        lambda: library.DLGpuArraySet(target, ctypes.c_float(1), stream), synchronize, 10
    )
    report_comparison(
        "fill", our_time, "PyTorch", measure_seconds(lambda: out.fill_(1), synchronize, 10), 1
    )
    report_speedup("  of the copy bandwidth", [out.nbytes / our_time / bandwidth], min_target=0.8)
    rows = torch.randint(50_000, (500_000,), device="cuda")
    sums = torch.zeros(50_000, 128, device="cuda")
    values, float_rows = torch.rand(500_000, 128, device="cuda"), rows.float()
    arguments = [to_dlarray(tensor) for tensor in (values, float_rows, sums)]
    our_time = measure_seconds(
        lambda: library.DeduplicateIndexedSlices(*arguments, stream), synchronize, 10
    )
    report_comparison(
        "deduplicate",
        our_time,
        "PyTorch",
        measure_seconds(lambda: sums.index_add_(0, rows, values), synchronize, 10),
        1,
    )
    report_speedup(
        "  of the copy bandwidth",
        [(values.nbytes + 2 * sums.nbytes) / our_time / bandwidth],
        min_target=0.8,
    )


def benchmark_allocations(library: Any, cuda: Any) -> None:
    """Both this library and the baseline are called through ctypes."""
    handle = c_void_p()
    out, shape, size = byref(handle), byref(c_int64(MIB)), c_size_t(4 * MIB)
    baselines = [(2, "cuMemAlloc_v2", "cuMemFree_v2"), (1, "cuMemAllocHost_v2", "cuMemFreeHost")]
    for device_type, allocate, free in baselines:
        ctx = DLContext(0, device_type)
        cuda_allocate = getattr(cuda, allocate)
        cuda_free = getattr(cuda, free)
        our_time = measure_seconds(
            lambda: library.DLArrayAlloc(shape, None, 1, ctx, out) or library.DLArrayFree(handle),
            int,
            100,
        )
        baseline_time = measure_seconds(
            lambda: cuda_allocate(out, size) or cuda_free(handle), int, 10
        )
        report_comparison("allocating and freeing 4 MiB", our_time, allocate, baseline_time, 20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="arrays, collectives; by default both")
    parser.add_argument("--ranks", nargs="+", default=["2", "4"], help="the rank counts")
    arguments = parser.parse_args()
    parts = arguments.parts or ["arrays", "collectives"]
    if "arrays" in parts:
        benchmark_arrays()
    if "collectives" in parts:
        program = [sys.executable, str(ROOT / "benches/gpu_collectives.py")]
        for rank_count, part in [("2", "gloo"), *((count, "shared") for count in arguments.ranks)]:
            command = [COMMAND, "run", "-n", rank_count, *program, part]
            print(get_output(command, {"BENCH_PORT": find_free_port()}))
