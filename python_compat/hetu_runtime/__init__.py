"""Fast collectives for numpy, CuPy, PyTorch, Hetu and other arrays."""

from . import _native, distributed
from ._errors import CommError, MismatchError, PeerError, UnavailableError, WaitTimeoutError
from ._memory import empty, use_shared_memory
from ._native import Request, ScaledSum
from ._sparse_adapters import IndexedSlices

__version__ = _native.get_version()
__all__ = [
    "CommError",
    "IndexedSlices",
    "MismatchError",
    "PeerError",
    "Request",
    "ScaledSum",
    "UnavailableError",
    "WaitTimeoutError",
    "distributed",
    "empty",
    "use_shared_memory",
]
