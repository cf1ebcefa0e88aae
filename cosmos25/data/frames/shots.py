"""Find a video's cuts, and its black and frozen stretches, in one small decode."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from cosmos25.data.frames.decoding import Images, Video, filter_graph, open_frames
from cosmos25.data.frames.video import SEGMENT_SLACK
from cosmos25.data.samples import Media

# Each pixel of so small a picture is the mean of many, which leaves out noise.
HEIGHT, WIDTH = 36, 64
CUT_SCORE = 8  # FFmpeg's scdet: the sudden change between two frames, in percent.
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
    is_cut: bool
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
        seen = list(_watch(source))
        times, _ = source.scan()
        restarts = list(source.restarts)
    usual = float(np.median(np.diff(times))) if len(times) > 1 else 0.0

    def after(frame: _Seen) -> float:
        """The time of the next frame, which a hurried decode may have passed over."""
        following = np.searchsorted(timeline, frame.seconds + SEGMENT_SLACK / 2)
        return min(float(timeline[following]), frame.seconds + JUMP_FRAMES * usual)

    timeline = np.array([*times, math.inf])
    cuts = [(after(before), frame.seconds) for before, frame in pairwise(seen) if frame.is_cut]
    jumps = np.flatnonzero(np.diff(times) > max(JUMP_SECONDS, JUMP_FRAMES * usual))
    cuts += [(times[jump] + usual, times[jump + 1]) for jump in jumps] + [(restart, restart) for restart in restarts]

    dead, first = [], 0
    for state, run in groupby(seen, key=lambda frame: frame.state):
        last = first + len(list(run))
        end = seen[last].seconds if last < len(seen) else math.inf
        is_whole_shot = (first == 0 or seen[first].is_cut) and (last == len(seen) or seen[last].is_cut)
        is_long = seen[last - 1].seconds + usual - seen[first].seconds >= FROZEN_SECONDS - SEGMENT_SLACK
        if isinstance(state, str):
            dead.append((after(seen[first - 1]) if first else 0.0, end, state))
        elif last - first > 1 and (is_long or is_whole_shot):
            dead.append((seen[first].seconds, end, FROZEN))
        first = last
    return Shots(sorted(cuts), dead)


def _watch(source: Video | Images) -> Iterator[_Seen]:
    graph, still, seconds = None, None, 0.0
    changes = 0
    try:
        for number, timed in enumerate(source.frames_from(0, allow_damage=True)):
            seconds = timed.seconds
            picture = np.ascontiguousarray(source.render(timed.frame, HEIGHT, WIDTH, stretch=True))
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = number
            graph = graph or filter_graph(frame, ("scdet", f"threshold={CUT_SCORE}:sc_pass=1"))
            if still is None or has_changed(picture, still):
                still, changes = picture, changes + 1
            yield _Seen(seconds, _passes(graph, frame), BLACK if is_black(picture) else changes)
    except av.FFmpegError:  # What came before the damage is still of use.
        yield _Seen(seconds, False, DAMAGED)


def _passes(graph: av.filter.Graph, frame: av.VideoFrame) -> bool:
    """Whether a filter that selects frames lets this one through."""
    graph.push(frame)
    try:
        graph.pull()
    except BlockingIOError:
        return False
    return True
