"""The exceptions for failures other than an invalid argument or a failed allocation."""


class CommError(RuntimeError):
    """A call failed. Unless it is an UnavailableError, the group has failed on all its ranks."""


class UnavailableError(CommError):
    """A library, device or route that the call needs is unavailable."""


class MismatchError(CommError):
    """The ranks made different calls."""


class PeerError(CommError):
    """Another rank crashed, exited or failed, or a rank aborted the group."""


class WaitTimeoutError(CommError, TimeoutError):
    """A wait for another rank exceeded the group's timeout."""
