"""One window of a sample, and how to decode it."""

import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cosmos25.data.frames.video import EPSILON, SEGMENT_SLACK, ClipReader
from cosmos25.data.keys import content_key
from cosmos25.data.samples import ClipError, Sample, View
from cosmos25.data.sources.arrays import read_values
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
            raise InputError(f"--buckets {text!r} is not FRAMESxHEIGHTxWIDTH, such as 93x480x832")
        return cls(*map(int, sides.groups()))


def footage_key(digests: list[str], start_seconds: float, seconds: float) -> str:
    return content_key(digests, round(start_seconds, 2), round(seconds, 2))


@dataclass(eq=False, slots=True)
class Clip:
    sample: Sample
    source: str  # The sample's, and its shot if it has several.
    captions: tuple[str, ...]  # those of its own frames
    views: tuple[View, ...]  # The windows of one segment share this tuple. The first view leads the others.
    bucket: Bucket
    fps: float
    start_seconds: float
    frames: range | None  # the sample's frames that it takes, when they go by index and not by time
    aspect: float  # of a camera's pictures: their width over their height
    resize: bool  # whole, in place of cropping
    pixels_key: str
    digests: list[str]  # of each view's file
    drops_last_reward: bool = False  # as a stored cache may, unless it is the episode's only one
    aligned: dict[str, "Clip"] = field(default_factory=dict)  # the same frames of each aligned video
    extra_key: str | None = None  # of its arrays, if it has extra data
    extra_text: str = "{}"
    extra_bytes: int = 0

    @property
    def seconds(self) -> float:
        return self.bucket.num_frames / self.fps

    @property
    def footage_key(self) -> str:
        """It stands for what the clip shows, whatever its size and its file's name."""
        return footage_key(self.digests, self.start_seconds, self.seconds)

    @property
    def episode_id(self) -> str:
        """A shot can be held out alone, unless it belongs to a robot's episode."""
        return self.sample.episode or self.source

    def read(self) -> np.ndarray:
        """uint8 [frames, height, width, 3]."""
        (pixels,) = _read_in_order([self])
        if isinstance(pixels, ClipError):
            raise pixels
        return pixels

    def read_extras(self) -> dict[str, np.ndarray | str]:
        """Aligned videos come as pixels."""
        extras = self.cut_values(read_values(self.sample))
        return extras | {name: video.read() for name, video in self.aligned.items()}

    def robot_arrays(self) -> dict[str, np.ndarray]:
        """A state for each frame, and all that is done and earned between each frame and the next."""
        arrays = {}
        for kind, (rows, _) in self.sample.robot.items():
            if kind == "states":
                arrays[kind] = self.cut(rows, "state")
            elif kind == "actions":
                arrays[kind] = self._between_frames(rows)
            elif kind == "successes":
                flags = self._between_frames(self._with_last_row(rows)) > 0
                arrays[kind] = np.asarray(flags.any(axis=1, keepdims=True), np.float32)
            else:
                arrays[kind] = self._between_frames(self._with_last_row(rows)).sum(axis=1, keepdims=True)
        return arrays

    def _with_last_row(self, rows: np.ndarray) -> np.ndarray:
        """The last row leads to no frame, so the last frame gets its reward too, up to the larger of the two."""
        if len(rows) != len(self.views[0].times) or (self.drops_last_reward and rows[:-1].any()):
            return rows
        last_two = rows[-2:]
        joined = last_two.sum(axis=0).clip(last_two.min(axis=0), last_two.max(axis=0))
        return np.concatenate([rows[:-2], joined[None]])

    def cut_values(self, values: Mapping[str, np.ndarray | str]) -> dict[str, np.ndarray | str]:
        """Its part of the sample's values, which the sample's clips need not each read again."""
        own = dict(values)
        for name, value in values.items():
            if name in self.sample.per_frame:
                own[name] = self.cut(np.atleast_1d(value), name)
        return own

    def cut(self, rows: np.ndarray, name: str) -> np.ndarray:
        """Its own, of a row for each frame of the sample or else of the sample's whole file."""
        lead = self.views[0]
        own_times = lead.times[self.frame_numbers()]
        for times in (lead.times, lead.file_times):
            if len(rows) == len(times):
                return rows[np.searchsorted(times, own_times)]
        raise ClipError(f"it has {len(lead.times)} frames, but its {name} has {len(rows)}")

    def frame_numbers(self) -> np.ndarray:
        """Which of the sample's frames it shows."""
        if self.frames is not None:
            return np.array(self.frames)
        inside = frames_in_segment(self.views[0])
        times = self.views[0].times[inside.start : inside.stop]
        midpoints = (times[:-1] + times[1:]) / 2
        return inside.start + np.searchsorted(midpoints + EPSILON, self._even_ticks())

    def ticks(self, view: View) -> np.ndarray:
        """The times of a camera's frames. The others follow the first one's frames, and so stay in step."""
        if self.frames is not None:
            return view.times[self.frames]
        if len(self.views) == 1:
            return self._even_ticks()
        lead_times = self.views[0].times
        return lead_times[self.frame_numbers()] - lead_times[0] + view.times[0]

    def _even_ticks(self) -> np.ndarray:
        return self.start_seconds + np.arange(self.bucket.num_frames) / self.fps

    def _between_frames(self, rows: np.ndarray) -> np.ndarray:
        numbers = self.frame_numbers()
        return rows[numbers[0] : numbers[-1]].reshape(len(numbers) - 1, -1)


