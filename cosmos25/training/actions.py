"""Train on a robot's actions: how they are normalised, and the two MLPs that read them."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import fail
from cosmos25.model.actions import ActionSpec, add_action_embedder
from cosmos25.trainer_types import Cache, Settings
from cosmos25.training.checkpoints.run_record import resumed_folder
from cosmos25.training.checkpoints.starting_weights import starting_folders

logger = logging.getLogger(__name__)
MOST_CLIPS = 4096  # The statistics of so many, evenly spread, are read in seconds.


def action_shape(caches: Sequence[Cache]) -> tuple[int, int] | None:
    """(the size of an action, the actions between two frames), which all the datasets of a blend must share."""
    described = {cache.name: cache.manifest.get("actions") for cache in caches}
    shapes = {name: each and (each["size"], each["frame_skip"]) for name, each in described.items()}
    if len(set(shapes.values())) > 1:
        found = "; ".join(f"{name} has {describe(shape)}" for name, shape in shapes.items())
        fail(f"datasets with different actions cannot be blended ({found}): train a model for each robot")
    return next(iter(shapes.values()), None)


def describe(shape: tuple[int, int] | None) -> str:
    return f"{shape[1]} x {shape[0]} numbers a frame" if shape else "no actions"


def settle_normalisation(caches: Sequence[Cache], settings: Settings) -> None:
    """Set each cache's `actions`. Trained MLPs keep the units that they learnt, and new ones take the data's."""
    shape = action_shape(caches)
    if not shape:
        if settings.reset_action_embedder:
            fail("--reset_action_embedder needs data with actions: pass --action_column, or drop the flag")
        return
    spec, folder = inherited_spec(settings)
    if spec and (spec.size, spec.frame_skip) != shape:
        fail(
            f"{folder} takes {describe((spec.size, spec.frame_skip))}, and the data has {describe(shape)}:"
            " start a new run with --reset_action_embedder, which trains new action MLPs"
        )
    scale = caches[0].manifest["actions"]["scale"]
    origin = f"as in {folder}" if spec else "by NVIDIA's scale" if scale else "by the training clips' statistics"
    logger.info(f"Actions: {describe(shape)}, normalised {origin}")
    spec = spec or ActionSpec.from_statistics(training_actions(caches), shape[1], scale)
    for cache in caches:
        cache.actions = spec


def inherited_spec(settings: Settings) -> tuple[ActionSpec | None, Path | None]:
    checkpoint = resumed_folder(settings)
    folders = [checkpoint] if checkpoint else [] if settings.reset_action_embedder else starting_folders(settings)
    specs = ((TrainingInfo.read(folder).actions, folder) for folder in folders)
    return next(((spec, folder) for spec, folder in specs if spec), (None, None))


def training_actions(caches: Sequence[Cache]) -> torch.Tensor:
    actions = []
    for cache in caches:
        for position in np.linspace(0, len(cache.rows) - 1, min(MOST_CLIPS, len(cache.rows))).round():
            actions.append(cache.read(cache.rows[int(position)]["extra_file"])["actions"])
    return torch.cat(actions)


def add_embedder(transformer: CosmosTransformer3DModel, caches: Sequence[Cache]) -> None:
    if shape := action_shape(caches):
        add_action_embedder(transformer, shape[0] * shape[1])
