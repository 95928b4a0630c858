"""Calls the GPU operators on PyTorch's tensors, and times them."""

import ctypes
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

BUILD_DIRECTORY = Path(__file__).resolve().parents[1] / "build"
STREAM = ctypes.c_void_p()
NOOP_FUNCTION = ctypes.CDLL("libm.so.6").fegetround
ATEN = torch.ops.aten

Function = Callable[[], object]
Case = tuple[str, "OperatorCall", Function]


#: In the order of their codes in ABI version 6.
DTYPES = (
    torch.float32,
    torch.int32,
    torch.uint32,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.uint16,
)


@cache
def load_library(version: int) -> ctypes.CDLL:
    """Returns the array library of an ABI version. Only the first has the core beside it."""
    if version == 1:
        return ctypes.CDLL(str(BUILD_DIRECTORY / "lib/libc_runtime_api.so"))
    load_library(1)
    return ctypes.CDLL(
        str(BUILD_DIRECTORY / f"libexec/hetu-runtime/v{version}/libc_runtime_api.so")
    )


class DLArray(ctypes.Structure):
    """As in ABI version 6. The earlier versions do not read the last two fields."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_id", ctypes.c_int),
        ("device_type", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("stride", ctypes.POINTER(ctypes.c_int64)),
        ("nbits", ctypes.c_int),
        ("dtype", ctypes.c_int8),
    )


class OperatorCall:
    """A call through ctypes on PyTorch's memory, with its arguments converted beforehand."""

    def __init__(
        self, name: str, *arguments: object, traffic_bytes: int | None = None, version: int = 1
    ) -> None:
        self.tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        # By default, each array is read or written once.
        self.traffic_bytes = traffic_bytes or sum(tensor.nbytes for tensor in self.tensors)
        self.run = partial(
            getattr(load_library(version), name), *map(to_c_argument, arguments), STREAM
        )
        self.run_noop = partial(NOOP_FUNCTION, *self.run.args)


def to_c_argument(argument: object) -> object:
    if isinstance(argument, Tensor):
        array_type = ctypes.c_int64 * argument.ndim
        layout = array_type(*argument.shape), array_type(*argument.stride())
        dtype = 8 * argument.itemsize, DTYPES.index(argument.dtype)
        return ctypes.byref(DLArray(argument.data_ptr(), 0, 2, argument.ndim, *layout, *dtype))
    if isinstance(argument, tuple):
        return (ctypes.c_int32 * len(argument))(*argument)
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


def create_random(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda")


def create_int_tensor(*numbers: int) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


def time_batch(function: Function, call_count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / call_count * 1e6


def measure_microseconds(*functions: Function, batch_us: float = 5e3) -> list[float]:
    """Returns each function's median microseconds per call, over seven interleaved batches."""
    for function in functions:
        time_batch(function, 2)
    call_counts = [max(3, int(batch_us / time_batch(function, 10))) for function in functions]
    rounds = [list(map(time_batch, functions, call_counts)) for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
