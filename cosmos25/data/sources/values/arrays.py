"""Read an array of numbers from a cell, or from a .npy, .npz, .safetensors, CSV, JSON or image file."""

import csv
import io
import logging
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from safetensors import SafetensorError

from cosmos25.data.limits import MAX_ARRAY_FILE_BYTES
from cosmos25.data.samples import EmbeddedFile
from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, suffix_of
from cosmos25.storage.text_files import FormatError, decode_text, parse_json, read_bytes

logger = logging.getLogger(__name__)

COMMENT = re.compile(r"#(?![A-Z])")  # Not a spreadsheet's #N/A or #DIV/0!.
ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors", ".csv", ".tsv", ".json"} | IMAGE_SUFFIXES
NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:[.,]\d*)?|\.\d+)(?:e[+-]?\d+)?|[+-]?inf|nan", re.IGNORECASE)
# NumPy parses a header as Python source, and Pillow reports a broken PNG as a SyntaxError.
UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, SyntaxError, tokenize.TokenError, NotImplementedError),
    *(zipfile.BadZipFile, zlib.error, SafetensorError, Image.DecompressionBombError),
)


def read_array(file: Path | EmbeddedFile, name: str, key: str | None = None) -> np.ndarray:
    """Numbers written as text become float32. `key` chooses among several arrays in one file."""
    is_embedded = isinstance(file, EmbeddedFile)
    data = bytes(file.data) if isinstance(file, EmbeddedFile) else read_bytes(file, name, MAX_ARRAY_FILE_BYTES)
    suffix = suffix_of(name)
    try:
        if data.startswith(b"\x93NUMPY") or suffix in (".npy", ".npz"):
            content = np.load(io.BytesIO(data), allow_pickle=False)
        elif is_embedded or suffix in IMAGE_SUFFIXES:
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


def to_array(value: Any, place: str, dtype: type = np.float32) -> np.ndarray:
    """A stored array keeps its type, but for float64, which training does not use."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        return value.astype(np.float32 if value.dtype == np.float64 else value.dtype.newbyteorder("="), order="C")
    try:
        return np.array(_parse_list(value, place) if isinstance(value, str) else value, dtype)
    except (ValueError, TypeError) as error:
        raise FormatError(f"{place}: numbers in rows of one length are expected ({error})") from error


def looks_like_array(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and re.match(r"\[[\s\[]*[-+.\d]", cell) is not None)


def _parse_list(text: str, place: str) -> Any:
    """A list as JSON or Python writes it, or an array as NumPy prints it, which pandas puts into a CSV cell."""
    if not text.startswith("["):
        return text
    if "..." in text:
        raise FormatError(f"{place}: the array was shortened with ... when it was saved; write it as a list")
    quoted = re.sub(r"[^\s,\[\]]+", r'"\g<0>"', text)
    return parse_json(re.sub(r'(?<=["\]])\s+(?=["\[])', ",", quoted), place)


def _choose(arrays: Mapping[str, Any], name: str, key: str | None) -> Any:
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
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(_is_number, cells))), len(rows) - 1)
    if _is_numbered_header([cells for _, cells in rows[start:]]):
        logger.warning("%s: line %d only numbers the columns, so it is taken for a header.", name, rows[start][0])
        start += 1
    header = rows[start - 1][1] if start else []
    first_column = int(len(header) > 1 and not header[0])  # pandas gives its own row numbers no name.
    table: list[list[float]] = []
    for number, cells in rows[start:]:
        # An empty row is refused too: without it, every later one would go with the wrong frame.
        if bad := [cell for cell in cells or [""] if not _is_number(cell) or delimiter in cell]:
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
    try:
        cells = next(csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(error) from error
    return [cell.strip().replace("\u2212", "-") for cell in cells]


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None
