"""Recognise a dataset's layout and read it into samples."""

import hashlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cosmos25.data.cache_marks import MANIFEST, is_cache
from cosmos25.data.samples import DatasetOptions, Listing, Sample
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.dataset_card import config_files
from cosmos25.data.sources.drafts import as_draft, finish_drafts
from cosmos25.data.sources.file_tree import FileTree, is_media, suffix_of
from cosmos25.data.sources.listed_layouts import (
    PROMPT_LISTS,
    VIDEO_LISTS,
    NoVideoColumn,
    add_line_lists,
    add_merge_list,
    add_table,
)
from cosmos25.data.sources.paired_layouts import CAPTION_FOLDERS, CAPTION_SUFFIXES, add_pairs, pair_files
from cosmos25.data.sources.robots import lerobot
from cosmos25.data.sources.robots.bridge import read_bridge
from cosmos25.data.sources.splits import choose_splits, split_name, split_of_table
from cosmos25.data.sources.tables import TABLE_SUFFIXES
from cosmos25.data.sources.values.actions import note_unread_actions
from cosmos25.data.sources.values.side_files import add_side_files, side_files
from cosmos25.errors import fail
from cosmos25.storage.text_files import FormatError

METADATA_TABLES = tuple(f"metadata{suffix}" for suffix in sorted(TABLE_SUFFIXES))
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_dataset(options: DatasetOptions) -> Listing:
    """The samples that the options choose, with their files on disk and their captions final."""
    try:
        tree, file = _locate(options)
        listing = _read_file(tree, file, options) if file else _read_folder(tree, options)
        _check_flags_apply(listing, options)
        choose_splits(listing, options.split)
        _merge_repeated_videos(listing)
        listing.samples = _first_of_each_split(listing.samples, options.max_samples)
        finish_drafts(listing, tree, options)
        listing.samples = _with_final_captions(listing.samples, options)
    except FormatError as error:
        fail(str(error))
    return listing


def _check_flags_apply(listing: Listing, options: DatasetOptions) -> None:
    for flag in ("camera", "tile_cameras"):
        if getattr(options, flag) and not listing.layout.startswith(("LeRobot", "Bridge")):
            fail(f"--{flag} is for LeRobot and Bridge, and this is: {listing.layout}. In a table, use --video_column")


def _locate(options: DatasetOptions) -> tuple[FileTree, str | None]:
    """The tree that the name stands for and, if it names one file, that file."""
    name, data_dir = os.path.expanduser(options.dataset_name), ""
    if not os.path.exists(name) and "@" in name:
        name, data_dir = name.rsplit("@", 1)
        data_dir = data_dir.replace("\\", "/").strip("/")
    if os.path.exists(name) or not HUB_ID.fullmatch(name) or suffix_of(name) in TABLE_SUFFIXES or is_media(name):
        path = Path(os.path.abspath(os.path.join(name, data_dir)))
        if not name or not os.path.exists(path):
            fail(f"there is no folder or file {options.dataset_name!r}, and that is no Hub id (owner/name)")
        return (FileTree(path), None) if path.is_dir() else (FileTree(path.parent), path.name)
    from cosmos25.data.sources.hub_tree import open_hub_tree  # Slow to import, and local data does not need it.

    return open_hub_tree(name, options.dataset_revision, data_dir), None


def _read_file(tree: FileTree, name: str, options: DatasetOptions) -> Listing:
    neighbours = sorted(tree.children(""))
    listing = Listing("table")
    if is_media(name):
        listing.layout = "one video"
        others = [f"{folder}/{child}" for folder in CAPTION_FOLDERS for child in tree.children(folder)] + neighbours
        candidates = [other for other in others if suffix_of(other) in CAPTION_SUFFIXES]
        add_pairs(listing, tree, [name, *pair_files([name, *candidates], options)[name]], options)
    elif name.lower() in PROMPT_LISTS + VIDEO_LISTS:
        return _read_layout(tree, _named(neighbours, PROMPT_LISTS + VIDEO_LISTS), options)
    elif name.lower().endswith("merge.txt"):
        listing.layout = "FastVideo"
        add_merge_list(listing, tree, name, options)
    elif suffix_of(name) in TABLE_SUFFIXES | {".txt"}:
        add_table(listing, tree, name, options)
    else:
        fail(f"{name} is not a video, an image or a table ({', '.join(sorted(TABLE_SUFFIXES))}); unpack any archive")
    for column in options.value_columns:
        if not all(column in as_draft(sample).values for sample in listing.samples):
            add_side_files(listing, tree, column, side_files(tree.files, column))
    return listing


