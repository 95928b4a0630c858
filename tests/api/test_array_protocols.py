"""Arrays that offer only the buffer protocol, DLPack or `__cuda_array_interface__`."""

import array
import ctypes
import gc
import os
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetu_runtime
from support import abi, ranks
from support.job import run_job
from support.layouts import parametrize_layouts
from support.requirements import require_module, skip_without_modules


def check_buffers(rank, size):
    comm = ranks.create_group()
    message = bytearray(b"from %d" % rank)
    comm.broadcast(message, root=1)
    assert message == b"from 1"
    values = array.array("d", [rank, 1.5])
    comm.all_reduce(values, values)
    assert values.tolist() == [1, 3]
    gathered = (ctypes.c_uint8 * 4)()
    comm.all_gather(bytes([rank, 9]), gathered, 2)
    assert list(gathered) == [0, 9, 1, 9]
    integers = array.array("i", [rank + 1] * 4)
    comm.all_reduce(memoryview(integers)[::2], memoryview(integers)[1::2])
    assert integers.tolist() == [rank + 1, 3] * 2
    total = np.empty((), np.float32)
    comm.all_reduce(np.float32(rank + 1), total)
    assert total == 3
    for read_only in b"abcd", memoryview(message).toreadonly(), np.uint8(1):
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(read_only, read_only)
    with comm.group():
        comm.broadcast(message)
        with pytest.raises(BufferError):
            message.clear()
    message.clear()


def test_buffer_protocol_objects_are_accepted():
    run_job(check_buffers, 2)


class DLPackArray:
    """Hides everything of an array but DLPack."""

    def __init__(self, values, is_versioned=True):
        self.values, self.is_versioned = values, is_versioned

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __dlpack__(self, **options):
        if "max_version" in options and not self.is_versioned:
            raise TypeError("unexpected keyword argument 'max_version'")
        return self.values.__dlpack__(**options)


def check_host_dlpack(rank, size):
    comm = ranks.create_group()
    for dtype in "bHiqefdD":
        source = (np.arange(24).reshape(2, 3, 4) * (rank + 1)).astype(dtype)
        for index in np.s_[...], np.s_[::-1, 1:, ::2], np.s_[:, :0], np.s_[1, 2, 3, ...]:
            target = np.zeros_like(source)
            comm.all_reduce(DLPackArray(source[index], False), DLPackArray(target[index]))
            expected = np.zeros_like(source)
            expected[index] = np.arange(24).reshape(2, 3, 4)[index] * 3
            assert_array_equal(target, expected)
    values = np.arange(8.0)
    with comm.group():
        comm.all_reduce(values, values)
        comm.all_reduce(DLPackArray(values[::2]), DLPackArray(values[1::2]))
    assert values.tolist() == [0, 0, 4, 8, 8, 16, 12, 24]
    for read_only in DLPackArray(np.broadcast_to(values, (8,))), DLPackArray(values, False):
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(values, read_only)
    reference = weakref.ref(values)
    del values, read_only
    gc.collect()
    assert reference() is None


def test_host_dlpack_arrays_are_accepted():
    run_job(check_host_dlpack, 2)


def check_jax_inputs(rank, size):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = "cuda" if ranks.uses_gpu() else "cpu"
    import jax.numpy as jnp

    comm = ranks.create_group()
    for dtype in map(np.dtype, (jnp.float32, jnp.int32, jnp.bfloat16, jnp.float8_e4m3fn)):
        target = np.zeros(300_000, dtype)
        target = abi.NDArray(target, 0) if ranks.uses_gpu() else target
        # JAX computes asynchronously, so the input is not ready when the call is made.
        source = (jnp.sort(jnp.arange(300_000)[::-1]) % 4 + rank).astype(dtype)
        comm.all_reduce(source, target)
        del source
        comm.synchronize()
        actual = target.get() if ranks.uses_gpu() else target
        assert_array_equal(actual.astype(np.float32), np.arange(300_000) % 4 * 2 + 1)
        immutable = jnp.zeros(3, dtype)
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(immutable, immutable)


@parametrize_layouts("host", "cuda_ipc")
def test_jax_arrays_are_inputs_only(layout):
    require_module("jax")
    run_job(check_jax_inputs, 2, layout=layout)


class CudaArray:
    """A view of `storage`, an `abi.NDArray`, with only `__cuda_array_interface__`."""

    def __init__(self, storage, index=..., is_read_only=False, **fields):
        whole = np.empty(storage.shape, storage.dtype)
        view, self.storage = whole[index], storage
        address = storage.address + view.ctypes.data - whole.ctypes.data if view.size else 0
        self.__cuda_array_interface__ = {
            **view.__array_interface__,
            "data": (address, is_read_only),
            "version": 3,
            **fields,
        }


