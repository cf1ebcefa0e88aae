"""The forward pass of one stock `CosmosTransformerBlock`, on hidden states of [batch * frames, tokens, width]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosmos25.tuned.context_parallel import TokenSplit
from cosmos25.tuned.linear import Layer, Projection, linear, project, read
from cosmos25.tuned.plan import BlockPlan
from cosmos25.tuned.pointwise import Kernels
from cosmos25.tuned.recompute import run_stages

MLP_CHUNKS = 4
LAYERS = (
    *(f"attn{number}.{layer}" for number in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")),
    *(f"norm{number}.linear_{layer}" for number in (1, 2, 3) for layer in (1, 2)),
    "ff.net.0.proj",
    "ff.net.2",
)
HEAD_NORMS = ("attn1.norm_q", "attn1.norm_k", "attn2.norm_q", "attn2.norm_k")
Text = Tensor | Sequence[Tensor]  # the features, or one block's keys and values of them


@dataclass(frozen=True)
class Shared:
    """What all blocks of one call share. Nothing in it takes a gradient, so FSDP2 need not look inside."""

    kernels: Kernels
    split: TokenSplit
    cos: Tensor
    sin: Tensor
    text_mask: Tensor | None


class BlockWeights(NamedTuple):
    """By their paths in the block."""

    layers: dict[str, Projection]
    norms: dict[str, Tensor]
    flat: tuple | None = None  # a compiled graph's arguments, if all layers are plain: matrices, norms and LoRA scales

    @classmethod
    def of(cls, block: nn.Module) -> "BlockWeights":
        layers = {path: read(_find(block, path)) for path in LAYERS}
        norms = {path: _find(block, path).weight for path in HEAD_NORMS}
        # Float8 has a scale for each matrix, which would make each block a graph of its own.
        plain = [layer for layer in layers.values() if isinstance(layer, Layer) and layer.weight.itemsize > 1]
        matrices = [matrix for layer in plain for matrix in layer[:3]]
        flat = matrices, list(norms.values()), tuple(layer.lora_scale for layer in plain)
        return cls(layers, norms, flat if len(plain) == len(layers) else None)

    def __call__(self, *paths: str) -> list[Projection]:
        return [self.layers[path] for path in paths]


def _find(module: Any, path: str) -> Any:
    for name in path.split("."):  # `get_submodule` takes ten times as long
        module = module._modules[name]
    return module


def modulation(down: Projection, up: Projection, time: Tensor, time_offset: Tensor, parts: int) -> Sequence[Tensor]:
    """Shift, scale and (of three parts) gate, in fp32. One row a frame, where the stock model computes one a token."""
    rows = linear(up, linear(down, F.silu(time)))
    return (rows + time_offset[..., : rows.shape[-1]]).chunk(parts, dim=-1)


def text_heads(weights: BlockWeights, text: Tensor, kernels: Kernels) -> Sequence[Tensor]:
    """Cross-attention's keys and values, [batch, heads, tokens, head width]."""
    norm = weights.norms["attn2.norm_k"]
    key, value = (each.unflatten(-1, (-1, len(norm))) for each in project(weights("attn2.to_k", "attn2.to_v"), text))
    return kernels.norm_heads(key, norm, None, None).transpose(1, 2), value.transpose(1, 2)


def block_forward(
    weights: BlockWeights,
    hidden: Tensor,
    text: Text,
    time: Tensor,
    time_offset: Tensor,
    shared: Shared,
    plan: BlockPlan,
    mlp_chunks: int = 1,
) -> Tensor:
    mlp_chunks = MLP_CHUNKS if plan.chunk_mlp else mlp_chunks
    kernels, split, layers, norms = shared.kernels, shared.split, weights.layers, weights.norms
    batch = len(hidden) // split.frames
    (*own_norm, own_gate), (*cross_norm, cross_gate), (*mlp_norm, mlp_gate) = (
        modulation(layers[f"{norm}.linear_1"], layers[f"{norm}.linear_2"], time, time_offset, 3)
        for norm in ("norm1", "norm2", "norm3")
    )

    def heads(tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (-1, len(norms["attn1.norm_q"]))).flatten(0, 1).unflatten(0, (batch, -1))

    def before_attention(hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = weights("attn1.to_q", "attn1.to_k", "attn1.to_v")
        query, key, value = project(own, hidden, *own_norm, after=kernels.modulate)
        query = kernels.norm_heads(heads(query), norms["attn1.norm_q"], shared.cos, shared.sin)
        key = kernels.norm_heads(heads(key), norms["attn1.norm_k"], shared.cos, shared.sin)
        return split.split_heads(query), split.split_heads(key), split.split_heads(heads(value))

    def attend_to_text(hidden: Tensor) -> Tensor:
        (query,) = project(weights("attn2.to_q"), hidden, *cross_norm, after=kernels.modulate)
        key, value = text_heads(weights, text, kernels) if isinstance(text, Tensor) else text
        query = kernels.norm_heads(heads(query), norms["attn2.norm_q"], None, None)
        attended = F.scaled_dot_product_attention(query.transpose(1, 2), key, value, attn_mask=shared.text_mask)
        return attended.transpose(1, 2).reshape(hidden.shape)

    def feed_forward(inputs: tuple[Tensor, ...], output_unused: bool) -> Tensor:
        hidden, shift, scale, gate = inputs
        (wide,) = project(weights("ff.net.0.proj"), hidden, shift, scale, after=kernels.modulate)
        (update,) = project(weights("ff.net.2"), wide, after=kernels.gelu, outputs_unused=output_unused)
        return kernels.add_gated(hidden, update, gate)

    def after_attention(hidden: Tensor, attended: Tensor, replaying: bool) -> Tensor:
        attended = split.join_heads(attended).reshape(hidden.shape)
        hidden = kernels.add_gated(hidden, linear(layers["attn1.to_out.0"], attended), own_gate)
        hidden = kernels.add_gated(hidden, linear(layers["attn2.to_out.0"], attend_to_text(hidden)), cross_gate)
        # Only a trained gate needs the last matmul's result in the backward pass.
        output_unused = replaying and not mlp_gate.requires_grad
        inputs = (hidden, *mlp_norm, mlp_gate)
        if mlp_chunks == 1:
            return feed_forward(inputs, output_unused)
        chunks = zip(*(tensor.chunk(mlp_chunks) for tensor in inputs), strict=True)
        return torch.cat([feed_forward(chunk, output_unused) for chunk in chunks])

    return run_stages(plan, before_attention, after_attention, hidden)
