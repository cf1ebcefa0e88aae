"""What to make videos of: prompts from flags, a text file or FastVideo's validation.json."""

import dataclasses
import difflib
import math
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import xxhash

from cosmos25.data.frames.video import read_clip, read_last_frames
from cosmos25.data.samples import ClipError
from cosmos25.data.sources.captions import clean_caption
from cosmos25.errors import fail
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.storage.text_files import FormatError, parse_json, parse_json_lines, read_text

MAX_FILE_BYTES = 16 * 2**20
MAX_STEPS = 1000  # the scheduler has no more timesteps
VIDEO_CONDITION_FRAMES = 5  # two latent frames
SMALLEST = {"height": 1, "width": 1, "num_frames": 1, "num_inference_steps": 1, "seed": 0, "guidance_scale": 0.0}
KEYS = ("caption", "image_path", "video_path", *SMALLEST)
Entry = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """All that decides a video, but for the model."""

    prompt: str
    height: int
    width: int
    num_frames: int
    num_inference_steps: int
    guidance_scale: float
    seed: int = 0
    first_frames: np.ndarray | None = None  # uint8 [frames, height, width, 3] to go on from

    @property
    def digest(self) -> str:
        settings = [self.prompt, *(getattr(self, name) for name in SMALLEST)]
        pixels = b"" if self.first_frames is None else self.first_frames.tobytes()
        return xxhash.xxh32_hexdigest(ascii(settings).encode() + pixels)


def read_entries(prompts: list[str] | None, file: str | Path | None) -> list[Entry]:
    """Each prompt with the settings that its file gives it."""
    entries: list[Entry] = [{"prompt": _checked_prompt(prompt, "a prompt")} for prompt in prompts or ()]
    if not file:
        return entries
    path = Path(file)
    try:
        text = read_text(path, str(path), MAX_FILE_BYTES)
        if path.suffix.lower() == ".jsonl":
            found = [_entry(item, f"{path}, line {line}", path) for line, item in parse_json_lines(text, str(path))]
        elif path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            found = _json_entries(parse_json(text, str(path)), path)
        elif path.suffix.lower() in (".csv", ".tsv", ".yaml", ".yml", ".rtf"):
            fail(f"cannot read prompts from {path}: pass a .txt file with one a line, or a validation.json")
        else:
            lines = (clean_caption(line, f"{path}, line {n}") for n, line in enumerate(text.split("\n"), start=1))
            found = [{"prompt": line} for line in lines if line]
    except FormatError as error:
        fail(str(error))
    if not found:
        fail(f"{path} holds no prompt")
    return entries + found


def make_request(entry: Entry, defaults: dict[str, Any]) -> Request:
    """Fill an entry's gaps from `defaults`, and read the frames that it starts from."""
    settings = defaults | entry
    image, video = settings.pop("image_path", None), settings.pop("video_path", None)
    size = {"height": settings["height"], "width": settings["width"]}
    check_clip_shape(**size, num_frames=settings["num_frames"])
    if settings["num_inference_steps"] > MAX_STEPS:
        fail(f"num_inference_steps {settings['num_inference_steps']} is past the limit of {MAX_STEPS}")
    if not image and not video:
        return Request(**settings)
    count = 1 if image else VIDEO_CONDITION_FRAMES
    if settings["num_frames"] <= count:
        fail(f"{image or video} fills {count} of the frames, leaving none to make: ask for {count + 4} or more")
    try:
        frames = (read_clip if image else read_last_frames)(Path(image or video), **size, num_frames=count)
    except ClipError as error:
        fail(f"cannot start a video from {image or video}: {error}")
    return Request(**settings, first_frames=frames)


def _json_entries(content: Any, path: Path) -> list[Entry]:
    items = content.get("data", [content]) if isinstance(content, dict) else content
    if not isinstance(items, list):
        fail(f'{path} must look like {{"data": [{{"caption": "..."}}]}}')
    return [_entry(item, f"{path}, entry {number}", path) for number, item in enumerate(items, start=1)]


def _entry(item: Any, place: str, file: Path) -> Entry:
    item = item if isinstance(item, dict) else {"caption": item}
    given = {key.strip().lower(): value for key, value in item.items() if value not in (None, "")}
    for key in given.keys() - KEYS:  # other trainers' keys may stay, but a misspelt one would be lost unseen
        if meant := difflib.get_close_matches(key, KEYS, n=1, cutoff=0.8):
            fail(f"{place}: unknown key {key!r}. Did you mean {meant[0]!r}?")
    entry: Entry = {"prompt": _checked_prompt(given.get("caption", given.get("prompt")), f'{place}: "caption"')}
    for key in given.keys() & SMALLEST:
        entry[key] = _number(given[key], SMALLEST[key], f"{place}: {key}")
    # FastVideo's files often name both: the video is then the truth to compare with, and the image its start.
    if media_key := next((key for key in ("image_path", "video_path") if key in given), None):
        entry[media_key] = _media_path(given[media_key], f"{place}: {media_key}", file)
    return entry


def _checked_prompt(prompt: Any, place: str) -> str:
    """Cleaned as captions are, so that a training caption is the same text here."""
    try:
        if isinstance(prompt, str) and (cleaned := clean_caption(prompt, place)):
            return cleaned
    except FormatError as error:
        fail(str(error))
    fail(f"{place} is missing or empty, or is not text")


def _number(text: Any, smallest: float, place: str) -> float:
    try:
        number = float(text) if isinstance(text, str) else math.nan
    except ValueError:
        number = math.nan
    if not smallest <= number < 2**53 or (isinstance(smallest, int) and not number.is_integer()):
        fail(f"{place} is {text!r}, not a {'whole ' * isinstance(smallest, int)}number from {smallest:g} up")
    return type(smallest)(number)


def _media_path(name: Any, place: str, file: Path) -> Path:
    if isinstance(name, str):
        for folder in (file.parent, Path()):
            for spelling in (name, PureWindowsPath(name.strip()).as_posix()):
                if os.path.isfile(folder / spelling):
                    return folder / spelling
    fail(f"{place} {name!r} is no file beside {file.name} or in the current folder")
