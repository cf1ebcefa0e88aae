"""Wrap a trainer's saving: mark what it makes, add to a checkpoint's record, and delete what is then needless."""

import json
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from cosmos25.convert.locating import checkpoints_in
from cosmos25.convert.training_info import BEST_FILE
from cosmos25.ranks import is_main
from cosmos25.storage.outputs import write_file
from cosmos25.trainer_types import Record
from cosmos25.training.checkpoints.ownership import claim

if TYPE_CHECKING:
    from cosmos25.training.run.supervisor import Supervisor


@contextmanager
def claiming(staging: Callable, folder: Path, is_writer: bool) -> Iterator[Path]:
    """The trainer's `staging`, for every rank, and replacing only what a run made."""
    if not is_writer:
        yield folder / ".saving"
        return
    with staging(folder) as scratch:
        yield scratch
        for entry in scratch.iterdir():
            claim(folder / entry.name)


def save_checkpoint(
    step: int,
    save_weights: Callable[[Path], None],
    optimizer: Optimizer,
    supervisor: "Supervisor | None",
    recorded: Record,
    args: Namespace,
    plumbing: SimpleNamespace,
) -> None:
    """Call it on every rank. `recorded` is the run's settings."""
    with claiming(plumbing.staging, args.output_dir, is_main()) as scratch:
        folder = scratch / f"checkpoint-{step}"
        save_weights(folder)
        state = optimizer.state_dict()
        if is_main():
            plumbing.save_training_state(folder, step, state, recorded, args)
            if supervisor:
                file = folder / "checkpoint.json"
                contents = json.loads(file.read_bytes()) | supervisor.describe_checkpoint(folder)
                file.write_text(json.dumps(contents, indent=2))
    if supervisor:
        supervisor.after_checkpoint(step)
    if is_main() and args.checkpoints_total_limit:
        checkpoints = checkpoints_in(args.output_dir)
        earlier = sorted(saved for saved in checkpoints if saved <= step)
        for saved in earlier[: -args.checkpoints_total_limit]:
            if not (supervisor and supervisor.must_keep(saved)):
                discard(checkpoints[saved])


def discard(checkpoint: Path) -> None:
    """Renamed first, so that a kill never leaves half a checkpoint."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".discarded-{time.time_ns()}")), ignore_errors=True)


def point_at_best(output: Path, best_step: int | None) -> None:
    """A run that resumed into a new folder may have left its best checkpoint behind."""
    if best_step in checkpoints_in(output):
        claim(output / BEST_FILE)
        write_file(output / BEST_FILE, json.dumps({"step": best_step}).encode())
    else:
        (output / BEST_FILE).unlink(missing_ok=True)


def tidy_checkpoints(output: Path, newest_step: int, best_step: int | None, comparable_after: int) -> None:
    """Only the newest and the best keep their copy of the metrics, or disk would grow with the square of the steps."""
    for step, checkpoint in checkpoints_in(output).items():
        if step in (newest_step, best_step) or not (checkpoint / "metrics.jsonl").exists():
            continue
        with suppress(OSError, ValueError):  # a damaged checkpoint is left as it is
            saved = json.loads((checkpoint / "checkpoint.json").read_bytes())
            if saved.get("only_as_best") and step > comparable_after:
                discard(checkpoint)
            elif "metrics_lines" in saved:
                (checkpoint / "metrics.jsonl").unlink()
