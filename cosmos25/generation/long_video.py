"""A video of any length, frame by frame, so that no more than a chunk of it is ever in memory."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cosmos25.data.frames.video import probe, read_clip
from cosmos25.data.samples import ClipError
from cosmos25.errors import InputError
from cosmos25.generation.guardrail import BlockedError, Guardrail
from cosmos25.generation.prompts import Request

logger = logging.getLogger(__name__)
FRAMES_AT_A_TIME = 64  # of an original, as it is read


def video_frames(
    request: Request, draw: Callable[[Request], np.ndarray], guardrail: Guardrail, *, keep_original: bool = False
) -> Iterator[np.ndarray]:
    """`draw` makes one chunk. Each continues from the last frames of the one before, which are not repeated."""
    total = request.total_frames or request.num_frames
    done = repeated = 0
    if keep_original and request.video_path and request.first_frames is not None:
        yield from _original_frames(Path(request.video_path), request)
        done = repeated = len(request.first_frames)
    while done < total:
        chunk = draw(request)
        if (shown := guardrail.check_video(chunk)) is None:
            raise BlockedError
        new = shown[repeated:][: total - done]
        yield from new
        done += len(new)
        if total > request.num_frames:
            logger.info(f"Made {done} of {total} frames")
        repeated = request.contexts[-1]
        request = dataclasses.replace(
            request,
            first_frames=chunk[-repeated:],
            first_frame_number=done - repeated,
            seed=(request.seed + 1) % 2**64,
        )


def _original_frames(path: Path, request: Request) -> Iterator[np.ndarray]:
    """At the request's size and rate, counted back from the last frame, as the frames that it continues are."""
    size: dict[str, Any] = {"height": request.height, "width": request.width}
    try:
        end = probe(path).last_seconds
        for remaining in range(int(end * request.fps + 1e-6) + 1, 0, -FRAMES_AT_A_TIME):
            count, start = min(remaining, FRAMES_AT_A_TIME), end - (remaining - 1) / request.fps
            yield from read_clip(path, **size, num_frames=count, fps=request.fps, start_seconds=max(start, 0))
    except ClipError as error:
        raise InputError(
            f"cannot read all of {path}: {error}. Drop --keep_original to continue from its end alone"
        ) from error
