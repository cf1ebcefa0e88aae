"""Decode clips from videos and still images. Memory follows the clip taken, not the file."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from cosmos25.data.frames import colour, stills
from cosmos25.data.frames.frame_picker import Timed, count_ticks, pick_frames
from cosmos25.data.frames.framing import Framing, check_frame_size
from cosmos25.data.samples import WHOLE_VIDEO, ClipError, EmbeddedFile, Media, Segment

__all__ = ["ClipError", "Facts", "frame_times", "open_media", "probe", "read_clip", "read_last_frames"]

# FFmpeg gets an open file, may use no protocol, and knows only containers that hold their own frames and timestamps.
# So no name is taken for a URL, and no content for a playlist.
OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,ivf,nut,yuv4mpegpipe,gif",
    "protocol_whitelist": "none",
}
# A segment's ends are sums of floats, and Matroska rounds timestamps to a millisecond.
SEGMENT_SLACK = 0.002
# Below this size, starting the decoder's threads takes longer than decoding.
THREADED_PIXELS = 256 * 256


class Facts(NamedTuple):
    """The size of a file's pictures as shown, and the time of its last frame from its first."""

    height: float
    width: float
    last_seconds: float = 0.0
    last_duration: float = 0.0
    is_still: bool = False

    def frames_at(self, fps: float, segment: Segment = WHOLE_VIDEO) -> int:
        """How many frames the file, or a segment of it, gives at `fps`."""
        last = min(self.last_seconds, segment.end - self.last_duration)
        return count_ticks(last - segment.start, self.last_duration, fps)


def probe(media: Media) -> Facts:
    """Measure a file from its first frame and the timestamps of all its packets. The header is not believed."""
    with open_media(media) as file:
        if _holds_still(file):
            image = stills.open_still(file)
            return Facts(image.height, image.width, is_still=True)
        with _open_video(file, threaded=False) as video:  # Threads would decode frames past the first.
            return Facts(*video.shown_size, *video.scan_to_last_frame())


def frame_times(media: Media) -> list[float]:
    """The time of each frame, in seconds from the first, found without decoding."""
    with open_media(media) as file:
        if _holds_still(file):
            return [0.0]
        with _open_video(file, threaded=False) as video:
            return video.scan_times()


def read_clip(
    path: Media,
    *,
    height: int,
    width: int,
    num_frames: int,
    fps: float = 16,
    start_seconds: float = 0.0,
    segment: Segment = WHOLE_VIDEO,
) -> np.ndarray:
    """Return uint8 [num_frames, height, width, 3], scaled to cover and cropped at the centre.

    `start_seconds` counts from the file's first frame. No frame outside `segment` is taken.
    """
    with open_media(path) as file:
        if _holds_still(file):
            if num_frames != 1:
                raise ClipError(f"it is a still image, and {num_frames} frames are needed")
            return stills.fit_still(stills.open_still(file), height, width)[None].copy()
        with _open_video(file, threaded=True) as video:
            frames = takewhile(lambda f: f.seconds < segment.end - SEGMENT_SLACK, video.frames_from(start_seconds))
            inside = (frame for frame in frames if frame.seconds > segment.start - SEGMENT_SLACK)
            clip = np.empty((num_frames, height, width, 3), np.uint8)
            scaler = VideoReformatter()
            count = 0
            for frame in islice(pick_frames(inside, fps, start_seconds), num_frames):
                clip[count] = colour.render(frame, scaler, video.framing, height, width)
                count += 1
    if count < num_frames:
        raise ClipError(too_short(count, num_frames, fps))
    return clip


def read_last_frames(path: Path, *, height: int, width: int, num_frames: int, fps: float = 16) -> np.ndarray:
    """Like `read_clip`, but the clip ends on the file's last frame."""
    facts = probe(path)
    if not facts.is_still and facts.frames_at(fps) < num_frames:
        raise ClipError(too_short(facts.frames_at(fps), num_frames, fps))
    start_seconds = facts.last_seconds - (num_frames - 1) / fps
    return read_clip(path, height=height, width=width, num_frames=num_frames, fps=fps, start_seconds=start_seconds)


def too_short(found: int, needed: int, fps: float) -> str:
    return f"too short: it gives {found} of the {needed} frames needed at {fps:g} fps"


@contextmanager
def open_media(media: Media) -> Iterator[BinaryIO]:
    """Open a regular file for reading; whatever goes wrong with it becomes a `ClipError`."""
    if isinstance(media, EmbeddedFile):
        yield io.BytesIO(media.data)
        return
    try:
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(media.stat().st_mode):
            raise ClipError("it is not a regular file")
        with media.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise ClipError("the file is missing") from error
    except OSError as error:
        raise ClipError(f"it cannot be read ({error.strerror})") from error


