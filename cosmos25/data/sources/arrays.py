"""A clip's value in a column: a cell, or a NumPy, safetensors, CSV, JSON, Parquet or image file."""

import csv
import io
import re
import tokenize
import zipfile
import zlib
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from safetensors import SafetensorError

from cosmos25.data.samples import ClipError, EmbeddedFile, Numbers
from cosmos25.data.sources.captions import MAX_CAPTION_FILE_BYTES
from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, is_media, suffix_of
from cosmos25.data.sources.tables import fold, split_line
from cosmos25.storage.text_files import Cell, FormatError, decode_text, parse_json, read_bytes, read_text, remark

MAX_ARRAY_FILE_BYTES = 2**30
NPY_MARK = b"\x93NUMPY"
NAMED_SUFFIXES = {".csv", ".tsv", ".json", ".parquet"}  # These can name their columns.
ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors"} | NAMED_SUFFIXES | IMAGE_SUFFIXES
NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:[.,]\d*)?|\.\d+)(?:e[+-]?\d+)?|[+-]?inf|nan", re.IGNORECASE)
COMMENT = re.compile(r" *#(?![A-Z])")  # Not a spreadsheet's #N/A or #DIV/0!.
NO_VALUES = re.compile(r'(?:[\s,;"?-]|#[\w/]+[!?]|[#<]?n/?a>?|null|none)+', re.IGNORECASE)
# The folded names of columns that only say which row it is.
BOOKKEEPING = re.compile(
    r"(unnamed|level)\d+|t|seconds|(date|elapsed)?time(stamp)?(s|sec|seconds|ms|us|ns)?"
    r"|(frame|step|timestep|row|episode|task)?(index|idx|id|number|num|no)?"
)
# NumPy parses a header as Python source, and Pillow reports a broken PNG as a SyntaxError.
UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, SyntaxError, tokenize.TokenError, NotImplementedError),
    *(csv.Error, zipfile.BadZipFile, zlib.error, SafetensorError, Image.DecompressionBombError),
)


class Stored(NamedTuple):
    """A value in a file. It is read when it is needed, since a dataset's masks may not all fit in memory."""

    file: Path | EmbeddedFile
    name: str

    def is_footage(self) -> bool:
        return self.file.data[:6] != NPY_MARK if isinstance(self.file, EmbeddedFile) else is_media(self.name)


Value = np.ndarray | str | Stored | Numbers


class Values(UserDict):
    """A clip's values by column. One that lies in a file is read at each look-up."""

    def __getitem__(self, column: str) -> np.ndarray | str:
        value = self.data[column]
        try:
            if isinstance(value, Stored):
                value = _read_stored(value, column)
        except FormatError as error:
            raise ClipError(str(error)) from error
        return value.rows if isinstance(value, Numbers) else value

    def reorder(self, column: str, usual: tuple[str, ...]) -> None:
        """Put a column's numbers in the order of these names. Numbers without names go by their position."""
        names = names_of(self.data.get(column))
        if names and names != usual:
            if set(names) != set(usual):
                raise FormatError(f"its {column} has {', '.join(names)}, and the others' has {', '.join(usual)}")
            self[column] = Numbers(np.take(self[column], list(map(names.index, usual)), axis=1), usual)

    def join(self, columns: Sequence[str]) -> Numbers:
        """float32 [steps, size]: the columns side by side. A name that several have follows that of its column."""
        parts = [_as_rows(self[column], column) for column in columns]
        if len({len(part) for part in parts}) > 1:
            counts = ", ".join(f"{column} has {len(part)}" for column, part in zip(columns, parts, strict=True))
            raise FormatError(f"its columns differ in length: {counts}")
        pairs = [(column, name) for column in columns for name in names_of(self.data[column])]
        plain = [name for _, name in pairs]
        names = [f"{column}.{name}" if plain.count(name) > 1 else name for column, name in pairs]
        return named(np.hstack(parts), names)


def named(rows: np.ndarray, names: Sequence[str]) -> Numbers:
    """Names count only if each number has its own, and a column's position is no name."""
    distinct = {name for name in names if name and not name.isdecimal()}
    return Numbers(rows, tuple(names) if len(distinct) == len(names) == rows[:1].size else None)


def names_of(value: Value | None) -> tuple[str, ...]:
    return value.names or () if isinstance(value, Numbers) else ()


def number_type(cells: Sequence[Cell]) -> type | None:
    """One type for a whole column, so that its clips can share a batch. None unless all its cells are numbers."""
    filled = [cell for cell in cells if not is_empty(cell)]
    if not all(map(is_number, filled)):
        return None
    return np.int64 if all(re.fullmatch(r"[+-]?\d{1,18}", str(cell)) for cell in filled) else np.float32


