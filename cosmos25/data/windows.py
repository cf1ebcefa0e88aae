"""Cut samples into clips: by time or, where actions must line up with frames, by index; and around cuts."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from cosmos25.data.clip import Bucket, Clip, View
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.shots import DAMAGED, Shots
from cosmos25.data.frames.video import SEGMENT_SLACK, Facts, frame_times, probe, too_short
from cosmos25.data.keys import RECIPE_VERSION, content_key
from cosmos25.data.samples import WHOLE_VIDEO, ClipError, ImageSequence, Media, Sample, Segment, Tile
from cosmos25.errors import InputError

SAME_RATE = 0.01  # 29.97 and 30 frames a second are one rate.
RATE_SPREAD = 0.1  # A robot's clock wanders from one episode to the next.


class Inspected(NamedTuple):
    digest: str
    facts: Facts


def media_of(samples: Iterable[Sample], fps: float | None) -> list[Media]:
    """Each file once. Images that state no rate are set to play at `fps`."""
    media = list(dict.fromkeys(tile.media for sample in samples for tile in sample.videos))
    for each in media:
        if isinstance(each, ImageSequence) and not each.fps:
            each.fps = float(fps or TRAINED_FPS)
    return media


def own_rate(sample: Sample, facts: Facts) -> float:
    """The rate that the dataset states, or else the video's mean rate."""
    if sample.fps:
        return sample.fps
    return float(f"{(facts.frame_count - 1) / facts.last_seconds:.4g}") if facts.last_seconds else 0.0


def choose_frame_skip(rates: Sequence[float], asked: float | None, notes: list[str]) -> tuple[float, int]:
    """For clips with actions: their rate, and how many of the dataset's frames each step advances."""
    rate = statistics.median_low(rates)
    if asked and asked > rate * (1 + SAME_RATE):
        raise InputError(
            f"--fps {asked:g} is above the dataset's own {rate:g}, and actions cannot be split: drop it, or lower it"
        )
    skip = round(rate / (asked or rate))
    if asked and not math.isclose(asked, rate / skip, rel_tol=SAME_RATE):
        notes.append(
            f"--fps {asked:g} is rounded to {rate / skip:g}: with actions, only whole frames of the dataset's"
            f" {rate:g} a second can be skipped"
        )
    return rate / skip, skip


def choose_bucket(
    buckets: Sequence[Bucket], size: tuple[float, float], available: int, fps: float, *, is_still: bool
) -> Bucket:
    """The nearest aspect, then the longest length that the video fills, then the largest size not enlarged."""
    height, width = size
    if is_still:
        buckets = [bucket._replace(num_frames=1) for bucket in buckets]

    def distance(bucket: Bucket) -> float:
        return abs(math.log(bucket.width * height / (bucket.height * width)))

    nearest = min(map(distance, buckets))
    same_aspect = [bucket for bucket in buckets if distance(bucket) < nearest + 1e-9]
    filled = [bucket for bucket in same_aspect if bucket.num_frames <= available]
    if not filled:
        raise ClipError(too_short(available, min(bucket.num_frames for bucket in same_aspect), fps))

    def preference(bucket: Bucket) -> tuple[int, bool, int]:
        fits = bucket.height <= height and bucket.width <= width
        return bucket.num_frames, fits, bucket.height * bucket.width * (1 if fits else -1)

    return max(sorted(filled), key=preference)


def window_starts(available: int, num_frames: int, stride: int | None, max_windows: int | None) -> range:
    """The first frame of each window. Without a stride they lie end to end."""
    return range(0, available - num_frames + 1, stride or num_frames)[:max_windows]


