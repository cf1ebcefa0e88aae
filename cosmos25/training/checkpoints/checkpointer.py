"""Save and restore a run: when a checkpoint is due, on a signal, and before an error ends it."""

import json
import logging
import math
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from diffusers import CosmosTransformer3DModel
from torch.optim import Optimizer

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.training_info import BEST_FILE
from cosmos25.errors import InputError, SyncedError
from cosmos25.evaluation.history import History
from cosmos25.model.files import CAPTION_FILE
from cosmos25.ranks import is_main, largest, on_main
from cosmos25.records.checkpoint_info import CheckpointInfo, checkpoints_in
from cosmos25.records.run_info import METRICS_FILE
from cosmos25.storage.outputs import claim, discard_folder, write_file
from cosmos25.training.checkpoints.integrity import checksums
from cosmos25.training.checkpoints.output_dir import writing_to
from cosmos25.training.checkpoints.weights import load_saved_weights, save_weights, tensors_to_save
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.ema import PowerEMA
from cosmos25.training.optimizers import load_optimizer_state, save_optimizer_state
from cosmos25.training.publishing import push_checkpoint
from cosmos25.training.run import Run, TrainState
from cosmos25.training.sharding import gather_on_main
from cosmos25.training.step import NOT_FINITE_ADVICE

