"""Make videos, and decode them for reference, with a separate ffmpeg program."""

import subprocess

import av
import imageio_ffmpeg
import numpy as np

from cosmos25.data.samples import DatasetOptions
from cosmos25.data.sources.layouts import read_dataset

BITS = 10
PYAV = int(av.__version__.split(".")[0])


def ffmpeg(*arguments, data=None):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def encode(path, frames, *arguments, rate=16):
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", rate, "-i", "-")
    ffmpeg(*source, *(arguments or ("-pix_fmt", "yuv420p")), path, data=frames.tobytes())
    return path


def reference(path, height, width, *filters, frames=1, chroma="unknown"):
    """ffmpeg's own first frames: upright, with square pixels, scaled to cover and cropped."""
    cover = f"scale='max({width},round({height}*dar))':'max({height},round({width}/dar))'"
    graph = ",".join(
        [*filters, f"{cover}:in_chroma_loc={chroma}:flags=bicubic+accurate_rnd+full_chroma_int", "format=rgb24"]
    )
    arguments = (
        "-vf",
        f"{graph},crop={width}:{height}:(iw-ow)/2-0.25:(ih-oh)/2-0.25:exact=1",
        "-fps_mode",
        "passthrough",
    )
    raw = ffmpeg("-i", path, *arguments, "-frames:v", frames, "-f", "rawvideo", "-")
    return np.frombuffer(raw, np.uint8).reshape(frames, height, width, 3)


def difference(one, other):
    return np.abs(one.astype(float) - other).mean()


def gradient(count=1, height=48, width=64):
    """Smooth, colourful, and unlike any turn or mirror image of itself."""
    rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    picture = np.stack([20 + 220 * columns, 20 + 220 * rows, 230 - 200 * rows * columns], axis=-1)
    return np.repeat(picture[None], count, axis=0).astype(np.uint8)


def numbered(count, first=0):
    """32x32 frames that show their own number in binary, as stripes."""
    bits = (np.arange(first, first + count)[:, None] >> np.arange(16) % BITS) & 1
    return np.ascontiguousarray(
        np.broadcast_to(bits.repeat(2, axis=1)[:, None, :, None] * 255, (count, 32, 32, 3)), np.uint8
    )


def numbers(clip):
    stripes = clip.mean(axis=(1, 3)).reshape(len(clip), 16, 2).mean(axis=2)[:, :BITS]
    return ((stripes > 127) @ (1 << np.arange(BITS))).tolist()


def write_timed(path, milliseconds):
    """Numbered frames at these times."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=1000, width=32, height=32, options={"qp": "10"})
        for pixels, time in zip(numbered(len(milliseconds)), milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def listing(name, **options):
    return read_dataset(DatasetOptions(str(name), **options))


def captions(name, **options):
    found = listing(name, **options)
    assert not found.skipped
    return {sample.source: list(sample.captions) for sample in found.samples}


def mentions(message, *words):
    """Whether it has these files, flags and numbers, however the sentence goes."""
    return all(word in str(message) for word in words)


def notes_with(found, *words):
    return [note for note in found.notes if mentions(note, *words)]
