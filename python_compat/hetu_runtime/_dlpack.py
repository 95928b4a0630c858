"""Reads the description of an array from a DLPack capsule."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ._operand import DTypeName

CPU_DEVICE_TYPES = (1, 3)  # pageable, pinned
CUDA_DEVICE_TYPES = (2, 13)  # device, managed

_READ_ONLY_FLAG, _COPIED_FLAG = 1, 2
#: By type code. The names of the first codes end with the number of bits.
_DTYPE_PREFIXES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DTYPE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_CAPSULE_ARGUMENTS = ctypes.py_object, ctypes.c_char_p
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_ARGUMENTS)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_get_pointer = ctypes.PYFUNCTYPE(c_void_p, *_CAPSULE_ARGUMENTS)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ExportedArray(NamedTuple):
    address: int
    shape: tuple[int, ...]
    #: In bytes, or None if the array is contiguous.
    strides: tuple[int, ...] | None
    dtype: DTypeName
    is_writable: bool
    #: Keeps the memory allocated.
    owner: object


def export_array(array: Any, stream: int | None) -> ExportedArray:
    """The producer makes the array ready for work on `stream`, which is None for the host.

    The capsule is not consumed, so it releases the array when it is destroyed.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # The producer predates DLPack 1.0.
        capsule = array.__dlpack__(stream=stream)
    if _has_name(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_get_pointer(capsule, b"dltensor_versioned"))
        if versioned.version[0] != 1:
            raise TypeError(f"the array has DLPack version {versioned.version[0]}; expected 1")
        tensor = versioned.tensor
        is_writable = not versioned.flags & (_READ_ONLY_FLAG | _COPIED_FLAG)
    else:
        # As in numpy, an array that cannot say whether it is read-only counts as such.
        tensor, is_writable = _Tensor.from_address(_get_pointer(capsule, b"dltensor")), False
    dtype, strides = _decode_dtype(tensor.type_code, tensor.bits, tensor.lanes), None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    return ExportedArray(address, shape, strides, dtype, is_writable, capsule)


def _decode_dtype(code: int, bits: int, lanes: int) -> DTypeName:
    name = f"of DLPack code {code} with {lanes} x {bits} bits"
    if bits * lanes % 8:
        raise TypeError(f"the dtype {name} does not fill whole bytes")
    if lanes == 1:
        name = _DTYPE_NAMES.get(code, name)
        name = f"{_DTYPE_PREFIXES[code]}{bits}" if code in _DTYPE_PREFIXES else name
    return DTypeName(name, bits * lanes // 8)
