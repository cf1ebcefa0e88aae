"""What every script says of its flags without being told: their defaults, their kinds, and which a typo meant."""

import argparse
from pathlib import Path

from cosmos25.cli.foreign_flags import explain_unknown_flags

PLACEHOLDERS: dict = {int: "N", float: "X", Path: "PATH"}
LONGEST_DEFAULT = 40


def complete_help(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    for flag in parser._actions:
        if flag.nargs == 0:
            continue
        if not flag.choices and not flag.metavar:
            flag.metavar = PLACEHOLDERS.get(flag.type, "TEXT")
        if flag.default not in (None, [], {}) and len(str(flag.default)) <= LONGEST_DEFAULT:
            text = flag.help or ""
            full_stop = "." if text.endswith(".") else ""
            flag.help = f"{text.removesuffix('.')} (default: %(default)s){full_stop}".strip()
    explain_unknown_flags(parser)
    return parser
