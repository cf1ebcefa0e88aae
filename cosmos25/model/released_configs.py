"""The released transformers' configs, so that costs can be counted without access to NVIDIA's gated repositories."""

SIZES = {"2B": (16, 28), "14B": (40, 36)}  # heads and blocks
PRE_TRAINED, POST_TRAINED = "diffusers/base/pre-trained", "diffusers/base/post-trained"
TRANSFORMER_PARAMETERS = {"2B": 2_059_174_912, "14B": 14_368_047_104}
# Qwen2.5-VL-7B's parameters in bf16, and the Wan 2.1 VAE's in fp32.
ENCODER_BYTES = {"text_encoder": 2 * 8_292_166_656, "vae": 4 * 126_892_531}


def released_size(name: str) -> str | None:
    """The size in one of NVIDIA's Hub ids, or None for any other name."""
    return next((size for size in SIZES if name.lower() == f"nvidia/cosmos-predict2.5-{size}".lower()), None)


def released_bytes(size: str, part: str) -> int:
    """The weights in a subfolder of NVIDIA's pipeline, counted with the transformer in bf16."""
    return 2 * TRANSFORMER_PARAMETERS[size] if part == "transformer" else ENCODER_BYTES.get(part, 0)


def released_config(size: str) -> dict[str, object]:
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
