"""Find a dataset, tell from its card and its files which layout it is in, and read what the options choose."""

import os
import posixpath
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import yaml
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard

from cosmos25.data.cache_marks import MANIFEST, is_cache
from cosmos25.data.samples import DatasetOptions, Listing
from cosmos25.data.sources import lerobot
from cosmos25.data.sources.archives import add_archives, is_packed, unpack
from cosmos25.data.sources.bridge import add_bridge
from cosmos25.data.sources.extras import add_side_files, side_files
from cosmos25.data.sources.file_tree import FileTree, is_archive, is_litter, is_media, suffix_of, with_suffix
from cosmos25.data.sources.hub_tree import HubTree
from cosmos25.data.sources.listed_layouts import (
    PROMPT_LISTS,
    VIDEO_LISTS,
    add_line_lists,
    add_listed,
    add_merge_list,
    add_table,
)
from cosmos25.data.sources.paired_layouts import CAPTION_FOLDERS, CAPTION_SUFFIXES, add_pairs, pair_files
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.splits import split_name, split_of_table
from cosmos25.data.sources.tables import TABLE_SUFFIXES
from cosmos25.errors import InputError
from cosmos25.storage.text_files import Cell, FormatError, collected_remarks

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
CURATE_METADATA = re.compile(r"((?:.*/)?)metas/v0/[^/]+\.json")
UNUSED_FILES = {
    "Tables and JSON files left out (to use a table, pass it as --dataset_name)": TABLE_SUFFIXES,
    "Spreadsheets left out (to use one, save it as CSV)": {".xlsx", ".xls", ".ods"},
    "Text files left out": set(CAPTION_SUFFIXES) - TABLE_SUFFIXES,
}
CARD = "README.md"


def read_dataset(options: DatasetOptions, metadata_only: bool = False) -> Listing:
    """The samples that the options choose, with their files on disk and their captions final."""
    try:
        with collected_remarks() as remarks:
            tree, file = _locate(options, metadata_only)
            if not (reader := _list_packed_footage(tree, file, options)):
                if file and is_packed(file):
                    tree, file = FileTree(_unpacked(tree, file, ""), commit=tree.commit), None
                reader = _read_file(tree, file, options) if file else _read_folder(tree, options)
                _check_flags_apply(reader, is_file=bool(file))
            listing = reader.resolve()
    except FormatError as error:
        raise InputError(str(error)) from error
    for text, names in remarks.items():
        listing.note_files(dict.fromkeys(names), text)
    return listing


def _locate(options: DatasetOptions, metadata_only: bool) -> tuple[FileTree, str | None]:
    """The tree that the name stands for and, if it names one file, that file."""
    name, data_dir = os.path.expanduser(options.dataset_name), ""
    if not os.path.exists(name) and "@" in name:
        name, data_dir = name.rsplit("@", 1)
        data_dir = data_dir.replace("\\", "/").strip("/")
    if HUB_ID.fullmatch(name) and not (os.path.exists(name) or _is_table_or_archive(name) or is_media(name)):
        file = data_dir if _is_table_or_archive(data_dir) else None
        tree: FileTree = HubTree(name, options.dataset_revision, "" if file else data_dir, metadata_only)
    else:
        path = Path(os.path.abspath(os.path.join(name, data_dir)))
        if data_dir and is_packed(name) and os.path.isfile(name):
            path = _unpacked(FileTree(Path()), name, data_dir)
        if not name or not os.path.exists(path):
            raise InputError(f"there is no folder or file {options.dataset_name!r}, and that is no Hub id (owner/name)")
        tree, file = (FileTree(path), None) if path.is_dir() else (FileTree(path.parent, is_dataset=False), path.name)
    return tree, file


def _list_packed_footage(tree: FileTree, file: str | None, options: DatasetOptions) -> Reader | None:
    """For a dry run, where the videos lie inside archives or tables that are not downloaded: a row for each."""
    if not (tree.metadata_only and isinstance(tree, HubTree)) or any(n.endswith(lerobot.INFO) for n in tree.files):
        return None
    configs = None if file else _config_files(tree, options.dataset_config_name)
    files = [file] if file else list(chain(*configs.values())) if configs else tree.files
    tables = [name for name in with_suffix(files, {".parquet", ".arrow"}) if not name.endswith("metadata.parquet")]
    packed = [*filter(is_archive, files), *tables]
    loose = [] if is_archive(file or "") else filter(is_media, tree.files)  # A few may only illustrate the card.
    if not tree.absent(packed) or sum(map(tree.sizes.__getitem__, packed)) < sum(map(tree.sizes.__getitem__, loose)):
        return None
    reader = Reader(tree, options)
    reader.layout = "archives or tables that hold the videos, each counted as one video"
    reader.rows = [Row(name, tree.path(name), (name,), split_of_table(name) or "train") for name in packed]
    return reader


