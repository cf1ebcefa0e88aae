"""What a run would cost: memory, FLOPs, hours, downloads and disk, all counted on a model without weights."""

import math
import shutil
from collections.abc import Callable
from typing import Any

import torch

from cosmos25 import tuned
from cosmos25.cli.run_settings import Settings
from cosmos25.convert.weights import empty_transformer
from cosmos25.data.cache.summary import size_text
from cosmos25.model.files import locate_model, read_json
from cosmos25.model.released_configs import released_config, released_size
from cosmos25.training.tuning import describe_workload, optimizer_bytes


def weightless_model(settings: Settings, make_trainable: Callable[[Any], None], *, raw_text: bool) -> Any:
    """The transformer as the trainer would train it, on the meta device. NVIDIA's need no login."""
    if settings.dry_run and (size := released_size(settings.pretrained_model_name_or_path)):
        config = released_config(size)
    else:
        config = read_json(locate_model(*settings.model, parts=()) / "transformer" / "config.json")
    transformer = empty_transformer(config)
    is_bf16_base = settings.is_lora and settings.mixed_precision != "no"
    torch.nn.Module.to(transformer, torch.bfloat16 if is_bf16_base else torch.float32)
    transformer.register_to_config(use_crossattn_projection=raw_text)
    make_trainable(transformer)
    if settings.float8_base:
        tuned.store_base_in_float8(transformer)
    return transformer


def describe_step(transformer: Any, shape: tuple[int, int, int], settings: Settings) -> str:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return tuned.describe_cost(transformer, **describe_workload(shape, settings, device))


def describe_time(transformer: Any, shape: tuple[int, int, int], settings: Settings, steps: int) -> str:
    """For each GPU of the launch, as if every clip had the largest shape."""
    mode = settings.gradient_checkpointing
    flops = tuned.step_flops(transformer, shape=shape, batch_size=settings.train_batch_size, mode=mode)
    a_step = flops * settings.gradient_accumulation_steps / settings.context_parallel_size
    return tuned.describe_hours(a_step, steps, bf16=settings.mixed_precision != "no")


def describe_disk(transformer: Any, settings: Settings, steps: int, cache_bytes: int) -> str:
    trained = sum(parameter.numel() for parameter in transformer.parameters() if parameter.requires_grad)
    saved = trained if settings.is_lora else transformer.num_parameters()
    weights = 4 * saved * (2 if settings.use_ema else 1)
    checkpoint = weights + optimizer_bytes(settings) * trained
    due = math.ceil(steps / settings.checkpointing_steps)
    # The best may be kept besides, and a new checkpoint is written before an old one is deleted.
    count = min(due + 1, (settings.checkpoints_total_limit or due) + 2)
    total = cache_bytes + count * checkpoint + weights
    folder = settings.output_dir.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    line = (
        f"Disk, counted: up to {size_text(total)}, with {size_text(free)} free. That is {size_text(cache_bytes)} of new"
        f" cache, {count} checkpoints of {size_text(checkpoint)} and {size_text(weights)} of final weights."
    )
    return line + " It may not fit: pass --checkpoints_total_limit, or another --output_dir." * (total > free)
