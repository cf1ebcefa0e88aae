"""Watch over the training loop: signals, bad steps, evaluation, and when a checkpoint is due."""

import logging
import math
import signal
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel

from cosmos25.errors import InputError
from cosmos25.evaluation.history import History
from cosmos25.evaluation.monitor import Monitor
from cosmos25.generation.denoiser import is_shipped
from cosmos25.ranks import on_all, on_main
from cosmos25.trainer_types import Batch, Cache, Clip, Line, Method, Record, Settings
from cosmos25.training.checkpoints.integrity import checksums, metrics_of
from cosmos25.training.checkpoints.ownership import release_output
from cosmos25.training.checkpoints.repository import push_checkpoint
from cosmos25.training.checkpoints.run_record import read_checkpoint, read_record
from cosmos25.training.checkpoints.saving import point_at_best, tidy_checkpoints
from cosmos25.training.checkpoints.weights_info import WeightsInfo
from cosmos25.training.clips.prefetch import Load, Prefetcher
from cosmos25.training.ema import PowerEMA
from cosmos25.training.run.throughput import Throughput, peak_bytes, profiling

logger = logging.getLogger(__name__)


REQUEUE_STATUS = 75  # EX_TEMPFAIL: stopped on request, with a checkpoint to resume from
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
UNCHECKED_FILES = ("checkpoint.json", "metrics.jsonl")  # One holds the checksums, and the other is tidied away.
NOT_FINITE_ADVICE = "Look at the clips named, or lower --learning_rate"


