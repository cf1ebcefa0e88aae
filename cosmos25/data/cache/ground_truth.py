"""The true frames of a few held-out clips, stored without loss, so that a cache alone can score a prediction."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import cast

import av
import numpy as np

from cosmos25.data.clip import Clip
from cosmos25.data.frames.decoding import OPEN_OPTIONS
from cosmos25.data.held_out import split_hash

EPISODES = 4
ROBOT_EPISODES = 8  # as many as a world model's verdict takes
CHAINED_WINDOWS = 3


def truth_file(latent_file: str) -> str:
    """It takes the latents' name, and so needs no column in the index."""
    return f"truth/{PurePosixPath(latent_file).stem}.mkv"


def read_truth(cache_folder: Path, row: Mapping[str, object]) -> np.ndarray | None:
    """uint8 [frames, height, width, 3] for a row of the index, or None if the cache does not hold them all."""
    path = cache_folder / truth_file(str(row["latent_file"]))
    return read_lossless_video(path, cast(int, row["num_frames"]))


def read_lossless_video(path: Path, num_frames: int | None = None) -> np.ndarray | None:
    try:
        with path.open("rb") as file, av.open(file, "r", container_options=OPEN_OPTIONS) as container:
            decoded = list(container.decode(video=0))
            if num_frames not in (None, len(decoded)) or any(frame.is_corrupt for frame in decoded):
                return None
            return np.stack([frame.to_ndarray(format="rgb24") for frame in decoded])
    except (OSError, ValueError, IndexError, av.FFmpegError):
        return None


def choose_truth(clips: Sequence[Clip]) -> list[Clip]:
    """Each camera's first clip, in the episodes that are held out first. With actions, also those that follow it."""
    splits = {clip.sample.split for clip in clips}
    if "validation" in splits:
        return _choose_in_split(clips, "validation")
    return _choose_in_split(clips, "train") + _choose_in_split(clips, "test")


def _choose_in_split(clips: Sequence[Clip], split: str) -> list[Clip]:
    episodes: dict[str, dict[str, list[Clip]]] = defaultdict(lambda: defaultdict(list))
    for clip in clips:
        if clip.sample.split == split and clip.bucket.num_frames > 1:
            episodes[clip.episode_id][clip.source].append(clip)
    chosen = []
    count = ROBOT_EPISODES if any(clip.sample.robot for clip in clips[:1]) else EPISODES
    for episode_id in sorted(episodes, key=split_hash)[:count]:
        for windows in episodes[episode_id].values():
            chosen += _chain(windows)
    return chosen


def _chain(clips: list[Clip]) -> list[Clip]:
    chain = clips[:1]
    for clip in clips:
        last = chain[-1]
        starts_on_last_frame = clip.frames and last.frames and clip.frames[0] == last.frames[-1]
        if starts_on_last_frame and clip.views is last.views:
            chain.append(clip)
    return chain[:CHAINED_WINDOWS]


def lossless_video(pixels: np.ndarray, fps: float) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="matroska", container_options={"fflags": "+bitexact"}) as container:
        rate = Fraction(fps).limit_denominator(1001)
        options = {"level": "3", "slicecrc": "1"}
        stream = cast(av.VideoStream, container.add_stream("ffv1", rate=rate, options=options))
        stream.height, stream.width = pixels.shape[1:3]
        stream.pix_fmt = "bgr0"
        for frame in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
