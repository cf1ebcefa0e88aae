"""What a run would cost: memory, FLOPs, hours, downloads and disk, all counted on a model without weights."""

import logging
import math

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.data.cache.summary import advice_on_waste
from cosmos25.errors import InputError
from cosmos25.model.files import download_bytes, locate_model
from cosmos25.ranks import on_main
from cosmos25.storage.outputs import free_bytes, size_text
from cosmos25.trainer_types import Cache, Settings
from cosmos25.training.clips.caches import PlannedCache, Source
from cosmos25.training.clips.selection import check_files, check_fingerprints
from cosmos25.training.tuning import describe_workload, optimizer_bytes

logger = logging.getLogger(__name__)


def print_cost(
    transformer: CosmosTransformer3DModel, sources: list[Source], caches: list[Cache], settings: Settings
) -> None:
    """For each GPU of the launch, as if every clip had the largest shape. Files that are here are checked first."""
    local = [cache for source, cache in zip(sources, caches, strict=True) if source.is_local_cache]
    check_files(local)
    try:
        model_dir = locate_model(*settings.model, parts=())
    except InputError as refusal:  # A dry run is often made on a laptop that is not logged in.
        logger.warning(f"On this machine the real run would stop with this {refusal}")
    else:
        check_fingerprints(local, model_dir)

    summaries = [cache.summary for cache in caches if isinstance(cache, PlannedCache)]
    parts = ["transformer"]
    if summaries or settings.validation_prompt or settings.validation_file:
        parts += ["vae", "text_encoder", "tokenizer"]
    elif settings.validation_episodes or (caches and "actions" in caches[0].manifest):
        parts += ["vae"]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workload = describe_workload(caches, settings, device)
    lines = [
        *map(str, summaries),
        *filter(None, (advice_on_waste(each, len(each.new_clips), settings.samples_seen) for each in summaries)),
        tuned.describe_cost(transformer, **workload),
        f"Download, counted: {size_text(download_bytes(*settings.model, parts))} of model weights.",
    ]
    if steps := settings.max_train_steps:
        shape, mode = workload["shape"], workload["mode"]
        flops = tuned.step_flops(transformer, shape=shape, batch_size=settings.train_batch_size, mode=mode)
        a_step = flops * settings.gradient_accumulation_steps / settings.context_parallel_size
        lines.append(describe_disk(transformer, settings, steps, sum(each.new_bytes() for each in summaries)))
        lines.append(tuned.describe_hours(a_step, steps, bf16=workload["bf16"]))
    if not sources:
        lines.append("No data was checked, since there is no --dataset_name.")
    on_main(print, "\n".join(lines))


def describe_disk(transformer: CosmosTransformer3DModel, settings: Settings, steps: int, cache_bytes: int) -> str:
    trained = sum(parameter.numel() for parameter in transformer.parameters() if parameter.requires_grad)
    saved = trained if settings.is_lora else transformer.num_parameters()
    weights = 4 * saved * (2 if settings.use_ema else 1)
    checkpoint = weights + optimizer_bytes(settings) * trained
    due = math.ceil(steps / settings.checkpointing_steps)
    # The best may be kept besides, and a new checkpoint is written before an old one is deleted.
    count = min(due + 1, (settings.checkpoints_total_limit or due) + 2)
    total = cache_bytes + count * checkpoint + weights
    free = free_bytes(settings.output_dir)
    line = (
        f"Disk, counted: up to {size_text(total)}, with {size_text(free)} free. That is {size_text(cache_bytes)} of new"
        f" cache, {count} checkpoints of {size_text(checkpoint)} and {size_text(weights)} of final weights."
    )
    return line + " It may not fit: pass --checkpoints_total_limit, or another --output_dir." * (total > free)
