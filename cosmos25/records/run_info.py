"""run.json: how a run was last started."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import JsonValue, TypeAdapter

from cosmos25 import migrations

RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
Settings = dict[str, JsonValue]


@dataclass(frozen=True)
class Change:
    """A setting that was changed on resuming after `step`."""

    step: int
    setting: str
    was: JsonValue
    now: JsonValue


@dataclass(frozen=True)
class RunInfo:
    flags: Settings  # all of them, with their defaults resolved
    settings: Settings  # those that decide the weights, with the model and the data known by their hashes
    added_flags: Settings = field(default_factory=dict)  # those that an edit added
    changes: list[Change] = field(default_factory=list)
    branched_from: str | None = None  # another run's checkpoint, which this one was resumed from
    versions: dict[str, str] = field(default_factory=dict)
    dataset_commits: dict[str, str] = field(default_factory=dict)
    keeps_own_cache: bool = False  # Its raw data is not read again on resuming.
    script: str | None = None  # the name of the run's copy of the trainer
    defaults_version: int = 1
    run_id: str | None = None  # by which a repository on the Hub is known as this run's
    replaces_run: str | None = None  # the id of a run whose pushed model this one may replace

    @classmethod
    def load(cls, folder: Path) -> "RunInfo | None":
        """None where there is no run.json, or where it is not a run's."""
        try:
            content = migrations.upgrade_run(json.loads((folder / RUN_FILE).read_bytes()))
            return TypeAdapter(cls).validate_python(content)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def save(self, folder: Path) -> None:
        (folder / RUN_FILE).write_text(json.dumps(asdict(self), indent=2))
