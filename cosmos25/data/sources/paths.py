"""Compare paths by their ends, since a dataset may have been moved after they were written."""

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cosmos25.data.sources.file_tree import MAX_DEPTH, fold_name, is_media, without_suffix

# WebDataset names the parts of a sample 001.video.mp4 and 001.caption.txt.
ROLE = re.compile(r"\.(video|rgb|caption|text|prompt)$", re.IGNORECASE)
MAX_MATCHES = 64  # so that ten thousand files named rgb.mp4 are not compared with each row


class PathMatch(NamedTuple):
    length: int  # the number of parts that they share with the path
    names: list[str]


class PathIndex:
    """Names by the ends of their paths. A video is found without its suffix too."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_end: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for name in sorted(names):
            *folders, last = parts_of(name)
            self._folders.update(folders[1:])
            spellings = {last}
            if is_media(name):
                stem = without_suffix(last).rstrip()
                spellings |= {stem, ROLE.sub("", stem)}
            for spelling in spellings:
                for start in range(len(folders) + 1):
                    self._by_end[(*folders[start:], spelling)].append(name)

    def find(self, written: str, under: str = "") -> PathMatch:
        """The names under a folder that share the longest end with a path."""
        parts = parts_of(written)[-MAX_DEPTH:]
        for start in range(len(parts)):
            end = parts[start:]
            names = _under(self._by_end.get(end, []), under)
            parent = parts[start - 1] if start else None
            if parent in self._folders:
                # That folder is here, so a file in another one is another file: test/1.mp4 is not train/1.mp4.
                names = [name for name in names if parent in parts_of(name) or name.count("/") < len(end)]
            if names:
                return PathMatch(len(end), names)
        return PathMatch(0, [])

    def find_nearest(self, written: str) -> list[str]:
        """As `find`, for a path in the dataset: under its own folder, or else under the nearest one above."""
        for folder in folder_and_parents(posixpath.dirname(written)):
            if names := self.find(written, folder).names:
                return names
        return []


def parts_of(path: str) -> tuple[str, ...]:
    """The first part is empty and stands for the dataset's folder, so that a whole path is the longest end."""
    cleaned = path.replace("\\", "/").strip('" ').rstrip("/")
    folder, _, last = cleaned.rpartition("/")
    return (*_folder_parts(folder), fold_name(last).strip())


def folders_of(path: str) -> tuple[str, ...]:
    return parts_of(path)[:-1]


def folder_and_parents(folder: str) -> list[str]:
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:count]) for count in range(len(parts), -1, -1)]


def in_one_folder(names: Iterable[str]) -> bool:
    return len(set(map(posixpath.dirname, names))) == 1


def _under(names: list[str], folder: str) -> list[str]:
    prefix = f"{folder}/" if folder else ""
    first = bisect_left(names, prefix)
    return [name for name in names[first : first + MAX_MATCHES] if name.startswith(prefix)]


@lru_cache(maxsize=1024)
def _folder_parts(folder: str) -> tuple[str, ...]:
    parts = (part.strip() for part in fold_name(folder).split("/"))
    return ("", *(part for part in parts if part not in ("", ".")))
