"""The folder that videos are generated into: their names, and the list of what each was made from."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError
from cosmos25.generation.guardrail import BlockedError
from cosmos25.generation.video_files import read_mp4
from cosmos25.storage.outputs import MARKS, check_replaceable, failing_to_write
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)
INDEX = "videos.jsonl"
MAX_SLUG_LENGTH = 40


class VideoFolder:
    def __init__(self, path: Path) -> None:
        """Refuses a folder that cannot be written to. Nothing is written yet."""
        check_replaceable(path, [] if _lists_our_videos(path / INDEX) else [INDEX])
        self.path = path
        self.num_blocked = 0

    def reserve(self, words: str, seed: int) -> Path:
        """A path for a video that no other has, or will get from a process that runs at the same time."""
        numbers = (re.match(r"\d+(?=-)", path.name) for path in self.path.glob("*-seed*.mp4"))
        highest = max((int(number[0]) for number in numbers if number), default=0)
        with failing_to_write(self.path):
            (self.path / MARKS).mkdir(parents=True, exist_ok=True)
            for number in itertools.count(highest + 1):
                with suppress(FileExistsError):
                    (self.path / MARKS / f"video-{number}").touch(exist_ok=False)
                    break
        return self.path / f"{number:04}-{slug_of(words)}-seed{seed}.mp4"

    @contextmanager
    def adding(self, path: Path, settings: Mapping[str, object], weights: Weights) -> Iterator[None]:
        """Write the video inside this. It is then listed or, if the guardrail blocks it, counted."""
        try:
            yield
        except BlockedError:
            logger.error(f"The safety checker blocked {path.name}")
            self.num_blocked += 1
            return
        line = {
            "file": path.name,
            **settings,
            "base_model": weights.base.name,
            "revision": weights.base.revision,
            "weights": [source.name for source in weights.sources],
            "lora_scale": [source.lora_scale for source in weights.sources],
            "trained_steps": [source.step for source in weights.sources],
        }
        index = self.path / INDEX
        with failing_to_write(index), index.open("a") as file:
            file.write(json.dumps(line) + "\n")  # in one write, so that no other process comes between


def _lists_our_videos(index: Path) -> bool:
    """Datasets have files of this name too."""
    with suppress(OSError, ValueError, AttributeError), index.open("rb") as file:
        first_line = file.readline(2**20)
        return not first_line or json.loads(first_line).keys() >= {"file", "prompt", "seed"}
    return False


def slug_of(words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", words.lower())[:MAX_SLUG_LENGTH].strip("-")


def beside(path: Path, ending: str) -> Path:
    """The path of a video that belongs with this one."""
    return path.with_stem(f"{path.stem}-{ending}")


def save_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    with failing_to_write(path):
        write_mp4(path, frames, fps)
    logger.info(f"Saved {path}")


def write_side_by_side(path: Path, left: Path, right: Path, fps: float) -> None:
    pairs = zip(read_mp4(left), read_mp4(right), strict=True)
    with failing_to_write(path):
        try:
            write_mp4(path, map(np.hstack, pairs), fps)
        except (ValueError, EOFError, IndexError) as error:  # how PyAV and zip report a damaged or shortened file
            raise InputError(f"cannot put {left} beside {right}, since one of the two is damaged ({error})") from error
