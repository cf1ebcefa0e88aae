"""Read a file of weights into Diffusers' names. Every key is used, is known to be no weight, or is an error."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import NamedTuple, cast

import torch
from peft import LoraConfig

from cosmos25.convert.adapter import BASE_PARTS, DOWN, MAGNITUDE, UP, Adapter, AdapterConfig, Tensors, layer_of
from cosmos25.convert.names import NOT_WEIGHTS, TO_DIFFUSERS, renamed_layer
from cosmos25.convert.tensor_files import TensorFile, read_pickle, read_safetensors
from cosmos25.errors import InputError
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, OUR_MODELS

logger = logging.getLogger(__name__)
NVIDIA_RANK = 32  # its recipe, in which alpha is 32 too
NVIDIA_PREFIX = "net."
NVIDIA_EMA_PREFIX = "net_ema."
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
# What FSDP, checkpointing, the compiler, Lightning and PEFT put into a key.
WRAPPER_NAMES = r"_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|_forward_module|base_model\.model"
WRAPPERS = re.compile(rf"(?<![^.])({WRAPPER_NAMES}|base_layer)\.")
DDP_WRAPPER = re.compile(r"(?<![^.])module\.")
KEY = re.compile(
    r"(?P<prefix>net\.|net_ema\.|(?:model\.)?diffusion_model\.|lora_unet_|lora_transformer_|lycoris_|(?:model\.)?transformer\.|model\.|)"
    r"(?P<name>(?P<layer>.+?)"
    r"(?:\.(?P<part>lora_A|lora_B|lora[._]down|lora[._]up|lora_magnitude_vector)(?:\.default)?(?:\.weight)?"
    r"|\.(?P<plain>weight|bias|alpha))?)",
    re.DOTALL,
)
HEADER_ALPHA = re.compile(r"(ss_)?(lora_|network_)?alpha")
NUMBER = re.compile(r"\d+(\.\d*)?")  # Where each layer has its own alpha, a header may hold a word instead.
LORA_PARTS = {  # as PEFT, ComfyUI and Diffusers' examples name them
    **dict.fromkeys(("lora_A", "lora_down", "lora.down"), DOWN),
    **dict.fromkeys(("lora_B", "lora_up", "lora.up"), UP),
    MAGNITUDE: MAGNITUDE,
}


class RenamedTensors(NamedTuple):
    """A file's, under Diffusers' names."""

    model: Tensors
    lora: Tensors
    alphas: dict[str, float]  # by layer, where the file has a tensor for them
    layer_names: dict[str, str]  # what the file calls each adapted layer
    is_nvidias: bool


def read_file(path: Path, *, use_ema: bool = False, lora_alpha: float | None = None) -> tuple[Tensors, Adapter | None]:
    """The model's own tensors, and its adapter. NVIDIA's LoRA checkpoints hold both. Tensors stay mapped from disk."""
    file = read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_pickle(path)
    _check_variant(path, file.peft_config)
    _check_ema(path, file.tensors, use_ema)
    renamed = _rename(path, file.tensors, use_ema)
    if not (renamed.lora or renamed.alphas):
        return renamed.model, None
    _check_matrices(path, renamed)
    if file.peft_config:
        return renamed.model, _adapter_with_config(path, file, renamed, lora_alpha)
    return renamed.model, _adapter_without_config(path, file, renamed, lora_alpha)


def read_extra_weights(folder: Path) -> Tensors:
    """What was trained beside the stock format's tensors, under the names that it has in a model without adapters."""
    path = folder / EXTRA_FILE
    tensors = read_safetensors(path).tensors if path.exists() else {}
    return {WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}


def read_caption_features(folder: Path) -> torch.Tensor | None:
    path = folder / CAPTION_FILE
    return read_safetensors(path).tensors.get("text") if path.exists() else None


def _check_variant(path: Path, config: dict[str, object]) -> None:
    """Refuse what would load without an error and compute something else."""
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"{path} is a {config['peft_type']} adapter, and only LoRA and DoRA are supported")
    for variant in OTHER_VARIANTS:
        if config.get(variant):
            raise InputError(
                f"{path} uses {variant}, which is not supported: merge it with PEFT's merge_and_unload, and pass that"
            )
    initializer = config.get("init_lora_weights")
    if isinstance(initializer, str) and initializer.lower() not in (*KEEP_THE_BASE, *BASE_PARTS):
        raise InputError(
            f"{path} was initialised with {initializer}, which changes the base model's weights in a way that cannot be"
            " repeated here. Merge it with PEFT's merge_and_unload or, where PEFT offers it, save it as a plain LoRA"
            " with path_initial_model_for_weight_conversion"
        )
    if config and not config.keys() >= {"r", "lora_alpha"}:
        raise InputError(f"{path} is damaged: its LoRA metadata lacks the rank or the alpha")


def _check_ema(path: Path, tensors: Tensors, use_ema: bool) -> None:
    is_ema = [key.startswith(NVIDIA_EMA_PREFIX) for key in tensors]
    if use_ema and not any(is_ema):
        raise InputError(f"{path} has no separate EMA weights: drop --use_ema")
    if use_ema or not any(is_ema):
        return
    if all(is_ema):
        raise InputError(f"{path} has only EMA weights: add --use_ema")
    logger.info(f"{path.name} also has EMA weights, which --use_ema would take")


