"""Read prompts with their settings: plain text, Musubi's lines, FastVideo's validation.json and NVIDIA's files."""

import difflib
import logging
import math
import os
import re
import reprlib
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from cosmos25.data.sources.captions import clean_caption
from cosmos25.errors import InputError
from cosmos25.storage.text_files import parse_json, parse_json_lines, read_text

logger = logging.getLogger(__name__)
Entry = dict[str, Any]
MAX_FILE_BYTES = 16 * 2**20
SMALLEST = {"height": 1, "width": 1, "num_frames": 1, "num_inference_steps": 1, "seed": 0, "guidance_scale": 0.0}
KEYS = ("caption", "image_path", "video_path", *SMALLEST)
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


def read_prompt_file(path: Path) -> list[Entry]:
    """Every key of the file is used, or is named in a warning."""
    items = _read_items(path)
    if not items:
        raise InputError(f"{path} holds no prompt")
    entries = []
    unused: set[str] = set()
    for place, item in items.items():
        given = _given_keys(item, place)
        entries.append(_take_entry(given, place, path))
        for key in given.keys() - KEYS:  # other trainers' keys may stay, but a misspelt one is a mistake
            if meant := difflib.get_close_matches(key, KEYS, n=1, cutoff=0.8):
                raise InputError(f"{place}: unknown key {key!r}. Did you mean {meant[0]!r}?")
        unused |= given.keys()
    if unused:
        logger.warning(f"{path}: these keys have no effect here: {', '.join(map(repr, sorted(unused)))}")
    return entries


def checked_prompt(prompt: Any, place: str) -> str:
    """Cleaned as captions are, so that a training caption is the same text here."""
    if isinstance(prompt, str) and (cleaned := clean_caption(prompt, place)):
        return cleaned
    raise InputError(f"{place} is missing or empty, or is not text")


def _read_items(path: Path) -> dict[str, Any]:
    """What the file says for each video, by its place in the file."""
    text, suffix = read_text(path, str(path), MAX_FILE_BYTES), path.suffix.lower()
    if suffix == ".jsonl":
        return {f"{path}, line {line}": item for line, item in parse_json_lines(text, str(path))}
    if suffix in (".yaml", ".yml"):
        try:
            return _listed_items(yaml.safe_load(text), path)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid YAML ({' '.join(str(error).split())})") from error
    if suffix == ".json" or text.lstrip().startswith("{"):
        return _listed_items(parse_json(text, str(path)), path)
    if suffix in (".csv", ".tsv", ".toml", ".rtf"):
        raise InputError(f"cannot read prompts from {path}: pass plain text with one a line, or a JSON or YAML file")
    return _line_items(text, path)


def _listed_items(content: Any, path: Path) -> dict[str, Any]:
    """Keys beside the list hold for all its entries, as NVIDIA's inference_type does."""
    shared, items = {}, content
    if isinstance(content, dict):
        list_key = next((key for key in content if _folded(key) in ("data", "samples")), None)
        items = content.pop(list_key) if list_key else [{}]
        shared = content
    if isinstance(items, dict):
        items = [{"name": name} | _as_object(item) for name, item in items.items()]
    if not isinstance(items, list):
        raise InputError(f'{path} must look like {{"data": [{{"caption": "..."}}]}}')
    defaults = _given_keys(shared, str(path))
    places = (f"{path}, entry {number}" for number in range(1, len(items) + 1))
    return {place: defaults | _given_keys(item, place) for place, item in zip(places, items, strict=True)}


def _line_items(text: str, path: Path) -> dict[str, Any]:
    places = {f"{path}, line {number}": line for number, line in enumerate(text.split("\n"), start=1)}
    lines = {place: cleaned for place, line in places.items() if (cleaned := clean_caption(line, place))}
    comments = [place for place, line in lines.items() if line.startswith("#")]
    if not any(option in MUSUBI_KEYS for line in lines.values() for option in MUSUBI_OPTION.findall(line)):
        if comments:
            logger.warning(f"{comments[0]} begins with #, and is taken as a prompt: remove it if it is a comment")
        return lines
    items = {}
    for place, line in lines.items():
        if not line.startswith("#"):
            prompt, *options = map(str.strip, MUSUBI_OPTION.split(line))
            keys = (MUSUBI_KEYS.get(option, f"--{option}") for option in options[::2])
            items[place] = {"caption": prompt} | dict(zip(keys, options[1::2], strict=True))
    return items