def _is_table_or_archive(name: str) -> bool:
    return suffix_of(name) in TABLE_SUFFIXES or is_archive(name)


def _unpacked(tree: FileTree, archive: str, data_dir: str) -> Path:
    """A folder is mostly packed together with its own name."""
    folder = unpack(tree, archive)
    while not data_dir or not (folder / data_dir).exists():
        entries = [entry for entry in folder.iterdir() if not is_litter(entry.name)]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        folder = entries[0]
    return folder / data_dir


def _read_file(tree: FileTree, name: str, options: DatasetOptions) -> Reader:
    reader = Reader(tree, options)
    neighbours = tree.children("")
    if is_media(name):
        reader.layout = "one video"
        others = [f"{folder}/{child}" for folder in CAPTION_FOLDERS for child in tree.children(folder)] + neighbours
        files = [name, *pair_files([name, *with_suffix(others, CAPTION_SUFFIXES)], options)[name]]
        add_pairs(reader, files, pair_files(files, options))
    elif name.lower() in PROMPT_LISTS + VIDEO_LISTS:
        reader.layout = "finetrainers"
        add_line_lists(reader, neighbours)
    elif name.lower().endswith("merge.txt"):
        reader.layout = "FastVideo"
        add_merge_list(reader, name)
    elif suffix_of(name) in TABLE_SUFFIXES | {".txt"}:
        reader.layout = "table"
        add_table(reader, name)
    else:
        tables = ", ".join(sorted(TABLE_SUFFIXES))
        raise FormatError(f"{name} is not a video, an image, an archive or a table ({tables})")
    add_side_files(reader, tree.files)
    return reader


def _read_folder(tree: FileTree, options: DatasetOptions) -> Reader:
    tree.fetch([MANIFEST])
    if is_cache(tree.root):
        raise InputError(f"{options.dataset_name} is already a cache: pass it to a trainer as --dataset_name")
    if tree.exists(lerobot.INFO):
        return lerobot.read_lerobot(tree, options)
    by_split = _config_files(tree, options.dataset_config_name) or {None: tree.files}
    whole = Reader(tree, options)
    for split, files in by_split.items():
        part = Reader(tree, options)
        _add_files_or_archives(part, files)
        for row in part.rows:
            row.split = split or row.split
        whole.layout, whole.action_scale = part.layout, part.action_scale
        whole.rows += part.rows
        whole.skipped += [skip._replace(split=split or skip.split) for skip in part.skipped]
        whole.notes += part.notes
    return whole


def _add_files_or_archives(reader: Reader, files: Sequence[str]) -> None:
    """Archives are opened only if the other files give no sample: otherwise they are likely to be a backup."""
    archives = list(filter(is_packed, files))
    try:
        _add_beside_datasets(reader, files)
        if reader.rows or not archives:
            reader.note_files(archives, "Archives left out (to read one, pass it as --dataset_name)")
            return
    except FormatError:
        if not archives:
            raise
    reader.clear()
    # A table's first rows may be in any archive.
    cap = None if with_suffix(files, TABLE_SUFFIXES) else reader.options.max_samples
    unpacked, damaged = add_archives(reader.tree, sorted(archives, key=reader.turn_of), cap)
    _add_beside_datasets(reader, sorted([*files, *unpacked]))
    reader.layout += ", in archives"
    reader.skipped += damaged


def _add_beside_datasets(reader: Reader, files: Sequence[str]) -> None:
    """A LeRobot dataset in a subfolder has its own cameras and actions, so it is read only by its own name."""
    below = tuple(name.removesuffix(lerobot.INFO) for name in files if name.endswith(f"/{lerobot.INFO}"))
    try:
        _add_layout(reader, [name for name in files if not name.startswith(below)])
    except FormatError:
        if not below:
            raise
        reader.clear()
    # An archive that holds a dataset is passed as it is.
    names = [next(filter(is_archive, folder.split("/")), folder.rstrip("/")) for folder in below]
    if names and not reader.rows:
        dataset = reader.options.dataset_name
        raise FormatError(
            f"{dataset} holds LeRobot datasets: {', '.join(names[:20])}. Pass one as --dataset_name"
            f" {dataset}@{names[0]}; a trainer takes several, and blends them"
        )
    reader.note_files(names, "LeRobot datasets left out (to read one, pass it as --dataset_name)")


def _add_layout(reader: Reader, files: Sequence[str]) -> None:
    if add_bridge(reader, files):
        return
    beside = {name for column in reader.options.value_columns for name in side_files(reader, files, column)}
    if not _add_curated(reader, files):
        _add_videos(reader, [name for name in files if name not in beside])
    add_side_files(reader, files)


