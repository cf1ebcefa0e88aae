"""The checks that need no weights. A dry run makes them all, and a real run before it encodes or downloads much."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cosmos25 import tuned
from cosmos25.cli.run_settings import Settings
from cosmos25.data.cache.summary import size_text
from cosmos25.errors import fail
from cosmos25.evaluation.monitor import check_data
from cosmos25.model.clip_shape import SHAPE_COLUMNS, check_clip_shape
from cosmos25.model.files import download_bytes, locate_model
from cosmos25.ranks import on_main
from cosmos25.training import actions, dry_run
from cosmos25.training.checkpoints.repository import check_login
from cosmos25.training.checkpoints.run_record import check_same_data, check_same_flags, read_checkpoint
from cosmos25.training.clips.caches import Source, find_sources, plan_cache
from cosmos25.training.clips.selection import check_files, check_fingerprints, largest_clip, select_clips
from cosmos25.training.defaults import steps_between_checkpoints
from cosmos25.training.trial_pass import check_projection_trains
from cosmos25.training.tuning import describe_workload, shard_count

logger = logging.getLogger(__name__)


def check_run(
    settings: Settings,
    device: torch.device,
    checkpoint: Path | None,
    read_cache: Callable[[str, Path], Any],
    make_trainable: Callable[[Any], None],
) -> None:
    saved = read_checkpoint(checkpoint)
    on_main(check_same_flags, saved, settings)
    if settings.push_to_hub:
        on_main(check_login, settings)
    sources = find_sources(settings) if settings.dataset_name or not settings.dry_run else []
    is_all_here = all(source.is_local_cache for source in sources) and is_local(settings)
    if is_all_here and not settings.dry_run:
        return  # Nothing large is ahead, and the run meets these checks by itself within seconds.
    with quiet(not settings.dry_run):
        # Planning reads every video, so a new run leaves that to the encoding, which begins with the same checks.
        planned = [source for source in sources if not source.is_raw or settings.dry_run or saved["step"]]
        caches = [plan_cache(each, settings) if each.is_raw else read_cache(each.name, each.folder) for each in planned]
        check_same_data(saved, caches, settings)
        is_whole = bool(sources) and len(planned) == len(sources)
        epoch_size = select_clips(caches, settings) if is_whole else 0
        shape = largest_shape(caches if is_whole else [], settings)
        transformer = check_model(settings, caches, make_trainable, is_resumed=bool(checkpoint))
        if is_whole:
            check_data(caches, settings)
    if settings.dry_run:
        local = [cache for source, cache in zip(sources, caches, strict=True) if source.is_local_cache]
        check_files(local)
        check_fingerprints(local, settings)
        print_cost(transformer, shape, sources, caches, settings, epoch_size)
    if settings.forward != "stock" and (settings.gpu_memory_gib if settings.dry_run else device.type == "cuda"):
        tuned.choose_plan(transformer, shards=shard_count(settings), **describe_workload(shape, settings, device))


def is_local(settings: Settings) -> bool:
    name = settings.pretrained_model_name_or_path
    return name == "miniature" or Path(name).is_dir()


@contextmanager
def quiet(is_quiet: bool) -> Iterator[None]:
    """A real run says these things when it comes to them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING if is_quiet else before)
    try:
        yield
    finally:
        logging.disable(before)


def largest_shape(caches: list[Any], settings: Settings) -> tuple[int, int, int]:
    row = largest_clip(caches)[1] if caches else {side: getattr(settings, side) for side in SHAPE_COLUMNS}
    if None in row.values() and not caches:
        fail("--dry_run needs data or a shape: pass --dataset_name, or --height, --width and --num_frames")
    check_clip_shape(row["height"], row["width"], row["num_frames"])
    return row["num_frames"], row["height"], row["width"]


def check_model(settings: Settings, caches: list[Any], make_trainable: Callable[[Any], None], is_resumed: bool) -> Any:
    raw_text = caches[0].manifest["text_features"] == "raw" if caches else bool(settings.flags.get("raw_text"))
    if is_resumed and settings.init_lora and not Path(settings.init_lora).exists():  # the checkpoint holds it now
        return dry_run.weightless_model(settings, lambda model: model.requires_grad_(False), raw_text=raw_text)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*meta parameter")  # --init_lora's weights have nowhere to go
        transformer = dry_run.weightless_model(settings, make_trainable, raw_text=raw_text)
    check_projection_trains(transformer, raw_text)
    if caches:
        actions.add_embedder(transformer, caches)
    return transformer


def print_cost(
    transformer: Any,
    shape: tuple[int, int, int],
    sources: list[Source],
    caches: list[Any],
    settings: Settings,
    epoch_size: int,
) -> None:
    steps = settings.max_train_steps or math.ceil(settings.num_train_epochs * epoch_size / settings.global_batch_size)
    if epoch_size:
        settings = replace(settings, checkpointing_steps=steps_between_checkpoints(epoch_size, settings))
    summaries = [cache.summary for source, cache in zip(sources, caches, strict=True) if source.is_raw]
    has_prompts = settings.validation_prompt or settings.validation_file
    parts = ["transformer"]
    if summaries or has_prompts:
        parts += ["vae", "text_encoder", "tokenizer"]
    elif settings.validation_episodes or (caches and "actions" in caches[0].manifest):
        parts += ["vae"]
    download = 0 if is_local(settings) else download_bytes(*settings.model, parts)
    lines = [*map(str, summaries), dry_run.describe_step(transformer, shape, settings)]
    lines.append(f"Download, counted: {size_text(download)} of model weights.")
    if steps:
        lines.append(dry_run.describe_disk(transformer, settings, steps, sum(each.new_bytes() for each in summaries)))
        lines.append(dry_run.describe_time(transformer, shape, settings, steps))
    if not sources:
        lines.append("No data was checked, since there is no --dataset_name.")
    on_main(print, "\n".join(lines))
    try:
        locate_model(*settings.model, parts=())
    except SystemExit as refusal:  # A dry run is often made on a laptop that is not logged in.
        logger.warning(f"On this machine the real run would stop with this {refusal}")
