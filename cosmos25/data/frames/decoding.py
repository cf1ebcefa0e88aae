"""Open a video, an image or a sequence of images as frames with their times."""

import io
import math
import stat
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar, cast

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from PIL import Image

from cosmos25.data.frames import pictures
from cosmos25.data.frames.pictures import ACCURATE_BICUBIC, HDR_CURVES, IS_OLD_PYAV, REFORMAT, Framing, check_frame_size
from cosmos25.data.samples import ClipError, EmbeddedFile, ImageSequence, Media
from cosmos25.storage.text_files import LFS_POINTER

# FFmpeg gets an open file, may use no protocol, and knows only containers that hold their own frames and timestamps.
# So no name is taken for a URL, and no content for a playlist.
OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,ivf,nut,yuv4mpegpipe,gif",
    "protocol_whitelist": "none",
}
# Below this size, starting the decoder's threads takes longer than decoding, and a fast decode saves little.
LARGE_PIXELS = 256 * 256
# Files of these formats can be joined end to end, and the clock then starts again.
JOINABLE = ("mpegts", "mpeg")
# FFmpeg's own decoders drop WebM's transparency.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
ANY_METADATA: dict = {"metadata_errors": "replace"} if av.__version__ < "19" else {}  # From 19 on, none is refused.
TRAINED_FPS = 16.0
FrameT = TypeVar("FrameT")  # what `to_pixels` takes: a video's decoded frame, or an image's number


@dataclass(slots=True)
class Timed(Generic[FrameT]):
    seconds: float
    duration: float
    frame: FrameT


@contextmanager
def open_media(media: Path | EmbeddedFile) -> Iterator[BinaryIO]:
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
        raise ClipError(f"it cannot be read ({error.strerror})", is_transient=True) from error


@contextmanager
def open_decoder(
    media: Media, *, fps: float = TRAINED_FPS, threaded: bool = False, fast_decode: bool = False
) -> Iterator["VideoDecoder | ImageDecoder"]:
    """`fps` is for images that state no rate. `fast_decode` leaves out what large frames need only to look right."""
    if isinstance(media, ImageSequence):
        yield ImageDecoder(media.frames, media.fps or fps)
        return
    with open_media(media) as file:
        if _holds_still(file):
            yield ImageDecoder((media,), fps, is_still=True)
            return
        with catch_decoding_errors(), closing(VideoDecoder(file, threaded, fast_decode)) as video:
            yield video


def holds_depth(media: Media) -> bool:
    """Whether its pixels are one number of more than 8 bits, which no ordinary camera records."""
    with open_decoder(media) as decoder:
        if isinstance(decoder, VideoDecoder):
            first, *others = decoder.first.frame.format.components
            return not others and first.bits > 8
    with open_media(decoder.files[0]) as file, Image.open(file) as image:
        return image.mode.startswith(("I", "F"))


@contextmanager
def catch_decoding_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ClipError(f"it is damaged ({error.strerror})") from error


def _holds_still(file: BinaryIO) -> bool:
    head = file.read(32)
    file.seek(0)
    if not head:
        raise ClipError("the file is empty")
    if head.startswith(LFS_POINTER):
        raise ClipError("it is a Git LFS pointer, not the video: run `git lfs pull`")
    return pictures.is_still(head)


class ImageDecoder:
    """One image for each frame. A frame is its number: an image is opened only for its pixels."""

    is_filtered = False
    restarts: Iterable[float] = ()

    def __init__(self, files: tuple[Path | EmbeddedFile, ...], fps: float, *, is_still: bool = False) -> None:
        self.files = files
        self.fps = fps
        self.is_still = is_still

    def shown_size(self) -> tuple[float, float]:
        image = self._open(0)
        return image.height, image.width

    def scan(self) -> tuple[list[float], float]:
        times = [number / self.fps for number in range(len(self.files))]
        return times, 1 / self.fps

    def frames_from(self, seconds: float, *, allow_damage: bool = False) -> Iterator[Timed[int]]:
        count = len(self.files)
        first = np.clip(int(seconds * self.fps), 0, count - 1)
        for number in range(first, count):
            yield Timed(number / self.fps, 1 / self.fps, number)

    def to_pixels(self, number: int, height: int, width: int, *, resize: bool) -> np.ndarray:
        return pictures.fit_still(self._open(number), height, width, resize=resize)

    def _open(self, number: int) -> Image.Image:
        media = self.files[number]
        try:
            with open_media(media) as file:
                _holds_still(file)  # It names an empty file or a pointer.
                return pictures.open_still(file)
        except ClipError as error:
            if self.is_still:
                raise
            label = media.name if isinstance(media, Path) else number
            raise ClipError.from_error(error, f"frame {label}: ") from error


