"""Every layout lists plain rows, and one resolver makes samples of them.

What costs time or traffic is read only for the rows that the split and --max_samples leave.
"""

import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import count
from pathlib import Path

import numpy as np

from cosmos25.data.cache.held_out import episode_id, split_hash
from cosmos25.data.samples import (
    ClipError,
    DatasetOptions,
    ImageSequence,
    Listing,
    Sample,
    Skip,
    Tile,
)
from cosmos25.data.sources.arrays import NAMED_SUFFIXES, Stored, Value, Values, names_of, read_numbers
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.file_tree import FileTree, suffix_of
from cosmos25.data.sources.hub_tree import describe_files
from cosmos25.data.sources.splits import split_name
from cosmos25.errors import InputError
from cosmos25.storage.text_files import FormatError, remark

HELD_OUT = ("validation", "test")


@dataclass(eq=False)
class Row(Sample):
    """A sample as a layout lists it. `complete`, if any, fills in the rest once the row's files are on disk."""

    values: dict[str, Value] = field(default_factory=dict)  # By the column that was asked for.
    needs: tuple[Path, ...] = ()  # Further files that `complete` reads.
    complete: Callable[["Row"], None] | None = None

    def files(self) -> Iterator[object]:
        for media, *_ in self.videos:
            yield from media.frames if isinstance(media, ImageSequence) else [media]
        yield from (value.file for value in self.values.values() if isinstance(value, Stored))
        yield from self.needs


