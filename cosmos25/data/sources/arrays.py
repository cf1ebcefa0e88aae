"""A clip's value for --extra_column or --action_column: a cell, or a NumPy, safetensors, CSV, JSON or image file."""

import csv
import io
import logging
import re
import tokenize
import zipfile
import zlib
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from safetensors import SafetensorError

from cosmos25.data.samples import ClipError, EmbeddedFile
from cosmos25.data.sources.captions import MAX_CAPTION_FILE_BYTES
from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, suffix_of
from cosmos25.storage.text_files import Cell, FormatError, decode_text, parse_json, read_bytes, read_text

logger = logging.getLogger(__name__)

MAX_ARRAY_FILE_BYTES = 2**30
COMMENT = re.compile(r"#(?![A-Z])")  # Not a spreadsheet's #N/A or #DIV/0!.
ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors", ".csv", ".tsv", ".json"} | IMAGE_SUFFIXES
NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:[.,]\d*)?|\.\d+)(?:e[+-]?\d+)?|[+-]?inf|nan", re.IGNORECASE)
# NumPy parses a header as Python source, and Pillow reports a broken PNG as a SyntaxError.
UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, SyntaxError, tokenize.TokenError, NotImplementedError),
    *(csv.Error, zipfile.BadZipFile, zlib.error, SafetensorError, Image.DecompressionBombError),
)


class Stored(NamedTuple):
    """A value in a file. It is read when it is needed, since a dataset's masks may not all fit in memory."""

    file: Path | EmbeddedFile
    name: str


Value = np.ndarray | str | Stored


class Values(UserDict):
    """A clip's values by column. One that lies in a file is read at each look-up."""

    def __getitem__(self, column: str) -> np.ndarray | str:
        value = self.data[column]
        try:
            if isinstance(value, Stored):
                value = _read_stored(value, column)
        except FormatError as error:
            raise ClipError(str(error)) from error
        return value


def join_actions(values: Values, columns: Sequence[str]) -> np.ndarray:
    """float32 [steps, size]: the columns side by side, in the order given."""
    parts = [_as_rows(values[column], column) for column in columns]
    if len({len(part) for part in parts}) > 1:
        counts = ", ".join(f"{column} has {len(part)}" for column, part in zip(columns, parts, strict=True))
        raise FormatError(f"its action columns differ in length: {counts}")
    return np.concatenate(parts, axis=1)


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


def read_array(file: Path | EmbeddedFile, name: str, key: str | None = None) -> np.ndarray:
    """Numbers written as text become float32. `key` chooses among several arrays in one file."""
    data = bytes(file.data) if isinstance(file, EmbeddedFile) else read_bytes(file, name, MAX_ARRAY_FILE_BYTES)
    suffix = suffix_of(name)
    try:
        if data.startswith(b"\x93NUMPY") or suffix in (".npy", ".npz"):
            content = np.load(io.BytesIO(data), allow_pickle=False)
        elif isinstance(file, EmbeddedFile) or suffix in IMAGE_SUFFIXES:
            content = _pixels(data)
        elif suffix == ".safetensors":
            content = _tensors(data)
        elif suffix == ".json":
            content = parse_json(decode_text(data, name), name)
        else:
            content = _delimited_rows(decode_text(data, name), name)
        return to_array(_choose(content, name, key) if isinstance(content, Mapping) else content, name)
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


def _choose(arrays: Mapping[str, Cell], name: str, key: str | None) -> Cell:
    if key in arrays:
        return arrays[str(key)]
    if len(arrays) != 1:
        wanted = f"one named {key!r}, or only one" if key else "only one"
        raise FormatError(f"{name} holds {', '.join(list(arrays)[:10]) or 'no array'}; it must hold {wanted}")
    return next(iter(arrays.values()))


def _pixels(data: bytes) -> np.ndarray:
    """Upright, as a clip is. A mask with a palette gives its class numbers."""
    with Image.open(io.BytesIO(data)) as image:
        return np.array(ImageOps.exif_transpose(image))


def _tensors(data: bytes) -> dict[str, np.ndarray]:
    import safetensors.torch  # NumPy's loader has no bfloat16, and torch is slow to import.

    tensors = safetensors.torch.load(data).items()
    return {key: (tensor.float() if tensor.is_floating_point() else tensor).numpy() for key, tensor in tensors}


def _delimited_rows(text: str, name: str) -> list[list[float]]:
    """Rows of numbers, below any title and header."""
    lines = enumerate(text.rstrip(",;\t \n").split("\n"), start=1)
    filled = [(number, line.strip(" ")) for number, line in lines if line.strip() and not COMMENT.match(line)]
    if not filled:
        raise FormatError(f"{name} holds no numbers")
    delimiter = next((mark for mark in ";\t," if mark in filled[-1][1]), " ")
    rows = [(number, _cells(line, delimiter)) for number, line in filled]
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(is_number, cells))), len(rows) - 1)
    if _is_numbered_header([cells for _, cells in rows[start:]]):
        logger.warning("%s: line %d only numbers the columns, so it is taken for a header.", name, rows[start][0])
        start += 1
    header = rows[start - 1][1] if start else []
    first_column = int(len(header) > 1 and not header[0])  # pandas gives its own row numbers no name.
    table: list[list[float]] = []
    for number, cells in rows[start:]:
        # An empty row is refused too: without it, every later one would go with the wrong frame.
        if bad := [cell for cell in cells or [""] if not is_number(cell) or delimiter in cell]:
            raise FormatError(f"{name}, line {number}: {bad[0][:40]!r} is not a number")
        table.append([float(cell.replace(",", ".")) for cell in cells[first_column:]])
        if len(table[-1]) != len(table[0]):
            raise FormatError(f"{name}, line {number}: {len(table[-1])} numbers, where other rows have {len(table[0])}")
    return table


def _is_numbered_header(rows: list[list[str]]) -> bool:
    """pandas heads an array's columns 0, 1, 2, and writes every fraction below with a point or an exponent."""
    first, *others = rows
    names = list(filter(None, first))
    if len(names) < 2 or not others or names != list(map(str, range(len(names)))):
        return False
    return not first[0] or not any(cell.lstrip("-").isdecimal() for cells in others for cell in cells)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().replace("\u2212", "-") for cell in cells]
