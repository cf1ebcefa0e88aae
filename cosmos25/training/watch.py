"""When each extra acts during a run: signals, steps that are not finite, evaluation, and saving out of turn."""

import argparse
import contextlib
import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from accelerate import Accelerator

from cosmos25.errors import fail
from cosmos25.evaluation.history import Line
from cosmos25.evaluation.monitor import Monitor
from cosmos25.training.checkpoints.repository import push_checkpoint
from cosmos25.training.clips.prefetch import Prefetcher
from cosmos25.training.throughput import Throughput, peak_bytes

logger = logging.getLogger(__name__)
REQUEUE_STATUS = 75  # EX_TEMPFAIL: stopped on request, with a checkpoint to go on from
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class Watch:
    """A context around the loop. A rank's `notes` travel with the step's metrics, so all ranks act together.

    Make it before the transformer loads, since it may need the memory to encode validation prompts.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        accelerator: Accelerator,
        caches: Sequence[Any],
        loss: Callable[..., torch.Tensor],
        load_sample: Callable[..., dict[str, Any]],
        write_metrics: Callable[[Line, argparse.Namespace], None],
    ) -> None:
        self.args, self.accelerator, self.write_metrics = args, accelerator, write_metrics
        self.monitor = Monitor(args, accelerator, caches, loss=loss, load_sample=load_sample)
        self.throughput = Throughput(caches)
        self.wants_save = False
        self._is_signalled = self._is_stopping = False
        self._bad_steps = 0
        self._profiler: torch.profiler.profile | None = None
        self._cleanup = contextlib.ExitStack()

    def start(self, transformer: Any, done: int, load: Callable[[int], Any]) -> tuple[Iterator[int], Prefetcher]:
        """Evaluate the starting point. Returns the steps to take, and a `load` that works ahead."""
        self.transformer, self._load = transformer, Prefetcher(load, self.accelerator.device)
        if not self.monitor.history.evaluations and not done:
            self._log(self.monitor.evaluate(0, transformer))
        self.monitor.make_videos(done, transformer)
        return self._steps_after(done), self._load

    def _steps_after(self, done: int) -> Iterator[int]:
        for step in range(done + 1, self.args.max_train_steps + 1):
            if self.monitor.should_stop:
                return
            yield step
            self.monitor.make_videos(step, self.transformer)  # after the step's save, so they can cost no training

    def __enter__(self) -> Self:
        self._last_saved = time.monotonic()
        for finish in (self.monitor.close, self.throughput.log_shares, self._load.close):
            self._cleanup.callback(finish)
        for number in STOP_SIGNALS:
            self._cleanup.callback(signal.signal, number, signal.signal(number, self._note_signal))
        if self.args.profile and self.accelerator.is_main_process:
            profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
                on_trace_ready=lambda done: done.export_chrome_trace(str(self.args.output_dir / "trace.json")),
                record_shapes=True,
                acc_events=True,
            )
            self._profiler = self._cleanup.enter_context(profiler)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        if self._bad_steps > 1 and self.accelerator.is_main_process:
            logger.warning(f"The last {self._bad_steps} steps were not finite: these weights have probably diverged")

    def _note_signal(self, number: int, _: object) -> None:
        self._is_signalled = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C interrupts at once

    def notes(self) -> dict[str, float]:
        return {
            "data_wait_seconds": self._load.waited_seconds,
            "peak_memory_gib": peak_bytes(self.accelerator.device) / 2**30,
            "signalled": self._is_signalled,
            "overdue": time.monotonic() - self._last_saved > 60 * (self.args.checkpointing_minutes or math.inf),
        }

    def finish_step(self, line: Line, clips: Sequence[Any], batches: Sequence[Any], losses: torch.Tensor) -> None:
        """`clips` are the global batch's, `batches` and `losses` this rank's."""
        step, line = line["step"], line | self.throughput.measure(clips, line["step_seconds"])
        self._is_stopping, is_overdue = bool(line.pop("signalled")), bool(line.pop("overdue"))
        self._log(line)
        if self._profiler:
            self._profiler.step()
        self._bad_steps = 0 if math.isfinite(line["loss"] + line["grad_norm"]) else self._bad_steps + 1
        if self._bad_steps:
            logger.error(f"Step {step} is not applied: {blame(batches, losses)}")
        if self._bad_steps >= self.args.max_nonfinite_steps:
            fail(f"{self._bad_steps} steps in a row were not finite. Look at the clips named, or lower --learning_rate")
        self._log(self.monitor.evaluate(step, self.transformer))
        self.wants_save = self._is_stopping or is_overdue or self.monitor.wants_checkpoint(step)

    def _log(self, line: Line | None) -> None:
        if line and self.accelerator.is_main_process:
            self.write_metrics(line, self.args)
            self.monitor.log(line)

    def spares(self, step: int) -> bool:
        """Whether that step's checkpoint must outlive pruning. In a bad patch, old ones may be the only good ones."""
        return step == self.monitor.best_step or self._bad_steps > 0

    def after_checkpoint(self, step: int) -> None:
        """Restart the clock, and exit if a signal asked for this checkpoint."""
        if self.args.hub_push_checkpoints and self.accelerator.is_main_process:
            push_checkpoint(step, self.args)
        self._last_saved = time.monotonic()
        if self._is_stopping:
            logger.info(f"Saved and stopped after step {step}. Go on with --resume_from_checkpoint latest")
            self.accelerator.wait_for_everyone()  # the first rank to exit makes the launcher end the others
            sys.exit(REQUEUE_STATUS)


def blame(batches: Sequence[Any], losses: torch.Tensor) -> str:
    sources = [source for batch in batches for source in batch["source"]]
    bad = [source for source, loss in zip(sources, losses.tolist(), strict=True) if not math.isfinite(loss)]
    return f"the loss is not finite on {bad}" if bad else f"the gradient is not finite; this process had {sources}"
