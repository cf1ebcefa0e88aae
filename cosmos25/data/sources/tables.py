"""Read CSV, JSON, JSON Lines, Parquet and Arrow files into one kind of table, and find its columns."""

import csv
import glob
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cosmos25.data.samples import EmbeddedFile
from cosmos25.data.sources.file_tree import is_media, suffix_of
from cosmos25.storage.text_files import Cell, FormatError, check_real_file, parse_json, parse_json_lines, read_text

DELIMITED_SUFFIXES = {".csv", ".tsv"}
TABLE_SUFFIXES = DELIMITED_SUFFIXES | {".json", ".jsonl", ".ndjson", ".parquet", ".arrow"}
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
JSON_LINES = re.compile(r"\s*\{[^\n]*\}[ \t]*\n\s*\{")
MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
NO_VALUE = {"", "none", "null", "nan", "na", "n/a", "#n/a"}  # As Python, SQL, R and spreadsheets write it.
# Names in order of preference. Two of one rank in a table are ambiguous.
VIDEO_COLUMNS = (
    {"filename"},
    {"video"},
    {"videopath", "videofile", "videofilename", "videos", "videobytes", "mp4"},
    {"path", "file", "filepath", "mediapath", "media", "clip", "clippath", "videoname"},
    {"image"},
    {"imagepath", "imagefile", "imagefilename", "images"},
    {"visionpath"},
)
CAPTION_COLUMNS = (
    {"caption", "captions", "cap", "text", "prompt", "prompts"},
    {"description", "txt", "sentence", "instruction", "task", "tasks"},
)
Ranks = Sequence[set[str]]


