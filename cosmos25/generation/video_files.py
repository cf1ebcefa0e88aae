"""Read pictures and videos as training read its clips: at the model's rate, and framed to its size."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.frames.video import probe, read_clip, read_last_frames
from cosmos25.data.samples import ClipError
from cosmos25.errors import InputError
from cosmos25.generation.cameras import Frame, cameras_of, check_is_whole_frame, unstack
from cosmos25.model.clip_shape import DEFAULT_FPS

FRAMES_AT_A_TIME = 64  # of a long video, as it is read
StartFiles = Path | dict[str, Path]  # a picture or a video, or one for each camera by its name


def read_start(files: StartFiles, max_frames: int, info: TrainingInfo, *, from_the_end: bool = True) -> list[Frame]:
    """A picture, or up to so many frames of a video. Named cameras keep their own sizes."""
    if not isinstance(files, dict):
        return list(_read_start_of_one(files, max_frames, info, from_the_end))
    videos = {}
    for name, camera in cameras_of(files, info).items():
        framing = "resize" if info.tiles else None
        camera_info = TrainingInfo(height=camera.height, width=camera.width, fps=info.fps, framing=framing)
        videos[name] = _read_start_of_one(files[name], max_frames, camera_info, from_the_end)
    count = min(len(video) for video in videos.values())
    return unstack({name: video[-count:] for name, video in videos.items()})


def _read_start_of_one(path: Path, max_frames: int, info: TrainingInfo, from_the_end: bool) -> np.ndarray:
    fps = info.fps or DEFAULT_FPS
    with _reading(f"cannot start a video from {path}"):
        video_info = probe(path)
        check_is_whole_frame(video_info.height, video_info.width, info)
        count = 1 if video_info.is_still else min(max_frames, video_info.frames_at(fps))
        read = read_last_frames if from_the_end else read_clip
        return read(path, num_frames=count, fps=fps, **info.framing_options)


def read_aligned_video(path: Path, name: str, max_frames: int | None, info: TrainingInfo) -> np.ndarray:
    fps = info.fps or DEFAULT_FPS
    with _reading(f"cannot read {name} from {path}"):
        count = probe(path).frames_at(fps)
        return read_clip(path, num_frames=min(count, max_frames or count), fps=fps, **info.framing_options)


def read_whole_video(path: Path, height: int, width: int, fps: float) -> Iterator[np.ndarray]:
    """Its frames are counted back from the last, as those of `read_start` are."""
    with _reading(f"cannot read all of {path}, as --keep_original needs"):
        end = probe(path).last_seconds
        length = int(end * fps + 1e-6) + 1
        for remaining in range(length, 0, -FRAMES_AT_A_TIME):
            count = min(remaining, FRAMES_AT_A_TIME)
            start = max(end - (remaining - 1) / fps, 0)
            yield from read_clip(path, height=height, width=width, num_frames=count, fps=fps, start_seconds=start)


def read_mp4(path: Path) -> Iterator[np.ndarray]:
    """A file that `write_mp4` wrote, frame by frame, as it may be long."""
    with av.open(str(path.absolute())) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24", dst_color_range="JPEG")  # or PyAV 15 takes BT.709 for BT.601


@contextmanager
def _reading(complaint: str) -> Iterator[None]:
    try:
        yield
    except ClipError as error:
        raise InputError(f"{complaint}: {error}") from error
