"""Folders that hold a video as numbered images."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, FileTree, is_litter, suffix_of

LAST_NUMBER = re.compile(r"(?<!\d)\d{1,30}(?=\D*$)")


def frame_folders(files: Iterable[str]) -> dict[str, list[str]]:
    """Each folder of numbered images, with these in order."""
    by_folder = defaultdict(list)
    for name in files:
        if "/" in name and suffix_of(name) in IMAGE_SUFFIXES:
            by_folder[posixpath.dirname(name)].append(name)
    return {folder: frames for folder, images in by_folder.items() if (frames := _in_order(images))}


def frames_in(tree: FileTree, folder: str) -> list[str]:
    children = (f"{folder}/{child}" for child in tree.children(folder) if not is_litter(child))
    return frame_folders(children).get(folder, [])


def frame_steps(frames: list[str]) -> set[int]:
    """The differences between one frame's number and the next."""
    numbers = list(map(_number, frames))
    return {later - earlier for earlier, later in zip(numbers, numbers[1:], strict=False)}


def _in_order(images: list[str]) -> list[str]:
    """Frames differ only in their number. Two series, such as rgb_1.png and depth_1.png, are no one video."""
    frames = [name for name in images if _number(name) >= 0]
    series = {LAST_NUMBER.sub("", posixpath.basename(name)) for name in frames}
    return sorted(frames, key=_number) if len(frames) > 1 and len(series) == 1 else []


def _number(name: str) -> int:
    found = LAST_NUMBER.search(posixpath.basename(name))
    return int(found[0]) if found else -1
