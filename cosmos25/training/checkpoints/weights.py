"""Write the trained weights in the stock format, and put saved ones back into the model."""

import logging
from pathlib import Path

import torch
from diffusers import CosmosTransformer3DModel
from diffusers.loaders import CosmosLoraLoaderMixin
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.training_info import LORA_FILE
from cosmos25.errors import InputError
from cosmos25.model.files import EXTRA_FILE, stored_tensors
from cosmos25.model.outcome_head import ROBOT_MODULES
from cosmos25.training.adapters import is_adapter_weight, load_adapter_weights
from cosmos25.training.base_model import starting_folders
from cosmos25.training.run import Run
from cosmos25.training.sharding import copy_into

logger = logging.getLogger(__name__)


def tensors_to_save(run: Run, transformer: CosmosTransformer3DModel) -> Tensors:
    """This rank's part of each: all but the frozen parameters under an adapter."""
    tensors = transformer.state_dict(keep_vars=True)
    if run.kind == "full":
        return tensors
    frozen = {name for name, weight in transformer.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: tensor for name, tensor in tensors.items() if name not in frozen}


def save_weights(run: Run, transformer: CosmosTransformer3DModel, tensors: Tensors, folder: Path) -> None:
    """`tensors` are whole, and on the CPU. What the stock format cannot hold goes into a file beside it."""
    save = save_adapter if run.kind == "lora" else save_transformer
    saved = save(transformer, tensors, folder)
    extra = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if name not in saved}
    if extra:
        save_file(extra, folder / EXTRA_FILE)


def save_adapter(transformer: CosmosTransformer3DModel, tensors: Tensors, folder: Path) -> set[str]:
    adapter = {name: tensor for name, tensor in tensors.items() if is_adapter_weight(name)}
    weights = get_peft_model_state_dict(transformer, state_dict=dict(adapter))
    config = transformer.peft_config["default"].to_dict()  # Alpha survives only in this metadata.
    config["lora_dropout"] = 0.0  # It would stay on at inference.
    config["base_model_name_or_path"] = None  # --init_lora may have brought a local path.
    for key, value in config.items():
        if isinstance(value, set):
            config[key] = sorted(value)
    CosmosLoraLoaderMixin.save_lora_weights(folder, weights, transformer_lora_adapter_metadata=config)
    check_written(folder, {f"transformer.{name}": tensor for name, tensor in weights.items()})
    return set(adapter)


def save_transformer(transformer: CosmosTransformer3DModel, tensors: Tensors, folder: Path) -> set[str]:
    config = {key: value for key, value in transformer.config.items() if not key.startswith("_")}
    config["use_crossattn_projection"] = True
    with torch.device("meta"):  # a stock model to put around the weights
        stock = CosmosTransformer3DModel(**config)
    weights = {name: tensors[name] for name in stock.state_dict()}
    stock.load_state_dict(weights, assign=True)
    stock.save_pretrained(folder / "transformer")
    check_written(folder / "transformer", weights)
    return set(weights)


def check_written(folder: Path, weights: Tensors) -> None:
    stored = dict(stored_tensors(folder))
    if not all(name in stored and torch.equal(stored[name], weights[name]) for name in weights):
        raise InputError(
            f"the weights in {folder} do not read back as they were written: they are not finite, or the disk is bad"
        )


def load_saved_weights(run: Run, transformer: CosmosTransformer3DModel) -> None:
    """A checkpoint's or, in a new run, the extra weights that came with the base model and with --init_lora."""
    if not run.checkpoint:
        for folder in reversed(starting_folders(run)):
            load_starting_extras(transformer, folder / EXTRA_FILE, run.args.reset_action_embedder)
        return
    if run.kind == "lora":  # A full fine-tune's model was loaded from the checkpoint.
        load_adapter_weights(transformer, load_file(run.checkpoint / LORA_FILE))
    file = run.checkpoint / EXTRA_FILE
    if file.exists() and (unused := load_fitting(transformer, load_file(file))):
        raise InputError(f"{run.checkpoint} has another {unused[0]} than this trainer's model: undo that edit")


def load_starting_extras(transformer: CosmosTransformer3DModel, file: Path, resets_actions: bool) -> None:
    weights = load_file(file) if file.exists() else {}
    if resets_actions:
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(ROBOT_MODULES)}
    unused = load_fitting(transformer, weights)
    if unused:
        logger.warning(f"This run has no place for {len(unused)} tensors of {file}, such as {unused[0]}")
    if len(weights) > len(unused):
        logger.info(f"Starting from {len(weights) - len(unused)} tensors of {file}")


def load_fitting(transformer: CosmosTransformer3DModel, weights: Tensors) -> list[str]:
    """Returns the names of the weights that the model has no place for."""
    targets = transformer.state_dict(keep_vars=True)
    unused = []
    for name, tensor in sorted(weights.items()):
        if name in targets and targets[name].shape == tensor.shape:
            copy_into(targets[name], tensor)
        else:
            unused.append(name)
    return unused