@dataclass
class Cutter:
    files: Mapping[Media, Inspected]
    buckets: Sequence[Bucket]
    fps: float
    max_windows: int | None
    window_stride: int | None
    frame_skip: int | None = None  # None takes frames by time.
    stretch: bool = False
    _times: dict[Media, np.ndarray] = field(default_factory=dict)

    def views_of(self, sample: Sample) -> tuple[View, ...]:
        """Each camera's part of the sample. A ClipError says why they do not fit their files, or the actions."""
        counts_frames = any([self.frame_skip, sample.per_frame, sample.tiles[1:], sample.caption_mask is not None])
        views = tuple(self._view(tile, counts_frames) for tile in sample.cameras)
        if self.frame_skip:
            self._check_actions(sample, views)
        return views

    def clips_of(self, sample: Sample, views: tuple[View, ...], stretch: Segment) -> list[Clip]:
        """The windows of one stretch, in the first camera's time. A ClipError says that it is too short."""
        files = [self.files[view.media] for view in views]
        views = (views[0]._replace(segment=stretch), *views[1:])
        facts = files[0].facts
        available = self.available(views)
        # Tiles are stretched into any bucket, so they go to the one that suits a grid of them.
        columns = math.ceil(math.sqrt(len(views)))
        size = (facts.height * math.ceil(len(views) / columns), facts.width * columns)
        bucket = choose_bucket(self.buckets, size, available, self.fps, is_still=facts.is_still)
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
        skip = self.frame_skip or 1
        firsts = [first * skip for first in window_starts(available, bucket.num_frames, stride, self.max_windows)]
        if "rewards" in sample.robot and not self.max_windows:  # An episode's end is where its success is.
            firsts.append(len(_shared_frames(views)) - 1 - (bucket.num_frames - 1) * skip)
        shared = _shared_frames(views) if self.frame_skip else range(0)
        for first in dict.fromkeys(firsts):
            start, frames = stretch.start + first / self.fps, None
            if self.frame_skip:
                frames = shared[first::skip][: bucket.num_frames]
                start = float(views[0].times[frames[0]])
            key = content_key(RECIPE_VERSION, digests[0], stretch, start, bucket, self.fps, *marks)
            content = content_key(digests, round(start, 2), round(bucket.num_frames / self.fps, 2))
            clips.append(Clip(sample, bucket, self.fps, start, key, views, frames, is_stretched, content).captioned())
        return clips

    def with_aligned_videos(self, clip: Clip) -> Clip:
        """They follow the clip frame for frame, whatever rate their files state."""
        aligned = {}
        for tile in clip.sample.aligned_videos:
            view = self._view(tile, counts_frames=True)
            view = view._replace(times=clip.cut(view.times, tile.name))
            key = content_key(
                RECIPE_VERSION, self.files[tile.media].digest, list(view.times), clip.bucket, clip.stretch
            )
            aligned[tile.name] = replace(clip, pixels_key=key, views=(view,), frames=range(len(view.times)))
        return replace(clip, aligned=aligned) if aligned else clip

    def available(self, views: tuple[View, ...]) -> int:
        """How many frames the stretch gives before any camera ends."""
        lead, *others = views
        if self.frame_skip:
            return len(_shared_frames(views)[:: self.frame_skip])
        facts = self.files[lead.media].facts
        ends = [lead.times[0] + view.times[-1] - view.times[0] + facts.last_duration for view in others]
        return facts.frames_at(self.fps, lead.segment._replace(end=min([lead.segment.end, *ends])))

    def _view(self, tile: Tile, counts_frames: bool) -> View:
        facts = self.files[tile.media].facts
        start, end = tile.segment
        if not facts.is_still and facts.seconds_in() - start < SEGMENT_SLACK < start:
            raise ClipError(f"it starts at {start:g} s, at or past the file's end ({facts.seconds_in():g} s)")
        view = View(tile.media, tile.segment, facts.width / facts.height)
        is_episode = tile.name and tile.segment != WHOLE_VIDEO
        if not counts_frames and not is_episode:
            return view
        if tile.media not in self._times:
            even = np.linspace(0, facts.last_seconds, facts.frame_count)
            self._times[tile.media] = even if facts.is_even else np.array(frame_times(tile.media))
        times = self._times[tile.media]
        if is_episode:
            view = view._replace(segment=Segment(*(_on_a_frame(each, times, facts) for each in tile.segment)))
        inside = view._replace(times=times).frames_in_segment()
        if not inside:
            raise ClipError(f"it has no frame from {start:g} to {end:g} s")
        return view._replace(times=times[inside.start : inside.stop], file_times=times)

    def _check_actions(self, sample: Sample, views: tuple[View, ...]) -> None:
        facts = self.files[sample.media].facts
        if facts.is_still:
            raise ClipError("it is a still image, which no action can follow")
        rate, usual = own_rate(sample, facts), self.fps * (self.frame_skip or 1)
        if not math.isclose(rate, usual, rel_tol=RATE_SPREAD):
            raise ClipError(f"it has {rate:g} frames a second where most have {usual:g}, so its actions mean otherwise")
        for view, (kind, (rows, _)) in product(views, sample.robot.items()):
            count = len(view.times)
            if kind != "states" and len(rows) not in (count, count - 1):
                raise ClipError(f"it has {count} frames but {len(rows)} {kind}, not {count - 1} or {count}")


