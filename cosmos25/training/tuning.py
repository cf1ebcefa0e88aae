"""Turn a trainer's speed and memory flags into the tuned forward."""

import logging
from collections.abc import Sequence
from datetime import timedelta

import torch
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel
from diffusers.training_utils import cast_training_params

from cosmos25 import tuned
from cosmos25.convert.weights import empty_transformer
from cosmos25.errors import InputError
from cosmos25.ranks import on_all, sync_errors
from cosmos25.trainer_types import Cache, Record, Settings
from cosmos25.training.clips.selection import largest_shape
from cosmos25.training.parallel.sharding import shard_model

logger = logging.getLogger(__name__)
GROUP_TIMEOUT = timedelta(hours=2)  # as for all ranks; a new group would get NCCL's ten minutes


def tune(
    transformer: CosmosTransformer3DModel, caches: Sequence[Cache], settings: Settings, device: torch.device
) -> bool:
    """Apply the tuned forward, unless the flags or the model rule it out. Returns whether it is in force."""
    with sync_errors():
        check_stock_layers(transformer, settings.is_lora)
        if settings.float8_base:
            tuned.store_base_in_float8(transformer)
    is_compiled = can_compile(settings, device)
    if reason := reason_for_stock(transformer, settings, device):
        if flag := flag_that_needs_tuning(settings):
            raise InputError(f"{flag} needs the tuned forward, but {reason}")
        logger.info(f"Using the stock forward: {reason}")
        return False
    workload = describe_workload(caches, settings, device)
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


def place_model(
    transformer: CosmosTransformer3DModel,
    dtype: torch.dtype,
    caches: Sequence[Cache],
    settings: Settings,
    accelerator: Accelerator,
) -> None:
    """Choose the forward, and put the weights on their devices. Frozen ones are kept in `dtype`."""
    if not settings.fsdp:  # Small updates would round away in bf16. Sharding casts one block at a time.
        cast_training_params(transformer)
    if not tune(transformer, caches, settings, accelerator.device):
        plan = settings.gradient_checkpointing
        if plan == "full" or (plan == "auto" and accelerator.device.type == "cuda"):
            transformer.enable_gradient_checkpointing()
        if settings.compile == "on":
            for block in transformer.transformer_blocks:
                block.compile()
    if settings.fsdp:
        shard_model(transformer, dtype, accelerator)
    else:
        transformer.to(accelerator.device)


def check_stock_layers(transformer: CosmosTransformer3DModel, is_lora: bool) -> None:
    """An edit may add to the model, but weights that it renames or resizes have no place in the stock format."""
    stock = empty_transformer({**transformer.config, "use_crossattn_projection": True}).state_dict()
    ours = {key.replace(".base_layer", ""): tensor.shape for key, tensor in transformer.state_dict().items()}
    if changed := [key for key, tensor in stock.items() if ours.get(key) != tensor.shape]:
        problem = f"an edit renamed, resized or removed {changed[0]}, so the stock model cannot load the result"
        if not is_lora:
            raise InputError(f"{problem}: keep the stock layers, and add to them with a hook or a subclass")
        logger.warning(f"Take care: {problem}")


def reason_for_stock(transformer: CosmosTransformer3DModel, settings: Settings, device: torch.device) -> str | None:
    if settings.forward == "stock":
        return "--forward stock was passed"
    reason = tuned.unsupported_reason(transformer) or tuned.disagreement(transformer, device)
    return next(filter(None, on_all(lambda: reason)), None)  # all ranks must take the same forward


def shard_count(settings: Settings) -> int:
    return settings.data_parallel_size * settings.context_parallel_size if settings.fsdp else 1


def wants_compile(settings: Settings, device: torch.device) -> bool:
    by_default = settings.forward != "stock" and (device.type == "cuda" or settings.dry_run)
    return settings.compile == "on" or (settings.compile == "auto" and by_default)


def can_compile(settings: Settings, device: torch.device) -> bool:
    """Slim containers lack the compiler that Triton needs. `auto` then does without, on all ranks alike."""
    if not wants_compile(settings, device):
        return False
    if problem := next(filter(None, on_all(tuned.compile_problem, device)), None):
        advice = f"cannot compile kernels here ({problem}): install a C and C++ compiler and Python's headers"
        if settings.compile == "on":
            raise InputError(f"{advice}, or pass --compile off")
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


def describe_workload(caches: Sequence[Cache], settings: Settings, device: torch.device) -> Record:
    ema_bytes = 4 if settings.use_ema and not settings.ema_on_host else 0
    return {
        "mode": settings.gradient_checkpointing,
        "shape": largest_shape(caches, settings),
        "batch_size": settings.train_batch_size,
        "device": device,
        "bf16": settings.mixed_precision != "no",
        "optimizer_bytes": optimizer_bytes(settings) + ema_bytes,
        "context_size": settings.context_parallel_size,
        "memory_gib": settings.gpu_memory_gib,
        "compile": wants_compile(settings, device),
    }
