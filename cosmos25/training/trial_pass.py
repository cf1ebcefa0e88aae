"""One pass on the largest clip before step 1, so that a run that cannot fit or cannot learn stops at once."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from accelerate import Accelerator

from cosmos25.errors import fail
from cosmos25.training.clips.selection import largest_clip
from cosmos25.training.parallel.sharding import local_part
from cosmos25.training.tuning import optimizer_bytes


def fail_for_gradient(name: str) -> NoReturn:
    fail(f"{name} gets no gradient. The text projection trains only on a cache of raw text features")


def try_largest_clip(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    caches: Sequence[Any],
    args: argparse.Namespace,
    accelerator: Accelerator,
    load_batch: Callable[..., Any],
    accumulate_gradients: Callable[..., Any],
) -> None:
    cache, row = largest_clip(caches)
    batch = load_batch([(index, cache, row) for index in range(args.train_batch_size)], args)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if cache.manifest["text_features"] != "raw" and all("crossattn_proj" in name for name in trained):
        fail_for_gradient(next(iter(trained)))
    is_state_to_come = accelerator.device.type == "cuda" and not optimizer.state and not args.use_paged_adam
    sizes = [optimizer_bytes(args) * local_part(weight).numel() for weight in trained.values() if is_state_to_come]
    try:
        # The optimiser allocates its state only in step 1, so stand-ins hold the room.
        ballast = [torch.empty(size, dtype=torch.uint8, device=accelerator.device) for size in sizes]
        accumulate_gradients(model, [batch], args, accelerator)
        if idle := [name for name, parameter in trained.items() if parameter.grad is None]:
            fail_for_gradient(idle[0])
        if args.gradient_accumulation_steps > 1 or accelerator.num_processes > 1:  # again, beside the gradients
            accumulate_gradients(model, [batch], args, accelerator)
        del ballast
    except torch.OutOfMemoryError as error:
        fail(
            f"the largest clips ({row['num_frames']}x{row['height']}x{row['width']}) do not fit in GPU memory. Try a"
            " lower --gpu_memory_gib or --train_batch_size, --gradient_checkpointing full, --use_8bit_adam, smaller"
            f" clips, or several GPUs with accelerate_configs/fsdp2.yaml and --context_parallel_size. ({error})"
        )
    model.zero_grad(set_to_none=not hasattr(model, "no_sync"))  # DDP's gradients must stay views of its buckets
