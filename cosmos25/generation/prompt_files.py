"""Read prompts with their settings: plain text, Musubi's lines, FastVideo's validation.json and NVIDIA's files."""

import difflib
import logging
import math
import os
import re
import reprlib
from pathlib import Path, PureWindowsPath
from typing import TypedDict

import yaml

from cosmos25.data.sources.captions import clean_caption
from cosmos25.errors import InputError
from cosmos25.storage.text_files import parse_json, parse_json_lines, read_text

logger = logging.getLogger(__name__)


class Entry(TypedDict, total=False):
    """What a file or the flags say of one video."""

    prompt: str
    negative_prompt: str
    name: str
    height: int
    width: int
    num_frames: int
    total_frames: int
    fps: float
    num_inference_steps: int
    guidance_scale: float
    seed: int
    image_path: Path | dict[str, Path] | None  # A dict has a file for each camera.
    video_path: Path | dict[str, Path] | None
    video_frames: int  # how many of the video's last frames to continue from


Fields = dict[str, object]  # an entry as the file has it, under our names
MAX_FILE_BYTES = 16 * 2**20
KEYS = (
    "caption",
    "image_path",
    "video_path",
    "height",
    "width",
    "num_frames",
    "num_inference_steps",
    "seed",
    "guidance_scale",
)
SYNONYMS = {
    "prompt": "caption",
    "image": "image_path",
    "video": "video_path",
    "num_output_frames": "num_frames",
    "num_steps": "num_inference_steps",
    "guidance": "guidance_scale",
}
MUSUBI_OPTION = re.compile(r"\s--([a-z]{1,3})\s")
MUSUBI_KEYS = {
    "w": "width",
    "h": "height",
    "f": "num_frames",
    "d": "seed",
    "s": "num_inference_steps",
    "l": "guidance_scale",
    "n": "negative_prompt",
    "i": "image_path",
    "v": "video_path",
}
INFERENCE_TYPES = ("text2world", "image2world", "video2world")
NVIDIA_FRAMES = 77  # its default for a video and for a chunk
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")
LARGEST_NUMBER = 2**53  # A float holds every whole number below it.


def read_prompt_file(path: Path) -> list[Entry]:
    """Every key of the file is used, or is named in a warning."""
    items = _read_items(path)
    if not items:
        raise InputError(f"{path} holds no prompt")
    entries = []
    unused: set[str] = set()
    for place, item in items.items():
        fields = _fields_of(item, place)
        entries.append(_take_entry(fields, place, path))
        for key in fields.keys() - KEYS:  # Other trainers' keys may stay, but a misspelt one is a mistake.
            if meant := difflib.get_close_matches(key, KEYS, n=1, cutoff=0.8):
                raise InputError(f"{place}: unknown key {key!r}. Did you mean {meant[0]!r}?")
        unused |= fields.keys()
    if unused:
        names = ", ".join(repr(key) for key in sorted(unused))
        logger.warning(f"{path}: these keys have no effect here: {names}")
    return entries


def checked_prompt(prompt: object, place: str) -> str:
    """Cleaned as captions are, so that a training caption is the same text here."""
    cleaned = clean_caption(prompt, place) if isinstance(prompt, str) else None
    if not cleaned:
        raise InputError(f"{place} is missing or empty, or is not text")
    return cleaned


def _read_items(path: Path) -> dict[str, object]:
    """What the file says for each video, by its place in the file."""
    text = read_text(path, str(path), MAX_FILE_BYTES)
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return {f"{path}, line {line}": item for line, item in parse_json_lines(text, str(path))}
    if suffix in (".yaml", ".yml"):
        return _listed_items(_parse_yaml(text, path), path)
    if suffix == ".json" or text.lstrip().startswith("{"):
        return _listed_items(parse_json(text, str(path)), path)
    if suffix in (".csv", ".tsv", ".toml", ".rtf"):
        raise InputError(f"cannot read prompts from {path}: pass plain text with one a line, or a JSON or YAML file")
    return _line_items(text, path)


def _parse_yaml(text: str, path: Path) -> object:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML ({cause})") from error


def _listed_items(content: object, path: Path) -> dict[str, object]:
    """Keys beside the list hold for all its entries, as NVIDIA's inference_type does."""
    shared = {}
    items = content
    if isinstance(content, dict):
        shared = dict(content)
        list_key = next((key for key in content if _normalize_key(key) in ("data", "samples")), None)
        items = shared.pop(list_key) if list_key else [{}]
    if isinstance(items, dict):
        items = [{"name": name} | _as_object(item) for name, item in items.items()]
    if not isinstance(items, list):
        raise InputError(f'{path} must look like {{"data": [{{"caption": "..."}}]}}')
    defaults = _fields_of(shared, str(path))
    by_place = {f"{path}, entry {number}": item for number, item in enumerate(items, start=1)}
    return {place: defaults | _fields_of(item, place) for place, item in by_place.items()}


def _line_items(text: str, path: Path) -> dict[str, object]:
    lines = {}
    for number, line in enumerate(text.split("\n"), start=1):
        place = f"{path}, line {number}"
        if cleaned := clean_caption(line, place):
            lines[place] = cleaned
    comments = [place for place, line in lines.items() if line.startswith("#")]
    options = {option for line in lines.values() for option in MUSUBI_OPTION.findall(line)}
    if options & MUSUBI_KEYS.keys():
        return {place: _musubi_item(line) for place, line in lines.items() if not line.startswith("#")}
    if comments:
        logger.warning(f"{comments[0]} begins with #, and is taken as a prompt: remove it if it is a comment")
    return dict(lines)


