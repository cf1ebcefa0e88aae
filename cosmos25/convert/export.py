"""Write weights in another format. Nothing appears under its real name until it has been read back and compared."""

import filecmp
import json
import logging
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from diffusers.loaders import CosmosLoraLoaderMixin
from huggingface_hub import ModelCard, ModelCardData, split_torch_state_dict_into_shards
from safetensors.torch import save_file
from tqdm import tqdm

from cosmos25.convert.adapter import DOWN, UP, Adapter, Tensors
from cosmos25.convert.locating import COMFYUI_FILE, NVIDIA_FILE
from cosmos25.convert.names import native_layer
from cosmos25.convert.reading import read_file
from cosmos25.convert.training_info import LORA_FILE, TrainingInfo
from cosmos25.convert.weights import TransformerConfig, Weights, top_level_modules
from cosmos25.errors import InputError
from cosmos25.model.actions import EMBEDDERS
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, stored_tensors
from cosmos25.storage.outputs import check_replaceable, failing_to_write

logger = logging.getLogger(__name__)
FORMATS = ("merged", "nvidia", "comfyui", "diffusers")
SHARD_BYTES = 10**9  # about what is held in memory at a time
SHARD_NAME = "diffusion_pytorch_model{suffix}.safetensors"
OTHER_PARTS = ("vae", "text_encoder", "tokenizer", "scheduler")
NOTICE = "Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n"
ELSEWHERE = "pass another --output_dir"


def export(weights: Weights, kind: str, output_dir: Path, dtype: torch.dtype | None) -> list[Path]:
    """Returns what was written. Without `dtype`, tensors keep their type, but a merge is fp32 so as to lose nothing."""
    names = _planned_entries(weights, kind)
    _check_absent(output_dir, names)
    check_replaceable(output_dir, names)
    with failing_to_write(output_dir):
        output_dir.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".writing-", dir=output_dir) as scratch:
            _write_companions(weights, _extra_weights(weights, kind), Path(scratch), output_dir)
            _write(weights, kind, names, Path(scratch), dtype)
            entries = os.listdir(scratch)
            _check_absent(output_dir, entries)
            for name in entries:
                shutil.move(Path(scratch, name), output_dir / name)
    return [output_dir / name for name in names]


