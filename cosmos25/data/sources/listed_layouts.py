"""Layouts in which a file lists the videos: tables, FastVideo's merge.txt, and finetrainers' two lists."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cosmos25.data.samples import DatasetOptions, EmbeddedFile, ImageSequence, Media
from cosmos25.data.sources.arrays import is_empty, is_number
from cosmos25.data.sources.captions import split_list_cell, to_captions
from cosmos25.data.sources.extras import action_columns, value_reader
from cosmos25.data.sources.file_tree import FileTree, is_media, suffix_of, with_suffix
from cosmos25.data.sources.matching import ListedFiles, frames_in
from cosmos25.data.sources.paired_layouts import Pairs, is_near
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.splits import split_name, split_of_folder, split_of_table
from cosmos25.data.sources.stretches import captioned_stretches, set_stretch, stretch_reader
from cosmos25.data.sources.tables import (
    DELIMITED_SUFFIXES,
    TABLE_SUFFIXES,
    Table,
    caption_ranks,
    read_table,
    video_ranks,
)
from cosmos25.storage.text_files import Cell, FormatError

METADATA_TABLES = [f"metadata{suffix}" for suffix in TABLE_SUFFIXES]
PROMPT_LISTS = ("prompt.txt", "prompts.txt")
VIDEO_LISTS = ("videos.txt", "video.txt", "images.txt")


class NoVideoColumn(FormatError):
    """The table lists no videos, so it may be some other table that lies in the folder."""


def add_listed(reader: Reader, files: Sequence[str], pairs: Pairs) -> str | None:
    """Try these layouts, from the most telling sign to the least. Return the name of the one that was read."""
    options = reader.options
    caption_files = {name for found in pairs.values() for name in found}
    near = {name for video, found in pairs.items() for name in found if is_media(video) and is_near(video, name)}
    others = [name for name in files if name not in near]  # merge.txt may just be the caption of merge.mp4.
    if _named(others, ["state.json"]) and (shards := [name for name in others if re.search(r"data-.*\.arrow$", name)]):
        return _add_saved_dataset(reader, shards)
    if merge_lists := _named(others, ["merge.txt"]):
        for name in merge_lists:
            add_merge_list(reader, name)
        return "FastVideo"
    # NVIDIA's scripts write metas/ from a metadata.csv, which stays in the folder, and its trainer reads only metas/.
    is_nvidia = any("metas" in name.split("/") for name in near)
    metadata = [] if is_nvidia else _named(others, METADATA_TABLES)
    fastvideo = _named(others, ["videos2caption.json"])
    if tables := fastvideo or metadata:
        try:
            for name in _by_folder(tables).values():
                add_table(reader, name)
            return "FastVideo" if fastvideo else "videofolder"
        except NoVideoColumn:
            if not caption_files:  # With them, metadata.json is just a common name for other things.
                raise
            reader.clear()
    if _named(others, VIDEO_LISTS) and _named(others, PROMPT_LISTS):
        add_line_lists(reader, others)
        return "finetrainers"

    # Only tables and JSON files have columns to choose from.
    needed_for = None
    if options.video_column:
        needed_for = f"--video_column {options.video_column}"
    elif options.caption_column and ".json" not in map(suffix_of, caption_files):
        needed_for = f"--caption_column {options.caption_column}"
    elif near:  # A table comes only before caption files in unusual places, which may be annotations of another kind.
        return None
    return _add_any_tables(reader, others, needed_for, has_captions=bool(caption_files))


def add_table(reader: Reader, name: str, *, video_folder: str | None = None, split: str | None = None) -> None:
    tree, options = reader.tree, reader.options
    ranks = (video_ranks(options.video_column), caption_ranks(options.caption_column))
    table = read_table(tree.local(name), name, [set().union(*rank) for rank in ranks])
    videos, captions = _videos(table, options), _captions(table, name, options)
    tree.used.add(name)
    splits = table.take([{"split"}], "split") or [None] * len(videos)
    stretch_of = stretch_reader(table)
    value_readers = {column: value_reader(reader, table, name, column) for column in options.value_columns}
    files = ListedFiles(reader, name, videos, video_folder)
    embedded_names = Counter(video.name for video in videos if isinstance(video, EmbeddedFile))
    table_split = split or split_of_table(name)
    rates = table.take([{"fps", "framerate"}], "fps") if not all(map(is_media, files.found.values())) else None

    listed = []
    for number, (place, video) in enumerate(zip(table.places, videos, strict=True)):
        split = split_name(str(splits[number] or "")) or table_split or files.split(number)
        row = Row(files.cells[number].strip() or place, split=split)
        with reader.skipping(row):
            if isinstance(video, EmbeddedFile):
                is_named = video.name and embedded_names[video.name] == 1
                row.source = posixpath.basename(str(video.name)) if is_named else f"{name}#{number + 1}"
                row.media = video
            else:
                row.source = files.name(number, place)
                row.media = _media(tree, row.source, rates[number] if rates else None)
            row.values = {column: read(number) for column, read in value_readers.items() if read}
            for texts, stretch in captioned_stretches(reader, row, captions[number], place):
                listed.append((replace(row, captions=texts), stretch or stretch_of(number)))

    stretches = Counter(source for source, _ in {(row.source, stretch) for row, stretch in listed})
    for row, stretch in listed:
        set_stretch(row, stretch, is_only_one=stretches[row.source] == 1)
        reader.rows.append(row)
    if not options.action_column:
        reader.note_unread_actions(action_columns(table))
    if unused := [column for position, column in enumerate(table.columns) if column and position not in table.used]:
        reader.notes.append(f"Columns that are not used: {', '.join(column[:40] for column in unused)}")


def add_merge_list(reader: Reader, name: str) -> None:
    """FastVideo's lines of `video_dir,annotation.json`."""
    tree = reader.tree
    folders = [posixpath.dirname(name), "", *tree.outside_folders()]
    tree.used.add(name)
    for number, line in enumerate(tree.read_text(name).split("\n"), start=1):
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
        add_table(reader, table, video_folder=video_folder)