def fold(name: object) -> str:
    """A header without its case, spaces and punctuation: "File Name" and "file_name" are one column."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def video_ranks(asked: str | None) -> Ranks:
    if asked is None:
        return VIDEO_COLUMNS
    # `datasets` shows a videofolder's file_name as "video", and left_file_name as "left".
    shown_as = [{"filename"}] if fold(asked) in ("video", "image") else []
    return [{fold(asked)}, {fold(asked) + "filename"}, *shown_as]


def caption_ranks(asked: str | None) -> Ranks:
    return CAPTION_COLUMNS if asked is None else [{fold(asked)}]


def find_column(columns: Sequence[str], ranks: Ranks, place: str, flag: str) -> int | None:
    """The position of the best-ranked column, or None."""
    folded = [fold(column) for column in columns]
    for names in ranks:
        found = [position for position, name in enumerate(folded) if name in names]
        if len(found) > 1:
            rivals = " and ".join(repr(columns[position]) for position in found)
            can_choose = len({folded[position] for position in found}) == len(found)
            way_out = f"choose with {flag}" if can_choose else "rename one"
            raise FormatError(f"{place}: the columns {rivals} could each be meant; {way_out}")
        if found:
            return found[0]
    return None


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    header_place: str
    places: Sequence[str]  # Where each row is, for messages.
    values: Callable[[int], Sequence[Cell]]  # A column by its position.
    has_decimal_commas: bool = False
    used: set[int] = field(default_factory=set)  # The positions of the columns that have been taken.

    @property
    def names(self) -> str:
        return ", ".join(repr(column[:40]) for column in self.columns[:30]) or "none"

    def take(self, ranks: Ranks, flag: str) -> Sequence[Cell] | None:
        """The cells of the best-ranked column, if there is one."""
        position = find_column(self.columns, ranks, self.header_place, flag)
        if position is None:
            return None
        self.used.add(position)
        return self.values(position)

    def check_decimal_mark(self, rows: Sequence[Sequence[Cell]], what: str) -> None:
        """Beside 2.5, the comma of 1,200 may mark thousands; beside 2,5, so may the point of 1.200."""
        cells = [(place, cell) for place, row in zip(self.places, rows, strict=True) for cell in row]
        written = [(place, cell) for place, cell in cells if isinstance(cell, str) and ":" not in cell]
        points, commas = ([entry for entry in written if mark in entry[1]] for mark in ".,")
        if not commas:
            return
        place, cell = commas[0]
        if points:
            other = "" if points[0] == commas[0] else f", and {points[0][0]} has {points[0][1]!r}"
            raise FormatError(f"{place}: the {what} are {cell!r}{other}; use one decimal mark, and none for thousands")
        if not self.has_decimal_commas and all(MAYBE_THOUSANDS.fullmatch(text) for _, text in commas):
            readings = f"{cell.replace(',', '')} or {cell.replace(',', '.')}"
            raise FormatError(f"{place}: does {cell!r} mean {readings}? Write the {what} in one of these ways")


def read_table(path: Path, name: str, wanted: Ranks) -> Table:
    """`wanted` holds, for each column looked for, the folded names it may have. They tell the header from a title."""
    suffix = suffix_of(name)
    if suffix in (".parquet", ".arrow"):
        table = read_arrow(path, name)
        places = [f"{name}, row {row + 1}" for row in range(len(table))]
        return Table(table.column_names, name, places, lambda position: _arrow_cells(table, position))
    text = read_text(path, name)
    if not text.strip():
        raise FormatError(f"{name} is empty")
    if "json" not in suffix:
        return _delimited_table(text, name, wanted)
    if JSON_LINES.match(text):  # Whatever the suffix says.
        return table_of_objects(parse_json_lines(text, name), name, "line")
    return table_of_objects(enumerate(_json_entries(parse_json(text, name)), start=1), name, "entry")


def _delimited_table(text: str, name: str, wanted: Ranks) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Captions have a limit, and a message, of their own.
    lines = text.split("\n")
    start, delimiter, header, has_header = _find_header(lines[:HEADER_SEARCH_LINES], wanted)
    # Spaces typed after a closing quote would otherwise end the strict reading that catches unclosed ones.
    quoted_field = rf'(?:^|(?<=[{delimiter}])) *("[^"]*(?:""[^"]*)*") *(?=[{delimiter}]|$)'
    body = re.sub(quoted_field, r"\1", "\n".join(lines[start + has_header :]), flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, places = [], []
    while True:
        place = f"{name}, line {start + has_header + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise FormatError(f'{place}: a quote is left open; inside a quoted cell, write " as ""') from error
        if row is None:
            break
        row = [cell.strip() for cell in row]
        if any(row[len(header) :]):
            raise FormatError(
                f"{place}: {len(row)} cells under {len(header)} columns; quote any text that holds {delimiter!r}"
            )
        if any(row) and row[: len(header)] != header:
            rows.append(row + [""] * (len(header) - len(row)))
            places.append(place)
    header_place = f"{name}, line {start + 1}"
    # Spreadsheets write semicolons where the comma is the decimal mark.
    return Table(header, header_place, places, lambda position: [row[position] for row in rows], delimiter == ";")


def _find_header(lines: list[str], wanted: Ranks) -> tuple[int, str, list[str], bool]:
    """The line and the delimiter that show the most wanted columns; failing that, the most columns."""
    candidates = []
    for number, line in enumerate(lines):
        splittings = {delimiter: split_line(line, delimiter) for delimiter in DELIMITERS}
        is_data = any(is_media(cell) for cells in splittings.values() for cell in cells)
        for delimiter, cells in splittings.items():
            names = set() if is_data else {fold(cell) for cell in cells}
            score = (sum(bool(names & column) for column in wanted), min(2, sum(map(bool, cells))))
            # In `a.mp4;A ball, red`, only the semicolon leaves a file's name.
            starts_with_file = bool(cells) and is_media(cells[0])
            candidates.append(((*score, -number, starts_with_file), number, delimiter, cells))
    (*_, starts_with_file), number, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    if starts_with_file and not any(line.strip() for line in lines[:number]):
        return number, delimiter, ["file_name", "caption"], False
    return number, delimiter, cells, True


def split_line(line: str, delimiter: str) -> list[str]:
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def table_of_objects(entries: Iterable[tuple[int, Cell]], name: str, unit: str) -> Table:
    """Each entry is a row's number, counted in `unit`, and its object."""
    columns: dict[str, str] = {}
    rows, places = [], []
    for number, entry in entries:
        place = f"{name}, {unit} {number}"
        if entry is not None and not isinstance(entry, dict):
            raise FormatError(f'{place}: an object is expected, such as {{"file_name": ..., "caption": ...}}')
        if entry:
            row = {fold(key): value for key, value in entry.items()}
            if len(row) < len(entry):
                raise FormatError(f"{place}: two keys differ only in case or spaces; rename one")
            columns.update((folded, key) for folded, key in zip(row, entry, strict=True) if folded not in columns)
            rows.append(row)
            places.append(place)
    keys = list(columns)
    return Table(list(columns.values()), name, places, lambda position: [row.get(keys[position]) for row in rows])


