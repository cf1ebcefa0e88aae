"""FSDP2, applied with PyTorch's own `fully_shard`.

Accelerate's `prepare` would turn it into DDP without a word on a CPU, and round sigma and the rotary tables to bf16.
"""

import logging
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from cosmos25.model.actions import EMBEDDERS
from cosmos25.ranks import is_main

logger = logging.getLogger(__name__)
STOCK_CHILDREN = ("patch_embed", "time_embed", "transformer_blocks", "norm_out", "proj_out", "crossattn_proj")


def shard_model(
    transformer: CosmosTransformer3DModel, frozen_dtype: torch.dtype, accelerator: Accelerator
) -> torch.nn.Module:
    """Shard over all ranks, block by block, so that no rank ever holds more than one whole block of its own."""
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    compute_dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
    policy = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Frozen and bypassed when the cache is projected: as part of the root it would be gathered in every pass.
    units: list = [
        *transformer.transformer_blocks,
        transformer.crossattn_proj,
        *added_modules(transformer),
        transformer,
    ]
    for unit in units:
        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                dtype = torch.float32 if parameter.requires_grad else frozen_dtype
                parameter.data = parameter.data.to(accelerator.device).to(dtype)
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        if accelerator.device.type == "cpu":  # Asked for a mean, torch 2.8's Gloo gives the sum without a word.
            unit.set_force_sum_reduction_for_comms(True)
    if added_modules(transformer):  # Whichever unit is called first would take itself for the root.
        transformer._get_fsdp_state()._lazy_init()
    logger.info(f"FSDP2: the weights are sharded over {accelerator.num_processes} processes")
    return transformer


def added_modules(transformer: CosmosTransformer3DModel) -> list[torch.nn.Module]:
    """Those that an edit attached. Each is sharded by itself, so that a loss can call it outside the transformer."""
    added = [module for name, module in transformer.named_children() if name not in (*STOCK_CHILDREN, *EMBEDDERS)]
    return [each for each in added if type(each).forward is not torch.nn.Module.forward and list(each.parameters())]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


def shard_of(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The rows of `whole` that this rank holds of the parameter `like`. It reads no others."""
    if not isinstance(like, DTensor):
        return whole
    rows = -(-len(whole) // like.device_mesh.size())
    start = rows * like.device_mesh.get_local_rank()
    return whole[start : start + rows]


def copy_into(parameter: torch.Tensor, whole: torch.Tensor) -> None:
    local_part(parameter).copy_(shard_of(whole, parameter))


def as_sharded(local: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that is sharded as the parameter `like` is."""
    if not isinstance(like, DTensor):
        return local
    return DTensor.from_local(
        local.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def gather_on_main(
    tensors: Iterable[tuple[str, torch.Tensor]], cpu_group: dist.ProcessGroup | None = None
) -> dict[str, torch.Tensor]:
    """Whole and on the CPU for the main rank, and none for the others. Sharded ones need every rank to call it.

    With `cpu_group` the shards bypass the GPUs' own group, which a step may be using.
    """
    gathered = {}
    for name, tensor in tensors:
        if isinstance(tensor, DTensor):
            tensor = gather_on_cpu(tensor, cpu_group) if cpu_group else tensor.full_tensor()
        if is_main():
            gathered[name] = tensor.detach().cpu() if torch.is_tensor(tensor) else tensor
    return gathered


def gather_on_cpu(tensor: DTensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Only the main rank's result is of use."""
    ranks = tensor.device_mesh.size()
    shard = local_part(tensor)
    padded = torch.zeros(math.ceil(len(tensor) / ranks), *tensor.shape[1:], dtype=tensor.dtype)
    padded[: len(shard)] = shard
    shards = [torch.empty_like(padded) for _ in range(ranks)] if is_main() else None
    dist.gather(padded, shards, dst=0, group=group)
    return torch.cat(shards)[: len(tensor)] if shards else padded
