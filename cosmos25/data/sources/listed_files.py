"""Find the files, or the folders of frames, that the paths in a table or a list mean."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, is_media, suffix_of, with_suffix
from cosmos25.data.sources.frame_folders import frames_in
from cosmos25.data.sources.paths import PathMatch, folder_and_parents, folders_of, in_one_folder
from cosmos25.data.sources.reader import Folder
from cosmos25.data.sources.splits import split_of_folder, split_of_table
from cosmos25.storage.file_warnings import warn_if_any
from cosmos25.storage.text_files import FormatError

URL = re.compile(r"\s*[a-zA-Z][\w+.-]+://")


class ListedFiles:
    """The files that a column of `table` names. `home` is a folder that the paths are known to start from."""

    def __init__(
        self,
        folder: Folder,
        table: str,
        cells: Sequence[object],
        home: str | None = None,
        is_wanted: Callable[[str], bool] = is_media,
    ) -> None:
        self.folder = folder
        self.table = table
        self.is_wanted = is_wanted
        self.cells = [str(cell) if isinstance(cell, str | int) else "" for cell in cells]
        self.paths = [cell for cell in dict.fromkeys(self.cells) if cell.strip() and not URL.match(cell)]
        self.ambiguous: dict[str, list[str]] = {}
        self.moved: dict[str, str] = {}

        beside = posixpath.dirname(table)
        self.start, self.found = self._find_as_written([home or beside, beside, ""])
        if len(self.found) < len(self.paths):
            self.moved = self._find_by_ends()
            self.found |= self.moved
        if len(self.found) < len(self.paths):
            _, outside = self._find_as_written(folder.tree.outside_folders())
            if len(outside) > len(self.found):
                self.found = outside
                self.moved = {}
        warn_if_any(f"Files of {table} that were found by the ends of their paths", self.moved.values())

    def name(self, row: int, place: str) -> str:
        written = self.cells[row]
        if written in self.found:
            return self.found[written]
        if not written.strip():
            raise FormatError(f"{place}: the row names no video")
        if URL.match(written):
            raise FormatError(f"{place}: URLs are not opened; download the file and list its path")
        if names := self.ambiguous.get(written):
            raise FormatError(f"{place}: {' and '.join(names[:3])} could each be meant; write more of the path")
        raise FormatError(f"{place}: the file is missing")

    def split(self, row: int) -> str:
        """A row that says a.mp4 is in the test split if its file turns out to be test/a.mp4."""
        written = self.cells[row]
        return split_of_folder(written) or split_of_folder(self.moved.get(written, "")) or "train"

    def _find_as_written(self, starts: Sequence[str]) -> tuple[str, dict[str, str]]:
        """The folder that most paths start from, and their files. Mixing folders could bring in the wrong ones."""
        best_start = starts[0] if starts else ""
        best: dict[str, str] = {}
        for start in dict.fromkeys(starts):
            if len(best) == len(self.paths):
                break
            names = {path: self._find(path, start) for path in self.paths}
            found = {path: name for path, name in names.items() if name}
            if len(found) > len(best):
                best_start = start
                best = found
        return best_start, best

    def _find(self, path: str, start: str) -> str | None:
        tree = self.folder.tree
        name = tree.find(path, [start])
        if self.is_wanted(path):
            return name
        # The id 101 may mean 101.mp4, a folder of frames, or just the folder in which the video lies.
        if video := tree.find(f"{path}.mp4", [start]):
            return video
        is_other_folder = name and tree.children(name) and not frames_in(tree, name)
        return None if is_other_folder else name

    def _find_by_ends(self) -> dict[str, str]:
        # Where paths in different folders come to one file, only the longest match can be right.
        lengths: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        for path, name in self.found.items():
            lengths[name][folders_of(path)] = math.inf
        unique = {}
        for path, match in self._matches().items():
            names = self._most_likely(path, match.names)
            if len(names) == 1:
                unique[path] = names[0]
                lengths[names[0]].setdefault(folders_of(path), match.length)
            else:
                self.ambiguous[path] = names
        winners = {name: _sole_best(by_folders) for name, by_folders in lengths.items()}
        return {path: name for path, name in unique.items() if winners[name] == folders_of(path)}

    def _matches(self) -> dict[str, PathMatch]:
        """Of the paths that are not found yet, under the nearest folder that holds any of the table's files."""
        index = self.folder.path_index(self.is_wanted)
        missing = [path for path in self.paths if path not in self.found]
        for under in folder_and_parents(self.start):
            attempts = {path: index.find(path, under) for path in missing}
            matches = {path: match for path, match in attempts.items() if match.names}
            if matches or any(name.startswith(f"{under}/") for name in self.found.values()):
                return matches
        return {}

    def _most_likely(self, path: str, names: list[str]) -> list[str]:
        if len(names) == 1:
            return names
        usual_folders = [folders_of(f"{self.start}/{path}"), folders_of(f"{self.start}/videos/{path}")]
        split = split_of_table(self.table)
        names = with_suffix(names, VIDEO_SUFFIXES) or names  # An id fits a video's preview too.
        names = [name for name in names if folders_of(name) in usual_folders] or names
        names = [name for name in names if split and split_of_folder(name) == split] or names
        if in_one_folder(names):
            return [name for name in names if suffix_of(name) == ".mp4"] or names
        return names


def _sole_best(scores: dict[tuple[str, ...], float]) -> tuple[str, ...] | None:
    highest = max(scores.values())
    best = [key for key, score in scores.items() if score == highest]
    return best[0] if len(best) == 1 else None
