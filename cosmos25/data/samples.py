"""What every layout is read into: a list of videos with their captions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class ClipError(Exception):
    """A video or an image cannot give the clip asked of it. The message is the cause."""


@dataclass(frozen=True, eq=False)
class EmbeddedFile:
    """A video or an image stored inside a table. `data` is a view of the memory-mapped table, not a copy."""

    data: pa.Buffer
    name: str | None = None


@dataclass(eq=False)
class ImageSequence:
    """A video stored as one image for each frame. Where no rate is stated, it plays at the rate of the cache."""

    frames: tuple[Path | EmbeddedFile, ...]
    fps: float | None = None


Media = Path | EmbeddedFile | ImageSequence


class Segment(NamedTuple):
    """A stretch of a video, in seconds from its first frame. The end is not part of it."""

    start: float = 0.0
    end: float = float("inf")


WHOLE_VIDEO = Segment()


class Tile(NamedTuple):
    """What one camera, or one aligned video, shows of a sample."""

    media: Media
    segment: Segment = WHOLE_VIDEO
    name: str = ""


Names = tuple[str, ...] | None


class Numbers(NamedTuple):
    """Rows of numbers, with the name of each number in a row if they have names."""

    rows: np.ndarray
    names: Names = None


@dataclass
class Sample:
    """One video, or one stretch of it. Its captions are empty only where --caption_model is to write them."""

    source: str
    media: Media = Path()
    captions: tuple[str, ...] = ()
    split: str = "train"
    segment: Segment = WHOLE_VIDEO
    # The values of --extra_column, and the arrays of --aligned_column. One that lies in a file is read at each look-up,
    # which may raise ClipError.
    extras: Mapping[str, np.ndarray | str] = field(default_factory=dict, compare=False)
    # float32 in raw units, by the keys of `robot_columns`. Row i of the states is frame i's. Row i of the actions leads
    # from frame i to frame i + 1, and earns row i of the rewards.
    robot: Mapping[str, Numbers] = field(default_factory=dict, compare=False)
    fps: float | None = None  # The rate that the dataset states, if it states one.
    tiles: tuple[Tile, ...] = ()  # A robot's cameras in this frame, in order. `media` and `segment` are the first's.
    per_frame: Collection[str] = ()  # The extras that have a row for each frame.
    extra_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Of the numbers in such a row.
    aligned_videos: tuple[Tile, ...] = ()
    has_own_caption: bool = True
    # bool [frames, captions], where the caption changes from frame to frame.
    caption_mask: np.ndarray | None = field(default=None, compare=False)
    length: int | None = None  # In frames, if the dataset states it.

    @property
    def cameras(self) -> tuple[Tile, ...]:
        return self.tiles or (Tile(self.media, self.segment),)

    @property
    def videos(self) -> tuple[Tile, ...]:
        return self.cameras + self.aligned_videos

    @property
    def actions(self) -> np.ndarray | None:
        return self.robot["actions"].rows if self.robot else None


class Skip(NamedTuple):
    source: str
    cause: str
    split: str = "train"


@dataclass
class Listing:
    """The samples of a dataset, and the entries that could not become one."""

    layout: str
    samples: list[Sample] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    action_scale: tuple[float, ...] | None = None  # Fixed factors that stand in for statistics, as NVIDIA's for Bridge.
    commit: str | None = None  # Of a dataset on the Hub.
    is_here: bool = True  # Otherwise only its metadata has been downloaded.
    replaced_skips: int = 0  # So many of the first skips cost nothing, since --max_samples took others for them.

    def note_files(self, files: Iterable[str], what: str) -> None:
        """Say that these files are left out, though nothing is wrong with any listed clip."""
        if names := list(files):
            more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
            self.notes.append(f"{what}: {', '.join(names[:5])}{more}")


@dataclass(frozen=True)
class DatasetOptions:
    """Which data to read, and how to caption it. Each field is a flag of preprocess.py."""

    dataset_name: str
    dataset_config_name: str | None = None
    dataset_revision: str | None = None
    split: str = "train"
    video_column: str | None = None
    caption_column: str | None = None
    camera: Sequence[str] = ()
    max_samples: int | None = None
    default_caption: str | None = None
    trigger_word: str | None = None
    extra_column: Sequence[str] = ()
    action_column: Sequence[str] = ()
    tile_cameras: bool = False
    caption_model: str | None = None
    aligned_column: Sequence[str] = ()
    state_column: Sequence[str] = ()
    reward_column: str | None = None
    shuffle_seed: int | None = None

    @property
    def robot_columns(self) -> dict[str, Sequence[str]]:
        """By the name under which the cache keeps them, joined."""
        rewards = [self.reward_column] if self.reward_column else []
        columns = {"actions": self.action_column, "states": self.state_column, "rewards": rewards}
        return {kind: found for kind, found in columns.items() if found}

    @property
    def needs_captions(self) -> bool:
        """Whether a clip is of no use without a caption of its own."""
        return self.default_caption is None and not self.caption_model

    @property
    def frame_columns(self) -> list[str]:
        """Those with a row for each frame, whose numbers may have names."""
        return list(chain(self.aligned_column, *self.robot_columns.values()))

    @property
    def value_columns(self) -> list[str]:
        """These are all found in the same ways."""
        return list(dict.fromkeys([*self.extra_column, *self.frame_columns]))
