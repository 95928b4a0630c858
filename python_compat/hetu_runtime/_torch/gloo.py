"""Carries CPU tensors between hosts over the sends and receives of PyTorch's ProcessGroupGloo.

Gloo cannot cancel or poll an operation, and a timeout closes all its connections. Closing a
connection wakes only the waits whose data has not begun to move. Waits that must end therefore
wait for an empty *marker* message, which follows the data on the same connection.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import ipaddress
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

#: The library applies the group's timeout.
_NO_TIMEOUT = timedelta(days=3650)
_CONNECT_TIMEOUT = timedelta(minutes=30)
#: A larger transfer has the same size on both ranks, and is followed by markers.
_MAX_UNMARKED_BYTES = 128 << 10
_MAX_PENDING_TRANSFERS = 16
#: The library's tags are 0 and 1, to which the first two are added.
_SENT_TAG, _RECEIVED_TAG, _FLUSH_TAG, _ABORT_TAG = 2, 4, 6, 7
_Memory = ctypes.c_ubyte * (1 << 40)


class GlooTransport:
    """A `HostTransport` whose links find each other through `store`."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        #: Whether the group spans hosts. It is equal on all ranks once the group exists.
        self.has_links = False

    def create_link(self, link_id: int, rank: int, size: int, host: str) -> _GlooLink:
        if not dist.is_gloo_available():
            raise RuntimeError("CPU tensors need Gloo between hosts, but this PyTorch lacks it")
        self.has_links = True
        store = dist.PrefixStore(f"hetu-runtime/gloo/{link_id:016x}", self._store)
        return _GlooLink(_AbortableStore(store), rank, size, host)


class _AbortableStore(dist.Store):
    """Polls for keys: a blocking wait could not be aborted, and would lock a TCPStore's client."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store
        self.abort_event = threading.Event()

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        delay = 0.0005
        while not self._store.check(keys):
            if self.abort_event.wait(delay):
                raise RuntimeError("the link has been aborted")
            delay = min(1.2 * delay, 0.05)


class _GlooLink:
    def __init__(self, store: _AbortableStore, rank: int, size: int, host: str) -> None:
        self._store, self._rank, self._size, self._host = store, rank, size, host
        self._peers = [peer for peer in range(size) if peer != rank]
        self._marker = [torch.empty(0, dtype=torch.uint8, device="cpu")]
        self._gloo: Any = None
        self._unflushed_peers: set[int] = set()
        # Gloo stalls if the work of a pending send is freed, so these are kept, though not awaited.
        self._flush_sends: list[Any] = []
        self._acknowledgments: dict[tuple[int, int], collections.deque[Any]] = (
            collections.defaultdict(lambda: collections.deque(maxlen=2 * _MAX_PENDING_TRANSFERS))
        )

    def connect(self) -> None:
        gloo_type: Any = dist.ProcessGroupGloo
        options: Any = _CONNECT_TIMEOUT
        if self._host and not _has_default_interface():
            options = gloo_type._Options()
            options._timeout = _CONNECT_TIMEOUT
            options._devices = [gloo_type.create_device(hostname=self._host)]
        gloo = gloo_type(self._store, self._rank, self._size, options)
        self._flush_sends = [gloo.send(self._marker, peer, _FLUSH_TAG) for peer in self._peers]
        self._gloo = gloo

    def start_send(self, peer: int, tag: int, address: int, size: int) -> Callable[[], object]:
        self._unflushed_peers.add(peer)
        if size <= _MAX_UNMARKED_BYTES:
            send = self._gloo.send(_create_tensors(address, size), peer, tag)
            return functools.partial(send.wait, _NO_TIMEOUT)
        acknowledgment = self._gloo.recv(self._marker, peer, _RECEIVED_TAG + tag)
        send = self._gloo.send(_create_tensors(address, size), peer, tag)
        marker = self._gloo.send(self._marker, peer, _SENT_TAG + tag)
        return functools.partial(_finish_send, acknowledgment, [send, marker])

    def start_receive(self, peer: int, tag: int, address: int, size: int) -> Callable[[], object]:
        receive = self._gloo.recv(_create_tensors(address, size), peer, tag)
        if size <= _MAX_UNMARKED_BYTES:
            return functools.partial(receive.wait, _NO_TIMEOUT)
        marker = self._gloo.recv(self._marker, peer, _SENT_TAG + tag)
        return functools.partial(self._finish_receive, peer, tag, [marker, receive])

    def _finish_receive(self, peer: int, tag: int, works: list[Any]) -> None:
        for work in works:
            work.wait(_NO_TIMEOUT)
        self._unflushed_peers.add(peer)
        # The data has arrived, even if the peer has exited since.
        with contextlib.suppress(RuntimeError):
            acknowledgment = self._gloo.send(self._marker, peer, _RECEIVED_TAG + tag)
            self._acknowledgments[peer, tag].append(acknowledgment)

    def flush(self) -> None:
        """A peer's Gloo sends its marker on request, so only once it has read all earlier data."""
        peers, self._unflushed_peers = self._unflushed_peers, set()
        for peer in peers:
            # A peer that has closed its connection needs no data.
            with contextlib.suppress(RuntimeError):
                self._gloo.recv(self._marker, peer, _FLUSH_TAG).wait(_NO_TIMEOUT)

    def abort(self) -> None:
        self._store.abort_event.set()
        for peer in self._peers if self._gloo else ():
            # On the first open connection this times out, and so closes all of them.
            with contextlib.suppress(RuntimeError):
                self._gloo.recv(self._marker, peer, _ABORT_TAG).wait(timedelta(milliseconds=1))


def _has_default_interface() -> bool:
    """Gloo listens on the address of the host's name, which Debian maps to loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return True
    try:
        address = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_loopback


def _create_tensors(address: int, size: int) -> list[torch.Tensor]:
    return [torch.frombuffer(_Memory.from_address(address), dtype=torch.uint8, count=size)]


def _finish_send(acknowledgment: Any, works: list[Any]) -> None:
    acknowledgment.wait(_NO_TIMEOUT)
    for work in works:
        work.wait(_NO_TIMEOUT)