class Supervisor:
    """Made on every rank, before the transformer loads, since it may need the memory to encode validation prompts.

    It writes nothing until `watching`. The largest of each rank's `notes` go to `log_step`, so all ranks act together.
    """

    def __init__(
        self,
        settings: Settings,
        accelerator: Accelerator,
        caches: Sequence[Cache],
        checkpoint: Path | None,
        method: Method,
        log_metrics: Callable[[Line, Namespace], None],
        history: History | None = None,
    ) -> None:
        self.settings, self.accelerator = settings, accelerator
        self.log_metrics = log_metrics
        self.is_main = accelerator.is_main_process
        history = history or History.parse(metrics_of(checkpoint) if checkpoint else b"")
        measured = read_checkpoint(checkpoint).get("held_out", {})
        self.weights_info = WeightsInfo(settings, caches)
        self.monitor = Monitor(settings, accelerator, caches, history, measured, method, self.weights_info.info)
        self.throughput = Throughput(caches)
        self.has_applied_any = any(map(math.isfinite, history.curves["grad_norm"]))
        self.step = self.saved_step = self.skipped_in_a_row = 0
        self.is_signalled = self.is_stopping = self.save_is_urgent = self.is_updating = False
        self.next_load_may_fail = True  # on any rank. Later the notes tell, which spares most steps an exchange.

    def prefetch(self, load: Load) -> Prefetcher:
        self.load = Prefetcher(load, self.accelerator.device)
        return self.load

    @contextmanager
    def watching(
        self,
        transformer: CosmosTransformer3DModel,
        done: int,
        save_on_error: Callable[[int], None] | None,
        average: PowerEMA | None = None,
    ) -> Iterator[None]:
        """With `average`, an EMA, evaluation and videos use its weights."""
        if average:
            self.monitor.evaluated_weights = average.swapped_in
        output = self.settings.output_dir
        self.transformer, self.saved_at = transformer, time.monotonic()
        self.step = self.saved_step = done
        with ExitStack() as cleanup:
            cleanup.callback(release_output, output)
            cleanup.callback(self.load.close)
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    cleanup.callback(signal.signal, number, signal.signal(number, self._note_signal))
            self.record = on_main(read_record, output)
            self.weights_info.add(base_fingerprint=self.record.get("settings", {}).get("pretrained_model_name_or_path"))
            cleanup.enter_context(self.monitor.reporting(done, self.record))
            if self.is_main:
                point_at_best(output, self.monitor.best_step)
            cleanup.callback(self.throughput.log_shares)
            is_profiled = self.settings.profile and self.is_main
            self.profiler = cleanup.enter_context(profiling(output / "trace.json")) if is_profiled else None
            try:
                yield
            except (Exception, SystemExit):  # Nothing is swallowed: the error is raised once the work is safe.
                if save_on_error:
                    self._rescue(save_on_error)
                raise

    def _note_signal(self, number: int, _: object) -> None:
        self.is_signalled = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C interrupts at once

    def _rescue(self, save: Callable[[int], None]) -> None:
        """Shards can be gathered only by all ranks together, and a half-made update is worth nothing."""
        has_new_work = self.step > self.saved_step and self.has_applied_any
        if not has_new_work or self.is_updating or self.settings.fsdp or not self.is_main:
            return
        try:
            save(self.step)
            logger.warning(f"Step {self.step} is saved, so the run can resume once the error below is put right")
        except InputError as failure:
            logger.warning(f"Step {self.step} could not be saved before stopping ({failure})")

    # ---- A step

    def notes(self) -> dict[str, float]:
        minutes = self.settings.checkpointing_minutes or math.inf
        is_overdue = time.monotonic() - self.saved_at > 60 * minutes
        # One rank alone cannot save, so all hear of a damaged file a step before it is needed.
        will_fail = self.accelerator.num_processes > 1 and self.load.next_step_fails()
        return {
            "data_wait_seconds": self.load.waited_seconds,
            "peak_memory_gib": peak_bytes(self.accelerator.device) / 2**30,
            "signalled": self.is_signalled,
            "must_save": is_overdue or will_fail,
        }

    def largest_notes(self) -> Line:
        notes = on_all(self.notes)
        return {name: max(each[name] for each in notes) for name in notes[0]}

    def approves(self, line: Line, batches: Sequence[Batch], losses: torch.Tensor) -> bool:
        """Whether the step is finite, and so may be applied. `batches` and `losses` are this rank's."""
        self.is_updating = math.isfinite(line["loss"] + line["grad_norm"])
        if self.is_updating:
            self.skipped_in_a_row = 0
            self.has_applied_any = True
        else:
            self.skipped_in_a_row += 1
            logger.error(f"Step {line['step']} is not applied: {blame(batches, losses)}")
        return self.is_updating

    def log_step(self, line: Line, clips: Sequence[Clip]) -> None:
        self.step, self.is_updating = int(line["step"]), False
        line = line | self.throughput.measure(clips, line["step_seconds"])
        self.is_stopping = bool(line.pop("signalled"))
        self.save_is_urgent = self.next_load_may_fail = bool(line.pop("must_save")) or self.is_stopping
        self._log(line)
        if self.profiler:
            self.profiler.step()
        if self.skipped_in_a_row >= self.settings.max_nonfinite_steps:
            raise InputError(f"{self.skipped_in_a_row} steps in a row were not finite. {NOT_FINITE_ADVICE}")

    def _log(self, line: Line | None) -> None:
        if line and self.is_main:
            self.log_metrics(line, self.settings.as_args())
            self.monitor.log(line)

    # ---- After a step

    def evaluate_if_due(self, step: int) -> None:
        self._log(self.monitor.evaluate(step, self.transformer))

    def make_videos_if_due(self, step: int) -> None:
        if not self.is_stopping:  # The resumed run makes them.
            self.monitor.make_videos(step, self.transformer)

    @property
    def is_checkpoint_due(self) -> bool:
        return self.step % self.settings.checkpointing_steps == 0 or self.step == self.settings.max_train_steps

    @property
    def wants_checkpoint(self) -> bool:
        """Out of turn."""
        return self.save_is_urgent or self.monitor.needs_checkpoint(self.step) or self.step == self.monitor.best_step

    @property
    def should_stop(self) -> bool:
        return self.is_stopping or self.monitor.should_stop

    def exit_unless_finished(self) -> None:
        if self.is_stopping:
            logger.info(f"Saved and stopped after step {self.step}. Resume with --resume_from_checkpoint latest")
            self.accelerator.wait_for_everyone()  # the first rank to exit makes the launcher end the others
            raise SystemExit(REQUEUE_STATUS)
        if self.step and not self.has_applied_any:
            raise InputError(f"no step of the run was finite, so nothing was trained. {NOT_FINITE_ADVICE}")
        if self.skipped_in_a_row > 1:
            logger.warning(
                f"The last {self.skipped_in_a_row} steps were not finite: these weights have probably diverged"
            )

    # ---- Saving

    def note_edits(self, is_rewired: bool) -> None:
        """Record it if the weights predict only with this trainer's code."""
        trainer = self.monitor.trainer
        if is_rewired or not is_shipped(trainer.predict_velocity):
            self.weights_info.add(trainer_flags=vars(trainer.args))
            logger.info("The prediction is edited, so generate.py and WorldModel will need this file as --trainer")

    def describe_weights(self, folder: Path) -> None:
        if self.is_main:
            self.weights_info.write(folder, self.step)

    def describe_checkpoint(self, folder: Path) -> Record:
        """What checkpoint.json holds beyond the trainer's own entries."""
        has_other_reason = self.is_checkpoint_due or self.save_is_urgent or self.monitor.needs_checkpoint(self.step)
        return {
            "files": {name: checksum for name, checksum in checksums(folder).items() if name not in UNCHECKED_FILES},
            "metrics_lines": (folder / "metrics.jsonl").read_bytes().count(b"\n"),
            "only_as_best": self.step == self.monitor.best_step and not has_other_reason,
            "held_out": self.monitor.measured(),
            "added_flags": self.record["added_flags"],
            "changes": self.record["changes"],
        }

    def after_checkpoint(self, step: int) -> None:
        self.saved_step = step
        if self.is_main:
            point_at_best(self.settings.output_dir, self.monitor.best_step)
            tidy_checkpoints(self.settings.output_dir, step, self.monitor.best_step, self.monitor.history.since)
            if self.settings.hub_push_checkpoints:
                push_checkpoint(step, self.settings)
        self.saved_at = time.monotonic()

    def must_keep(self, step: int) -> bool:
        """Whether that step's checkpoint must outlive pruning. In a bad patch, old ones may be the only good ones."""
        return step == self.monitor.best_step or self.skipped_in_a_row > 0

    def for_model_card(self) -> tuple[str, list[Record]]:
        """Markdown on how to use the weights and on how the run went, and the Hub's widgets."""
        return self.monitor.for_model_card(self.weights_info.usage())


def blame(batches: Sequence[Batch], losses: torch.Tensor) -> str:
    sources = [source for batch in batches for source in batch["source"]]
    bad = [source for source, loss in zip(sources, losses.tolist(), strict=True) if not math.isfinite(loss)]
    return f"the loss is not finite on {bad}" if bad else f"the gradient is not finite; this process had {sources}"
