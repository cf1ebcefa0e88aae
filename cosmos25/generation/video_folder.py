"""The folder that videos are generated into: their names, and the list of what each was made from."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np

from cosmos25.convert.weights import Weights
from cosmos25.data.samples import ClipError
from cosmos25.generation.prompts import Request
from cosmos25.storage.outputs import MARKS, check_replaceable, failing_to_write
from cosmos25.storage.video_writer import write_mp4

INDEX = "videos.jsonl"


def check_video_folder(folder: Path) -> None:
    check_replaceable(folder, [] if _lists_our_videos(folder / INDEX) else [INDEX])


def _lists_our_videos(index: Path) -> bool:
    """Datasets have files of this name too."""
    with suppress(OSError, ValueError, AttributeError), index.open("rb") as file:
        first_line = file.readline(2**20)
        return not first_line or json.loads(first_line).keys() >= {"file", "prompt", "seed"}
    return False


def reserve_name(folder: Path, words: str, seed: int) -> str:
    """A name for a video that no other has, or will get from a process that runs at the same time."""
    numbers = (re.match(r"\d+(?=-)", path.name) for path in folder.glob("*-seed*.mp4"))
    highest = max((int(number[0]) for number in numbers if number), default=0)
    with failing_to_write(folder):
        (folder / MARKS).mkdir(parents=True, exist_ok=True)
        for number in itertools.count(highest + 1):
            with suppress(FileExistsError):
                (folder / MARKS / f"video-{number}").touch(exist_ok=False)
                break
    return f"{number:04}-{slug_of(words)}-seed{seed}"


def slug_of(words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", words.lower())[:40].strip("-")


def list_video(path: Path, settings: dict[str, Any], weights: Weights) -> None:
    model = {
        "base_model": weights.base.name,
        "revision": weights.base.revision,
        "weights": [source.name for source in weights.sources],
        "lora_scale": [source.lora_scale for source in weights.sources],
        "trained_steps": [source.step for source in weights.sources],
    }
    index = path.with_name(INDEX)
    with failing_to_write(index), index.open("a") as file:
        file.write(
            json.dumps({"file": path.name} | settings | model) + "\n"
        )  # in one write, so that no other comes between


def read_mp4(path: Path) -> Iterator[np.ndarray]:
    """A file that `write_mp4` wrote, frame by frame, as it may be long."""
    with av.open(str(path.absolute())) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24", dst_color_range="JPEG")  # or PyAV 15 takes BT.709 for BT.601


def write_side_by_side(path: Path, left: Path, right: Path, request: Request) -> None:
    try:
        write_mp4(path, map(np.hstack, zip(read_mp4(left), read_mp4(right), strict=True)), request.fps)
    except (ValueError, EOFError, IndexError) as error:  # how PyAV and zip report a damaged or shortened file
        raise ClipError(f"one of the two is damaged ({error})") from error
