"""Write weights in another format. Nothing appears under its real name until it has been read back and compared."""

import json
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
import torch
from diffusers.loaders import CosmosLoraLoaderMixin
from safetensors.torch import save_file
from tqdm import tqdm

from cosmos25.convert.adapter import DOWN, UP, Adapter, Tensors
from cosmos25.convert.companions import write_companions
from cosmos25.convert.loading import Weights, base_tensors, modules_of
from cosmos25.convert.locating import COMFYUI_FILE, LORA_FILE, NVIDIA_FILE
from cosmos25.convert.names import native_layer
from cosmos25.convert.reading import read_file
from cosmos25.convert.training_info import EXTRA_FILE, INFO_FILE
from cosmos25.errors import fail
from cosmos25.model.files import stored_tensors
from cosmos25.storage.outputs import check_replaceable, written_aside

logger = logging.getLogger(__name__)
FORMATS = ("merged", "nvidia", "comfyui", "diffusers")
SHARD_BYTES = 10**9  # about what is held in memory at a time
SHARD_NAME = "diffusion_pytorch_model{suffix}.safetensors"
OTHER_PARTS = ("vae", "text_encoder", "tokenizer", "scheduler")


def export(weights: Weights, kind: str, output_dir: Path, dtype: torch.dtype | None) -> list[Path]:
    """Returns what was written. Without `dtype`, tensors keep their type, but a merge is fp32 so as to lose nothing."""
    names = _planned_entries(weights, kind)
    if taken := [name for name in names if (output_dir / name).exists()]:
        fail(f"{output_dir / taken[0]} is already there: remove it, or pass another --output_dir")
    check_replaceable(output_dir, names)
    with written_aside(output_dir) as scratch:
        write_companions(weights, _extra_weights(weights, kind), scratch, output_dir)
        _write(weights, kind, names, scratch, dtype)
    return [output_dir / name for name in names]


def _planned_entries(weights: Weights, kind: str) -> list[str]:
    if kind in ("merged", "nvidia"):
        return ["transformer" if kind == "merged" else NVIDIA_FILE]
    if kind == "diffusers":
        pipeline = ["transformer", "model_index.json", *OTHER_PARTS] if _has_own_model(weights) else []
        return [LORA_FILE, *pipeline] if weights.adapter else pipeline
    if weights.embedders:
        fail("ComfyUI's format cannot hold the embedders of a world model's actions: use --format nvidia or diffusers")
    if not weights.adapter or _has_own_model(weights):
        fail(f"--format comfyui takes a LoRA on {weights.base.name}, and these are whole weights: use --format nvidia")
    if weights.adapter.config.get("use_dora"):
        fail("ComfyUI normalises DoRA otherwise than PEFT, so it would load wrongly: merge it with --format nvidia")
    if weights.unfrozen:
        fail(f"a LoRA for ComfyUI cannot hold the trained {modules_of(weights.unfrozen)}: use --format nvidia")
    return [COMFYUI_FILE]


def _extra_weights(weights: Weights, kind: str) -> Tensors:
    """What the format cannot hold itself, and so goes into a file beside it."""
    extra = weights.added | (weights.unfrozen if kind == "diffusers" else {})
    if kind != "nvidia":
        extra |= weights.embedders
    elif weights.embedders:
        logger.warning(
            f"Give this network (action - mean) / std, with the mean and std in {INFO_FILE}; 0 where std is 0"
        )
    if extra:
        logger.warning(
            f"The format cannot hold {modules_of(extra)}: that goes into {EXTRA_FILE}, which only cosmos25 reads"
        )
    return extra


def _has_own_model(weights: Weights) -> bool:
    """False for an adapter on the base, though NVIDIA's LoRA checkpoints carry a copy of it, in fp32 or bf16."""
    if not weights.own or not weights.adapter:
        return bool(weights.own)
    base = base_tensors(weights.base)
    return not all(torch.equal(tensor.bfloat16(), base[key].bfloat16()) for key, tensor in weights.own.items())


def _write(weights: Weights, kind: str, names: list[str], folder: Path, dtype: torch.dtype | None) -> None:
    if kind in ("merged", "nvidia"):
        source = Merge(weights.tensors() | (weights.embedders if kind == "nvidia" else {}), weights.adapter, dtype)
        _write_transformer(source, weights.config, folder / "transformer")
        if kind == "nvidia":
            _repack_for_nvidia(folder / "transformer", folder / NVIDIA_FILE)
        _compare(source, read_file(folder / NVIDIA_FILE)[0] if kind == "nvidia" else _mapped(folder / "transformer"))
        return
    if weights.adapter:
        tensors = {
            key: tensor.to(dtype or tensor.dtype).contiguous() for key, tensor in weights.adapter.tensors.items()
        }
        adapter = Adapter(tensors, weights.adapter.config)
        (_write_comfyui if kind == "comfyui" else _write_diffusers_lora)(adapter, folder)
        _compare_adapters(adapter, read_file(folder / names[0])[1])
    if "transformer" in names:
        source = Merge(weights.own, None, dtype)
        _write_transformer(source, weights.config, folder / "transformer")
        _compare(source, _mapped(folder / "transformer"))
        model_dir = weights.base.locate(*OTHER_PARTS)
        shutil.copyfile(model_dir / "model_index.json", folder / "model_index.json")
        for part in OTHER_PARTS:
            shutil.copytree(model_dir / part, folder / part, copy_function=shutil.copyfile)


