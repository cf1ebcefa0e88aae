"""What the trainers of release b888e7b call `extras`, in terms of today's seam."""

import cosmos25.cli.libraries  # noqa: F401

# isort: split
import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, PartialState

from cosmos25.cli.run_settings import Settings
from cosmos25.compatibility.watch import Watch
from cosmos25.errors import fail
from cosmos25.training import dry_run, optimizers, preflight, seam
from cosmos25.training.checkpoints.integrity import checksums
from cosmos25.training.checkpoints.ownership import check_output, lock_output
from cosmos25.training.clips.caches import find_sources
from cosmos25.training.parallel.sharded_optimizer import make_sharded_8bit_adamw
from cosmos25.training.seam import (
    PowerEMA,
    check_written,
    locate_in_blend,
    locate_model,
    make_nvidia_schedule,
    newest_whole,
    read_adapter,
    shard_model,
    tune,
)

__all__ = [
    "PowerEMA",
    "Watch",
    "check_written",
    "checksums",
    "locate_in_blend",
    "locate_model",
    "lock_output",
    "make_nvidia_schedule",
    "newest_whole",
    "read_adapter",
    "shard_model",
    "tune",
]
Function = Callable[..., Any]
# These copies could train a parameter outside the transformer, so what is now a refusal is a warning for them.
try_largest_clip = partial(seam.try_largest_clip, refuse=logging.getLogger(__name__).warning)


def parse_flags(parser: ArgumentParser, argv: list[str] | None, proportions: Function, schedule: Function) -> Namespace:
    return seam.parse_flags(parser, argv, [], proportions, schedule)


def check_launch(args: Namespace, accelerator: Accelerator) -> None:
    seam.choose_precision(args.mixed_precision, is_dry_run=False)
    seam.check_launch(args, accelerator)


def check_repository(repo: str, weights: str, args: Namespace) -> None:
    seam.check_repository(repo, args)


def locate_caches(args: Namespace) -> list[Path]:
    if PartialState().is_main_process:
        check_output(Settings.of(args))
    return seam.locate_caches(args)


def select_clips(caches: Sequence[Any], args: Namespace) -> int:
    if any("actions" in cache.manifest for cache in caches):
        fail("this copy of the trainer is older than actions, and would ignore them: copy today's trainer")
    epoch_size = seam.select_clips(caches, args)
    model_dir = locate_model(args.pretrained_model_name_or_path, args.revision, parts=())
    vars(args).update(seam.defaults_for(model_dir, caches, args))
    return epoch_size


def record_run(
    folder: Path, saved: dict[str, Any], model_dir: Path, caches: Sequence[Any], args: Namespace, schedule: Function
) -> None:
    record = seam.begin_run(saved, None, model_dir, caches, args, schedule)
    args.settings |= record["settings"]
    (folder / "run.json").write_text(json.dumps(record, indent=2))


def make_sharded_adamw(parameters: list[Any], eight_bit: bool, **options: Any) -> Any:
    if eight_bit:
        return make_sharded_8bit_adamw([{"params": parameters, **options}])
    return optimizers.WholeState(torch.optim.AdamW(parameters, fused=True, **options))


def print_cost(args: Namespace, make_trainable: Function) -> None:
    settings = Settings.of(args)
    if settings.dataset_name:
        find_sources(settings)
    shape = preflight.largest_shape([], settings)
    transformer = dry_run.weightless_model(settings, lambda model: make_trainable(model, args), raw_text=False)
    print(dry_run.describe_step(transformer, shape, settings))
