"""The functions that earlier releases had in the trainers, for programs that import them from today's."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch.nn import Module
from torch.optim import Optimizer

from cosmos25.compatibility import seam
from cosmos25.model import files
from cosmos25.trainer_types import Cache, Line, Loss
from cosmos25.training import flags, optimizers, tuning
from cosmos25.training.checkpoints import ownership, repository, run_record, saving
from cosmos25.training.clips import selection
from cosmos25.training.parallel import launch


def add_released_names(names: dict) -> None:
    """`names` are the globals of a trainer. What it defines itself stays."""
    released = Released(names)
    for name in vars(Released):
        if not name.startswith("_"):
            names.setdefault(name, getattr(released, name))
    make_plain = names["make_optimizer"]

    @wraps(make_plain)
    def make_optimizer(model: Module, checkpoint: Path | None, args: Namespace) -> Optimizer:
        """It was released restoring the checkpoint's state, which today's `main` does afterwards."""
        optimizer = make_plain(model, checkpoint, args)
        is_from_trainer = sys._getframe(1).f_globals is names
        return optimizer if is_from_trainer else released.prepare_optimizer(optimizer, model, checkpoint, args)

    pick_from_blend = names["pick_clip"]

    @wraps(pick_from_blend)
    def pick_clip(index: int, caches: list[Cache], args: Namespace) -> tuple:
        """It was released blending any list of caches."""
        selection.set_blend(caches, vars(args).get("dataset_probs"))
        return pick_from_blend(index, caches, args)

    names.update(make_optimizer=make_optimizer, pick_clip=pick_clip)


class Released:
    package = extras = seam
    HUB_ERRORS = (OSError, RuntimeError, ValueError, seam.HTTPError)
    fingerprint = staticmethod(files.fingerprint)
    stored_tensors = staticmethod(files.stored_tensors)

    def __init__(self, names: dict) -> None:
        self._today = SimpleNamespace(**names)

    class Alone:
        """It was passed as `watch` to say that nothing watches the run."""

        def __bool__(self) -> bool:
            return False

    def read_flags(self, parser: ArgumentParser, argv: list[str] | None, for_package: list[str]) -> Namespace:
        return flags.parse_flags(parser, argv, self._today.proportions, self._today.make_schedule)

    def start_accelerator(self, args: Namespace) -> Accelerator:
        accelerator = self._today.make_accelerator(args)
        vars(args).update(launch.launch_flags(args, accelerator))
        seam.check_launch(args, accelerator)
        return accelerator

    def locate_transformer(self, name: str, revision: str | None) -> Path:
        return files.locate_model(name, revision, ["transformer"])

    def open_cache(self, name: str, folder: Path, model_dir: Path) -> Cache:
        cache = self._today.read_cache(name, folder)
        selection.match_caches([cache], model_dir)
        return cache

    def open_data(self, args: Namespace) -> tuple[Path, list[Cache]]:
        folders = seam.locate_caches(args)
        model_dir = self.locate_transformer(args.pretrained_model_name_or_path, args.revision)
        caches = [self.open_cache(*each, model_dir) for each in zip(args.dataset_name, folders, strict=True)]
        seam.select_clips(caches, args)
        vars(args).update(seam.defaults_for(model_dir, caches, args))
        return model_dir, caches

    def prepare_model(
        self, model: Module, dtype: torch.dtype, caches: list[Cache], args: Namespace, accelerator: Accelerator
    ) -> Module:
        tuning.place_model(model, dtype, caches, seam.settings_of(args), accelerator)
        return model if args.fsdp else accelerator.prepare(model)

    def prepare_optimizer(
        self, optimizer: Optimizer, model: Module, checkpoint: Path | None, args: Namespace
    ) -> Optimizer:
        known = getattr(model, "_module_parameters", model.parameters())  # DDP averages only those that it knows
        for parameter in set(model.parameters()).difference(known):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self.average_over_ranks)
        transformer = getattr(model, "module", model)
        settings = seam.settings_of(args)
        return optimizers.prepare_optimizer(optimizer, transformer, checkpoint, settings, self._today.resume_optimizer)

    def average_over_ranks(self, parameter: torch.nn.Parameter) -> None:
        if parameter.grad is not None:
            torch.distributed.all_reduce(parameter.grad.div_(torch.distributed.get_world_size()))

    def measure_step(
        self, model: Module, losses: Loss, watch: seam.Run | None, args: Namespace, accelerator: Accelerator
    ) -> Line:
        line = self._today.average_losses(losses, args, accelerator)
        line["grad_norm"] = self._today.clip_gradients([*model.parameters()], args)
        return line | (watch.largest_notes() if watch else {})

    def written_aside(self, folder: Path, is_writer: bool) -> object:
        return saving.claiming(self._today.staging, folder, is_writer)

    def save_checkpoint(
        self, step: int, save: Callable, optimizer: Optimizer, watch: seam.Run | None, args: Namespace, is_main: bool
    ) -> None:
        saving.save_checkpoint(step, save, optimizer, watch, args.settings, args, self._today)

    def find_checkpoint(self, args: Namespace) -> Path | None:
        return ownership.find_checkpoint(seam.settings_of(args), self._today.choose_checkpoints)

    def open_run(self, checkpoint: Path | None, model_dir: Path, caches: list[Cache], args: Namespace) -> int:
        saved = run_record.read_checkpoint(checkpoint)
        record = seam.begin_run(saved, None, model_dir, caches, args, self._today.make_schedule)
        args.settings = record["settings"]
        with saving.claiming(self._today.staging, args.output_dir, is_writer=True) as scratch:
            self._today.begin_run(scratch, saved, record, seam.metrics_of(checkpoint) if checkpoint else b"", args)
        return saved["step"]

    def check_hub_access(self, args: Namespace) -> None:
        repository.check_login(seam.settings_of(args))
        args.hub_model_id = repository.create_repository(seam.settings_of(args))

    def publish(self, args: Namespace, steps: int, watch: seam.Run | None) -> None:
        usage = self._today.SNIPPET.format(base="BASE_MODEL", revision=args.revision, repo=args.hub_model_id or ".")
        results, widgets = watch.for_model_card() if watch else (usage, [])
        recorded = args.settings | {"steps": steps}
        repository.publish(self._today.model_card, results, widgets, recorded, seam.settings_of(args))
