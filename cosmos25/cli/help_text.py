"""What `--help` says of every flag without being told: its default, and the kind of its value."""

import argparse
from pathlib import Path

PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}
LONGEST_DEFAULT = 40


def complete_help(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    for flag in parser._actions:
        if flag.nargs == 0:
            continue
        if not flag.choices and not flag.metavar:
            flag.metavar = next((name for kind, name in PLACEHOLDERS.items() if flag.type is kind), "TEXT")
        if flag.default not in (None, [], {}) and len(str(flag.default)) <= LONGEST_DEFAULT:
            text = flag.help or ""
            full_stop = "." if text.endswith(".") else ""
            flag.help = f"{text.removesuffix('.')} (default: %(default)s){full_stop}".strip()
    return parser
