"""Find a video's cuts, and its black and frozen stretches, in one small decode."""

import math
from collections import deque
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
import pandas as pd
from PIL import Image

from cosmos25.data.frames.decoding import Images, Video, open_frames
from cosmos25.data.frames.video import SEGMENT_SLACK
from cosmos25.data.samples import Media

# Each pixel of so small a picture is the mean of many, which leaves out noise.
HEIGHT, WIDTH = 36, 64
CUT_SCORE = 0.4  # How far a difference must rise above that of the motion around it.
MOTION_FRAMES, MOTION_MARGIN = 13, 1.25
FLASH_SECONDS, FLASH_FRAMES = 0.25, 3  # A flash is no longer than either.
FLASH_LEFT = 0.7  # It leaves less than this share of the difference that it made.
NOISE_LEVEL = 4  # of 255
BLACK_LEVEL = 24  # of 255
STILL_CHANGE = 12  # of 255
FROZEN_SECONDS = 1.0
# A gap between two timestamps is a cut when it is longer than both of these.
JUMP_SECONDS, JUMP_FRAMES = 0.5, 4
BLACK, FROZEN, DAMAGED = "black", "frozen", "damaged"


class Shots(NamedTuple):
    cuts: list[tuple[float, float]]  # Where one shot ends and the next begins. What lies between belongs to neither.
    dead: list[tuple[float, float, str]]  # From, to, and why.


class _Seen(NamedTuple):
    seconds: float
    state: int | str  # BLACK, DAMAGED, or a number that stays the same for as long as the picture does.


def is_black(picture: np.ndarray) -> bool:
    return bool(picture.max() <= BLACK_LEVEL)


def has_changed(picture: np.ndarray, since: np.ndarray) -> bool:
    """Anywhere. FFmpeg's freezedetect takes the mean, in which a small, slow arm before a fixed camera is lost."""
    return bool(np.abs(picture.astype(np.int16) - since).max() > STILL_CHANGE)


def look_of(clip: np.ndarray) -> str:
    """BLACK if most of a clip is, FROZEN if nothing moves in it, and otherwise empty."""
    picked = clip[np.linspace(0, len(clip) - 1, min(len(clip), 9)).round().astype(int)]
    pictures = [np.asarray(Image.fromarray(frame).resize((WIDTH, HEIGHT), Image.Resampling.BOX)) for frame in picked]
    if 2 * sum(map(is_black, pictures)) > len(pictures):
        return BLACK
    is_frozen = len(clip) > 1 and not any(has_changed(picture, pictures[0]) for picture in pictures)
    return FROZEN if is_frozen else ""


def find_shots(media: Media) -> Shots:
    with open_frames(media, threaded=True, hurried=True) as source:
        seen, steps = _watch(source)
        times, _ = source.scan()
        restarts = list(source.restarts)
    usual = float(np.median(np.diff(times))) if len(times) > 1 else 0.0

    def after(frame: _Seen) -> float:
        """The time of the next frame, which a hurried decode may have passed over."""
        following = np.searchsorted(timeline, frame.seconds + SEGMENT_SLACK / 2)
        return min(float(timeline[following]), frame.seconds + JUMP_FRAMES * usual)

    timeline = np.array([*times, math.inf])
    # The upper quartile is not raised by a few cuts nearby, nor lowered by repeated frames. It skips infinities.
    motion = pd.Series(steps).rolling(MOTION_FRAMES, min_periods=1, center=True).quantile(0.75)
    firsts = np.flatnonzero(steps > CUT_SCORE + MOTION_MARGIN * motion)
    cuts = [(after(seen[first - 1]), seen[first].seconds) for first in firsts]
    jumps = np.flatnonzero(np.diff(times) > max(JUMP_SECONDS, JUMP_FRAMES * usual))
    cuts += [(times[jump] + usual, times[jump + 1]) for jump in jumps] + [(restart, restart) for restart in restarts]

    edges = {0, *firsts, len(seen)}
    dead, first = [], 0
    for state, run in groupby(seen, key=lambda frame: frame.state):
        last = first + len(list(run))
        end = seen[last].seconds if last < len(seen) else math.inf
        is_whole_shot = first in edges and last in edges
        is_long = seen[last - 1].seconds + usual - seen[first].seconds >= FROZEN_SECONDS - SEGMENT_SLACK
        if isinstance(state, str):
            dead.append((after(seen[first - 1]) if first else 0.0, end, state))
        elif last - first > 1 and (is_long or is_whole_shot):
            dead.append((seen[first].seconds, end, FROZEN))
        first = last
    return Shots(sorted(cuts), dead)


