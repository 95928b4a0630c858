"""The arrays of ABI version 6 in the array library and the communicators, and timing events."""

import ctypes
import mmap
import time
from ctypes import POINTER, byref, c_float, c_size_t, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support import abi, ranks
from support.abi import DTYPES, F32, MPI_F32, MPI_SUM, SUM, TYPED_VERSION, DLTypedArray, Stream
from support.job import run_expecting_failure, run_job
from support.layouts import parametrize_layouts
from support.paths import get_array_library_path

runtime = abi.get_runtime(TYPED_VERSION)
mpi, mpi_nccl = (
    ctypes.CDLL(str(get_array_library_path(TYPED_VERSION).with_name(f"lib_{name}_runtime_api.so")))
    for name in ("mpi", "mpi_nccl")
)
NCCL_INT8, NCCL_FLOAT16 = 0, 6


def wrap_numpy(array):
    strides = [stride // array.itemsize for stride in array.strides]
    return abi.create_header(array.ctypes.data, array.shape, strides, dtype=array.dtype)


def allocate_array(values, device):
    """As Hetu does, sets the dtype after the allocation."""
    handle, shape = POINTER(DLTypedArray)(), abi.pack_int64(values.shape)
    context, nbits = abi.create_context(device), 8 * values.itemsize
    assert runtime.DLArrayAlloc(shape, None, values.ndim, context, byref(handle), nbits) == 0
    handle.contents.dtype = DTYPES.index(values.dtype)
    assert runtime.DLArrayCopyFromTo(wrap_numpy(values), handle, None) == 0
    return handle


def read_array(handle):
    header = handle.contents
    values = np.empty(header.shape[: header.ndim], DTYPES[header.dtype])
    assert runtime.DLArrayCopyFromTo(handle, wrap_numpy(values), None) == 0
    return values


def check_copies_and_fills(rank, size):
    device = ranks.get_device()
    for dtype in DTYPES:
        values = np.arange(70).astype(dtype).reshape(7, 10)
        assert_array_equal(
            read_array(allocate_array(values[::-2, 1::3], device)), values[::-2, 1::3]
        )
        array = allocate_array(values, device)
        broadcast = abi.create_header(array.contents.data, (3, 7), (0, 10), device, dtype)
        target = allocate_array(np.zeros((3, 7), dtype), device)
        assert runtime.DLGpuArrayLazyCallback(broadcast, target, None) == 0
        assert_array_equal(read_array(target), [values[:, 0]] * 3)

        offsets = [c_size_t(count * dtype.itemsize) for count in (61, 2, 9)]
        source_offset, target_offset, byte_count = offsets
        runtime.DLGpuArraySet(target, c_float(5), None)
        status = runtime.DLArrayCopyFromToOffset(
            array, source_offset, target, target_offset, byte_count, None
        )
        assert status == 0
        filled = np.float32(5).view(dtype) if dtype.itemsize == 4 else 5
        expected = [filled, filled, *range(61, 70), *[filled] * 10]
        assert_array_equal(read_array(target).ravel(), expected)

    array, zero = allocate_array(np.zeros(4, np.int8), device), c_size_t(0)
    for offset, byte_count in [(1, 4), (5, 0), (2**64 - 1, 2)]:
        offset, byte_count = c_size_t(offset), c_size_t(byte_count)
        assert runtime.DLArrayCopyFromToOffset(array, offset, array, zero, byte_count, None) != 0
        assert runtime.DLArrayCopyFromToOffset(array, zero, array, offset, byte_count, None) != 0
    assert runtime.DLArrayCopyFromTo(wrap_numpy(np.ones(4, np.float32)), array, None) != 0
    assert runtime.clear_chunk() == 0
    assert not read_array(array).any()


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_copies_and_fills_use_the_dtype(layout):
    output = run_job(check_copies_and_fills, 1, layout=layout)
    assert "`to_offset` is 1 and `size` is 4, but `to` has 4 bytes" in output


def check_elapsed_time(rank, size):
    stream, start, end, elapsed = Stream(0), c_void_p(), c_void_p(), c_float()
    for event in start, end:
        assert runtime.DLEventCreate(0, byref(event)) == 0
    assert runtime.DLEventElapsedTime(start, end, byref(elapsed)) != 0
    start_time = time.monotonic()
    for event in start, end:
        assert runtime.DLEventRecord(stream.handle, event) == runtime.DLEventSync(event) == 0
        time.sleep(0.05)
    assert runtime.DLEventElapsedTime(start, end, byref(elapsed)) == 0
    assert 45 < elapsed.value < 1000 * (time.monotonic() - start_time)


@parametrize_layouts("emulated", "cuda_ipc")
def test_events_measure_milliseconds(layout):
    assert "was never recorded" in run_job(check_elapsed_time, 1, layout=layout)


def check_collectives(rank, size):
    device, comm, world = ranks.get_device(), abi.create_nccl_comm(rank, size), abi.get_world_comm()
    for dtype in DTYPES:
        # Read as float32, a negative int32 is a NaN.
        inputs = np.arange(-20, 6 * size * size - 20).astype(dtype).reshape(size, size, 6)
        total = inputs.sum(0, dtype)
        cases = [
            ("AllReduce", (SUM, comm, None), total),
            ("ReduceScatter", (SUM, comm, None), total[rank]),
            ("Broadcast", (1, comm, None), inputs[1]),
            ("AllGather", (comm, None), inputs),
            ("AllToAll", (comm, None, size), inputs[:, rank]),
            ("HAllToAll", (comm, None, size, 1), inputs[:, rank]),
        ]
        array = allocate_array(inputs[rank], device)
        for name, arguments, expected in cases:
            output = allocate_array(np.zeros_like(expected), device)
            getattr(mpi_nccl, f"dlarray{name}")(array, output, F32, *arguments)
            assert_array_equal(read_array(output), expected, name)
        transfer = mpi_nccl.dlarrayRecv if rank else mpi_nccl.dlarraySend
        transfer(array, F32, 1 - rank, comm, None)
        assert_array_equal(read_array(array), inputs[0])

        padded = np.concatenate([inputs[rank], inputs[rank]])
        mpi.dlarrayAllReduce(wrap_numpy(padded[:size]), MPI_F32, MPI_SUM, byref(world))
        assert_array_equal(padded, np.concatenate([total, inputs[rank]]))

    halves = allocate_array(np.full(5, 1.5, np.float16).view(np.uint16), device)
    mpi_nccl.dlarrayAllReduce(halves, halves, NCCL_FLOAT16, SUM, comm, None)
    assert_array_equal(read_array(halves).view(np.float16), 3)


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_default_dtype_selects_the_dtype_of_the_arrays(layout):
    run_job(check_collectives, 2, layout=layout)


def reduce_with_dtypes(rank, size, input_dtype, output_dtype, code):
    arrays = [allocate_array(np.ones(8, dtype), None) for dtype in (input_dtype, output_dtype)]
    mpi_nccl.dlarrayAllReduce(*arrays, code, SUM, abi.create_nccl_comm(rank, size), None)


@pytest.mark.parametrize(
    ("dtypes", "message"),
    [
        (("f4", "i1", F32), "`output` has dtype i8, but the call is for f32"),
        (("i4", "f4", F32), "`output` has dtype f32, but the call is for i32"),
        (("i2", "i2", NCCL_INT8), "`input` has dtype i16, but the call is for i8"),
    ],
)
def test_dtype_mismatch_is_an_error(dtypes, message):
    assert message in run_expecting_failure(reduce_with_dtypes, 1, *dtypes)


def reduce_bytes_as_floats(rank, size):
    comms, streams = (c_void_p * 1)(), (c_void_p * 1)()
    abi.nccl.init_NCCL(comms, (ctypes.c_int * 1)(0), 1)
    buffers = (c_void_p * 1)(allocate_array(np.ones(4096, np.int8), 0).contents.data)
    abi.nccl.NCCL_AllReduce(buffers, buffers, 4096, comms, streams, 1)


def test_single_process_all_reduce_cannot_overrun_a_byte_array():
    output = run_expecting_failure(reduce_bytes_as_floats, 1, layout="emulated")
    assert "`size` is 4096 floats, but a buffer on" in output


def check_header_before_a_guard_page(rank, size):
    pages, values = mmap.mmap(-1, 2 * mmap.PAGESIZE), np.ones(4, np.float32)
    source = abi.wrap_numpy(values)
    header = abi.DLArray.from_buffer(pages, mmap.PAGESIZE - ctypes.sizeof(abi.DLArray))
    ctypes.memmove(byref(header), source, ctypes.sizeof(header))
    guard_page = c_void_p(ctypes.addressof(header) + ctypes.sizeof(header))
    assert ctypes.CDLL(None).mprotect(guard_page, c_size_t(mmap.PAGESIZE), 0) == 0
    for version in range(1, TYPED_VERSION):
        assert abi.get_runtime(version).DLArrayCopyFromTo(byref(header), source, None) == 0
    abi.mpi.dlarrayAllReduce(byref(header), MPI_F32, MPI_SUM, byref(abi.get_world_comm()))
    comm = abi.create_nccl_comm(rank, size)
    abi.mpi_nccl.dlarrayAllReduce(byref(header), byref(header), F32, SUM, comm, None)
    assert_array_equal(values, size**2)


def test_earlier_versions_read_only_40_bytes_of_a_header():
    run_job(check_header_before_a_guard_page, 2)
