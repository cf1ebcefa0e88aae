"""Turn a trainer's speed and memory flags into the tuned forward."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import gather_object

from cosmos25 import tuned
from cosmos25.cli.run_settings import Settings
from cosmos25.errors import fail
from cosmos25.model.clip_shape import SHAPE_COLUMNS
from cosmos25.training.clips.selection import largest_clip

logger = logging.getLogger(__name__)
GROUP_TIMEOUT = timedelta(hours=2)  # as for all ranks; a new group would get NCCL's ten minutes


def tune(transformer: Any, caches: Sequence[Any], settings: Settings, device: torch.device) -> bool:
    """Apply the tuned forward, unless the flags or the model rule it out. Returns whether it is in force."""
    if settings.float8_base:
        tuned.store_base_in_float8(transformer)
    is_compiled = can_compile(settings, device)
    if reason := reason_for_stock(transformer, settings, device):
        if flag := flag_that_needs_tuning(settings):
            fail(f"{flag} needs the tuned forward, but {reason}")
        logger.info(f"Using the stock forward: {reason}")
        return False
    row = largest_clip(caches)[1]
    workload = describe_workload(tuple(row[column] for column in SHAPE_COLUMNS), settings, device)
    workload["compile"] = is_compiled
    plan = tuned.choose_plan(transformer, shards=shard_count(settings), **workload)
    group = None
    if settings.context_parallel_size > 1:  # of consecutive ranks, which share a node and its fast links
        group, _ = torch.distributed.new_subgroups(settings.context_parallel_size, timeout=GROUP_TIMEOUT)
    tuned.apply_tuned_forward(transformer, plan=plan, compile=is_compiled, context_group=group)
    logger.info(f"Using the tuned forward{', compiled' if is_compiled else ''}: {plan}")
    if edits := tuned.describe_edits(transformer):
        logger.info(edits)
    return True


def reason_for_stock(transformer: Any, settings: Settings, device: torch.device) -> str | None:
    if settings.forward == "stock":
        return "--forward stock was passed"
    reason = tuned.unsupported_reason(transformer) or tuned.disagreement(transformer, device)
    return next(filter(None, gather_object([reason])), None)  # all ranks must take the same forward


def shard_count(settings: Settings) -> int:
    return settings.data_parallel_size * settings.context_parallel_size if settings.fsdp else 1


def wants_compile(settings: Settings, device: torch.device) -> bool:
    by_default = settings.forward != "stock" and (device.type == "cuda" or settings.dry_run)
    return settings.compile == "on" or (settings.compile == "auto" and by_default)


def can_compile(settings: Settings, device: torch.device) -> bool:
    """Slim containers lack the compiler that Triton needs. `auto` then does without, on all ranks alike."""
    if not wants_compile(settings, device):
        return False
    if problem := next(filter(None, gather_object([tuned.compile_problem(device)])), None):
        advice = f"cannot compile kernels here ({problem}): install a C and C++ compiler and Python's headers"
        if settings.compile == "on":
            fail(f"{advice}, or pass --compile off")
        logger.warning(f"Steps will be slower, since we {advice}")
    return not problem


def flag_that_needs_tuning(settings: Settings) -> str | None:
    typed = {
        "--forward tuned": settings.forward == "tuned",
        "--gradient_checkpointing selective": settings.gradient_checkpointing == "selective",
        "--context_parallel_size": settings.context_parallel_size > 1,
        "--gpu_memory_gib": settings.gpu_memory_gib,
    }
    return next((flag for flag, is_typed in typed.items() if is_typed), None)


def optimizer_bytes(settings: Settings) -> int:
    """AdamW's two moments, for each trained parameter."""
    return 2 if settings.use_8bit_adam else 8


def describe_workload(shape: tuple[int, ...], settings: Settings, device: torch.device) -> dict[str, Any]:
    ema_bytes = 4 if settings.use_ema and not settings.ema_on_host else 0
    return {
        "mode": settings.gradient_checkpointing,
        "shape": shape,
        "batch_size": settings.train_batch_size,
        "device": device,
        "bf16": settings.mixed_precision != "no",
        "optimizer_bytes": optimizer_bytes(settings) + ema_bytes,
        "context_size": settings.context_parallel_size,
        "memory_gib": settings.gpu_memory_gib,
        "compile": wants_compile(settings, device),
    }