def _json_entries(document: Cell) -> list[Cell]:
    """Take a list of objects, {"data": [...]}, {column: [...]} or {file: caption}."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if any(map(is_media, document)):
        return [
            {**value, "file_name": file} if isinstance(value, dict) else {"file_name": file, "caption": value}
            for file, value in document.items()
        ]
    values = list(document.values())
    if any(isinstance(value, str) and is_media(value) for value in values):
        return [document]
    lists = [value for value in values if isinstance(value, list)]
    records = [value for value in lists if any(isinstance(item, dict) for item in value)]
    if len(records) == 1:
        return records[0]
    if all(isinstance(value, dict) for value in values):
        # By default, pandas maps each column's row numbers to its cells.
        if not all(key.isdigit() for value in values for key in value):
            return values
    elif len(lists) < len(values) or len(set(map(len, lists))) > 1:
        return [document]
    return pd.DataFrame(document, dtype=object).replace({math.nan: None}).to_dict("records")


def read_arrow(path: Path, name: str, is_wanted: Callable[[str], bool] = lambda column: True) -> pa.Table:
    """Tables that embed files are memory-mapped, so their size costs no memory."""
    check_real_file(path, name)
    try:
        return _read_parquet(path, name, is_wanted) if suffix_of(name) == ".parquet" else _map_arrow(path)
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{name} is not a readable {suffix_of(name)} file ({error})") from error


def _map_arrow(path: Path) -> pa.Table:
    """`datasets` writes Arrow's stream format; pandas and Polars write its file format."""
    with pa.memory_map(str(path)) as file:
        is_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        return (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file).read_all()


def _read_parquet(path: Path, name: str, is_wanted: Callable[[str], bool]) -> pa.Table:
    with pq.ParquetFile(path) as file:
        wanted = {column.name: str(column.type) for column in file.schema_arrow if is_wanted(column.name)}
        # `datasets` refuses a shard without rows.
        if not file.metadata.num_rows or not any("binary" in kind for kind in wanted.values()):
            return file.read(None if len(wanted) == len(file.schema_arrow) else list(wanted))
    import datasets  # Seconds to import, and most datasets do not need it.

    try:
        return datasets.Dataset.from_parquet(glob.escape(str(path))).data.table
    except (OSError, datasets.exceptions.DatasetGenerationError) as error:
        cause = error.__cause__ or error
        # Arrow raises OSError for damaged data too, but without an errno.
        if isinstance(error, OSError) or getattr(cause, "errno", None):
            raise cache_error(name, cause) from error
        raise FormatError(f"{name} cannot be unpacked: {cause}") from error


def cache_error(name: str, cause: BaseException) -> FormatError:
    return FormatError(
        f"{name} has to be unpacked into the `datasets` cache, which is full or cannot be written ({cause}): make room"
        " there, or set HF_DATASETS_CACHE to another folder"
    )


def _arrow_cells(table: pa.Table, position: int) -> list[Cell]:
    column = table.column(position)
    if "binary" in str(column.type):
        return [unpack_cell(cell) for cell in column]
    cells = column.to_pylist()
    # `datasets` stores a ClassLabel as a number, -1 for none, and the names in the schema.
    if b'"ClassLabel"' not in (table.schema.metadata or {}).get(b"huggingface", b""):
        return cells
    import datasets

    feature = datasets.Features.from_arrow_schema(table.schema)[table.column_names[position]]
    label = getattr(feature, "feature", feature)
    if not isinstance(label, datasets.ClassLabel):
        return cells
    names = dict(enumerate(label.names))
    return [list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell) for cell in cells]


def unpack_cell(cell: Cell) -> EmbeddedFile | str | None:
    """Bare bytes, or the {"bytes", "path"} of a Video or Image feature."""
    path = None
    if isinstance(cell, pa.StructScalar) and cell.is_valid:
        path = cell["path"].as_py() if "path" in cell else None
        cell = cell.get("bytes")
    if isinstance(cell, pa.BinaryScalar) and cell.is_valid:
        return EmbeddedFile(cell.as_buffer(), path)
    return path
