"""The forward pass of one stock `CosmosTransformerBlock`, on hidden states of [batch * frames, tokens, width]."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos25.tuned.context_parallel import TokenSplit
from cosmos25.tuned.linear import linear, project
from cosmos25.tuned.plan import BlockPlan
from cosmos25.tuned.pointwise import Kernels
from cosmos25.tuned.recompute import run_stages

MLP_CHUNKS = 4


@dataclass(frozen=True)
class Shared:
    """What all blocks of one call share. Nothing in it takes a gradient, so FSDP2 need not look inside."""

    kernels: Kernels
    split: TokenSplit
    cos: Tensor
    sin: Tensor
    text_mask: Tensor | None


def modulation(norm: Any, time: Tensor, time_offset: Tensor, parts: int) -> tuple[Tensor, ...]:
    """Shift, scale and (of three parts) gate, in fp32. One row a frame, where the stock model computes one a token."""
    rows = linear(norm.linear_2, linear(norm.linear_1, F.silu(time)))
    return (rows + time_offset[..., : rows.shape[-1]]).chunk(parts, dim=-1)


def block_forward(
    block: Any, hidden: Tensor, text: Tensor, time: Tensor, time_offset: Tensor, shared: Shared, plan: BlockPlan
) -> Tensor:
    kernels, split = shared.kernels, shared.split
    own, cross, mlp = block.attn1, block.attn2, block.ff.net
    (*own_norm, own_gate), (*cross_norm, cross_gate), (*mlp_norm, mlp_gate) = (
        modulation(norm, time, time_offset, 3) for norm in (block.norm1, block.norm2, block.norm3)
    )

    def heads(tokens: Tensor) -> Tensor:
        return tokens.reshape(len(text), -1, own.heads, tokens.shape[-1] // own.heads)

    def before_attention(hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = project([own.to_q, own.to_k, own.to_v], hidden, *own_norm, after=kernels.modulate)
        query = kernels.norm_heads(heads(query), own.norm_q.weight, shared.cos, shared.sin)
        key = kernels.norm_heads(heads(key), own.norm_k.weight, shared.cos, shared.sin)
        return split.split_heads(query), split.split_heads(key), split.split_heads(heads(value))

    def attend_to_text(hidden: Tensor) -> Tensor:
        (query,) = project([cross.to_q], hidden, *cross_norm, after=kernels.modulate)
        key, value = project([cross.to_k, cross.to_v], text)
        query = kernels.norm_heads(heads(query), cross.norm_q.weight, None, None)
        key = kernels.norm_heads(heads(key), cross.norm_k.weight, None, None)
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, heads(value)))
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=shared.text_mask)
        return attended.transpose(1, 2).reshape(hidden.shape)

    def feed_forward(inputs: tuple[Tensor, ...], output_unused: bool) -> Tensor:
        hidden, shift, scale, gate = inputs
        (wide,) = project([mlp[0].proj], hidden, shift, scale, after=kernels.modulate)
        (update,) = project([mlp[2]], wide, after=kernels.gelu, outputs_unused=output_unused)
        return kernels.add_gated(hidden, update, gate)

    def after_attention(hidden: Tensor, attended: Tensor, replaying: bool) -> Tensor:
        attended = split.join_heads(attended).reshape(hidden.shape)
        hidden = kernels.add_gated(hidden, linear(own.to_out[0], attended), own_gate)
        hidden = kernels.add_gated(hidden, linear(cross.to_out[0], attend_to_text(hidden)), cross_gate)
        # Only a trained gate needs the last matmul's result in the backward pass.
        output_unused = replaying and not mlp_gate.requires_grad
        inputs = (hidden, *mlp_norm, mlp_gate)
        if not plan.chunk_mlp:
            return feed_forward(inputs, output_unused)
        chunks = zip(*(tensor.chunk(MLP_CHUNKS) for tensor in inputs), strict=True)
        return torch.cat([feed_forward(chunk, output_unused) for chunk in chunks])

    return run_stages(plan, before_attention, after_attention, hidden)
