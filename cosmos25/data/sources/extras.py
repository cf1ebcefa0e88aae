"""Find each row's values of the columns that are asked for: in a table, or in files named after the videos."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from cosmos25.data.sources.arrays import (
    ARRAY_SUFFIXES,
    Stored,
    Value,
    is_empty,
    is_number,
    looks_like_array,
    names_array_file,
    number_type,
    to_value,
)
from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, is_media, suffix_of, with_suffix
from cosmos25.data.sources.matching import ListedFiles, PathEnds, frame_folders
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.tables import NO_VALUE, Table, fold
from cosmos25.storage.text_files import FormatError

UNREAD_SUFFIXES = {".pt", ".pth", ".pkl", ".h5", ".hdf5", ".txt"} | VIDEO_SUFFIXES
WRITTEN_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)  # With any marks, which are checked.


def value_reader(reader: Reader, table: Table, table_name: str, column: str) -> Callable[[int], Value] | None:
    """What gives a row's value in a column, or None if the values lie in files named after the videos."""
    tree, suffixes = reader.tree, _suffixes(reader, column)
    cells = table.take([{fold(column)}, {fold(column) + "filename"}], column)
    if cells is None:
        if beside := side_files(reader, tree.files, column):
            tree.used.update(beside)
            return None
        raise FormatError(f"{table.header_place}: no column {column!r} among {table.names}")
    cells = [cell.get("path", cell) if isinstance(cell, dict) else cell for cell in cells]
    paths = [cell if isinstance(cell, str) and suffix_of(cell) in suffixes else None for cell in cells]
    # A video is taken only where it is said to be: its namesake elsewhere would be the clip itself.
    files = ListedFiles(reader, table_name, paths, is_wanted=names_array_file)
    tree.used.update(files.found.values())
    numeric = [bool(WRITTEN_NUMBER.fullmatch(str(cell))) for cell in cells]
    texts = [row for row, cell in enumerate(cells) if not numeric[row] and str(cell).lower() not in NO_VALUE]
    if any(numeric) and not texts:
        cells = [cell if is_numeric else None for cell, is_numeric in zip(cells, numeric, strict=True)]
        table.check_decimal_mark([[cell] for cell in cells], f"values of {column}")
    numbers = number_type(cells)
    if numbers is None and any(map(is_number, cells)):
        row = next(row for row, cell in enumerate(cells) if not is_number(cell) and not is_empty(cell))
        reader.notes.append(f"The column {column} is read as text, because {table.places[row]} is no number")

    if unread := with_suffix(map(str, cells), UNREAD_SUFFIXES - suffixes):
        advice = "--aligned_column reads videos; to get arrays, save these as .npy"
        reader.note_files(unread, f"Names that {column} gives as text ({advice})")

    def read(row: int) -> Value:
        if paths[row] is None:
            return to_value(cells[row], numbers, f"{table.places[row]}: {column}")
        name = files.name(row, f"{table.places[row]}, {paths[row]}")
        return Stored(tree.path(name), name)

    return read


def action_columns(table: Table) -> list[str]:
    """A column named "action" may just as well hold a label, such as "running"."""
    named = [position for position, column in enumerate(table.columns) if is_action_name(column)]
    firsts = {table.columns[position]: next(filter(None, table.values(position)), None) for position in named}
    return [column for column, cell in firsts.items() if looks_like_array(cell) or names_array_file(cell)]


def is_action_name(name: str) -> bool:
    """action, actions, action.joint_position, and the like."""
    return fold(name).startswith("action")


def _suffixes(reader: Reader, column: str) -> set[str]:
    return ARRAY_SUFFIXES | VIDEO_SUFFIXES if column in reader.options.aligned_column else ARRAY_SUFFIXES


def side_files(reader: Reader, files: Sequence[str], column: str) -> dict[str, str]:
    """The files that are named after a column, each with what its name says of its clip's path."""
    labels = (fold(column), fold(column) + "s")
    found = {}
    for name in with_suffix(files, _suffixes(reader, column) | {".txt"}):
        if labels[0] not in fold(name):
            continue
        stem = posixpath.splitext(name)[0]
        clip, label = posixpath.splitext(stem)
        if fold(label) in labels:
            found[name] = clip
        elif any(fold(folder) in labels for folder in name.split("/")[:-1]):
            found[name] = stem
    if not found:
        return {}
    # labels/train.csv may be the dataset's table. But a mask whose video is gone is still no clip.
    media = [name for name in files if name not in found and is_media(name)]
    videos = PathEnds([*media, *frame_folders(media)])
    return {name: clip for name, clip in found.items() if is_media(name) or videos.find(clip).names}


def add_side_files(reader: Reader, files: Sequence[str]) -> None:
    """Give each row that has no value for a column its file among the `side_files`."""
    for column in reader.options.value_columns:
        if any(column not in row.values for row in reader.rows):
            _add_column(reader, column, side_files(reader, files, column))


def _add_column(reader: Reader, column: str, files: dict[str, str]) -> None:
    if not files:
        raise FormatError(
            f"there is no column {column!r}, and no file such as {column}/clip.npy or clip.{column}.npy."
            " Only --aligned_column reads videos"
        )
    videos = PathEnds({entry.source for entry in reader.rows + reader.skipped})
    by_video = defaultdict(list)
    for name, clip in files.items():
        owners = videos.find_nearest(clip)
        if len({posixpath.dirname(owner) for owner in owners}) == 1:
            for owner in owners:
                by_video[owner].append(name)

    def add_file(row: Row) -> None:
        if column in row.values:
            return
        found = by_video[row.source]
        if len(found) != 1:
            cause = f"{' and '.join(found)} could each be" if found else "no file of the same name holds"
            raise FormatError(f"{cause} its {column}")
        row.values = row.values | {column: Stored(reader.tree.path(found[0]), found[0])}  # Windows share one.

    reader.apply(add_file)
