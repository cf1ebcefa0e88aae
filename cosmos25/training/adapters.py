"""Check a LoRA's layers, and read the adapter that a run starts from."""

from pathlib import Path

import torch
import xxhash
from diffusers import CosmosTransformer3DModel
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save
from torch import Tensor, nn

from cosmos25.convert.locating import locate_weights
from cosmos25.convert.reading import read_file
from cosmos25.errors import InputError
from cosmos25.training.flags import Args
from cosmos25.training.run import Run
from cosmos25.training.sharding import copy_into


def lora_targets(transformer: nn.Module, lora_layers: str) -> list[str]:
    """The entries of --lora_layers. PEFT would object only if all of them missed."""
    targets = lora_layers.replace(",", " ").split()
    if not targets:
        raise InputError("--lora_layers is empty: name a layer, such as to_q")
    for target in targets:
        matches = [module for name, module in transformer.named_modules() if ends_with(name, target)]
        if not matches or not all(isinstance(module, nn.Linear) for module in matches):
            raise InputError(f"--lora_layers {target!r} names no linear layer: their names end like to_q or ff.net.2")
    return targets


def ends_with(layer: str, target: str) -> bool:
    return f".{layer}".endswith(f".{target}")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name and "default" in name.split(".")


def read_init_lora(args: Args) -> tuple[LoraConfig, dict[str, Tensor]]:
    """A checkpoint holds all of the adapter, so a resumed run reads that, and the original may be gone."""
    return read_adapter(args.resume_from_checkpoint or args.init_lora, args)


def read_adapter(source: str, args: Args) -> tuple[LoraConfig, dict[str, Tensor]]:
    """The config that it was trained with, and its weights under PEFT's names."""
    path = locate_weights(source, use_ema=False)
    model, adapter = ({}, None) if path.is_dir() else read_file(path, lora_alpha=args.lora_alpha)
    if model or not adapter:
        raise InputError(
            f"{source} holds a whole model, and --init_lora takes only an adapter: run `export.py --format diffusers`"
            " on it, and pass the result as --pretrained_model_name_or_path"
        )
    config = {"use_rslora": args.use_rslora} | adapter.config  # A file without an alpha does not say this either.
    typed = {"r": args.rank, "use_dora": args.use_dora, "use_rslora": args.use_rslora}
    clashes = [f"{key} = {config.get(key)}" for key, value in typed.items() if value and value != config.get(key)]
    if args.lora_layers and not names_the_layers(args.lora_layers, adapter.layers):
        clashes.append("other layers than --lora_layers")
    if clashes:
        raise InputError(f"{source} has {', '.join(clashes)}: drop the flags that say otherwise")
    config |= {"lora_dropout": args.lora_dropout, "inference_mode": False}
    return LoraConfig(**config), adapter.tensors


def names_the_layers(lora_layers: str, layers: list[str]) -> bool:
    targets = lora_layers.replace(",", " ").split()
    all_match = all(any(ends_with(layer, target) for layer in layers) for target in targets)
    all_matched = all(any(ends_with(layer, target) for target in targets) for layer in layers)
    return all_match and all_matched


def load_adapter_weights(transformer: CosmosTransformer3DModel, weights: dict[str, Tensor]) -> None:
    """Into the adapter that the model has, whether or not it is sharded."""
    weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    parameters = adapter_parameters(transformer)
    saved_shapes = {(name, tensor.shape) for name, tensor in weights.items()}
    own_shapes = {(name, parameter.shape) for name, parameter in parameters.items()}
    if differing := sorted({name for name, _ in saved_shapes ^ own_shapes}):
        raise InputError(
            f"the adapter does not fit this model: {len(differing)} tensors differ, such as {differing[0]}"
        )
    for name, parameter in parameters.items():
        copy_into(parameter, weights[name])


def adapter_parameters(transformer: CosmosTransformer3DModel) -> dict[str, Tensor]:
    """By their names in a saved adapter. Given sharded parameters, PEFT would return copies, so it gets stand-ins."""
    parameters = dict(transformer.named_parameters())
    stand_ins = {name: torch.empty(parameter.shape, device="meta") for name, parameter in parameters.items()}
    own_names = {stand_in: name for name, stand_in in stand_ins.items()}
    saved = get_peft_model_state_dict(transformer, state_dict=stand_ins)
    return {name: parameters[own_names[stand_in]] for name, stand_in in saved.items()}


def starting_adapter_fingerprint(run: Run) -> str | None:
    if not run.init_lora:
        return None
    if run.checkpoint_info and run.resumed_run:
        recorded = run.checkpoint_info.settings.get("init_lora")
        earlier_name = str(run.resumed_run.flags.get("init_lora"))
        if recorded and Path(earlier_name).absolute() == Path(run.init_lora).absolute():
            return str(recorded)  # The original may be gone by now.
    _, weights = read_adapter(run.init_lora, run.args)
    return xxhash.xxh3_128_hexdigest(save({name: tensor.contiguous() for name, tensor in weights.items()}))
