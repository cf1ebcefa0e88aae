"""Make the loaded model ready to train: fit it to the data, choose its forward pass, and put it on the GPUs."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import TypedDict

import torch
from diffusers import CosmosTransformer3DModel
from diffusers.training_utils import cast_training_params
from torch import nn
from torch.optim import Optimizer

from cosmos25 import tuned
from cosmos25.convert.weights import empty_transformer
from cosmos25.data.cache.reader import Cache
from cosmos25.data.flags import typed_buckets
from cosmos25.errors import InputError
from cosmos25.evaluation.held_out import shape_of
from cosmos25.model.clip_shape import Shape, count_tokens
from cosmos25.model.outcome_head import add_robot_modules
from cosmos25.ranks import on_all, sync_errors
from cosmos25.training.data.selection import largest_clip
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.flags import Args, flag_that_needs_tuning
from cosmos25.training.optimizers import optimizer_bytes, prepare_optimizer
from cosmos25.training.run import Run
from cosmos25.training.sharding import shard_model

logger = logging.getLogger(__name__)
GROUP_TIMEOUT = timedelta(hours=2)  # as for all ranks; a new group would get NCCL's ten minutes
EMA_BYTES = 4


class PlannerInputs(TypedDict):
    """What the memory planner asks for."""

    mode: str
    shape: Shape
    batch_size: int
    device: torch.device
    bf16: bool
    optimizer_bytes: int
    context_size: int
    memory_gib: float | None
    compile: bool


def adapt_to_data(transformer: CosmosTransformer3DModel, data: TrainingData) -> None:
    """Bypass the text projection if the cache has applied it, and attach the modules that a robot's numbers need."""
    cache = data.caches[0]
    transformer.register_to_config(use_crossattn_projection=cache.manifest.has_raw_text)
    add_robot_modules(transformer, **cache.normalizers)
    transformer.train()


def place_model(run: Run, data: TrainingData, transformer: CosmosTransformer3DModel) -> None:
    """Choose the forward pass, and move or shard the weights."""
    args = run.args
    device = run.accelerator.device
    with sync_errors():
        check_stock_layers(run, transformer)
        check_projection_is_frozen(transformer)
        if not args.fsdp:  # Small updates would round away in bf16. Sharding casts one block at a time.
            cast_training_params(transformer)
        if uses_float8(run):
            tuned.store_base_in_float8(transformer)
    is_compiled = can_compile(args, device)
    if reason := reason_for_stock_forward(run, transformer):
        use_stock_forward(run, transformer, reason)
    else:
        use_tuned_forward(run, data, transformer, is_compiled)
    if args.fsdp:
        shard_model(transformer, run.frozen_dtype, run.accelerator)
    else:
        transformer.to(device)


