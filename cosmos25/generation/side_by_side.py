"""Put two videos of one request next to each other."""

from functools import partial
from pathlib import Path

import numpy as np

from cosmos25.data.frames.video import read_clip
from cosmos25.generation.prompts import Request
from cosmos25.storage.video_writer import write_mp4


def write_side_by_side(path: Path, left: Path, right: Path, request: Request) -> None:
    read = partial(read_clip, height=request.height, width=request.width, num_frames=request.num_frames)
    write_mp4(path, np.concatenate([read(left), read(right)], axis=2))