def _on_a_frame(seconds: float, times: np.ndarray, facts: Facts) -> float:
    """The stated ends of episodes in one file drift from their frames. As LeRobot does, take the nearest."""
    for nearest in times[np.searchsorted(times, seconds - facts.last_duration / 2) :][:1]:
        if SEGMENT_SLACK / 2 < abs(nearest - seconds) <= facts.last_duration / 2:
            return float(nearest)
    return seconds


def _shared_frames(views: tuple[View, ...]) -> range:
    """Those of the first camera's stretch that every camera has."""
    inside = views[0].frames_in_segment()
    return range(inside.start, min(inside.stop, *(len(view.times) for view in views)))


class Dropped(NamedTuple):
    source: str
    start: float
    end: float
    cause: str


@dataclass(frozen=True)
class ShotCutter:
    cutter: Cutter
    shots: Mapping[Media, Shots]
    split_scenes: bool
    drop_static: bool

    def clips_of(self, sample: Sample, dropped: list[Dropped]) -> list[Clip]:
        """What is left out goes into `dropped`. A ClipError says why nothing is left."""
        views = self.cutter.views_of(sample)
        whole = views[0].segment
        if any(view.media not in self.shots for view in views):
            return self.cutter.clips_of(sample, views, whole)
        cuts, dead = self._shots_of(views)
        file_end = self.cutter.files[sample.media].facts.seconds_in()
        left_out = []

        def drop(start: float, end: float, cause: str) -> None:
            start, end = max(start, whole.start), min(end, whole.end, file_end)
            if end - start > SEGMENT_SLACK:
                left_out.append(Dropped(sample.source, start, end, cause))

        for span in dead:
            drop(*span)
        clips = []
        shots = _without(whole, cuts)
        for number, shot in enumerate(shots, start=1):
            named = replace(sample, source=f"{sample.source}#shot_{number}") if len(shots) > 1 else sample
            windows = []
            for stretch in _without(shot, ((start, end) for start, end, _ in dead)):
                try:
                    windows += self.cutter.clips_of(named, views, stretch)
                except ClipError:
                    if stretch == whole:
                        raise
                    drop(*stretch, "too short for a clip")
            clips += windows[: self.cutter.max_windows]
        dropped += sorted(left_out)
        if not clips:
            raise ClipError(f"each stretch of it is {' or '.join(sorted({each.cause for each in left_out}))}")
        return clips

    def _shots_of(self, views: tuple[View, ...]) -> Shots:
        """In the first camera's time: a cut in any camera, and what is dead in all."""
        lead, *others = views
        cuts, dead = self.shots[lead.media]
        for view in others:
            shift = lead.segment.start - view.segment.start
            other = self.shots[view.media]
            cuts = cuts + [(end + shift, start + shift) for end, start in other.cuts]
            overlaps = ((max(a, c + shift), min(b, d + shift), why) for a, b, why in dead for c, d, _ in other.dead)
            dead = [span for span in overlaps if span[0] < span[1]]
        dead = [span for span in dead if self.drop_static or span[2] == DAMAGED]
        return Shots(cuts if self.split_scenes else [], dead)


def _without(segment: Segment, gaps: Iterable[tuple[float, float]]) -> list[Segment]:
    """The pieces of a segment that the gaps leave. A gap of no length still parts it."""
    pieces, start = [], segment.start
    for gap_start, gap_end in sorted(gaps):
        if gap_end > start + SEGMENT_SLACK and gap_start < segment.end - SEGMENT_SLACK:
            if gap_start > start + SEGMENT_SLACK:
                pieces.append(Segment(start, gap_start))
            start = gap_end
    return [*pieces, Segment(start, segment.end)] if start < segment.end - SEGMENT_SLACK else pieces


def whole_clip(
    sample: Sample, height: int, width: int, fps: float, frame_skip: int | None, stretch: bool, most_frames: int | None
) -> Clip:
    """A sample as training saw it, from its first frame on. Without a `frame_skip`, frames go by time."""
    files = {media: Inspected("", probe(media)) for media in media_of([sample], fps)}
    if frame_skip:
        fps = own_rate(sample, files[sample.media].facts) / frame_skip
    cutter = Cutter(files, [], fps, 1, None, frame_skip, stretch)
    views = cutter.views_of(sample)
    length = max(2, cutter.available(views))  # One frame is too short, unless it is a still.
    cutter.buckets = [Bucket(min(length, most_frames or length), height, width)]
    return cutter.with_aligned_videos(*cutter.clips_of(sample, views, views[0].segment))
