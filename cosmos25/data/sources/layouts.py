"""Read a dataset with the first reader that fits it."""

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress

from cosmos25.data.cache_marks import MANIFEST, is_cache
from cosmos25.data.samples import DatasetOptions, Listing, Sample, Skip
from cosmos25.data.sources.archives import add_archives, is_packed
from cosmos25.data.sources.bridge import BridgeReader
from cosmos25.data.sources.card_configs import files_by_split
from cosmos25.data.sources.file_tree import FileTree, is_archive, is_media, with_suffix
from cosmos25.data.sources.lerobot import LeRobotReader, with_default_success
from cosmos25.data.sources.lerobot_meta import INFO
from cosmos25.data.sources.listed_layouts import (
    AnyTableReader,
    LineListReader,
    MergeListReader,
    MetadataReader,
    OneTableReader,
    SavedDatasetReader,
)
from cosmos25.data.sources.locating import locate_dataset, unpacked_folder
from cosmos25.data.sources.packed_footage import PackedFootageReader
from cosmos25.data.sources.paired_layouts import CaptionFileReader, CurateReader, OneVideoReader
from cosmos25.data.sources.pairing import CAPTION_SUFFIXES, find_side_files
from cosmos25.data.sources.reader import Folder, Reader, in_subset_order, warn_of_unread_actions
from cosmos25.data.sources.selection import complete_samples, select_samples
from cosmos25.data.sources.table_files import TABLE_SUFFIXES
from cosmos25.data.sources.values import add_side_files
from cosmos25.errors import InputError
from cosmos25.storage.file_warnings import collect_warnings, warn, warn_if_any, warning_text
from cosmos25.storage.text_files import FormatError

# From the most telling sign to the least. LeRobot comes before these, and before a card's configs.
FOLDER_READERS = (
    BridgeReader,
    CurateReader,
    SavedDatasetReader,
    MergeListReader,
    MetadataReader,
    LineListReader,
    AnyTableReader,
    CaptionFileReader,
)
FILE_READERS = (OneVideoReader, LineListReader, MergeListReader, OneTableReader)
ROBOT_FORMATS = {
    r"\.(hdf5?|h5)$": "HDF5",
    r"\.tfrecord": "RLDS",
    r"\.zarr(/|$)": "Zarr",
    r"\.(bag|mcap|db3)$": "a ROS bag",
}
CONVERT_ROBOT_DATA = (
    "convert it to a LeRobot dataset with LeRobotDataset.create, or save each episode as NAME.mp4 with its actions in"
    " NAME.action.npy"
)
UNUSED_FILES = {
    f"HDF5 files and ROS bags left out (to use them, {CONVERT_ROBOT_DATA})": {".hdf5", ".h5", ".bag", ".mcap"},
    "Tables and JSON files left out (to use a table, pass it as --dataset_name)": TABLE_SUFFIXES,
    "Spreadsheets left out (to use one, save it as CSV)": {".xlsx", ".xls", ".ods"},
    "Text files left out": set(CAPTION_SUFFIXES) - TABLE_SUFFIXES,
}


def read_dataset(options: DatasetOptions, metadata_only: bool = False) -> Listing:
    """The samples that the options choose, with their files on disk and their captions final."""
    try:
        with collect_warnings() as warnings:
            tree, file = locate_dataset(options, metadata_only)
            reader, listing = _list_entries(tree, file, options)
            _check_flags(reader)
            select_samples(listing, options)
            listing.success_column = reader.options.success_column
            complete_samples(listing, reader)
    except FormatError as error:
        raise InputError(str(error)) from error
    listing.action_scale = reader.action_scale
    listing.commit = tree.commit
    listing.notes = [warning_text(message, names) for message, names in warnings.items()]
    return listing


def _list_entries(tree: FileTree, file: str, options: DatasetOptions) -> tuple[Reader, Listing]:
    reader: Reader = PackedFootageReader(Folder(tree, options, [], file))
    if reader.fits():
        return reader, _collect(reader)
    if is_packed(file):
        tree = FileTree(unpacked_folder(tree, file))
    elif file:
        return _read_files(Folder(tree, options, tree.files if options.value_columns else [], file))

    tree.fetch([MANIFEST])
    if is_cache(tree.root):
        raise InputError(f"{options.dataset_name} is already a cache: pass it to a trainer as --dataset_name")
    reader = LeRobotReader(Folder(tree, with_default_success(tree, options), []))
    if reader.fits():
        return reader, _collect(reader)

    whole = Listing()
    for split, files in files_by_split(tree, options.dataset_config_name).items():
        reader, part = _read_files_or_archives(tree, files, options)
        for sample in part.samples:
            sample.split = split or sample.split
        whole.layout = part.layout
        whole.samples += part.samples
        whole.skipped += [skip._replace(split=split or skip.split) for skip in part.skipped]
    return reader, whole


