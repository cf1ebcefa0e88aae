"""CSV and its like: find the dialect, and read the rows as text or as numbers."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
import pandas as pd

from cosmos25.data.sources.file_tree import is_media
from cosmos25.data.sources.tables import ColumnNames, Table, fold, is_number
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError

# In order of preference. Between numbers, a comma may be the decimal mark.
TEXT_DELIMITERS = ",;\t|"
NUMBER_DELIMITERS = ";\t, "
HEADER_SEARCH_LINES = 50
COMMENT = re.compile(r" *#(?![A-Z])")  # not a spreadsheet's #N/A or #DIV/0!
TRUE_OR_FALSE = re.compile(r'(?<![^\n,;\t"])(?:(true)|false)(?![^\n,;\t"])', re.IGNORECASE)  # as a whole cell
NO_VALUES = re.compile(r'(?:[\s,;"?-]|#[\w/]+[!?]|[#<]?n/?a>?|null|none)+', re.IGNORECASE)


class Dialect(NamedTuple):
    """A delimiter, and the line that shows it best."""

    delimiter: str
    line: int  # counted from 0
    cells: list[str]

    @property
    def starts_with_file(self) -> bool:
        return bool(self.cells) and is_media(self.cells[0])


def detect_dialect(lines: Sequence[str], delimiters: str, wanted: ColumnNames = ()) -> Dialect:
    """By the line that names the most wanted columns; failing that, by the first that has several cells."""

    def names_a_file(line: str) -> bool:
        return any(is_media(cell) for delimiter in delimiters for cell in _split(line, delimiter))

    def score(dialect: Dialect) -> tuple[int, ...]:
        line = lines[dialect.line]
        names = set(map(fold, dialect.cells))
        matches = sum(bool(names & column) for column in wanted)
        filled = sum(map(bool, dialect.cells))
        return (
            0 if matches and names_a_file(line) else matches,  # A row's caption may be the word "text".
            min(2, filled),
            -dialect.line,
            dialect.starts_with_file,  # In `a.mp4;A ball, red`, only the semicolon leaves a file's name.
            dialect.delimiter in line,
        )

    dialects = (
        Dialect(delimiter, number, _split(line, delimiter))
        for number, line in enumerate(lines)
        for delimiter in delimiters
    )
    return max(dialects, key=score)


def read_text_rows(text: str, name: str, wanted: ColumnNames) -> Table:
    """`wanted` has the names of each column that is looked for. They tell the header from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Captions have a limit, and a message, of their own.
    lines = text.split("\n")
    dialect = detect_dialect(lines[:HEADER_SEARCH_LINES], TEXT_DELIMITERS, wanted)
    has_title = any(line.strip() for line in lines[: dialect.line])
    if dialect.starts_with_file and not has_title:
        header = ["file_name", "caption"]
        start = dialect.line
    else:
        header = dialect.cells
        start = dialect.line + 1

    rows = []
    places = []
    for place, row in _parse_rows(lines, start, dialect.delimiter, name):
        if any(row[len(header) :]):
            raise FormatError(
                f"{place}: {len(row)} cells under {len(header)} columns;"
                f" quote any text that holds {dialect.delimiter!r}"
            )
        if any(row) and row[: len(header)] != header:
            padding = [""] * (len(header) - len(row))
            rows.append(row + padding)
            places.append(place)
    return Table(
        columns=header,
        header_place=f"{name}, line {dialect.line + 1}",
        places=places,
        cells=lambda position: [row[position] for row in rows],
        has_decimal_commas=dialect.delimiter == ";",  # That is why spreadsheets write semicolons.
    )


