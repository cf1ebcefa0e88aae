"""Turn a trainer's speed and memory flags into the tuned forward."""

import argparse
import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import gather_object

from cosmos25 import tuned
from cosmos25.errors import fail
from cosmos25.model.clip_shape import SHAPE_COLUMNS
from cosmos25.training.clips.selection import largest_clip

logger = logging.getLogger(__name__)
GROUP_TIMEOUT = timedelta(hours=2)  # as for all ranks; a new group would get NCCL's ten minutes


def tune(transformer: Any, caches: Sequence[Any], args: argparse.Namespace, device: torch.device) -> bool:
    """Apply the tuned forward, unless the flags or the model rule it out. Returns whether it is in force."""
    if getattr(args, "float8_base", False):
        tuned.store_base_in_float8(transformer)
    check_compiler(args, device)
    if reason := "--forward stock was passed" if args.forward == "stock" else tuned.unsupported_reason(transformer):
        if flag := flag_that_needs_tuning(args):
            fail(f"{flag} needs the tuned forward, but {reason}")
        logger.info(f"Using the stock forward: {reason}")
        return False
    row = largest_clip(caches)[1]
    shards = args.data_parallel_size * args.context_parallel_size if args.fsdp else 1
    workload = describe_workload(tuple(row[column] for column in SHAPE_COLUMNS), args, device)
    plan = tuned.choose_plan(transformer, shards=shards, **workload)
    group = None
    if args.context_parallel_size > 1:  # of consecutive ranks, which share a node and its fast links
        group, _ = torch.distributed.new_subgroups(args.context_parallel_size, timeout=GROUP_TIMEOUT)
    tuned.apply_tuned_forward(transformer, plan=plan, compile=workload["compile"], context_group=group)
    logger.info(f"Using the tuned forward{', compiled' if workload['compile'] else ''}: {plan}")
    return True


def wants_compile(args: argparse.Namespace, device: torch.device) -> bool:
    by_default = args.forward != "stock" and (device.type == "cuda" or args.dry_run)
    return args.compile == "on" or (args.compile == "auto" and by_default)


def check_compiler(args: argparse.Namespace, device: torch.device) -> None:
    """Slim containers lack the compiler that Triton needs. `auto` then does without, on all ranks alike."""
    if not wants_compile(args, device):
        return
    if problem := next(filter(None, gather_object([tuned.compile_problem(device)])), None):
        advice = f"cannot compile kernels here ({problem}): install a C and C++ compiler and Python's headers"
        if args.compile == "on":
            fail(f"{advice}, or pass --compile off")
        logger.warning(f"Steps will be slower, since we {advice}")
        args.compile = "off"


def flag_that_needs_tuning(args: argparse.Namespace) -> str | None:
    typed = {
        "--forward tuned": args.forward == "tuned",
        "--gradient_checkpointing selective": args.gradient_checkpointing == "selective",
        "--context_parallel_size": args.context_parallel_size > 1,
        "--gpu_memory_gib": args.gpu_memory_gib,
        "--dry_run": args.dry_run,
    }
    return next((flag for flag, is_typed in typed.items() if is_typed), None)


def optimizer_bytes(args: argparse.Namespace) -> int:
    """AdamW's two moments, for each trained parameter."""
    return 2 if args.use_8bit_adam else 8


def describe_workload(shape: tuple[int, ...], args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    ema_bytes = 4 if getattr(args, "use_ema", False) and not args.ema_on_host else 0
    return {
        "mode": args.gradient_checkpointing,
        "shape": shape,
        "batch_size": args.train_batch_size,
        "device": device,
        "bf16": args.mixed_precision != "no",
        "optimizer_bytes": optimizer_bytes(args) + ema_bytes,
        "context_size": args.context_parallel_size,
        "memory_gib": args.gpu_memory_gib,
        "compile": wants_compile(args, device),
    }
