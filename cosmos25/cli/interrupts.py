"""Ctrl-C ends a script with one line and status 130. Importing this module arranges that."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NoReturn

STATUS = 128 + signal.SIGINT
IS_SCRIPT = hasattr(sys.modules["__main__"], "__file__")  # a notebook or a prompt must outlive an interrupt
report_error, report_ignored_error = sys.excepthook, sys.unraisablehook


def is_interrupt(error: BaseException | None) -> bool:
    """Libraries wrap an interrupt in errors of their own, such as ImportError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interrupt(error.__context__))


def on_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if is_interrupt(error):
        print("Interrupted.", file=sys.stderr)
        sys.exit(STATUS)
    report_error(kind, error, traceback)


def on_ignored_error(ignored: Any) -> None:
    """Python would print an interrupt that lands in a finaliser or an exit handler, and then go on."""
    if is_interrupt(ignored.exc_value):
        leave_at_once()
    report_ignored_error(ignored)


def leave_at_once(*_: object) -> NoReturn:
    os.write(2, b"Interrupted.\n")
    os._exit(STATUS)


@contextmanager
def leaving_at_once() -> Iterator[None]:
    """For imports, which leave nothing to clean up: C extensions swallow an interrupt, or abort on it."""
    if not (IS_SCRIPT and signal.getsignal(signal.SIGINT) is signal.default_int_handler and is_main_thread()):
        yield
        return
    signal.signal(signal.SIGINT, leave_at_once)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if IS_SCRIPT:
    sys.excepthook, sys.unraisablehook = on_error, on_ignored_error
