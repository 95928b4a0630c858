"""A replacement for cupyx.distributed that also accepts numpy, PyTorch and Hetu arrays."""

from __future__ import annotations

import numbers
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from . import _native
from ._group import ProcessGroup
from ._host_transport import HostTransport, Link, bind_transport
from ._native import HOST
from ._operand import get_device_of_cuda
from ._store import Store, StoreCaller

__all__ = ["HostTransport", "Link", "NCCLBackend", "ProcessGroup", "Store", "init_process_group"]

_BACKENDS = ("nccl", "host")


class _InitOptions(NamedTuple):
    """The fields of `hetu_comm_config`, in which None and 0 select the library's defaults."""

    host: str | None
    port: int
    use_mpi: bool
    store: StoreCaller | None
    group_name: str
    timeout: float
    global_ranks: list[int] | None
    create_link: Callable[[int, int, int, str], Link] | None


def init_process_group(
    n_devices: int | None = None,
    rank: int | None = None,
    *,
    backend: str = "nccl",
    host: str | None = None,
    port: int | None = None,
    use_mpi: bool = False,
    device: int | None = None,
    timeout: float | timedelta | None = None,
    store: Store | None = None,
    group_name: str = "",
    global_ranks: Sequence[int] | None = None,
    transport: HostTransport | None = None,
) -> ProcessGroup:
    """Connects to the other ranks and returns their process group.

    Without `n_devices` and `rank`, those come from mpirun, `hetu-runtime run`, torchrun or srun.
    With them, the rendezvous is a TCP store that rank 0 runs on `host` and `port`, or MPI.
    `host` may include the port, as in "node1:29500", "[fd00::1]:29500" or "tcp://node1:29500".

    With `store`, any `n_devices` processes that share it find each other through it, on a free
    port. Groups that are created concurrently through one store need different `group_name`s
    or `global_ranks`, which lists each rank's number in the whole job and appears in reports.

    With `transport`, host arrays go through it between hosts, instead of through MPI.

    A wait for another rank fails after `timeout` seconds, here, in the group and in its splits.
    The default is HETU_TIMEOUT, and `math.inf` is no limit.

    With the backend "nccl", the GPU is initialized now if every rank has one: `device`, or else
    the current one. Otherwise, as with "host", the first call with GPU arrays initializes it.
    """
    handle = _connect(
        n_devices,
        rank,
        backend,
        (host, port),
        use_mpi,
        device,
        timeout,
        store,
        group_name,
        global_ranks,
        transport,
    )
    return ProcessGroup(handle)


class NCCLBackend(ProcessGroup):
    """The process group of `init_process_group`, with the constructor of cupyx.distributed."""

    def __init__(
        self,
        n_devices: int,
        rank: int,
        host: str | None = None,
        port: int | None = None,
        use_mpi: bool = False,
    ) -> None:
        super().__init__(_connect(n_devices, rank, "nccl", (host, port), use_mpi, None))


def _connect(
    n_devices: int | None,
    rank: int | None,
    backend: str,
    store_address: tuple[str | None, int | None],
    use_mpi: bool,
    device: int | None,
    timeout: float | timedelta | None = None,
    store: Store | None = None,
    group_name: str = "",
    global_ranks: Sequence[int] | None = None,
    transport: HostTransport | None = None,
) -> _native.Handle:
    host, port = store_address
    backend_name = str(backend).strip().lower()
    if backend_name not in _BACKENDS:
        raise ValueError(f"backend {backend} is not supported; the valid backends are {_BACKENDS}")
    if rank is None and (host or port):
        raise ValueError(f"host {host} and port {port} require n_devices and rank")
    if store is not None and (rank is None or use_mpi):
        raise ValueError(
            f"store requires n_devices, rank and use_mpi=False, "
            f"but they are {n_devices}, {rank} and {use_mpi}"
        )
    if not isinstance(group_name, str):
        raise TypeError(f"group_name is {group_name!r}, but must be a str")
    if "\0" in group_name or (group_name and store is None):
        raise ValueError(f"group_name is {group_name!r}, but requires store and must have no NUL")
    if global_ranks is not None and store is None:
        raise ValueError(f"global_ranks is {global_ranks!r}, but requires store")
    if device is None:
        device = _get_current_device() if backend_name == "nccl" else HOST
    uses_cupy_defaults = store is None
    address = (None, 0) if use_mpi or rank is None else _get_address(host, port, uses_cupy_defaults)
    seconds = _convert_timeout(timeout)
    members = None if global_ranks is None else list(global_ranks)
    create_link = None if transport is None else bind_transport(transport)
    is_default_sigint = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    _native.install_interrupt_check(threading.main_thread().ident or 0, is_default_sigint)
    store_caller = None if store is None else StoreCaller(store)
    options = _InitOptions(
        *address, bool(use_mpi), store_caller, group_name, seconds, members, create_link
    )
    try:
        return _native.create_communicator(n_devices, rank, options, device)
    finally:
        if store_caller:
            store_caller.close()


def _convert_timeout(timeout: object) -> float:
    if timeout is None:
        return 0.0
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    message = f"timeout is {timeout!r}, but must be a positive number of seconds or timedelta"
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(message)
    if not float(seconds) > 0:
        raise ValueError(message)
    return float(seconds)


def _get_address(
    host: str | None, port: int | None, uses_cupy_defaults: bool
) -> tuple[str | None, int]:
    """None and 0 select the library's defaults."""
    variables = dict(os.environ) if uses_cupy_defaults else {}
    host = str(host or "").strip() or variables.get("CUPYX_DISTRIBUTED_HOST", "").strip()
    port_text = str(port or variables.get("CUPYX_DISTRIBUTED_PORT", "")).strip() or "0"
    if not (port_text.isdecimal() and int(port_text) < 2**16):
        raise ValueError(f"port (or CUPYX_DISTRIBUTED_PORT) is {port_text}, not 1 to 65535")
    return host or None, int(port_text)


def _get_current_device() -> int:
    device, cupy = _native.get_current_device(), sys.modules.get("cupy")
    # CuPy reports GPU 0 as current before it has created a context.
    if device == HOST and cupy and cupy.cuda.is_available():
        return get_device_of_cuda(cupy.cuda.runtime.getDevice())
    return device
