"""What every layout is read into: a list of videos with their captions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class ClipError(Exception):
    """A video or an image cannot give the clip asked of it. The message is the cause."""


@dataclass(frozen=True, eq=False)
class EmbeddedFile:
    """A video or an image stored inside a table. `data` is a view of the memory-mapped table, not a copy."""

    data: Any


Media = Path | EmbeddedFile


class Segment(NamedTuple):
    """A stretch of a video, in seconds from its first frame. The end is not part of it."""

    start: float = 0.0
    end: float = float("inf")


WHOLE_VIDEO = Segment()


@dataclass(frozen=True)
class Sample:
    source: str
    media: Media
    captions: tuple[str, ...]
    split: str = "train"
    segment: Segment = WHOLE_VIDEO


class Skip(NamedTuple):
    source: str
    cause: str
    split: str = "train"


@dataclass
class Listing:
    """The samples of a dataset, and the entries that could not become one."""

    layout: str
    samples: list[Sample] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note_files(self, names: Sequence[str], what: str) -> None:
        """Say that these files are left out, though nothing is wrong with any listed clip."""
        if names:
            more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
            self.notes.append(f"{what}: {', '.join(names[:5])}{more}")


@dataclass(frozen=True)
class DatasetOptions:
    """Which data to read, and how to caption it. Each field is a flag of preprocess.py."""

    dataset_name: str
    dataset_config_name: str | None = None
    dataset_revision: str | None = None
    split: str = "train"
    video_column: str | None = None
    caption_column: str | None = None
    camera: Sequence[str] = ()
    max_samples: int | None = None
    default_caption: str | None = None
    trigger_word: str | None = None
