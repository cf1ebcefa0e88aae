"""Read a file of weights into Diffusers' names. Every key is used, is known to be no weight, or is an error."""

import dataclasses
import io
import json
import logging
import mmap
import os
import pickle
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig
from safetensors import SafetensorError, safe_open

from cosmos25.convert.adapter import BASE_PARTS, DOWN, MAGNITUDE, UP, Adapter, Tensors
from cosmos25.convert.locating import PEFT_CONFIG, PEFT_FILE
from cosmos25.convert.names import NOT_WEIGHTS, TO_DIFFUSERS, renamed_layer
from cosmos25.convert.training_info import CAPTION_FILE, EXTRA_FILE
from cosmos25.errors import InputError
from cosmos25.model.files import OUR_MODELS

logger = logging.getLogger(__name__)
NVIDIA_RANK = 32  # its recipe, in which alpha is 32 too
KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")  # PEFT's initialisers that set only the adapter
OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
WRAPPERS = re.compile(r"(?<![^.])(_checkpoint_wrapped_module|_orig_mod|base_model\.model|base_layer)\.")
KEY = re.compile(
    r"(?P<owner>net\.|net_ema\.|(?:model\.)?diffusion_model\.|lora_unet_|lora_transformer_|lycoris_|transformer\.|)"
    r"(?P<name>(?P<layer>.+?)"
    r"(?:\.(?P<part>lora_A|lora_B|lora[._]down|lora[._]up|lora_magnitude_vector)(?:\.default)?(?:\.weight)?"
    r"|\.(?P<plain>weight|bias|alpha))?)",
    re.DOTALL,
)
HEADER_ALPHA = re.compile(r"(ss_)?(lora_|network_)?alpha")
NUMBER = re.compile(r"\d+(\.\d*)?")  # Where each layer has its own alpha, a header may hold a word instead.
PARTS = {  # as PEFT, ComfyUI and Diffusers' examples name them
    **dict.fromkeys(("lora_A", "lora_down", "lora.down"), DOWN),
    **dict.fromkeys(("lora_B", "lora_up", "lora.up"), UP),
    MAGNITUDE: MAGNITUDE,
}


def read_file(path: Path, *, use_ema: bool = False, lora_alpha: float | None = None) -> tuple[Tensors, Adapter | None]:
    """(the model's own tensors, its adapter). NVIDIA's LoRA checkpoints hold both. Tensors stay mapped from disk."""
    is_safetensors = path.suffix.lower() == ".safetensors"
    state, config, header = _read_safetensors(path) if is_safetensors else (_read_pickle(path), {}, {})
    has_ema = any(key.startswith("net_ema.") for key in state)
    if use_ema and not has_ema:
        raise InputError(f"{path} has no separate EMA weights: drop --use_ema")
    if has_ema and not use_ema:
        if all(key.startswith("net_ema.") for key in state):
            raise InputError(f"{path} has only EMA weights: add --use_ema")
        logger.info(f"{path.name} also has EMA weights, which --use_ema would take")
    renamed, unknown, owners, names_in_file = {}, [], set(), {}
    for key, tensor in state.items():
        found = KEY.fullmatch(WRAPPERS.sub("", key))
        if found and ((found["owner"] == "net_ema.") != use_ema or NOT_WEIGHTS.fullmatch(found["name"])):
            continue
        if found and (name := _diffusers_key(found)) and name not in renamed and torch.is_tensor(tensor):
            renamed[name] = tensor
            owners.add(found["owner"])
            if found["part"]:
                names_in_file[name.partition(".lora_")[0]] = found["owner"] + found["layer"]
        else:
            unknown.append(key)
    if unknown or not renamed:
        example = (
            f"{len(unknown)} of its keys have no place there, such as {unknown[0]!r}" if unknown else "it has none"
        )
        raise InputError(
            f"{path} does not hold weights of Cosmos-Predict2.5's transformer: {example}. Note that {OUR_MODELS}"
        )
    model = {key: tensor for key, tensor in renamed.items() if ".lora_" not in key and not key.endswith(".alpha")}
    lora = {key: tensor for key, tensor in renamed.items() if key not in model}
    is_nvidia = any(owner.startswith("net") for owner in owners)
    if not lora:
        return model, None
    adapter = _make_adapter(path, lora, config, header, lora_alpha, is_nvidia)
    is_renamed = any(name.removeprefix("transformer.") != layer for layer, name in names_in_file.items())
    return model, adapter.renamed_from(names_in_file) if config and is_renamed else adapter


def read_extra_weights(folder: Path) -> Tensors:
    """What was trained beside the stock format's tensors, under the names that it has in a model without adapters."""
    tensors = _read_safetensors(folder / EXTRA_FILE)[0] if (folder / EXTRA_FILE).exists() else {}
    return {WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}


def read_caption_features(folder: Path) -> torch.Tensor | None:
    return _read_safetensors(folder / CAPTION_FILE)[0].get("text") if (folder / CAPTION_FILE).exists() else None


def _diffusers_key(found: re.Match[str]) -> str | None:
    layer = renamed_layer(found["layer"], TO_DIFFUSERS)
    part = PARTS.get(found["part"], found["plain"])
    return layer and part and f"{layer}.{part}"


