"""Make samples of the rows of a table that lists videos."""

import math
import posixpath
from collections import Counter
from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions, EmbeddedFile, ImageSequence, Media, Sample, Skip
from cosmos25.data.sources.arrays import is_empty
from cosmos25.data.sources.captions import split_list_cell
from cosmos25.data.sources.file_tree import FileTree, is_media, suffix_of
from cosmos25.data.sources.frame_folders import frames_in
from cosmos25.data.sources.listed_files import ListedFiles
from cosmos25.data.sources.reader import Folder, SampleOrSkip, video_sample, warn_of_unread_actions
from cosmos25.data.sources.spans import mark_shared_videos, span_reader, with_captions
from cosmos25.data.sources.splits import split_name, split_of_table
from cosmos25.data.sources.table_files import DELIMITED_SUFFIXES, read_table
from cosmos25.data.sources.tables import Table, caption_ranks, is_number, video_ranks
from cosmos25.data.sources.values import action_columns, value_reader
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError


def open_table(folder: Folder, name: str) -> Table:
    videos = set().union(*video_ranks(folder.options.video_column))
    captions = set().union(*caption_ranks(folder.options.caption_column))
    table = read_table(folder.tree.local(name), name, [videos, captions])
    if "vae_latent_bytes" in table.columns:
        raise FormatError(f"{name} is a FastVideo cache, whose text features lack the chat template: pass the videos")
    return table


def read_rows(
    folder: Folder, table: Table, name: str, video_folder: str | None = None, table_split: str | None = None
) -> list[SampleOrSkip]:
    options = folder.options
    videos = _video_cells(table, options)
    captions = _caption_cells(table, name, options)
    folder.used.add(name)
    blank = [None] * len(videos)
    splits = table.take([{"split"}], "split") or blank
    table_split = table_split or split_of_table(name)
    span_of = span_reader(table)
    value_readers = {column: value_reader(folder, table, name, column) for column in options.value_columns}
    files = ListedFiles(folder, name, videos, video_folder)
    lists_folders = not all(map(is_media, files.found.values()))
    rates = table.take([{"fps", "framerate"}], "fps") if lists_folders else None
    embedded_names = Counter(video.name for video in videos if isinstance(video, EmbeddedFile))

    entries: list[SampleOrSkip] = []
    for row, place in enumerate(table.places):
        video = videos[row]
        source = files.cells[row].strip() or place
        split = split_name(str(splits[row] or "")) or table_split or files.split(row)
        try:
            if isinstance(video, EmbeddedFile):
                has_own_name = video.name and embedded_names[video.name] == 1
                source = posixpath.basename(str(video.name)) if has_own_name else f"{name}#{row + 1}"
                sample = video_sample(source, video, split)
            else:
                source = files.name(row, place)
                sample = video_sample(source, media_at(folder.tree, source, (rates or blank)[row]), split)
            sample.values = {column: read(row) for column, read in value_readers.items() if read}
            for entry in with_captions(sample, captions[row], place, options):
                if isinstance(entry, Sample) and not entry.span:
                    entry.span = span_of(row)
                entries.append(entry)
        except FormatError as error:
            entries.append(Skip.from_error(error, source, split))
    mark_shared_videos(entries)

    if not options.action_column:
        warn_of_unread_actions(action_columns(table))
    unused = [column[:40] for position, column in enumerate(table.columns) if column and position not in table.used]
    if unused:
        warn(f"Columns that are not used: {', '.join(unused)}")
    return entries


def media_at(tree: FileTree, name: str, rate: object = None) -> Media:
    """A file, or a folder of frames that plays at `rate`."""
    frames = [] if is_media(name) else frames_in(tree, name)
    if not frames:
        return tree.path(name)
    paths = tuple(map(tree.path, frames))
    if is_empty(rate):
        return ImageSequence(paths)
    fps = float(str(rate).replace(",", ".")) if is_number(rate) else math.nan
    if not 0 < fps < math.inf:
        raise FormatError(f"its fps is {rate!r}, where a number above 0 is expected")
    return ImageSequence(paths, fps)


def no_column_message(table: Table, role: str, asked: str | None) -> str:
    missing = f"no column {asked!r}" if asked else f"no {role} column"
    return f"{table.header_place}: {missing} among {table.names}. Name one with --{role}_column"


def _video_cells(table: Table, options: DatasetOptions) -> Sequence[object]:
    cells = table.take(video_ranks(options.video_column), "--video_column")
    if cells is None:
        raise FormatError(no_column_message(table, "video", options.video_column))
    return [cell.get("path") if isinstance(cell, dict) else cell for cell in cells]


def _caption_cells(table: Table, name: str, options: DatasetOptions) -> Sequence[object]:
    asked = options.caption_column
    ranks = caption_ranks(asked)
    if asked is None:
        ranks = [*ranks, {"windows", "t2wwindows"}]
    cells = table.take(ranks, "--caption_column")
    if cells is None:
        if asked is not None or options.needs_captions:
            message = no_column_message(table, "caption", asked)
            raise FormatError(f"{message}, or pass --default_caption or --caption_model")
        return [None] * len(table.places)
    if suffix_of(name) in DELIMITED_SUFFIXES:
        return [split_list_cell(str(cell)) for cell in cells]
    return cells
