"""Read an adapter that a LoRA run starts from."""

import argparse
from pathlib import Path

import torch
import xxhash
from peft import LoraConfig
from safetensors.torch import save

from cosmos25.convert.locating import locate_weights
from cosmos25.convert.reading import read_file
from cosmos25.errors import fail


def adapter_fingerprint(args: argparse.Namespace) -> str:
    weights = read_adapter(args.init_lora, args)[0]
    return xxhash.xxh3_128_hexdigest(save({key: tensor.contiguous() for key, tensor in weights.items()}))


def read_adapter(source: str | Path, args: argparse.Namespace) -> tuple[dict[str, torch.Tensor], LoraConfig]:
    """The weights under PEFT's names, and the config that they were trained with."""
    path = locate_weights(str(source), use_ema=False)
    whole, adapter = ({}, None) if path.is_dir() else read_file(path, lora_alpha=args.lora_alpha)
    if whole or not adapter:
        fail(
            f"{source} holds a whole model, and --init_lora takes only an adapter: run `export.py --format diffusers`"
            " on it, and pass the result as --pretrained_model_name_or_path"
        )
    config = {"use_rslora": args.use_rslora} | adapter.config  # a file without an alpha does not say this either
    typed = {"r": args.rank, "use_dora": args.use_dora, "use_rslora": args.use_rslora}
    clashes = [f"{key} = {config.get(key)}" for key, value in typed.items() if value and value != config.get(key)]
    if args.lora_layers and not names_the_layers(args.lora_layers.replace(",", " ").split(), adapter.layers):
        clashes.append("other layers than --lora_layers")
    if clashes:
        fail(f"{source} has {', '.join(clashes)}: drop the flags that say otherwise")
    return adapter.tensors, LoraConfig(**config | {"lora_dropout": args.lora_dropout, "inference_mode": False})


def names_the_layers(endings: list[str], layers: list[str]) -> bool:
    matches = [(ending, layer) for ending in endings for layer in layers if f".{layer}".endswith(f".{ending}")]
    return {ending for ending, _ in matches} == set(endings) and {layer for _, layer in matches} == set(layers)
