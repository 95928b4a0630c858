"""Keeps the memory of queued GPU calls from being reused until those calls have completed."""

import collections
import gc
import math
import os
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

from ._native import Event

_POLL_INTERVAL_SECONDS = 0.01
_COLLECTION_TIMEOUT_SECONDS = 2
#: A program that drops its arrays ahead of the GPU waits while more than this is retained for it.
_MAX_DROPPED_BYTES = 2 << 30
_CHECK_INTERVAL_BYTES = 256 << 20


@dataclass
class Allocation:
    #: The object that the program references for as long as it uses the memory.
    owner: object
    byte_count: int
    #: Keeps the memory allocated if the owner's storage can be replaced.
    storage: object = None


#: By device and stream: each call's event and allocations, oldest first.
_queues: dict[tuple[int, int], collections.deque[tuple[Event, list[Allocation]]]] = {}
_release_lock, _poller_lock = threading.Lock(), threading.Lock()
_unchecked_bytes = 0


def retain_allocations(allocations: list[Allocation], device: int, stream: int) -> None:
    """Holds `allocations` until the work now queued on `stream` has completed."""
    global _unchecked_bytes
    event = Event(device, stream)
    _queues.setdefault((device, stream), collections.deque()).append((event, allocations))
    if _poller_lock.acquire(blocking=False):
        _start_poller()
    _unchecked_bytes += sum(allocation.byte_count for allocation in allocations)
    if _unchecked_bytes >= _CHECK_INTERVAL_BYTES:
        _unchecked_bytes = 0
        _wait_for_dropped(_MAX_DROPPED_BYTES, math.inf)


def _wait_for_dropped(max_bytes: int, timeout: float) -> None:
    """Waits until at most `max_bytes` that the program has dropped are retained."""
    deadline = time.monotonic() + timeout
    release_completed()
    while _count_dropped_bytes() > max_bytes and time.monotonic() < deadline:
        time.sleep(0.0002)
        release_completed()


def release_completed() -> None:
    # The garbage collector can call this while it is running.
    if not _release_lock.acquire(blocking=False):
        return
    try:
        for queue in list(_queues.values()):
            while queue and queue[0][0].is_complete():
                queue.popleft()
    finally:
        _release_lock.release()


def _count_dropped_bytes() -> int:
    """Returns the size of the allocations that nothing but this module references."""
    retained = [
        allocation
        for queue in list(_queues.values())
        for _, allocations in list(queue)
        for allocation in allocations
    ]
    reference_counts = collections.Counter(id(allocation.owner) for allocation in retained)
    distinct = {id(allocation.owner): allocation for allocation in retained}
    return sum(
        allocation.byte_count
        for key, allocation in distinct.items()
        if sys.getrefcount(allocation.owner) <= reference_counts[key] + 1
    )


def _start_poller() -> None:
    if _release_on_collection not in gc.callbacks:
        gc.callbacks.append(_release_on_collection)
    try:
        threading.Thread(target=_poll_events, name="hetu-retention", daemon=True).start()
    except RuntimeError:  # Python is shutting down
        _poller_lock.release()


def _poll_events() -> None:
    """Runs with `_poller_lock` held, until nothing is retained."""
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        release_completed()
        _poller_lock.release()
        if not (any(list(_queues.values())) and _poller_lock.acquire(blocking=False)):
            return


def _release_on_collection(phase: str, info: dict[str, Any]) -> None:
    """CuPy runs a full collection before it reports that it is out of memory."""
    if phase == "start" and info["generation"] == 2 and not _release_lock.locked():
        _wait_for_dropped(_CHECK_INTERVAL_BYTES, _COLLECTION_TIMEOUT_SECONDS)


def _reset_locks() -> None:
    global _release_lock, _poller_lock
    _release_lock, _poller_lock = threading.Lock(), threading.Lock()


os.register_at_fork(after_in_child=_reset_locks)
