"""Read CSV, JSON, JSON Lines, Parquet and Arrow files into one kind of table."""

import glob
import math
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cosmos25.data.keys import content_key, file_stamp
from cosmos25.data.samples import EmbeddedFile
from cosmos25.data.sources.delimited import read_text_rows
from cosmos25.data.sources.file_tree import is_media, suffix_of
from cosmos25.data.sources.tables import ColumnNames, Table, fold
from cosmos25.errors import InputError
from cosmos25.storage.text_files import FormatError, check_real_file, parse_json, parse_json_lines, read_text

DELIMITED_SUFFIXES = {".csv", ".tsv"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
ARROW_SUFFIXES = {".parquet", ".arrow"}
TABLE_SUFFIXES = DELIMITED_SUFFIXES | JSON_SUFFIXES | ARROW_SUFFIXES
JSON_LINES = re.compile(r"\s*\{[^\n]*\}[ \t]*\n\s*\{")


def read_table(path: Path, name: str, wanted: ColumnNames) -> Table:
    """`wanted` has the names of each column that is looked for."""
    if suffix_of(name) in ARROW_SUFFIXES:
        table = read_arrow(path, name)
        places = [f"{name}, row {row + 1}" for row in range(len(table))]
        return Table(table.column_names, name, places, partial(_arrow_cells, table))
    text = read_text(path, name)
    if not text.strip():
        raise FormatError(f"{name} is empty")
    if suffix_of(name) not in JSON_SUFFIXES:
        return read_text_rows(text, name, wanted)
    if JSON_LINES.match(text):  # whatever the suffix says
        return table_of_objects(parse_json_lines(text, name), name, "line")
    entries = _json_entries(parse_json(text, name))
    return table_of_objects(enumerate(entries, start=1), name, "entry")


def table_of_objects(entries: Iterable[tuple[int, object]], name: str, unit: str) -> Table:
    """Each entry is a row's number, counted in `unit`, and its object."""
    spellings: dict[str, str] = {}
    rows = []
    places = []
    for number, entry in entries:
        place = f"{name}, {unit} {number}"
        if entry is None or entry == {}:
            continue
        if not isinstance(entry, dict):
            raise FormatError(f'{place}: an object is expected, such as {{"file_name": ..., "caption": ...}}')
        row = {fold(key): value for key, value in entry.items()}
        if len(row) < len(entry):
            raise FormatError(f"{place}: two keys differ only in case or spaces; rename one")
        for folded, key in zip(row, entry, strict=True):
            spellings.setdefault(folded, key)
        rows.append(row)
        places.append(place)
    keys = list(spellings)
    return Table(
        columns=list(spellings.values()),
        header_place=name,
        places=places,
        cells=lambda position: [row.get(keys[position]) for row in rows],
    )


def read_arrow(path: Path, name: str, is_wanted: Callable[[str], bool] = lambda column: True) -> pa.Table:
    """Tables that embed files are memory-mapped, so their size costs no memory."""
    check_real_file(path, name)
    try:
        if suffix_of(name) == ".parquet":
            return _read_parquet(path, name, is_wanted)
        return _map_arrow(path)
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{name} is not a readable {suffix_of(name)} file ({error})") from error


def unpack_cell(cell: pa.Scalar) -> EmbeddedFile | str | None:
    """Bare bytes, or the {"bytes", "path"} of a Video or Image feature."""
    path = None
    if isinstance(cell, pa.StructScalar) and cell.is_valid:
        path = cell["path"].as_py() if "path" in cell else None
        cell = cell.get("bytes")
    if isinstance(cell, pa.BinaryScalar) and cell.is_valid:
        return EmbeddedFile(cell.as_buffer(), path)
    return path


def datasets_cache_error(name: str, cause: BaseException) -> InputError:
    return InputError(
        f"{name} has to be unpacked into the `datasets` cache, which is full or cannot be written ({cause}): make room"
        " there, or set HF_DATASETS_CACHE to another folder"
    )


def _json_entries(document: object) -> Sequence[object]:
    """Take a list of objects, {file: caption}, {"data": [...]}, {id: object} or {column: [...]}."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if any(map(is_media, document)):
        return [
            {**value, "file_name": file} if isinstance(value, dict) else {"file_name": file, "caption": value}
            for file, value in document.items()
        ]
    values = list(document.values())
    if any(isinstance(value, str) and is_media(value) for value in values):
        return [document]
    lists = [value for value in values if isinstance(value, list)]
    lists_of_objects = [value for value in lists if any(isinstance(item, dict) for item in value)]
    if len(lists_of_objects) == 1:
        return lists_of_objects[0]
    if all(isinstance(value, dict) for value in values):
        # By default, pandas maps each column's row numbers to its cells.
        if not all(key.isdigit() for value in values for key in value):
            return values
    elif len(lists) < len(values) or len(set(map(len, lists))) > 1:
        return [document]
    return pd.DataFrame(document, dtype=object).replace({math.nan: None}).to_dict("records")


def _map_arrow(path: Path) -> pa.Table:
    """`datasets` writes Arrow's stream format; pandas and Polars write its file format."""
    with pa.memory_map(str(path)) as file:
        open_reader = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
        file.seek(0)
        return open_reader(file).read_all()


def _read_parquet(path: Path, name: str, is_wanted: Callable[[str], bool]) -> pa.Table:
    with pq.ParquetFile(path) as file:
        wanted = {column.name: str(column.type) for column in file.schema_arrow if is_wanted(column.name)}
        embeds_files = any("binary" in kind for kind in wanted.values())
        if not embeds_files or not file.metadata.num_rows:  # `datasets` refuses a shard without rows.
            return file.read(None if len(wanted) == len(file.schema_arrow) else list(wanted))
    import datasets  # Seconds to import, and most datasets do not need it.

    # `datasets` would know the file by its name and time alone, which a copy of other content may share.
    versions = Path(datasets.config.HF_DATASETS_CACHE, "cosmos25", content_key(str(path.resolve())))
    current = versions / content_key(file_stamp(path))
    try:
        for stale in set(versions.glob("*")) - {current}:
            shutil.rmtree(stale, ignore_errors=True)
        return datasets.Dataset.from_parquet(glob.escape(str(path)), cache_dir=str(current)).data.table
    except (OSError, datasets.exceptions.DatasetGenerationError) as error:
        cause = error.__cause__ or error
        # Arrow raises OSError for damaged data too, but without an errno.
        if isinstance(error, OSError) or getattr(cause, "errno", None):
            raise datasets_cache_error(name, cause) from error
        raise FormatError(f"{name} cannot be unpacked: {cause}") from error


def _arrow_cells(table: pa.Table, position: int) -> Sequence[object]:
    column = table.column(position)
    if "binary" in str(column.type):
        return [unpack_cell(cell) for cell in column]
    cells = column.to_pylist()
    # `datasets` stores a ClassLabel as a number, -1 for none, and the names in the schema.
    metadata = table.schema.metadata or {}
    if b'"ClassLabel"' not in metadata.get(b"huggingface", b""):
        return cells
    import datasets

    features = datasets.Features.from_arrow_schema(table.schema)
    feature = features[table.column_names[position]]
    label = getattr(feature, "feature", feature)
    if not isinstance(label, datasets.ClassLabel):
        return cells
    names = dict(enumerate(label.names))
    return [list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell) for cell in cells]
