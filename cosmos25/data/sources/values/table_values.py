"""The values that a table holds for --extra_column and --action_column."""

import re
from collections.abc import Callable

from cosmos25.data.samples import Listing
from cosmos25.data.sources.columns import fold
from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, FileTree, suffix_of
from cosmos25.data.sources.files.finding import ListedFiles
from cosmos25.data.sources.tables import NO_VALUE, Table
from cosmos25.data.sources.values.actions import is_action_name
from cosmos25.data.sources.values.arrays import looks_like_array
from cosmos25.data.sources.values.extras import (
    Stored,
    Value,
    is_empty,
    is_number,
    names_array_file,
    number_type,
    to_value,
)
from cosmos25.data.sources.values.side_files import side_files
from cosmos25.storage.text_files import FormatError

UNREAD_SUFFIXES = {".pt", ".pth", ".pkl", ".h5", ".hdf5", ".parquet", ".txt"} | VIDEO_SUFFIXES
WRITTEN_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)  # With any marks, which are checked.


def value_reader(
    listing: Listing, tree: FileTree, table: Table, table_name: str, column: str
) -> Callable[[int], Value] | None:
    """What gives a row's value in a column, or None if the values lie in files named after the videos."""
    cells = table.take([{fold(column)}, {fold(column) + "filename"}], column)
    if cells is None:
        if side_files(tree.files, column):
            return None
        raise FormatError(f"{table.header_place}: no column {column!r} among {table.names}")
    cells = [cell.get("path", cell) if isinstance(cell, dict) else cell for cell in cells]
    paths = [cell if names_array_file(cell) else None for cell in cells]
    files = ListedFiles(listing, tree, table_name, paths, is_wanted=names_array_file)
    numeric = [bool(WRITTEN_NUMBER.fullmatch(str(cell))) for cell in cells]
    texts = [row for row, cell in enumerate(cells) if not numeric[row] and str(cell).lower() not in NO_VALUE]
    if any(numeric) and not texts:
        cells = [cell if is_numeric else None for cell, is_numeric in zip(cells, numeric, strict=True)]
        table.check_decimal_mark([[cell] for cell in cells], f"values of {column}")
    numbers = number_type(cells)
    if numbers is None and any(map(is_number, cells)):
        row = next(row for row, cell in enumerate(cells) if not is_number(cell) and not is_empty(cell))
        listing.notes.append(f"The column {column} is read as text, because {table.places[row]} is no number")

    if unread := [cell for cell in cells if isinstance(cell, str) and suffix_of(cell) in UNREAD_SUFFIXES]:
        listing.note_files(unread, f"Names that {column} gives as text (to get their arrays, save these as .npy)")

    def read(row: int) -> Value:
        if paths[row] is None:
            return to_value(cells[row], numbers, f"{table.places[row]}: {column}")
        name = files.name(row, f"{table.places[row]}, {paths[row]}")
        tree.used.add(name)
        return Stored(tree.path(name), name)

    return read


def action_columns(table: Table) -> list[str]:
    """A column named "action" may just as well hold a label, such as "running"."""
    named = [position for position, column in enumerate(table.columns) if is_action_name(column)]
    firsts = {table.columns[position]: next(filter(None, table.values(position)), None) for position in named}
    return [column for column, cell in firsts.items() if looks_like_array(cell) or names_array_file(cell)]
