"""Open one set of weights, with the base model that it belongs to, and check that the two fit."""

import dataclasses
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.action_weights import embedders_in, with_nvidias_recipe
from cosmos25.convert.adapter import Adapter, Tensors
from cosmos25.convert.base_model import Base, recorded_info
from cosmos25.convert.locating import LORA_FILE, locate_weights
from cosmos25.convert.reading import read_caption_features, read_extra_weights, read_file
from cosmos25.convert.training_info import EXTRA_FILE, INFO_FILE, TrainingInfo
from cosmos25.errors import fail
from cosmos25.model.actions import add_action_embedder
from cosmos25.model.distilled import DISTILLED_FILE
from cosmos25.model.files import NEARLY_ZERO, SIGMA, fingerprint, read_json, stored_tensors
from cosmos25.model.released_configs import released_size

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    """One of --weights."""

    name: str
    lora_scale: float
    step: int | None


@dataclass
class Weights:
    """A transformer: `own` tensors or, where there are none, the base's; and perhaps an adapter on top."""

    base: Base
    config: dict[str, Any]
    own: Tensors
    adapter: Adapter | None
    unfrozen: Tensors = field(default_factory=dict)  # stock parameters that were trained beside an adapter
    added: Tensors = field(default_factory=dict)  # the parameters of modules that an edited trainer attached
    info: TrainingInfo = field(default_factory=TrainingInfo)
    embedders: Tensors = field(default_factory=dict)  # a world model's, for its actions
    caption_features: torch.Tensor | None = None  # of `info.caption`
    sources: list[Source] = field(default_factory=list)

    def tensors(self) -> Tensors:
        return (self.own or base_tensors(self.base)) | self.unfrozen


def load_weights(
    name: str | None,
    base_model: str | None = None,
    revision: str | None = None,
    *,
    use_ema: bool = False,
    lora_scale: float = 1.0,
    lora_alpha: float | None = None,
    distilled: bool = False,
) -> Weights:
    """Maps the files, and checks every name and shape against the base's config."""
    if not math.isfinite(lora_scale) or not (lora_alpha is None or 0 < lora_alpha < math.inf):
        fail("--lora_scale must be a finite number, and --lora_alpha one above 0")
    path = locate_weights(name, use_ema) if name is not None else None
    info = recorded_info(path) if path else TrainingInfo()
    if distilled or (path and path.name == DISTILLED_FILE):  # NVIDIA's sampler gives its clean frames this timestep
        info = dataclasses.replace(info, distilled=True, conditional_frame_timestep=NEARLY_ZERO)
    base = Base.of(info)
    if not info.base_model and name and released_size(repository := "/".join(name.split("/")[:2])):
        base.name = repository
        if info.conditional_frame_timestep is None and path and path.suffix == ".pt" and "post-trained" not in name:
            info = dataclasses.replace(info, conditional_frame_timestep=SIGMA)
    if base_model not in (None, base.name):
        base.name, base.revision = base_model, None
    base.revision = revision or base.revision
    weights = Weights(base, base.config(), {}, None, info=info)
    if path:
        _read_into(weights, path, use_ema, lora_alpha)
        weights.sources = [Source(str(name), lora_scale, info.step)]
    if not weights.own:
        _take_after_base(weights)
    if weights.adapter and lora_scale != 1:
        weights.adapter = weights.adapter.scaled(lora_scale)
    elif not weights.adapter and (lora_scale != 1 or lora_alpha or (use_ema and not path)):
        fail("--lora_scale and --lora_alpha need an adapter in --weights, and --use_ema needs --weights")
    if spec := weights.info.actions:
        complaint = f"the action embedders, which belong in {EXTRA_FILE}, do not fit {INFO_FILE} and the model"
        _check_fit(weights.embedders, embedders_in(shapes_of(weights.config, spec.width)), complaint)
    elif weights.embedders:
        fail(f"{name} is a world model without its {INFO_FILE}, which has the scale of its actions: copy that too")
    base.conditional_frame_timestep = weights.info.conditional_frame_timestep
    return weights


def _read_into(weights: Weights, path: Path, use_ema: bool, lora_alpha: float | None) -> None:
    shapes = shapes_of(weights.config)
    if path.is_dir():
        weights.config, weights.own = read_json(path / "config.json"), dict(stored_tensors(path))
        _check_fit(weights.own, shapes_of(weights.config), f"{path} does not fit its own config")
    else:
        weights.own, weights.adapter = read_file(path, use_ema=use_ema, lora_alpha=lora_alpha)
        weights.embedders = {key: weights.own.pop(key) for key in embedders_in(weights.own)}
        if weights.embedders and not weights.info.actions:
            weights.info = with_nvidias_recipe(weights.info, weights.embedders, path)
    if path.is_dir() or path.name == LORA_FILE:
        extra = read_extra_weights(path.parent)
        weights.embedders |= {key: extra.pop(key) for key in embedders_in(extra)}
        weights.unfrozen = {key: tensor for key, tensor in extra.items() if key in shapes}
        weights.added = {key: tensor for key, tensor in extra.items() if key not in shapes}
    weights.caption_features = read_caption_features(path.parent)
    misfit = f"{path} does not fit {weights.base.name} (name its base with --pretrained_model_name_or_path)"
    _check_fit(weights.unfrozen, {key: shapes[key] for key in weights.unfrozen}, misfit)
    if weights.own:
        _check_fit(weights.own, shapes, misfit)
    if weights.adapter:
        _check_fit(weights.adapter.tensors, weights.adapter.shapes_for(shapes), misfit)
    if weights.adapter and weights.adapter.changes_base:
        if weights.own:
            fail(f"{path} holds a model beside an adapter that changes its base: merge the two with PEFT")
        weights.adapter = weights.adapter.on_unchanged_base(base_tensors(weights.base))


def _take_after_base(weights: Weights) -> None:
    """A base may itself be distilled, or a world model, such as an import of one of NVIDIA's checkpoints."""
    info = TrainingInfo.read(weights.base.locate())
    if info.distilled:
        weights.info = dataclasses.replace(weights.info, distilled=True, conditional_frame_timestep=NEARLY_ZERO)
    if info.actions and not weights.embedders:
        folder = weights.base.locate("transformer")
        weights.embedders = embedders_in(read_extra_weights(folder))
        if not weights.info.actions:
            weights.info = dataclasses.replace(info, base_fingerprint=weights.info.base_fingerprint)
            weights.caption_features = read_caption_features(folder)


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


def shapes_of(config: dict[str, Any], action_width: int = 0) -> dict[str, torch.Size]:
    if not config.get("use_crossattn_projection"):
        fail("this is not Cosmos-Predict2.5: the transformer's config has no text projection")
    transformer = empty_transformer(config)
    if action_width:
        add_action_embedder(transformer, action_width)
    return {key: tensor.shape for key, tensor in transformer.state_dict().items()}


def _check_fit(tensors: Tensors, shapes: dict[str, torch.Size], complaint: str) -> None:
    found = {key: tensor.shape for key, tensor in tensors.items()}
    if wrong := sorted(key for key in found.keys() | shapes.keys() if found.get(key) != shapes.get(key)):
        has, needs = (list(each[wrong[0]]) if wrong[0] in each else "absent" for each in (found, shapes))
        fail(f"{complaint}. {len(wrong)} tensors differ: {wrong[0]} is {has}, and should be {needs}")
