"""The interface of a program's transport between hosts, and the links that it has created."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Protocol

from . import _native


class Link(Protocol):
    """Moves bytes between the ranks of one group, as `hetu_host_transport` in hetu.h specifies.

    The library's threads call its methods concurrently. An exception fails the group.
    """

    def connect(self) -> None:
        """Returns when transfers can start."""

    def start_send(self, peer: int, tag: int, address: int, size: int, /) -> Callable[[], object]:
        """Starts to send `size` bytes. Returns a function that waits until they are sent."""

    def start_receive(
        self, peer: int, tag: int, address: int, size: int, /
    ) -> Callable[[], object]:
        """Starts to receive up to `size` bytes. Returns a function that waits for them."""

    def flush(self) -> None:
        """Returns when `abort` can no longer discard completed sends."""

    def abort(self) -> None:
        """Fails all calls, and ends all access to the addresses. It may be called repeatedly."""


class HostTransport(Protocol):
    """Carries host arrays between the ranks that share no memory."""

    def create_link(self, link_id: int, rank: int, size: int, host: str, /) -> Link:
        """Called for each group that spans hosts. `link_id` is random, and equal on its ranks.

        `host` is an IP address at which they can reach this rank, or empty if none is known.
        """


#: By process id and object id.
_links: weakref.WeakValueDictionary[tuple[int, int], Link] = weakref.WeakValueDictionary()
_process_ids_with_links: set[int] = set()


def bind_transport(transport: HostTransport) -> Callable[[int, int, int, str], Link]:
    """Returns `transport.create_link`, extended to register its results."""
    if not callable(getattr(transport, "create_link", None)):
        raise TypeError(f"transport is {transport!r}, but must have the method create_link")

    def create_link(link_id: int, rank: int, size: int, host: str) -> Link:
        link = transport.create_link(link_id, rank, size, host)
        _process_ids_with_links.add(os.getpid())
        _links[os.getpid(), id(link)] = link
        return link

    return create_link


def _list_links() -> list[Link]:
    """Omits the links that a forked child has inherited."""
    return [link for (process_id, _), link in _links.copy().items() if process_id == os.getpid()]


def has_open_links() -> bool:
    return bool(_list_links())


def abort_links() -> None:
    """Makes the library's threads leave the interpreter, which is about to finalize."""
    if os.getpid() not in _process_ids_with_links:
        return
    try:
        for link in _list_links():
            link.abort()
    finally:
        _native.stop_link_callbacks()