logger = logging.getLogger(__name__)
REQUEUE_STATUS = 75  # EX_TEMPFAIL: stopped on request, with a checkpoint to resume from
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class Checkpointer:
    """Every rank calls each method, and the main one writes."""

    def __init__(
        self, run: Run, data: TrainingData, transformer: CosmosTransformer3DModel, optimizer: Optimizer
    ) -> None:
        self.run = run
        self.args = run.args
        self.data = data
        self.transformer = transformer
        self.optimizer = optimizer
        self.saved_step = run.first_step
        self.saved_at = time.monotonic()
        self.is_signaled = False

    def resume(self) -> TrainState:
        """The state of the checkpoint, or that of a new run."""
        run = self.run
        load_saved_weights(run, self.transformer)
        state = TrainState(run.first_step, History.parse(run.metrics))
        if run.checkpoint:
            load_optimizer_state(self.optimizer, run.checkpoint, run.accelerator.device)
        if run.uses_ema:
            state.ema = PowerEMA(self.transformer, self.args.ema_rate, self.args.ema_on_host, run.checkpoint)
        return state

    def save_if_due(self, state: TrainState) -> None:
        """After a signal to any rank, this saves and ends the process."""
        args = self.args
        minutes = (time.monotonic() - self.saved_at) / 60
        is_overdue = minutes > (args.checkpointing_minutes or math.inf)
        is_signaled, is_overdue = map(bool, largest(self.is_signaled, is_overdue))
        is_scheduled = state.step % args.checkpointing_steps == 0 or state.step == args.max_train_steps
        is_due = is_scheduled or is_overdue or is_signaled or state.needs_checkpoint
        if is_due or state.step == state.history.best_step:
            self.save(state, only_as_best=not is_due)
        if is_signaled:
            logger.info(f"Saved and stopped after step {state.step}. Resume with --resume_from_checkpoint latest")
            self.run.accelerator.wait_for_everyone()  # The first rank to exit makes the launcher end the others.
            raise SystemExit(REQUEUE_STATUS)

    @contextmanager
    def saving_on_exit(self, state: TrainState) -> Iterator[None]:
        """Listen for signals. An error inside is preceded by a checkpoint, and a good end by the final weights."""
        self.saved_at = time.monotonic()
        on_main(point_at_best, self.args.output_dir, state.history.best_step)
        with ExitStack() as on_exit:
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    earlier_handler = signal.signal(number, self._note_signal)
                    on_exit.callback(signal.signal, number, earlier_handler)
            try:
                yield
            except (Exception, SystemExit) as error:  # It is raised again once the work is safe.
                self._save_before(error, state)
                raise
            self._save_final_weights(state)

    def save(self, state: TrainState, only_as_best: bool = False) -> None:
        weights = self._gather_weights(state)
        optimizer_state = self.optimizer.state_dict()
        if is_main():
            output = self.args.output_dir
            with writing_to(output) as scratch:
                folder = scratch / f"checkpoint-{state.step}"
                self._write_weights(weights, folder, state.step)
                save_optimizer_state(optimizer_state, folder)
                shutil.copy(output / METRICS_FILE, folder)
                self._describe(folder, state, only_as_best).save(folder)
            point_at_best(output, state.history.best_step)
            self._prune(state)
            if self.args.hub_push_checkpoints:
                push_checkpoint(self.run, state.step)
        state.needs_checkpoint = False
        self.saved_step = state.step
        self.saved_at = time.monotonic()

    def _note_signal(self, number: int, frame: object) -> None:
        self.is_signaled = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # A second Ctrl-C interrupts at once.

    def _save_before(self, error: BaseException, state: TrainState) -> None:
        has_new_work = state.step > self.saved_step and state.history.has_applied_a_step
        # Shards can be gathered only by all ranks together, so all must know of the error.
        can_save = isinstance(error, SyncedError) if self.args.fsdp else is_main()
        if not has_new_work or not can_save or state.is_updating:
            return
        try:
            self.save(state)
            logger.warning(f"Step {state.step} is saved, so the run can resume once the error below is put right")
        except InputError as failure:
            logger.warning(f"Step {state.step} could not be saved before stopping ({failure})")

    def _save_final_weights(self, state: TrainState) -> None:
        if state.step and not state.history.has_applied_a_step:
            raise InputError(f"no step of the run was finite, so nothing was trained. {NOT_FINITE_ADVICE}")
        if state.skipped_in_a_row > 1:
            logger.warning(f"The last {state.skipped_in_a_row} steps were not finite: the run has probably diverged")
        weights = self._gather_weights(state)
        if is_main():
            with writing_to(self.args.output_dir) as scratch:
                self._write_weights(weights, scratch, state.step)

    def _gather_weights(self, state: TrainState) -> dict[str, Tensors]:
        """By subfolder."""
        tensors = tensors_to_save(self.run, self.transformer)
        weights = {"": gather_on_main(tensors.items())}
        if state.ema:
            weights["ema"] = weights[""] | gather_on_main(state.ema.tensors())
        return weights

    def _write_weights(self, weights: dict[str, Tensors], folder: Path, step: int) -> None:
        info = replace(self.run.training_info, step=step)
        for subfolder, tensors in weights.items():
            save_weights(self.run, self.transformer, tensors, folder / subfolder)
            info.write(folder / subfolder)
            if info.actions and info.caption is not None:  # With this, a world model needs no text encoder.
                cache = self.data.caches[0]
                shutil.copyfile(cache.folder / cache.rows[0]["text_files"][0], folder / subfolder / CAPTION_FILE)

    def _describe(self, folder: Path, state: TrainState, only_as_best: bool) -> CheckpointInfo:
        history = state.history
        # The verdict compares these two steps, clip by clip.
        losses = {step: each for step, each in history.clip_losses.items() if step in (0, history.best_step)}
        return CheckpointInfo(
            step=state.step,
            settings=self.run.info.settings,
            script=self.run.script_name,
            files=checksums(folder),
            metrics_lines=(folder / METRICS_FILE).read_bytes().count(b"\n"),
            only_as_best=only_as_best,
            held_out=replace(state.held_out, losses=losses, since=history.since),
            added_flags=self.run.info.added_flags,
            changes=self.run.info.changes,
        )

    def _prune(self, state: TrainState) -> None:
        output = self.args.output_dir
        kept_whole = (state.step, state.history.best_step)
        for step, checkpoint in checkpoints_in(output).items():
            if step in kept_whole or not (checkpoint / METRICS_FILE).exists():
                continue
            with suppress(OSError, InputError):  # A damaged checkpoint is left as it is.
                info = CheckpointInfo.load(checkpoint)
                if info.only_as_best and step > state.history.since:
                    discard_folder(checkpoint)
                elif info.metrics_lines is not None:  # or the disk would grow with the square of the steps
                    (checkpoint / METRICS_FILE).unlink()

        limit = self.args.checkpoints_total_limit
        if not limit or state.skipped_in_a_row:  # In a bad patch, old checkpoints may be the only good ones.
            return
        earlier = [(step, path) for step, path in checkpoints_in(output).items() if step <= state.step]
        for step, checkpoint in earlier[:-limit]:
            if step not in kept_whole:
                discard_folder(checkpoint)


def point_at_best(output: Path, best_step: int | None) -> None:
    """A run that resumed into a new folder may have left its best checkpoint behind."""
    if best_step in checkpoints_in(output):
        claim(output / BEST_FILE)
        write_file(output / BEST_FILE, json.dumps({"step": best_step}).encode())
    else:
        (output / BEST_FILE).unlink(missing_ok=True)
