"""What the readers of all layouts have in common."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from cosmos25.data.held_out import split_hash
from cosmos25.data.samples import DatasetOptions, Media, Sample, Skip, Value, View
from cosmos25.data.sources.file_tree import FileTree, is_media
from cosmos25.data.sources.frame_folders import frame_folders
from cosmos25.data.sources.pairing import Pairs, find_side_files, is_near, pair_captions
from cosmos25.data.sources.paths import PathIndex
from cosmos25.data.sources.splits import episode_of_path
from cosmos25.storage.file_warnings import warn

SampleOrSkip = Sample | Skip
Item = TypeVar("Item")


@dataclass
class Folder:
    """The files that are offered to the readers, and what several of them need to know of these."""

    tree: FileTree
    options: DatasetOptions
    files: Sequence[str]
    named_file: str = ""  # if --dataset_name is a file
    used: set[str] = field(default_factory=set)  # the files that have been read or warned of, and so are not left out
    _indexes: dict[Callable[[str], bool], PathIndex] = field(default_factory=dict)

    @cached_property
    def side_files(self) -> dict[str, dict[str, str]]:
        """By the column that they hold."""
        return {column: find_side_files(self.files, column, self.options) for column in self.options.value_columns}

    @cached_property
    def main_files(self) -> list[str]:
        side_files = set().union(*self.side_files.values())
        return [name for name in self.files if name not in side_files]

    @cached_property
    def pairs(self) -> Pairs:
        return pair_captions(self.main_files, self.options)

    @cached_property
    def caption_files(self) -> set[str]:
        return set().union(*self.pairs.values())

    @cached_property
    def near_captions(self) -> set[str]:
        """The caption files in the usual places. One elsewhere may be an annotation of another kind."""
        videos = filter(is_media, self.pairs)
        return {name for video in videos for name in self.pairs[video] if is_near(video, name)}

    @cached_property
    def possible_lists(self) -> list[str]:
        """The files that may list videos. merge.txt may just be the caption of merge.mp4."""
        return [name for name in self.main_files if name not in self.near_captions and not is_media(name)]

    def path_index(self, is_wanted: Callable[[str], bool]) -> PathIndex:
        """Of the files that have no other use: a clip's depth video is not the clip."""
        if is_wanted not in self._indexes:
            free = [name for name in self.tree.files if name not in self.used]
            self._indexes[is_wanted] = PathIndex([*filter(is_wanted, free), *frame_folders(free)])
        return self._indexes[is_wanted]


class Reader(ABC):
    """It reads one layout. What costs time or traffic waits for `complete`, which only the chosen samples reach."""

    layout: str
    has_cameras = False
    ignored_flags: Sequence[str] = ()
    warns_of_unused_files = True
    action_scale: tuple[float, ...] | None = None

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.tree = folder.tree
        self.options = folder.options

    @abstractmethod
    def fits(self) -> bool:
        """Whether the folder is in this layout, given that it is in none of the earlier ones."""

    @abstractmethod
    def read(self) -> Iterator[SampleOrSkip]:
        """A FormatError says why the dataset as a whole cannot be read."""

    def files_to_complete(self, samples: Sequence[Sample]) -> Iterable[str]:
        """Those that `complete` reads, besides the samples' own."""
        return ()

    def complete(self, sample: Sample) -> None:  # noqa: B027
        """Fill in the rest of a sample, whose files are now on disk."""

    def placeholder(self, column: str) -> Value:
        """For values that are not downloaded: one row, as wide as the dataset says."""
        return np.zeros((1, 1))

    def read_each(
        self, splits: Mapping[str, str], read: Callable[[str], Iterable[SampleOrSkip]]
    ) -> Iterator[SampleOrSkip]:
        """Read these names, as long as --max_samples leaves room in each one's split."""
        limit = self.options.max_samples or math.inf
        taken: Counter[str] = Counter()
        for name in in_subset_order(splits, self.options):
            if taken[splits[name]] < limit:
                for entry in read(name):
                    taken[splits[name]] += isinstance(entry, Sample)
                    yield entry

    def likely_read(self, splits: Mapping[str, str]) -> Iterator[str]:
        """What `read_each` reads if each name gives one sample, so that their files can be fetched side by side."""
        names = in_subset_order(splits, self.options)
        return first_of_each_split(names, splits.__getitem__, self.options.max_samples or math.inf)


def video_sample(source: str, media: Media, split: str) -> Sample:
    """For a layout that knows nothing of cameras or episodes."""
    return Sample(source, (View(media),), split=split, episode=episode_of_path(source))


def first_of_each_split(items: Iterable[Item], split_of: Callable[[Item], str], limit: float) -> Iterator[Item]:
    counts: Counter[str] = Counter()
    for item in items:
        counts[split_of(item)] += 1
        if counts[split_of(item)] <= limit:
            yield item


def subset_rank(episode_id: str, seed: int) -> float:
    """--max_samples takes the lowest first. So a random subset holds every smaller one of the same seed."""
    return split_hash(f"{seed} {episode_id}")


def in_subset_order(names: Iterable[str], options: DatasetOptions) -> list[str]:
    seed = options.shuffle_seed
    if seed is None:
        return list(names)
    return sorted(names, key=lambda name: subset_rank(episode_of_path(name) or name, seed))


def warn_of_unread_actions(columns: Sequence[str]) -> None:
    if columns:
        warn(f"The dataset's actions are not read. To train a world model, pass --action_column {' '.join(columns)}")