def get_raw_stream(stream):
    return ctypes.c_size_t.from_address(stream.handle.contents.handle).value


def check_cuda_array_interface(rank, size):
    comm, values = ranks.create_group(), np.arange(24).reshape(2, 3, 4)
    for dtype in "bhfdD":
        for index in np.s_[...], np.s_[::-1, 1:, ::2], np.s_[:, :0]:
            source = abi.NDArray((values * (rank + 1)).astype(dtype), rank)
            target = abi.NDArray(np.zeros_like(values, dtype), rank)
            comm.all_reduce(CudaArray(source, index, True), CudaArray(target, index))
            comm.synchronize()
            expected = np.zeros_like(values)
            expected[index] = values[index] * 3
            assert_array_equal(target.get(), expected)
    host_address = {"data": (values.ctypes.data, False)}
    for error, pattern, invalid in [
        (ValueError, "read-only", CudaArray(target, is_read_only=True)),
        (TypeError, "mask", CudaArray(target, mask=CudaArray(target))),
        (ValueError, "broadcast view", CudaArray(target, strides=(0, 0, 16))),
        (ValueError, "not an address of CUDA memory", CudaArray(target, **host_address)),
    ]:
        with pytest.raises(error, match=pattern):
            comm.all_reduce(invalid, invalid)

    # The first call is pending on the producer's stream while the second is made on another. Then
    # the producer reads the array while the second call is pending.
    second_comm, producer, consumer = comm.split(0), abi.Stream(rank), abi.Stream(rank)
    storage, copy = (abi.create_floats(np.ones(1000), rank) for _ in range(2))
    shared = CudaArray(storage, stream=get_raw_stream(producer))
    for group, stream in (comm, None), (second_comm, consumer):
        time.sleep(0.3 * rank)
        group.all_reduce(shared, shared, stream=stream)
    assert abi.runtime.DLArrayCopyFromTo(storage.handle, copy.handle, producer.handle) == 0
    producer.sync()
    assert (copy.get() == 4).all()


@parametrize_layouts("cuda_ipc", "nccl")
def test_cuda_array_interface_follows_its_stream_and_flags(layout):
    run_job(check_cuda_array_interface, 2, layout=layout)


def check_numba_and_gpu_dlpack(rank, size):
    import cupy
    from numba import cuda

    comm, stream = ranks.create_group(), cuda.stream()
    values = np.arange(1 << 20, dtype=np.float32) % 100
    for call_stream in None, stream, cuda.stream():
        device_array = cuda.to_device(values + rank, stream=stream)
        comm.all_reduce(device_array[::2], device_array[::2], stream=call_stream)
        actual = device_array.copy_to_host(stream=stream)
        stream.synchronize()
        assert_array_equal(actual[::2], 2 * values[::2] + 1)
        assert_array_equal(actual[1::2], values[1::2] + rank)
    with cupy.cuda.Stream(non_blocking=True):
        source = cupy.sort(cupy.asarray(values)[::-1]).reshape(1024, -1)
        target = cupy.empty_like(source)
        comm.all_reduce(DLPackArray(source.T), DLPackArray(target.T))
    comm.synchronize()
    assert_array_equal(target.get().ravel(), 2 * np.sort(values))


@skip_without_modules("numba", "cupy")
@parametrize_layouts("cuda_ipc")
def test_numba_and_gpu_dlpack_arrays_are_accepted(layout):
    run_job(check_numba_and_gpu_dlpack, 2, layout=layout)


def check_torch_allocation(rank, size):
    import torch

    comm = ranks.create_group()
    for dtype in torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int64, torch.complex64:
        for shape in (3, 5), (), (0, 2):
            tensor = hetu_runtime.empty(shape, dtype)
            assert (type(tensor), tensor.shape, tensor.dtype) == (torch.Tensor, shape, dtype)
            tensor.fill_(rank + 1)
            comm.all_reduce(tensor, tensor)
            assert tensor.flatten().tolist() == [3] * tensor.numel()
    address = hetu_runtime.empty(1000, torch.float32).data_ptr()
    assert hetu_runtime.empty(1000, np.float32).ctypes.data == address


def test_empty_returns_a_shared_tensor_for_a_torch_dtype():
    require_module("torch")
    run_job(check_torch_allocation, 2)
