"""The frame rate of a cache's clips."""

import math
import statistics
from collections.abc import Collection

import numpy as np

from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.video import VideoInfo, frame_times
from cosmos25.data.samples import Media
from cosmos25.errors import InputError

SAME_RATE = 0.01  # 29.97 and 30 frames a second are one rate.


def rate_of(media: Media, info: VideoInfo) -> float:
    """The rate at which it shows new frames. A still picture is never too slow."""
    if not info.last_seconds:
        return math.inf
    rate = (info.frame_count - 1) / info.last_seconds
    if not info.is_even and rate < TRAINED_FPS:  # A pause in the recording lowers the mean.
        rate = 1 / float(np.median(np.diff(np.unique(frame_times(media)))))
    return round(rate) if math.isclose(rate, round(rate), rel_tol=SAME_RATE) else float(f"{rate:.4g}")


def is_slower(rate: float, fps: float) -> bool:
    return rate * (1 + SAME_RATE) < fps


def choose_fps(rates: Collection[float]) -> float:
    """The model's own, or the slowest video's. One that is far slower than most does not drag the others down."""
    capped = [min(rate, TRAINED_FPS) for rate in rates if rate < math.inf]
    if not capped:
        return TRAINED_FPS
    usual = statistics.median_high(capped)
    return min(rate for rate in capped if rate >= usual / 2)


def frame_skip(rate: float, asked: float | None, warnings: list[str]) -> int:
    """For clips with actions: how many of the dataset's frames each step advances."""
    if not asked:
        return 1
    if is_slower(rate, asked):
        raise InputError(
            f"--fps {asked:g} is above the dataset's own {rate:g}, and actions cannot be split: drop it, or lower it"
        )
    skip = round(rate / asked)
    if not math.isclose(asked, rate / skip, rel_tol=SAME_RATE):
        warnings.append(
            f"--fps {asked:g} is rounded to {rate / skip:g}: with actions, only whole frames of the dataset's"
            f" {rate:g} a second can be skipped"
        )
    return skip
