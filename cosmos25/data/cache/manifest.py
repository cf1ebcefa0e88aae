"""A cache's manifest.json. docs/cache-format.md describes its keys."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cosmos25.data.cache_marks import MANIFEST
from cosmos25.errors import InputError
from cosmos25.model.files import read_json

CACHE_FORMAT = 1
ROBOT_KINDS = ("actions", "states", "rewards")


@dataclass(frozen=True)
class Columns:
    """Where a robot's actions, states or rewards were read from."""

    columns: list[str]
    size: int  # the numbers in one row
    frame_skip: int  # the rows between two frames
    names: list[str] | None = None
    scale: list[float] | None = None  # a fixed one, in place of the data's statistics


@dataclass(frozen=True)
class CameraSize:
    name: str
    height: int
    width: int


@dataclass(frozen=True)
class Manifest:
    fps: int | float
    text_features: str = "projected"
    model: str | None = None
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    index: dict[str, str] = field(default_factory=dict)
    trigger_word: str | None = None
    caption_model: str | None = None
    extras: list[str] = field(default_factory=list)
    aligned: dict[str, str] = field(default_factory=dict)
    extra_names: dict[str, list[str]] | None = None
    actions: Columns | None = None
    states: Columns | None = None
    rewards: Columns | None = None
    framing: str | None = None
    cameras: list[CameraSize] = field(default_factory=list)
    tiled: bool = False
    dataset_commit: str | None = None
    corrections: list[str] | None = None
    is_guessed: bool = False  # by a dry run that has not seen the footage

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
        if (version := content.get("format_version")) != CACHE_FORMAT:
            raise InputError(f"{folder} has cache format {version}, not {CACHE_FORMAT}: update cosmos25")
        try:
            return TypeAdapter(cls).validate_python(content)
        except ValidationError as error:
            raise InputError(f"{advice} (its manifest's {error.errors()[0]['loc'][0]} cannot be read)") from error
