"""`Watch`, through which the loops of release b888e7b drive what is now a `Run`."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from accelerate import Accelerator

from cosmos25.cli.run_settings import Settings
from cosmos25.evaluation.history import History, Line
from cosmos25.training.run.run import Run
from cosmos25.training.seam import bind


class Watch(Run):
    def __init__(
        self,
        args: argparse.Namespace,
        accelerator: Accelerator,
        caches: Sequence[Any],
        loss: Callable[..., Any],
        load_sample: Callable[..., Any],
        write_metrics: Callable[..., Any],
    ) -> None:
        history = History.read(args.output_dir / "metrics.jsonl")
        super().__init__(
            Settings.of(args), accelerator, caches, None, bind(args, loss, load_sample, write_metrics), history
        )

    def start(self, transformer: Any, done: int, load: Callable[[int], Any]) -> tuple[Iterator[int], Any]:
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

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def finish_step(self, line: Line, clips: Sequence[Any], batches: Sequence[Any], losses: torch.Tensor) -> None:
        self.approves(line, batches, losses)
        self.log_step(line, clips)
        self.evaluate_if_due(line["step"])

    @property
    def wants_save(self) -> bool:
        return self.wants_checkpoint
