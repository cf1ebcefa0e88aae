"""How bad input is refused."""

from typing import NoReturn


class InputError(SystemExit, Exception):
    """Bad input. A program can catch it as any other error, and a script ends with its message and status 1."""


class ArgumentError(InputError, ValueError):
    """A bad argument of a Python call."""


def fail(message: str) -> NoReturn:
    """Stop with one message and a non-zero status: a traceback would only bury the cause."""
    raise InputError(f"error: {message}")
