"""Find a video's cuts, and its black and frozen segments, in one small decode."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
import pandas as pd
from PIL import Image

from cosmos25.data.frames.decoding import ImageDecoder, Timed, VideoDecoder, open_decoder
from cosmos25.data.frames.video import SEGMENT_SLACK, evenly_spaced
from cosmos25.data.samples import Media

# Each pixel of so small a picture is the mean of many, which leaves out noise.
HEIGHT, WIDTH = 36, 64
CUT_SCORE = 0.4  # How far a difference must rise above that of the motion around it.
MOTION_FRAMES = 13
MOTION_MARGIN = 1.25
# A flash is no longer than either of these.
FLASH_SECONDS = 0.25
FLASH_FRAMES = 3
FLASH_LEFT = 0.7  # It leaves less than this share of the difference that it made.
NOISE_LEVEL = 4  # of 255
BLACK_LEVEL = 24  # of 255
STILL_CHANGE = 12  # of 255
FROZEN_SECONDS = 1.0
# A gap between two timestamps is a cut when it is longer than both of these.
JUMP_SECONDS = 0.5
JUMP_FRAMES = 4
BLACK = "black"
FROZEN = "frozen"
DAMAGED = "damaged"


class Shots(NamedTuple):
    cuts: list[tuple[float, float]]  # Where one shot ends and the next begins. What lies between belongs to neither.
    static: list[tuple[float, float, str]]  # from, to, and which of the three kinds


class _FrameState(NamedTuple):
    seconds: float
    state: int | str  # BLACK, DAMAGED, or a number that stays the same for as long as the picture does


class _Timeline:
    """The times of all frames, of which a fast decode passes over some."""

    def __init__(self, times: list[float]) -> None:
        self.times = np.array([*times, math.inf])
        self.gaps = np.diff(times)
        self.usual_gap = float(np.median(self.gaps)) if len(times) > 1 else 0.0

    def end_of(self, frame: _FrameState) -> float:
        following = np.searchsorted(self.times, frame.seconds + SEGMENT_SLACK / 2)
        return min(float(self.times[following]), frame.seconds + JUMP_FRAMES * self.usual_gap)

    def jumps(self) -> Iterator[tuple[float, float]]:
        limit = max(JUMP_SECONDS, JUMP_FRAMES * self.usual_gap)
        for index in np.flatnonzero(self.gaps > limit):
            before, after = self.times[index : index + 2].tolist()
            yield before + self.usual_gap, after


def static_kind(clip: np.ndarray) -> str:
    """BLACK if most of a clip is, FROZEN if nothing moves in it, and otherwise empty."""
    frames = clip[evenly_spaced(len(clip), min(len(clip), 9))]
    images = map(Image.fromarray, frames)
    pictures = [np.asarray(image.resize((WIDTH, HEIGHT), Image.Resampling.BOX)) for image in images]
    if 2 * sum(map(_is_black, pictures)) > len(pictures):
        return BLACK
    moves = any(_has_changed(picture, pictures[0]) for picture in pictures)
    return FROZEN if len(clip) > 1 and not moves else ""


def find_shots(media: Media) -> Shots:
    with open_decoder(media, threaded=True, fast_decode=True) as decoder:
        frames, differences = _compare_frames(decoder)
        timeline = _Timeline(decoder.scan()[0])
        cuts = [(restart, restart) for restart in decoder.restarts]
    # The upper quartile is not raised by a few cuts nearby, nor lowered by repeated frames. It skips infinities.
    windows = pd.Series(differences).rolling(MOTION_FRAMES, min_periods=1, center=True)
    motion = windows.quantile(0.75)
    shot_starts = np.flatnonzero(differences > CUT_SCORE + MOTION_MARGIN * motion)
    cuts += [(timeline.end_of(frames[start - 1]), frames[start].seconds) for start in shot_starts]
    cuts += timeline.jumps()
    static = _static_segments(frames, {0, *shot_starts, len(frames)}, timeline)
    return Shots(sorted(cuts), list(static))


def _static_segments(
    frames: list[_FrameState], shot_edges: set[int], timeline: _Timeline
) -> Iterator[tuple[float, float, str]]:
    first = 0
    for state, run in groupby(frames, key=lambda frame: frame.state):
        stop = first + len(list(run))
        end = frames[stop].seconds if stop < len(frames) else math.inf
        seconds = frames[stop - 1].seconds + timeline.usual_gap - frames[first].seconds
        is_long = seconds >= FROZEN_SECONDS - SEGMENT_SLACK
        fills_shot = first in shot_edges and stop in shot_edges
        if isinstance(state, str):
            start = timeline.end_of(frames[first - 1]) if first else 0.0
            yield start, end, state
        elif stop - first > 1 and (is_long or fills_shot):
            yield frames[first].seconds, end, FROZEN
        first = stop


def _compare_frames(decoder: VideoDecoder | ImageDecoder) -> tuple[list[_FrameState], list[float]]:
    """Each frame, and its difference from the one before, without that of flashes."""
    frames: list[_FrameState] = []
    differences: list[float] = []
    recent: deque[np.ndarray] = deque(maxlen=FLASH_FRAMES + 1)
    last_changed = None
    changes = 0
    seconds = 0.0
    decoded: Iterator[Timed] = decoder.frames_from(0, allow_damage=True)
    try:
        for timed in decoded:
            seconds = timed.seconds
            picture = decoder.to_pixels(timed.frame, HEIGHT, WIDTH, resize=True)
            if last_changed is None or _has_changed(picture, last_changed):
                last_changed = picture
                changes += 1
            coarse = np.array(Image.fromarray(picture).reduce(2).split(), np.float32)  # Motion changes it less.
            differences.append(_difference(recent[0], coarse) if recent else 0.0)
            for back in range(2, len(recent) + 1):
                if differences[-1] < CUT_SCORE / 4 or seconds - frames[1 - back].seconds > FLASH_SECONDS:
                    break  # No flash ends here.
                across = _difference(recent[back - 1], coarse)
                # Where the picture has come back, what differs is the motion of these frames, which they share.
                for index in range(-back, 0):
                    if across < FLASH_LEFT * min(differences[index], 1):
                        differences[index] = across / back
            recent.appendleft(coarse)
            frames.append(_FrameState(seconds, BLACK if _is_black(picture) else changes))
    except av.FFmpegError:  # What came before the damage is still of use.
        frames.append(_FrameState(seconds, DAMAGED))
    return frames, differences


def _is_black(picture: np.ndarray) -> bool:
    return bool(picture.max() <= BLACK_LEVEL)


def _has_changed(picture: np.ndarray, since: np.ndarray) -> bool:
    """Anywhere. FFmpeg's freezedetect takes the mean, in which a small, slow arm before a fixed camera is lost."""
    change = np.abs(picture.astype(np.int16) - since)
    return bool(change.max() > STILL_CHANGE)


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    """0 for the same picture at any brightness, and about 1 for unrelated ones. Both are [3, height, width]."""
    blanks = _is_blank(one), _is_blank(other)
    color_shift = (one - other).mean(axis=(1, 2)) / 64
    if all(blanks):
        return float(np.abs(color_shift).mean())
    if any(blanks):  # However slow a fade is, there is one frame at which the picture is gone.
        return math.inf
    first, second = map(_pattern, _without_bars(one, other))
    return float(np.abs(first - second).mean() + color_shift.std())


