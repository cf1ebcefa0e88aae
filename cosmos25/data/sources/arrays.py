"""A sample's value in a column: a cell, or a NumPy, safetensors, CSV, JSON, Parquet or image file."""

import csv
import io
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from safetensors import SafetensorError

from cosmos25.data.samples import ClipError, EmbeddedFile, Numbers, Sample, Value, ValueFile
from cosmos25.data.sources.captions import MAX_CAPTION_FILE_BYTES
from cosmos25.data.sources.delimited import read_number_rows
from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, is_media, suffix_of
from cosmos25.data.sources.tables import fold, is_number
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError, decode_text, parse_json, read_bytes, read_text

MAX_ARRAY_FILE_BYTES = 2**30
NPY_SIGNATURE = b"\x93NUMPY"
NAMED_SUFFIXES = {".csv", ".tsv", ".json", ".parquet"}  # These can name their columns.
ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors"} | NAMED_SUFFIXES | IMAGE_SUFFIXES
# The folded names of columns that only say which row it is.
INDEX_COLUMN = re.compile(
    r"(unnamed|level)\d+|t|seconds|(date|elapsed)?time(stamp)?(s|sec|seconds|ms|us|ns)?"
    r"|(frame|step|timestep|row|episode|task)?(index|idx|id|number|num|no)?"
)
# NumPy parses a header as Python source, and Pillow reports a broken PNG as a SyntaxError.
READ_ERRORS = (
    *(OSError, ValueError, EOFError, MemoryError, SyntaxError, tokenize.TokenError, NotImplementedError),
    *(csv.Error, zipfile.BadZipFile, zlib.error, SafetensorError, Image.DecompressionBombError),
)


def read_values(sample: Sample) -> dict[str, np.ndarray | str]:
    try:
        return {column: read_value(value, column) for column, value in sample.values.items()}
    except FormatError as error:
        raise ClipError.from_error(error) from error


def read_value(value: Value, column: str) -> np.ndarray | str:
    if isinstance(value, Numbers):
        return value.rows
    if not isinstance(value, ValueFile):
        return value
    file, name = value
    if isinstance(file, Path) and suffix_of(name) == ".txt":
        text = read_text(file, name, MAX_CAPTION_FILE_BYTES)
        return read_value(to_single_value(text.strip(), name), column)
    return read_numbers(file, name, column, by_frame=False).rows


def read_numbers(file: Path | EmbeddedFile, name: str, key: str = "actions", *, by_frame: bool = True) -> Numbers:
    """Numbers written as text become float32. `key` chooses among several arrays in one file.

    With `by_frame` there is a row for each frame, so a column of times or of frame numbers is left out.
    """
    is_embedded = isinstance(file, EmbeddedFile)
    data = bytes(file.data) if isinstance(file, EmbeddedFile) else read_bytes(file, name, MAX_ARRAY_FILE_BYTES)
    suffix = suffix_of(name)

    def is_data(label: str) -> bool:
        if by_frame and label != key and INDEX_COLUMN.fullmatch(fold(label)):
            warn(f"The column {label!r} only says which row it is, and is left out", name)
            return False
        return label != ""  # pandas gives its row numbers no name.

    def numbers_in(content: object) -> Numbers:
        if isinstance(content, list) and any(isinstance(record, dict) for record in content):
            content = pd.DataFrame(content).to_dict("list")
        if not isinstance(content, Mapping):
            return Numbers(to_array(content, name))
        for label in (key, f"{key}s", key.removesuffix("s")):
            if label in content:
                return numbers_in(content[label])
        labels = list(filter(is_data, content))
        if len(labels) == 1:
            return numbers_in(content[labels[0]])
        columns = [numbers_in(content[label]).rows for label in labels if suffix in NAMED_SUFFIXES]
        if {column.ndim for column in columns} != {1}:
            raise FormatError(f"{name} holds {', '.join(labels[:10]) or 'no array'}; it must hold one named {key!r}")
        return with_names(np.column_stack(columns), labels)

    try:
        if data.startswith(NPY_SIGNATURE) or suffix in (".npy", ".npz"):
            return numbers_in(np.load(io.BytesIO(data), allow_pickle=False))
        if is_embedded or suffix in IMAGE_SUFFIXES:
            return numbers_in(_load_image(data))
        if suffix == ".safetensors":
            return numbers_in(_load_tensors(data))
        if suffix == ".parquet":
            table = pd.read_parquet(io.BytesIO(data))
            return numbers_in(table.rename(columns=str).to_dict("list"))
        text = decode_text(data, name)
        if suffix == ".json":
            return numbers_in(parse_json(text, name))
        return with_names(*read_number_rows(text, name, is_data))
    except READ_ERRORS as error:
        raise FormatError(f"{name} is not a readable array ({error})") from error