def _read_files_or_archives(tree: FileTree, files: list[str], options: DatasetOptions) -> tuple[Reader, Listing]:
    """Archives are opened only if the other files give no sample: otherwise they are likely to be a backup."""
    archives = list(filter(is_packed, files))
    folder, datasets = _without_lerobot_datasets(tree, files, options)
    opens_archives = bool(archives) and not _gives_samples(folder)
    damaged: list[Skip] = []
    if opens_archives:
        # A table's first rows may be in any archive.
        limit = None if with_suffix(files, TABLE_SUFFIXES) else options.max_samples
        unpacked, damaged = add_archives(tree, in_subset_order(archives, options), limit)
        folder, datasets = _without_lerobot_datasets(tree, sorted([*files, *unpacked]), options)
    else:
        warn_if_any("Archives left out (to read one, pass it as --dataset_name)", archives)
    if datasets and not _gives_samples(folder):
        raise FormatError(
            f"{options.dataset_name} holds LeRobot datasets: {', '.join(datasets[:20])}. Pass one as --dataset_name"
            f" {options.dataset_name}@{datasets[0]}; a trainer takes several, and blends them"
        )
    warn_if_any("LeRobot datasets left out (to read one, pass it as --dataset_name)", datasets)

    reader, listing = _read_files(folder)
    if reader.warns_of_unused_files:
        _warn_of_unused_files(folder, listing)
    if opens_archives:
        listing.layout += ", in archives"
        listing.skipped += damaged
    return reader, listing


def _without_lerobot_datasets(tree: FileTree, files: list[str], options: DatasetOptions) -> tuple[Folder, list[str]]:
    """One in a subfolder has its own cameras and actions, so it is read only by its own name, or its archive's."""
    subfolders = tuple(name.removesuffix(INFO) for name in files if name.endswith(f"/{INFO}"))
    others = [name for name in files if not name.startswith(subfolders)]
    names = [next(filter(is_archive, subfolder.split("/")), subfolder.rstrip("/")) for subfolder in subfolders]
    return Folder(tree, options, others), names


def _choose_reader(folder: Folder) -> Reader:
    reader_types: Sequence[type[Reader]] = FILE_READERS if folder.named_file else FOLDER_READERS
    for reader_type in reader_types:
        reader = reader_type(folder)
        if reader.fits():
            return reader
    if folder.named_file:
        tables = ", ".join(sorted(TABLE_SUFFIXES))
        is_robot_data = any(re.search(pattern, folder.named_file, re.IGNORECASE) for pattern in ROBOT_FORMATS)
        advice = _advice_on([folder.named_file]) if is_robot_data else ""
        raise FormatError(f"{folder.named_file} is not a video, an image, an archive or a table ({tables}){advice}")
    problem = f"{folder.options.dataset_name} holds no videos, images, tables or archives"
    raise FormatError(f"{problem}{_advice_on(folder.files)}")


def _advice_on(files: Sequence[str]) -> str:
    """What there is instead."""
    if not files:
        return ""
    for pattern, kind in ROBOT_FORMATS.items():
        if found := [name for name in files if re.search(pattern, name, re.IGNORECASE)]:
            return f". {found[0]} is {kind}, which is not read: {CONVERT_ROBOT_DATA}"
    return f", only other files, such as {files[0]}: docs/data.md lists the layouts"


def _gives_samples(folder: Folder) -> bool:
    """Whether these files are a dataset by themselves."""
    with collect_warnings(), suppress(FormatError):
        if folder.options.value_columns:  # Their files are matched among all the samples.
            _, listing = _read_files(folder)
            return bool(listing.samples)
        return any(isinstance(entry, Sample) for entry in _choose_reader(folder).read())
    return False


def _read_files(folder: Folder) -> tuple[Reader, Listing]:
    reader = _choose_reader(folder)
    listing = _collect(reader)
    for column in folder.options.value_columns:
        add_side_files(listing, folder, column)
    return reader, listing


def _collect(reader: Reader) -> Listing:
    listing = Listing()
    listing.extend(reader.read())
    listing.layout = reader.layout
    return listing


def _warn_of_unused_files(folder: Folder, listing: Listing) -> None:
    used = folder.used | {entry.source for entry in listing.entries}
    unused = [name for name in folder.main_files if name not in used]
    unlisted = [name for name in unused if is_media(name) and posixpath.dirname(name) not in used]
    warn_if_any("Files that no row lists", unlisted)
    for message, suffixes in UNUSED_FILES.items():
        warn_if_any(message, with_suffix(unused, suffixes))
    if not folder.options.action_column and find_side_files(folder.main_files, "action", folder.options):
        warn_of_unread_actions(["action"])


def _check_flags(reader: Reader) -> None:
    options = reader.options
    if (options.camera or options.tile_cameras) and not reader.has_cameras:
        flag = "--camera" if options.camera else "--tile_cameras"
        raise InputError(
            f"{flag} is for LeRobot and Bridge, and this is: {reader.layout}. In a table, use --video_column"
        )
    ignored = list(reader.ignored_flags)
    if reader.folder.named_file:
        ignored.append("dataset_config_name")
    path, _, _ = options.dataset_name.partition("@")
    if os.path.exists(os.path.expanduser(path)):
        ignored.append("dataset_revision")
    for flag in ignored:
        if getattr(options, flag):
            warn(f"--{flag} has no effect with this dataset")
    if options.default_caption and options.caption_model:
        warn("--default_caption has no effect with --caption_model")
