"""Put two videos of one request next to each other."""

from pathlib import Path

import av
import numpy as np

from cosmos25.data.samples import ClipError
from cosmos25.generation.prompts import Request
from cosmos25.storage.video_writer import write_mp4


def write_side_by_side(path: Path, left: Path, right: Path, request: Request) -> None:
    """Both are files that `write_mp4` wrote. They are read frame by frame, as they may be long."""
    try:
        with av.open(str(left.absolute())) as one, av.open(str(right.absolute())) as other:
            pairs = zip(one.decode(video=0), other.decode(video=0), strict=True)
            frames = (np.concatenate([frame.to_ndarray(format="rgb24") for frame in pair], axis=1) for pair in pairs)
            write_mp4(path, frames, request.fps)
    except (ValueError, EOFError, IndexError) as error:  # how PyAV and zip report a damaged or shortened file
        raise ClipError(f"one of the two is damaged ({error})") from error
