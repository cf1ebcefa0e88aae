"""Find the files that a table lists: where it says they are, or else by the longest unique end of their paths."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from cosmos25.data.samples import Listing
from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, FileTree, is_media, is_url, suffix_of
from cosmos25.data.sources.files.frame_folders import frame_folders, frames_in
from cosmos25.data.sources.files.path_ends import Match, PathEnds, folder_and_parents, folders_of
from cosmos25.data.sources.splits import split_of_folder, split_of_table
from cosmos25.storage.text_files import FormatError


class ListedFiles:
    """The files that a column of `table` names. `home` is a folder that the paths are known to start from."""

    def __init__(
        self,
        listing: Listing,
        tree: FileTree,
        table: str,
        cells: Sequence[Any],
        *,
        home: str | None = None,
        is_wanted: Callable[[str], bool] = is_media,
    ) -> None:
        self.tree, self.table, self.is_wanted = tree, table, is_wanted
        self.cells = [str(cell) if isinstance(cell, str | int) else "" for cell in cells]
        self.paths = list(dict.fromkeys(cell for cell in self.cells if cell.strip() and not is_url(cell)))
        self.rivals: dict[str, list[str]] = {}

        self.folder, self.found = self._as_written([home or posixpath.dirname(table), posixpath.dirname(table), ""])
        moved = self._by_ends() if len(self.found) < len(self.paths) else {}
        self.found |= moved
        if len(self.found) < len(self.paths) and tree.outside_folders():
            self.found = max(self.found, self._as_written(tree.outside_folders())[1], key=len)
        self.moved = {path: name for path, name in moved.items() if self.found.get(path) == name}
        listing.note_files(list(self.moved.values()), f"Files of {table} that were found by the ends of their paths")

    def name(self, row: int, place: str) -> str:
        written = self.cells[row]
        if written in self.found:
            return self.found[written]
        if not written.strip():
            raise FormatError(f"{place}: the row names no video")
        if is_url(written):
            raise FormatError(f"{place}: URLs are not opened; download the file and list its path")
        if rivals := self.rivals.get(written):
            raise FormatError(f"{place}: {' and '.join(rivals[:3])} could each be meant; write more of the path")
        raise FormatError(f"{place}: the file is missing")

    def split_if_moved(self, row: int) -> str | None:
        """A row that says a.mp4 is in the test split if its file turns out to be test/a.mp4."""
        return split_of_folder(self.moved.get(self.cells[row], ""))

    def _as_written(self, folders: Sequence[str]) -> tuple[str, dict[str, str]]:
        """The folder that most paths start from, and their files. Mixing folders could bring in namesakes."""
        attempts = []
        for folder in dict.fromkeys(folders):
            attempts.append((folder, {path: name for path in self.paths if (name := self._find(path, folder))}))
            if len(attempts[-1][1]) == len(self.paths):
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
        matches = self._matches()
        # Where different paths come to one file, only the best match can be right.
        claims: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        for path, name in self.found.items():
            claims[name][folders_of(path)] = math.inf
        unique = {}
        for path, (length, names) in matches.items():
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
            names = [*filter(self.is_wanted, self.tree.files), *frame_folders(self.tree.files)]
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
