"""Layouts in which a file lists the videos: tables, FastVideo's merge.txt, and finetrainers' two lists."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from cosmos25.data.samples import DatasetOptions, ImageSequence, Listing, Media, Sample, Skip
from cosmos25.data.sources.captions import split_list_cell, to_captions
from cosmos25.data.sources.columns import caption_ranks, video_ranks
from cosmos25.data.sources.drafts import Draft
from cosmos25.data.sources.file_tree import FileTree, is_media, suffix_of
from cosmos25.data.sources.files.finding import ListedFiles
from cosmos25.data.sources.files.frame_folders import frames_in
from cosmos25.data.sources.splits import split_name, split_of_folder, split_of_table
from cosmos25.data.sources.stretches import Stretch, captioned_stretches, stretch_reader, with_stretch
from cosmos25.data.sources.tables import DELIMITED_SUFFIXES, EmbeddedCell, Table, read_table
from cosmos25.data.sources.values.actions import note_unread_actions
from cosmos25.data.sources.values.extras import is_empty, is_number
from cosmos25.data.sources.values.table_values import action_columns, value_reader
from cosmos25.storage.text_files import FormatError, read_text

PROMPT_LISTS = ("prompt.txt", "prompts.txt")
VIDEO_LISTS = ("videos.txt", "video.txt", "images.txt")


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
    tree.used.add(name)
    splits = table.take([{"split"}], "split") or [None] * len(videos)
    stretch_of = stretch_reader(table)
    readers = {column: value_reader(listing, tree, table, name, column) for column in options.value_columns}
    files = ListedFiles(listing, tree, name, videos, home=video_folder)
    embedded_names = Counter(video.name for video in videos if isinstance(video, EmbeddedCell))
    table_split = split or split_of_table(name)
    rates = table.take([{"fps", "framerate"}], "fps") if not all(map(is_media, files.found.values())) else None

    drafts: list[tuple[Draft, Stretch | None]] = []
    for row, (place, video) in enumerate(zip(table.places, videos, strict=True)):
        source = files.cells[row].strip() or place
        named_split = split_name(str(splits[row] or "")) or table_split
        split = named_split or split_of_folder(source) or "train"
        try:
            if isinstance(video, EmbeddedCell):
                is_named = video.name and embedded_names[video.name] == 1
                source = posixpath.basename(str(video.name)) if is_named else f"{name}#{row + 1}"
                media: Media = video.file
            else:
                source = files.name(row, place)
                split = named_split or split_of_folder(files.cells[row]) or files.split_if_moved(row) or "train"
                media = _media(tree, source, rates[row] if rates else None)
            values = {column: read(row) for column, read in readers.items() if read}
            for texts, stretch in captioned_stretches(captions[row], place):
                drafts.append((Draft(source, media, texts, split, values=values), stretch or stretch_of(row)))
        except FormatError as error:
            listing.skipped.append(Skip(source, str(error), split))

    stretches = defaultdict(set)
    for draft, stretch in drafts:
        stretches[draft.source].add(stretch)
    for draft, stretch in drafts:
        listing.samples.append(with_stretch(draft, stretch, is_only_one=len(stretches[draft.source]) == 1))
    if not options.action_column:
        note_unread_actions(listing, action_columns(table))
    if unused := [column for position, column in enumerate(table.columns) if column and position not in table.used]:
        listing.note_once(f"Columns that are not used: {', '.join(column[:40] for column in unused)}")


def add_merge_list(listing: Listing, tree: FileTree, name: str, options: DatasetOptions) -> None:
    """FastVideo's lines of `video_dir,annotation.json`."""
    folders = [posixpath.dirname(name), "", *tree.outside_folders()]
    tree.used.add(name)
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
    tree.used.update([videos_name, prompts_name])
    pairs = _pair_lines(videos, prompts)
    if pairs is None:
        counts = [sum(bool(line.strip()) for line in lines) for lines in (videos, prompts)]
        raise FormatError(
            f"{videos_name} lists {counts[0]} videos and {prompts_name} {counts[1]} captions, so from line"
            f" {min(counts) + 1} or before they do not pair up: give each video one line in both"
        )
    files = ListedFiles(listing, tree, videos_name, [video for _, video, _ in pairs])
    for row, (number, video, prompt) in enumerate(pairs):
        split = split_of_folder(videos_name) or split_of_folder(video) or files.split_if_moved(row) or "train"
        try:
            source = files.name(row, f"{videos_name}, line {number}")
            captions = to_captions(prompt, f"{prompts_name}, line {number}")
            listing.samples.append(Sample(source, _media(tree, source, None), captions, split))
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


def _media(tree: FileTree, name: str, rate: Any) -> Media:
    frames = [] if is_media(name) else frames_in(tree, name)
    if not frames:
        return tree.path(name)
    fps = float(str(rate).replace(",", ".")) if is_number(rate) else math.nan
    if not is_empty(rate) and not 0 < fps < math.inf:
        raise FormatError(f"its fps is {rate!r}, where a number above 0 is expected")
    return ImageSequence(tuple(map(tree.path, frames)), None if is_empty(rate) else fps)


def _videos(table: Table, options: DatasetOptions) -> Sequence[Any]:
    if "vae_latent_bytes" in table.columns:
        raise FormatError(
            f"{table.header_place} is a FastVideo cache, whose text features lack the chat template: pass the videos"
        )
    cells = table.take(video_ranks(options.video_column), "--video_column")
    if cells is None:
        raise NoVideoColumn(_no_column(table, "video", options.video_column))
    return [cell.get("path") if isinstance(cell, dict) else cell for cell in cells]


def _captions(table: Table, name: str, options: DatasetOptions) -> Sequence[Any]:
    cells = table.take(caption_ranks(options.caption_column), "--caption_column")
    if cells is None and options.caption_column is None:
        cells = table.take([{"windows", "t2wwindows"}], "--caption_column")
    if cells is not None:
        return [split_list_cell(cell) for cell in cells] if suffix_of(name) in DELIMITED_SUFFIXES else cells
    if options.caption_column is not None or options.needs_captions:
        way_out = "or pass --default_caption or --caption_model"
        raise FormatError(f"{_no_column(table, 'caption', options.caption_column)}, {way_out}")
    return [None] * len(table.places)


def _no_column(table: Table, role: str, asked: str | None) -> str:
    missing = f"no column {asked!r}" if asked else f"no {role} column"
    return f"{table.header_place}: {missing} among {table.names}. Name one with --{role}_column"