class VideoDecoder:
    """The main video stream of an open file, decoded up to its first frame, from which all times count."""

    is_still = False

    def __init__(self, file: BinaryIO, threaded: bool, fast_decode: bool) -> None:
        self.file = file
        self.threaded = threaded
        self.fast_decode = fast_decode
        # One for each matrix, because an old PyAV's never returns to BT.601.
        self.scalers: dict = defaultdict(VideoReformatter)
        self.curves: set[int] = set()  # The transfer curves met so far.
        self.is_scanned = False
        self._open()
        pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        matrix = self.first.frame.side_data.get("DISPLAYMATRIX")
        self.framing = Framing.from_display_matrix(bytes(matrix), pixel_aspect) if matrix else Framing(pixel_aspect)
        self.is_interlaced = bool(self.first.frame.interlaced_frame) and not fast_decode

    def _open(self) -> None:
        self.file.seek(0)
        # torchvision 0.23 sends FFmpeg's log through Python, and closing a threaded decoder can then deadlock.
        av.logging.set_level(None)
        try:
            self.container = av.open(self.file, "r", container_options=OPEN_OPTIONS, **ANY_METADATA)
        except av.FFmpegError as error:
            raise ClipError("it is damaged, cut short, or not a video in a supported container") from error
        self.stream = _main_stream(self.container)
        check_frame_size(self.stream.width, self.stream.height)
        self.time_base = float(self.stream.time_base or 0)
        self.usual_duration = 1 / float(self.stream.guessed_rate or self.stream.average_rate or 25)
        # AVI stores only decoding times. Each frame is shown a fixed delay after its own.
        self.by_decoding_time = self.container.format.name == "avi"
        self.decoder = self._decoder()
        self.durations: dict[float, float] = {}  # By the time of each packet seen.
        self.restarts: list[float] = []
        self.shift = 0
        self.last_dts = -math.inf

        decoded = self._decode()
        first = next(decoded, None)
        if first is None:
            raise ClipError("no frame of it can be decoded")
        self.first = first
        self.unread: Iterator[Timed] | None = chain([first], decoded)

    def close(self) -> None:
        self.container.close()

    @property
    def is_filtered(self) -> bool:
        """Whether its pixels are deinterlaced or laid on white. A GIF's transparency is decoded as white."""
        is_transparent = self.container.format.name != "gif" and pictures.on_white(self.first.frame) is not None
        return self.is_interlaced or is_transparent

    def shown_size(self) -> tuple[float, float]:
        return self.framing.shown_size(self.first.frame.height, self.first.frame.width)

    def scan(self) -> tuple[list[float], float]:
        """The time of each frame and the duration of the last, found without decoding. Call it before any seek."""
        for _ in self._packets():
            pass
        self.unread = None
        self.is_scanned = True
        if not self.durations:
            return [0.0], 0.0
        origin = min(self.durations) if self.by_decoding_time else self.first.seconds
        times = [seconds - origin for seconds in sorted(self.durations) if seconds >= origin]
        return times or [0.0], self.durations[max(self.durations)]

    def frames_from(self, seconds: float, *, allow_damage: bool = False) -> Iterator[Timed]:
        """The frames from one at or before `seconds` to the end."""
        # A frame is deinterlaced with its neighbours, and must not depend on where decoding began.
        if self.is_interlaced:
            seconds -= 2 * self.usual_duration
        frames = self._from_zero(self._reach(seconds), allow_damage)
        return _deinterlaced(frames) if self.is_interlaced else frames

    def to_pixels(self, frame: av.VideoFrame, height: int, width: int, *, resize: bool) -> np.ndarray:
        """The frame as the model sees it: uint8 [height, width, 3]."""
        # An old PyAV gives only the decoder's tags, so those must hold for every frame.
        if IS_OLD_PYAV and len(self.curves) > 1 and self.curves & HDR_CURVES:
            raise ClipError(
                "it is tagged as HDR only frame by frame, which this PyAV cannot read: use PyAV 17 or newer for it"
            )
        tagged = self.decoder if IS_OLD_PYAV else frame
        transfer = tagged.color_trc
        primaries = tagged.color_primaries
        is_hdr = transfer in HDR_CURVES
        size = self.framing.cover_size(frame.height, frame.width, height, width, resize=resize)
        if self.fast_decode:
            interpolation = Interpolation.AREA
        elif size == (frame.height, frame.width) and not is_hdr:
            interpolation = Interpolation.BICUBIC  # swscale's default path, which gives what ffmpeg and others give
        else:
            interpolation = ACCURATE_BICUBIC
        if len(frame.format.components) < 3:  # Gray is always in full range, which an old PyAV must be told.
            frame.color_range = ColorRange.JPEG
        if frame.colorspace in pictures.RARE_MATRICES:
            frame = pictures.from_rare_matrix(frame, size, interpolation, transfer)
        frame = pictures.on_white(frame) or frame
        scaled = self.scalers[frame.colorspace].reformat(
            frame,
            height=size[0],
            width=size[1],
            format="rgb48le" if is_hdr else "rgb24",
            src_color_range=frame.color_range,
            interpolation=interpolation,
            **REFORMAT,
        )
        picture = self.framing.upright_crop(scaled.to_ndarray(), height, width)
        return pictures.tone_map(picture, transfer, primaries) if is_hdr else picture

    def _decoder(self) -> av.VideoCodecContext:
        decoder = self.stream.codec_context
        metadata = {key.lower(): value for key, value in self.stream.metadata.items()}
        if metadata.get("alpha_mode") == "1" and decoder.name in ALPHA_DECODERS:
            decoder = cast(av.VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r"))
            for tag in ("colorspace", "color_range", "color_trc", "color_primaries"):
                setattr(decoder, tag, getattr(self.stream.codec_context, tag))
        is_large = self.stream.width * self.stream.height > LARGE_PIXELS
        decoder.thread_type = "AUTO"
        decoder.thread_count = 0 if self.threaded and is_large else 1
        if self.fast_decode and is_large and not self.by_decoding_time:
            decoder.options = {"skip_loop_filter": "all", "skip_frame": "noref", "flags2": "+fast"}
        return decoder

    def _from_zero(self, frames: Iterable[Timed], allow_damage: bool) -> Iterator[Timed]:
        for timed in frames:
            seconds = timed.seconds - self.first.seconds
            if timed.frame.is_corrupt and not allow_damage:
                raise ClipError(f"it is damaged at {seconds:.2f} s")
            yield Timed(seconds, timed.duration, timed.frame)

    def _reach(self, seconds: float) -> Iterator[Timed]:
        if seconds > 0 and self.container.format.name in JOINABLE and not self.is_scanned:
            self.scan()
        if seconds > 0 and not self.restarts:  # Where the clock starts again, a time names several places.
            self.unread = None
            return self._seek(seconds)
        if self.unread is None:
            restarts = self.restarts
            self.close()
            self._open()
            self.restarts = restarts
        frames = self.unread or iter(())
        self.unread = None
        return frames

    def _seek(self, seconds: float) -> Iterator[Timed]:
        # A container without an index, or an open group of pictures, lands late: then aim earlier.
        target = self.first.seconds + seconds
        margin = 0.0
        while True:
            self.container.seek(int((target - margin) / self.time_base), stream=self.stream)
            self.decoder.flush_buffers()
            self.last_dts = -math.inf
            frames = self._decode()
            landed = next(frames, None)
            if landed is not None and landed.seconds <= target:
                return chain([landed], frames)
            if margin > seconds + 1:
                raise ClipError(f"it is damaged: no frame can be found at {seconds:.2f} s")
            margin = 2 * margin + 1

    def _packets(self) -> Iterator[av.Packet]:
        is_joinable = self.container.format.name in JOINABLE
        for packet in self.container.demux(self.stream):
            if is_joinable:
                self._keep_clock_running(packet)
            stamp = packet.dts if self.by_decoding_time else packet.pts
            if stamp is not None and not packet.is_discard:
                self.durations.setdefault(stamp * self.time_base, self._duration(packet.duration))
            yield packet

    def _keep_clock_running(self, packet: av.Packet) -> None:
        if packet.dts is None or packet.pts is None:
            return
        step = round(self.usual_duration / self.time_base)
        if packet.dts + self.shift < self.last_dts - 2 * step:
            self.shift = round(max(self.durations) / self.time_base) + step - packet.pts
            self.restarts.append((packet.pts + self.shift) * self.time_base - min(self.durations))
        packet.pts += self.shift
        packet.dts += self.shift
        self.last_dts = packet.dts

    def _decode(self) -> Iterator[Timed]:
        expected = 0.0
        for packet in self._packets():
            if self.decoder.name == "prores":  # It has each frame's curve in this byte, and does not tell the decoder.
                self.curves |= HDR_CURVES.intersection(memoryview(packet)[23:24])
            for frame in self.decoder.decode(packet):
                self.curves.add(self.decoder.color_trc)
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
    defaults = [stream for stream in streams if stream.disposition & disposition.default]
    return max(defaults or streams, key=lambda stream: stream.width * stream.height)


def _deinterlacer(like: av.VideoFrame) -> av.filter.Graph:
    graph = av.filter.Graph()
    picture = f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}"
    tags = f"colorspace={int(like.colorspace)}:range={int(like.color_range)}"
    source = graph.add("buffer", f"{picture}:{tags}:time_base={like.time_base or 1}")
    bwdif = graph.add("bwdif", "mode=send_frame:deint=interlaced")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    return graph


def _deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """One whole frame for each pair of fields, at the time of the first."""
    for _, alike in groupby(frames, attrgetter("frame.width", "frame.height", "frame.format.name")):
        graph = None
        waiting: deque[Timed] = deque()
        for timed in alike:
            graph = graph or _deinterlacer(timed.frame)
            graph.push(timed.frame)
            waiting.append(timed)
            if len(waiting) > 1:  # The filter gives a frame once it has seen the next.
                yield replace(waiting.popleft(), frame=graph.pull())
        if graph:
            graph.push(None)
            yield replace(waiting.popleft(), frame=graph.pull())
