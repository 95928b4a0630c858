"""Detects that the program is failing, before Python joins its threads and runs exit handlers."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 - its exit hook must be registered first, to run last
import dis
import functools
import sys
import threading
from _sitebuiltins import Quitter  # the type of the built-in `exit` and `quit`
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

#: The main thread's last failing exit: its status, the outermost frame and its instruction.
_last_exit: tuple[object, FrameType, int] | None = None


def install_exit_hooks(on_failure: Callable[[str], None]) -> None:
    """Has `on_failure(reason)` called after an uncaught exception or a failing exit.

    `reason` completes "rank 1 ...".
    """

    def run_hook() -> None:
        if exception := _find_uncaught_exception():
            on_failure(f"has failed with {exception!r:.300}")

    if threading.main_thread().is_alive() and not getattr(threading, "_SHUTTING_DOWN", False):
        sys.exit = _record_exits(sys.exit)
        Quitter.__call__ = _record_exits(Quitter.__call__)  # type: ignore[method-assign]
        # atexit's handlers run only after the program's threads have been joined.
        threading._register_atexit(run_hook)  # type: ignore[attr-defined]


def register_last_exit_handler(handler: Callable[[], None]) -> None:
    """Has `handler` called after all of atexit's handlers, while threads can still run."""

    class Trigger:
        # multiprocessing discards a forked worker's handlers without calling them.
        is_armed = False

        def __del__(self) -> None:
            if self.is_armed:
                handler()

    # atexit releases the arguments once it has called every handler.
    atexit.register(setattr, Trigger(), "is_armed", True)


def _record_exits(exit_function: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Wraps `exit_function`, since Python tells exit handlers nothing about SystemExit."""

    @functools.wraps(exit_function)
    def record_exit(*args: Any, **kwargs: Any) -> NoReturn:
        global _last_exit
        try:
            exit_function(*args, **kwargs)
        except SystemExit as exception:
            if threading.current_thread() is threading.main_thread():
                frame = sys._getframe()
                while frame.f_back:
                    frame = frame.f_back
                _last_exit = (exception.code, frame, frame.f_lasti) if exception.code else None
            raise

    return record_exit


def _find_uncaught_exception() -> BaseException | None:
    exception: BaseException | None = getattr(sys, "last_value", None)
    traceback = exception.__traceback__ if exception else None
    # An interactive session and a test runner store exceptions that they have caught.
    if traceback and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1"):
        return exception
    if _last_exit:
        status, frame, instruction = _last_exit
        # A program that catches the SystemExit continues at another instruction.
        is_reraised = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RERAISE"
        if frame.f_lasti == instruction or is_reraised:
            return SystemExit(status)
    return None
