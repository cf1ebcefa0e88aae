"""Turn a trainer's speed and memory flags into the tuned forward, or into a count of what a run would cost."""

import argparse
import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import gather_object
from diffusers import CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.clip_shape import check_clip_shape
from cosmos25.errors import fail
from cosmos25.model_files import locate_model
from cosmos25.released import SIZES, released_config
from cosmos25.training.selection import SHAPE_COLUMNS, largest_clip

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


def print_cost(args: argparse.Namespace, make_trainable: Callable[[Any, argparse.Namespace], None]) -> None:
    """--dry_run: count a GPU run's memory and FLOPs from the model's config alone."""
    shape = {flag: getattr(args, flag) for flag in SHAPE_COLUMNS}
    if None in shape.values():
        fail("--dry_run counts for one shape: add --height, --width and --num_frames")
    check_clip_shape(**shape)
    name = args.pretrained_model_name_or_path
    if (size := name.removeprefix("nvidia/Cosmos-Predict2.5-")) != name and size in SIZES:
        config = released_config(size)
    else:
        config = CosmosTransformer3DModel.load_config(locate_model(name, args.revision, parts=()) / "transformer")
    with torch.device("meta"):
        transformer = CosmosTransformer3DModel.from_config(config)
    is_bf16_base = "rank" in args and args.mixed_precision != "no"
    torch.nn.Module.to(transformer, torch.bfloat16 if is_bf16_base else torch.float32)
    transformer.register_to_config(use_crossattn_projection=False)
    make_trainable(transformer, args)
    if getattr(args, "float8_base", False):
        tuned.store_base_in_float8(transformer)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(tuned.describe_cost(transformer, **describe_workload(tuple(shape.values()), args, device)))
