"""The transformer's layers as Diffusers names them, and as NVIDIA's own `MiniTrainDIT` does."""

import re

from cosmos25.model.actions import EMBEDDERS

OUTER_LAYERS = {
    "patch_embed.proj": "x_embedder.proj.1",
    "time_embed.t_embedder.linear_1": "t_embedder.1.linear_1",
    "time_embed.t_embedder.linear_2": "t_embedder.1.linear_2",
    "time_embed.norm": "t_embedding_norm",
    "crossattn_proj.0": "crossattn_proj.0",
    "norm_out.linear_1": "final_layer.adaln_modulation.1",
    "norm_out.linear_2": "final_layer.adaln_modulation.2",
    "proj_out": "final_layer.linear",
    **{f"{embedder}.{layer}": f"{embedder}.{layer}" for embedder in EMBEDDERS for layer in ("fc1", "fc2")},
}
ATTENTION_LAYERS = {
    "to_q": "q_proj",
    "to_k": "k_proj",
    "to_v": "v_proj",
    "to_out.0": "output_proj",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
BLOCK_LAYERS = {
    **{f"attn1.{ours}": f"self_attn.{theirs}" for ours, theirs in ATTENTION_LAYERS.items()},
    **{f"attn2.{ours}": f"cross_attn.{theirs}" for ours, theirs in ATTENTION_LAYERS.items()},
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
    **{f"norm1.linear_{n}": f"adaln_modulation_self_attn.{n}" for n in (1, 2)},
    **{f"norm2.linear_{n}": f"adaln_modulation_cross_attn.{n}" for n in (1, 2)},
    **{f"norm3.linear_{n}": f"adaln_modulation_mlp.{n}" for n in (1, 2)},
}
OUTER_LAYERS_BY_NATIVE = {theirs: ours for ours, theirs in OUTER_LAYERS.items()}
BLOCK_LAYERS_BY_NATIVE = {theirs: ours for ours, theirs in BLOCK_LAYERS.items()}
DOTTED = {name.replace(".", "_"): name for name in (*OUTER_LAYERS.values(), *BLOCK_LAYERS.values())}
# Training counters, rotary tables that follow from the config, and Transformer Engine's float8 state.
NOT_WEIGHTS = re.compile(r"accum_\w+|pos_embedder\.(seq|dim_spatial_range|dim_temporal_range)|.*\._extra_state")


def native_layer(layer: str) -> str | None:
    if block := re.fullmatch(r"transformer_blocks\.(\d+)\.(.+)", layer):
        return f"blocks.{block[1]}.{BLOCK_LAYERS[block[2]]}" if block[2] in BLOCK_LAYERS else None
    return OUTER_LAYERS.get(layer)


def diffusers_layer(layer: str) -> str | None:
    if block := re.fullmatch(r"blocks\.(\d+)\.(.+)", layer):
        inner = BLOCK_LAYERS_BY_NATIVE.get(block[2])
        return inner and f"transformer_blocks.{block[1]}.{inner}"
    return OUTER_LAYERS_BY_NATIVE.get(layer)


def from_underscores(layer: str) -> str:
    """NVIDIA's name for a layer that a LoRA calls lora_unet_<layer>, with underscores for its dots."""
    if block := re.fullmatch(r"blocks_(\d+)_(.+)", layer):
        return f"blocks.{block[1]}.{DOTTED.get(block[2], block[2])}"
    return DOTTED.get(layer, layer)