def _watch(source: Video | Images) -> tuple[list[_Seen], list[float]]:
    """Each frame, and its difference from the one before, without that of flashes."""
    seen: list[_Seen] = []
    steps: list[float] = []
    recent: deque[np.ndarray] = deque(maxlen=FLASH_FRAMES + 1)
    still, seconds, changes = None, 0.0, 0
    try:
        for seconds, _, frame in source.frames_from(0, allow_damage=True):
            picture = source.render(frame, HEIGHT, WIDTH, stretch=True)
            if still is None or has_changed(picture, still):
                still, changes = picture, changes + 1
            coarse = np.array(Image.fromarray(picture).reduce(2).split(), np.float32)  # Motion changes it less.
            steps.append(_difference(recent[0], coarse) if recent else 0.0)
            for back in range(2, len(recent) + 1):
                if steps[-1] < CUT_SCORE / 4 or seconds - seen[1 - back].seconds > FLASH_SECONDS:
                    break  # No flash ends here.
                across = _difference(recent[back - 1], coarse)
                # Where the picture has come back, what differs is the motion of these frames, which they share.
                steps[-back:] = [
                    across / back if across < FLASH_LEFT * min(step, 1) else step for step in steps[-back:]
                ]
            recent.appendleft(coarse)
            seen.append(_Seen(seconds, BLACK if is_black(picture) else changes))
    except av.FFmpegError:  # What came before the damage is still of use.
        seen.append(_Seen(seconds, DAMAGED))
    return seen, steps


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    """0 for the same picture at any brightness, and about 1 for unrelated ones. Both are [3, height, width]."""
    blanks = _is_blank(one), _is_blank(other)
    colour_shift = (one - other).mean(axis=(1, 2)) / 64
    if all(blanks):
        return float(np.abs(colour_shift).mean())
    if any(blanks):  # However slow a fade is, there is one frame at which the picture is gone.
        return math.inf
    first, second = map(_pattern, _without_bars(one, other))
    return float(np.abs(first - second).mean() + colour_shift.std())


def _pattern(picture: np.ndarray) -> np.ndarray:
    """Without its brightness, tint and contrast. The floor keeps a speck on a plain ground from counting as much."""
    centred = picture - picture.mean(axis=(1, 2), keepdims=True)
    deviations = np.abs(centred)
    return centred / max(deviations.mean(), deviations.max() / 20, 1)


def _is_blank(picture: np.ndarray) -> bool:
    """Of one colour, but for noise. The codec leaves more of that in a bright picture."""
    inner = _without_bars(picture)
    return bool(np.ptp(inner, axis=(2, 3)).max() <= NOISE_LEVEL + inner.max() / 32)


def _without_bars(*pictures: np.ndarray) -> np.ndarray:
    stack = np.array(pictures)
    bar_level = min(stack[0, 0, 0, 0], BLACK_LEVEL)
    light = np.abs(stack - bar_level).max(axis=(0, 1))
    is_lit = light > NOISE_LEVEL + light.max() / 20
    return stack[..., _between_bars(is_lit.any(axis=1)), _between_bars(is_lit.any(axis=0))]


def _between_bars(is_lit: np.ndarray) -> slice:
    """Two more lines go, into which a bar's edge has bled. The middle stays, or a small light would fill the view."""
    widths = np.argmax([is_lit, is_lit[::-1]], axis=1) + 2
    start, end = np.minimum(widths, 3 * len(is_lit) // 8)
    return slice(start, -end)
