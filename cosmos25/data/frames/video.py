"""Decode clips from videos and still images. Memory follows the clip taken, not the file."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cosmos25.data.frames.decoding import ImageDecoder, Timed, VideoDecoder, catch_decoding_errors, open_decoder
from cosmos25.data.samples import WHOLE_VIDEO, ClipError, Media, Segment

# Far below any container's clock, far above the rounding of a float.
EPSILON = 1e-7
# A segment's ends are sums of floats, and Matroska rounds timestamps to a millisecond.
SEGMENT_SLACK = 0.002
SEEK_THRESHOLD_SECONDS = 2.0


class VideoInfo(NamedTuple):
    """The size of a file's pictures as shown, and the time of its last frame from its first."""

    height: float
    width: float
    last_seconds: float = 0.0
    last_duration: float = 0.0
    is_still: bool = False
    frame_count: int = 1
    is_even: bool = True  # Its frames are evenly spaced.
    is_filtered: bool = False  # deinterlaced, or laid on white
    digest: str = ""  # of the file's content, once that has been hashed

    def frames_at(self, fps: float, segment: Segment = WHOLE_VIDEO) -> int:
        """How many frames the file, or a segment of it, gives at `fps`."""
        last = min(self.last_seconds, segment.end - self.last_duration)
        return count_ticks(last - segment.start, self.last_duration, fps)

    def seconds_in(self, segment: Segment = WHOLE_VIDEO) -> float:
        end = min(segment.end, self.last_seconds + self.last_duration)
        return max(0.0, end - segment.start)


def probe(media: Media) -> VideoInfo:
    """Measure a file from its first frame and the timestamps of all its packets. The header is not believed."""
    with open_decoder(media) as decoder:
        if decoder.is_still:
            return VideoInfo(*decoder.shown_size(), is_still=True)
        times, last_duration = decoder.scan()
        even_times = np.linspace(0, times[-1], len(times))
        return VideoInfo(
            *decoder.shown_size(),
            last_seconds=times[-1],
            last_duration=last_duration,
            frame_count=len(times),
            is_even=np.allclose(times, even_times, rtol=0, atol=SEGMENT_SLACK / 2),
            is_filtered=decoder.is_filtered,
        )


def frame_times(media: Media) -> list[float]:
    """The time of each frame, in seconds from the first, found without decoding."""
    with open_decoder(media) as decoder:
        return decoder.scan()[0]


def evenly_spaced(num_frames: int, count: int) -> list[int]:
    """The indices of `count` frames, from the first to the last."""
    return np.linspace(0, num_frames - 1, count).round().astype(int).tolist()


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
            self.earlier = self.later
            passed = self.later.seconds
            self.later = next((timed for timed in self.frames if timed.seconds > passed), None)
        earlier = _if_between(self.earlier, after, before)
        later = _if_between(self.later, after, before)
        if not earlier:
            return later
        if later:
            middle = (earlier.seconds + later.seconds) / 2
            return earlier if tick <= middle + EPSILON else later
        has_more = self.later is not None and tick < before
        is_on_show = count_ticks(earlier.seconds - tick, earlier.duration, fps) > 0
        return earlier if has_more or is_on_show else None


def _if_between(timed: Timed | None, after: float, before: float) -> Timed | None:
    return timed if timed and after < timed.seconds < before else None


class ClipReader:
    """Reads clips from one file. Asked in order of time, it decodes the file once, however the clips overlap."""

    def __init__(self, media: Media, height: int, width: int, *, resize: bool = False) -> None:
        self.media = media
        self.size = (height, width)
        self.resize = resize
        self._exit_stack = ExitStack()
        self._decoder: VideoDecoder | ImageDecoder | None = None
        self._picker = FramePicker([])
        self._position = math.inf
        self._seek_threshold = SEEK_THRESHOLD_SECONDS
        self._last_clip: dict[tuple[float, Segment], np.ndarray] = {}

    def read(self, ticks: np.ndarray, fps: float, segment: Segment = WHOLE_VIDEO) -> np.ndarray:
        """uint8 [ticks, height, width, 3]: for each tick, in seconds, the nearest frame inside `segment`."""
        was_open = self._decoder is not None
        try:
            with catch_decoding_errors():
                return self._read(ticks, fps, segment)
        except ClipError:
            self.close()
            if not was_open:
                raise
        return self.read(ticks, fps, segment)  # The damage may lie only on the way to this clip.

    def close(self) -> None:
        self._exit_stack.close()
        self._decoder = None
        self._picker = FramePicker([])
        self._position = math.inf

    def _read(self, ticks: np.ndarray, fps: float, segment: Segment) -> np.ndarray:
        if self._decoder is None:
            self._decoder = self._exit_stack.enter_context(open_decoder(self.media, fps=fps, threaded=True))
        decoder = self._decoder
        if decoder.is_still and len(ticks) != 1:
            raise ClipError(f"it is a still image, and {len(ticks)} frames are needed")
        clip = np.empty((len(ticks), *self.size, 3), np.uint8)
        keys = [(round(tick, 6), segment) for tick in ticks]
        for slot, tick in enumerate(ticks):
            if keys[slot] in self._last_clip:
                clip[slot] = self._last_clip[keys[slot]]
                continue
            self._move_to(decoder, tick)
            picked = self._picker.nearest(tick, fps, segment.start - SEGMENT_SLACK, segment.end - SEGMENT_SLACK)
            if picked is None:
                raise ClipError(too_short(slot, len(ticks), fps))
            clip[slot] = decoder.to_pixels(picked.frame, *self.size, resize=self.resize)
        self._last_clip = dict(zip(keys, clip, strict=True))
        return clip

    def _move_to(self, decoder: VideoDecoder | ImageDecoder, tick: float) -> None:
        if not self._position <= tick <= self._position + self._seek_threshold:
            self._picker = FramePicker(decoder.frames_from(tick))
            # A seek lands on a keyframe. Where those are far apart, decoding on is the shorter way.
            landed = self._picker.later.seconds if self._picker.later else tick
            self._seek_threshold = max(self._seek_threshold, tick - landed)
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
    resize: bool = False,
) -> np.ndarray:
    """Return uint8 [num_frames, height, width, 3], scaled to cover and cropped at the center, or else resized whole.

    `start_seconds` counts from the file's first frame. No frame outside `segment` is taken.
    """
    ticks = start_seconds + np.arange(num_frames) / fps
    with closing(ClipReader(path, height, width, resize=resize)) as reader:
        return reader.read(ticks, fps, segment)


def read_last_frames(
    path: Path, *, height: int, width: int, num_frames: int, fps: float = 16, resize: bool = False
) -> np.ndarray:
    """Like `read_clip`, but the clip ends on the file's last frame."""
    info = probe(path)
    if not info.is_still and info.frames_at(fps) < num_frames:
        raise ClipError(too_short(info.frames_at(fps), num_frames, fps))
    start = info.last_seconds - (num_frames - 1) / fps
    return read_clip(
        path, height=height, width=width, num_frames=num_frames, fps=fps, start_seconds=start, resize=resize
    )


def too_short(found: int, needed: int, fps: float) -> str:
    return f"too short: it gives {found} of the {needed} frames needed at {fps:g} fps"
