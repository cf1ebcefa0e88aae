"""Save and restore a run: when a checkpoint is due, on a signal, and before an error ends it."""

import json
import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from diffusers import CosmosTransformer3DModel
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.training_info import BEST_FILE, weight_entries
from cosmos25.errors import InputError, SyncedError
from cosmos25.model.files import CAPTION_FILE
from cosmos25.ranks import is_main, largest, on_main
from cosmos25.records.checkpoint_info import CheckpointInfo, checkpoints_in
from cosmos25.records.choice import choose_step
from cosmos25.records.history import History
from cosmos25.records.run_info import METRICS_FILE
from cosmos25.storage.outputs import claim, discard_folder, free_bytes, write_file
from cosmos25.training.checkpoints.disk_space import DiskNeed, check_disk_space
from cosmos25.training.checkpoints.integrity import checksums
from cosmos25.training.checkpoints.output_dir import writing_to
from cosmos25.training.checkpoints.stop_signals import StopSignals
from cosmos25.training.checkpoints.weights import load_saved_weights, save_weights, tensors_to_save
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.ema import PowerEMA
from cosmos25.training.optimizers import gather_optimizer_state, load_optimizer_state, save_optimizer_state
from cosmos25.training.publishing import push_checkpoint
from cosmos25.training.run import Run, TrainState
from cosmos25.training.sharding import gather_on_main
from cosmos25.training.step import NOT_FINITE_ADVICE