class Merge:
    """A model's tensors with an adapter folded in, each computed when it is asked for."""

    def __init__(self, tensors: Tensors, adapter: Adapter | None, dtype: torch.dtype | None) -> None:
        self.tensors, self.adapter, self.dtype = tensors, adapter, dtype or (torch.float32 if adapter else None)

    def exact(self, key: str) -> torch.Tensor:
        return self.adapter.merged(key, self.tensors[key]) if self.adapter else self.tensors[key]

    def shards(self) -> Iterator[tuple[str, Tensors]]:
        sizes = {key: tensor.to("meta", self.dtype) for key, tensor in self.tensors.items()}
        split = hub.split_torch_state_dict_into_shards(sizes, filename_pattern=SHARD_NAME, max_shard_size=SHARD_BYTES)
        for name, keys in tqdm(split.filename_to_tensors.items(), "writing", leave=False, disable=None):
            yield name, {key: self.exact(key).to(sizes[key].dtype).contiguous() for key in keys}


def _write_transformer(source: Merge, config: dict[str, object], folder: Path) -> None:
    folder.mkdir()
    files: dict[str, str] = {}
    size = 0
    for name, shard in source.shards():
        save_file(shard, folder / name, {"format": "pt"})
        files |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / f"{SHARD_NAME.format(suffix='')}.index.json").write_text(json.dumps(index, indent=2))
    public = {key: value for key, value in config.items() if key != "_name_or_path"}
    (folder / "config.json").write_text(json.dumps(public, indent=2))


def _repack_for_nvidia(transformer: Path, path: Path) -> None:
    """`torch.save` wants every tensor at once, so it gets them mapped from disk."""
    state = {f"net.{_native_key(key)}": tensor for key, tensor in stored_tensors(transformer)}
    try:
        torch.save(state, path)
    except RuntimeError as error:  # how torch reports a full disk
        raise OSError(str(error)) from error
    state.clear()
    shutil.rmtree(transformer)


def _native_key(key: str) -> str:
    layer, _, part = key.rpartition(".")
    if not (native := native_layer(layer)):
        fail(f"NVIDIA's Cosmos-Predict2.5 has no layer for {layer}")
    return f"{native}.{part}"


def _write_comfyui(adapter: Adapter, folder: Path) -> None:
    state: Tensors = {}
    for layer in adapter.layers:
        name = f"diffusion_model.{native_layer(layer)}"
        state |= {f"{name}.{part}": adapter.tensors[f"{layer}.{part}"] for part in (DOWN, UP)}
        # ComfyUI divides alpha by the rank, whereas rsLoRA divides it by the root.
        state[f"{name}.alpha"] = torch.tensor(adapter.strength(layer) * adapter.rank(layer))
    save_file(state, folder / COMFYUI_FILE, {"format": "pt"})


def _write_diffusers_lora(adapter: Adapter, folder: Path) -> None:
    CosmosLoraLoaderMixin.save_lora_weights(folder, adapter.tensors, transformer_lora_adapter_metadata=adapter.config)


def _mapped(folder: Path) -> Tensors:
    return dict(stored_tensors(folder))


def _compare(source: Merge, written: Tensors) -> None:
    if written.keys() != source.tensors.keys():
        fail(f"the export does not read back: {min(written.keys() ^ source.tensors.keys())} is lost or new")
    change = rounding = 0.0
    for key, tensor in tqdm(written.items(), "reading back", leave=False, disable=None):
        exact = source.exact(key)
        if not tensor.isfinite().all():
            fail(f"{key} is not finite, so these weights are of no use: export an earlier checkpoint")
        if not torch.equal(tensor, exact.to(source.dtype or exact.dtype)):
            fail(f"the export does not read back: {key} differs from its source. Is the disk sound?")
        if exact is not source.tensors[key] and tensor.dtype != exact.dtype:
            change += torch.dist(exact, source.tensors[key].float()).item() ** 2
            rounding += torch.dist(exact, tensor.float()).item() ** 2
    if change:
        logger.info(
            f"Rounding the merged weights adds noise of {math.sqrt(rounding / change):.1%} of the adapter's effect"
        )
    logger.info(f"Read back {len(written)} tensors: each equals its source")


def _compare_adapters(source: Adapter, written: Adapter | None) -> None:
    _compare(Merge(source.tensors, None, None), written.tensors if written else {})
    for layer in source.layers:
        if not written or not math.isclose(written.strength(layer), source.strength(layer), rel_tol=1e-6):
            fail(f"the export does not read back: the strength of {layer} has changed")
