"""What only a script may do to its process. A program that imports the package keeps its own hooks and collector."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NoReturn

INTERRUPTED_STATUS = 128 + signal.SIGINT


def start_script() -> None:
    """Call it before importing the libraries."""
    end_quietly_on_interrupt()
    # The libraries make a host of objects that live for good. Sweeping those is a quarter of the start-up.
    gc.disable()
    with leaving_at_once():
        importlib.import_module("cosmos25.cli.libraries")
    gc.freeze()
    gc.enable()


def end_quietly_on_interrupt() -> None:
    """Ctrl-C then ends the script with one line and status 130."""
    sys.excepthook = on_error
    sys.unraisablehook = on_ignored_error


def is_interrupt(error: BaseException | None) -> bool:
    """Libraries wrap an interrupt in errors of their own, such as ImportError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interrupt(error.__context__))


def on_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if is_interrupt(error):
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED_STATUS)
    sys.__excepthook__(kind, error, traceback)


def on_ignored_error(ignored: "sys.UnraisableHookArgs") -> None:
    """Python would print an interrupt that lands in a finaliser or an exit handler, and then continue."""
    if is_interrupt(ignored.exc_value):
        leave_at_once()
    sys.__unraisablehook__(ignored)


def leave_at_once(*_: object) -> NoReturn:
    os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED_STATUS)


@contextmanager
def leaving_at_once() -> Iterator[None]:
    """For imports, which leave nothing to clean up: C extensions swallow an interrupt, or abort on it."""
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, leave_at_once if handler is signal.default_int_handler else handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