logger = logging.getLogger(__name__)
CLOCK_MINUTES = 15
CLOCK_COST_SHARE = 0.05  # Where saving is slow, the clock waits longer.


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
        self.kept_at = self.saved_at  # of the last one that is not temporary
        self.save_seconds = 0.0
        self.tensors = tensors_to_save(run, transformer)  # listed now, since FSDP2 swaps them out during a pass
        self.disk_need = DiskNeed.count(run, transformer, keeps_best=any(cache.held_out for cache in data.caches))
        on_main(check_disk_space, run, self.disk_need)

    def resume(self) -> TrainState:
        """The state of the checkpoint, or that of a new run."""
        run = self.run
        load_saved_weights(run, self.transformer)
        state = TrainState(run.first_step, History.parse(run.metrics))
        if run.checkpoint:
            load_optimizer_state(self.optimizer, run.checkpoint, run.accelerator.device)
        if run.uses_ema:
            state.ema = PowerEMA(self.transformer, self.args.ema_rate, self.args.ema_on_host, run.checkpoint)
        if run.accelerator.device.type == "cuda":
            state.updated = torch.cuda.Event()
        return state

    def save_if_due(self, state: TrainState) -> None:
        """A checkpoint of the best step, or by the default clock, is temporary: a later one replaces it."""
        args = self.args
        seconds_kept = time.monotonic() - self.kept_at
        is_timed = seconds_kept > 60 * (args.checkpointing_minutes or math.inf)
        is_timed, is_overdue = map(bool, largest(is_timed, self._is_overdue()))
        is_scheduled = state.step % args.checkpointing_steps == 0 or state.step == args.max_train_steps
        is_kept = is_scheduled or state.needs_checkpoint or is_timed
        if not (is_kept or is_overdue or state.step == state.history.best_step):
            return
        with state.changing():
            self.save(state, is_temporary=not is_kept)
        if is_main() and args.hub_push_checkpoints and (is_kept or not is_overdue):
            push_checkpoint(self.run, state.step)

    @contextmanager
    def saving_on_exit(self, state: TrainState) -> Iterator[None]:
        """A signal or an error inside is met with a checkpoint, and a good end with the final weights."""
        self.saved_at = self.kept_at = time.monotonic()
        on_main(point_at_best, self.args.output_dir, state.history)
        with StopSignals(state, partial(self._save_on_signal, state)):
            try:
                yield
            except (Exception, SystemExit) as error:  # It is raised again once the work is safe.
                self._save_before(error, state)
                raise
            with state.changing():
                self._save_final_weights(state)

    def save(self, state: TrainState, is_temporary: bool = False, cpu_group: ProcessGroup | None = None) -> None:
        started = time.monotonic()
        weights = self._gather_weights(state, cpu_group)
        optimizer_state = gather_optimizer_state(self.optimizer, cpu_group)
        if is_main():
            output = self.args.output_dir
            with writing_to(output) as scratch:
                folder = scratch / f"checkpoint-{state.step}"
                self._write_weights(weights, folder, state.step)
                save_optimizer_state(optimizer_state, folder)
                shutil.copy(output / METRICS_FILE, folder)
                self._describe(folder, state, is_temporary).save(folder)
            point_at_best(output, state.history)
            self._prune(state)
        state.needs_checkpoint = False
        self.saved_step = state.step
        self.saved_at = time.monotonic()
        self.save_seconds = self.saved_at - started
        if not is_temporary:
            self.kept_at = self.saved_at

    def _is_overdue(self) -> bool:
        seconds = time.monotonic() - self.saved_at
        if not is_main() or seconds < max(60 * CLOCK_MINUTES, self.save_seconds / CLOCK_COST_SHARE):
            return False
        # This one was not counted before step 1, so it must leave room for the next that was.
        if free_bytes(self.args.output_dir) > 2 * self.disk_need.checkpoint:
            return True
        logger.warning("No checkpoint is saved by the clock, since the disk has room for fewer than two more")
        self.saved_at = time.monotonic()
        return False

    def _has_new_work(self, state: TrainState) -> bool:
        return state.step > self.saved_step and state.history.has_applied_a_step and not state.is_updating

    def _save_on_signal(self, state: TrainState, cpu_group: ProcessGroup | None) -> bool:
        """It runs in another thread, and on a GPU in another stream, which need not wait for the unfinished step."""
        if self._has_new_work(state) and (cpu_group or not self.args.fsdp):
            stream = None
            if state.updated:
                stream = torch.cuda.Stream(self.run.accelerator.device)
                stream.wait_event(state.updated)
            try:
                with torch.cuda.stream(stream), torch.no_grad():
                    self.save(state, cpu_group=cpu_group)
            except InputError as failure:
                logger.error(f"Step {state.step} could not be saved before stopping: {failure}")
                return False
        logger.info(f"Stopped, with step {self.saved_step} saved. Resume with --resume_from_checkpoint latest")
        return True

    def _save_before(self, error: BaseException, state: TrainState) -> None:
        # Shards can be gathered only by all ranks together, so all must know of the error.
        can_save = isinstance(error, SyncedError) if self.args.fsdp else is_main()
        with state.changing():
            if not can_save or not self._has_new_work(state):
                return
            try:
                self.save(state)
                logger.warning(f"Step {state.step} is saved, so the run can resume once the error below is put right")
            except InputError as failure:
                logger.warning(f"Step {state.step} could not be saved before stopping ({failure})")

    def _save_final_weights(self, state: TrainState) -> None:
        """Those that the run's name stands for, so that the stock pipeline loads what our scripts do."""
        if state.step and not state.history.has_applied_a_step:
            raise InputError(f"no step of the run was finite, so nothing was trained. {NOT_FINITE_ADVICE}")
        if state.skipped_in_a_row > 1:
            logger.warning(f"The last {state.skipped_in_a_row} steps were not finite: the run has probably diverged")
        weights = self._gather_weights(state)
        if not is_main():
            return
        output = self.args.output_dir
        checkpoints = checkpoints_in(output)
        step = choose_step(state.history, [*checkpoints, state.step])
        with writing_to(output) as scratch:
            if step == state.step:
                self._write_weights(weights, scratch, step)
            else:
                for entry in weight_entries(checkpoints[step]):
                    copy = shutil.copytree if entry.is_dir() else shutil.copy
                    copy(entry, scratch / entry.name)
        point_at_best(output, state.history)

    def _gather_weights(self, state: TrainState, cpu_group: ProcessGroup | None = None) -> dict[str, Tensors]:
        """By subfolder. Each rank picks its own shards, since a signal may find only some with the EMA swapped in."""
        ema = state.ema
        if not ema:
            return {"": gather_on_main(self.tensors.items(), cpu_group)}
        others = gather_on_main(
            ((name, each) for name, each in self.tensors.items() if name not in ema.pairs), cpu_group
        )
        trained = gather_on_main(((name, ema.pick(name, is_average=False)) for name in ema.pairs), cpu_group)
        average = gather_on_main(((name, ema.pick(name, is_average=True)) for name in ema.pairs), cpu_group)
        return {"": others | trained, "ema": others | average}

    def _write_weights(self, weights: dict[str, Tensors], folder: Path, step: int) -> None:
        info = replace(self.run.training_info, step=step)
        for subfolder, tensors in weights.items():
            save_weights(self.run, self.transformer, tensors, folder / subfolder)
            info.write(folder / subfolder)
            if info.actions and info.caption is not None:  # With this, a world model needs no text encoder.
                cache = self.data.caches[0]
                shutil.copyfile(cache.folder / cache.rows[0]["text_files"][0], folder / subfolder / CAPTION_FILE)

    def _describe(self, folder: Path, state: TrainState, is_temporary: bool) -> CheckpointInfo:
        history = state.history
        # The verdict on a step compares it with step 0, clip by clip.
        compared = (0, history.best_step, state.step)
        losses = {step: each for step, each in history.clip_losses.items() if step in compared}
        return CheckpointInfo(
            step=state.step,
            settings=self.run.info.settings,
            script=self.run.script_name,
            files=checksums(folder),
            metrics_lines=(folder / METRICS_FILE).read_bytes().count(b"\n"),
            defaults_version=self.run.defaults_version,
            is_temporary=is_temporary,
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
                if info.is_temporary and step > state.history.since:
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


def point_at_best(output: Path, history: History) -> None:
    """A run that resumed into a new folder may have left its best checkpoint behind."""
    best_step = history.best_step
    if best_step and best_step in checkpoints_in(output) and not history.is_clearly_worse(best_step):
        claim(output / BEST_FILE)
        write_file(output / BEST_FILE, json.dumps({"step": best_step}).encode())
    else:
        (output / BEST_FILE).unlink(missing_ok=True)
