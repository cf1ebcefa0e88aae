"""Find the file or the folder of frames that a written path means, wherever it lies now."""

import math
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from cosmos25.data.sources.file_tree import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    FileTree,
    fold_name,
    is_litter,
    is_media,
    suffix_of,
)
from cosmos25.data.sources.rows import Reader
from cosmos25.data.sources.splits import split_of_folder, split_of_table
from cosmos25.storage.text_files import Cell, FormatError

URL = re.compile(r"\s*[a-zA-Z][\w+.-]+://")
LAST_NUMBER = re.compile(r"(?<!\d)\d{1,30}(?=\D*$)")
# WebDataset names the parts of a sample 001.video.mp4 and 001.caption.txt.
ROLE = re.compile(r"\.(video|rgb|caption|text|prompt)$", re.IGNORECASE)
MAX_DEPTH = 64
MAX_RIVALS = 64  # So that ten thousand files named rgb.mp4 are not compared with each row.


class Match(NamedTuple):
    length: int
    names: list[str]


class PathEnds:
    """An index of names by the ends of their paths. A video is found without its suffix too."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_end: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for name in sorted(names):
            *folders, last = parts_of(name)
            self._folders.update(folders[1:])
            stem = posixpath.splitext(last)[0].rstrip()
            for spelling in {last, stem, ROLE.sub("", stem)} if is_media(name) else {last}:
                for start in range(len(folders) + 1):
                    self._by_end[(*folders[start:], spelling)].append(name)

    def find(self, written: str, under: str = "") -> Match:
        """The names under a folder that share the longest end with a path."""
        parts = parts_of(written)[-MAX_DEPTH:]
        for start in range(len(parts)):
            end = parts[start:]
            names = _under(self._by_end.get(end, []), under)
            if start and parts[start - 1] in self._folders:
                # The folder is here, so a namesake in another one is another file: test/1.mp4 is not train/1.mp4.
                names = [name for name in names if parts[start - 1] in parts_of(name) or name.count("/") < len(end)]
            if names:
                return Match(len(end), names)
        return Match(0, [])

    def find_nearest(self, written: str) -> list[str]:
        """As `find`, for a path in the dataset: under its own folder, or else under the nearest one above."""
        matches = (self.find(written, folder).names for folder in folder_and_parents(posixpath.dirname(written)))
        return next(filter(None, matches), [])


class ListedFiles:
    """The files that a column of `table` names. `home` is a folder that the paths are known to start from."""

    def __init__(
        self,
        reader: Reader,
        table: str,
        cells: Sequence[Cell],
        home: str | None = None,
        is_wanted: Callable[[str], bool] = is_media,
    ) -> None:
        self.tree, self.table, self.is_wanted = reader.tree, table, is_wanted
        self.cells = [str(cell) if isinstance(cell, str | int) else "" for cell in cells]
        self.paths = list(dict.fromkeys(cell for cell in self.cells if cell.strip() and not URL.match(cell)))
        self.rivals: dict[str, list[str]] = {}

        self.folder, self.found = self._as_written([home or posixpath.dirname(table), posixpath.dirname(table), ""])
        moved = self._by_ends() if len(self.found) < len(self.paths) else {}
        self.found |= moved
        if len(self.found) < len(self.paths) and (outside := self.tree.outside_folders()):
            self.found = max(self.found, self._as_written(outside)[1], key=len)
        self.moved = {path: name for path, name in moved.items() if self.found.get(path) == name}
        reader.note_files(self.moved.values(), f"Files of {table} that were found by the ends of their paths")

    def name(self, row: int, place: str) -> str:
        written = self.cells[row]
        if written in self.found:
            return self.found[written]
        if not written.strip():
            raise FormatError(f"{place}: the row names no video")
        if URL.match(written):
            raise FormatError(f"{place}: URLs are not opened; download the file and list its path")
        if rivals := self.rivals.get(written):
            raise FormatError(f"{place}: {' and '.join(rivals[:3])} could each be meant; write more of the path")
        raise FormatError(f"{place}: the file is missing")

    def split(self, row: int) -> str:
        """A row that says a.mp4 is in the test split if its file turns out to be test/a.mp4."""
        written = self.cells[row]
        return split_of_folder(written) or split_of_folder(self.moved.get(written, "")) or "train"

    def _as_written(self, folders: Sequence[str]) -> tuple[str, dict[str, str]]:
        """The folder that most paths start from, and their files. Mixing folders could bring in namesakes."""
        attempts = []
        for folder in dict.fromkeys(folders):
            found = {path: name for path in self.paths if (name := self._find(path, folder))}
            attempts.append((folder, found))
            if len(found) == len(self.paths):
                break
        return max(attempts, key=lambda attempt: len(attempt[1]))

    def _find(self, path: str, folder: str) -> str | None:
        name = self.tree.find(path, [folder])
        if self.is_wanted(path):
            return name
        # The id 101 may mean 101.mp4, a folder of frames, or just the folder in which the video lies.
        is_clip = name and (not self.tree.children(name) or frames_in(self.tree, name))
        return self.tree.find(f"{path}.mp4", [folder]) or (name if is_clip else None)

    def _by_ends(self) -> dict[str, str]:
        # Where different paths come to one file, only the best match can be right.
        claims: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        for path, name in self.found.items():
            claims[name][folders_of(path)] = math.inf
        unique = {}
        for path, (length, names) in self._matches().items():
            if len(chosen := self._most_likely(path, names)) == 1:
                unique[path] = chosen[0]
                claims[chosen[0]].setdefault(folders_of(path), length)
            else:
                self.rivals[path] = chosen
        winners = {name: _sole_best(lengths) for name, lengths in claims.items()}
        return {path: name for path, name in unique.items() if winners[name] == folders_of(path)}

    def _matches(self) -> dict[str, Match]:
        """Under the nearest folder that holds any of the table's files."""
        if self.is_wanted not in self.tree.indexes:
            free = [name for name in self.tree.files if name not in self.tree.used]  # A clip's depth is not the clip.
            names = [*filter(self.is_wanted, free), *frame_folders(free)]
            self.tree.indexes[self.is_wanted] = PathEnds(names)
        index: PathEnds = self.tree.indexes[self.is_wanted]
        missing = [path for path in self.paths if path not in self.found]
        for folder in folder_and_parents(self.folder):
            matches = {path: match for path in missing if (match := index.find(path, folder)).names}
            if matches or any(name.startswith(f"{folder}/") for name in self.found.values()):
                return matches
        return {}

    def _most_likely(self, path: str, names: list[str]) -> list[str]:
        if len(names) == 1:
            return names
        usual_folders = [folders_of(f"{self.folder}/{between}/{path}") for between in ("", "videos")]
        split = split_of_table(self.table)
        preferences: list[Callable[[str], bool]] = [
            lambda name: suffix_of(name) in VIDEO_SUFFIXES,  # An id fits a video's preview too.
            lambda name: folders_of(name) in usual_folders,
            lambda name: split is not None and split_of_folder(name) == split,
        ]
        for is_preferred in preferences:
            names = list(filter(is_preferred, names)) or names
        if len(set(map(posixpath.dirname, names))) == 1:
            return [name for name in names if suffix_of(name) == ".mp4"] or names
        return names


