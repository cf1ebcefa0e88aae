"""Weights that have been opened: their tensors, which stay mapped from disk, and the base model that they go on."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.adapter import Adapter, Shapes, Tensors
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.model.actions import Normalizer
from cosmos25.model.files import clean_frame_timestep, fingerprint, locate_model, read_json, stored_tensors
from cosmos25.model.outcome_head import add_robot_modules

logger = logging.getLogger(__name__)
Loaded = TypeVar("Loaded")
TransformerConfig = dict[str, object]


@dataclass
class Base:
    """A whole pipeline, on disk or on the Hub."""

    name: str = "miniature"
    revision: str | None = None
    conditional_frame_timestep: float | None = None  # that of the weights on it, if they record one
    fingerprint: str | None = None  # of the transformer that those weights were trained on
    is_named: bool = False  # by the user, who may then put the weights on another
    shared: dict[str, object] | None = None  # what is loaded already, where several models run on this base

    def load_once(self, part: str, load: Callable[[], Loaded]) -> Loaded:
        if self.shared is None:
            return load()
        if part not in self.shared:
            self.shared[part] = load()
        return cast(Loaded, self.shared[part])

    def locate(self, *parts: str) -> Path:
        return locate_model(self.name, self.revision, parts)

    def config(self) -> TransformerConfig:
        return read_json(self.locate() / "transformer" / "config.json")

    def tensors(self) -> Tensors:
        """Those of its transformer."""
        model_dir = self.locate("transformer")
        if self.fingerprint not in (None, fingerprint(model_dir, "transformer")):
            if not self.is_named:
                raise InputError(
                    f"{self.name} is not, or no longer, the model that these weights were trained on. Name their base,"
                    " or this one to use it anyway, with --pretrained_model_name_or_path (in Python, base_model)"
                )
            logger.warning(f"{self.name} is not the model that these weights were trained on")
        tensors = dict(stored_tensors(model_dir / "transformer"))
        check_fit(tensors, shapes_of(self.config()), f"the transformer of {self.name} does not fit its own config")
        return tensors

    def timestep_of_clean_frames(self) -> float:
        """As trained, or else as the base was: negative means sigma."""
        if self.conditional_frame_timestep is not None:
            return self.conditional_frame_timestep
        timestep, reason = clean_frame_timestep(self.name, self.revision, self.config())
        if reason:
            logger.info(reason)
        return timestep


class WeightsSource(NamedTuple):
    """One of --weights."""

    name: str
    lora_scale: float
    step: int | None
    path: Path  # of the file, or of the transformer's folder
    is_alpha_guessed: bool = False


@dataclass
class Weights:
    """A transformer: its `own` tensors or, where there are none, the base's; and perhaps an adapter on top."""

    base: Base
    config: TransformerConfig
    info: TrainingInfo
    own: Tensors = field(default_factory=dict)
    adapter: Adapter | None = None
    unfrozen: Tensors = field(default_factory=dict)  # stock parameters that were trained beside an adapter
    added: Tensors = field(default_factory=dict)  # the parameters of modules that an edited trainer attached
    robot_modules: Tensors = field(default_factory=dict)  # a world model's, for its actions, state and reward
    caption_features: torch.Tensor | None = None  # of `info.caption`
    sources: list[WeightsSource] = field(default_factory=list)

    @property
    def has_own_projection(self) -> bool:
        """Whether its text projection may differ from the base's."""
        on_top = [*self.unfrozen, *self.added, *(self.adapter.tensors if self.adapter else ())]
        return bool(self.own) or "crossattn_proj" in top_level_modules(on_top)

    def tensors(self) -> Tensors:
        """Those of the stock transformer, without the adapter."""
        return (self.own or self.base.tensors()) | self.unfrozen


def share_bases(models: Iterable[Weights]) -> None:
    """From now on, the models on one base load one copy of each of its parts."""
    shared: dict[tuple[str, str | None], dict[str, object]] = {}
    for weights in models:
        weights.base.shared = shared.setdefault((weights.base.name, weights.base.revision), {})


def top_level_module(key: str) -> str:
    return key.partition(".")[0]


def top_level_modules(keys: Iterable[str]) -> list[str]:
    return sorted({top_level_module(key) for key in keys})


def empty_transformer(config: TransformerConfig) -> CosmosTransformer3DModel:
    with torch.device("meta"):
        return CosmosTransformer3DModel.from_config(config)


def shapes_of(config: TransformerConfig, **specs: Normalizer) -> Shapes:
    """Of a transformer's tensors. `specs` are those of a world model."""
    if not config.get("use_crossattn_projection"):
        raise InputError("this is not Cosmos-Predict2.5: the transformer's config has no text projection")
    transformer = empty_transformer(config)
    add_robot_modules(transformer, **specs)
    return {key: tensor.shape for key, tensor in transformer.state_dict().items()}


def check_fit(tensors: Tensors, shapes: Shapes, complaint: str) -> None:
    """There must be a tensor of each of these names and shapes, and no other."""
    found = {key: tensor.shape for key, tensor in tensors.items()}
    differing = sorted(key for key in found.keys() | shapes.keys() if found.get(key) != shapes.get(key))
    if differing:
        key = differing[0]
        actual = list(found[key]) if key in found else "absent"
        expected = list(shapes[key]) if key in shapes else "absent"
        raise InputError(f"{complaint}. {len(differing)} tensors differ: {key} is {actual}, and should be {expected}")