def prepare(run: Run, transformer: CosmosTransformer3DModel, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
    """What the loop calls and steps. Accelerate wraps the model for DDP, and a sharded one needs no wrapper."""
    model = transformer if run.args.fsdp else run.accelerator.prepare(transformer)
    return model, prepare_optimizer(optimizer, transformer, is_sharded=run.args.fsdp)


def uses_float8(run: Run) -> bool:
    return run.kind == "lora" and run.args.float8_base


def check_stock_layers(run: Run, transformer: CosmosTransformer3DModel) -> None:
    """An edit may add to the model, but weights that it renames or resizes have no place in the stock format."""
    stock = empty_transformer({**transformer.config, "use_crossattn_projection": True}).state_dict()
    ours = {key.replace(".base_layer", ""): tensor.shape for key, tensor in transformer.state_dict().items()}
    changed = [key for key, tensor in stock.items() if ours.get(key) != tensor.shape]
    if not changed:
        return
    problem = f"an edit renamed, resized or removed {changed[0]}, so the stock model cannot load the result"
    if run.kind == "full":
        raise InputError(f"{problem}: keep the stock layers, and add to them with a hook or a subclass")
    logger.warning(f"Take care: {problem}")


def check_projection_is_frozen(transformer: CosmosTransformer3DModel) -> None:
    """Unless the cache holds the text from before it."""
    if transformer.config.use_crossattn_projection:
        return
    for name, parameter in transformer.crossattn_proj.named_parameters("crossattn_proj"):
        if parameter.requires_grad:
            raise InputError(
                f"{name} gets no gradient. The text projection trains only on a cache made with --raw_text"
            )


def reason_for_stock_forward(run: Run, transformer: CosmosTransformer3DModel) -> str | None:
    if run.args.forward == "stock":
        return "--forward stock was passed"
    reasons = on_all(tuned.disagreement, transformer, run.accelerator.device)
    return next(filter(None, reasons), None)  # All ranks must take the same forward.


def use_stock_forward(run: Run, transformer: CosmosTransformer3DModel, reason: str) -> None:
    args = run.args
    if flag := flag_that_needs_tuning(args):
        raise InputError(f"{flag} needs the tuned forward, but {reason}")
    logger.info(f"Using the stock forward: {reason}")
    is_on_gpu = run.accelerator.device.type == "cuda"
    if args.gradient_checkpointing == "full" or (args.gradient_checkpointing == "auto" and is_on_gpu):
        transformer.enable_gradient_checkpointing()
    if args.compile == "on":
        for block in transformer.transformer_blocks:
            block.compile()


def use_tuned_forward(run: Run, data: TrainingData, transformer: CosmosTransformer3DModel, is_compiled: bool) -> None:
    args = run.args
    workload = describe_workload(run, data.caches, run.accelerator.device)
    workload["compile"] = is_compiled
    plan = tuned.choose_plan(transformer, shards=shard_count(args), **workload)
    group = None
    if args.context_parallel_size > 1:  # of consecutive ranks, which share a node and its fast links
        group, _ = torch.distributed.new_subgroups(args.context_parallel_size, timeout=GROUP_TIMEOUT)
    tuned.apply_tuned_forward(transformer, plan=plan, compile=is_compiled, context_group=group)
    logger.info(f"Using the tuned forward{', compiled' if is_compiled else ''}: {plan}")
    if edits := tuned.describe_edits(transformer):
        logger.info(edits)


def shard_count(args: Args) -> int:
    return args.data_parallel_size * args.context_parallel_size if args.fsdp else 1


def wants_compile(args: Args, device: torch.device) -> bool:
    if args.compile != "auto":
        return args.compile == "on"
    return args.forward != "stock" and (device.type == "cuda" or args.dry_run)


def can_compile(args: Args, device: torch.device) -> bool:
    """Slim containers lack the compiler that Triton needs. `auto` then does without, on all ranks alike."""
    if not wants_compile(args, device):
        return False
    problem = next(filter(None, on_all(tuned.compile_problem, device)), None)
    if problem:
        advice = f"cannot compile kernels here ({problem}): install a C and C++ compiler and Python's headers"
        if args.compile == "on":
            raise InputError(f"{advice}, or pass --compile off")
        logger.warning(f"Steps will be slower, since we {advice}")
    return not problem


def describe_workload(run: Run, caches: Sequence[Cache], device: torch.device) -> PlannerInputs:
    args = run.args
    ema_bytes = EMA_BYTES if run.uses_ema and not args.ema_on_host else 0
    return PlannerInputs(
        mode=args.gradient_checkpointing,
        shape=largest_shape(args, caches),
        batch_size=args.train_batch_size,
        device=device,
        bf16=args.mixed_precision != "no",
        optimizer_bytes=optimizer_bytes(args) + ema_bytes,
        context_size=args.context_parallel_size,
        memory_gib=args.gpu_memory_gib,
        compile=wants_compile(args, device),
    )


def largest_shape(args: Args, caches: Sequence[Cache]) -> Shape:
    """Without caches, the typed one."""
    if caches:
        return shape_of(largest_clip(caches)[1])
    if buckets := typed_buckets(args):
        return max(buckets, key=lambda bucket: count_tokens(bucket._asdict()))
    raise InputError("--dry_run needs data or a shape: pass --dataset_name, or --height, --width and --num_frames")