def _pattern(picture: np.ndarray) -> np.ndarray:
    """Without its brightness, tint and contrast. The floor keeps a speck on a plain ground from counting as much."""
    centered = picture - picture.mean(axis=(1, 2), keepdims=True)
    deviations = np.abs(centered)
    return centered / max(deviations.mean(), deviations.max() / 20, 1)


def _is_blank(picture: np.ndarray) -> bool:
    """Of one color, but for noise. The codec leaves more of that in a bright picture."""
    inner = _without_bars(picture)
    spread = np.ptp(inner, axis=(2, 3)).max()
    return bool(spread <= NOISE_LEVEL + inner.max() / 32)


def _without_bars(*pictures: np.ndarray) -> np.ndarray:
    stack = np.array(pictures)
    bar_level = min(stack[0, 0, 0, 0], BLACK_LEVEL)
    light = np.abs(stack - bar_level).max(axis=(0, 1))
    is_lit = light > NOISE_LEVEL + light.max() / 20
    rows = _between_bars(is_lit.any(axis=1))
    columns = _between_bars(is_lit.any(axis=0))
    return stack[..., rows, columns]


def _between_bars(is_lit: np.ndarray) -> slice:
    """Two more lines go, into which a bar's edge has bled. The middle stays, or a small light would fill the view."""
    widths = np.argmax([is_lit, is_lit[::-1]], axis=1) + 2
    start, end = np.minimum(widths, 3 * len(is_lit) // 8)
    return slice(start, -end)
