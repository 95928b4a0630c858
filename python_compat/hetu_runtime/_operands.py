"""Describes arrays as operands for the native module.

No framework is imported here: its arrays exist only if the program has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _native
from ._interchange import describe_interchange_array
from ._memory import allocate_shared
from ._native import HOST
from ._operand import (
    Operand,
    StridedView,
    check_output_strides,
    get_device_of_cuda,
    get_dtype_name,
    get_stream_address,
)
from ._retention import Allocation

_HETU_GPU_DEVICE_TYPE = 2


def describe_array(array: Any, stream: Any, *, is_output: bool) -> Operand:
    """Describes an array for work on `stream`, or if that is None on the array's current one."""
    operand = _get_describer(array.__class__)(array, stream, is_output)
    if stream is not None:
        operand.stream_owner = stream
    return operand


@functools.cache
def _get_describer(array_type: type) -> Callable[[Any, Any, bool], Operand]:
    describers = {
        "numpy.ndarray": _describe_numpy,
        "cupy.ndarray": _describe_cupy,
        "torch.Tensor": _describe_torch,
    }
    for base in array_type.__mro__:
        if base.__name__ == "MaskedArray":
            raise TypeError(
                f"a {array_type.__name__}'s mask would be ignored; pass array.filled(value)"
            )
        if base.__name__ == "AsyncCollectiveTensor":
            return _describe_pending_tensor
        if base.__name__ == "NDArray" and hasattr(base, "handle"):
            return _describe_hetu
        if describer := describers.get(f"{base.__module__}.{base.__name__}"):
            # Such a subclass defines its own elements, and usually has no storage.
            if describer is _describe_torch and _overrides_dispatch(array_type, base):
                raise TypeError(
                    f"a {array_type.__name__} has no memory of its own; pass a plain tensor"
                )
            return describer
    return _describe_other


def _describe_other(array: Any, stream: Any, is_output: bool) -> Operand:
    if isinstance(array, np.generic):
        return _describe_numpy(np.broadcast_to(array, ()), stream, is_output)
    try:
        # The view keeps the object from being resized.
        view = np.asarray(memoryview(array))
    except (TypeError, BufferError, ValueError) as cause:
        if operand := describe_interchange_array(array, stream, is_output):
            return operand
        raise TypeError(
            "expected an array with the buffer protocol, DLPack or __cuda_array_interface__, "
            f"not {type(array).__name__}"
        ) from cause
    return _describe_numpy(view, stream, is_output)


def _overrides_dispatch(subclass: Any, tensor_type: Any) -> bool:
    return subclass.__torch_dispatch__ is not tensor_type.__torch_dispatch__


def allocate_like(
    template: Any, shape: tuple[int, ...], dtype: str, stream: Any
) -> tuple[Any, int]:
    """Returns a new array for `stream`, on the device of `template`, and its address."""
    describer = _get_describer(template.__class__)
    if describer is _describe_other:
        raise TypeError(
            "a sparse result needs numpy, CuPy, PyTorch or Hetu arrays, "
            f"not {type(template).__name__}"
        )
    if describer is _describe_numpy:
        return allocate_shared(shape, np.dtype(dtype))
    if describer is _describe_hetu:
        array = sys.modules[type(template).__module__].empty(shape, template.ctx)
        return array, array.handle.contents.data or 0
    # A framework's pool may return memory that work on its current stream still uses.
    if describer is _describe_cupy:
        cupy = sys.modules["cupy"]
        with template.device:
            if stream is not None:
                cupy.cuda.get_current_stream().synchronize()
            array = cupy.empty(shape, dtype)
        return array, array.data.ptr
    torch = sys.modules["torch"]
    if stream is not None and template.is_cuda:
        torch.cuda.current_stream(template.device).synchronize()
    array = template.new_empty(shape, dtype=getattr(torch, dtype))
    return array, array.data_ptr()