def frames_in_segment(view: View) -> range:
    ends = np.subtract(view.segment, SEGMENT_SLACK)
    return range(*np.searchsorted(view.times, ends))


def read_clips(clips: Sequence[Clip], threads: int) -> Iterator[tuple[Clip, np.ndarray | ClipError]]:
    """Decode ahead of the reader, each file once and in a thread of its own. The order is not that of `clips`."""
    by_file = defaultdict(list)
    for clip in clips:
        files = tuple(view.media for view in clip.views)
        by_file[clip.bucket, files].append(clip)
    jobs = [sorted(job, key=lambda clip: clip.start_seconds) for job in by_file.values()]
    return interleave_ahead(_read_in_order, jobs, threads)


def tile_grid(count: int, picture_aspect: float, frame_aspect: float) -> tuple[int, int]:
    """The rows and columns that distort the pictures least and leave the least of the frame empty."""

    def cost(grid: tuple[int, int]) -> float:
        rows, columns = grid
        distortion = abs(math.log(frame_aspect * rows / columns / picture_aspect))
        emptiness = math.log(rows * columns / count)
        return round(distortion + emptiness, 9)

    grids = [(math.ceil(count / columns), columns) for columns in range(count, 0, -1)]
    return min(grids, key=cost)


def _read_in_order(clips: Sequence[Clip]) -> Generator[np.ndarray | ClipError, None, None]:
    """The pixels of clips that share their files and their size, or why there are none."""
    first = clips[0]
    _, height, width = first.bucket
    rows, columns = tile_grid(len(first.views), first.aspect, width / height)
    with ExitStack() as stack:
        readers = []
        for view in first.views:
            reader = ClipReader(view.media, height // rows, width // columns, resize=first.resize)
            readers.append(stack.enter_context(closing(reader)))
        for clip in clips:
            try:
                tiles = [
                    reader.read(clip.ticks(view), clip.fps, view.segment)
                    for reader, view in zip(readers, clip.views, strict=True)
                ]
            except ClipError as error:
                yield ClipError.from_error(error)
            else:
                yield _join_tiles(tiles, columns, clip.bucket)


def _join_tiles(tiles: list[np.ndarray], columns: int, bucket: Bucket) -> np.ndarray:
    """In reading order. What the grid leaves over is black."""
    if len(tiles) == 1:
        return tiles[0]
    pixels = np.zeros((*bucket, 3), np.uint8)
    _, height, width, _ = tiles[0].shape
    for cell, tile in enumerate(tiles):
        top = cell // columns * height
        left = cell % columns * width
        pixels[:, top : top + height, left : left + width] = tile
    return pixels