def _rename(path: Path, tensors: Tensors, use_ema: bool) -> RenamedTensors:
    renamed: Tensors = {}
    layer_names = {}
    prefixes = set()
    unknown = []
    for key, tensor in tensors.items():
        parts = KEY.fullmatch(DDP_WRAPPER.sub("", WRAPPERS.sub("", key)))
        if parts and _is_left_out(parts, use_ema):
            continue
        name = _diffusers_key(parts) if parts else None
        if not (parts and name and torch.is_tensor(tensor)) or name in renamed:
            unknown.append(key)
            continue
        renamed[name] = tensor
        prefixes.add(parts["prefix"])
        if parts["part"]:
            layer_names[layer_of(name)] = parts["prefix"] + parts["layer"]

    if unknown or not renamed:
        cause = f"{len(unknown)} of its keys have no place there, such as {unknown[0]!r}" if unknown else "it has none"
        raise InputError(
            f"{path} does not hold weights of Cosmos-Predict2.5's transformer: {cause}. Note that {OUR_MODELS}"
        )
    alphas = {key.removesuffix(".alpha"): renamed.pop(key).item() for key in list(renamed) if key.endswith(".alpha")}
    lora = {key: renamed.pop(key) for key in list(renamed) if ".lora_" in key}
    is_nvidias = bool(prefixes & {NVIDIA_PREFIX, NVIDIA_EMA_PREFIX})
    return RenamedTensors(renamed, lora, alphas, layer_names, is_nvidias)


def _is_left_out(parts: re.Match[str], use_ema: bool) -> bool:
    is_ema = parts["prefix"] == NVIDIA_EMA_PREFIX
    return is_ema != use_ema or bool(NOT_WEIGHTS.fullmatch(parts["name"]))


def _diffusers_key(parts: re.Match[str]) -> str | None:
    layer = renamed_layer(parts["layer"], TO_DIFFUSERS)
    ending = LORA_PARTS.get(parts["part"], parts["plain"])
    return f"{layer}.{ending}" if layer and ending else None


def _check_matrices(path: Path, renamed: RenamedTensors) -> None:
    for layer in sorted({*renamed.layer_names, *renamed.alphas}):
        matrices = [renamed.lora.get(f"{layer}.{part}") for part in (DOWN, UP)]
        if any(matrix is None or matrix.ndim != 2 for matrix in matrices):
            raise InputError(f"{path} is damaged: {layer} lacks one of its two LoRA matrices")


def _adapter_with_config(path: Path, file: TensorFile, renamed: RenamedTensors, typed_alpha: float | None) -> Adapter:
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    if newer := [key for key, value in file.peft_config.items() if value and key not in known]:
        raise InputError(f"{path} uses {newer[0]}, which this version of PEFT does not know: run `pip install -U peft`")
    config = cast(AdapterConfig, {key: value for key, value in file.peft_config.items() if key in known})
    _check_typed_alpha(path, typed_alpha, {config["lora_alpha"]})
    adapter = Adapter(renamed.lora, config)
    if any(name.removeprefix("transformer.") != layer for layer, name in renamed.layer_names.items()):
        return adapter.renamed_from(renamed.layer_names)
    return adapter


def _adapter_without_config(
    path: Path, file: TensorFile, renamed: RenamedTensors, typed_alpha: float | None
) -> Adapter:
    """Its alpha comes from its tensors, its header, the flag or its rank, in that order."""
    ranks = {layer: len(renamed.lora[f"{layer}.{DOWN}"]) for layer in sorted(renamed.layer_names)}
    header_alpha = None if renamed.alphas else _header_alpha(path, file.header, typed_alpha)
    stated = dict.fromkeys(ranks, header_alpha) if header_alpha else renamed.alphas
    _check_typed_alpha(path, typed_alpha, set(stated.values()))
    if not (stated or typed_alpha):
        if renamed.is_nvidias and set(ranks.values()) != {NVIDIA_RANK}:
            raise InputError(
                f"{path} does not say its alpha: pass the lora_alpha of its training config as --lora_alpha"
            )
        logger.warning(f"{path.name} does not say its alpha: taking it to be the rank. --lora_alpha sets another")

    alphas = {layer: stated.get(layer, typed_alpha or rank) for layer, rank in ranks.items()}
    adapter = Adapter.from_alphas(renamed.lora, alphas)
    adapter.is_alpha_guessed = not typed_alpha and not stated.keys() >= ranks.keys()
    if header_alpha:
        adapter.config["use_rslora"] = file.header.get("use_rslora") in ("true", "True")
    elif stated:  # ComfyUI's alphas are divided by the rank, however they were trained.
        adapter.config["use_rslora"] = False
    return adapter


def _check_typed_alpha(path: Path, typed_alpha: float | None, stated: set[float]) -> None:
    others = stated - {typed_alpha}
    if typed_alpha and others:
        raise InputError(f"{path} says its own alpha, {min(others):g}: drop --lora_alpha")


def _header_alpha(path: Path, header: dict[str, str], typed_alpha: float | None) -> float | None:
    stated = {float(text) for key, text in header.items() if HEADER_ALPHA.fullmatch(key) and NUMBER.fullmatch(text)}
    if len(stated) > 1 and not typed_alpha:
        raise InputError(f"{path} has several alphas in its header, {sorted(stated)}: choose one with --lora_alpha")
    return typed_alpha if typed_alpha in stated else min(stated, default=None)