def _describe_numpy(array: Any, _stream: Any, is_output: bool) -> Operand:
    shape, dtype = array.shape, get_dtype_name(array.dtype)
    address = _native.get_contiguous_address(array) or array.ctypes.data

    def check_memory() -> None:
        if array.size < math.prod(shape) or array.ctypes.data != address:
            raise ValueError(f"an array of shape {shape} was resized before its call could run")

    if is_output and not array.flags.writeable:
        raise ValueError(f"the output array of shape {shape} is read-only")
    if array.flags.c_contiguous:
        return Operand(address, array.size, shape, dtype, array, check_memory=check_memory)
    buffer = np.ascontiguousarray(array)
    load = functools.partial(np.copyto, buffer, array)
    store = functools.partial(np.copyto, array, buffer) if is_output else None
    view = StridedView(address, array.itemsize, shape, array.strides, load, store)
    return Operand(
        buffer.ctypes.data, buffer.size, shape, dtype, buffer, HOST, 0, view, None, check_memory
    )


def _describe_cupy(array: Any, stream: Any, is_output: bool) -> Operand:
    cupy, cuda_index = sys.modules["cupy"], array.device.id
    stream = cupy.cuda.get_current_stream(cuda_index) if stream is None else stream
    stream_address, buffer, view = get_stream_address(stream), array, None
    if array.size and not array.flags.c_contiguous:
        cupy_stream = stream
        if not hasattr(stream, "ptr"):
            cupy_stream = cupy.cuda.ExternalStream(stream_address, cuda_index)
        with _select_cupy_stream(array.device, cupy_stream):
            buffer = cupy.ascontiguousarray(array)

        def copy_array(target: Any, source: Any) -> None:
            with _select_cupy_stream(array.device, cupy_stream):
                cupy.copyto(target, source)

        load = functools.partial(copy_array, buffer, array)
        store = functools.partial(copy_array, array, buffer) if is_output else None
        view = StridedView(array.data.ptr, array.itemsize, array.shape, array.strides, load, store)
    dtype, device = get_dtype_name(array.dtype), get_device_of_cuda(cuda_index)
    # The buffer of a view belongs to the call's stream, so its pool reuses it in order.
    allocation = Allocation(array.data.mem, array.data.mem.size)
    layout = buffer.data.ptr, buffer.size, array.shape, dtype
    return Operand(*layout, buffer, device, stream_address, view, allocation, stream_owner=stream)


@contextlib.contextmanager
def _select_cupy_stream(device: Any, stream: Any) -> Iterator[None]:
    """Leaving `with stream` would not restore a stream that the program selected with `use()`."""
    with device:
        previous = sys.modules["cupy"].cuda.get_current_stream()
        stream.use()
        try:
            yield
        finally:
            previous.use()


def _describe_torch(tensor: Any, stream: Any, is_output: bool) -> Operand:
    torch, is_cuda = sys.modules["torch"], tensor.is_cuda
    if tensor.layout is not torch.strided or tensor.is_nested or not (is_cuda or tensor.is_cpu):
        layout = "a nested tensor" if tensor.is_nested else tensor.layout
        raise TypeError(f"expected a dense CPU or CUDA tensor, not {layout}, {tensor.device}")
    if tensor.is_quantized:
        raise TypeError(f"the scale of a {tensor.dtype} tensor would be lost; pass its int_repr()")
    # Holding the storage keeps the memory when `tensor.data` is replaced.
    storage, count, is_contiguous = tensor.untyped_storage(), tensor.numel(), tensor.is_contiguous()
    address, storage_address = tensor.data_ptr(), storage.data_ptr()
    extent = count
    if count and not is_contiguous:
        axes = zip(tensor.shape, tensor.stride())
        extent = 1 + sum((length - 1) * stride for length, stride in axes)
    required_bytes = address - storage_address + extent * tensor.element_size()

    def check_memory() -> None:
        byte_count = storage.nbytes() if storage_address else 0
        if count and (byte_count < required_bytes or storage.data_ptr() != storage_address):
            raise ValueError(
                f"a tensor of {count} elements needs {required_bytes} bytes of storage, but its "
                f"storage was freed or resized and has {byte_count}"
            )

    check_memory()
    operand = Operand(address, count, tensor.shape, get_dtype_name(tensor.dtype), storage)
    operand.check_memory = check_memory
    if is_cuda:
        _set_torch_stream(operand, tensor, storage, stream)
    if count and (not is_contiguous or tensor.is_conj() or tensor.is_neg()):
        # Unlike `detach()`, `data` has its own version counter, and no call changes the tensor's.
        _stage_tensor(operand, tensor.data, is_output)
    return operand


def _describe_pending_tensor(tensor: Any, stream: Any, is_output: bool) -> Operand:
    """The result of one of PyTorch's functional collectives, such as DTensor's."""
    return describe_array(tensor.trigger_wait(), stream, is_output=is_output)