def _sole_best(scores: dict[tuple[str, ...], float]) -> tuple[str, ...] | None:
    highest = max(scores.values())
    best = [key for key, score in scores.items() if score == highest]
    return best[0] if len(best) == 1 else None


def parts_of(path: str) -> tuple[str, ...]:
    """The first part is empty and stands for the dataset's folder, so that a whole path is the longest end."""
    folder, _, last = path.replace("\\", "/").strip('" ').rstrip("/").rpartition("/")
    return (*_folder_parts(folder), fold_name(last).strip())


def folders_of(path: str) -> tuple[str, ...]:
    return parts_of(path)[:-1]


def shared_folders(one: str, other: str) -> int:
    """How many folders two paths have in common, counted from their ends."""
    return len(posixpath.commonprefix([folders_of(one)[::-1], folders_of(other)[::-1]]))


def folder_and_parents(folder: str) -> list[str]:
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _under(names: list[str], folder: str) -> list[str]:
    prefix = f"{folder}/" if folder else ""
    first = bisect_left(names, prefix)
    return [name for name in names[first : first + MAX_RIVALS] if name.startswith(prefix)]


@lru_cache(maxsize=1024)
def _folder_parts(folder: str) -> tuple[str, ...]:
    parts = (part.strip() for part in fold_name(folder).split("/"))
    return ("", *(part for part in parts if part not in ("", ".")))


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
    return {later - earlier for earlier, later in pairwise(map(_number, frames))}


def _in_order(images: list[str]) -> list[str]:
    """Frames differ only in their number. Two series, such as rgb_1.png and depth_1.png, are no one video."""
    frames = [name for name in images if _number(name) >= 0]
    series = {LAST_NUMBER.sub("", posixpath.basename(name)) for name in frames}
    return sorted(frames, key=_number) if len(frames) > 1 and len(series) == 1 else []


def _number(name: str) -> int:
    found = LAST_NUMBER.search(posixpath.basename(name))
    return int(found[0]) if found else -1