class Reader(Listing):
    """A listing in the making. A layout adds rows, skips and notes to it, and `resolve` does the rest."""

    def __init__(self, tree: FileTree, options: DatasetOptions) -> None:
        self.tree, self.options = tree, options
        self.clear()

    def clear(self) -> None:
        """Forget what a layout has listed, to try another."""
        super().__init__("", commit=self.tree.commit)
        self.rows: list[Row] = []
        self.also_needed: list[str] = []  # files that belong to no one row
        self.per_frame = set(self.options.aligned_column)

    def skip(self, row: Row, cause: str) -> None:
        self.skipped.append(Skip(row.source, cause, row.split))

    @contextmanager
    def skipping(self, row: Row) -> Iterator[None]:
        """What is wrong with one row costs only that row."""
        try:
            yield
        except (FormatError, ClipError) as error:
            self.skip(row, str(error))

    def note_unread_actions(self, columns: Sequence[str]) -> None:
        if columns:
            self.notes.append(
                f"The dataset's actions are not read. To train a world model, pass --action_column {' '.join(columns)}"
            )

    def turn_of(self, name: str) -> float:
        """--max_samples takes the lowest first. So a random subset holds every smaller one of the same seed."""
        seed = self.options.shuffle_seed
        return 0 if seed is None else split_hash(f"{seed} {episode_id(name)}")

    def likely_taken(self, splits: Mapping[str, str]) -> list[str]:
        """What `until_full` gives if each name makes one row, so that their files can be fetched side by side."""
        taken: defaultdict[str, Iterator[int]] = defaultdict(count)
        cap = self.options.max_samples or math.inf
        return [name for name in sorted(splits, key=self.turn_of) if next(taken[splits[name]]) < cap]

    def until_full(self, splits: Mapping[str, str]) -> Iterator[str]:
        """These names, for a layout to add their rows, as long as --max_samples leaves room in each one's split."""
        taken: Counter[str] = Counter()
        for name in sorted(splits, key=self.turn_of):
            if taken[splits[name]] < (self.options.max_samples or math.inf):
                before = len(self.rows)
                yield name
                taken[splits[name]] += len(self.rows) - before

    def stand_in(self, column: str) -> Value:
        """For values that are not downloaded: one row, as wide as the dataset says."""
        return np.zeros((1, 1))

    def resolve(self) -> Listing:
        self._choose_splits()
        self._merge_repeated_videos()
        self._keep_max_samples()
        files = self._files_of(self.rows) + self.also_needed
        if self.tree.metadata_only and (absent := self.tree.absent(files)):
            self._do_without(absent)
        else:
            self.tree.fetch(files)
        self.apply(self._complete)
        self._finish_rows()
        for kind in self.options.robot_columns:
            self._keep_usual_size(kind)
        self.tree.fetch(self._files_of(row for row in self.rows if row.needs))  # Those may name further files.
        self.samples, self.notes = list(self.rows), list(dict.fromkeys(self.notes))
        return Listing(*(getattr(self, each.name) for each in fields(Listing)))

    def _choose_splits(self) -> None:
        """Make the asked split the one to train on, keep validation and test as they are, and drop the rest."""
        asked = self.options.split
        found = list(dict.fromkeys(entry.split for entry in self.rows + self.skipped))
        chosen = split_name(asked)
        if found and chosen not in found:
            if len(found) > 1:
                raise InputError(f"the dataset has no split {asked!r}: choose among {', '.join(found)} with --split")
            chosen = found[0]
            self.notes.append(f"There is no split {asked!r}, so the only split, {chosen!r}, is the one to train on")
        if dropped := [split for split in found if split not in (chosen, *HELD_OUT)]:
            self.notes.append(f"Splits left out (see --split): {', '.join(dropped)}")
        self.skipped = [skip for skip in self.skipped if skip.split not in dropped]
        self.rows = [row for row in self.rows if row.split not in dropped]
        for row in self.rows:
            if row.split == chosen:
                row.split = "train"

    def _merge_repeated_videos(self) -> None:
        """Several rows for one video are one clip with several captions."""
        merged: dict[object, Row] = {}
        for row in self.rows:
            can_merge = isinstance(row.media, Path) and not row.values  # Each row's values are its own.
            key = (row.source, row.split, row.segment) if can_merge else id(row)
            if key in merged:
                remark(row.source, "Videos in several rows, each kept as one clip with all its captions")
                row.captions = tuple(dict.fromkeys(merged[key].captions + row.captions))
            merged[key] = row
        self.rows = list(merged.values())

    def _keep_max_samples(self) -> None:
        if not (cap := self.options.max_samples):
            return
        self.rows.sort(key=lambda row: self.turn_of(row.source))
        taken: defaultdict[str, Iterator[int]] = defaultdict(count)
        kept = [row for row in self.rows if next(taken[row.split]) < cap]
        if len(kept) < len(self.rows):
            self.replaced_skips = len(self.skipped)
        if self.options.shuffle_seed is not None:
            kept.sort(key=lambda row: episode_id(row.source))  # Neighbouring episodes share their tables.
        self.rows = kept

    def _files_of(self, rows: Iterable[Row]) -> list[str]:
        paths = {file for row in rows for file in row.files() if isinstance(file, Path)}
        return [os.path.relpath(path, self.tree.root) for path in paths]

    def _do_without(self, absent: dict[str, int]) -> None:
        """A dry run goes by what the metadata states."""
        self.is_here = False
        self.notes.append(f"Still to download: {describe_files(absent)}. A dry run fetches only metadata")
        for row in self.rows:
            row.complete, row.needs = None, ()
            stated = {column: value for column, value in row.values.items() if not isinstance(value, Stored)}
            row.values = {column: self.stand_in(column) for column in self.options.value_columns} | stated

    def apply(self, work: Callable[[Row], None]) -> None:
        """To each row, keeping those for which it succeeds."""
        rows, self.rows = self.rows, []
        for row in rows:
            with self.skipping(row):
                work(row)
                self.rows.append(row)

    def _complete(self, row: Row) -> None:
        if complete := row.complete:
            row.complete = None  # It would keep the layout's tables in memory.
            complete(row)
        # A table is read now, for its names. Other arrays may be large, and are read when they are needed.
        for column in self.options.frame_columns:
            if isinstance(value := row.values.get(column), Stored):
                if suffix_of(value.name) in NAMED_SUFFIXES:
                    row.values[column] = read_numbers(*value, column)
                elif column in self.options.aligned_column and value.is_footage():
                    row.aligned_videos += (Tile(value.file, name=column),)

    def _usual_names(self, column: str) -> tuple[str, ...]:
        """The names that most rows have, in the order that most of those have."""
        orders = [names for row in self.rows if (names := names_of(row.values.get(column)))] or [()]
        usual = statistics.mode(map(frozenset, orders))
        return statistics.mode(names for names in orders if set(names) == usual)

    def _finish_rows(self) -> None:
        options = self.options
        # A clip without a caption stays so for --caption_model to caption.
        default = [] if options.caption_model else [clean_caption(options.default_caption or "", "--default_caption")]
        trigger = clean_caption(options.trigger_word or "", "--trigger_word")
        orders = {column: self._usual_names(column) for column in options.frame_columns}
        extra_names = {column: list(orders[column]) for column in options.aligned_column if orders[column]}

        def finish(row: Row) -> None:
            values = Values(row.values)
            for column, names in orders.items():
                values.reorder(column, names)
            row.robot = {kind: values.join(columns) for kind, columns in options.robot_columns.items()}
            videos = [tile.name for tile in row.aligned_videos]
            carried = [*options.extra_column, *options.aligned_column]
            row.extras = Values({column: values.data[column] for column in carried if column not in videos})
            row.per_frame, row.extra_names = self.per_frame, extra_names
            row.source = row.source.encode(errors="backslashreplace").decode()  # The index takes only UTF-8.
            row.has_own_caption = bool(row.captions)
            row.captions = tuple(f"{trigger} {caption}".strip() for caption in row.captions or default)

        self.apply(finish)

    def _keep_usual_size(self, kind: str) -> None:
        """One model takes actions and states of one size: the size of most samples."""
        sizes = {id(row): row.robot[kind].rows.shape[1] for row in self.rows}
        usual = 1 if kind == "rewards" else statistics.mode(sizes.values() or [0])

        def check(row: Row) -> None:
            if sizes[id(row)] != usual:
                raise ClipError(f"its {kind} have {sizes[id(row)]} numbers each, and the others' have {usual}")

        self.apply(check)
