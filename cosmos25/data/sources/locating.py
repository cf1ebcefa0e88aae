"""From --dataset_name to a tree of files: on disk, in an archive, or on the Hub."""

import os
import re
from pathlib import Path

from cosmos25.data.samples import DatasetOptions
from cosmos25.data.sources.archives import is_packed, unpack
from cosmos25.data.sources.file_tree import FileTree, is_archive, is_hidden_file, is_media, suffix_of
from cosmos25.data.sources.hub_tree import HubTree, copy_on_disk
from cosmos25.data.sources.table_files import TABLE_SUFFIXES
from cosmos25.errors import InputError
from cosmos25.storage.file_warnings import warn

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate_dataset(options: DatasetOptions, metadata_only: bool) -> tuple[FileTree, str]:
    """The tree that the name stands for and, if it names one file, that file."""
    name = os.path.expanduser(options.dataset_name)
    inner = ""
    if not os.path.exists(name) and "@" in name:
        name, inner = name.rsplit("@", 1)
        inner = inner.replace("\\", "/").strip("/")
    is_path = os.path.exists(name) or _is_table_or_archive(name) or is_media(name)
    if HUB_ID.fullmatch(name) and not is_path:
        folder, file = ("", inner) if _is_table_or_archive(inner) else (inner, "")
        try:
            return HubTree(name, options.dataset_revision, folder, metadata_only), file
        except InputError:
            copy = copy_on_disk(name, options.dataset_revision)
            if not copy:
                raise
        warn(f"{name} cannot be had from the Hub, so the copy in {copy} is read")
        return FileTree(copy / folder), file

    if inner and is_packed(name) and os.path.isfile(name):
        path = unpacked_folder(FileTree(Path()), name, inner)
    else:
        path = Path(os.path.abspath(os.path.join(name, inner)))
    if not name or not os.path.exists(path):
        raise InputError(f"there is no folder or file {options.dataset_name!r}, and that is no Hub id (owner/name)")
    if path.is_dir():
        return FileTree(path), ""
    return FileTree(path.parent, is_dataset=False), path.name


def unpacked_folder(tree: FileTree, archive: str, inner: str = "") -> Path:
    """A folder is mostly packed together with its own name, which is passed over."""
    folder = unpack(tree, archive)
    while not inner or not (folder / inner).exists():
        entries = [entry for entry in folder.iterdir() if not is_hidden_file(entry.name)]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        folder = entries[0]
    return folder / inner


def _is_table_or_archive(name: str) -> bool:
    return suffix_of(name) in TABLE_SUFFIXES or is_archive(name)
