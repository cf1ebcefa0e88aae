"""Layouts in which a file lists the videos: tables, FastVideo's merge.txt, and finetrainers' two lists."""

import math
import posixpath
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any

from cosmos25.data.samples import WHOLE_VIDEO, DatasetOptions, Listing, Sample, Segment, Skip
from cosmos25.data.sources.captions import split_list_cell, to_captions
from cosmos25.data.sources.columns import caption_ranks, find_column, fold, video_ranks
from cosmos25.data.sources.drafts import Draft
from cosmos25.data.sources.file_tree import FileTree, is_media, is_url, suffix_of
from cosmos25.data.sources.splits import split_name, split_of_folder, split_of_table
from cosmos25.data.sources.tables import DELIMITED_SUFFIXES, EmbeddedCell, Table, read_table
from cosmos25.data.sources.values.actions import is_action_name, note_unread_actions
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
from cosmos25.storage.text_files import FormatError, read_text

PROMPT_LISTS = ("prompt.txt", "prompts.txt")
VIDEO_LISTS = ("videos.txt", "video.txt", "images.txt")
NO_VALUE = {"", "none", "null", "nan", "na", "n/a", "#n/a"}  # As Python, SQL, R and spreadsheets write it.


class NoVideoColumn(FormatError):
    """The table lists no videos, so it may be some other table that lies in the folder."""


def add_table(
    listing: Listing,
    tree: FileTree,
    name: str,
    options: DatasetOptions,
    *,
    video_folder: str | None = None,
    split: str | None = None,
) -> None:
    ranks = (video_ranks(options.video_column), caption_ranks(options.caption_column))
    table = read_table(tree.local(name), name, [set().union(*rank) for rank in ranks])
    videos, captions = _videos(table, options), _captions(table, name, options)
    splits, starts, ends = (_optional_column(table, column) for column in ("split", "start_seconds", "end_seconds"))
    _check_decimal_mark([*starts, *ends], [*table.places, *table.places])
    folder = posixpath.dirname(name)
    folders = [video_folder] if video_folder else []
    folders += [folder, posixpath.join(folder, "videos"), "", *tree.outside_folders()]
    embedded_names = Counter(video.name for video in videos if isinstance(video, EmbeddedCell))
    table_split = split or split_of_table(name)
    found = _find_videos(tree, videos, folders)
    if not any(found) and posixpath.basename(name).lower().startswith("metadata."):
        found = _find_moved_videos(tree, videos, posixpath.join(folder, "videos"))
        listing.note_files(list(filter(None, found)), f"Videos found by name, not where {name} says")

    readers = {column: _value_reader(listing, tree, table, column, folders) for column in options.value_columns}
    if not options.action_column:
        note_unread_actions(listing, _action_columns(table))

    for row, (place, video) in enumerate(zip(table.places, videos, strict=True)):
        source = video.strip() if isinstance(video, str) and video.strip() else place
        split = split_name(str(splits[row] or "")) or table_split or split_of_folder(source) or "train"
        try:
            if isinstance(video, EmbeddedCell):
                is_named = video.name and embedded_names[video.name] == 1
                source = PureWindowsPath(str(video.name)).name if is_named else f"{name}#{row + 1}"
            else:
                source = _require(found[row], video, place)
            media = video.file if isinstance(video, EmbeddedCell) else tree.path(source)
            segment = _segment(starts[row], ends[row], place)
            values = {column: read(row) for column, read in readers.items() if read}
            texts = to_captions(captions[row], place)
            listing.samples.append(Draft(source, media, texts, split, segment, values=values))
        except FormatError as error:
            listing.skipped.append(Skip(source, str(error), split))


def add_merge_list(listing: Listing, tree: FileTree, name: str, options: DatasetOptions) -> None:
    """FastVideo's lines of `video_dir,annotation.json`."""
    folders = [posixpath.dirname(name), "", *tree.outside_folders()]
    for number, line in enumerate(read_text(tree.local(name), name).split("\n"), start=1):
        if not line.strip():
            continue
        if line.count(",") != 1:
            raise FormatError(f"{name}, line {number}: video_dir,annotation.json is expected")
        # The paths start from wherever FastVideo was run, so their last part is also looked for beside this file.
        video_folder, table = (
            tree.find(written, folders) or tree.find(written.replace("\\", "/").rstrip("/ ").split("/")[-1], folders)
            for written in line.split(",")
        )
        if table is None:
            raise FormatError(f"{name}, line {number}: {line.split(',')[1].strip()} is missing")
        add_table(listing, tree, table, options, video_folder=video_folder)


