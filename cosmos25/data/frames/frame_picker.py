"""Resample frames in time: each tick of the wanted rate takes the frame nearest to it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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


def pick_frames(frames: Iterable[Timed[Frame]], fps: float, start_seconds: float = 0.0) -> Iterator[Frame]:
    """Yield the frame nearest to each of `start_seconds + k / fps` until the video ends; a tie goes to the earlier.

    Holds two frames at a time, and reads no further than the frame after the last one taken.
    """
    tick = 0
    held = None
    for current in frames:
        if held is not None:
            if current.seconds <= held.seconds:
                continue
            while start_seconds + tick / fps <= (held.seconds + current.seconds) / 2 + EPSILON:
                yield held.frame
                tick += 1
        held = current
        while start_seconds + tick / fps <= held.seconds + EPSILON:
            yield held.frame
            tick += 1
    if held is not None:
        for _ in range(tick, count_ticks(held.seconds - start_seconds, held.duration, fps)):
            yield held.frame
