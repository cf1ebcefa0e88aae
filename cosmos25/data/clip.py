"""One window of a sample, and how to decode it."""

import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from cosmos25.data.frames.video import EPSILON, SEGMENT_SLACK, ClipReader
from cosmos25.data.samples import ClipError, Media, Sample, Segment
from cosmos25.data.threads import interleave_ahead
from cosmos25.errors import InputError


class Bucket(NamedTuple):
    num_frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.num_frames}x{self.height}x{self.width}"

    @classmethod
    def parse(cls, text: str) -> "Bucket":
        sides = re.fullmatch(r"(\d{1,9})[x×](\d{1,9})[x×](\d{1,9})", text.strip().lower())
        if sides is None:
            raise InputError(f"the bucket {text!r} is not FRAMESxHEIGHTxWIDTH, such as 93x480x832")
        return cls(*map(int, sides.groups()))


class View(NamedTuple):
    """What one camera gives to a clip."""

    media: Media
    segment: Segment  # No frame outside it is taken.
    aspect: float  # The width of its pictures over their height.
    times: np.ndarray = np.empty(0)  # Of each frame of the sample. Filled only where frames have to be counted.
    file_times: np.ndarray = np.empty(0)  # Likewise, of each frame of its file.

    def frames_in_segment(self) -> range:
        return range(*np.searchsorted(self.times, np.subtract(self.segment, SEGMENT_SLACK)))


@dataclass(frozen=True, slots=True)
class Clip:
    sample: Sample
    bucket: Bucket
    fps: float
    start_seconds: float
    pixels_key: str
    views: tuple[View, ...] = field(compare=False)
    frames: range | None  # The sample's frames that it takes, when they go by index and not by time.
    stretch: bool  # Resized whole, not cropped.
    content: str  # Stands for the footage that it shows, whatever its size and its file's name.
    aligned: dict[str, "Clip"] = field(default_factory=dict)  # The same frames of each aligned video.
    extra_file: str | None = None
    extra_text: str = "{}"
    extra_bytes: int = 0

    @property
    def seconds(self) -> float:
        return self.bucket.num_frames / self.fps

    def frame_numbers(self) -> np.ndarray:
        """Which of the sample's frames it shows."""
        if self.frames is not None:
            return np.array(self.frames)
        lead = self.views[0]
        inside = lead.frames_in_segment()
        times = lead.times[inside.start : inside.stop]
        return inside.start + np.searchsorted((times[:-1] + times[1:]) / 2 + EPSILON, self._even_ticks())

    def captioned(self) -> "Clip":
        """With only the captions of its own frames."""
        if (mask := self.sample.caption_mask) is None:
            return self
        is_own = map(any, mask.take(self.frame_numbers(), axis=0, mode="clip").T)
        return replace(self, sample=replace(self.sample, captions=tuple(compress(self.sample.captions, is_own))))

    def cut(self, rows: np.ndarray, name: str) -> np.ndarray:
        """Its own, of a row for each frame of the sample or else of the sample's whole file."""
        lead = self.views[0]
        for times in (lead.times, lead.file_times):
            if len(rows) == len(times):
                return rows[np.searchsorted(times, lead.times[self.frame_numbers()])]
        raise ClipError(f"it has {len(lead.times)} frames, but its {name} has {len(rows)}")

    def extras(self, values: Mapping[str, np.ndarray | str]) -> dict[str, np.ndarray | str]:
        """`values` are the sample's extras, which its clips need not each read again."""
        return {
            name: self.cut(np.atleast_1d(value), name) if name in self.sample.per_frame else value
            for name, value in values.items()
        }

    def read_extras(self) -> dict[str, np.ndarray | str]:
        """Aligned videos are uint8 [frames, height, width, 3]."""
        return self.extras(self.sample.extras) | {name: video.read() for name, video in self.aligned.items()}

    def ticks(self, view: View) -> np.ndarray:
        """The times of a camera's frames. The others follow the first one's frames, and so stay in step."""
        if self.frames is not None:
            return view.times[self.frames]
        if len(self.views) == 1:
            return self._even_ticks()
        lead = self.views[0].times
        return lead[self.frame_numbers()] - lead[0] + view.times[0]

    def robot_arrays(self) -> dict[str, np.ndarray]:
        """A state for each frame, and all that is done and earned between each frame and the next."""
        arrays = {}
        for kind, (rows, _) in self.sample.robot.items():
            numbers = self.frame_numbers()
            if kind == "states":
                arrays[kind] = self.cut(rows, "state")
                continue
            if kind == "rewards" and len(rows) == len(self.views[0].times) and not rows[:-1].any():
                rows = rows[1:]  # The only reward is on the last row, which leads to no frame: the last frame gets it.
            between = rows[numbers[0] : numbers[-1]].reshape(len(numbers) - 1, -1)
            arrays[kind] = between.sum(axis=1, keepdims=True) if kind == "rewards" else between
        return arrays

    def read(self) -> np.ndarray:
        (pixels,) = read_in_turn([self])
        if isinstance(pixels, ClipError):
            raise pixels
        return pixels

    def _even_ticks(self) -> np.ndarray:
        return self.start_seconds + np.arange(self.bucket.num_frames) / self.fps


def read_clips(clips: Sequence[Clip], threads: int) -> Iterator[tuple[Clip, np.ndarray | ClipError]]:
    """Decode ahead of the reader, each file once and in a thread of its own. The order is not that of `clips`."""
    by_file = defaultdict(list)
    for clip in clips:
        by_file[clip.bucket, tuple(view.media for view in clip.views)].append(clip)
    jobs = [sorted(job, key=lambda clip: clip.start_seconds) for job in by_file.values()]
    return interleave_ahead(read_in_turn, jobs, threads)


def read_in_turn(clips: Sequence[Clip]) -> Generator[np.ndarray | ClipError, None, None]:
    """The pixels of clips that share their files and their size, or why there are none."""
    cameras, (_, height, width) = clips[0].views, clips[0].bucket
    rows, columns = tile_grid(len(cameras), cameras[0].aspect, width / height)
    with ExitStack() as held:
        readers = [
            held.enter_context(
                closing(ClipReader(view.media, height // rows, width // columns, stretch=clips[0].stretch))
            )
            for view in cameras
        ]
        for clip in clips:
            try:
                asked = zip(readers, clip.views, strict=True)
                tiles = [reader.read(clip.ticks(view), clip.fps, view.segment) for reader, view in asked]
            except ClipError as error:
                yield ClipError(str(error))  # Without the traceback, which would keep the decoder alive.
            else:
                yield tiles[0] if len(tiles) == 1 else _tiled(tiles, columns, clip.bucket)


def _tiled(tiles: list[np.ndarray], columns: int, bucket: Bucket) -> np.ndarray:
    """In reading order. What the grid leaves over is black."""
    pixels = np.zeros((*bucket, 3), np.uint8)
    _, height, width, _ = tiles[0].shape
    for cell, tile in enumerate(tiles):
        top, left = cell // columns * height, cell % columns * width
        pixels[:, top : top + height, left : left + width] = tile
    return pixels


def tile_grid(count: int, picture_aspect: float, frame_aspect: float) -> tuple[int, int]:
    """The rows and columns that distort the pictures least and leave the least of the frame empty."""

    def cost(grid: tuple[int, int]) -> float:
        rows, columns = grid
        distortion = abs(math.log(frame_aspect * rows / columns / picture_aspect))
        return round(distortion + math.log(rows * columns / count), 9)

    return min(((math.ceil(count / columns), columns) for columns in range(count, 0, -1)), key=cost)
