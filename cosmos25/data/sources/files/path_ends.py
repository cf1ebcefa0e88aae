"""Match a written path to a file by the longest end that they share, wherever the file lies now."""

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from cosmos25.data.sources.file_tree import fold_name, is_media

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


def parts_of(path: str) -> tuple[str, ...]:
    """The first part is empty and stands for the dataset's folder, so that a whole path is the longest end."""
    folder, _, last = path.replace("\\", "/").strip('" ').rstrip("/").rpartition("/")
    return (*_folder_parts(folder), fold_name(last).strip())


def folders_of(path: str) -> tuple[str, ...]:
    return parts_of(path)[:-1]


def shared_folders(one: str, other: str) -> int:
    """How many folders two paths have in common, counted from their ends."""
    pairs = zip(parts_of(one)[-2::-1], parts_of(other)[-2::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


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
