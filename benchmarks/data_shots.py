"""Finding shots, beside PySceneDetect's adaptive detector, on recordings that are joined from your videos.

    python benchmarks/data_shots.py --videos FILE FILE ...

Each video must be a single shot for its first 4 seconds. It needs `pip install imageio-ffmpeg scenedetect`.
"""

import argparse
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import scenedetect

from cosmos25.data.frames.shots import find_shots

HEIGHT, WIDTH, FPS = 216, 384, 24
LENGTH = 2 * FPS  # Of a shot, in frames.
SLACK = FPS // 2  # How far, in frames, a cut may lie from the join.
Recording = tuple[str, np.ndarray, bool]  # Its kind, its frames, and whether a second shot begins at LENGTH.


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--videos", type=Path, nargs="+", required=True, help="Two or more videos without cuts.")
    return parser.parse_args(argv)


def ffmpeg(arguments: str, path: Path, *more: str, data: bytes | None = None) -> bytes:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *arguments.split(), path, *more]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def read(path: Path) -> np.ndarray:
    raw = ffmpeg("-i", path, *f"-t 4 -r {FPS} -s {WIDTH}x{HEIGHT} -pix_fmt rgb24 -f rawvideo -".split())
    return np.frombuffer(raw, np.uint8).reshape(-1, HEIGHT, WIDTH, 3)


def blend(frames: np.ndarray, level: int, shares: np.ndarray | float) -> np.ndarray:
    shares = np.asarray(shares, np.float32).reshape(-1, 1, 1, 1)
    return (frames * (1 - shares) + level * shares).round().astype(np.uint8)


def boxed(frames: np.ndarray, down: int, across: int) -> np.ndarray:
    inner = frames[:, ::down, ::across]
    bars = (np.array(frames.shape) - inner.shape) // 2
    return np.pad(inner, np.stack([bars, bars], axis=1))


def recordings(video: np.ndarray, other: np.ndarray) -> Iterator[Recording]:
    joined = np.concatenate([video[:LENGTH], other[:LENGTH]])
    numbers = np.arange(2 * LENGTH)
    yield "a plain cut", joined, True
    for darkness in (0.7, 0.85, 0.93):
        yield "a cut in the dark", blend(joined, 0, darkness), True
    for frames in (boxed(joined, 2, 1), boxed(joined, 1, 3), boxed(blend(joined, 0, 0.7), 2, 2)):
        yield "a cut between bars", frames, True
    for colour, level in (("black", 0), ("white", 255)):
        for length in (3, 12, 36):
            shares = np.clip(1 - abs(numbers - LENGTH + 0.25) / length, 0, 1)
            yield f"a fade through {colour}", blend(joined, level, shares), True

    for length, strength in ((1, 0.5), (1, 1), (2, 0.8), (3, 1)):
        frames = video[:LENGTH]
        is_lit = np.isin(numbers[:LENGTH], range(FPS, FPS + length))
        yield "a flash", blend(frames, 255, strength * is_lit), False
    yield "fast motion", video[:: min(4, len(video) // FPS)], False
    yield "fast motion", video[::3].repeat(3, axis=0)[: 2 * LENGTH], False
    pan = (1 + np.sin(numbers[:LENGTH] / 4)) * WIDTH / 4
    shake = np.random.default_rng(0).integers(WIDTH // 24, size=LENGTH)
    for lefts in (pan.astype(int), shake):
        views = [frame[:, left : left + WIDTH // 2] for frame, left in zip(video, lefts, strict=False)]
        yield "fast motion", np.repeat(views, 2, axis=2), False


def write(path: Path, frames: np.ndarray) -> None:
    source = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {FPS} -i -"
    ffmpeg(f"{source} -pix_fmt yuv420p -preset veryfast -threads 1", path, data=frames.tobytes())


def ours(path: Path) -> list[float]:
    return [start * FPS for _, start in find_shots(path).cuts]


def cuts_by(detector: scenedetect.SceneDetector, path: Path) -> list[float]:
    return [start.frame_num for start, _ in scenedetect.detect(str(path), detector)[1:]]


def adaptive(path: Path) -> list[float]:
    return cuts_by(scenedetect.AdaptiveDetector(), path)


def adaptive_and_threshold(path: Path) -> list[float]:
    return adaptive(path) + cuts_by(scenedetect.ThresholdDetector(), path)


def is_right(cuts: list[float], has_two_shots: bool) -> bool:
    """The blank middle of a fade may be a shot of its own."""
    return bool(cuts) == has_two_shots and all(abs(cut - LENGTH) <= SLACK for cut in cuts)


def main(args: argparse.Namespace) -> None:
    videos = [read(path) for path in args.videos]
    counts: dict[str, Counter] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recording.mp4")
        for video, other in zip(videos, [*videos[1:], videos[0]], strict=True):
            for kind, frames, has_two_shots in recordings(video, other):
                write(path, frames)
                counts[kind]["recordings"] += 1
                for detector in (ours, adaptive, adaptive_and_threshold):
                    counts[kind][detector.__name__] += is_right(detector(path), has_two_shots)
    for kind, count in counts.items():
        print(f"{kind}: {dict(count)}")


if __name__ == "__main__":
    main(parse_args())
