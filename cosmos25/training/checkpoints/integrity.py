"""Keep a run's files sound: one writer, weights read back, and whole checkpoints told from damaged ones."""

import hashlib
import json
import logging
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from cosmos25.convert.locating import checkpoints_in
from cosmos25.errors import fail
from cosmos25.model.files import stored_tensors

logger = logging.getLogger(__name__)


def lock_output(output: Path) -> FileLock:
    try:
        output.mkdir(parents=True, exist_ok=True)
        return FileLock(output / ".lock", blocking=False, is_singleton=True).acquire().lock
    except OSError as error:
        fail(f"another run is using {output}, or it cannot be written to: pass another --output_dir. ({error})")


def check_written(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    stored = dict(stored_tensors(folder))
    if stored.keys() != weights.keys() or not all(torch.equal(stored[key], weights[key]) for key in weights):
        fail(f"the weights in {folder} do not read back as they were written: they are not finite, or the disk is bad")


def checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in filter(Path.is_file, folder.rglob("[!.]*")):
        with path.open("rb") as file:
            sums[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return sums


def cut_short(checkpoint: Path) -> list[str]:
    """Safetensors and zip files both know their own length."""
    for path in (weights := list(checkpoint.rglob("[!.]*.safetensors"))):
        safe_open(path, "pt")
    is_there = {"the weights": bool(weights), "optimizer.pt": zipfile.is_zipfile(checkpoint / "optimizer.pt")}
    return [name for name, whole in is_there.items() if not whole]


def is_whole(checkpoint: Path) -> bool:
    """Logs what is wrong with one that is not."""
    try:
        contents = json.loads((checkpoint / "checkpoint.json").read_bytes())
        if "files" in contents:
            problem = ", ".join(name for name, _ in contents["files"].items() - checksums(checkpoint).items())
        else:  # a trainer that runs without this package writes no checksums
            problem = ", ".join(cut_short(checkpoint))
        if missing := {"format_version", "step", "settings"} - contents.keys():
            problem = f"checkpoint.json has no {min(missing)}"
    except (OSError, ValueError, AttributeError, TypeError, SafetensorError) as error:
        problem = repr(error)
    if problem:
        logger.warning(f"{checkpoint} is damaged ({problem})")
    return not problem


def set_aside(checkpoint: Path, reason: str) -> Path:
    """Kept, under a name that neither resuming nor pruning looks at."""
    return checkpoint.rename(checkpoint.with_name(f"{reason}-{time.time_ns()}-{checkpoint.name}"))


def newest_whole(checkpoints: Sequence[Path]) -> Path:
    """The last whole one. Damaged ones after it are renamed, since pruning would count them as kept."""
    for newest in reversed(range(len(checkpoints))):
        if is_whole(checkpoints[newest]):
            for damaged in checkpoints[newest + 1 :]:
                set_aside(damaged, "damaged")
            return checkpoints[newest]
    fail("no whole checkpoint is there: name another with --resume_from_checkpoint, or use a new --output_dir")


def set_aside_later(output: Path, step: int) -> None:
    """A run that goes back to `step` leaves later checkpoints behind, where `latest` must not find them."""
    for number, later in checkpoints_in(output).items():
        if number > step:
            kept = set_aside(later, "abandoned")
            logger.warning(f"The run goes on from step {step}, so {later.name} is now {kept}")
