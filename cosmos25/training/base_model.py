"""Fetch and check the weights that a run starts from."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cosmos25.convert.locating import locate_weights
from cosmos25.convert.weights import shapes_of
from cosmos25.errors import InputError
from cosmos25.model.files import fingerprint, locate_model, read_json, read_projection, stored_tensors
from cosmos25.model.released_configs import released_config, released_size
from cosmos25.ranks import on_each_machine, sync_errors
from cosmos25.training.flags import Args
from cosmos25.training.run import Run


@dataclass(frozen=True)
class BaseModel:
    folder: Path
    fingerprint: str | None  # of its transformer
    load_dtype: torch.dtype


@sync_errors()
def download_base_model(run: Run) -> BaseModel:
    """Of a model on the Hub, only the transformer is fetched."""
    args = run.args
    folder = on_each_machine(locate_model, args.pretrained_model_name_or_path, args.revision, ["transformer"])
    read_projection(folder)  # Cosmos's other models have none.
    tensors = dict(stored_tensors(folder / "transformer"))
    stored_shapes = {(name, tensor.shape) for name, tensor in tensors.items()}
    expected_shapes = set(shapes_of(transformer_config(args)).items())
    if differing := sorted({name for name, _ in stored_shapes ^ expected_shapes}):  # Diffusers would only warn.
        raise InputError(
            f"the weights in {folder} do not match its config: {len(differing)} keys differ, such as {differing[0]}."
            " Download or export it again"
        )
    load_dtype = run.frozen_dtype
    is_from_checkpoint = run.checkpoint and run.kind == "full"
    if args.fsdp and not is_from_checkpoint:  # In their stored type, they stay mapped until each block is sharded.
        load_dtype = tensors["proj_out.weight"].dtype
    return BaseModel(folder, fingerprint(folder, "transformer"), load_dtype)


def transformer_config(args: Args) -> dict[str, object]:
    """A dry run needs no login for NVIDIA's models."""
    size = released_size(args.pretrained_model_name_or_path)
    if args.dry_run and size:
        return released_config(size)
    return read_json(locate_configs(args) / "transformer" / "config.json")


def locate_configs(args: Args) -> Path:
    """The model's folder, perhaps without any weights yet."""
    return locate_model(args.pretrained_model_name_or_path, args.revision, parts=())


def starting_folders(run: Run) -> list[Path]:
    """That of --init_lora, if there is one, and the base model's. The first wins."""
    folders = [locate_configs(run.args)]
    if run.init_lora:
        folders.insert(0, locate_weights(run.init_lora, use_ema=False).parent)
    return folders
