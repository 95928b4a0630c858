"""ctypes bindings for the parts of include/hetu/hetu.h that tests call directly."""

import ctypes
import os
from ctypes import c_char_p, c_int32, c_size_t, c_void_p

import hetu_runtime

HOST = -1
INTERRUPTED = 7
ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SCATTER, GATHER, ALL_TO_ALL = range(8)
OPS = {name: code for code, name in enumerate(["sum", "prod", "max", "min", "avg"])}
OPS |= {"band": 6, "bor": 7, "bxor": 8}
DTYPE_NAMES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
DTYPE_NAMES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"]
DTYPE_NAMES += ["float8_e4m3fn", "float8_e5m2"]
DTYPES = {name: code for code, name in enumerate(DTYPE_NAMES)}
EXCEPTION_TYPES = {
    1: ValueError,
    2: hetu_runtime.UnavailableError,
    3: MemoryError,
    4: hetu_runtime.MismatchError,
    5: hetu_runtime.PeerError,
    6: hetu_runtime.WaitTimeoutError,
}


class Place(ctypes.Structure):
    """`hetu_place`."""

    _fields_ = (("device", c_int32), ("stream", c_void_p))


#: The copy of the library that the package has loaded.
lib = ctypes.CDLL("lib_nccl_runtime.so", mode=os.RTLD_NOLOAD)
lib.hetu_last_error.restype = c_char_p
lib.hetu_set_interrupt_check.argtypes = [c_void_p]
lib.hetu_send.argtypes = [c_void_p, c_void_p, c_size_t, c_int32, c_int32, Place]


def check_status(status):
    """Raises the package's exception for a nonzero `status`."""
    if status:
        raise EXCEPTION_TYPES.get(status, hetu_runtime.CommError)(lib.hetu_last_error().decode())
