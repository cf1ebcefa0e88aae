"""What the trainers of release e3b3607 call `package`, in terms of today's modules."""

from cosmos25.training.run.run import Run as TodaysRun

# isort: split
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import torch
from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env
from huggingface_hub.errors import HTTPError, OfflineModeIsEnabled
from torch.nn import Module
from torch.optim import Optimizer

from cosmos25.cli import device
from cosmos25.errors import fail
from cosmos25.evaluation.history import History
from cosmos25.evaluation.monitor import check_data
from cosmos25.model import files
from cosmos25.ranks import on_main
from cosmos25.storage import hub, outputs
from cosmos25.trainer_types import Cache, Method, Record, Settings
from cosmos25.training import actions, ema, flags, opening, optimizers, trial_pass, tuning
from cosmos25.training.checkpoints import integrity, ownership, repository, run_record, starting_weights
from cosmos25.training.clips import selection
from cosmos25.training.clips.blends import check_blend
from cosmos25.training.clips.caches import find_sources
from cosmos25.training.parallel import launch, sharding
from cosmos25.training.run.supervisor import Supervisor

PowerEMA = ema.PowerEMA
add_actions = actions.add_embedder
branched_from = run_record.branched_from
check_written = integrity.check_written
claim = ownership.claim
locate_in_blend = selection.locate_in_blend
locate_model = files.locate_model
make_nvidia_schedule = TodaysRun.make_nvidia_schedule
metrics_of = integrity.metrics_of
newest_whole = integrity.newest_whole
read_adapter = TodaysRun.read_adapter
shard_model = sharding.shard_model
try_largest_clip = trial_pass.try_largest_clip
write_unless_edited = outputs.write_unless_edited


def settings_of(args: Namespace) -> Settings:
    """These trainers do not say what they are, so a LoRA's flags must tell."""
    is_lora = any(name.startswith("lora_") for name in vars(args))
    flags = {name: value for name, value in vars(args).items() if name != "settings"}
    return Settings({"trained": "pytorch_lora_weights.safetensors" if is_lora else "transformer/", **flags})


def parse_flags(parser: ArgumentParser, argv: list[str] | None, _: list[str], *functions: Callable) -> Namespace:
    return flags.parse_flags(parser, argv, *functions)


def outside_cause(error: BaseException) -> str | None:
    return hub.outside_cause(error) if isinstance(error, HTTPError | OfflineModeIsEnabled) else None


def choose_precision(asked: str | None, is_dry_run: bool) -> str:
    if not torch.cuda.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return asked or ("bf16" if is_dry_run else "no")
    return device.choose_precision(torch.device("cuda"), asked)


def check_launch(args: Namespace, accelerator: Accelerator) -> None:
    launch.check_launch(settings_of(args), accelerator)


def check_output(args: Namespace) -> None:
    ownership.check_output(settings_of(args))


def check_run(
    args: Namespace, accelerator: Accelerator, checkpoint: Path | None, read_cache: Callable, make_trainable: Callable
) -> None:
    sources, transformer = opening.check_start(settings_of(args), checkpoint, make_trainable, accelerator.device)
    if args.dry_run:
        opening.open_data(sources, transformer, settings_of(args), read_cache, accelerator.device)


def check_repository(repo: str, args: Namespace) -> None:
    repository.check_repository(repo, settings_of(args))


def is_edited_on_hub(args: Namespace) -> bool:
    return repository.is_edited_on_hub(args.hub_model_id, args.output_dir / "README.md")


def locate_caches(args: Namespace) -> list[Path]:
    sources = find_sources(settings_of(args))
    for source in sources:
        if source.is_raw:
            source.encode()
        source.fetch_whole()
    return [source.folder for source in sources]


def select_clips(caches: list[Cache], args: Namespace) -> int:
    settings = settings_of(args)
    if caches[0].manifest.keys() & {"states", "rewards"} or (settings.context_frames or 0) > 5:
        fail("this copy of the trainer is older than states, rewards and long contexts: copy today's trainer")
    selection.check_files(caches)
    if not run_record.recorded_settings(settings):
        check_blend({cache.name: cache.manifest for cache in caches})
    selection.select_clips(caches, settings)
    actions.settle_normalisation(caches, settings)
    return selection.samples_in_epoch(caches, settings)


def defaults_for(model_dir: Path, caches: list[Cache], args: Namespace) -> Record:
    return opening.settled_flags(caches, settings_of(args))


def check_same_run(
    checkpoint: Path | None, model_dir: Path, caches: list[Cache], args: Namespace, schedule: Callable
) -> None:
    saved = run_record.read_checkpoint(checkpoint)
    on_main(run_record.describe_run, saved, model_dir, caches, settings_of(args), partial(schedule, args))


def begin_run(
    saved: Record, _: object, model_dir: Path, caches: list[Cache], args: Namespace, schedule: Callable
) -> Record:
    record = run_record.describe_run(saved, model_dir, caches, settings_of(args), partial(schedule, args))
    ownership.take_over(settings_of(args), saved["step"])
    return record


def tune(transformer: Module, caches: list[Cache], args: Namespace, device: torch.device) -> bool:
    return tuning.tune(transformer, caches, settings_of(args), device)


def adapt_optimizer(optimizer: Optimizer, transformer: Module, checkpoint: Path | None, args: Namespace) -> Optimizer:
    if not checkpoint:
        starting_weights.load_extra_weights(transformer, settings_of(args), None)
    return optimizers.adapt_optimizer(optimizer, settings_of(args))


class Run(Supervisor):
    spares = Supervisor.must_keep

    def __init__(
        self,
        args: Namespace,
        accelerator: Accelerator,
        caches: list[Cache],
        checkpoint: Path | None,
        loss: Callable,
        load_sample: Callable,
        log_metrics: Callable,
        history: History | None = None,
    ) -> None:
        check_data(caches, settings_of(args))
        method = cast(Method, SimpleNamespace(loss=loss, load_sample=load_sample, predict_velocity=None))
        super().__init__(settings_of(args), accelerator, caches, checkpoint, method, log_metrics, history)
