"""Open what --weights names, with the base model that it belongs to, and check that the two fit."""

import argparse
import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.adapter import Adapter, Tensors
from cosmos25.convert.base_model import Base, recorded_info
from cosmos25.convert.locating import LORA_FILE, locate_weights
from cosmos25.convert.reading import read_extra_weights, read_file
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import fail
from cosmos25.model.files import add_model_flags, fingerprint, read_json, stored_tensors

logger = logging.getLogger(__name__)


@dataclass
class Weights:
    """A transformer: `own` tensors or, where there are none, the base's; and perhaps an adapter on top."""

    base: Base
    config: dict[str, Any]
    own: Tensors
    adapter: Adapter | None
    unfrozen: Tensors = field(default_factory=dict)  # stock parameters that were trained beside an adapter
    added: Tensors = field(default_factory=dict)  # the parameters of modules that the stock model lacks
    info: TrainingInfo = field(default_factory=TrainingInfo)

    def tensors(self) -> Tensors:
        return (self.own or base_tensors(self.base)) | self.unfrozen


def add_weights_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_model_flags(parser)
    parser.set_defaults(pretrained_model_name_or_path=None)
    add = parser.add_argument_group("fine-tuned weights", "A run knows its base, so needs no model flags.").add_argument
    add(
        "--weights", required=required, help="a run, a checkpoint, a file, or a Hub id with or without a /path after it"
    )
    add("--use_ema", action="store_true", help="take the EMA weights")
    add("--lora_scale", type=float, default=1.0, help="the adapter's strength, as a factor on the trained one")
    add("--lora_alpha", type=float, help="for a LoRA whose file does not say it, such as NVIDIA's")


def open_weights(args: argparse.Namespace) -> Weights:
    """Maps the files, and checks every name and shape against the base's config."""
    if not math.isfinite(args.lora_scale) or not (args.lora_alpha is None or 0 < args.lora_alpha < math.inf):
        fail("--lora_scale must be a finite number, and --lora_alpha one above 0")
    path = locate_weights(args.weights, args.use_ema) if args.weights is not None else None
    info = recorded_info(path) if path else TrainingInfo()
    base = Base.of(info)
    if args.pretrained_model_name_or_path not in (None, base.name):
        base.name, base.revision = args.pretrained_model_name_or_path, None
    base.revision = args.revision or base.revision
    logger.info(f"Base model: {base.name}" + (f" at {base.revision}" if base.revision else ""))
    weights = Weights(base, base.config(), {}, None, info=info)
    shapes = shapes_of(weights.config)
    if path and path.is_dir():
        weights.config, weights.own = read_json(path / "config.json"), dict(stored_tensors(path))
        _check_fit(weights.own, shapes_of(weights.config), f"{path} does not fit its own config")
    elif path:
        weights.own, weights.adapter = read_file(path, use_ema=args.use_ema, lora_alpha=args.lora_alpha)
    misfit = f"{path} does not fit {base.name} (name its base with --pretrained_model_name_or_path)"
    if weights.own:
        _check_fit(weights.own, shapes, misfit)
    if path and (path.is_dir() or path.name == LORA_FILE):
        for key, tensor in read_extra_weights(path.parent).items():
            (weights.unfrozen if key in shapes else weights.added)[key] = tensor
        _check_fit(weights.unfrozen, {key: shapes[key] for key in weights.unfrozen}, misfit)
    if weights.adapter:
        _check_fit(weights.adapter.tensors, weights.adapter.shapes_for(shapes), misfit)
        weights.adapter = weights.adapter if args.lora_scale == 1 else weights.adapter.scaled(args.lora_scale)
    elif args.lora_scale != 1 or args.lora_alpha or (args.use_ema and not path):
        fail("--lora_scale and --lora_alpha need an adapter in --weights, and --use_ema needs --weights")
    return weights


def base_tensors(base: Base) -> Tensors:
    model_dir = base.locate("transformer")
    if base.fingerprint not in (None, fingerprint(model_dir, "transformer")):
        logger.warning(f"{base.name} is not the model that these weights were trained on")
    tensors = dict(stored_tensors(model_dir / "transformer"))
    _check_fit(tensors, shapes_of(base.config()), f"the transformer of {base.name} does not fit its own config")
    return tensors


def modules_of(tensors: Tensors) -> str:
    """For a message: the top-level modules that these tensors belong to."""
    return ", ".join(sorted({key.partition(".")[0] for key in tensors}))


def empty_transformer(config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return CosmosTransformer3DModel.from_config(config)


def shapes_of(config: dict[str, Any]) -> dict[str, torch.Size]:
    if not config.get("use_crossattn_projection"):
        fail("this is not Cosmos-Predict2.5: the transformer's config has no text projection")
    return {key: tensor.shape for key, tensor in empty_transformer(config).state_dict().items()}


def _check_fit(tensors: Tensors, shapes: dict[str, torch.Size], complaint: str) -> None:
    found = {key: tensor.shape for key, tensor in tensors.items()}
    if wrong := sorted(key for key in found.keys() | shapes.keys() if found.get(key) != shapes.get(key)):
        has, needs = (list(each[wrong[0]]) if wrong[0] in each else "absent" for each in (found, shapes))
        fail(f"{complaint}. {len(wrong)} tensors differ: {wrong[0]} is {has}, and should be {needs}")
