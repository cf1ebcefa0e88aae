"""All that the trainers ask of this package. `Alone`, in each trainer, stands in for this module.

A trainer's `args` ends here: the rest of the package gets read-only `Settings`, and functions already bound to `args`.
"""

import cosmos25.cli.libraries  # noqa: F401

# isort: split
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from cosmos25.cli.run_settings import Settings
from cosmos25.errors import fail
from cosmos25.model.files import locate_model
from cosmos25.ranks import on_main
from cosmos25.storage.outputs import write_unless_edited
from cosmos25.training import actions, defaults, flags, optimizers, preflight, schedules, trial_pass, tuning
from cosmos25.training.checkpoints import ownership, repository, run_record, starting_weights
from cosmos25.training.checkpoints.integrity import check_written, metrics_of, newest_whole
from cosmos25.training.checkpoints.ownership import claim
from cosmos25.training.checkpoints.repository import outside_cause
from cosmos25.training.checkpoints.run_record import branched_from
from cosmos25.training.clips import caches as cache_folders
from cosmos25.training.clips import selection
from cosmos25.training.clips.blend import locate_in_blend
from cosmos25.training.ema import PowerEMA
from cosmos25.training.parallel import launch
from cosmos25.training.parallel.launch import choose_precision
from cosmos25.training.parallel.sharding import shard_model
from cosmos25.training.run import run

__all__ = [
    "PowerEMA",
    "branched_from",
    "check_written",
    "choose_precision",
    "claim",
    "locate_in_blend",
    "locate_model",
    "metrics_of",
    "newest_whole",
    "on_main",
    "outside_cause",
    "shard_model",
    "write_unless_edited",
]
Caches = Sequence[Any]
Function = Callable[..., Any]


def parse_flags(
    parser: ArgumentParser, argv: list[str] | None, for_package: list[str], proportions: Function, schedule: Function
) -> Namespace:
    """Add the package's flags to the trainer's, read them all, and check the values of those that it knows."""
    args = flags.read_flags(parser, argv, proportions)
    flags.check_flags(Settings.of(args), partial(schedule, args))
    return args


def check_launch(args: Namespace, accelerator: Accelerator) -> None:
    launch.check_launch(Settings.of(args), accelerator)


def check_output(args: Namespace) -> None:
    ownership.check_output(Settings.of(args))


def check_run(
    args: Namespace, accelerator: Accelerator, checkpoint: Path | None, read_cache: Function, make_trainable: Function
) -> None:
    """Every check that needs no weights. With --dry_run, also print what the run would cost."""
    settings = Settings.of(args)
    preflight.check_run(settings, accelerator.device, checkpoint, read_cache, lambda model: make_trainable(model, args))


def check_repository(repo: str, args: Namespace) -> None:
    repository.check_repository(repo, Settings.of(args))


def is_edited_on_hub(args: Namespace) -> bool:
    return repository.is_edited_on_hub(args.hub_model_id, args.output_dir / "README.md")


def locate_caches(args: Namespace) -> list[Path]:
    return cache_folders.locate_caches(Settings.of(args))


def select_clips(caches: Caches, args: Namespace) -> int:
    settings = Settings.of(args)
    selection.check_files(caches)
    epoch_size = selection.select_clips(caches, settings)
    actions.settle_normalisation(caches, settings)
    return epoch_size


def defaults_for(model_dir: Path, caches: Caches, args: Namespace) -> dict[str, Any]:
    return defaults.defaults_for(model_dir, caches, Settings.of(args))


def check_same_run(
    checkpoint: Path | None, model_dir: Path, caches: Caches, args: Namespace, schedule: Function
) -> None:
    saved = run_record.read_checkpoint(checkpoint)
    on_main(run_record.describe_run, saved, model_dir, caches, Settings.of(args), partial(schedule, args))


def begin_run(
    saved: dict[str, Any], _: object, model_dir: Path, caches: Caches, args: Namespace, schedule: Function
) -> dict[str, Any]:
    """Take the output folder over. Returns what belongs in run.json."""
    settings = Settings.of(args)
    record = run_record.describe_run(saved, model_dir, caches, settings, partial(schedule, args))
    ownership.take_over(settings, saved["step"])
    return record


def Run(
    args: Namespace,
    accelerator: Accelerator,
    caches: Caches,
    checkpoint: Path | None,
    loss: Function,
    load_sample: Function,
    log_metrics: Function,
) -> run.Run:
    return run.Run(Settings.of(args), accelerator, caches, checkpoint, bind(args, loss, load_sample, log_metrics))


def bind(args: Namespace, loss: Function, load_sample: Function, log_metrics: Function) -> run.TrainerFunctions:
    for_evaluation = Namespace(**vars(args) | {"cfg_dropout": 0.0})
    return run.TrainerFunctions(
        held_out_loss=lambda model, batch: loss(model, batch, for_evaluation),
        load_held_out_sample=lambda cache, row, rng: load_sample(cache, row, rng, for_evaluation),
        write_metrics=lambda line: log_metrics(line, args),
    )


def read_adapter(source: str | Path, args: Namespace) -> tuple[dict[str, torch.Tensor], Any]:
    return starting_weights.read_adapter(source, Settings.of(args))


def add_actions(transformer: Any, caches: Caches) -> None:
    actions.add_embedder(transformer, caches)


def tune(transformer: Any, caches: Caches, args: Namespace, device: torch.device) -> bool:
    settings = Settings.of(args)
    trial_pass.check_stock_layers(transformer, settings.is_lora)
    return tuning.tune(transformer, caches, settings, device)


def adapt_optimizer(optimizer: Any, transformer: Any, checkpoint: Path | None, args: Namespace) -> Any:
    """The last call before training, so also where a new run's starting weights bring their extra tensors."""
    settings = Settings.of(args)
    if not checkpoint:
        starting_weights.load_extra_weights(transformer, settings)
    return optimizers.adapt_optimizer(optimizer, settings)


def make_nvidia_schedule(args: Namespace, total_steps: int) -> schedules.Schedule:
    return schedules.make_nvidia_schedule(Settings.of(args), total_steps)


def try_largest_clip(
    model: Any,
    optimizer: Any,
    caches: Caches,
    args: Namespace,
    accelerator: Accelerator,
    load_batch: Function,
    accumulate_gradients: Function,
    refuse: Callable[[str], Any] = fail,
) -> None:
    def train_on(clips: Sequence[Any]) -> Any:
        return accumulate_gradients(model, [load_batch(clips, args)], args, accelerator)

    trial_pass.try_largest_clip(model, optimizer, caches, Settings.of(args), accelerator, train_on, refuse)
