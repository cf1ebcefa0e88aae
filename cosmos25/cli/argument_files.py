"""Argument files: flags as one types them in a shell, over any number of lines, with # comments.

Unlike in a shell, a backslash stays, as Windows paths need, unless it continues a line or protects a quote or a space.
"""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from cosmos25.errors import InputError
from cosmos25.storage.text_files import FormatError, read_text

PIECE = re.compile(
    r"""
    \$'(?P<escaped>(?:[^'\\]|\\.)*)'
    | '(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\.)*)"
    | \\(?P<protected>['"]|[ ](?![-\s\#]))
    | (?P<plain>(?!\\[ \t]*(?:\n|\Z))[^\s'"])
    """,
    re.VERBOSE | re.DOTALL,
)
# What lies between words is spaces, a comment, or the backslash that continues a line.
TOKEN = re.compile(
    r"""\s | \#[^\n]* | \\(?=\s|\Z) | (?P<word>(?:PIECE)+) | (?P<unclosed>['"])""".replace("PIECE", PIECE.pattern),
    PIECE.flags,
)
HOME_FOLDER = re.compile(r"(?:--[\w-]+=)?(?=~)")


def expand_argument_files(words: list[str]) -> list[str]:
    """Put each @FILE's flags in its place. Other words that start with @, such as prompts, stay as they are."""
    expanded = []
    for word in words:
        path = Path(os.path.expanduser(word[1:]))
        if not word.startswith("@") or not (os.path.isfile(path) or word.endswith(".args")):
            expanded.append(word)
            continue
        expanded += read_argument_file(path)
        # A run that was moved or copied resumes where its run.args now lies.
        if is_of_a_run(path):
            expanded.append(f"--output_dir={path.parent}")
    return expanded


def is_of_a_run(argument_file: Path) -> bool:
    return argument_file.match("run*.args") and os.path.isfile(argument_file.with_name("run.json"))


def group_by_flag(words: Iterable[str]) -> list[list[str]]:
    """Each flag, followed by its values."""
    groups: list[list[str]] = []
    for word in words:
        is_flag = word.startswith("--") and " " not in word.partition("=")[0]
        if is_flag or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return groups


def flag_words(flag: str, *values: str) -> list[str]:
    looks_like_a_flag = len(values) == 1 and values[0].startswith("-")
    return [f"{flag}={values[0]}"] if looks_like_a_flag else [flag, *values]


def read_argument_file(path: Path) -> list[str]:
    try:
        words = split_words(read_text(path, str(path)))
    except (FormatError, ValueError) as error:
        raise InputError(f"cannot read the flags in {path}: {error}") from error
    if not words:
        raise InputError(f"{path} holds no flags: fill it in, or leave it out")
    return words


def argument_file_text(words: Iterable[str]) -> str:
    """The text, a flag to a line, that `read_argument_file` reads back as exactly these words."""
    text = "".join(("\n" if word.startswith("--") else " ") + _quote(word) for word in words)
    return text[1:] + "\n"


def split_words(text: str) -> list[str]:
    words = []
    for token in TOKEN.finditer(text):
        if quote := token["unclosed"]:
            line = text.count("\n", 0, token.start()) + 1
            raise ValueError(f"No closing quotation for the {quote} in line {line}")
        if typed := token["word"]:
            word = PIECE.sub(_unquote, typed)
            home = HOME_FOLDER.match(typed)
            words.append(home[0] + os.path.expanduser(word.removeprefix(home[0])) if home else word)
    return words


def _unquote(piece: re.Match[str]) -> str:
    text = piece[str(piece.lastgroup)]
    if piece.lastgroup == "escaped":
        return text.encode("latin-1", "backslashreplace").decode("unicode_escape")
    if piece.lastgroup == "double":
        return text.replace('\\"', '"').replace("\\\n", "")
    return text


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Bash's $'...', because a carriage return or a control character would not survive being read as text.
    return "$'" + word.encode("unicode_escape").decode().replace("'", "\\'") + "'"
