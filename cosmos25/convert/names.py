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
# A "#" stands for a block's number.
TO_NATIVE = {f"transformer_blocks.#.{ours}": f"blocks.#.{theirs}" for ours, theirs in BLOCK_LAYERS.items()}
TO_NATIVE |= OUTER_LAYERS
TO_DIFFUSERS = {name: ours for ours, theirs in TO_NATIVE.items() for name in (ours, theirs)}
# LoRAs whose keys begin with lora_unet_ or the like have underscores for the dots.
TO_DIFFUSERS |= {name.replace(".", "_"): ours for name, ours in TO_DIFFUSERS.items()}
BLOCK_NUMBER = re.compile(r"(?<=blocks[._])\d+")
# Training counters, rotary tables that follow from the config, and Transformer Engine's float8 state.
NOT_WEIGHTS = re.compile(r"accum_\w+|pos_embedder\.(seq|dim_spatial_range|dim_temporal_range)|.*\._extra_state")


def native_layer(layer: str) -> str | None:
    return renamed_layer(layer, TO_NATIVE)


def renamed_layer(layer: str, names: dict[str, str]) -> str | None:
    name = names.get(BLOCK_NUMBER.sub("#", layer))
    number = BLOCK_NUMBER.search(layer)
    return name.replace("#", number[0]) if name and number else name
