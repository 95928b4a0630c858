"""The package's exceptions as subclasses of PyTorch's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.distributed import DistBackendError, DistStoreError

from .. import _errors


class CommError(DistBackendError, _errors.CommError):
    pass


class UnavailableError(CommError, _errors.UnavailableError):
    pass


class MismatchError(CommError, _errors.MismatchError):
    pass


class PeerError(CommError, _errors.PeerError):
    pass


class WaitTimeoutError(CommError, _errors.WaitTimeoutError):
    pass


class RendezvousError(DistStoreError, _errors.CommError):
    """The store failed, or a rank did not join a new group before its timeout."""


ERROR_TYPES: dict[type[Exception], type[Exception]] = {
    _errors.UnavailableError: UnavailableError,
    _errors.MismatchError: MismatchError,
    _errors.PeerError: PeerError,
    _errors.WaitTimeoutError: WaitTimeoutError,
    _errors.CommError: CommError,
}


def convert_error(error: _errors.CommError) -> Exception:
    error_type = next(ERROR_TYPES[base] for base in type(error).__mro__ if base in ERROR_TYPES)
    return error_type(str(error))


@contextlib.contextmanager
def convert_errors() -> Iterator[None]:
    """Costs a microsecond, so the fast paths call `convert_error` themselves."""
    try:
        yield
    except _errors.CommError as error:
        raise convert_error(error) from None
