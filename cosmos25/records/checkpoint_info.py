"""checkpoint.json: the run and the step that a checkpoint is of, and its files' checksums."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from cosmos25 import migrations
from cosmos25.errors import InputError
from cosmos25.records.run_info import METRICS_FILE, Change, Settings

CHECKPOINT_FILE = "checkpoint.json"
CHECKPOINT_FORMAT = 1


class DamagedCheckpointError(InputError):
    """An earlier checkpoint may do."""


@dataclass(frozen=True)
class HeldOutInfo:
    """What the held-out loss is measured on."""

    clips: list[int] = field(default_factory=list)  # each one's seed
    fingerprint: str | None = None
    losses: dict[int, list[float]] = field(default_factory=dict)  # each clip's, at step 0, the best step and this one
    since: int = 0  # Losses up to this step, if it is not 0, measured something else.


@dataclass(frozen=True)
class CheckpointInfo:
    step: int
    settings: Settings
    script: str | None = None
    files: dict[str, str] | None = None  # each one's XXH3-64 checksum
    metrics_lines: int | None = None
    defaults_version: int = 1
    is_temporary: bool = False  # It goes once it is neither the newest nor the best.
    held_out: HeldOutInfo = HeldOutInfo()
    added_flags: Settings = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def load(cls, checkpoint: Path) -> "CheckpointInfo":
        try:
            content = json.loads((checkpoint / CHECKPOINT_FILE).read_bytes())
            version = content["format_version"]
            if version == CHECKPOINT_FORMAT:
                return TypeAdapter(cls).validate_python(migrations.upgrade_checkpoint(content))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{checkpoint} is damaged ({CHECKPOINT_FILE}: {error!r})") from error
        raise InputError(f"{checkpoint} has format {version}, not {CHECKPOINT_FORMAT}: update cosmos25")

    def save(self, checkpoint: Path) -> None:
        content = {"format_version": CHECKPOINT_FORMAT} | asdict(self)
        (checkpoint / CHECKPOINT_FILE).write_text(json.dumps(content, indent=2))

    def read_metrics(self, checkpoint: Path) -> bytes:
        """metrics.jsonl up to this step. Most checkpoints keep no copy, since the run's own begins with those lines."""
        for file in (checkpoint / METRICS_FILE, checkpoint.absolute().parent / METRICS_FILE):
            if file.is_file():
                lines = file.read_bytes().splitlines(keepends=True)
                return b"".join(lines[: self.metrics_lines])
        return b""


def checkpoints_in(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {}
    for path in run.glob("checkpoint-*"):
        step = path.name.removeprefix("checkpoint-")
        if step.isdecimal():
            found[int(step)] = path
    return dict(sorted(found.items()))
