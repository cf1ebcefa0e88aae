"""LeRobot's data/ folder: Parquet tables with a row for each frame, of one episode in v2 and of many in v3."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from cosmos25.data.samples import EmbeddedFile
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.tables import EmbeddedCell, read_arrow, unpack_cell
from cosmos25.data.sources.values.arrays import to_array
from cosmos25.storage.text_files import FormatError


class FrameTables:
    """Episodes come in order, so only the last table is kept."""

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self._last: dict[str, pa.Table] = {}

    def episode(self, name: str, index: int) -> "Frames":
        if name not in self._last:
            if not self.tree.exists(name):
                raise FormatError(f"{name} is missing")
            self._last = {name: read_arrow(self.tree.path(name), name)}
        table = self._last[name]
        rows = np.arange(len(table))
        if "episode_index" in table.column_names:
            rows = np.flatnonzero(table["episode_index"].to_numpy() == index)
        if not len(rows):
            raise FormatError(f"{name} has no rows for episode {index}")
        if "frame_index" in table.column_names:
            rows = rows[np.argsort(table["frame_index"].to_numpy()[rows], kind="stable")]
        # A slice copies nothing, and the table may hold images.
        return Frames(table.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else table.take(rows), name, index)


@dataclass(frozen=True)
class Frames:
    """The rows of one episode, in order."""

    table: pa.Table
    name: str
    episode: int

    def check_complete(self, length: int | None) -> None:
        """After a lost row, every later one would go with the wrong frame."""
        if length not in (None, len(self.table)):
            rows = f"{len(self.table)} rows for episode {self.episode}"
            raise FormatError(f"{self.name} has {rows}, which has {length} frames")
        if "frame_index" in self.table.column_names and (np.diff(self.table["frame_index"].to_numpy()) != 1).any():
            raise FormatError(f"{self.name}: the frame_index of episode {self.episode} skips or repeats a frame")

    def images(self, camera: str, tree: FileTree) -> tuple[Path | EmbeddedFile, ...]:
        images: list[Path | EmbeddedFile] = []
        for number, cell in enumerate(map(unpack_cell, self.column(camera))):
            if isinstance(cell, EmbeddedCell):
                images.append(cell.file)
            elif cell and (name := tree.find(cell)):
                images.append(tree.path(name))
            else:
                raise FormatError(f"{self.name}: the image of {camera} at frame {number} is missing")
        return tuple(images)

    def column(self, column: str) -> pa.ChunkedArray:
        if column not in self.table.column_names:
            raise FormatError(f"{self.name} has no column {column!r} among {', '.join(self.table.column_names)}")
        return self.table[column]

    def value(self, column: str) -> np.ndarray | str:
        """An array with a row for each frame or, for text, the distinct lines."""
        cells = self.column(column)
        if cells.null_count:
            raise FormatError(f"{self.name}: {column} is empty in {cells.null_count} of the episode's frames")
        if cells.type in (pa.string(), pa.large_string()):
            return "\n".join(cells.unique().to_pylist())
        rows = cells.to_numpy()
        # Stacking is many times faster than going through Python's numbers, but takes only flat rows of one length.
        is_flat = all(isinstance(row, np.ndarray | np.number) and row.dtype != object for row in rows)
        can_stack = is_flat and len({row.shape for row in rows}) == 1
        return to_array(np.stack(list(rows)) if can_stack else cells.to_pylist(), f"{self.name}, column {column}")