def add_line_lists(listing: Listing, tree: FileTree, videos_name: str, prompts_name: str) -> None:
    """finetrainers: the n-th line of the prompts captions the n-th line of the videos."""
    videos, prompts = (read_text(tree.local(name), name).rstrip().split("\n") for name in (videos_name, prompts_name))
    pairs = _pair_lines(videos, prompts)
    if pairs is None:
        counts = [sum(bool(line.strip()) for line in lines) for lines in (videos, prompts)]
        raise FormatError(
            f"{videos_name} lists {counts[0]} videos and {prompts_name} {counts[1]} captions, so from line"
            f" {min(counts) + 1} or before they do not pair up: give each video one line in both"
        )
    folder = posixpath.dirname(videos_name)
    folders = [folder, posixpath.join(folder, "videos"), *tree.outside_folders()]
    found = _find_videos(tree, [video for _, video, _ in pairs], folders)
    for (number, video, prompt), name in zip(pairs, found, strict=True):
        split = split_of_folder(videos_name) or split_of_folder(video) or "train"
        try:
            source = _require(name, video, f"{videos_name}, line {number}")
            captions = to_captions(prompt, f"{prompts_name}, line {number}")
            listing.samples.append(Sample(source, tree.path(source), captions, split))
        except FormatError as error:
            listing.skipped.append(Skip(video.strip(), str(error), split))


def _pair_lines(videos: list[str], prompts: list[str]) -> list[tuple[int, str, str]] | None:
    listed = [(number, video) for number, video in enumerate(videos, start=1) if video.strip()]
    written = [prompt for prompt in prompts if prompt.strip()]
    if len(listed) == len(written):
        return [(number, video, prompt) for (number, video), prompt in zip(listed, written, strict=True)]
    # Otherwise a blank line is an empty caption, provided that the two files agree line by line.
    if len(videos) == len(prompts) and sum(bool(prompts[number - 1].strip()) for number, _ in listed) == len(written):
        return [(number, video, prompts[number - 1]) for number, video in listed]
    return None


def _videos(table: Table, options: DatasetOptions) -> Sequence[Any]:
    if "vae_latent_bytes" in table.columns:
        raise FormatError(
            f"{table.header_place} is a FastVideo cache, whose text features lack the chat template: pass the videos"
        )
    position = find_column(table.columns, video_ranks(options.video_column), table.header_place, "--video_column")
    if position is None:
        raise NoVideoColumn(_no_column(table, "video", options.video_column))
    return [cell.get("path") if isinstance(cell, dict) else cell for cell in table.values(position)]


def _captions(table: Table, name: str, options: DatasetOptions) -> Sequence[Any]:
    position = find_column(table.columns, caption_ranks(options.caption_column), table.header_place, "--caption_column")
    if position is not None:
        cells = table.values(position)
        return [split_list_cell(cell) for cell in cells] if suffix_of(name) in DELIMITED_SUFFIXES else cells
    if options.caption_column is not None or options.default_caption is None:
        raise FormatError(_no_column(table, "caption", options.caption_column) + ", or pass --default_caption")
    return [None] * len(table.places)


def _value_reader(
    listing: Listing, tree: FileTree, table: Table, column: str, folders: list[str]
) -> Callable[[int], Value] | None:
    """What gives a row's value in a column, or None if the values lie in files named after the videos."""
    position = find_column(table.columns, [{fold(column)}, {fold(column) + "filename"}], table.header_place, column)
    if position is None:
        if side_files(tree.files, column):
            return None
        raise FormatError(f"{table.header_place}: no column {column!r} among {_column_names(table)}")
    cells = [cell.get("path", cell) if isinstance(cell, dict) else cell for cell in table.values(position)]
    files = _find_videos(tree, [cell if names_array_file(cell) else None for cell in cells], folders)
    numbers = number_type(cells)
    if numbers is None and any(is_number(cell) and not is_empty(cell) for cell in cells):
        row = next(row for row, cell in enumerate(cells) if not is_number(cell) and not is_empty(cell))
        listing.notes.append(f"The column {column} is read as text, because {table.places[row]} is no number")

    def read(row: int) -> Value:
        if not names_array_file(cells[row]):
            return to_value(cells[row], numbers, f"{table.places[row]}: {column}")
        name = _require(files[row], cells[row], f"{table.places[row]}, {cells[row]}")
        return Stored(tree.path(name), name)

    return read


