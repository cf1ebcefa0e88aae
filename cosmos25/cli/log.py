"""A script's log: plain lines, among which warnings stand out, and none of them twice."""

import logging
import os
import sys

YELLOW, PLAIN = "\x1b[1;33m", "\x1b[0m"


class LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno < logging.WARNING:
            return text
        label = f"{record.levelname}:"
        if sys.stderr.isatty() and not os.getenv("NO_COLOR"):
            label = f"{YELLOW}{label}{PLAIN}"
        return f"{label} {text}"


class OnlyOnce(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self.warnings
        if record.levelno == logging.WARNING:
            self.warnings.add(message)
        return is_new


def start_log(is_main_process: bool = True) -> None:
    """A program that has set up its own logging keeps it."""
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    handler.addFilter(OnlyOnce())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("cosmos25").setLevel(logging.INFO if is_main_process else logging.ERROR)