def _read_folder(tree: FileTree, options: DatasetOptions) -> Listing:
    tree.fetch(filter(tree.exists, [MANIFEST]))
    if is_cache(tree.root):
        fail(f"{options.dataset_name} is already a cache: pass it to a trainer as --dataset_name")
    if tree.exists(lerobot.INFO):
        return lerobot.read_lerobot(tree, options)
    by_split = config_files(tree, options.dataset_config_name) or {None: tree.files}
    whole = Listing("")
    for split, files in by_split.items():
        part = _read_layout(tree, files, options)
        whole.layout, whole.action_scale = part.layout, part.action_scale
        whole.samples += [replace(sample, split=split) for sample in part.samples] if split else part.samples
        whole.skipped += [skip._replace(split=split or skip.split) for skip in part.skipped]
        whole.notes += part.notes
    return whole


def _read_layout(tree: FileTree, files: Sequence[str], options: DatasetOptions) -> Listing:
    if bridge := read_bridge(tree, files, options):
        return bridge
    by_column = {column: side_files(files, column) for column in options.value_columns}
    files = [name for name in files if not any(name in found for found in by_column.values())]
    listing = _read_listed(tree, files, options)
    if listing is None:
        if not any(map(is_media, files)):
            raise FormatError(f"{options.dataset_name} holds no videos, images or tables; unpack any archive first")
        listing = Listing("videos with caption files")
        add_pairs(listing, tree, files, options)
        listing.note_files(_named(files, METADATA_TABLES), "Tables left out, as there are caption files")
    else:
        seen = {sample.source for sample in listing.samples} | {skip.source for skip in listing.skipped}
        listing.note_files([name for name in files if is_media(name) and name not in seen], "Files that no row lists")
    for column, found in by_column.items():
        add_side_files(listing, tree, column, found)
    if not options.action_column and side_files(files, "action"):
        note_unread_actions(listing, ["action"])
    return listing


def _read_listed(tree: FileTree, files: Sequence[str], options: DatasetOptions) -> Listing | None:
    """Try the layouts in which a file lists the videos, from the most telling sign to the least."""
    caption_files = {name for found in pair_files(files, options).values() for name in found}
    others = [name for name in files if name not in caption_files]  # merge.txt may just be the caption of merge.mp4.
    if _named(others, ["state.json"]) and (shards := [name for name in others if re.search(r"data-.*\.arrow$", name)]):
        return _read_saved_dataset(tree, shards, options)
    if merge_lists := _named(others, ["merge.txt"]):
        listing = Listing("FastVideo")
        for name in merge_lists:
            add_merge_list(listing, tree, name, options)
        return listing
    # NVIDIA's scripts write metas/ from a metadata.csv, which stays in the folder, and its trainer reads only metas/.
    is_nvidia = any("metas" in name.split("/") for name in caption_files)
    metadata = [] if is_nvidia else _named(others, METADATA_TABLES)
    if tables := _named(others, ["videos2caption.json"]) or metadata:
        try:
            return _read_named_tables(tree, tables, options)
        except NoVideoColumn:
            if not caption_files:  # With them, metadata.json is just a common name for other things.
                raise
    if _named(others, VIDEO_LISTS) and _named(others, PROMPT_LISTS):
        return _read_line_lists(tree, others)

    # Only tables and JSON files have columns to choose from.
    if options.video_column:
        return _read_any_tables(tree, others, options, needed_for=f"--video_column {options.video_column}")
    if options.caption_column and ".json" not in map(suffix_of, caption_files):
        return _read_any_tables(tree, others, options, needed_for=f"--caption_column {options.caption_column}")
    return None if caption_files else _read_any_tables(tree, others, options, needed_for=None)


def _read_saved_dataset(tree: FileTree, shards: list[str], options: DatasetOptions) -> Listing:
    listing = Listing("save_to_disk")
    for name in shards:
        split = split_name(posixpath.dirname(name)) if tree.exists("dataset_dict.json") else None
        add_table(listing, tree, name, options, split=split)
    return listing


