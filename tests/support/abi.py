"""Hetu's C symbols, called as Hetu calls them: through ctypes, without argtypes."""

import ctypes
import functools
import math
from ctypes import POINTER, byref, c_int, c_int64, c_void_p

import numpy as np

from support import ranks
from support.paths import LIB_DIRECTORY, get_array_library_path

runtime = ctypes.CDLL(str(LIB_DIRECTORY / "libc_runtime_api.so"), ctypes.RTLD_GLOBAL)
nccl = ctypes.CDLL(str(LIB_DIRECTORY / "lib_nccl_runtime.so"))
mpi = ctypes.CDLL(str(LIB_DIRECTORY / "lib_mpi_runtime_api.so"))
mpi_nccl = ctypes.CDLL(str(LIB_DIRECTORY / "lib_mpi_nccl_runtime_api.so"))

F32, SUM = 7, 0
MPI_F32, MPI_SUM = 5, 3
#: The first ABI version whose arrays have a dtype, and its dtypes in the order of their codes.
TYPED_VERSION = 6
DTYPES = [np.dtype(code) for code in ("f4", "i4", "u4", "i1", "u1", "i2", "u2")]


@functools.cache
def get_runtime(version):
    """Returns the array library of an ABI version."""
    return ctypes.CDLL(str(get_array_library_path(version)))


class DLContext(ctypes.Structure):
    _fields_ = (("device_id", c_int), ("device_type", c_int))


class DLArray(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("ctx", DLContext),
        ("ndim", c_int),
        ("shape", POINTER(c_int64)),
        ("stride", POINTER(c_int64)),
    )


class DLTypedArray(DLArray):
    _fields_ = (("nbits", c_int), ("dtype", ctypes.c_int8))


class DLStream(ctypes.Structure):
    _fields_ = (("device_id", c_int), ("handle", c_void_p))


def create_context(device):
    return DLContext(0, 1) if device is None else DLContext(device, 2)


def pack_int64(values):
    return (c_int64 * len(values))(*values)


def create_header(address, shape, strides=None, device=None, dtype=None):
    """Returns a DLArray over the memory at `address`, or a DLTypedArray if `dtype` is given."""
    stride = None if strides is None else pack_int64(strides)
    fields = address, create_context(device), len(shape), pack_int64(shape), stride
    if dtype is None:
        return ctypes.pointer(DLArray(*fields))
    return ctypes.pointer(DLTypedArray(*fields, 8 * np.dtype(dtype).itemsize, DTYPES.index(dtype)))


def wrap_numpy(array):
    """Returns a DLArray over the memory of a numpy array."""
    strides = [stride // array.itemsize for stride in array.strides]
    return create_header(array.ctypes.data, array.shape, strides)


class NDArray:
    """An array that DLArrayAlloc allocates. As in later Hetu, it may have any dtype."""

    lazy = False
    base = handle = None

    def __init__(self, values, device=None):
        values = np.asarray(values, getattr(values, "dtype", np.float32), order="C")
        self.shape, self.dtype, self.device = values.shape, values.dtype, device
        self.storage_shape = self.shape if values.itemsize == 4 else (math.ceil(values.nbytes / 4),)
        self.handle = POINTER(DLArray)()
        shape, ndim = pack_int64(self.storage_shape), len(self.storage_shape)
        context = create_context(device)
        assert runtime.DLArrayAlloc(shape, None, ndim, context, byref(self.handle)) == 0
        self.set(values)

    @property
    def address(self):
        return self.handle.contents.data

    def view(self, offset, shape, dtype):
        view = object.__new__(NDArray)
        view.handle = create_header(self.address + offset, shape, device=self.device)
        view.shape, view.dtype, view.base = shape, dtype, self
        return view

    def set(self, values):
        storage = np.zeros(math.prod(self.storage_shape), np.uint32)
        storage.view(np.uint8)[: values.nbytes] = values.reshape(-1).view(np.uint8)
        assert runtime.DLArrayCopyFromTo(wrap_numpy(storage), self.handle, None) == 0

    def get(self):
        storage = np.empty(math.prod(self.storage_shape), np.uint32)
        assert runtime.DLArrayCopyFromTo(self.handle, wrap_numpy(storage), None) == 0
        byte_count = math.prod(self.shape) * self.dtype.itemsize
        return storage.view(np.uint8)[:byte_count].view(self.dtype).reshape(self.shape)

    def __del__(self, free=runtime.DLArrayFree):
        assert self.base or not self.handle or free(self.handle) == 0


def create_floats(values, device=None):
    return NDArray(np.asarray(values, np.float32), device)


class Stream:
    def __init__(self, device):
        self.handle = POINTER(DLStream)()
        assert runtime.DLStreamCreate(device, byref(self.handle)) == 0

    def sync(self):
        assert runtime.DLStreamSync(self.handle) == 0

    def __del__(self, destroy=runtime.DLStreamDestroy):
        assert not self.handle or destroy(self.handle) == 0


def get_world_comm(library=mpi):
    """Initializes MPI, and returns a variable that holds the world communicator."""
    handle = c_int64(0)
    library.MPIInit()
    library.MPIGetComm(byref(handle))
    return handle


def create_nccl_comm(rank, size, members=None):
    """Returns a communicator of lib_mpi_nccl_runtime_api.so on this rank's GPU."""
    world, unique_id, handle = get_world_comm(mpi_nccl), (ctypes.c_int8 * 128)(), c_int64(0)
    if ranks.uses_gpu():
        mpi_nccl.setDevice(rank)
    if members is None:
        mpi_nccl.getNcclUniqueId(byref(unique_id), world, rank, 0)
    else:
        member_array = (c_int * len(members))(*members)
        mpi_nccl.getGroupNcclUniqueId(
            byref(unique_id), world, rank, member_array, len(members), 9_999_999
        )
        rank, size = members.index(rank), len(members)
    mpi_nccl.initNcclCommRank(byref(handle), size, byref(unique_id), rank, rank)
    return handle
