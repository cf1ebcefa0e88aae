"""How preprocessing grows with the number of clips, and what a re-run over unchanged clips costs.

    python benchmarks/data_scale.py

The miniature and tiny clips, each with a caption of its own, leave the cost of everything but the real encoders.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cosmos25.storage.video_writer import write_mp4

NUM_FRAMES, SIDE = 5, 16


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--clips_dir", type=Path, help="keep the generated clips here for the next time")
    return parser.parse_args(argv)


def write_clips(folder: Path, count: int) -> None:
    for number in range(count):
        if not (caption := folder / f"{number:06}.txt").exists():
            pixels = np.random.default_rng(number).integers(0, 256, (NUM_FRAMES, SIDE, SIDE, 3), np.uint8)
            write_mp4(caption.with_suffix(".mp4"), pixels)
            caption.write_text(f"Clip {number} shows coloured noise that flickers from one frame to the next.")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(clips: Path, cache: Path) -> str:
    """Seconds, seconds of CPU, and the rise of peak memory, all after imports."""
    from cosmos25.data.cache.builder import CacheBuilder
    from cosmos25.data.cache.options import CacheOptions
    from cosmos25.data.clip import Bucket

    options = CacheOptions(str(clips), output_dir=cache, buckets=[Bucket(NUM_FRAMES, SIDE, SIDE)])
    cached = len(list(cache.glob("latents/*/*")))
    memory, began, cpu_began = peak_megabytes(), time.perf_counter(), time.process_time()
    CacheBuilder(options).build()
    times = f"{time.perf_counter() - began:7.1f} s {time.process_time() - cpu_began:7.1f} s of CPU"
    encoded = len(list(cache.glob("latents/*/*"))) - cached
    return f"{encoded:>7} encoded {times} {peak_megabytes() - memory:5.0f} MB"


def main(args: argparse.Namespace) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for count in args.clips:
            clips = (args.clips_dir or Path(scratch)) / f"clips-{count}"
            write_clips(clips, count)
            for run in ("first run", "re-run"):
                figures = pool.apply(measure, (clips, Path(scratch) / f"cache-{count}"))
                print(f"{count:>7} clips, {run:<9}: {figures}", flush=True)


if __name__ == "__main__":
    main(parse_args())
