"""Each clip's value of --extra_column: from a table's column, or from a file that shares the video's name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cosmos25.data.limits import MAX_CAPTION_FILE_BYTES
from cosmos25.data.samples import ClipError, EmbeddedFile
from cosmos25.data.sources.file_tree import suffix_of
from cosmos25.data.sources.tables import EmbeddedCell
from cosmos25.data.sources.values.arrays import ARRAY_SUFFIXES, NUMBER, looks_like_array, read_array, to_array
from cosmos25.storage.text_files import FormatError, read_text


class Stored(NamedTuple):
    """A value in a file. It is read when it is needed, since a dataset's masks may not all fit in memory."""

    file: Path | EmbeddedFile
    name: str


Value = np.ndarray | str | Stored


@dataclass(frozen=True, eq=False)
class Extras(Mapping[str, np.ndarray | str]):
    unread: Mapping[str, Value]

    def __getitem__(self, column: str) -> np.ndarray | str:
        try:
            return read_value(self.unread[column], column)
        except FormatError as error:
            raise ClipError(str(error)) from error

    def __iter__(self) -> Iterator[str]:
        return iter(self.unread)

    def __len__(self) -> int:
        return len(self.unread)


def read_value(value: Value, column: str) -> np.ndarray | str:
    if not isinstance(value, Stored):
        return value
    if isinstance(value.file, Path) and suffix_of(value.name) == ".txt":
        text = read_text(value.file, value.name, MAX_CAPTION_FILE_BYTES).strip()
        return read_value(to_value(text, np.float32 if is_number(text) else None, value.name), column)
    return read_array(value.file, value.name, column)


def number_type(cells: Sequence[Any]) -> type | None:
    """One type for a whole column, so that its clips can share a batch. None unless all its cells are numbers."""
    filled = [cell for cell in cells if not is_empty(cell)]
    if not all(map(is_number, filled)):
        return None
    return np.int64 if all(re.fullmatch(r"[+-]?\d{1,18}", str(cell)) for cell in filled) else np.float32


def to_value(cell: Any, numbers: type | None, place: str) -> Value:
    """`numbers` is the column's `number_type`."""
    if is_empty(cell):
        raise FormatError(f"{place} is empty")
    if isinstance(cell, EmbeddedCell):
        return Stored(cell.file, place)
    if isinstance(cell, bool):
        return np.array(cell)
    if numbers:
        return np.array(str(cell).replace(",", ".")).astype(numbers)
    return to_array(cell, place) if looks_like_array(cell) or isinstance(cell, dict) else str(cell)


def is_number(cell: Any) -> bool:
    return isinstance(cell, str | int | float) and NUMBER.fullmatch(str(cell)) is not None


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | float) and str(cell).lower() in ("", "nan"))


def names_array_file(cell: Any) -> bool:
    return isinstance(cell, str) and suffix_of(cell) in ARRAY_SUFFIXES
