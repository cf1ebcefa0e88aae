"""Tell from a dataset's files which layout they are in, and read them by it."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions, Listing
from cosmos25.data.sources.drafts import as_draft
from cosmos25.data.sources.file_tree import FileTree, is_archive, is_media, suffix_of
from cosmos25.data.sources.files.archives import add_archives
from cosmos25.data.sources.listed_layouts import (
    PROMPT_LISTS,
    VIDEO_LISTS,
    NoVideoColumn,
    add_line_lists,
    add_merge_list,
    add_table,
)
from cosmos25.data.sources.paired_layouts import (
    CAPTION_FOLDERS,
    CAPTION_SUFFIXES,
    Pairs,
    add_pairs,
    is_near,
    pair_files,
)
from cosmos25.data.sources.robots import lerobot
from cosmos25.data.sources.robots.bridge import read_bridge
from cosmos25.data.sources.splits import split_name, split_of_table
from cosmos25.data.sources.tables import TABLE_SUFFIXES
from cosmos25.data.sources.values.actions import note_unread_actions
from cosmos25.data.sources.values.side_files import add_side_files, side_files
from cosmos25.storage.text_files import FormatError

METADATA_TABLES = tuple(f"metadata{suffix}" for suffix in sorted(TABLE_SUFFIXES))
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
CURATE_METADATA = re.compile(r"((?:.*/)?)metas/v0/[^/]+\.json")


def read_file(tree: FileTree, name: str, options: DatasetOptions) -> Listing:
    neighbours = tree.children("")
    listing = Listing("table")
    if is_media(name):
        listing.layout = "one video"
        others = [f"{folder}/{child}" for folder in CAPTION_FOLDERS for child in tree.children(folder)] + neighbours
        candidates = [other for other in others if suffix_of(other) in CAPTION_SUFFIXES]
        add_pairs(listing, tree, [name, *pair_files([name, *candidates], options)[name]], options)
    elif name.lower() in PROMPT_LISTS + VIDEO_LISTS:
        listing = _read_line_lists(tree, _named(neighbours, PROMPT_LISTS + VIDEO_LISTS))
    elif name.lower().endswith("merge.txt"):
        listing.layout = "FastVideo"
        add_merge_list(listing, tree, name, options)
    elif suffix_of(name) in TABLE_SUFFIXES | {".txt"}:
        add_table(listing, tree, name, options)
    else:
        tables = ", ".join(sorted(TABLE_SUFFIXES))
        raise FormatError(f"{name} is not a video, an image, an archive or a table ({tables})")
    for column in options.value_columns:
        if not all(column in as_draft(sample).values for sample in listing.samples):
            add_side_files(listing, tree, column, side_files(tree.files, column))
    return listing


def read_files(tree: FileTree, files: Sequence[str], options: DatasetOptions) -> Listing:
    """Archives are opened only if the other files give no sample: otherwise they are likely to be a backup."""
    archives = list(filter(is_archive, files))
    try:
        listing = _read_beside_datasets(tree, files, options)
        if listing.samples or not archives:
            listing.note_files(archives, "Archives left out (to read one, pass it as --dataset_name)")
            return listing
    except FormatError:
        if not archives:
            raise
    damaged = Listing("")
    has_tables = any(suffix_of(name) in TABLE_SUFFIXES for name in files)  # Their first rows may be in any archive.
    unpacked = add_archives(damaged, tree, archives, None if has_tables else options.max_samples)
    if len(damaged.skipped) == len(archives):
        raise FormatError(damaged.skipped[0].cause)
    listing = _read_beside_datasets(tree, sorted([*files, *unpacked]), options)
    listing.layout += ", in archives"
    listing.skipped += damaged.skipped
    return listing


def _read_beside_datasets(tree: FileTree, files: Sequence[str], options: DatasetOptions) -> Listing:
    """A LeRobot dataset in a subfolder has its own cameras and actions, so it is read only by its own name."""
    below = tuple(name.removesuffix(lerobot.INFO) for name in files if name.endswith(f"/{lerobot.INFO}"))
    if not below:
        return _read_layout(tree, files, options)
    # An archive that holds a dataset is passed as it is.
    names = [next(filter(is_archive, folder.split("/")), folder.rstrip("/")) for folder in below]
    refusal = FormatError(
        f"{options.dataset_name} holds LeRobot datasets: {', '.join(names[:20])}. Pass one as --dataset_name"
        f" {options.dataset_name}@{names[0]}; a trainer takes several, and blends them"
    )
    try:
        listing = _read_layout(tree, [name for name in files if not name.startswith(below)], options)
    except FormatError as error:
        raise refusal from error
    if not listing.samples:
        raise refusal
    listing.note_files(names, "LeRobot datasets left out (to read one, pass it as --dataset_name)")
    return listing


def _read_layout(tree: FileTree, files: Sequence[str], options: DatasetOptions) -> Listing:
    if special := read_bridge(tree, files, options) or _read_curated(tree, files, options):
        return special
    by_column = {column: side_files(files, column) for column in options.value_columns}
    files = [name for name in files if not any(name in found for found in by_column.values())]
    pairs = pair_files(files, options)
    listing = _read_listed(tree, files, options, pairs)
    if listing is None:
        if not any(map(is_media, files)):
            raise FormatError(f"{options.dataset_name} holds no videos, images, tables or archives")
        listing = Listing("videos with caption files")
        add_pairs(listing, tree, files, options, pairs)
    else:
        seen = tree.used | {sample.source for sample in listing.samples} | {skip.source for skip in listing.skipped}
        unlisted = [name for name in filter(is_media, files) if not {name, posixpath.dirname(name)} & seen]
        listing.note_files(unlisted, "Files that no row lists")
    for column, found in by_column.items():
        add_side_files(listing, tree, column, found)
    if not options.action_column and side_files(files, "action"):
        note_unread_actions(listing, ["action"])
    _note_unused(listing, [name for name in files if name not in tree.used])
    return listing


def _note_unused(listing: Listing, names: list[str]) -> None:
    kinds = {
        "Tables and JSON files left out (to use a table, pass it as --dataset_name)": TABLE_SUFFIXES,
        "Spreadsheets left out (to use one, save it as CSV)": SPREADSHEET_SUFFIXES,
        "Text files left out": set(CAPTION_SUFFIXES) - TABLE_SUFFIXES,
    }
    for what, suffixes in kinds.items():
        listing.note_files([name for name in names if suffix_of(name) in suffixes], what)


def _read_curated(tree: FileTree, files: Sequence[str], options: DatasetOptions) -> Listing | None:
    """Beside clips/, Cosmos-Curate writes the clips that it rejected, previews, and copies in other layouts."""
    roots = {found[1] for found in map(CURATE_METADATA.fullmatch, files) if found}
    wanted = tuple(root + folder for root in roots for folder in ("clips/", "metas/v0/"))
    kept = [name for name in files if name.startswith(wanted)]
    if not any(map(is_media, kept)):
        return None
    listing = Listing("Cosmos-Curate")
    add_pairs(listing, tree, kept, options)
    others = {posixpath.dirname(name) or name for name in files if is_media(name) and not name.startswith(wanted)}
    listing.note_files(sorted(others), "Videos and images left out for not being in clips/")
    for column in options.value_columns:
        add_side_files(listing, tree, column, side_files(files, column))
    return listing


def _read_listed(tree: FileTree, files: Sequence[str], options: DatasetOptions, pairs: Pairs) -> Listing | None:
    """Try the layouts in which a file lists the videos, from the most telling sign to the least."""
    caption_files = {name for found in pairs.values() for name in found}
    near = {name for video, found in pairs.items() for name in found if is_media(video) and is_near(video, name)}
    others = [name for name in files if name not in near]  # merge.txt may just be the caption of merge.mp4.
    if _named(others, ["state.json"]) and (shards := [name for name in others if re.search(r"data-.*\.arrow$", name)]):
        return _read_saved_dataset(tree, shards, options)
    if merge_lists := _named(others, ["merge.txt"]):
        listing = Listing("FastVideo")
        for name in merge_lists:
            add_merge_list(listing, tree, name, options)
        return listing
    # NVIDIA's scripts write metas/ from a metadata.csv, which stays in the folder, and its trainer reads only metas/.
    is_nvidia = any("metas" in name.split("/") for name in near)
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
        return _read_any_tables(tree, others, options, f"--video_column {options.video_column}")
    if options.caption_column and ".json" not in map(suffix_of, caption_files):
        return _read_any_tables(tree, others, options, f"--caption_column {options.caption_column}")
    # A table comes before caption files in unusual places, which may as well be annotations of another kind.
    return None if near else _read_any_tables(tree, others, options, None, has_captions=bool(caption_files))


def _read_saved_dataset(tree: FileTree, shards: list[str], options: DatasetOptions) -> Listing:
    listing = Listing("save_to_disk")
    tree.used.update(_named(tree.files, ["state.json", "dataset_info.json", "dataset_dict.json"]))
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
    if not _named(files, VIDEO_LISTS):
        raise FormatError(f"{files[0]} has no {VIDEO_LISTS[0]} beside it")
    for name in _one_in_each_folder(_named(files, VIDEO_LISTS[:2]) or _named(files, VIDEO_LISTS)):
        if posixpath.dirname(name) not in prompts:
            raise FormatError(f"{name} has no {' or '.join(PROMPT_LISTS)} beside it")
        add_line_lists(listing, tree, name, prompts[posixpath.dirname(name)])
    return listing


def _read_any_tables(
    tree: FileTree, files: Sequence[str], options: DatasetOptions, needed_for: str | None, *, has_captions: bool = False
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
        tree.used.update(refusals)
        return listing
    if refusals and (needed_for or (options.needs_captions and not has_captions)):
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