def _make_adapter(
    path: Path, lora: Tensors, config: dict[str, Any], header: dict[str, str], typed: float | None, is_nvidia: bool
) -> Adapter:
    alphas = {key.removesuffix(".alpha"): lora.pop(key) for key in list(lora) if key.endswith(".alpha")}
    layers = sorted({key.partition(".lora_")[0] for key in lora} | alphas.keys())
    for layer in layers:
        if not all(f"{layer}.{part}" in lora and lora[f"{layer}.{part}"].ndim == 2 for part in (DOWN, UP)):
            raise InputError(f"{path} is damaged: {layer} lacks one of its two LoRA matrices")
    said = {layer: alpha.item() for layer, alpha in alphas.items()}
    if not config and not said and (alpha := _header_alpha(path, header, typed)):
        said = dict.fromkeys(layers, alpha)
    if typed and (others := ({config["lora_alpha"]} if config else set(said.values())) - {typed}):
        raise InputError(f"{path} says its own alpha, {min(others):g}: drop --lora_alpha")
    if config:
        known = {field.name for field in dataclasses.fields(LoraConfig)}
        if newer := [key for key, value in config.items() if value and key not in known]:
            raise InputError(
                f"{path} uses {newer[0]}, which this version of PEFT does not know: run `pip install -U peft`"
            )
        return Adapter(lora, {key: value for key, value in config.items() if key in known})
    ranks = {layer: len(lora[f"{layer}.{DOWN}"]) for layer in layers}
    if not typed and not said:
        if is_nvidia and set(ranks.values()) != {NVIDIA_RANK}:
            raise InputError(
                f"{path} does not say its alpha: pass the lora_alpha of its training config as --lora_alpha"
            )
        logger.warning(f"{path.name} does not say its alpha: taking it to be the rank. --lora_alpha sets another")
    adapter = Adapter.from_alphas(lora, {layer: said.get(layer, typed or rank) for layer, rank in ranks.items()})
    if said:  # ComfyUI's alphas are divided by the rank, however they were trained
        adapter.config["use_rslora"] = not alphas and header.get("use_rslora") in ("true", "True")
    return adapter


def _header_alpha(path: Path, header: dict[str, str], typed: float | None) -> float | None:
    stated = {float(text) for key, text in header.items() if HEADER_ALPHA.fullmatch(key) and NUMBER.fullmatch(text)}
    if len(stated) > 1 and not typed:
        raise InputError(f"{path} has several alphas in its header, {sorted(stated)}: choose one with --lora_alpha")
    return typed if typed in stated else min(stated, default=None)


def _check_variant(path: Path, config: dict[str, object]) -> None:
    """Refuse what would load without an error and compute something else."""
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"{path} is a {config['peft_type']} adapter, and only LoRA and DoRA are supported")
    if variant := next((name for name in OTHER_VARIANTS if config.get(name)), None):
        raise InputError(
            f"{path} uses {variant}, which is not supported: merge it with PEFT's merge_and_unload, and pass that"
        )
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in (*KEEP_THE_BASE, *BASE_PARTS):
        raise InputError(
            f"{path} was initialised with {start}, which changes the base model's weights in a way that cannot be"
            " repeated here. Merge it with PEFT's merge_and_unload or, where PEFT offers it, save it as a plain LoRA"
            " with path_initial_model_for_weight_conversion"
        )


def _read_safetensors(path: Path) -> tuple[Tensors, dict[str, Any], dict[str, str]]:
    """Its tensors, its PEFT config and its header."""
    try:
        with safe_open(path, "pt") as file:
            header = {key.removeprefix("transformer."): text for key, text in (file.metadata() or {}).items()}
            metadata = json.loads(header.get("lora_adapter_metadata", "{}"))
            if path.name == PEFT_FILE and not metadata and path.with_name(PEFT_CONFIG).is_file():
                metadata = json.loads(path.with_name(PEFT_CONFIG).read_bytes())
            config = {key.removeprefix("transformer."): value for key, value in metadata.items()}
            _check_variant(path, config)
            if config and not config.keys() >= {"r", "lora_alpha"}:
                raise InputError(f"{path} is damaged: its LoRA metadata lacks the rank or the alpha")
            return {key: file.get_tensor(key) for key in file.offset_keys()}, config, header
    except (OSError, SafetensorError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read {path} ({error}): download or export it again") from error


def _mapping_for(path: Path) -> AbstractContextManager:
    """Linux refuses a private mapping larger than its memory, as 14B's can be. We never write to the tensors."""
    if sys.platform == "linux" and path.stat().st_size > psutil.virtual_memory().total and os.access(path, os.W_OK):
        return torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)
    return nullcontext()


def _read_pickle(path: Path) -> Tensors:
    try:
        with _mapping_for(path), torch.serialization.safe_globals([io.BytesIO]):  # Transformer Engine's extra state
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, and loading it could run code: save its state dict alone"
        ) from None
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise InputError(
            f"cannot read {path} as a .pt or .safetensors file of weights ({str(error).splitlines()[0]})"
        ) from error
    if isinstance(state, dict):
        state = state.get("model", state.get("state_dict", state))
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} is not a state dict")
    return state