def to_value(cell: Cell, numbers: type | None, place: str) -> Value:
    """`numbers` is the column's `number_type`."""
    if is_empty(cell):
        raise FormatError(f"{place} is empty")
    if isinstance(cell, EmbeddedFile):
        return Stored(cell, place)
    if isinstance(cell, bool):
        return np.array(cell)
    if numbers:
        return np.array(str(cell).replace(",", ".")).astype(numbers)
    return to_array(cell, place) if looks_like_array(cell) or isinstance(cell, dict) else str(cell)


def lone_value(cell: Cell, place: str) -> Value:
    """For a cell that has no column to take its type from."""
    return to_value(cell, np.float32 if is_number(cell) else None, place)


def is_number(cell: Cell) -> bool:
    return isinstance(cell, str | int | float) and NUMBER.fullmatch(str(cell)) is not None


def is_empty(cell: Cell) -> bool:
    return cell is None or (isinstance(cell, str | float) and str(cell).lower() in ("", "nan"))


def names_array_file(cell: Cell) -> bool:
    return isinstance(cell, str) and suffix_of(cell) in ARRAY_SUFFIXES


def read_array(file: Path | EmbeddedFile, name: str, key: str = "") -> np.ndarray:
    """An array of any meaning, in which a column of times or frames is data like the others."""
    return read_numbers(file, name, key, by_frame=False).rows


def read_numbers(file: Path | EmbeddedFile, name: str, key: str = "actions", *, by_frame: bool = True) -> Numbers:
    """A row for each frame. Numbers written as text become float32. `key` chooses among several arrays in one file."""
    data = bytes(file.data) if isinstance(file, EmbeddedFile) else read_bytes(file, name, MAX_ARRAY_FILE_BYTES)
    suffix = suffix_of(name)

    def is_data(label: str) -> bool:
        if by_frame and label != key and BOOKKEEPING.fullmatch(fold(label)):
            remark(name, f"The column {label!r} is taken for bookkeeping, and left out")
            return False
        return label != ""  # pandas gives its row numbers no name.

    def numbers_in(content: Cell) -> Numbers:
        if isinstance(content, list) and any(isinstance(record, dict) for record in content):
            content = pd.DataFrame(content).to_dict("list")
        if not isinstance(content, Mapping):
            return Numbers(to_array(content, name))
        keys = [label for label in (key, f"{key}s", key.removesuffix("s")) if label in content]
        labels = keys[:1] or list(filter(is_data, content))
        if len(labels) == 1:
            return numbers_in(content[labels[0]])
        columns = [numbers_in(content[label]).rows for label in labels if suffix in NAMED_SUFFIXES]
        if {column.ndim for column in columns} != {1}:
            raise FormatError(f"{name} holds {', '.join(labels[:10]) or 'no array'}; it must hold one named {key!r}")
        return named(np.column_stack(columns), labels)

    try:
        if data.startswith(NPY_MARK) or suffix in (".npy", ".npz"):
            return numbers_in(np.load(io.BytesIO(data), allow_pickle=False))
        if isinstance(file, EmbeddedFile) or suffix in IMAGE_SUFFIXES:
            return numbers_in(_pixels(data))
        if suffix == ".safetensors":
            return numbers_in(_tensors(data))
        if suffix == ".parquet":
            return numbers_in(pd.read_parquet(io.BytesIO(data)).rename(columns=str).to_dict("list"))
        if suffix == ".json":
            return numbers_in(parse_json(decode_text(data, name), name))
        return _delimited_numbers(decode_text(data, name), name, is_data)
    except UNREADABLE as error:
        raise FormatError(f"{name} is not a readable array ({error})") from error


