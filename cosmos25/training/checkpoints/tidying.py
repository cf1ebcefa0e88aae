"""After a checkpoint is saved: point at the best one, and delete what the new one has made needless."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

from cosmos25.convert.locating import checkpoints_in
from cosmos25.convert.training_info import BEST_FILE
from cosmos25.storage.outputs import claim, write_file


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
                # Renamed first, so that a kill never leaves half a checkpoint.
                shutil.rmtree(checkpoint.rename(output / f".discarded-{time.time_ns()}"))
            elif "metrics_lines" in saved:
                (checkpoint / "metrics.jsonl").unlink()
