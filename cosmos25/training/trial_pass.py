"""A pass on the largest clips before step 1, so that a run that cannot fit, learn or be saved stops at once."""

import time
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from cosmos25.errors import InputError
from cosmos25.model.clip_shape import shape_name
from cosmos25.ranks import sync_errors
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.optimizer_wrappers import parameters_of
from cosmos25.training.optimizers import optimizer_bytes
from cosmos25.training.placement import largest_shape
from cosmos25.training.run import Run
from cosmos25.training.sharding import local_part

# The first step rebuilds DDP's buckets. NCCL holds the old ones until its watchdog, which polls ten times a second, has
# seen their last use end.
WATCHDOG_SECONDS = 1


def try_largest_batch(
    run: Run, data: TrainingData, model: nn.Module, optimizer: Optimizer, accumulate_gradients: Callable[..., object]
) -> None:
    """The model is left as it was."""
    args = run.args
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    check_optimizer_has(optimizer, trained)
    if set(parameters_of(optimizer)) - set(model.parameters()):
        raise InputError("the optimizer has a parameter that would never be saved: attach it to the transformer")
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}  # An added batch norm would count this pass.
    with sync_errors():
        micro_batches = [data.largest_batch(args.train_batch_size)]
    try:
        reserved = reserve_optimizer_memory(run, optimizer)
        accumulate_gradients(model, micro_batches, args, run.accelerator)
        if idle := [name for name, parameter in trained.items() if parameter.grad is None]:
            raise InputError(f"{idle[0]} gets no gradient: use it in the loss, or freeze it")
        # DDP's buckets were there already, and a second pass would rebuild them too early.
        if not is_ddp and (args.gradient_accumulation_steps > 1 or args.fsdp):  # again, beside the gradients
            accumulate_gradients(model, micro_batches, args, run.accelerator)
        del reserved
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the largest clips ({shape_name(largest_shape(args, data.caches))}) do not fit in GPU memory. Try a"
            " lower --gpu_memory_gib or --train_batch_size, --gradient_checkpointing full, --use_8bit_adam, smaller"
            f" clips, or several GPUs with accelerate_configs/fsdp2.yaml and --context_parallel_size. ({error})"
        ) from error
    except RuntimeError as error:
        if args.fsdp and "DTensor" in str(error):
            raise InputError(
                f"under FSDP2 a parameter can be used only inside its module's forward: move it into one ({error})"
            ) from error
        raise
    for buffer, before in buffers.items():
        buffer.copy_(before)
    model.zero_grad(set_to_none=not is_ddp)  # DDP's gradients must stay views of its buckets.
    if is_ddp and run.accelerator.device.type == "cuda":
        torch.cuda.synchronize()
        time.sleep(WATCHDOG_SECONDS)


def check_optimizer_has(optimizer: Optimizer, trained: dict[str, nn.Parameter]) -> None:
    optimized = set(parameters_of(optimizer))
    for name, parameter in trained.items():
        if parameter not in optimized:
            raise InputError(
                f"{name} is trainable, but the optimizer does not have it: attach it earlier, or freeze it"
            )


def reserve_optimizer_memory(run: Run, optimizer: Optimizer) -> list[torch.Tensor]:
    """The optimizer allocates its state only in its first step, so these tensors hold the room."""
    device = run.accelerator.device
    if device.type != "cuda" or optimizer.state or run.args.use_paged_adam:
        return []
    sizes = [optimizer_bytes(run.args) * local_part(weight).numel() for weight in parameters_of(optimizer)]
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