def _check_absent(folder: Path, names: list[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} is already there: remove it, or {ELSEWHERE}")


def _planned_entries(weights: Weights, kind: str) -> list[str]:
    for source in weights.sources:
        if source.is_alpha_guessed:
            raise InputError(
                f"{source.name} does not say its alpha, and an export would store a guess: pass the alpha that it was"
                " trained with as --lora_alpha. Many trainers take the rank"
            )
    if weights.info.trainer_flags and kind in ("nvidia", "comfyui"):
        raise InputError(
            f"these weights predict through an edited trainer, which --format {kind} cannot run: use merged or"
            f" diffusers. If the edit leaves the prediction alone, remove trainer_flags from {INFO_FILE}"
        )
    if kind == "merged":
        return ["transformer"]
    if kind == "nvidia":
        return [NVIDIA_FILE]
    if kind == "diffusers":
        pipeline = ["transformer", "model_index.json", *OTHER_PARTS] if _has_own_model(weights) else []
        return [LORA_FILE, *pipeline] if weights.adapter else pipeline
    _check_suits_comfyui(weights)
    return [COMFYUI_FILE]


def _check_suits_comfyui(weights: Weights) -> None:
    if weights.robot_modules:
        raise InputError(
            "ComfyUI's format cannot hold the embedders of a world model's actions: use --format nvidia or diffusers"
        )
    if not weights.adapter or _has_own_model(weights):
        raise InputError(
            f"--format comfyui takes a LoRA on {weights.base.name}, and these are whole weights: use --format nvidia"
        )
    if weights.adapter.is_dora:
        raise InputError(
            "ComfyUI normalises DoRA otherwise than PEFT, so it would load wrongly: merge it with --format nvidia"
        )
    if weights.unfrozen:
        modules = ", ".join(top_level_modules(weights.unfrozen))
        raise InputError(f"a LoRA for ComfyUI cannot hold the trained {modules}: use --format nvidia")


def _extra_weights(weights: Weights, kind: str) -> Tensors:
    """What the format cannot hold itself, and so goes into a file beside it."""
    extra = weights.added | weights.robot_modules
    if kind == "diffusers":
        extra |= weights.unfrozen
    if kind == "nvidia":
        extra = {key: tensor for key, tensor in extra.items() if key not in _action_embedders(weights)}
    if kind == "nvidia" and weights.robot_modules:
        logger.warning(
            f"Give this network (action - mean) / std, with the mean and std in {INFO_FILE}; 0 where std is 0"
        )
    if extra:
        modules = ", ".join(top_level_modules(extra))
        logger.warning(f"The format cannot hold {modules}: that goes into {EXTRA_FILE}, which only cosmos25 reads")
    return extra


def _action_embedders(weights: Weights) -> Tensors:
    """NVIDIA's network has these, and no head for the state and the reward."""
    return {key: tensor for key, tensor in weights.robot_modules.items() if key.startswith(EMBEDDERS)}


def _has_own_model(weights: Weights) -> bool:
    """False for an adapter on the base, though NVIDIA's LoRA checkpoints carry a copy of it, in fp32 or bf16."""
    if not weights.own or not weights.adapter:
        return bool(weights.own)
    base = weights.base.tensors()
    return not all(torch.equal(tensor.bfloat16(), base[key].bfloat16()) for key, tensor in weights.own.items())


def _write(weights: Weights, kind: str, names: list[str], folder: Path, dtype: torch.dtype | None) -> None:
    merged_dtype = torch.float32 if weights.adapter and not dtype else dtype
    if kind == "merged":
        _write_transformer(Merge(weights.tensors(), weights.adapter, merged_dtype), weights.config, folder)
    elif kind == "nvidia":
        tensors = weights.tensors() | _action_embedders(weights)
        _write_for_nvidia(Merge(tensors, weights.adapter, merged_dtype), weights.config, folder)
    else:
        if weights.adapter:
            _write_adapter(weights.adapter, weights.info, folder / names[0], dtype)
        if "transformer" in names:
            _write_pipeline(weights, folder, dtype)


def _write_pipeline(weights: Weights, folder: Path, dtype: torch.dtype | None) -> None:
    _write_transformer(Merge(weights.own, dtype=dtype), weights.config, folder)
    model_dir = weights.base.locate(*OTHER_PARTS)
    shutil.copyfile(model_dir / "model_index.json", folder / "model_index.json")
    for part in OTHER_PARTS:
        shutil.copytree(model_dir / part, folder / part, copy_function=shutil.copyfile)


class Merge(NamedTuple):
    """A model's tensors with an adapter folded in, each computed when it is asked for."""

    tensors: Tensors
    adapter: Adapter | None = None
    dtype: torch.dtype | None = None

    def exact(self, key: str) -> torch.Tensor:
        return self.adapter.merged(key, self.tensors[key]) if self.adapter else self.tensors[key]


def _write_transformer(source: Merge, config: TransformerConfig, folder: Path) -> None:
    _write_shards(source, config, folder / "transformer")
    _compare(source, dict(stored_tensors(folder / "transformer")))


def _write_shards(source: Merge, config: TransformerConfig, folder: Path) -> None:
    folder.mkdir()
    sizes = {key: tensor.to("meta", source.dtype) for key, tensor in source.tensors.items()}
    split = split_torch_state_dict_into_shards(sizes, filename_pattern=SHARD_NAME, max_shard_size=SHARD_BYTES)
    for name, keys in tqdm(split.filename_to_tensors.items(), "writing", leave=False, disable=None):
        shard = {key: source.exact(key).to(sizes[key].dtype).contiguous() for key in keys}
        save_file(shard, folder / name, {"format": "pt"})
        del shard  # before the next is computed
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{SHARD_NAME.format(suffix='')}.index.json").write_text(json.dumps(index, indent=2))
    public = {key: value for key, value in config.items() if key != "_name_or_path"}
    (folder / "config.json").write_text(json.dumps(public, indent=2))


def _write_for_nvidia(source: Merge, config: TransformerConfig, folder: Path) -> None:
    """`torch.save` wants every tensor at once, so it gets them mapped from shards on disk."""
    shards = folder / "transformer"
    _write_shards(source, config, shards)
    state = {f"net.{_native_key(key)}": tensor for key, tensor in stored_tensors(shards)}
    try:
        torch.save(state, folder / NVIDIA_FILE)
    except RuntimeError as error:  # how torch reports a full disk
        raise OSError(str(error)) from error
    state.clear()
    shutil.rmtree(shards)
    written, _ = read_file(folder / NVIDIA_FILE)
    _compare(source, written)


def _native_key(key: str) -> str:
    layer, _, part = key.rpartition(".")
    native = native_layer(layer)
    if not native:
        raise InputError(f"NVIDIA's Cosmos-Predict2.5 has no layer for {layer}")
    return f"{native}.{part}"


def _write_adapter(adapter: Adapter, info: TrainingInfo, path: Path, dtype: torch.dtype | None) -> None:
    tensors = {key: tensor.to(dtype or tensor.dtype).contiguous() for key, tensor in adapter.tensors.items()}
    if path.name == LORA_FILE:
        config = adapter.config | {"base_model_name_or_path": None}  # It may be a local path.
        CosmosLoraLoaderMixin.save_lora_weights(path.parent, tensors, transformer_lora_adapter_metadata=config)
    else:
        _save_for_comfyui(Adapter(tensors, adapter.config), info, path)
    _, written = read_file(path)
    _compare(Merge(tensors), written.tensors if written else {})
    for layer in adapter.layers:
        if not written or not math.isclose(written.strength(layer), adapter.strength(layer), rel_tol=1e-6):
            raise InputError(f"the export does not read back: the strength of {layer} has changed")


def _save_for_comfyui(adapter: Adapter, info: TrainingInfo, path: Path) -> None:
    state = {}
    for layer in adapter.layers:
        name = f"diffusion_model.{native_layer(layer)}"
        for part in (DOWN, UP):
            state[f"{name}.{part}"] = adapter.tensors[f"{layer}.{part}"]
        # ComfyUI divides alpha by the rank, whereas rsLoRA divides it by the root.
        state[f"{name}.alpha"] = torch.tensor(adapter.strength(layer) * adapter.rank(layer))
    header = {
        "format": "pt",
        "modelspec.description": info.describe_inputs(),
        "modelspec.trigger_phrase": info.trigger_word or "",
    }
    save_file(state, path, header)


def _compare(source: Merge, written: Tensors) -> None:
    if written.keys() != source.tensors.keys():
        raise InputError(f"the export does not read back: {min(written.keys() ^ source.tensors.keys())} is lost or new")
    change = 0.0  # This and the next are sums of squares.
    rounding = 0.0
    for key, tensor in tqdm(written.items(), "reading back", leave=False, disable=None):
        exact = source.exact(key)
        if not tensor.isfinite().all():
            raise InputError(f"{key} is not finite, so these weights are of no use: export an earlier checkpoint")
        if not torch.equal(tensor, exact.to(source.dtype or exact.dtype)):
            raise InputError(f"the export does not read back: {key} differs from its source. Is the disk sound?")
        if exact is not source.tensors[key] and tensor.dtype != exact.dtype:
            change += torch.dist(exact, source.tensors[key].float()).item() ** 2
            rounding += torch.dist(exact, tensor.float()).item() ** 2
    if change:
        logger.info(
            f"Rounding the merged weights adds noise of {math.sqrt(rounding / change):.1%} of the adapter's effect"
        )
    logger.info(f"Read back {len(written)} tensors: each equals its source")


def _write_companions(weights: Weights, extra: Tensors, scratch: Path, output_dir: Path) -> None:
    """How the weights were trained, their extra weights, a model card and a notice, less what `output_dir` has already.

    A run's own card says more, and may have been edited.
    """
    info = _public_info(weights)
    info.write(scratch)
    if extra:
        save_file({key: tensor.contiguous() for key, tensor in extra.items()}, scratch / EXTRA_FILE)
    elif (output_dir / EXTRA_FILE).exists() and not (weights.unfrozen or weights.added or weights.robot_modules):
        raise InputError(
            f"{output_dir / EXTRA_FILE} belongs to other weights, and would be loaded with these: {ELSEWHERE}"
        )
    if weights.caption_features is not None:
        save_file({"text": weights.caption_features}, scratch / CAPTION_FILE)
    _card(info).save(scratch / "README.md")
    (scratch / "Notice").write_text(NOTICE)
    for file in list(scratch.iterdir()):
        there = output_dir / file.name
        if not os.path.lexists(there):
            continue
        if file.name == INFO_FILE:
            is_of_these = _is_same_record(TrainingInfo.read(output_dir), info)
        else:
            is_of_these = file.name in ("README.md", "Notice") or filecmp.cmp(file, there, shallow=False)
        if not is_of_these:
            raise InputError(f"{there} is already there, and belongs to other weights: {ELSEWHERE}")
        file.unlink()


def _is_same_record(stored: TrainingInfo, ours: TrainingInfo) -> bool:
    """Apart from how the base is named."""
    renamed = replace(stored.public(), base_model=ours.base_model, revision=ours.revision, run_id=None)
    return renamed.to_json() == ours.to_json()


def _public_info(weights: Weights) -> TrainingInfo:
    base = weights.base
    is_local = base.name != "miniature" and Path(base.name).exists()
    return replace(
        weights.info.public(),
        run_id=None,
        base_model=None if is_local else base.name,
        revision=None if is_local else base.revision,
        conditional_frame_timestep=base.conditional_frame_timestep,
    )


def _card(info: TrainingInfo) -> ModelCard:
    data = ModelCardData(
        base_model=None if info.base_model == "miniature" else info.base_model,
        license="other",
        license_name="nvidia-open-model-license",
        license_link="https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license",
    )
    text = f"# A Cosmos-Predict2.5 fine-tune\n\nBuilt on NVIDIA Cosmos. `{INFO_FILE}` says how it was trained."
    return ModelCard(f"---\n{data}\n---\n\n{text}\n\n{info.describe_inputs()}\n")
