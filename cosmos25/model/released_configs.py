"""The released transformers' configs, so that costs can be counted without access to NVIDIA's gated repositories."""

from typing import Any

SIZES = {"2B": (16, 28), "14B": (40, 36)}  # heads and blocks


def released_config(size: str) -> dict[str, Any]:
    """The arguments of CosmosTransformer3DModel that differ from its defaults."""
    heads, blocks = SIZES[size]
    return {
        "in_channels": 17,
        "num_attention_heads": heads,
        "num_layers": blocks,
        "rope_scale": (1.0, 3.0, 3.0),
        "extra_pos_embed_type": None,
        "use_crossattn_projection": True,
        "crossattn_proj_in_channels": 100352,
    }
