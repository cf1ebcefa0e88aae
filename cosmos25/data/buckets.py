"""Choose a few clip shapes that suit the footage."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cosmos25.data.clip import Bucket
from cosmos25.model.clip_shape import MAX_TOKENS_AN_AXIS, PIXELS_PER_TOKEN

# Height and width, and each also upright. NVIDIA trained on 480x832, and its own table of sizes has most of the
# others up to 16:9 and down to 192x320.
SIZES = [
    *[(640, 640), (480, 480), (256, 256), (128, 128), (64, 64)],
    *[(480, 640), (384, 512), (256, 320), (144, 192), (96, 128)],
    *[(480, 832), (384, 640), (256, 448), (192, 320), (112, 192)],
    *[(400, 960), (272, 640), (160, 384)],  # cinema
    *[(352, 1152), (224, 736), (128, 416)],  # a car's wide camera
]
LENGTHS = [49, 33, 17, 9, 5]
MINIATURE_SIZES = [(32, 32), (32, 48)]
MINIATURE_LENGTHS = [9, 5]
# NVIDIA's recipe for actions, for each camera.
ROBOT_PIXELS = 256 * 320
ROBOT_LENGTH = 13

LEAST_PICTURE = 0.75  # A bucket suits a video if it keeps this share of its picture,
MOST_ENLARGEMENT = 1.5  # and enlarges it no more than this.
FREE_ENLARGEMENT = 1.15
# Each bucket costs a compilation. One is added for a video that none suits, or for this gain over all the videos.
LEAST_GAIN = 0.03
MOST_OPTIONAL_BUCKETS = 3


class VideoShape(NamedTuple):
    num_frames: int  # that it can give in one piece
    height: float
    width: float


def picture_kept(bucket: Bucket, aspect: float) -> float:
    """The share of a picture that is left once it is cropped to the bucket."""
    ratio = bucket.width / bucket.height / aspect
    return min(ratio, 1 / ratio)


def candidate_buckets(typed: Mapping[str, int], is_miniature: bool, robot_cameras: int = 0) -> list[Bucket]:
    """`typed` has the sides that the user has fixed."""
    sizes = MINIATURE_SIZES if is_miniature else SIZES
    lengths = MINIATURE_LENGTHS if is_miniature else LENGTHS
    if robot_cameras:
        sizes = [(height, width) for height, width in sizes if height * width <= robot_cameras * ROBOT_PIXELS]
        lengths = [min(lengths[0], ROBOT_LENGTH)]
    if "num_frames" in typed:
        lengths = [typed["num_frames"]]
    upright = [(width, height) for height, width in sizes]
    fitted = dict.fromkeys(_with_typed_sides(height, width, typed) for height, width in sizes + upright)
    return [Bucket(length, *size) for size, length in itertools.product(fitted, lengths)]


def _with_typed_sides(height: int, width: int, typed: Mapping[str, int]) -> tuple[int, int]:
    scale = typed.get("height", 0) / height or typed.get("width", 0) / width or 1

    def scaled(side: int) -> int:
        tokens = round(side * scale / PIXELS_PER_TOKEN)
        return PIXELS_PER_TOKEN * min(max(tokens, 1), MAX_TOKENS_AN_AXIS)

    return typed.get("height", scaled(height)), typed.get("width", scaled(width))


def choose_buckets(
    videos: Iterable[VideoShape], candidates: Sequence[Bucket], earlier: Sequence[Bucket] = (), most: float = math.inf
) -> list[Bucket]:
    """One by one, each time the one that gains most. To `earlier` ones it adds only what a video needs."""
    lengths = sorted({bucket.num_frames for bucket in [*candidates, *earlier]})
    counts: Counter[VideoShape] = Counter()
    for video in videos:
        if filled := [length for length in lengths if length <= video.num_frames]:
            counts[video._replace(num_frames=filled[-1])] += 1
    merits = {video: _merits(video, [*candidates, *earlier]) for video in counts}

    chosen = list(earlier)
    num_optional = 0
    while len(chosen) < most:
        so_far = {video: max((merits[video].get(bucket, 0) for bucket in chosen), default=0) for video in counts}
        gains: dict[Bucket, float] = dict.fromkeys(candidates, 0)
        for video, count in counts.items():
            for bucket in merits[video].keys() & gains.keys():
                gains[bucket] += count * max(merits[video][bucket] - so_far[video], 0)

        unsuited = [video for video in counts if not so_far[video]]
        needed = [bucket for bucket in candidates if any(bucket in merits[video] for video in unsuited)]
        has_room = not earlier and num_optional < MOST_OPTIONAL_BUCKETS
        worthwhile = [bucket for bucket in candidates if has_room and gains[bucket] > LEAST_GAIN * counts.total()]
        if not (needed or worthwhile):
            break
        chosen.append(max(needed or worthwhile, key=gains.__getitem__))
        num_optional += not needed
    used = {best_bucket(chosen, video) for video in counts}
    return [bucket for bucket in chosen if bucket in used or bucket in earlier]


def best_bucket(buckets: Sequence[Bucket], video: VideoShape) -> Bucket | None:
    """None if the video is too short for all."""
    merits = _merits(video, buckets)
    return max(merits, key=merits.__getitem__, default=None)


def _merits(video: VideoShape, buckets: Sequence[Bucket]) -> dict[Bucket, float]:
    """Of those that suit the video, or that come nearest to it. 1 keeps all that any of them could."""
    kept = {bucket: picture_kept(bucket, video.width / video.height) for bucket in buckets}
    enlargement = {bucket: max(bucket.height / video.height, bucket.width / video.width) for bucket in buckets}
    suitable = [bucket for bucket in buckets if bucket.num_frames <= video.num_frames]
    if not suitable:
        return {}
    least_kept = min(LEAST_PICTURE, max(kept[bucket] for bucket in suitable))
    suitable = [bucket for bucket in suitable if kept[bucket] >= least_kept]
    most_enlargement = max(MOST_ENLARGEMENT, min(enlargement[bucket] for bucket in suitable))
    suitable = [bucket for bucket in suitable if enlargement[bucket] <= most_enlargement]

    merits = {}
    for bucket in suitable:
        detail = min(enlargement[bucket], 1) ** 2
        blur = max(enlargement[bucket] / FREE_ENLARGEMENT, 1)
        merits[bucket] = kept[bucket] ** 3 * detail * math.sqrt(bucket.num_frames) / blur**2
    best = max(merits.values())
    return {bucket: merit / best for bucket, merit in merits.items()}
