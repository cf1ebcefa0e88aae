"""Give each video a shape among those asked for, and cut it into windows."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from cosmos25.data.frames.video import Facts, too_short
from cosmos25.data.samples import ClipError, Segment
from cosmos25.errors import fail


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
            fail(f"the bucket {text!r} is not FRAMESxHEIGHTxWIDTH, such as 93x480x832")
        return cls(*map(int, sides.groups()))


def choose_bucket(facts: Facts, segment: Segment, buckets: Sequence[Bucket], fps: float) -> Bucket:
    return fill_bucket(
        buckets, (facts.height, facts.width), facts.frames_at(fps, segment), fps, is_still=facts.is_still
    )


def fill_bucket(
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