def add_line_lists(reader: Reader, files: Sequence[str]) -> None:
    """finetrainers: the n-th line of the prompts captions the n-th line of the videos."""
    prompts = _by_folder(_named(files, PROMPT_LISTS))
    videos = _by_folder(_named(files, VIDEO_LISTS[:2]) or _named(files, VIDEO_LISTS))
    if not videos:
        raise FormatError(f"{prompts['']} has no {VIDEO_LISTS[0]} beside it")
    for folder, name in videos.items():
        if folder not in prompts:
            raise FormatError(f"{name} has no {' or '.join(PROMPT_LISTS)} beside it")
        reader.tree.used.update([name, prompts[folder]])
        lines = _pair_lines(reader.tree, name, prompts[folder])
        listed = ListedFiles(reader, name, [video for _, video, _ in lines])
        for position, (number, video, prompt) in enumerate(lines):
            row = Row(video.strip(), split=split_of_folder(name) or listed.split(position))
            with reader.skipping(row):
                source = listed.name(position, f"{name}, line {number}")
                captions = to_captions(prompt, f"{prompts[folder]}, line {number}")
                reader.rows.append(Row(source, _media(reader.tree, source), captions, row.split))


def _pair_lines(tree: FileTree, videos_name: str, prompts_name: str) -> list[tuple[int, str, str]]:
    """Each video with the number of its line, and its prompt."""
    videos, prompts = (tree.read_text(name).rstrip().split("\n") for name in (videos_name, prompts_name))
    listed = [(number, video) for number, video in enumerate(videos, start=1) if video.strip()]
    written = [prompt for prompt in prompts if prompt.strip()]
    if len(listed) == len(written):
        return [(number, video, prompt) for (number, video), prompt in zip(listed, written, strict=True)]
    # Otherwise a blank line is an empty caption, provided that the two files agree line by line.
    if len(videos) == len(prompts) and sum(bool(prompts[number - 1].strip()) for number, _ in listed) == len(written):
        return [(number, video, prompts[number - 1]) for number, video in listed]
    raise FormatError(
        f"{videos_name} lists {len(listed)} videos and {prompts_name} {len(written)} captions, so from line"
        f" {min(len(listed), len(written)) + 1} or before they do not pair up: give each video one line in both"
    )


