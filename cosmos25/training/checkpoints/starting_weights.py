"""The weights that a run starts from: an adapter, and tensors that the stock format cannot hold."""

import logging
from pathlib import Path

import torch
import xxhash
from diffusers import CosmosTransformer3DModel
from peft import LoraConfig
from safetensors.torch import load_file, save
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from cosmos25.convert.locating import locate_weights
from cosmos25.convert.reading import read_file
from cosmos25.convert.training_info import EXTRA_FILE
from cosmos25.errors import InputError
from cosmos25.model.files import locate_model
from cosmos25.model.outcome_head import ROBOT_MODULES
from cosmos25.trainer_types import Settings

logger = logging.getLogger(__name__)


def adapter_fingerprint(settings: Settings) -> str:
    weights = read_adapter(str(settings.init_lora), settings)[0]
    return xxhash.xxh3_128_hexdigest(save({key: tensor.contiguous() for key, tensor in weights.items()}))


def read_adapter(source: str | Path, settings: Settings) -> tuple[dict[str, torch.Tensor], LoraConfig]:
    """The weights under PEFT's names, and the config that they were trained with."""
    path = locate_weights(str(source), use_ema=False)
    whole, adapter = ({}, None) if path.is_dir() else read_file(path, lora_alpha=settings.lora_alpha)
    if whole or not adapter:
        raise InputError(
            f"{source} holds a whole model, and --init_lora takes only an adapter: run `export.py --format diffusers`"
            " on it, and pass the result as --pretrained_model_name_or_path"
        )
    config = {"use_rslora": settings.use_rslora} | adapter.config  # a file without an alpha does not say this either
    typed = {"r": settings.rank, "use_dora": settings.use_dora, "use_rslora": settings.use_rslora}
    clashes = [f"{key} = {config.get(key)}" for key, value in typed.items() if value and value != config.get(key)]
    if settings.lora_layers and not names_the_layers(settings.lora_layers.replace(",", " ").split(), adapter.layers):
        clashes.append("other layers than --lora_layers")
    if clashes:
        raise InputError(f"{source} has {', '.join(clashes)}: drop the flags that say otherwise")
    return adapter.tensors, LoraConfig(**config | {"lora_dropout": settings.lora_dropout, "inference_mode": False})


def names_the_layers(endings: list[str], layers: list[str]) -> bool:
    matches = [(ending, layer) for ending in endings for layer in layers if f".{layer}".endswith(f".{ending}")]
    return {ending for ending, _ in matches} == set(endings) and {layer for _, layer in matches} == set(layers)


def starting_folders(settings: Settings) -> list[Path]:
    """That of --init_lora, if there is one, and the model's. The first wins."""
    adapter = [locate_weights(settings.init_lora, use_ema=False).parent] if settings.init_lora else []
    return [*adapter, locate_model(*settings.model, parts=())]


def load_extra_weights(transformer: CosmosTransformer3DModel, settings: Settings, checkpoint: Path | None) -> None:
    """Those of the checkpoint or, for a new run, those that came with its starting weights."""
    shapes = {key: tensor.shape for key, tensor in transformer.state_dict().items()}
    folders = [checkpoint] if checkpoint else reversed(starting_folders(settings))
    for file in filter(Path.exists, (folder / EXTRA_FILE for folder in folders)):
        weights = load_file(file)
        if settings.reset_action_embedder and not checkpoint:
            weights = {key: tensor for key, tensor in weights.items() if not key.startswith(ROBOT_MODULES)}
        fitting = {key: tensor for key, tensor in weights.items() if shapes.get(key) == tensor.shape}
        unused = sorted(weights.keys() - fitting.keys())
        if unused and checkpoint:
            raise InputError(
                f"{checkpoint} has another {unused[0]} than this trainer's model: undo that edit, or start anew"
            )
        if unused:
            logger.warning(f"This run has no place for {len(unused)} tensors of {file}, such as {unused[0]}")
        if fitting:
            logger.info(f"Starting from {len(fitting)} tensors of {file}")
            set_model_state_dict(
                transformer, dict(fitting), options=StateDictOptions(full_state_dict=True, strict=False)
            )
