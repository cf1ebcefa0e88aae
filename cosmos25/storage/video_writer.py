"""Write frames as an mp4 that browsers play."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from cosmos25.storage.outputs import atomic_write

BT709 = 1  # FFmpeg's code for these primaries, this transfer curve and this matrix alike
# So that equal frames give equal files. x264's output depends on its number of threads, and the vector code of its
# macroblock tree on the processor.
OPTIONS = {"crf": "14", "threads": "1", "x264-params": "cpu-independent=1:mbtree=0"}


def write_mp4(path: Path, frames: Iterable[np.ndarray], fps: float = 16) -> None:
    """Frames are uint8 RGB, [height, width, 3]. An odd side loses a pixel. The file appears whole or not at all."""
    frames = iter(frames)
    first = next(frames)
    # By name, because PyAV prints a traceback when a Python file cannot be written to.
    with atomic_write(path) as draft, av.open(str(draft.absolute()), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=OPTIONS)
        stream.height, stream.width = (side - side % 2 for side in first.shape[:2])
        stream.pix_fmt = "yuv420p"
        # Tagged, because players guess the matrix of an untagged file from its size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        for pixels in itertools.chain([first], frames):
            rgb = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels[: stream.height, : stream.width]), format="rgb24"
            )
            yuv = rgb.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())
