"""The tables under a LeRobot dataset's data/. They have a row for each frame, in v3 of many episodes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cosmos25.data.samples import EmbeddedFile
from cosmos25.data.sources.arrays import to_array
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.table_files import read_arrow, unpack_cell
from cosmos25.storage.text_files import FormatError

EPISODE = "episode_index"
FRAME = "frame_index"
TASK = "task_index"
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class NoRowsError(FormatError):
    """No table has the episode."""


class FrameTables:
    """An episode's rows are found by `episode_index`, as LeRobot's loader finds them."""

    def __init__(self, tree: FileTree, columns: Iterable[str]) -> None:
        self.tree = tree
        self.columns = {*columns, EPISODE, FRAME, TASK}
        self._read = lru_cache(maxsize=1)(self._read_table)  # Episodes come in order.
        self._unsearched = (name for name in tree.files if name.startswith("data/") and name.endswith(".parquet"))
        self._searched: set[str] = set()
        self._table_of: dict[int, str] = {}

    def frames_of(self, episode: int, stated: str, *, may_be_elsewhere: bool) -> "EpisodeFrames":
        """`stated` is the table that the metadata names, which in public v3 datasets is often the wrong one."""
        if may_be_elsewhere and episode not in self._table_of:
            for name in chain([stated], self._unsearched):
                self._search(name)
                if episode in self._table_of:
                    break
        name = self._table_of.get(episode, stated)
        if not self.tree.exists(name):
            raise NoRowsError(f"{name} is missing")
        table, episodes = self._read(name)
        if episodes is not None:
            first, end = np.searchsorted(episodes, [episode, episode + 1])
            table = table.slice(first, end - first)
        if not len(table):
            raise NoRowsError(f"{name} has no rows for episode {episode}")
        return EpisodeFrames(table, name, episode)

    def _search(self, name: str) -> None:
        if name in self._searched or not self.tree.exists(name):
            return
        self._searched.add(name)
        with suppress(FormatError):  # Damage is named by the episodes that are said to be in this table.
            table = read_arrow(self.tree.local(name), name, lambda column: column == EPISODE)
            for column in table.columns:
                for episode in column.unique().to_pylist():
                    self._table_of.setdefault(episode, name)

    def _read_table(self, name: str) -> tuple[pa.Table, np.ndarray | None]:
        """The rows by episode and frame, and the episode of each."""
        table = read_arrow(self.tree.local(name), name, lambda column: column in self.columns)
        keys = [(key, "ascending") for key in (EPISODE, FRAME) if key in table.column_names]
        if keys:
            order = pc.sort_indices(table, keys).to_numpy()
            if (np.diff(order) != 1).any():  # Only then, as sorting copies, and the table may hold images.
                table = table.take(order)
        episodes = table[EPISODE].to_numpy() if EPISODE in table.column_names else None
        return table, episodes


@dataclass(frozen=True)
class EpisodeFrames:
    table: pa.Table
    name: str
    episode: int

    def check_complete(self, length: int | None) -> None:
        """After a lost row, every later one would go with the wrong frame."""
        if length not in (None, len(self.table)):
            rows = f"{len(self.table)} rows for episode {self.episode}"
            raise FormatError(f"{self.name} has {rows}, which has {length} frames")
        indices = self.table[FRAME].to_numpy() if FRAME in self.table.column_names else []
        if (np.diff(indices) != 1).any():
            raise FormatError(f"{self.name}: the frame_index of episode {self.episode} skips or repeats a frame")

    def images(self, camera: str, tree: FileTree) -> tuple[Path | EmbeddedFile, ...]:
        images: list[Path | EmbeddedFile] = []
        names = []
        for number, cell in enumerate(map(unpack_cell, self.column(camera))):
            if isinstance(cell, EmbeddedFile):
                images.append(cell)
                continue
            name = cell and tree.find(cell)
            if not name:
                raise FormatError(f"{self.name}: the image of {camera} at frame {number} is missing")
            images.append(tree.path(name))
            names.append(name)
        tree.fetch(names)
        return tuple(images)

    def column(self, column: str) -> pa.ChunkedArray:
        if column not in self.table.column_names:
            raise FormatError(f"{self.name} has no column {column!r}")
        return self.table[column]

    def value(self, column: str) -> np.ndarray | str:
        """An array with a row for each frame or, for text, the distinct lines."""
        cells = self.column(column)
        if cells.null_count:
            raise FormatError(f"{self.name}: {column} is empty in {cells.null_count} of the episode's frames")
        if cells.type in (pa.string(), pa.large_string()):
            return "\n".join(cells.unique().to_pylist())
        # Flattening is many times faster than going through Python's numbers, but takes only rows of one length.
        numbers = cells
        shape = [len(cells)]
        while isinstance(numbers.type, LISTS):
            sizes = pc.list_value_length(numbers).unique()
            if len(sizes) != 1:
                break
            numbers = pc.list_flatten(numbers)
            shape.append(sizes[0].as_py())
        flat = numbers.to_numpy()
        rows = cells.to_pylist() if flat.dtype == object else flat.reshape(shape)
        return to_array(rows, f"{self.name}, column {column}")
