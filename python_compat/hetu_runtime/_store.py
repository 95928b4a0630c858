"""The program's key-value store, and the thread that calls it."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future
from typing import Any, Protocol


class Store(Protocol):
    """A key-value store that all ranks share, such as a torch.distributed.Store."""

    def set(self, key: str, value: Any, /) -> object:
        """Replaces any earlier value of `key` with the bytes `value`."""

    def get(self, key: str, /) -> bytes | str:
        """Returns the value of `key`, which this process has always set before."""


class StoreCaller:
    """Calls `store` on a thread of its own, so that a timeout or Ctrl-C can abandon a call.

    An executor would not do, because the interpreter joins its threads at exit.
    """

    def __init__(self, store: Store) -> None:
        if not all(callable(getattr(store, name, None)) for name in ("set", "get")):
            raise TypeError(
                f"store is {store!r}, but must have the methods set(key, value) and get(key)"
            )
        self._store = store
        self._calls: queue.SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._run_calls, name="hetu-store-call", daemon=True).start()

    def call_method(self, name: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        future: Future[Any] = Future()
        self._calls.put((future, name, arguments))
        return future.result(timeout if timeout < threading.TIMEOUT_MAX else None)

    def close(self) -> None:
        """Ends the thread once its current call has returned."""
        self._calls.put(None)

    def _run_calls(self) -> None:
        for future, name, arguments in iter(self._calls.get, None):
            try:
                future.set_result(getattr(self._store, name)(*arguments))
            except BaseException as exception:
                future.set_exception(exception)