def to_array(value: Cell, place: str, dtype: type = np.float32) -> np.ndarray:
    """A stored array keeps its type, but for float64, which training does not use."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        return value.astype(np.float32 if value.dtype == np.float64 else value.dtype.newbyteorder("="), order="C")
    try:
        return np.array(_parse_list(value, place) if isinstance(value, str) else value, dtype)
    except (ValueError, TypeError) as error:
        raise FormatError(f"{place}: numbers in rows of one length are expected ({error})") from error


def looks_like_array(cell: Cell) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and re.match(r"\[[\s\[]*[-+.\d]", cell) is not None)


def _read_stored(stored: Stored, column: str) -> Value:
    file, name = stored
    if isinstance(file, Path) and suffix_of(name) == ".txt":
        return lone_value(read_text(file, name, MAX_CAPTION_FILE_BYTES).strip(), name)
    return read_array(file, name, column)


def _as_rows(value: np.ndarray | str, column: str) -> np.ndarray:
    if isinstance(value, str) or not value.ndim or not value.size:
        raise FormatError(f"its {column} is {str(value)[:40]!r}, where numbers for each frame are expected")
    with np.errstate(over="ignore"):  # What overflows is named below.
        rows = value.reshape(len(value), -1).astype(np.float32)
    if bad := np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist():
        raise FormatError(f"its {column} is not finite at frame {bad[0]}")
    return rows


def _parse_list(text: str, place: str) -> Cell:
    """A list as JSON or Python writes it, or an array as NumPy prints it, which pandas puts into a CSV cell."""
    if not text.startswith("["):
        return text
    if "..." in text:
        raise FormatError(f"{place}: the array was shortened with ... when it was saved; write it as a list")
    quoted = re.sub(r"[^\s,\[\]]+", r'"\g<0>"', text)
    return parse_json(re.sub(r'(?<=["\]])\s+(?=["\[])', ",", quoted), place)


def _pixels(data: bytes) -> np.ndarray:
    """Upright, as a clip is. A mask with a palette gives its class numbers."""
    with Image.open(io.BytesIO(data)) as image:
        return np.array(ImageOps.exif_transpose(image))


def _tensors(data: bytes) -> dict[str, np.ndarray]:
    import safetensors.torch  # NumPy's loader has no bfloat16, and torch is slow to import.

    tensors = safetensors.torch.load(data).items()
    return {key: (tensor.float() if tensor.is_floating_point() else tensor).numpy() for key, tensor in tensors}


def _delimited_numbers(text: str, name: str, is_data: Callable[[str], bool]) -> Numbers:
    """No row may be lost or gained, blank or not: every later one would go with the wrong frame."""
    is_double_spaced = "\n" not in text.replace("\n\n", "")
    lines = text.replace("\u2212", "-").rstrip(",;\t \n").split("\n\n" if is_double_spaced else "\n")
    last = next(filterfalse(COMMENT.match, reversed(lines)), "")
    delimiter = next((mark for mark in ";\t," if mark in last), " ")
    if delimiter != ",":
        lines = [line.replace(",", ".") for line in lines]
    start, header = _find_header(lines, delimiter, name)
    places = [place for place in range(start, len(lines)) if not COMMENT.match(lines[place])]
    # Blank lines stand in for the title, so that pandas counts lines as the file does.
    body = "\n" * start + "\n".join(lines[place].strip().rstrip(delimiter) for place in places)
    cells = pd.read_csv(
        io.BytesIO(body.encode()),
        sep=delimiter,
        skiprows=start,
        header=None,
        skipinitialspace=True,
        skip_blank_lines=False,
        na_filter=False,
    )
    width = cells.shape[1]
    if has_header := len(header) == width:
        cells = cells.set_axis(header, axis=1).loc[:, map(is_data, header)]
    if start > has_header:
        remark(name, f"The numbers are read from line {start + 1} on, and what lies above is taken for a title")
    rows = cells.apply(pd.to_numeric, errors="coerce").to_numpy(np.float32)
    for row, column in np.argwhere(np.isnan(rows)):
        if 0 < (count := len(split_line(lines[places[row]], delimiter))) < width:
            raise FormatError(f"{name}, line {places[row] + 1}: {count} numbers, where other rows have {width}")
        if (cell := str(cells.iat[row, column])).lower() != "nan":
            raise FormatError(f"{name}, line {places[row] + 1}: {cell[:40]!r} is not a number")
    return named(rows, cells.columns.astype(str))


def _find_header(lines: list[str], delimiter: str, name: str) -> tuple[int, list[str]]:
    """The place of the first row, and the cells of the line above it. NumPy writes its header as a comment."""
    start, above = 0, ""
    for line in lines:
        cells = split_line(line, delimiter)
        if not COMMENT.match(line) and (numbers := list(filter(is_number, cells))):
            break
        start, above = start + 1, line.strip() or above
    else:
        raise FormatError(f"{name} holds no numbers")
    header, below = split_line(above.lstrip("# "), delimiter), lines[start + 1 :]
    if COMMENT.match(above) and len(header) == 1:
        header = header[0].split()
    is_prose = COMMENT.match(above) or delimiter == " "
    earlier = (split_line(line, delimiter) for line in filterfalse(COMMENT.match, lines[: max(start - 1, 0)]))
    follows_header = any(len(cells) == len(list(filter(None, other))) > 1 for other in earlier)
    is_misfit = 1 < len(header) == len(cells) - 1 or (len(header) > len(cells) and not is_prose)
    if NO_VALUES.fullmatch(above) or follows_header or is_misfit:
        raise FormatError(f"{name}: {above[:40]!r} above line {start + 1} is neither numbers nor a name for each")
    counts_columns = below and numbers == list(map(str, range(len(numbers))))
    if not counts_columns or len(header) == len(cells) or any(map(NO_VALUES.fullmatch, cells)):
        return start, header
    # pandas heads an array's columns 0, 1, 2, and writes a column of fractions with a point in every row.
    points = [row.count(".") for row in below]
    if numbers != cells or (all(points) and sum(points) > 1):
        remark(name, f"Line {start + 1} only numbers the columns, and is taken for a header")
        return start + 1, cells
    doubt = f"{line!r} in line {start + 1} could be numbers or pandas' header (a header of names settles it)"
    if len(cells) > 1 and not any(points):
        raise FormatError(f"{name}: {doubt}")
    remark(name, f"{doubt}, and is read as numbers")  # Many a true column begins with 0.
    return start, header