def _holds_still(file: BinaryIO) -> bool:
    head = file.read(32)
    file.seek(0)
    if not head:
        raise ClipError("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ClipError("it is a Git LFS pointer, not the video: run `git lfs pull`")
    return stills.is_still(head)


@contextmanager
def _open_video(file: BinaryIO, *, threaded: bool) -> Iterator["_Video"]:
    try:
        container = av.open(file, "r", container_options=OPEN_OPTIONS, metadata_errors="replace")
    except av.FFmpegError as error:
        raise ClipError("it is damaged, cut short, or not a video in a supported container") from error
    with container:
        try:
            yield _Video(container, threaded)
        except av.FFmpegError as error:
            raise ClipError(f"it is damaged ({error.strerror})") from error


class _Video:
    """The main video stream of an open file, decoded up to its first frame, from which all times count."""

    def __init__(self, container: av.container.InputContainer, threaded: bool) -> None:
        self.container = container
        self.stream = _main_stream(container)
        check_frame_size(self.stream.width, self.stream.height)
        self.stream.thread_type = "AUTO"
        self.stream.thread_count = 0 if threaded and self.stream.width * self.stream.height > THREADED_PIXELS else 1
        self.time_base = float(self.stream.time_base or 0)
        self.usual_duration = 1 / float(self.stream.guessed_rate or self.stream.average_rate or 25)
        # AVI stores only decoding times. Each frame is shown a fixed delay after its own.
        self.by_decoding_time = container.format.name == "avi"
        self.packet_span = (float("inf"), float("-inf"), 0.0)
        self.stamps: set[float] = set()

        self.decoded = self._decode()
        first = next(self.decoded, None)
        if first is None:
            raise ClipError("no frame of it can be decoded")
        self.first = first
        pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        matrix = first.frame.side_data.get("DISPLAYMATRIX")
        self.framing = Framing.from_display_matrix(bytes(matrix), pixel_aspect) if matrix else Framing(pixel_aspect)
        self.shown_size = self.framing.shown_size(first.frame.height, first.frame.width)

    def frames_from(self, seconds: float) -> Iterator[Timed[av.VideoFrame]]:
        """The frames from one at or before `seconds` to the end."""
        for timed in self._seek(seconds) if seconds > 0 else chain([self.first], self.decoded):
            if timed.frame.is_corrupt:
                raise ClipError(f"it is damaged at {timed.seconds - self.first.seconds:.2f} s")
            yield Timed(timed.seconds - self.first.seconds, timed.duration, timed.frame)

    def scan_to_last_frame(self) -> tuple[float, float]:
        """The time and the duration of the last frame, found without decoding."""
        for _ in self._packets():
            pass
        earliest, latest, duration = self.packet_span
        return max(0.0, latest - (earliest if self.by_decoding_time else self.first.seconds)), duration

    def scan_times(self) -> list[float]:
        self.scan_to_last_frame()
        origin = self.packet_span[0] if self.by_decoding_time else self.first.seconds
        return [stamp - origin for stamp in sorted(self.stamps) if stamp >= origin]

    def _seek(self, seconds: float) -> Iterator[Timed[av.VideoFrame]]:
        # A container without an index, or an open group of pictures, lands late: then aim earlier.
        target = self.first.seconds + seconds
        margin = 0.0
        while True:
            self.container.seek(int((target - margin) / self.time_base), stream=self.stream)
            frames = self._decode()
            landed = next(frames, None)
            if landed is not None and landed.seconds <= target:
                return chain([landed], frames)
            if margin > seconds + 1:
                raise ClipError(f"it is damaged: no frame can be found at {seconds:.2f} s")
            margin = 2 * margin + 1

    def _packets(self) -> Iterator[av.Packet]:
        for packet in self.container.demux(self.stream):
            stamp = packet.dts if self.by_decoding_time else packet.pts
            if stamp is not None and not packet.is_discard:
                seconds = stamp * self.time_base
                self.stamps.add(seconds)
                earliest, latest, duration = self.packet_span
                if seconds > latest:
                    latest, duration = seconds, self._duration(packet.duration)
                self.packet_span = (min(earliest, seconds), latest, duration)
            yield packet

    def _decode(self) -> Iterator[Timed[av.VideoFrame]]:
        expected = 0.0
        for packet in self._packets():
            for frame in self.stream.decode(packet):
                check_frame_size(frame.width, frame.height)
                stamp = frame.dts if self.by_decoding_time else frame.pts
                seconds = expected if stamp is None else stamp * self.time_base
                duration = self._duration(frame.duration)
                expected = seconds + duration
                yield Timed(seconds, duration, frame)

    def _duration(self, stated: int | None) -> float:
        return stated * self.time_base if stated and stated > 0 else self.usual_duration


def _main_stream(container: av.container.InputContainer) -> av.VideoStream:
    """The stream that a player would show: the default one, else the largest; never the cover art."""
    disposition = av.stream.Disposition
    streams = [stream for stream in container.streams.video if not stream.disposition & disposition.attached_pic]
    if not streams:
        raise ClipError("it holds no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise ClipError("its codec is not one that PyAV decodes")
    return max(streams, key=lambda s: (bool(s.disposition & disposition.default), s.width * s.height))
