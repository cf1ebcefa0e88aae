"""Keep a run's files sound: weights read back, and whole checkpoints told from damaged ones."""

import json
import logging
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from cosmos25.convert.locating import checkpoints_in
from cosmos25.errors import InputError
from cosmos25.model.files import stored_tensors
from cosmos25.storage.outputs import write_file

logger = logging.getLogger(__name__)


def check_written(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    stored = dict(stored_tensors(folder))
    if not all(key in stored and torch.equal(stored[key], weights[key]) for key in weights):
        raise InputError(
            f"the weights in {folder} do not read back as they were written: they are not finite, or the disk is bad"
        )


def checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in filter(Path.is_file, folder.rglob("[!.]*")):
        digest = xxhash.xxh3_64()
        with path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
        sums[path.relative_to(folder).as_posix()] = digest.hexdigest()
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


def newest_whole(checkpoints: Sequence[Path]) -> Path:
    whole = next(filter(is_whole, reversed(checkpoints)), None)
    if whole:
        return whole
    raise InputError(
        "no whole checkpoint is there: name another with --resume_from_checkpoint, or use a new --output_dir"
    )


def set_aside_later(output: Path, step: int, reason: str) -> None:
    """A run that goes back to `step` keeps later checkpoints under names that neither resuming nor pruning looks at."""
    for number, later in checkpoints_in(output).items():
        if number > step:
            if reason == "abandoned":  # The run's own file is about to tell another story.
                with suppress(OSError, ValueError):
                    write_file(later / "metrics.jsonl", metrics_of(later))
            kept = later.rename(later.with_name(f"{reason}-{time.time_ns()}-{later.name}"))
            logger.warning(f"The run resumes from step {step}, so {later.name} is now {kept}")


def metrics_of(checkpoint: Path) -> bytes:
    """metrics.jsonl up to a checkpoint. An older one has no copy, since the run's own file begins with those lines."""
    count = json.loads((checkpoint / "checkpoint.json").read_bytes()).get("metrics_lines")
    for file in (checkpoint / "metrics.jsonl", checkpoint.absolute().parent / "metrics.jsonl"):
        if file.is_file():
            return b"".join(file.read_bytes().splitlines(keepends=True)[:count])
    return b""