def _add_curated(reader: Reader, files: Sequence[str]) -> bool:
    """Beside clips/, Cosmos-Curate writes the clips that it rejected, previews, and copies in other layouts."""
    roots = {found[1] for found in map(CURATE_METADATA.fullmatch, files) if found}
    wanted = tuple(root + folder for root in roots for folder in ("clips/", "metas/v0/"))
    kept = [name for name in files if name.startswith(wanted)]
    if not any(map(is_media, kept)):
        return False
    reader.layout = "Cosmos-Curate"
    add_pairs(reader, kept, pair_files(kept, reader.options))
    others = {posixpath.dirname(name) or name for name in files if is_media(name) and not name.startswith(wanted)}
    reader.note_files(sorted(others), "Videos and images left out for not being in clips/")
    return True


def _add_videos(reader: Reader, files: Sequence[str]) -> None:
    """From a file that lists them, or else each with its caption file."""
    tree, options = reader.tree, reader.options
    pairs = pair_files(files, options)
    if layout := add_listed(reader, files, pairs):
        reader.layout = layout
        seen = tree.used | {entry.source for entry in reader.rows + reader.skipped}
        unlisted = [name for name in filter(is_media, files) if not {name, posixpath.dirname(name)} & seen]
        reader.note_files(unlisted, "Files that no row lists")
    elif any(map(is_media, files)):
        reader.layout = "videos with caption files"
        add_pairs(reader, files, pairs)
    else:
        raise FormatError(f"{options.dataset_name} holds no videos, images, tables or archives")
    if not options.action_column and side_files(reader, files, "action"):
        reader.note_unread_actions(["action"])
    unused = [name for name in files if name not in tree.used]
    for what, suffixes in UNUSED_FILES.items():
        reader.note_files(with_suffix(unused, suffixes), what)


def _check_flags_apply(reader: Reader, *, is_file: bool) -> None:
    layout, options = reader.layout, reader.options
    for flag in ("camera", "tile_cameras"):
        if getattr(options, flag) and not layout.startswith(("LeRobot", "Bridge")):
            raise InputError(
                f"--{flag} is for LeRobot and Bridge, and this is: {layout}. In a table, use --video_column"
            )
    has_no_effect = {
        "dataset_revision": os.path.exists(os.path.expanduser(options.dataset_name.partition("@")[0])),
        "dataset_config_name": is_file or layout.startswith("LeRobot"),
        "video_column": layout.startswith(("finetrainers", "one video", "Cosmos-Curate")),
        "caption_column": layout.startswith("finetrainers"),
    }
    for flag, is_idle in has_no_effect.items():
        if is_idle and getattr(options, flag):
            reader.notes.append(f"--{flag} has no effect with this dataset")
    if options.default_caption and options.caption_model:
        reader.notes.append("--default_caption has no effect with --caption_model")


def _config_files(tree: FileTree, asked: str | None) -> dict[str | None, list[str]] | None:
    """The chosen config's files by split (None where it names no split), or None if the card declares no config."""
    try:
        configs = {str(config.get("config_name", "default")): config for config in _declared_configs(tree)}
        if not configs and asked in (None, "default"):
            return None
        defaults = [name for name, config in configs.items() if config.get("default") or name == "default"]
        chosen = asked or next(iter(defaults or (configs if len(configs) == 1 else ())), None)
        if chosen not in configs:
            problem = f"has no config {asked!r}" if asked else "has several configs and no default"
            raise FormatError(f"the dataset {problem}; --dataset_config_name takes: {', '.join(configs) or 'none'}")
        folder = configs[chosen].get("data_dir", "")
        patterns = _patterns_by_split(configs[chosen].get("data_files", "**"))
        return {split: _matching(tree.files, folder, found) for split, found in patterns.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(f"{CARD}: its `configs` are not a list of config_name and data_files") from error


def _declared_configs(tree: FileTree) -> list[dict[str, Cell]]:
    text = tree.read_text(CARD) if tree.exists(CARD) else ""
    try:
        return DatasetCard(text).data.get("configs") or [] if "\nconfigs:" in text else []
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FormatError(f"{CARD}: its front matter is not valid YAML ({' '.join(str(error).split())})") from error


def _patterns_by_split(data_files: Cell) -> dict[str | None, Cell]:
    if isinstance(data_files, dict):
        return {split_name(split): patterns for split, patterns in data_files.items()}
    if isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
        return {split_name(entry["split"]): entry["path"] for entry in data_files}
    return {None: data_files}


def _matching(files: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    rules = [glob_translate(posixpath.normpath(posixpath.join(folder, pattern))) for pattern in listed]
    return list(filter(re.compile("|".join(rules)).match, files))
