"""What every layout is read into: a list of videos with their captions."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cosmos25.storage.text_files import FormatError

NO_COLUMN = "none"
NO_TIMES = np.empty(0)
Names = tuple[str, ...] | None


class ClipError(FormatError):
    """A video or an image cannot give the clip asked of it. The message is the cause, and does not name the file."""

    @classmethod
    def from_error(cls, error: FormatError, prefix: str = "") -> "ClipError":
        """It has no traceback, which would keep a decoder alive."""
        return cls(f"{prefix}{error}", is_transient=error.is_transient)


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
    """A part of a video, in seconds from its first frame. The end is not included."""

    start: float = 0.0
    end: float = math.inf


WHOLE_VIDEO = Segment()


class Span(NamedTuple):
    """A segment as a dataset states it. It takes the video to turn it into seconds."""

    start: float
    end: float
    in_frames: bool = False
    is_literal: bool = False  # Otherwise it may tell where the file itself was cut from.
    is_only_one: bool = True  # of its video


class View(NamedTuple):
    """What one camera, or one aligned video, shows of a sample."""

    media: Media
    segment: Segment = WHOLE_VIDEO  # No frame outside it is taken.
    name: str = ""
    # The time of each frame of the sample, and of its whole file. A clip has them if it has to count frames.
    times: np.ndarray = NO_TIMES
    file_times: np.ndarray = NO_TIMES


class Numbers(NamedTuple):
    """Rows of numbers, with the name of each number in a row if they have names."""

    rows: np.ndarray
    names: Names = None


class ValueFile(NamedTuple):
    """A value in a file. It is read when it is needed, since a dataset's masks may not all fit in memory."""

    file: Path | EmbeddedFile
    name: str


Value = np.ndarray | str | Numbers | ValueFile


@dataclass(eq=False, slots=True)
class Sample:
    """One video, or one segment of it. Its captions are empty only where --caption_model is to write them."""

    source: str
    cameras: tuple[View, ...]  # Several share the frame, in this order.
    captions: tuple[str, ...] = ()
    split: str = "train"
    episode: str | None = None  # Samples that show the same episode have the same one.
    episode_index: int | None = None  # its number in a LeRobot dataset
    span: Span | None = None
    fps: float | None = None  # if the dataset states it
    length: int | None = None  # in frames, if the dataset states it
    has_own_caption: bool = True
    caption_mask: np.ndarray | None = None  # bool [frames, captions], where the caption changes from frame to frame
    # By column. Once the dataset is listed, only those of --extra_column and the arrays of --aligned_column are left.
    values: dict[str, Value] = field(default_factory=dict)
    per_frame: Collection[str] = ()  # the values that have a row for each frame
    extra_names: Mapping[str, list[str]] = field(default_factory=dict)  # of the numbers in such a row
    aligned_videos: tuple[View, ...] = ()
    # float32 in raw units, by the keys of `robot_columns`. Row i of the states is frame i's. Row i of the actions leads
    # from frame i to frame i + 1, and earns row i of the rewards.
    robot: Mapping[str, Numbers] = field(default_factory=dict)

    @property
    def media(self) -> Media:
        return self.cameras[0].media

    @property
    def segment(self) -> Segment:
        return self.cameras[0].segment

    @property
    def videos(self) -> tuple[View, ...]:
        return self.cameras + self.aligned_videos

    @property
    def episode_id(self) -> str:
        """Samples with the same one stay on one side of the held-out split."""
        return self.episode or self.source


class Skip(NamedTuple):
    """An entry of a dataset that gives no clip."""

    source: str
    cause: str
    split: str = "train"
    is_transient: bool = False

    @classmethod
    def from_error(cls, error: FormatError, source: str, split: str) -> "Skip":
        return cls(source, str(error), split, error.is_transient)


@dataclass
class Listing:
    """The samples of a dataset, and the entries that could not become one."""

    layout: str = ""
    samples: list[Sample] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    action_scale: tuple[float, ...] | None = None  # fixed factors in place of statistics, as NVIDIA's for Bridge
    commit: str | None = None  # of a dataset on the Hub
    success_column: str | None = None  # the one that was read, typed or not
    action_shift: int = 0
    is_downloaded: bool = True  # Otherwise only its metadata is.
    replaced_skips: int = 0  # So many of the first skips cost nothing, since --max_samples took others for them.

    @property
    def entries(self) -> list[Sample | Skip]:
        return [*self.samples, *self.skipped]

    def extend(self, entries: Iterable[Sample | Skip]) -> None:
        for entry in entries:
            if isinstance(entry, Sample):
                self.samples.append(entry)
            else:
                self.skipped.append(entry)

    def apply(self, step: Callable[[Sample], None]) -> None:
        """To each sample. What is wrong with one costs only that one."""
        kept = []
        for sample in self.samples:
            try:
                step(sample)
                kept.append(sample)
            except FormatError as error:
                self.skipped.append(Skip.from_error(error, sample.source, sample.split))
        self.samples = kept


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
    tile_cameras: bool = False
    action_column: Sequence[str] = ()
    state_column: Sequence[str] = ()
    reward_column: str | None = None
    success_column: str | None = None
    action_shift: int | None = None
    extra_column: Sequence[str] = ()
    aligned_column: Sequence[str] = ()
    default_caption: str | None = None
    caption_model: str | None = None
    trigger_word: str | None = None
    max_samples: int | None = None
    shuffle_seed: int | None = None

    @property
    def needs_captions(self) -> bool:
        """Whether a clip is of no use without a caption of its own."""
        return self.default_caption is None and not self.caption_model

    @property
    def robot_columns(self) -> dict[str, Sequence[str]]:
        """By the name under which the cache keeps them, joined."""
        by_kind = {
            "actions": self.action_column,
            "states": self.state_column,
            "rewards": [self.reward_column] if self.reward_column else [],
            "successes": [self.success_column] if self.success_column and self.success_column != NO_COLUMN else [],
        }
        return {kind: columns for kind, columns in by_kind.items() if columns}

    @property
    def carried_columns(self) -> list[str]:
        """Those that the cache keeps under their own names."""
        return [*self.extra_column, *self.aligned_column]

    @property
    def frame_columns(self) -> list[str]:
        """Those with a row for each frame, whose numbers may have names."""
        return list(chain(self.aligned_column, *self.robot_columns.values()))

    @property
    def value_columns(self) -> list[str]:
        """These are all found in the same ways."""
        return list(dict.fromkeys([*self.extra_column, *self.frame_columns]))