def _read_named_tables(tree: FileTree, tables: list[str], options: DatasetOptions) -> Listing:
    listing = Listing("FastVideo" if tables[0].lower().endswith("videos2caption.json") else "videofolder")
    for name in _one_in_each_folder(tables):
        add_table(listing, tree, name, options)
    return listing


def _read_line_lists(tree: FileTree, files: Sequence[str]) -> Listing:
    listing = Listing("finetrainers")
    prompts = {posixpath.dirname(name): name for name in _one_in_each_folder(_named(files, PROMPT_LISTS))}
    for name in _one_in_each_folder(_named(files, VIDEO_LISTS[:2]) or _named(files, VIDEO_LISTS)):
        if posixpath.dirname(name) not in prompts:
            raise FormatError(f"{name} has no {' or '.join(PROMPT_LISTS)} beside it")
        add_line_lists(listing, tree, name, prompts[posixpath.dirname(name)])
    return listing


def _read_any_tables(
    tree: FileTree, files: Sequence[str], options: DatasetOptions, needed_for: str | None
) -> Listing | None:
    listing, used, refusals = Listing("table"), [], {}
    for name in (name for name in files if suffix_of(name) in TABLE_SUFFIXES):
        try:
            add_table(listing, tree, name, options)
            used.append(name)
        except NoVideoColumn as refusal:
            refusals[name] = refusal
    # Shards and splits belong together. Other tables could as well be drafts of each other.
    kinds = Counter(split for split, _ in {(split_of_table(name), re.sub(r"\d+", "", name)) for name in used})
    if max(kinds.values(), default=0) > 1:
        raise FormatError(f"several tables list videos ({', '.join(used[:10])}): pass one as --dataset_name")
    if used:
        listing.note_files(list(refusals), "Tables left out for having no video column")
        return listing
    if refusals and (needed_for or options.default_caption is None):
        raise next(iter(refusals.values()))
    if needed_for:
        raise FormatError(f"{options.dataset_name} holds no table for {needed_for} to choose from")
    return None


def _named(files: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for name in files if name.rpartition("/")[2].lower() in names]


def _one_in_each_folder(names: list[str]) -> list[str]:
    by_folder: dict[str, str] = {}
    for name in names:
        if (other := by_folder.setdefault(posixpath.dirname(name), name)) != name:
            raise FormatError(f"{other} and {name} could each be meant: remove one, or pass a table as --dataset_name")
    return names


def _merge_repeated_videos(listing: Listing) -> None:
    """Several rows for one video are one clip with several captions."""
    merged: dict[object, Sample] = {}
    repeated = {}
    for position, sample in enumerate(listing.samples):
        can_merge = isinstance(sample.media, Path) and not as_draft(sample).values  # Each row's values are its own.
        key = (sample.source, sample.split, sample.segment) if can_merge else position
        if key in merged:
            repeated[sample.source] = True
            sample = replace(sample, captions=tuple(dict.fromkeys(merged[key].captions + sample.captions)))
        merged[key] = sample
    listing.samples = list(merged.values())
    listing.note_files(list(repeated), "Videos in several rows, each kept as one clip with all its captions")


def _first_of_each_split(samples: list[Sample], cap: int | None) -> list[Sample]:
    counts: Counter[str] = Counter()
    kept = []
    for sample in samples:
        counts[sample.split] += 1
        if cap is None or counts[sample.split] <= cap:
            kept.append(sample)
    return kept


def _with_final_captions(samples: list[Sample], options: DatasetOptions) -> list[Sample]:
    default = clean_caption(options.default_caption or "", "--default_caption")
    trigger = clean_caption(options.trigger_word or "", "--trigger_word")
    return [
        replace(
            sample,
            source=_public_name(sample.source),
            captions=tuple(f"{trigger} {caption}".strip() for caption in sample.captions or [default]),
        )
        for sample in samples
    ]


def _public_name(source: str) -> str:
    """A cache may be pushed, so of a file outside the dataset it shows only the name, and a digest of the rest."""
    source = source.encode(errors="backslashreplace").decode()  # The index takes only UTF-8.
    if not source.startswith("../"):
        return source
    return f"{posixpath.basename(source)}#{hashlib.sha256(source.encode()).hexdigest()[:12]}"
