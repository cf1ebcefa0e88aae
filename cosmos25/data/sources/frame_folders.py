"""Folders of numbered images, which may each be one video."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, FileTree, is_hidden_file, suffix_of

LAST_NUMBER = re.compile(r"(?<!\d)\d{1,30}(?=\D*$)")


def frame_folders(files: Iterable[str]) -> dict[str, list[str]]:
    """Each folder of numbered images, with these in order."""
    by_folder = defaultdict(list)
    for name in files:
        if "/" in name and suffix_of(name) in IMAGE_SUFFIXES and _number(name) >= 0:
            by_folder[posixpath.dirname(name)].append(name)
    return {folder: sorted(images, key=_number) for folder, images in by_folder.items() if _are_one_series(images)}


def frames_in(tree: FileTree, folder: str) -> list[str]:
    children = (f"{folder}/{child}" for child in tree.children(folder) if not is_hidden_file(child))
    return frame_folders(children).get(folder, [])


def frame_steps(frames: list[str]) -> set[int]:
    """The differences between one frame's number and the next."""
    return {later - earlier for earlier, later in pairwise(map(_number, frames))}


def _are_one_series(images: list[str]) -> bool:
    """Frames differ only in their number. Two series, such as rgb_1.png and depth_1.png, are no one video."""
    series = {LAST_NUMBER.sub("", posixpath.basename(name)) for name in images}
    return len(images) > 1 and len(series) == 1


def _number(name: str) -> int:
    found = LAST_NUMBER.search(posixpath.basename(name))
    return int(found[0]) if found else -1
