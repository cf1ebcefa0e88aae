"""Warnings about users' files. They can be collected, since a dataset may cause one for each of thousands of files."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

NAMES_SHOWN = 5

_collected: ContextVar[dict[str, list[str]] | None] = ContextVar("warnings", default=None)


@contextmanager
def collect_warnings() -> Iterator[dict[str, list[str]]]:
    """Inside, warnings are not logged. Each message is kept once, with the files that it is about."""
    warnings: dict[str, list[str]] = {}
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


def warn(message: str, *names: str) -> None:
    warnings = _collected.get()
    if warnings is None:
        logger.warning(warning_text(message, names))
    else:
        warnings.setdefault(message, []).extend(names)


def warn_if_any(message: str, names: Iterable[str]) -> None:
    if names := list(names):
        warn(message, *names)


def warning_text(message: str, names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    if not distinct:
        return message
    text = f"{message}: {', '.join(distinct[:NAMES_SHOWN])}"
    if len(distinct) > NAMES_SHOWN:
        text += f" and {len(distinct) - NAMES_SHOWN:,} more"
    return text
