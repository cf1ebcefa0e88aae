"""Write frames as an mp4 that browsers play."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from cosmos25.storage.outputs import drafted

BT709 = 1  # FFmpeg's code for these primaries, this transfer curve and this matrix alike


def write_mp4(path: Path, frames: np.ndarray, fps: float = 16) -> None:
    """`frames` is uint8 RGB, [frames, height, width, 3], with even sides. The file appears whole or not at all."""
    # By name, because PyAV prints a traceback when a Python file cannot be written to.
    with drafted(path) as draft, av.open(str(draft.absolute()), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "14"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        # Tagged, because players guess the matrix of an untagged file from its size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        for pixels in frames:
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            yuv = rgb.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())
