"""Read text and JSON files however they were saved."""

import json
import re
from pathlib import Path

import chardet

from cosmos25.storage.file_warnings import warn

LFS_POINTER = b"version https://git-lfs"
RICH_TEXT = (b"{\\rtf", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")  # RTF, Office's two formats, and PDF
MAX_JSON_DEPTH = 64
JSON_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]')


class FormatError(Exception):
    """A file cannot be understood. The message names the file, the place and the cause."""

    def __init__(self, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient  # The system failed to read it, so the same file may do another time.


def read_text(path: Path, name: str, max_bytes: int | None = None) -> str:
    return decode_text(read_bytes(path, name, max_bytes), name)


def read_bytes(path: Path, name: str, max_bytes: int | None = None) -> bytes:
    check_real_file(path, name)
    try:
        if max_bytes is not None and path.stat().st_size > max_bytes:
            raise FormatError(f"{name} is past the limit of {max_bytes:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"{name} cannot be read ({error.strerror})", is_transient=True) from error


def check_real_file(path: Path, name: str) -> None:
    """Refuse a Git LFS pointer, what cannot be opened, and what could be waited on for ever, as a pipe can."""
    try:
        if not path.is_file():
            raise FormatError(f"{name} is missing, or not a regular file")
        with path.open("rb") as file:
            head = file.read(len(LFS_POINTER))
    except OSError as error:
        raise FormatError(f"{name} cannot be read ({error.strerror})", is_transient=True) from error
    if head == LFS_POINTER:
        raise FormatError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def decode_text(data: bytes, name: str) -> str:
    """Decode text in any usual encoding, and end every line with a line feed."""
    if data.startswith(RICH_TEXT):
        raise FormatError(f"{name} is rich text, or another formatted document: save it as plain text")
    guess = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    encoding = guess["encoding"] or "utf-8"  # It names none for "BMW turns left", which begins as a bitmap does.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{name}, line {line}: the encoding is mixed or unknown; save it as UTF-8") from error
    text = re.sub(r"\r(\r?\n)?", "\n", text)
    text = text.replace("\ufeff", "")  # Files joined with `cat` have byte order marks in the middle.
    text = text.rstrip("\x1a\0")  # DOS tools end a file with Ctrl-Z.
    if "\0" in text:
        line = 1 + text.count("\n", 0, text.index("\0"))
        raise FormatError(f"{name}, line {line}: binary data where text is expected")
    if not data.isascii() and not encoding.lower().startswith("utf"):
        warn(f"Not Unicode, and read as {encoding} (if that is wrong, save as UTF-8)", name)
    return text


def parse_json(text: str, name: str, first_line: int = 1) -> object:
    """Numbers stay as they were typed, so that a caption 1.50 is not 1.5. NaN, which pandas writes, is None."""

    def unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                position = text.rfind(json.dumps(key, ensure_ascii=False))
                line = first_line + text.count("\n", 0, max(0, position))
                raise FormatError(f"{name}, by line {line}: one object has two values for {key!r}; keep one")
        return found

    _check_depth(text, name, first_line)
    try:
        return json.loads(
            text,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            object_pairs_hook=unique_keys,
            strict=False,
        )
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise FormatError(f"{name}, line {line}, column {error.colno}: not valid JSON ({error.msg})") from error


def parse_json_lines(text: str, name: str) -> list[tuple[int, object]]:
    """(line number, value) for each line that is not blank."""
    lines = enumerate(text.split("\n"), start=1)
    return [(number, parse_json(line, name, number)) for number, line in lines if line.strip()]


def _check_depth(text: str, name: str, first_line: int) -> None:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    for token in JSON_STRING_OR_BRACKET.finditer(text):
        first = text[token.start()]
        if first in "[{":
            depth += 1
        elif first in "]}":
            depth -= 1
        if depth > MAX_JSON_DEPTH:
            line = first_line + text.count("\n", 0, token.start())
            raise FormatError(f"{name}, line {line}: JSON nested past the limit of {MAX_JSON_DEPTH} levels")
