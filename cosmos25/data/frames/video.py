"""Decode clips from videos and still images. Memory follows the clip taken, not the file."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cosmos25.data.frames.decoding import Images, Timed, Video, naming_damage, open_frames
from cosmos25.data.samples import WHOLE_VIDEO, ClipError, Media, Segment

# Far below any container's clock, far above the rounding of a float.
EPSILON = 1e-7
# A segment's ends are sums of floats, and Matroska rounds timestamps to a millisecond.
SEGMENT_SLACK = 0.002
SECONDS_WORTH_A_SEEK = 2.0


class Facts(NamedTuple):
    """The size of a file's pictures as shown, and the time of its last frame from its first."""

    height: float
    width: float
    last_seconds: float = 0.0
    last_duration: float = 0.0
    is_still: bool = False
    frame_count: int = 1
    is_even: bool = True  # Its frames are evenly spaced.
    is_reworked: bool = False  # Deinterlaced, or laid on white.

    def frames_at(self, fps: float, segment: Segment = WHOLE_VIDEO) -> int:
        """How many frames the file, or a segment of it, gives at `fps`."""
        last = min(self.last_seconds, segment.end - self.last_duration)
        return count_ticks(last - segment.start, self.last_duration, fps)

    def seconds_in(self, segment: Segment = WHOLE_VIDEO) -> float:
        return max(0.0, min(segment.end, self.last_seconds + self.last_duration) - segment.start)


def probe(media: Media) -> Facts:
    """Measure a file from its first frame and the timestamps of all its packets. The header is not believed."""
    with open_frames(media) as source:
        if source.is_still:
            return Facts(*source.shown_size(), is_still=True)
        times, last_duration = source.scan()
        is_even = np.allclose(times, np.linspace(0, times[-1], len(times)), rtol=0, atol=SEGMENT_SLACK / 2)
        return Facts(*source.shown_size(), times[-1], last_duration, False, len(times), is_even, source.is_reworked)


def frame_times(media: Media) -> list[float]:
    """The time of each frame, in seconds from the first, found without decoding."""
    with open_frames(media) as source:
        return source.scan()[0]


def count_ticks(last_seconds: float, last_duration: float, fps: float) -> int:
    """How many ticks, from 0, a video fills when its last frame appears at `last_seconds`."""
    # A tick counts while the last frame is on show. The margin keeps a rounded timestamp from adding one.
    reach = last_seconds + last_duration - min(last_duration, 1 / fps) / 2
    return max(0, math.floor((reach + EPSILON) * fps) + 1)


class FramePicker:
    """Gives each tick, in rising order, its nearest frame. It reads no further than the first at or past the tick."""

    def __init__(self, frames: Iterable[Timed]) -> None:
        self.frames = iter(frames)
        self.earlier: Timed | None = None
        self.later = next(self.frames, None)

    def nearest(self, tick: float, fps: float, after: float = -math.inf, before: float = math.inf) -> Timed | None:
        """Among the frames between `after` and `before`; a tie goes to the earlier. None when they have ended."""
        while self.later is not None and self.later.seconds < tick - EPSILON:
            self.earlier, passed = self.later, self.later.seconds
            self.later = next((timed for timed in self.frames if timed.seconds > passed), None)
        earlier, later = (t if t and after < t.seconds < before else None for t in (self.earlier, self.later))
        if earlier and later:
            return earlier if tick <= (earlier.seconds + later.seconds) / 2 + EPSILON else later
        if earlier:
            goes_on = self.later is not None and tick < before
            return earlier if goes_on or count_ticks(earlier.seconds - tick, earlier.duration, fps) else None
        return later


class ClipReader:
    """Reads clips from one file. Asked in order of time, it decodes the file once, however the clips overlap."""

    def __init__(self, media: Media, height: int, width: int, *, stretch: bool = False) -> None:
        self.media, self.size, self.stretch = media, (height, width), stretch
        self._held = ExitStack()
        self._source: Video | Images | None = None
        self._picker = FramePicker([])
        self._position = math.inf
        self._seconds_worth_a_seek = SECONDS_WORTH_A_SEEK
        self._last_clip: dict[tuple[float, Segment], np.ndarray] = {}

    def read(self, ticks: np.ndarray, fps: float, segment: Segment = WHOLE_VIDEO) -> np.ndarray:
        """uint8 [ticks, height, width, 3]: for each tick, in seconds, the nearest frame inside `segment`."""
        was_open = self._source is not None
        try:
            with naming_damage():
                return self._read(ticks, fps, segment)
        except ClipError:
            self.close()
            if not was_open:
                raise
        return self.read(ticks, fps, segment)  # The damage may lie only on the way to this clip.

    def close(self) -> None:
        self._held.close()
        self._source, self._picker, self._position = None, FramePicker([]), math.inf

    def _read(self, ticks: np.ndarray, fps: float, segment: Segment) -> np.ndarray:
        if self._source is None:
            self._source = self._held.enter_context(open_frames(self.media, fps=fps, threaded=True))
        source = self._source
        if source.is_still and len(ticks) != 1:
            raise ClipError(f"it is a still image, and {len(ticks)} frames are needed")
        clip = np.empty((len(ticks), *self.size, 3), np.uint8)
        keys = [(round(tick, 6), segment) for tick in ticks]
        for slot, tick in enumerate(ticks):
            if keys[slot] in self._last_clip:
                clip[slot] = self._last_clip[keys[slot]]
                continue
            self._move_to(source, tick)
            picked = self._picker.nearest(tick, fps, segment.start - SEGMENT_SLACK, segment.end - SEGMENT_SLACK)
            if picked is None:
                raise ClipError(too_short(slot, len(ticks), fps))
            clip[slot] = source.render(picked.frame, *self.size, stretch=self.stretch)
        self._last_clip = dict(zip(keys, clip, strict=True))
        return clip

    def _move_to(self, source: Video | Images, tick: float) -> None:
        if not self._position <= tick <= self._position + self._seconds_worth_a_seek:
            self._picker = FramePicker(source.frames_from(tick))
            # A seek lands on a keyframe. Where those are far apart, decoding on is the shorter way.
            landed = self._picker.later.seconds if self._picker.later else tick
            self._seconds_worth_a_seek = max(self._seconds_worth_a_seek, tick - landed)
        self._position = tick


def read_clip(
    path: Media,
    *,
    height: int,
    width: int,
    num_frames: int,
    fps: float = 16,
    start_seconds: float = 0.0,
    segment: Segment = WHOLE_VIDEO,
    stretch: bool = False,
) -> np.ndarray:
    """Return uint8 [num_frames, height, width, 3], scaled to cover and cropped at the centre, or else stretched.

    `start_seconds` counts from the file's first frame. No frame outside `segment` is taken.
    """
    with closing(ClipReader(path, height, width, stretch=stretch)) as reader:
        return reader.read(start_seconds + np.arange(num_frames) / fps, fps, segment)


def read_last_frames(
    path: Path, *, height: int, width: int, num_frames: int, fps: float = 16, stretch: bool = False
) -> np.ndarray:
    """Like `read_clip`, but the clip ends on the file's last frame."""
    facts = probe(path)
    if not facts.is_still and facts.frames_at(fps) < num_frames:
        raise ClipError(too_short(facts.frames_at(fps), num_frames, fps))
    start = facts.last_seconds - (num_frames - 1) / fps
    return read_clip(
        path, height=height, width=width, num_frames=num_frames, fps=fps, start_seconds=start, stretch=stretch
    )


def too_short(found: int, needed: int, fps: float) -> str:
    return f"too short: it gives {found} of the {needed} frames needed at {fps:g} fps"
