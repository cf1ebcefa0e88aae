"""Flags that a script does not have: other trainers', and misspelt ones. docs/switching.md shows the same table."""

import argparse
import difflib
import logging
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from cosmos25.errors import fail

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    theirs: str  # flags, with spaces between
    ours: str | None = None
    note: str = ""
    is_accepted: bool = False  # The trainers read it as `ours`, or do without it.

    @property
    def advice(self) -> str:
        return " ".join(filter(None, [self.ours and f"Use {self.ours}.", self.note]))


SECTIONS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
TABLE = {origin: [Row(**row) for row in rows] for origin, rows in SECTIONS.items()}
ROWS = {flag: row for rows in TABLE.values() for row in rows for flag in row.theirs.split()}
EXAMPLE_SHAPE = {"--height": "704", "--width": "1280", "--num_frames": "93"}
EXAMPLE_DEFAULTS = {
    "--conditional_frame_probs": "0,0.5,0.5",
    "--learning_rate": "4.316e-5",
    "--adam_weight_decay": "0.001",
    "--lr_scheduler": "lambda_linear --lr_scheduler_kwargs"
    """ '{"warm_up_steps": 1000, "cycle_lengths": 100000, "f_start": 0, "f_max": 0.5, "f_min": 0.2}'""",
}


def flags_in(words: Sequence[str]) -> list[str]:
    """Without their values, which may be secret."""
    names = (word.partition("=")[0] for word in words)
    return [name for name in dict.fromkeys(names) if re.fullmatch(r"--[A-Za-z][\w.-]*", name)]


def in_our_words(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """A trainer's command with the accepted flags translated. Any other that the trainer lacks ends the script."""
    known = parser._option_string_actions
    accepted = {flag: ROWS[flag] for flag in flags_in(words) if flag in ROWS and flag not in known}
    accepted = {flag: row for flag, row in accepted.items() if row.is_accepted and row.ours in (None, *known)}
    translated = []
    is_dropped = False
    for word in words:
        flag, equals, value = word.partition("=")
        if row := accepted.get(flag):
            translated += [row.ours + equals + value] if row.ours else []
        elif not is_dropped or word.startswith("--"):
            translated.append(word)
        is_dropped = bool(row and not row.ours and not equals)  # Its value goes with it.
    refuse_unknown(parser, translated, ROWS)
    for flag, row in accepted.items():
        say(f"{flag} is read as {row.ours}." if row.ours else f"{flag} is not needed. {row.note}")
    return translated


def as_in_the_example(words: list[str], has_raw_data: bool) -> list[str]:
    """Name the Cosmos example's other defaults. Its commands rely on its default shape, and the trainers have none."""
    typed = flags_in(words)
    if theirs := [f"{flag} {value}" for flag, value in EXAMPLE_DEFAULTS.items() if flag not in typed]:
        say(f"Diffusers' example has other defaults. To train with those, add {' '.join(theirs)}")
    shape = [word for flag, size in EXAMPLE_SHAPE.items() if flag not in typed for word in (flag, size)]
    if not (has_raw_data and shape):
        return words
    say(f"As in Diffusers' example, the clips have {' '.join(shape)}.")
    return words + shape


def say(line: str) -> None:
    if os.getenv("RANK", "0") == "0":
        logger.warning(line)


def explain_unknown_flags(parser: argparse.ArgumentParser) -> None:
    """Make any script's `parse_args` give hints. Of the table, only the rows that lead to one of its flags apply."""
    parse_args = parser.parse_args

    def parse_with_hints(args: Sequence[str] | None = None, namespace: None = None) -> argparse.Namespace:
        rows = {flag: row for flag, row in ROWS.items() if row.ours in parser._option_string_actions}
        refuse_unknown(parser, sys.argv[1:] if args is None else args, rows)
        return parse_args(args, namespace)

    parser.parse_args = parse_with_hints  # type: ignore[method-assign, assignment]


def refuse_unknown(parser: argparse.ArgumentParser, words: Sequence[str], rows: Mapping[str, Row]) -> None:
    """A pasted command has several such flags, so all are named at once, each with its way out."""
    known = parser._option_string_actions
    unknown = [flag for flag in flags_in(words) if flag not in known]
    if parser.allow_abbrev:
        unknown = [flag for flag in unknown if not any(ours.startswith(flag) for ours in known)]
    if unknown and not {"-h", "--help"} & set(words):
        lines = "".join(f"\n  {flag}: {advice_for(flag, known, rows)}" for flag in unknown)
        fail(f"this script does not have {'these flags' if len(unknown) > 1 else 'this flag'}:{lines}")


def advice_for(flag: str, known: Collection[str], rows: Mapping[str, Row]) -> str:
    name = flag.removeprefix("--").replace("-", "_").lower()
    if f"--{name}" in rows and f"--{name}" not in known:
        return rows[f"--{name}"].advice
    meanings = {theirs: str(row.ours) for theirs, row in rows.items() if row.ours in known}
    meanings |= {ours: ours for ours in known}
    by_name = {spelling.lstrip("-"): ours for spelling, ours in meanings.items()}
    guesses = [by_name[each] for each in difflib.get_close_matches(name, by_name, n=1, cutoff=0.75)]
    if guesses := guesses or [ours for ours in known if name in ours]:
        return f"Did you mean {' or '.join(guesses[:3])}?"
    return "--help lists the flags, and docs/switching.md those of other trainers."
