"""Cut samples into clips: by time or, where actions must line up with frames, by index."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cosmos25.data.clips.buckets import Bucket, fill_bucket, window_starts
from cosmos25.data.clips.clip import Clip, View
from cosmos25.data.frames.video import SEGMENT_SLACK, Facts, frame_times
from cosmos25.data.keys import RECIPE_VERSION, content_key
from cosmos25.data.samples import ClipError, Media, Sample, Segment, Tile
from cosmos25.errors import fail

SAME_RATE = 0.01  # 29.97 and 30 frames a second are one rate.
RATE_SPREAD = 0.1  # A robot's clock wanders from one episode to the next.


class Inspected(NamedTuple):
    digest: str
    facts: Facts


def cameras_of(sample: Sample) -> tuple[Tile, ...]:
    return sample.tiles or (Tile(sample.media, sample.segment),)


def own_rate(sample: Sample, facts: Facts) -> float:
    """The rate that the dataset states, or else the video's mean rate."""
    if sample.fps:
        return sample.fps
    return float(f"{(facts.frame_count - 1) / facts.last_seconds:.4g}") if facts.last_seconds else 0.0


def choose_frame_skip(rates: Sequence[float], asked: float | None, notes: list[str]) -> tuple[float, int]:
    """For clips with actions: their rate, and how many of the dataset's frames each step goes on."""
    rate = statistics.median_low(rates)
    if asked and asked > rate * (1 + SAME_RATE):
        fail(f"--fps {asked:g} is above the dataset's own {rate:g}, and actions cannot be split: drop it, or lower it")
    skip = round(rate / (asked or rate))
    if asked and not math.isclose(asked, rate / skip, rel_tol=SAME_RATE):
        notes.append(
            f"--fps {asked:g} is rounded to {rate / skip:g}: with actions, only whole frames of the dataset's"
            f" {rate:g} a second can be skipped"
        )
    return rate / skip, skip


@dataclass(frozen=True)
class Cutter:
    files: Mapping[Media, Inspected]
    buckets: Sequence[Bucket]
    fps: float
    max_windows: int | None
    window_stride: int | None
    frame_skip: int | None = None  # None takes frames by time.
    stretch: bool = False
    counts_frames: bool = False  # For per-frame data. Tiles and actions count them in any case.
    _times: dict[Media, np.ndarray] = field(default_factory=dict)

    def views_of(self, sample: Sample) -> tuple[View, ...]:
        """Each camera's part of the sample. A ClipError says why they do not fit their files, or the actions."""
        views = tuple(self._view(tile, len(sample.tiles) > 1) for tile in cameras_of(sample))
        if self.frame_skip:
            self._check_actions(sample, views)
        return views

    def clips_of(self, sample: Sample, views: tuple[View, ...], stretch: Segment) -> list[Clip]:
        """The windows of one stretch, in the first camera's time. A ClipError says that it is too short."""
        files = [self.files[view.media] for view in views]
        views = (views[0]._replace(segment=stretch), *views[1:])
        facts = files[0].facts
        available = self._available(sample, views)
        # Tiles are stretched into any bucket, so they go to the one that suits a grid of them.
        columns = math.ceil(math.sqrt(len(views)))
        size = (facts.height * math.ceil(len(views) / columns), facts.width * columns)
        bucket = fill_bucket(self.buckets, size, available, self.fps, is_still=facts.is_still)
        stride = self.window_stride or bucket.num_frames - bool(self.frame_skip)  # With actions, windows chain.

        digests = [each.digest for each in files]
        is_stretched = self.stretch or len(views) > 1
        unusual = {
            "tiles": [(digest, view.segment) for digest, view in zip(digests[1:], views[1:], strict=True)],
            "frame_skip": self.frame_skip,
            "stretch": is_stretched,
            "reworked": any(each.facts.is_reworked for each in files),
        }
        marks = [(name, value) for name, value in unusual.items() if value]  # A plain clip's key has none.
        clips = []
        for first in window_starts(available, bucket.num_frames, stride, self.max_windows):
            start, frames = stretch.start + first / self.fps, None
            if self.frame_skip and views[0].times is not None:
                frames = views[0].frames_in_segment()[:: self.frame_skip][first : first + bucket.num_frames]
                start = float(views[0].times[frames[0]])
            key = content_key(RECIPE_VERSION, digests[0], stretch, start, bucket, self.fps, *marks)
            content = content_key(digests, round(start, 2), round(bucket.num_frames / self.fps, 2))
            clips.append(Clip(sample, bucket, self.fps, start, key, views, frames, is_stretched, content))
        return clips

    def _available(self, sample: Sample, views: tuple[View, ...]) -> int:
        """How many frames the stretch gives before any camera ends."""
        lead = views[0]
        timelines = [view.times for view in views if view.times is not None]
        if self.frame_skip:
            inside = lead.frames_in_segment()
            return len(range(inside.start, min(inside.stop, *map(len, timelines)), self.frame_skip))
        facts = self.files[lead.media].facts
        ends = [timelines[0][0] + times[-1] - times[0] + facts.last_duration for times in timelines[1:]]
        return facts.frames_at(self.fps, lead.segment._replace(end=min([lead.segment.end, *ends])))

    def _view(self, tile: Tile, is_tiled: bool) -> View:
        facts = self.files[tile.media].facts
        if (
            not facts.is_still
            and facts.seconds_in(tile.segment._replace(end=math.inf)) < SEGMENT_SLACK < tile.segment.start
        ):
            raise ClipError(
                f"it starts at {tile.segment.start:g} s, at or past the file's end ({facts.seconds_in():g} s)"
            )
        view = View(tile.media, tile.segment, facts.width / facts.height)
        if not (is_tiled or self.frame_skip or self.counts_frames):
            return view
        if tile.media not in self._times:
            even = np.linspace(0, facts.last_seconds, facts.frame_count)
            self._times[tile.media] = even if facts.is_even else np.array(frame_times(tile.media))
        inside = view._replace(times=self._times[tile.media]).frames_in_segment()
        if not inside:
            raise ClipError(f"it has no frame from {tile.segment.start:g} to {tile.segment.end:g} s")
        return view._replace(times=self._times[tile.media][inside.start : inside.stop])

    def _check_actions(self, sample: Sample, views: tuple[View, ...]) -> None:
        facts = self.files[sample.media].facts
        if sample.actions is None or facts.is_still:
            raise ClipError(
                "it is a still image, which no action can follow" if facts.is_still else "it has no actions"
            )
        rate, usual = own_rate(sample, facts), self.fps * (self.frame_skip or 1)
        if not math.isclose(rate, usual, rel_tol=RATE_SPREAD):
            raise ClipError(f"it has {rate:g} frames a second where most have {usual:g}, so its actions mean otherwise")
        for count in (len(view.times) for view in views if view.times is not None):
            if len(sample.actions) not in (count, count - 1):
                raise ClipError(f"it has {count} frames but {len(sample.actions)} actions, not {count - 1} or {count}")