#: PyTorch's own streams, which are never destroyed, by CUDA device and cudaStream_t.
_torch_streams: dict[tuple[int, int], Any] = {}


def _set_torch_stream(operand: Operand, tensor: Any, storage: Any, stream: Any) -> None:
    """Selects the stream, and keeps the tensor's memory from reuse until that has run the call."""
    torch, cuda_index = sys.modules["torch"], tensor.get_device()
    # Triton does the same: the public current_stream() is slow, as it builds an object.
    address = (
        torch._C._cuda_getCurrentRawStream(cuda_index)
        if stream is None
        else get_stream_address(stream)
    )
    operand.device, operand.stream = get_device_of_cuda(cuda_index), address
    torch_stream = _torch_streams.get((cuda_index, address))
    if torch_stream is None and torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync"):
        candidate = torch.cuda.current_stream(cuda_index) if stream is None else stream
        # An external stream has its address as its id.
        if isinstance(candidate, torch.cuda.Stream) and (
            not address or candidate.stream_id != address
        ):
            torch_stream = _torch_streams[cuda_index, address] = candidate
    # Storage that cannot be resized is not from PyTorch's allocator.
    if torch_stream is not None and storage.resizable():
        tensor.record_stream(torch_stream)
    else:
        owner = tensor if tensor._base is None else tensor._base
        operand.allocation = Allocation(owner, storage.nbytes(), storage)


def _stage_tensor(operand: Operand, tensor: Any, is_output: bool) -> None:
    """Stages a strided or lazily conjugated tensor in a contiguous buffer."""
    torch, address = sys.modules["torch"], operand.stream
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    if is_output:
        check_output_strides(tensor.shape, tensor.stride())

    def select_stream() -> Any:
        if not tensor.is_cuda or address == torch._C._cuda_getCurrentRawStream(tensor.get_device()):
            return contextlib.nullcontext()
        external = torch.cuda.ExternalStream(address, tensor.device) if address else None
        return torch.cuda.stream(external or torch.cuda.default_stream(tensor.device))

    def copy_array(target: Any, source: Any) -> None:
        # A block may end outside the inference mode in which the call was made.
        with select_stream(), torch.inference_mode(target.is_inference()):
            target.copy_(source)

    with select_stream():
        buffer = tensor.resolve_conj().resolve_neg().contiguous()
    load = functools.partial(copy_array, buffer, tensor)
    store = functools.partial(copy_array, tensor, buffer) if is_output else None
    layout = tensor.element_size(), tensor.shape, strides
    converts_values = tensor.is_conj() or tensor.is_neg()
    operand.view = StridedView(operand.address, *layout, load, store, converts_values)
    operand.address, operand.owner = buffer.data_ptr(), (buffer, operand.owner)


def _describe_hetu(array: Any, stream: Any, is_output: bool) -> Operand:
    dtype, shape = np.dtype(getattr(array, "dtype", np.float32)), tuple(array.shape)
    count = math.prod(shape)
    buffer, view = array, None
    if array.lazy:
        if is_output:
            raise ValueError(f"the output of shape {shape} is a broadcast view, which is read-only")
        hetu = sys.modules[type(array).__module__]
        buffer = hetu.empty(shape, array.ctx)
        # Without a stream the copy follows the GPU's blocking streams, and blocks.
        stream_handle = getattr(stream, "handle", None)

        def load_view() -> None:
            if hetu._LIB.DLArrayCopyFromTo(array.handle, buffer.handle, stream_handle):
                raise ValueError(f"DLArrayCopyFromTo failed for a broadcast view of shape {shape}")

        load_view()
        source = array.handle.contents
        strides = [stride * dtype.itemsize for stride in source.stride[: source.ndim]]
        if count:
            view = StridedView(source.data, dtype.itemsize, shape, strides, load_view, None)
    header = buffer.handle.contents
    operand = Operand(header.data or 0, count, shape, get_dtype_name(dtype), buffer, view=view)
    if header.ctx.device_type == _HETU_GPU_DEVICE_TYPE:
        operand.device = header.ctx.device_id
        operand.stream = 0 if stream is None else get_stream_address(stream)
        operand.allocation = Allocation(buffer, count * dtype.itemsize)
    return operand
