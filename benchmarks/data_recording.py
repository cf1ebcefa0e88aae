"""Long recordings: decoding all the windows of a file with one keyframe, and the speed of finding shots.

    python benchmarks/data_recording.py [--videos FILE ...]

Times are seconds of CPU, over all threads. It needs `pip install imageio-ffmpeg`.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import imageio_ffmpeg

from cosmos25.data.clip import Bucket, read_clips
from cosmos25.data.frames.shots import find_shots
from cosmos25.data.frames.video import probe
from cosmos25.data.samples import Sample, View
from cosmos25.data.windows import Cutter

BUCKET, FPS = Bucket(93, 32, 48), 16.0
LONGEST_SOUGHT = 200  # Seeking for each window takes the square of the length.


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, nargs="+", default=[20, 200, 3600], help="Make recordings this long.")
    parser.add_argument("--videos", type=Path, nargs="+", default=[], help="Also time finding the shots of these.")
    return parser.parse_args(argv)


def make_recording(path: Path, seconds: int, size: str, *options: str) -> Path:
    source = ["-f", "lavfi", "-i", f"testsrc2=size={size}:rate=30", "-t", str(seconds)]
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *source, *options, path], check=True)
    return path


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def decode_only(path: Path) -> None:
    """The plain alternative, and a floor: PyAV decodes every frame on one thread, and nothing is done with them."""
    with av.open(path) as container:
        stream = max(container.streams.video, key=lambda each: each.width)
        stream.thread_count = 1
        for _ in container.decode(stream):
            pass


def time_windows(path: Path, seconds: int) -> str:
    sample = Sample(path.name, (View(path),))
    cutter = Cutter({path: probe(path)}, [BUCKET], FPS)
    clips = cutter.clips_of(sample, cutter.views_of(sample))
    once = cpu_seconds(lambda: sum(1 for _ in read_clips(clips, threads=0)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    line = f"{len(clips):4} windows: {once:6.2f} s, peak {peak:.0f} MB"
    line += f"; decoding alone {cpu_seconds(partial(decode_only, path)):6.2f} s"
    if seconds <= LONGEST_SOUGHT:
        line += f"; a seek for each window {cpu_seconds(lambda: [clip.read().shape for clip in clips]):6.2f} s"
    return line


def time_shots(path: Path) -> str:
    info = probe(path)
    ours, plain = (info.seconds_in() / cpu_seconds(partial(work, path)) for work in (find_shots, decode_only))
    megabits = 8e-6 * path.stat().st_size / info.seconds_in()
    about = f"{path.name}, {info.width:.0f}x{info.height:.0f}, {megabits:.1f} Mbit/s"
    return f"{about}: shots are found at {ours:.1f}x real time; decoding alone runs at {plain:.1f}x"


def main(args: argparse.Namespace) -> None:
    one_keyframe = ["-preset", "ultrafast", "-x264-params", "keyint=infinite:scenecut=0"]
    with tempfile.TemporaryDirectory() as folder:
        for seconds in args.seconds:
            path = make_recording(Path(folder, f"{seconds}.mp4"), seconds, "96x64", *one_keyframe)
            print(f"{seconds:5} s, {time_windows(path, seconds)}", flush=True)
        for path in [make_recording(Path(folder, "pattern.mp4"), 5, "1280x720", "-preset", "veryfast"), *args.videos]:
            print(time_shots(path), flush=True)


if __name__ == "__main__":
    main(parse_args())
