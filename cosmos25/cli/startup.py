"""What only a script may do to its process. A program that imports the package keeps its own hooks and collector."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NoReturn

from cosmos25.cli.libraries import check_versions, import_libraries
from cosmos25.errors import InputError, SyncedError

INTERRUPTED_STATUS = 128 + signal.SIGINT


def start_script() -> None:
    """Call it before importing the libraries."""
    install_error_hooks()
    # The libraries make a host of objects that live for good. Sweeping those is a quarter of the start-up.
    gc.disable()
    with leaving_at_once():
        check_versions()
        import_libraries()
        from cosmos25.storage.hub import retry_when_busy  # It imports a library, so not before the check.
    retry_when_busy()
    gc.freeze()
    gc.enable()


def install_error_hooks() -> None:
    """Bad input then ends the script with its message and status 1, and Ctrl-C with one line and status 130."""
    sys.excepthook = on_error
    sys.unraisablehook = on_ignored_error


def is_interrupt(error: BaseException | None) -> bool:
    """Libraries wrap an interrupt in errors of their own, such as ImportError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interrupt(error.__context__))


def on_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if is_interrupt(error):
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED_STATUS)
    if not isinstance(error, InputError):
        sys.__excepthook__(kind, error, traceback)
    elif not isinstance(error, SyncedError) or error.is_main_process:
        print(f"error: {error}", file=sys.__stderr__)  # Under torch.distributed, sys.stderr is a buffer here.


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