def with_names(rows: np.ndarray, names: Sequence[str]) -> Numbers:
    """Names count only if each number has its own, and a column's position is no name."""
    distinct = {name for name in names if name and not name.isdecimal()}
    if len(distinct) == len(names) == rows[:1].size:
        return Numbers(rows, tuple(names))
    return Numbers(rows)


def number_type(cells: Sequence[object]) -> type | None:
    """One type for a whole column, so that its clips can share a batch. None unless all its cells are numbers."""
    filled = [cell for cell in cells if not is_empty(cell)]
    if not all(map(is_number, filled)):
        return None
    are_whole = all(re.fullmatch(r"[+-]?\d{1,18}", str(cell)) for cell in filled)
    return np.int64 if are_whole else np.float32


def to_value(cell: object, dtype: type | None, place: str) -> Value:
    """`dtype` is the column's `number_type`."""
    if is_empty(cell):
        raise FormatError(f"{place} is empty")
    if isinstance(cell, EmbeddedFile):
        return ValueFile(cell, place)
    if isinstance(cell, bool):
        return np.array(cell)
    if dtype:
        return np.array(str(cell).replace(",", ".")).astype(dtype)
    if looks_like_array(cell) or isinstance(cell, dict):
        return to_array(cell, place)
    return str(cell)


def to_single_value(cell: object, place: str) -> Value:
    """For a cell that has no column to take its type from."""
    return to_value(cell, np.float32 if is_number(cell) else None, place)


def to_array(value: object, place: str, dtype: type = np.float32) -> np.ndarray:
    """A stored array keeps its type, but for float64, which training does not use."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        kept = np.float32 if value.dtype == np.float64 else value.dtype.newbyteorder("=")
        return value.astype(kept, order="C")
    if isinstance(value, str) and value.startswith("["):
        value = _parse_list(value, place)
    try:
        return np.array(value, dtype)
    except (ValueError, TypeError) as error:
        raise FormatError(f"{place}: numbers in rows of one length are expected ({error})") from error


def is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | float) and str(cell).lower() in ("", "nan"))


def looks_like_array(cell: object) -> bool:
    if isinstance(cell, str):
        return re.match(r"\[[\s\[]*[-+.\d]", cell) is not None
    return isinstance(cell, list)


def names_array_file(cell: object) -> bool:
    return isinstance(cell, str) and suffix_of(cell) in ARRAY_SUFFIXES


def holds_footage(value: ValueFile) -> bool:
    if isinstance(value.file, EmbeddedFile):
        return value.file.data[: len(NPY_SIGNATURE)] != NPY_SIGNATURE
    return is_media(value.name)


def _parse_list(text: str, place: str) -> object:
    """A list as JSON or Python writes it, or an array as NumPy prints it, which pandas puts into a CSV cell."""
    if "..." in text:
        raise FormatError(f"{place}: the array was shortened with ... when it was saved; write it as a list")
    quoted = re.sub(r"[^\s,\[\]]+", r'"\g<0>"', text)
    with_commas = re.sub(r'(?<=["\]])\s+(?=["\[])', ",", quoted)
    return parse_json(with_commas, place)


def _load_image(data: bytes) -> np.ndarray:
    """Upright, as a clip is. A mask with a palette gives its class numbers."""
    with Image.open(io.BytesIO(data)) as image:
        return np.array(ImageOps.exif_transpose(image))


def _load_tensors(data: bytes) -> dict[str, np.ndarray]:
    import safetensors.torch  # NumPy's loader has no bfloat16, and torch is slow to import.

    arrays = {}
    for key, tensor in safetensors.torch.load(data).items():
        arrays[key] = tensor.float().numpy() if tensor.is_floating_point() else tensor.numpy()
    return arrays