def _add_saved_dataset(reader: Reader, shards: list[str]) -> str:
    tree = reader.tree
    tree.used.update(_named(tree.files, ["state.json", "dataset_info.json", "dataset_dict.json"]))
    for name in _shards_to_read(reader, shards):
        add_table(reader, name, split=split_name(posixpath.dirname(name)) if tree.exists("dataset_dict.json") else None)
    return "save_to_disk"


def _add_any_tables(reader: Reader, files: Sequence[str], needed_for: str | None, *, has_captions: bool) -> str | None:
    used, refusals = [], {}
    for name in _shards_to_read(reader, with_suffix(files, TABLE_SUFFIXES)):
        try:
            add_table(reader, name)
            used.append(name)
        except NoVideoColumn as refusal:
            refusals[name] = refusal
    # Shards and splits belong together. Other tables could as well be drafts of each other.
    kinds = {(split_of_table(name), re.sub(r"\d+", "", name)) for name in used}
    if len(kinds) > len({split for split, _ in kinds}):
        raise FormatError(f"several tables list videos ({', '.join(used[:10])}): pass one as --dataset_name")
    if used:
        reader.note_files(refusals, "Tables left out for having no video column")
        reader.tree.used.update(refusals)
        return "table"
    if refusals and (needed_for or (reader.options.needs_captions and not has_captions)):
        raise next(iter(refusals.values()))
    if needed_for:
        raise FormatError(f"{reader.options.dataset_name} holds no table for {needed_for} to choose from")
    return None


def _shards_to_read(reader: Reader, tables: Sequence[str]) -> Iterator[str]:
    """They may hold the videos, so of tables that differ only in a number, no more than --max_samples needs."""
    return reader.until_full({name: re.sub(r"\d+", "", name) for name in tables})


def _named(files: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for name in files if name.rpartition("/")[2].lower() in names]


def _by_folder(names: list[str]) -> dict[str, str]:
    by_folder: dict[str, str] = {}
    for name in names:
        if (other := by_folder.setdefault(posixpath.dirname(name), name)) != name:
            raise FormatError(f"{other} and {name} could each be meant: remove one, or pass a table as --dataset_name")
    return by_folder


def _media(tree: FileTree, name: str, rate: Cell = None) -> Media:
    frames = [] if is_media(name) else frames_in(tree, name)
    if not frames:
        return tree.path(name)
    fps = float(str(rate).replace(",", ".")) if is_number(rate) else math.nan
    if not is_empty(rate) and not 0 < fps < math.inf:
        raise FormatError(f"its fps is {rate!r}, where a number above 0 is expected")
    return ImageSequence(tuple(map(tree.path, frames)), None if is_empty(rate) else fps)


def _videos(table: Table, options: DatasetOptions) -> Sequence[Cell]:
    if "vae_latent_bytes" in table.columns:
        raise FormatError(
            f"{table.header_place} is a FastVideo cache, whose text features lack the chat template: pass the videos"
        )
    cells = table.take(video_ranks(options.video_column), "--video_column")
    if cells is None:
        raise NoVideoColumn(_no_column(table, "video", options.video_column))
    return [cell.get("path") if isinstance(cell, dict) else cell for cell in cells]


def _captions(table: Table, name: str, options: DatasetOptions) -> Sequence[Cell]:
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