def _folded(key: Any) -> str:
    return str(key).strip().lower()


def _as_object(item: Any) -> dict[Any, Any]:
    return item if isinstance(item, dict) else {"caption": item}


def _given_keys(item: Any, place: str) -> Entry:
    """The keys that have a value, under our names. A second name for one thing keeps its own, and stays unused."""
    given = {_folded(key): value for key, value in _as_object(item).items() if value not in (None, "")}
    for synonym, key in SYNONYMS.items():
        if synonym in given and key not in given:
            given[key] = given.pop(synonym)
    if given.get("resolution") == "none":  # NVIDIA's way to ask for the default
        del given["resolution"]
    if "resolution" in given and not given.keys() & {"height", "width"}:
        resolution = given.pop("resolution")
        if not isinstance(resolution, str) or resolution.count(",") != 1:
            raise InputError(
                f'{place}: resolution is {reprlib.repr(resolution)}, and must be "height,width", such as "704,1280"'
            )
        given["height"], given["width"] = resolution.split(",")
    return given


def _take_entry(given: Entry, place: str, file: Path) -> Entry:
    """Removes from `given` what it uses."""
    if "prompt_path" in given and "caption" not in given:
        prompt_file = _path(given.pop("prompt_path"), f"{place}: prompt_path", file)
        given["caption"] = read_text(prompt_file, str(prompt_file), MAX_FILE_BYTES)
    entry: Entry = {"prompt": checked_prompt(given.pop("caption", None), f'{place}: "caption"')}
    if "negative_prompt" in given:
        entry["negative_prompt"] = checked_prompt(given.pop("negative_prompt"), f"{place}: negative_prompt")
    if isinstance(given.get("name"), str):
        entry["name"] = given.pop("name")
    if given.pop("enable_autoregressive", False) is True:  # NVIDIA's long videos, whose length is num_output_frames
        given["total_frames"] = given.get("num_frames", NVIDIA_FRAMES)
        given["num_frames"] = given.pop("chunk_size", NVIDIA_FRAMES)
    if "total_frames" in given:
        entry["total_frames"] = _number(given.pop("total_frames"), 1, f"{place}: total_frames")
    for key in given.keys() & SMALLEST:
        entry[key] = _number(given.pop(key), SMALLEST[key], f"{place}: {key}")
    return entry | _take_start(given, place, file)


def _take_start(given: Entry, place: str, file: Path) -> Entry:
    """The picture or the video that an entry continues."""
    kind = given.pop("inference_type", None)
    if kind not in (None, *INFERENCE_TYPES):
        raise InputError(
            f"{place}: inference_type is {reprlib.repr(kind)}, and must be one of {', '.join(INFERENCE_TYPES)}"
        )
    if kind == "text2world":
        return {"image_path": None}
    # FastVideo's files often name both: the video is then the truth to compare with, and the image its start.
    key = next((key for key in ("input_path", "image_path", "video_path") if key in given), None)
    if not key:
        if kind:
            raise InputError(f"{place}: {kind} needs an input_path")
        return {}
    path = _path(given.pop(key), f"{place}: {key}", file)
    if key != "input_path":
        return {key: path}
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return {"image_path": path}
    return {"video_path": path} | ({"video_frames": 1} if kind == "image2world" else {})


def _number(text: Any, smallest: float, place: str) -> float:
    try:
        number = float(text) if type(text) in (str, int, float) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not smallest <= number < 2**53 or (isinstance(smallest, int) and not number.is_integer()):
        raise InputError(
            f"{place} is {reprlib.repr(text)}, not a {'whole ' * isinstance(smallest, int)}number from {smallest:g} up"
        )
    return type(smallest)(number)


def _path(name: Any, place: str, file: Path) -> Path:
    if not isinstance(name, str):
        raise InputError(f"{place} is not a file's name")
    for folder in (file.parent, Path()):
        for spelling in (name, PureWindowsPath(name.strip()).as_posix()):
            if os.path.isfile(folder / spelling):
                return folder / spelling
    raise InputError(f"{place} {name!r} is no file beside {file.name} or in the current folder")
