"""Read a whole episode as training saw it, to compare a rollout with."""

from collections.abc import Iterator

import numpy as np

from cosmos25.data.clips.buckets import Bucket
from cosmos25.data.clips.clip import read_in_turn
from cosmos25.data.clips.windows import Cutter, Inspected, cameras_of, own_rate
from cosmos25.data.frames.video import probe
from cosmos25.data.samples import ClipError, Sample


def read_episode(
    sample: Sample, *, height: int, width: int, frame_skip: int = 1, stretch: bool = False
) -> tuple[Iterator[np.ndarray], np.ndarray]:
    """Its n + 1 frames, uint8 [height, width, 3] one at a time, and the raw actions between them, [n, size * skip].

    Both this call and the iterator may raise ClipError.
    """
    files = {tile.media: Inspected("", probe(tile.media)) for tile in cameras_of(sample)}
    fps = own_rate(sample, files[sample.media].facts) / frame_skip
    cutter = Cutter(files, [Bucket(2, height, width)], fps, None, None, frame_skip, stretch)
    steps = cutter.clips_of(sample, cutter.views_of(sample), sample.segment)

    def frames() -> Iterator[np.ndarray]:
        for number, pair in enumerate(read_in_turn(steps)):
            if isinstance(pair, ClipError):
                raise pair
            yield from pair[1:] if number else pair

    return frames(), np.concatenate([actions for step in steps if (actions := step.actions()) is not None])