def _action_columns(table: Table) -> list[str]:
    """A column named "action" may just as well hold a label, such as "running"."""
    named = [position for position, column in enumerate(table.columns) if is_action_name(column)]
    firsts = {table.columns[position]: next(filter(None, table.values(position)), None) for position in named}
    return [column for column, cell in firsts.items() if looks_like_array(cell) or names_array_file(cell)]


def _column_names(table: Table) -> str:
    return ", ".join(repr(column[:40]) for column in table.columns[:30]) or "none"


def _no_column(table: Table, role: str, asked: str | None) -> str:
    missing = f"no column {asked!r}" if asked else f"no {role} column"
    return f"{table.header_place}: {missing} among {_column_names(table)}. Name one with --{role}_column"


def _optional_column(table: Table, name: str) -> Sequence[Any]:
    position = find_column(table.columns, [{fold(name)}], table.header_place, name)
    return [None] * len(table.places) if position is None else table.values(position)


def _find_videos(tree: FileTree, paths: Sequence[Any], folders: list[str]) -> list[str | None]:
    """Resolve all paths from the one folder that suits most, so that a missing video is not swapped for a namesake."""

    def find(written: Any, folder: str) -> str | None:
        if not isinstance(written, str) or not written.strip() or is_url(written):
            return None
        return tree.find(written, [folder]) or (None if is_media(written) else tree.find(f"{written}.mp4", [folder]))

    attempts = []
    for folder in dict.fromkeys(folders):
        attempts.append([find(written, folder) for written in paths])
        if None not in attempts[-1]:
            break
    return min(attempts, key=lambda found: found.count(None))


def _find_moved_videos(tree: FileTree, paths: Sequence[Any], folder: str) -> list[str | None]:
    """By name alone, where that is enough: NVIDIA's guide moves a dataset's videos and leaves its table as it is."""
    names = {path: posixpath.basename(path) for path in paths if isinstance(path, str) and not is_url(path)}
    if len(set(names.values())) < len(names):
        return [None] * len(paths)
    return _find_videos(tree, [names.get(path) if isinstance(path, str) else None for path in paths], [folder])


def _require(found: str | None, written: Any, place: str) -> str:
    if found is not None:
        return found
    if not isinstance(written, str) or not written.strip():
        raise FormatError(f"{place}: the row names no video")
    if is_url(written):
        raise FormatError(f"{place}: URLs are not opened; download the file and list its path")
    raise FormatError(f"{place}: the file is missing")


def _check_decimal_mark(cells: Sequence[Any], places: Sequence[str]) -> None:
    """Beside 2.5, the comma of 1,200 may mark thousands; beside 2,5, so may the point of 1.200."""
    written = [(place, cell) for place, cell in zip(places, cells, strict=True) if isinstance(cell, str)]
    point, comma = (next((entry for entry in written if mark in entry[1]), None) for mark in ".,")
    if point and comma:
        other = "" if comma == point else f", and {point[0]} has {point[1]!r}"
        raise FormatError(
            f"{comma[0]}: the seconds are {comma[1]!r}{other}; use one decimal mark, and none for thousands"
        )


def _segment(start: Any, end: Any, place: str) -> Segment:
    try:
        segment = Segment(_seconds(start, WHOLE_VIDEO.start), _seconds(end, WHOLE_VIDEO.end))
    except ValueError:
        segment = Segment(math.nan)
    if not 0 <= segment.start < segment.end:
        raise FormatError(f"{place}: start_seconds {start!r} and end_seconds {end!r} are not a stretch in seconds")
    return segment


def _seconds(cell: Any, default: float) -> float:
    return default if str(cell).lower() in NO_VALUE else float(str(cell).replace(",", "."))
