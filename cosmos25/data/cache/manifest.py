"""A cache's manifest.json. docs/file-formats.md describes its keys."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import JsonValue, TypeAdapter, ValidationError

from cosmos25.data.cache_marks import MANIFEST
from cosmos25.errors import InputError
from cosmos25.model.files import read_json

CACHE_FORMAT = 1
ROBOT_KINDS = ("actions", "states", "rewards", "successes")


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Where a robot's actions, states or rewards were read from."""

    columns: list[str]
    size: int  # the numbers in one row
    names: list[str] | None = None
    frame_skip: int  # the rows between two frames
    scale: list[float] | None = None  # a fixed one, in place of the data's statistics


@dataclass(frozen=True)
class CameraSize:
    name: str
    height: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The fields are in the order of the file's keys."""

    model: str | None = None
    revision: str | None = None
    defaults_version: int = 1
    buckets: list[str] = field(default_factory=list)
    has_automatic_buckets: bool = False
    fps: int | float
    trigger_word: str | None = None
    extras: list[str] = field(default_factory=list)
    actions: Columns | None = None
    states: Columns | None = None
    rewards: Columns | None = None
    successes: Columns | None = None
    aligned: dict[str, str] = field(default_factory=dict)
    extra_names: dict[str, list[str]] | None = None
    cameras: list[CameraSize] = field(default_factory=list)
    tiled: bool = False
    dataset_key: str | None = None
    reading: dict[str, JsonValue] = field(default_factory=dict)  # the flags that a replay reads the raw data with
    default_caption: str | None = None
    dataset_commit: str | None = None
    is_guessed: bool = False  # by a dry run that has not seen the footage
    framing: str | None = None
    vae_dtype: str | None = None  # if it is not fp32
    vae_tiling: bool = False
    caption_model: str | None = None
    corrections: list[str] | None = None
    text_features: str = "projected"
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    index: dict[str, str] = field(default_factory=dict)  # A preview lacks it if it cannot know every name yet.

    @property
    def robot_columns(self) -> dict[str, Columns]:
        found = {kind: getattr(self, kind) for kind in ROBOT_KINDS}
        return {kind: columns for kind, columns in found.items() if columns}

    @property
    def has_raw_text(self) -> bool:
        return self.text_features == "raw"

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        advice = f"the cache {folder} is damaged, or unfinished: run preprocess.py on it again"
        try:
            content = read_json(folder / MANIFEST)
        except InputError as error:
            raise InputError(f"{advice} ({error})") from error
        version = content.get("format_version")
        if version != CACHE_FORMAT:
            raise InputError(f"{folder} has cache format {version}, not {CACHE_FORMAT}: update cosmos25")
        try:
            return TypeAdapter(cls).validate_python(content)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise InputError(f"{advice} (its manifest's {key} cannot be read)") from error

    def to_json(self) -> bytes:
        """What does not apply to this cache is left out."""
        defaults = asdict(Manifest(fps=0))
        del defaults["text_features"]
        if self.cameras:
            del defaults["tiled"]
        content = {"format_version": CACHE_FORMAT, **asdict(self)}
        for key, default in defaults.items():
            if content[key] == default:
                del content[key]
        return json.dumps(content, indent=2).encode() + b"\n"
