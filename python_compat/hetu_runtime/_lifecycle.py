"""Closes communicators, and delivers the failures of their queued GPU work."""

import atexit
import functools
import itertools
import os
import sys
import threading
import time
import weakref

from . import _exit_hooks, _host_transport, _native, _retention

_key_counter = itertools.count(1)
_communicators: "weakref.WeakValueDictionary[int, Communicator]" = weakref.WeakValueDictionary()
_is_program_failing = False


class Communicator:
    """A native handle, and the threads that must be notified of its failure."""

    def __init__(self, handle: _native.Handle) -> None:
        self.handle = handle
        self._process_id = os.getpid()
        #: The threads that have queued GPU work, by their ids.
        self._gpu_threads: dict[int, threading.Thread] = {}
        #: Subclasses to raise for queued work, in place of the package's exception types.
        self.exception_types: dict[type[Exception], type[Exception]] = {}
        key = next(_key_counter)
        _communicators[key] = self
        handle.enable_failure_delivery(key)

    def register_gpu_thread(self) -> None:
        thread_id = threading.get_ident()
        if thread_id not in self._gpu_threads or not self._gpu_threads[thread_id].is_alive():
            self._gpu_threads[thread_id] = threading.current_thread()

    def close(self) -> None:
        """Destroys the communicator once the calls of other threads have returned."""
        if not self._end_calls():
            return
        try:
            self.handle.destroy()
        finally:
            _retention.release_completed()
            _native.raise_pending_interrupt()

    def close_at_exit(self) -> None:
        """`close` where nothing can raise. A failure makes the exit status non-zero."""
        if self._end_calls():
            self.release()

    def _end_calls(self) -> bool:
        """Rejects later calls and interrupts the current ones. Returns whether they have ended."""
        self.handle.close()
        # A forked child inherits the count of calls, but not the threads that make them.
        if self.handle.call_count and os.getpid() == self._process_id:
            if _native.is_in_call():
                # The interrupted call cannot return before this signal handler does.
                self.handle.interrupt("has closed its process group in a signal handler")
                return False
            self.handle.interrupt(None)
            while self.handle.call_count:
                time.sleep(0.001)
        return True

    def release(self) -> None:
        """`close` for a finalizer, which runs when no call can be in progress."""
        self.handle.release()

    def deliver_failure(self, status: int, message: str) -> None:
        """On the main thread, raises. On any other, raises in the threads that queued GPU work."""
        base = _native.get_exception_type(status)
        base, main_thread = self.exception_types.get(base, base), threading.main_thread()
        if threading.get_ident() == main_thread.ident:
            # Ctrl-C has already raised KeyboardInterrupt here.
            if self.handle.is_notified(threading.get_ident()) or status == _native.INTERRUPTED:
                return
            self.handle.mark_notified()
            self.handle.mark_failure_reported()
            raise _create_exception_type(base, message)
        for thread_id, thread in list(self._gpu_threads.items()):
            is_notified = self.handle.is_notified(thread_id)
            if thread is not main_thread and thread.is_alive() and not is_notified:
                _native.raise_in_thread(thread_id, _create_exception_type(base, message))


def _create_exception_type(base: type[Exception], message: str) -> type[Exception]:
    """Returns a type whose constructor takes no arguments, as asynchronous delivery requires."""
    members = {
        "__init__": lambda exception: base.__init__(exception, message),
        "__reduce__": lambda _: (base, (message,)),
        "__module__": base.__module__,
    }
    exception_type = type(base.__name__, (base,), members)
    hook = functools.partial(_native.handle_unraisable, exception_type, sys.unraisablehook)
    sys.unraisablehook = hook
    return exception_type


def _deliver_failure(key: int, status: int, message: str) -> None:
    if communicator := _communicators.get(key):
        communicator.deliver_failure(status, message)


def _interrupt_all(reason: str) -> None:
    global _is_program_failing
    _is_program_failing = True
    for communicator in list(_communicators.values()):
        communicator.handle.interrupt(reason)


def _close_links() -> None:
    """The library's own exit handler is too late for links, which need the interpreter."""
    try:
        if _host_transport.has_open_links() and not _is_program_failing:
            for communicator in reversed(list(_communicators.values())):
                communicator.close_at_exit()
    finally:
        _host_transport.abort_links()


_native.set_failure_handler(_deliver_failure)
atexit.register(_native.set_failure_handler, None)
_exit_hooks.install_exit_hooks(_interrupt_all)
_exit_hooks.register_last_exit_handler(_close_links)
