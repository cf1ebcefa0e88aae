"""The tuned forward pass of a stock `CosmosTransformer3DModel`, and putting it on a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_cosmos import CosmosAttnProcessor2_0
from torch import Tensor
from torch.distributed import ProcessGroup

from cosmos25.errors import fail
from cosmos25.tuned.block import Shared, block_forward, modulation
from cosmos25.tuned.context_parallel import Ranks, TokenSplit, check_heads
from cosmos25.tuned.linear import linear, project
from cosmos25.tuned.plan import Plan
from cosmos25.tuned.pointwise import HEAD_NORM_EPS, LAYER_NORM_EPS, Kernels, compile_kernel
from cosmos25.tuned.rotary import RotaryTables


@dataclass
class Tuning:
    plan: Plan
    kernels: Kernels
    ranks: Ranks
    rotary: RotaryTables = field(default_factory=RotaryTables)


def unsupported_reason(transformer: CosmosTransformer3DModel) -> str | None:
    """Why the tuned forward would not compute what this model's own does, if it would not."""
    config = transformer.config
    for option in ("extra_pos_embed_type", "img_context_dim_in", "controlnet_block_every_n"):
        if config[option]:
            return f"the model's config sets {option}"
    if config.patch_size[0] != 1:
        return "the model's patches span several frames"
    for block in transformer.transformer_blocks:
        if any(type(attention.processor) is not CosmosAttnProcessor2_0 for attention in (block.attn1, block.attn2)):
            return "the model has a custom attention processor"
        if (block.norm1.norm.eps, block.attn1.norm_q.eps) != (LAYER_NORM_EPS, HEAD_NORM_EPS):
            return "the model's norms have an unexpected epsilon"
    return None


def apply_tuned_forward(
    transformer: CosmosTransformer3DModel,
    *,
    plan: Plan | None = None,
    compile: bool = False,
    context_group: ProcessGroup | None = None,
    compile_backend: str | Callable[..., Any] = "inductor",
) -> None:
    """Replace the forward pass of the model and its blocks. Modules and parameters stay as they are.

    Without a plan, the model's own `gradient_checkpointing` decides between full recompute and none. With a context
    group, all its ranks must pass the same inputs and compute the same loss, and average their gradients.
    """
    if reason := unsupported_reason(transformer):
        fail(f"the tuned forward cannot be used, because {reason}. Pass --forward stock.")
    num_blocks = len(transformer.transformer_blocks)
    plan = plan or Plan.uniform(num_blocks, "full" if transformer.gradient_checkpointing else "none")
    if len(plan.blocks) != num_blocks:
        raise ValueError(f"the plan is for {len(plan.blocks)} blocks, and the model has {num_blocks}")
    ranks = Ranks(context_group)
    check_heads(transformer.config.num_attention_heads, ranks.size)
    kernels = Kernels(functools.partial(compile_kernel, backend=compile_backend)) if compile else Kernels()
    install(transformer, Tuning(plan, kernels, ranks))


def install(transformer: CosmosTransformer3DModel, tuning: Tuning) -> None:
    # Only the first time: Accelerate may have wrapped the forward pass since.
    if not hasattr(transformer, "tuning"):
        transformer.forward = MethodType(model_forward, transformer)
        for block in transformer.transformer_blocks:
            block.forward = MethodType(block_forward, block)
    transformer.tuning = tuning


def model_forward(
    model: CosmosTransformer3DModel,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    block_controlnet_hidden_states: list[Tensor] | None = None,
    attention_mask: Tensor | None = None,
    fps: int | None = None,
    condition_mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    return_dict: bool = True,
) -> tuple[Tensor] | Transformer2DModelOutput:
    if block_controlnet_hidden_states is not None or not isinstance(encoder_hidden_states, Tensor):
        raise ValueError("the tuned forward takes neither ControlNet residuals nor image context")
    tuning: Tuning = model.tuning
    batch, _, frames, height, width = hidden_states.shape
    _, patch_height, patch_width = model.config.patch_size
    rows, columns = height // patch_height, width // patch_width
    split = TokenSplit(tuning.ranks, frames, rows * columns)
    device_type = hidden_states.device.type
    autocast = torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if autocast else model.proj_out.weight.dtype

    channels = [hidden_states] if condition_mask is None else [hidden_states, condition_mask]
    if model.config.concat_padding_mask:
        if padding_mask is None:
            raise ValueError("this model needs a padding_mask")
        resized = F.interpolate(padding_mask, size=(height, width), mode="nearest")
        channels.append(resized.unsqueeze(2).expand(batch, -1, frames, -1, -1))
    patches = torch.cat([tensor.to(dtype) for tensor in channels], dim=1)
    patches = patches.reshape(batch, -1, frames, rows, patch_height, columns, patch_width).permute(0, 2, 3, 5, 1, 4, 6)
    hidden = linear(model.patch_embed.proj, patches.reshape(batch * frames, rows * columns, -1)[:, split.share])

    time, time_offset = _embed_time(model.time_embed, timestep, batch, frames)
    text = encoder_hidden_states.to(dtype)
    if model.config.use_crossattn_projection:
        text = model.crossattn_proj(text)
    text = text.expand(batch, -1, -1)
    text_mask = None if attention_mask is None else attention_mask[:, None, None]
    shared = Shared(tuning.kernels, split, *tuning.rotary.get(model.rope, hidden_states, fps, split.share), text_mask)
    for block, block_plan in zip(model.transformer_blocks, tuning.plan.blocks, strict=True):
        hidden = block(hidden, text, time, time_offset, shared, block_plan)

    shift, scale = modulation(model.norm_out, time, time_offset, 2)
    (output,) = project([model.proj_out], hidden, shift, scale, after=tuning.kernels.modulate)
    # Channels come last in an output patch, and first in an input patch.
    output = split.gather(output).reshape(batch, frames, rows, columns, patch_height, patch_width, -1)
    output = output.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, -1, frames, height, width)
    return Transformer2DModelOutput(sample=output) if return_dict else (output,)


def _embed_time(embedding: Any, timestep: Tensor, batch: int, frames: int) -> tuple[Tensor, Tensor]:
    """The input of every modulation, and the offset added to its output: fp32, [batch * frames, 1, width]."""
    if timestep.shape not in ((1,), (batch,), (batch, 1, frames, 1, 1)):
        raise ValueError(f"expected a timestep of shape [B, 1, T, 1, 1] or [B], but got {list(timestep.shape)}")
    waves = embedding.time_proj(timestep.reshape(len(timestep), -1).expand(batch, frames).flatten()).unsqueeze(1)
    time = F.rms_norm(waves, waves.shape[-1:], embedding.norm.weight.float(), embedding.norm.eps)
    return time, linear(embedding.t_embedder.linear_2, F.silu(linear(embedding.t_embedder.linear_1, waves)))
