"""Time and memory of decoding one 93x480x832 clip: against Diffusers' loader, and from a 10-minute video.

    python benchmarks/data_decode.py

Diffusers' `load_video` needs `pip install imageio imageio-ffmpeg`. Each figure comes from a fresh process.
"""

import argparse
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import imageio_ffmpeg

HEIGHT, WIDTH, NUM_FRAMES = 480, 832, 93


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args(argv)


def make_videos(folder: Path) -> tuple[Path, Path]:
    """Exactly one clip of 1080p H.264 at 16 fps, so that both loaders decode the same frames; and that, looped."""
    short, long = folder / "short.mp4", folder / "long.mp4"
    ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error"]
    source = ["-f", "lavfi", "-i", "testsrc2=size=1920x1080:rate=16", "-frames:v", str(NUM_FRAMES)]
    subprocess.run([*ffmpeg, *source, "-preset", "veryfast", "-pix_fmt", "yuv420p", short], check=True)
    subprocess.run([*ffmpeg, "-stream_loop", "-1", "-i", short, "-t", "600", "-c", "copy", long], check=True)
    return short, long


def ours(path: Path, start_seconds: float) -> Callable[[], object]:
    from cosmos25.data.frames.video import probe, read_clip

    def load() -> object:
        probe(path)  # As preprocess.py does first; it reads through the whole file.
        return read_clip(path, height=HEIGHT, width=WIDTH, num_frames=NUM_FRAMES, start_seconds=start_seconds)

    return load


def stock(path: Path, _: float) -> Callable[[], object]:
    from diffusers.utils import load_video
    from diffusers.video_processor import VideoProcessor

    processor = VideoProcessor(vae_scale_factor=8, resample="bilinear")  # As the pipeline builds it.
    return lambda: processor.preprocess_video(load_video(str(path)), HEIGHT, WIDTH)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(prepare: Callable[[Path, float], Callable[[], object]], path: Path, start: float) -> tuple[float, float]:
    """Seconds, and the rise of peak memory, after imports. The ffmpeg process of `load_video` is not counted."""
    load = prepare(path, start)
    memory, began = peak_megabytes(), time.perf_counter()
    load()
    return time.perf_counter() - began, peak_megabytes() - memory


def main(args: argparse.Namespace) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        short, long = make_videos(Path(folder))
        cases = {
            "load_video + preprocess_video, 6 s file": (stock, short, 0.0),
            "read_clip, 6 s file": (ours, short, 0.0),
            "read_clip, 10 min file, from its start": (ours, long, 0.0),
            "read_clip, 10 min file, from 9:50": (ours, long, 590.0),
        }
        print(f"The 10 min file has {long.stat().st_size / 1e6:.0f} MB. Medians of {args.repeats}:")
        for name, case in cases.items():
            runs = [pool.apply(measure, case) for _ in range(args.repeats)]
            seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:<42}{seconds:6.2f} s {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main(parse_args())
