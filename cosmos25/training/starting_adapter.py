"""Read an adapter that a LoRA run starts from."""

import argparse
import logging
from pathlib import Path

import torch
import xxhash
from diffusers.loaders import CosmosLoraLoaderMixin
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import save

from cosmos25.errors import fail

logger = logging.getLogger(__name__)
DIFFUSERS_LAYERS = ("transformer_blocks", "patch_embed", "time_embed", "norm_out", "proj_out", "crossattn_proj")


def adapter_fingerprint(args: argparse.Namespace) -> str:
    return xxhash.xxh3_128_hexdigest(save(read_adapter(args.init_lora, args)[0]))


def read_adapter(source: str | Path, args: argparse.Namespace) -> tuple[dict[str, torch.Tensor], LoraConfig]:
    """The weights under PEFT's names, and the config that they were trained with."""
    name = None if Path(source).is_file() else "pytorch_lora_weights.safetensors"
    try:
        weights, metadata = CosmosLoraLoaderMixin.lora_state_dict(
            str(source), weight_name=name, use_safetensors=True, return_lora_metadata=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        fail(f"cannot read the adapter {source}: {error}")
    weights = {key.removeprefix("transformer."): tensor for key, tensor in weights.items()}
    ranks = {key.removesuffix(".lora_A.weight"): len(tensor) for key, tensor in weights.items() if ".lora_A." in key}
    if not ranks or not all(layer.startswith(DIFFUSERS_LAYERS) for layer in ranks):
        fail(f"{source} is no LoRA with Diffusers' Cosmos names: export.py converts NVIDIA's")
    config = {key.removeprefix("transformer."): value for key, value in (metadata or {}).items()}
    if not config:
        rank = max(ranks.values())
        config = {"r": rank, "lora_alpha": args.lora_alpha or rank, "use_rslora": args.use_rslora}
        config |= {"target_modules": list(ranks), "use_dora": any("magnitude" in key for key in weights)}
        logger.warning(f"{source} does not say its alpha: using {config['lora_alpha']}; --lora_alpha sets another")
    typed = {"r": args.rank, "lora_alpha": args.lora_alpha, "use_dora": args.use_dora, "use_rslora": args.use_rslora}
    clashes = [f"{key} = {config.get(key)}" for key, value in typed.items() if value and value != config.get(key)]
    if args.lora_layers and set(args.lora_layers.replace(",", " ").split()) != set(config["target_modules"]):
        clashes.append("other layers than --lora_layers")
    if clashes:
        fail(f"{source} has {', '.join(clashes)}: drop the flags that say otherwise")
    return weights, LoraConfig(**config | {"lora_dropout": args.lora_dropout, "inference_mode": False})
