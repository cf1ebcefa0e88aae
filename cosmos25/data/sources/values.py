"""Find each sample's values in the columns that are asked for: in its table, or in files named after the videos."""

import re
from collections import defaultdict
from collections.abc import Callable

from cosmos25.data.samples import Listing, Sample, Value, ValueFile
from cosmos25.data.sources.arrays import is_empty, looks_like_array, names_array_file, number_type, to_value
from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, suffix_of, with_suffix
from cosmos25.data.sources.listed_files import ListedFiles
from cosmos25.data.sources.pairing import find_side_files, value_suffixes
from cosmos25.data.sources.paths import PathIndex, in_one_folder
from cosmos25.data.sources.reader import Folder
from cosmos25.data.sources.tables import NO_VALUE, Table, file_ranks, fold, is_number
from cosmos25.storage.file_warnings import warn, warn_if_any
from cosmos25.storage.text_files import FormatError

UNREAD_SUFFIXES = {".pt", ".pth", ".pkl", ".h5", ".hdf5", ".txt"} | VIDEO_SUFFIXES
WRITTEN_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)  # with any marks, which are checked


def value_reader(folder: Folder, table: Table, table_name: str, column: str) -> Callable[[int], Value] | None:
    """What gives a row's value in a column, or None if the values lie in files named after the videos."""
    written = table.take(file_ranks(column), column)
    if written is None:
        side_files = find_side_files(folder.tree.files, column, folder.options)
        if not side_files:
            raise FormatError(f"{table.header_place}: no column {column!r} among {table.names}")
        folder.used.update(side_files)
        return None

    suffixes = value_suffixes(column, folder.options)
    cells = [cell.get("path", cell) if isinstance(cell, dict) else cell for cell in written]
    paths = [cell if isinstance(cell, str) and suffix_of(cell) in suffixes else None for cell in cells]
    # A video is taken only where it is said to be: one of its name elsewhere would be the clip itself.
    files = ListedFiles(folder, table_name, paths, is_wanted=names_array_file)
    folder.used.update(files.found.values())

    filled = [text for text in map(str, cells) if text.lower() not in NO_VALUE]
    if filled and all(map(WRITTEN_NUMBER.fullmatch, filled)):
        cells = [None if str(cell).lower() in NO_VALUE else cell for cell in cells]
        table.check_decimal_mark([[cell] for cell in cells], f"values of {column}")
    dtype = number_type(cells)
    if dtype is None and any(map(is_number, cells)):
        row = next(row for row, cell in enumerate(cells) if not is_number(cell) and not is_empty(cell))
        warn(f"The column {column} is read as text, because {table.places[row]} is no number")
    warn_if_any(
        f"Names that {column} gives as text (--aligned_column reads videos; to get arrays, save these as .npy)",
        with_suffix(filled, UNREAD_SUFFIXES - suffixes),
    )

    def read(row: int) -> Value:
        if paths[row] is None:
            return to_value(cells[row], dtype, f"{table.places[row]}: {column}")
        name = files.name(row, f"{table.places[row]}, {paths[row]}")
        return ValueFile(folder.tree.path(name), name)

    return read


def action_columns(table: Table) -> list[str]:
    """A column named "action" may just as well hold a label, such as "running"."""
    found = []
    for position, column in enumerate(table.columns):
        if is_action_name(column):
            first = next(filter(None, table.cells(position)), None)
            if looks_like_array(first) or names_array_file(first):
                found.append(column)
    return found


def is_action_name(name: str) -> bool:
    """action, actions, action.joint_position, and the like."""
    return fold(name).startswith("action")


def add_side_files(listing: Listing, folder: Folder, column: str) -> None:
    """Give each sample that has no value in the column the file that is named after its video."""
    if all(column in sample.values for sample in listing.samples):
        return
    if not folder.side_files[column]:
        raise FormatError(
            f"there is no column {column!r}, and no file such as {column}/clip.npy or clip.{column}.npy."
            " Only --aligned_column reads videos"
        )
    index = PathIndex({entry.source for entry in listing.entries})
    by_source = defaultdict(list)
    for name, video in folder.side_files[column].items():
        sources = index.find_nearest(video)
        if in_one_folder(sources):
            for source in sources:
                by_source[source].append(name)

    def add_file(sample: Sample) -> None:
        if column in sample.values:
            return
        names = by_source[sample.source]
        if not names:
            raise FormatError(f"no file of the same name holds its {column}")
        if len(names) > 1:
            raise FormatError(f"{' and '.join(names)} could each be its {column}")
        sample.values[column] = ValueFile(folder.tree.path(names[0]), names[0])

    listing.apply(add_file)
