"""The scripts' argument parser. Its help shows each default, and its errors are one message without the usage."""

import argparse
import copy
import difflib
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

from cosmos25.cli.flag_types import Range
from cosmos25.errors import InputError

PLACEHOLDERS: dict[object, str] = {int: "N", float: "X", Path: "PATH"}
LONGEST_SHOWN_DEFAULT = 40


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        value_type = action.type.number_type if isinstance(action.type, Range) else action.type
        return PLACEHOLDERS.get(value_type, "TEXT")

    def _format_action(self, action: argparse.Action) -> str:
        has_default = action.nargs != 0 and action.default not in (None, [], {})
        if has_default and len(str(action.default)) <= LONGEST_SHOWN_DEFAULT:
            sentence = (action.help or "").removesuffix(".")
            action = copy.copy(action)
            action.help = f"{sentence} (default: %(default)s).".strip()
        return super()._format_action(action)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, main_flags: str = "", allow_abbrev: bool = True) -> None:
        """The help opens with `main_flags`."""
        super().__init__(
            usage="%(prog)s [flags]",
            description=description,
            formatter_class=HelpFormatter,
            allow_abbrev=allow_abbrev,
        )
        self.main_flags = main_flags.split()

    @property
    def flags(self) -> Collection[str]:
        return self._option_string_actions.keys()

    def parse(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        if not {"-h", "--help"} & set(words):
            self._check_flags_exist(words)
        return self.parse_args(words)

    def format_help(self) -> str:
        main = [self._option_string_actions[flag] for flag in self.main_flags if flag in self.flags]
        sections = [("the flags that matter most", "", main)]
        for group in self._action_groups:
            others = [action for action in group._group_actions if action not in main]
            sections.append((group.title or "", group.description or "", others))
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, self._actions, [])
        formatter.add_text(self.description)
        for title, description, actions in sections:
            if actions:
                formatter.start_section(title)
                formatter.add_text(description)
                formatter.add_arguments(actions)
                formatter.end_section()
        formatter.add_text(self.epilog)
        return formatter.format_help()

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def _check_flags_exist(self, words: Sequence[str]) -> None:
        """A command from another trainer has several unknown flags, so all are named at once."""
        unknown = [flag for flag in flags_in(words) if not self._has_flag(flag)]
        if unknown:
            lines = [f"  {flag}: {self._suggestion_for(flag)}" for flag in unknown]
            raise InputError("\n".join(["this script does not have these flags:", *lines]))

    def _has_flag(self, flag: str) -> bool:
        if self.allow_abbrev:
            return any(known.startswith(flag) for known in self.flags)
        return flag in self.flags

    def _suggestion_for(self, flag: str) -> str:
        name = flag.removeprefix("--").replace("-", "_").lower()
        names = [known.lstrip("-") for known in self.flags]
        misspelt = difflib.get_close_matches(name, names, n=1, cutoff=0.75)
        containing = [known for known in names if name in known]
        if guesses := misspelt or containing[:3]:
            return f"Did you mean --{' or --'.join(guesses)}?"
        return "--help lists the flags."


def flags_in(words: Sequence[str]) -> list[str]:
    """The flags of a command without their values, which may be secret."""
    names = dict.fromkeys(word.partition("=")[0] for word in words)
    return [name for name in names if re.fullmatch(r"--[A-Za-z][\w.-]*", name)]
