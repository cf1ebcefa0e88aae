"""Checks on the model before step 1, so that a run that cannot fit, learn or be saved stops at once."""

from argparse import Namespace
from collections.abc import Callable, Sequence

import torch
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel
from torch.optim import Optimizer

from cosmos25.errors import InputError
from cosmos25.ranks import sync_errors
from cosmos25.trainer_types import Batch, Cache, Loss, Settings
from cosmos25.training.clips.selection import largest_clip
from cosmos25.training.parallel.sharding import local_part
from cosmos25.training.tuning import optimizer_bytes


def check_projection_trains(model: CosmosTransformer3DModel, raw_text: bool) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "crossattn_proj" in name and not raw_text:
            raise InputError(
                f"{name} gets no gradient. The text projection trains only on a cache made with --raw_text"
            )


def try_largest_clip(
    model: torch.nn.Module,
    optimizer: Optimizer,
    caches: Sequence[Cache],
    args: Namespace,
    accelerator: Accelerator,
    load_batch: Callable[..., Batch],
    accumulate_gradients: Callable[..., Loss],
) -> None:
    settings = Settings(vars(args))
    cache, row = largest_clip(caches)
    check_projection_trains(model, cache.manifest["text_features"] == "raw")
    clips = [(index, cache, row | {"step": 1, "index": index}) for index in range(settings.train_batch_size)]
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimised = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if left_out := [name for name, parameter in trained.items() if parameter not in optimised]:
        raise InputError(
            f"{left_out[0]} is trainable, but the optimiser does not have it: attach it earlier, or freeze it"
        )
    if optimised - set(model.parameters()):
        raise InputError(
            "the optimiser has a parameter that is not the transformer's, and would never be saved: attach it there"
        )
    is_state_to_come = accelerator.device.type == "cuda" and not optimizer.state and not settings.use_paged_adam
    sizes = [optimizer_bytes(settings) * local_part(weight).numel() for weight in trained.values() if is_state_to_come]
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}  # An added batch norm would count this pass.
    try:
        # The optimiser allocates its state only in step 1, so stand-ins hold the room.
        ballast = [torch.empty(size, dtype=torch.uint8, device=accelerator.device) for size in sizes]
        with sync_errors():
            batches = [load_batch(clips, args)]
        accumulate_gradients(model, batches, args, accelerator)
        if idle := [name for name, parameter in trained.items() if parameter.grad is None]:
            raise InputError(f"{idle[0]} gets no gradient: use it in the loss, or freeze it")
        if settings.gradient_accumulation_steps > 1 or accelerator.num_processes > 1:  # again, beside the gradients
            accumulate_gradients(model, batches, args, accelerator)
        del ballast
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the largest clips ({row['num_frames']}x{row['height']}x{row['width']}) do not fit in GPU memory. Try a"
            " lower --gpu_memory_gib or --train_batch_size, --gradient_checkpointing full, --use_8bit_adam, smaller"
            f" clips, or several GPUs with accelerate_configs/fsdp2.yaml and --context_parallel_size. ({error})"
        ) from error
    except RuntimeError as error:
        if settings.fsdp and "DTensor" in str(error):
            raise InputError(
                f"under FSDP2 a parameter can be used only inside its module's forward: move it into one ({error})"
            ) from error
        raise
    for buffer, before in buffers.items():
        buffer.copy_(before)
    model.zero_grad(set_to_none=not hasattr(model, "no_sync"))  # DDP's gradients must stay views of its buckets
