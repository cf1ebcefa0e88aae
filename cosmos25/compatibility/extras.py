"""What the trainers of release b888e7b call `extras`. All that is not written here is as in the next release."""

from cosmos25.compatibility import seam

# isort: split
import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator

from cosmos25.errors import fail
from cosmos25.evaluation.history import History
from cosmos25.ranks import is_main
from cosmos25.trainer_types import Cache, Line, Record
from cosmos25.training import dry_run, flags, opening, optimizers
from cosmos25.training.checkpoints import integrity, ownership

checksums = integrity.checksums
lock_output = ownership.lock_output
parse_flags = flags.parse_flags
# These copies could train a parameter outside the transformer, so what is now a refusal is a warning for them.
try_largest_clip = partial(seam.try_largest_clip, refuse=logging.getLogger(__name__).warning)


def __getattr__(name: str) -> object:
    return getattr(seam, name)


def check_launch(args: Namespace, accelerator: Accelerator) -> None:
    seam.choose_precision(args.mixed_precision, is_dry_run=False)
    seam.check_launch(args, accelerator)


def check_repository(repo: str, weights: str, args: Namespace) -> None:
    seam.check_repository(repo, args)


def locate_caches(args: Namespace) -> list[Path]:
    if is_main():
        seam.check_output(args)
    return seam.locate_caches(args)


def select_clips(caches: list[Cache], args: Namespace) -> int:
    if any("actions" in cache.manifest for cache in caches):
        fail("this copy of the trainer is older than actions, and would ignore them: copy today's trainer")
    epoch_size = seam.select_clips(caches, args)
    vars(args).update(opening.settled_flags(caches, seam.settings_of(args)))
    return epoch_size


def record_run(
    folder: Path, saved: Record, model_dir: Path, caches: list[Cache], args: Namespace, schedule: Callable
) -> None:
    record = seam.begin_run(saved, None, model_dir, caches, args, schedule)
    args.settings |= record["settings"]
    (folder / "run.json").write_text(json.dumps(record, indent=2))


def make_sharded_adamw(parameters: list, eight_bit: bool, **options: float) -> object:
    if eight_bit:
        return optimizers.ShardedAdamW8bit([{"params": parameters, **options}])
    return optimizers.WholeState(torch.optim.AdamW([{"params": parameters, **options}], fused=True))


def print_cost(args: Namespace, make_trainable: Callable) -> None:
    settings = seam.settings_of(args)
    _, transformer = opening.check_start(settings, None, make_trainable, torch.device("cpu"))
    dry_run.print_cost(transformer, [], [], settings)


class Watch(seam.Run):
    def __init__(self, args: Namespace, accelerator: Accelerator, caches: list[Cache], *functions: Callable) -> None:
        loss, load_sample, log_metrics = functions
        history = History.read(args.output_dir / "metrics.jsonl")
        super().__init__(args, accelerator, caches, None, loss, load_sample, log_metrics, history)

    def start(self, transformer: torch.nn.Module, done: int, load: Callable) -> tuple[Iterator[int], Callable]:
        load = self.prefetch(load)
        with ExitStack() as started:
            started.enter_context(self.watching(transformer, done, save_on_error=None))
            self.evaluate_if_due(done)
            self.make_videos_if_due(done)
            self._cleanup = started.pop_all()
        return self._steps_after(done), load

    def _steps_after(self, done: int) -> Iterator[int]:
        for step in range(done + 1, self.settings.max_train_steps + 1):
            if self.should_stop:
                break
            yield step
            self.make_videos_if_due(step)
        self.exit_unless_finished()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *error: None) -> None:
        self._cleanup.__exit__(*error)

    def finish_step(self, line: Line, clips: list, batches: list, losses: torch.Tensor) -> None:
        self.approves(line, batches, losses)
        self.log_step(line, clips)
        self.evaluate_if_due(int(line["step"]))

    wants_save = seam.Run.wants_checkpoint
