"""Resample frames in time: each tick of the wanted rate takes the frame nearest to it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

Frame = TypeVar("Frame")

# Far below any container's clock, far above the rounding of a float.
EPSILON = 1e-7


@dataclass(frozen=True)
class Timed(Generic[Frame]):
    seconds: float
    duration: float
    frame: Frame


def count_ticks(last_seconds: float, last_duration: float, fps: float) -> int:
    """How many ticks, from 0, a video fills when its last frame appears at `last_seconds`."""
    # A tick counts while the last frame is on show. The margin keeps a rounded timestamp from adding one.
    reach = last_seconds + last_duration - min(last_duration, 1 / fps) / 2
    return max(0, math.floor((reach + EPSILON) * fps) + 1)


class FramePicker(Generic[Frame]):
    """Answers ticks in rising order. It holds two frames, and reads no further than the first at or past a tick."""

    def __init__(self, frames: Iterable[Timed[Frame]]) -> None:
        self.frames = iter(frames)
        self.earlier: Timed[Frame] | None = None
        self.later = next(self.frames, None)

    def nearest(
        self, tick: float, fps: float, after: float = -math.inf, before: float = math.inf
    ) -> Timed[Frame] | None:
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


def pick_frames(frames: Iterable[Timed[Frame]], fps: float, start_seconds: float = 0.0) -> Iterator[Frame]:
    """Yield the frame nearest to each of `start_seconds + k / fps` until the video ends."""
    picker = FramePicker(frames)
    for tick in count():
        if (picked := picker.nearest(start_seconds + tick / fps, fps)) is None:
            return
        yield picked.frame
