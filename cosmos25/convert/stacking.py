"""Use several sets of weights at once: any number of adapters, on the base or on one whole model."""

import dataclasses
import logging
from collections.abc import Sequence

import torch

from cosmos25.convert.adapter import DOWN, UP, Adapter
from cosmos25.convert.loading import Weights
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import fail

logger = logging.getLogger(__name__)


def stack(parts: Sequence[Weights]) -> Weights:
    """All were opened on the first one's base. Where their training differed, the earlier one's settings win."""
    if len(parts) == 1:
        return parts[0]
    models = [part for part in parts if part.own]
    world_models = [part for part in parts if part.embedders]
    if len(models) > 1 or len(world_models) > 1:
        fail("only adapters can be stacked: at most one of the weights may be a whole model, and one a world model")
    extra_keys = [key for part in parts for key in (*part.unfrozen, *part.added)]
    if len(set(extra_keys)) < len(extra_keys):
        fail(f"two of the --weights trained {max(extra_keys, key=extra_keys.count)} whole, so they cannot be stacked")
    if len({part.info.base_fingerprint for part in parts} - {None}) > 1:
        logger.warning("These --weights were trained on different base models")
    leading = [*world_models, *parts]
    if world_models and any(part.info.distilled for part in parts):
        fail("the distilled model takes no actions, so a world model cannot be put on it")
    info = _joined_info([part.info for part in leading])
    if models and models[0].info.distilled:
        info = dataclasses.replace(info, conditional_frame_timestep=models[0].info.conditional_frame_timestep)
    return dataclasses.replace(
        (models or parts)[0],
        base=dataclasses.replace(parts[0].base, conditional_frame_timestep=info.conditional_frame_timestep),
        adapter=_joined_adapter([part.adapter for part in parts if part.adapter]),
        unfrozen={key: tensor for part in parts for key, tensor in part.unfrozen.items()},
        added={key: tensor for part in parts for key, tensor in part.added.items()},
        info=dataclasses.replace(info, caption=leading[0].info.caption),
        embedders=leading[0].embedders,
        caption_features=leading[0].caption_features,
        sources=[source for part in parts for source in part.sources],
    )


def _joined_info(infos: list[TrainingInfo]) -> TrainingInfo:
    known = {name: value for info in reversed(infos) for name, value in vars(info).items() if value is not None}
    trigger_words = dict.fromkeys(info.trigger_word for info in infos if info.trigger_word)
    return dataclasses.replace(TrainingInfo(**known), step=None, trigger_word=" ".join(trigger_words) or None)


def _joined_adapter(adapters: list[Adapter]) -> Adapter:
    """The sum of LoRAs is one LoRA, with their ranks side by side and their strengths folded in."""
    if len(adapters) == 1:
        return adapters[0]
    if any(adapter.config.get("use_dora") for adapter in adapters):
        fail("a DoRA cannot be stacked with another adapter: run `export.py --format merged` on it, and stack on that")
    tensors, ranks = {}, {}
    for layer in sorted({layer for adapter in adapters for layer in adapter.layers}):
        present = [adapter for adapter in adapters if f"{layer}.{UP}" in adapter.tensors]
        ups = [adapter.tensors[f"{layer}.{UP}"].float() * adapter.strength(layer) for adapter in present]
        tensors[f"{layer}.{UP}"] = torch.cat(ups, dim=1)
        tensors[f"{layer}.{DOWN}"] = torch.cat([adapter.tensors[f"{layer}.{DOWN}"].float() for adapter in present])
        ranks[layer] = float(len(tensors[f"{layer}.{DOWN}"]))
    return Adapter.from_alphas(tensors, ranks)