def read_number_rows(text: str, name: str, is_data: Callable[[str], bool]) -> tuple[np.ndarray, list[str]]:
    """The rows, and the columns' labels. No row may be lost or gained: every later one would get the wrong frame."""
    is_double_spaced = "\n" not in text.replace("\n\n", "")
    content = text.rstrip(",;\t \n")
    empty_cells = text.removeprefix(content).partition("\n")[0]  # of the last row: they may show the delimiter
    text = content.replace("\u2212", "-") + empty_cells
    text = TRUE_OR_FALSE.sub(lambda cell: "1" if cell[1] else "0", text)
    lines = text.split("\n\n" if is_double_spaced else "\n")
    last_row = next(filterfalse(COMMENT.match, reversed(lines)), "")
    delimiter = detect_dialect([last_row.rstrip()], NUMBER_DELIMITERS).delimiter
    if delimiter not in last_row.rstrip():  # a single column
        delimiter = "\t" if "\t" in last_row else " "
    if delimiter != ",":
        lines = [line.replace(",", ".") for line in lines]

    start, header = _find_first_row(lines, delimiter, name)
    line_numbers = [number for number in range(start, len(lines)) if not COMMENT.match(lines[number])]
    # Blank lines stand in for the title, so that pandas counts lines as the file does.
    body = "\n" * start + "\n".join(lines[number].strip().rstrip(delimiter) for number in line_numbers)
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
    title_lines = start
    if len(header) == width:
        cells = cells.set_axis(header, axis=1).loc[:, map(is_data, header)]
        title_lines -= 1
    if cells.empty:
        raise FormatError(f"{name} only numbers its rows: add a column of values")
    if title_lines > 0:
        warn(f"The numbers are read from line {start + 1} on, and what lies above is taken for a title", name)

    rows = cells.apply(pd.to_numeric, errors="coerce").to_numpy(np.float32)
    for row, column in np.argwhere(np.isnan(rows)):
        place = f"{name}, line {line_numbers[row] + 1}"
        count = len(_split(lines[line_numbers[row]], delimiter))
        cell = str(cells.iat[row, column])
        if 0 < count < width:
            raise FormatError(f"{place}: {count} numbers, where other rows have {width}")
        if cell.lower() != "nan":
            raise FormatError(f"{place}: {cell[:40]!r} is not a number")
    return rows, list(map(str, cells.columns))


def _split(line: str, delimiter: str) -> list[str]:
    """Without the empty cells at its end."""
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_rows(lines: list[str], start: int, delimiter: str, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each row's place and cells. A quoted cell may take several lines."""
    # Spaces typed after a closing quote would otherwise end the strict reading that catches unclosed ones.
    quoted_cell = rf'(?:^|(?<=[{delimiter}])) *("[^"]*(?:""[^"]*)*") *(?=[{delimiter}]|$)'
    body = re.sub(quoted_cell, r"\1", "\n".join(lines[start:]), flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            yield f"{name}, line {line}", [cell.strip() for cell in row]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f'{name}, line {line}: a quote is left open; inside a quoted cell, write " as ""') from error


def _find_first_row(lines: list[str], delimiter: str, name: str) -> tuple[int, list[str]]:
    """The line at which the numbers start, and the cells of what may be their header."""

    def has_numbers(line: str) -> bool:
        return not COMMENT.match(line) and any(map(is_number, _split(line, delimiter)))

    start = next((number for number, line in enumerate(lines) if has_numbers(line)), None)
    if start is None:
        raise FormatError(f"{name} holds no numbers")
    cells = _split(lines[start], delimiter)
    header = _header_above(lines, start, delimiter, name)
    if len(header) != len(cells) and _is_pandas_header(lines, start, delimiter, name):
        warn(f"Line {start + 1} only numbers the columns, and is taken for a header", name)
        return start + 1, cells
    return start, header


def _header_above(lines: list[str], start: int, delimiter: str, name: str) -> list[str]:
    """The cells of the last line of text above the numbers, unless that may be a row which lost its numbers."""
    width = len(_split(lines[start], delimiter))
    above = next(filter(str.strip, reversed(lines[:start])), "").strip()
    header = _split(above.lstrip("# "), delimiter)
    if COMMENT.match(above) and len(header) == 1:  # as NumPy writes a header
        header = header[0].split()
    may_be_prose = COMMENT.match(above) or delimiter == " "
    is_too_short = 1 < len(header) == width - 1
    is_too_long = len(header) > width and not may_be_prose
    earlier = filterfalse(COMMENT.match, lines[:start][:-1])
    earlier_widths = {sum(map(bool, _split(line, delimiter))) for line in earlier}
    follows_header = width > 1 and width in earlier_widths
    if NO_VALUES.fullmatch(above) or follows_header or is_too_short or is_too_long:
        raise FormatError(f"{name}: {above[:40]!r} above line {start + 1} is neither numbers nor a name for each")
    return header


def _is_pandas_header(lines: list[str], start: int, delimiter: str, name: str) -> bool:
    """pandas heads an array's columns 0, 1, 2, and writes a column of fractions with a point in every row."""
    cells = _split(lines[start], delimiter)
    numbers = list(filter(is_number, cells))
    counts_up = numbers == [str(number) for number in range(len(numbers))]
    below = lines[start + 1 :]
    if not counts_up or not below or any(map(NO_VALUES.fullmatch, cells)):
        return False
    points = [row.count(".") for row in below]
    if numbers != cells or (all(points) and sum(points) > 1):
        return True
    doubt = f"{lines[start]!r} in line {start + 1} could be numbers or pandas' header (a header of names decides it)"
    if len(cells) > 1 and not any(points):
        raise FormatError(f"{name}: {doubt}")
    warn(f"{doubt}, and is read as numbers", name)  # Many a true column begins with 0.
    return False