def _musubi_item(line: str) -> Fields:
    prompt, *words = (word.strip() for word in MUSUBI_OPTION.split(line))
    item: Fields = {"caption": prompt}
    for option, value in zip(words[::2], words[1::2], strict=True):
        item[MUSUBI_KEYS.get(option, f"--{option}")] = value
    return item


def _normalize_key(key: object) -> str:
    return str(key).strip().lower()


def _as_object(item: object) -> dict:
    return item if isinstance(item, dict) else {"caption": item}


def _fields_of(item: object, place: str) -> Fields:
    """The keys that have a value. A second name for one thing keeps its own, and stays unused."""
    fields = {_normalize_key(key): value for key, value in _as_object(item).items() if value not in (None, "")}
    for synonym, key in SYNONYMS.items():
        if synonym in fields and key not in fields:
            fields[key] = fields.pop(synonym)
    if fields.get("resolution") == "none":  # NVIDIA's way to ask for the default
        del fields["resolution"]
    if "resolution" in fields and not fields.keys() & {"height", "width"}:
        resolution = fields.pop("resolution")
        if not isinstance(resolution, str) or resolution.count(",") != 1:
            raise InputError(
                f'{place}: resolution is {reprlib.repr(resolution)}, and must be "height,width", such as "704,1280"'
            )
        fields["height"], fields["width"] = resolution.split(",")
    return fields


def _take_entry(fields: Fields, place: str, file: Path) -> Entry:
    """Like the other `_take` functions, it removes from `fields` what it uses."""
    return _take_texts(fields, place, file) | _take_numbers(fields, place) | _take_start(fields, place, file)


def _take_texts(fields: Fields, place: str, file: Path) -> Entry:
    if "prompt_path" in fields and "caption" not in fields:
        prompt_file = _find_file(fields.pop("prompt_path"), f"{place}: prompt_path", file)
        fields["caption"] = read_text(prompt_file, str(prompt_file), MAX_FILE_BYTES)
    entry = Entry(prompt=checked_prompt(fields.pop("caption", None), f'{place}: "caption"'))
    if "negative_prompt" in fields:
        entry["negative_prompt"] = checked_prompt(fields.pop("negative_prompt"), f"{place}: negative_prompt")
    if isinstance(fields.get("name"), str):
        entry["name"] = str(fields.pop("name"))
    return entry


def _take_numbers(fields: Fields, place: str) -> Entry:
    if fields.pop("enable_autoregressive", False) is True:  # NVIDIA's long videos, whose length is num_output_frames
        fields["total_frames"] = fields.get("num_frames", NVIDIA_FRAMES)
        fields["num_frames"] = fields.pop("chunk_size", NVIDIA_FRAMES)
    entry = Entry()
    for key in ("total_frames", "height", "width", "num_frames", "num_inference_steps"):
        if key in fields:
            entry[key] = _whole_number(fields.pop(key), 1, f"{place}: {key}")
    if "seed" in fields:
        entry["seed"] = _whole_number(fields.pop("seed"), 0, f"{place}: seed")
    if "guidance_scale" in fields:
        entry["guidance_scale"] = _non_negative_number(fields.pop("guidance_scale"), f"{place}: guidance_scale")
    return entry


def _take_start(fields: Fields, place: str, file: Path) -> Entry:
    """The picture or the video that an entry continues."""
    kind = fields.pop("inference_type", None)
    if kind not in (None, *INFERENCE_TYPES):
        raise InputError(
            f"{place}: inference_type is {reprlib.repr(kind)}, and must be one of {', '.join(INFERENCE_TYPES)}"
        )
    if kind == "text2world":
        return Entry(image_path=None)
    # FastVideo's files often name both: the video is then the truth to compare with, and the image its start.
    key = next((key for key in ("input_path", "image_path", "video_path") if key in fields), None)
    if not key and kind:
        raise InputError(f"{place}: {kind} needs an input_path")
    if not key:
        return Entry()

    path = _find_file(fields.pop(key), f"{place}: {key}", file)
    if key == "image_path" or (key == "input_path" and path.suffix.lower() in IMAGE_SUFFIXES):
        return Entry(image_path=path)
    if key == "input_path" and kind == "image2world":
        return Entry(video_path=path, video_frames=1)
    return Entry(video_path=path)


def _whole_number(value: object, smallest: int, place: str) -> int:
    number = _as_float(value)
    if not (smallest <= number < LARGEST_NUMBER and number.is_integer()):
        raise InputError(f"{place} is {reprlib.repr(value)}, not a whole number from {smallest} up")
    return int(number)


def _non_negative_number(value: object, place: str) -> float:
    number = _as_float(value)
    if not 0 <= number < LARGEST_NUMBER:
        raise InputError(f"{place} is {reprlib.repr(value)}, not a number from 0 up")
    return number


def _as_float(value: object) -> float:
    """NaN for what is no number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def _find_file(name: object, place: str, prompt_file: Path) -> Path:
    if not isinstance(name, str):
        raise InputError(f"{place} is not a file's name")
    for folder in (prompt_file.parent, Path()):
        for spelling in (name, PureWindowsPath(name.strip()).as_posix()):
            if os.path.isfile(folder / spelling):
                return folder / spelling
    raise InputError(f"{place} {name!r} is no file beside {prompt_file.name} or in the current folder")
