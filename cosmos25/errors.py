"""How bad input ends a script."""

from typing import NoReturn


def fail(message: str) -> NoReturn:
    """Stop with one message and a non-zero status: a traceback would only bury the cause."""
    raise SystemExit(f"error: {message}")
