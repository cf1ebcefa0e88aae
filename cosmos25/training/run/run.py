"""`Run`, the one object that joins a trainer to the package. `PlainRun`, in each trainer, has the same members."""

import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel
from peft import LoraConfig
from torch import Tensor
from torch.optim import Optimizer
from tqdm.contrib.logging import tqdm_logging_redirect

from cosmos25.generation.denoiser import wiring
from cosmos25.model.files import locate_model, stored_tensors
from cosmos25.ranks import is_main, on_each_machine, on_main, sync_errors
from cosmos25.trainer_types import Batch, Line, Method, Settings
from cosmos25.training import actions, flags, opening, optimizers, schedules, trial_pass, tuning
from cosmos25.training.checkpoints import integrity, ownership, repository, run_record, saving, starting_weights
from cosmos25.training.clips import selection
from cosmos25.training.ema import PowerEMA
from cosmos25.training.parallel import launch
from cosmos25.training.run.supervisor import Supervisor

logger = logging.getLogger(__name__)


class Run:
    """The members are in the order in which a trainer's `main` uses them."""

    parse_flags = staticmethod(flags.parse_flags)

    @staticmethod
    def read_adapter(source: Path | str, args: Namespace) -> tuple[dict[str, Tensor], LoraConfig]:
        return starting_weights.read_adapter(source, Settings(vars(args)))

    @staticmethod
    def make_nvidia_schedule(args: Namespace, total_steps: int) -> schedules.Schedule:
        return schedules.make_nvidia_schedule(Settings(vars(args)), total_steps)

    @sync_errors()
    def __init__(self, args: Namespace, accelerator: Accelerator, method: Method, plumbing: dict) -> None:
        self._args = args
        self._accelerator = accelerator
        self._method = method
        self._wiring: set[tuple] = set()
        self._plumbing = SimpleNamespace(**plumbing)
        self._settings = Settings(vars(args)).replace(trained=method.weights, **launch.launch_flags(args, accelerator))
        launch.check_launch(self._settings, accelerator)
        self.checkpoint = on_main(ownership.find_checkpoint, self._settings, self._plumbing.choose_checkpoints)

    @sync_errors()
    def open_data(self) -> None:
        """Open the data, and settle the flags. A dry run ends here, and has then printed what the run would cost."""
        settings, device = self._settings, self._accelerator.device
        self._sources, weightless = opening.check_start(settings, self.checkpoint, self._method.make_trainable, device)
        if settings.push_to_hub and not settings.dry_run:
            settings = settings.replace(hub_model_id=on_main(repository.create_repository, settings))
        self._caches, self._settings = opening.open_data(
            self._sources, weightless, settings, self._plumbing.read_cache, device
        )
        vars(self._args).update(self._settings.flags)

    @sync_errors()
    def load_transformer(self, dtype: torch.dtype) -> CosmosTransformer3DModel:
        """Fetch all that is large and check it. Validation prompts are encoded while the GPU is still empty."""
        settings, plumbing = self._settings, self._plumbing
        for source in self._sources:
            source.fetch_whole()
        model_dir = on_each_machine(locate_model, *settings.model, ["transformer"])
        selection.match_caches(self._caches, model_dir)
        selection.check_files(self._caches)
        actions.settle_normalisation(self._caches, settings)
        self._saved = run_record.read_checkpoint(self.checkpoint)
        schedule_for = partial(plumbing.make_schedule, self._args)
        self._record = on_main(run_record.describe_run, self._saved, model_dir, self._caches, settings, schedule_for)
        self._record["dataset_commits"] = {each.name: each.revision for each in self._sources if each.revision}
        self._supervisor = Supervisor(
            settings, self._accelerator, self._caches, self.checkpoint, self._method, plumbing.log_metrics
        )

        folder = (self.checkpoint if self.checkpoint and not settings.is_lora else model_dir) / "transformer"
        self._dtype = dtype
        if settings.fsdp:  # In their stored type, the weights stay mapped from disk until each block is sharded.
            dtype = next((weight.dtype for _, weight in stored_tensors(folder, "proj_out.")), dtype)
        return plumbing.load_transformer(folder, dtype, self._caches, self._args)

    def add_robot_modules(self, transformer: CosmosTransformer3DModel) -> None:
        actions.add_embedder(transformer, self._caches)
        self._wiring = wiring(transformer)

    def place_model(self, transformer: CosmosTransformer3DModel) -> None:
        self._transformer = transformer
        self._supervisor.note_edits(is_rewired=not self._wiring <= wiring(transformer))
        tuning.place_model(transformer, self._dtype, self._caches, self._settings, self._accelerator)

    def prepare(self, optimizer: Optimizer) -> tuple[torch.nn.Module, Optimizer]:
        """What the loop calls and steps, after a trial pass on the largest clips."""
        settings, plumbing, transformer = self._settings, self._plumbing, self._transformer
        model = transformer if settings.fsdp else self._accelerator.prepare(transformer)
        self._optimizer = optimizers.prepare_optimizer(
            optimizer, transformer, self.checkpoint, settings, plumbing.resume_optimizer
        )
        self._ema = None
        if settings.use_ema:
            self._ema = PowerEMA(transformer, settings.ema_rate, settings.ema_on_host, self.checkpoint)
        trial_pass.try_largest_clip(
            model,
            self._optimizer,
            self._caches,
            self._args,
            self._accelerator,
            plumbing.load_batch,
            plumbing.accumulate_gradients,
        )
        return model, self._optimizer

    @contextmanager
    def training(self) -> Iterator[Iterator[int]]:
        """The steps that are left. An error inside is preceded by a save, and a good end by that of the weights."""
        supervisor, last = self._supervisor, self._settings.max_train_steps
        done = self._saved["step"]
        on_main(self._begin)
        load_step = partial(
            self._plumbing.load_step, caches=self._caches, args=self._args, accelerator=self._accelerator
        )
        self._load = supervisor.prefetch(load_step)
        steps = range(done + 1, last + 1)
        bar = tqdm_logging_redirect(steps, initial=done, total=last, unit="step", disable=not is_main())
        with supervisor.watching(self._transformer, done, self._save_checkpoint, self._ema), bar as self._progress:
            supervisor.evaluate_if_due(done)
            supervisor.make_videos_if_due(done)
            for source in filter(lambda source: source.alarm, self._sources):  # The summary has long scrolled away.
                logger.warning(f"{source.name}: {source.alarm}")
            yield takewhile(lambda _: not supervisor.should_stop, self._progress)
            supervisor.exit_unless_finished()
            with saving.claiming(self._plumbing.staging, self._settings.output_dir, is_main()) as scratch:
                self._save_weights(scratch)

    def load_step(self, step: int) -> list[Batch]:
        self._started = time.perf_counter()
        with sync_errors() if self._supervisor.next_load_may_fail else nullcontext():
            self._batches, self._clips = self._load(step)
        return self._batches

    def accepts(self, metrics: Line, losses: Tensor) -> bool:
        return self._supervisor.approves(metrics, self._batches, losses)

    def end_step(self, metrics: Line) -> None:
        supervisor, step = self._supervisor, int(metrics["step"])
        if self._ema and supervisor.is_updating:
            self._ema.update(step)
        metrics = metrics | {"step_seconds": time.perf_counter() - self._started}
        supervisor.log_step(metrics | supervisor.largest_notes(), self._clips)
        self._progress.set_postfix(loss=f"{metrics['loss']:.4f}", refresh=False)
        supervisor.evaluate_if_due(step)
        if supervisor.is_checkpoint_due or supervisor.wants_checkpoint:
            self._save_checkpoint(step)
        supervisor.make_videos_if_due(step)

    def finish(self) -> None:
        self._accelerator.end_training()
        if self._accelerator.is_main_process:
            recorded = self._record["settings"] | {"steps": self._supervisor.step}
            repository.publish(self._plumbing.model_card, *self._supervisor.for_model_card(), recorded, self._settings)

    def _begin(self) -> None:
        """The first change to the run's files."""
        ownership.take_over(self._settings, self._saved["step"])
        metrics = integrity.metrics_of(self.checkpoint) if self.checkpoint else b""
        with saving.claiming(self._plumbing.staging, self._settings.output_dir, is_writer=True) as scratch:
            self._plumbing.begin_run(scratch, self._saved, self._record, metrics, self._args)

    def _save_weights(self, folder: Path) -> None:
        self._write_and_read_back(folder)
        if self._ema:
            with self._ema.swapped_in():
                self._write_and_read_back(folder / "ema")
        self._supervisor.describe_weights(folder)

    def _write_and_read_back(self, folder: Path) -> None:
        if written := self._method.save_weights(folder, self._transformer, self._accelerator):
            if self._settings.is_lora:
                integrity.check_written(folder, {f"transformer.{key}": tensor for key, tensor in written.items()})
            else:
                integrity.check_written(folder / "transformer", written)

    def _save_checkpoint(self, step: int) -> None:
        recorded = self._record["settings"]
        saving.save_checkpoint(
            step, self._save_weights, self._optimizer, self._supervisor, recorded, self._args, self._plumbing
        )
