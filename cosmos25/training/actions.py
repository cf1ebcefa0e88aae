"""Train on a robot's actions: how they are normalised, and the two MLPs that read them."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.held_out import group_of
from cosmos25.errors import fail
from cosmos25.model.actions import ActionSpec, add_action_embedder
from cosmos25.trainer_types import Cache, Settings
from cosmos25.training.checkpoints.run_record import resumed_folder
from cosmos25.training.checkpoints.starting_weights import starting_folders

logger = logging.getLogger(__name__)
MOST_CLIPS = 4096  # The statistics of so many, evenly spread, are read in seconds.
FAR_EPISODE = 10  # Episodes differ more than datasets do. Degrees are 57 times radians.


def action_shape(caches: Sequence[Cache]) -> tuple[int, int] | None:
    """(the size of an action, the actions between two frames). In a blend, the fastest dataset decides."""
    described = filter(None, (cache.manifest.get("actions") for cache in caches))
    return max(((each["size"], each["frame_skip"]) for each in described), default=None)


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
    named = [cache.manifest["actions"].get("names") for cache in caches]
    names = (spec.names if spec else None) or next(map(tuple, filter(None, named)), None)
    blank = replace(ActionSpec.from_scale([1.0] * shape[0], shape[1]), names=names)
    values = {}
    for cache in caches:
        arrange_actions(cache, blank)
        episodes = actions_by_episode(cache)
        warn_of_odd_episode(blank, episodes, cache.name)
        values[cache.name] = torch.cat(list(episodes.values()))
    for one, other in itertools.permutations(values, 2):
        blank.with_range(values[other]).warn_if_far(values[one], one, other)
    seen = torch.cat(list(values.values()))
    if spec:
        spec.warn_if_far(seen, "the data", f"the training of {folder}")
        seen = torch.cat([seen.view(-1, spec.size), *(torch.tensor([end]) for end in (spec.low, spec.high) if end)])
    spec = replace(spec or ActionSpec.from_statistics(seen, shape[1], scale), names=names).with_range(seen)
    for cache in caches:
        cache.actions = spec


def arrange_actions(cache: Cache, spec: ActionSpec) -> None:
    """From now on the cache gives its actions in the model's order, and as many a frame as the model takes."""
    described = cache.manifest["actions"]
    if "names" not in described:
        logger.warning(f"{cache.name} does not name its actions or cameras: preprocess it again, which encodes nothing")
    order = spec.columns_in(described.get("names"), cache.name)
    if described["frame_skip"] != spec.frame_skip:
        logger.warning(
            f"{cache.name} has {described['frame_skip']} actions a frame, which are held to make {spec.frame_skip}:"
            " that is right for targets, and overstates changes"
        )
    held = np.arange(spec.frame_skip) * described["frame_skip"] // spec.frame_skip
    columns = (spec.size * held[:, None] + order).flatten()
    read = cache.read

    def read_arranged(file: str) -> dict[str, Tensor]:
        return {name: tensor[:, columns] if name == "actions" else tensor for name, tensor in read(file).items()}

    cache.read = read_arranged


def warn_of_odd_episode(spec: ActionSpec, episodes: dict[str, Tensor], dataset: str) -> None:
    by_episode = [values.view(-1, spec.size) for values in episodes.values()]
    low = torch.stack([values.amin(0) for values in by_episode]).quantile(0.3, 0, interpolation="nearest")
    high = torch.stack([values.amax(0) for values in by_episode]).quantile(0.7, 0, interpolation="nearest")
    usual = spec.with_range(torch.stack([low, high]))
    for episode, values in episodes.items():
        if usual.warn_if_far(values, f"{episode} of {dataset}", "most episodes", FAR_EPISODE):
            return


def inherited_spec(settings: Settings) -> tuple[ActionSpec | None, Path | None]:
    checkpoint = resumed_folder(settings)
    folders = [checkpoint] if checkpoint else [] if settings.reset_action_embedder else starting_folders(settings)
    specs = ((TrainingInfo.read(folder).actions, folder) for folder in folders)
    return next(((spec, folder) for spec, folder in specs if spec), (None, None))


def actions_by_episode(cache: Cache) -> dict[str, Tensor]:
    windows = defaultdict(list)
    for position in np.linspace(0, len(cache.rows) - 1, min(MOST_CLIPS, len(cache.rows))).round():
        row = cache.rows[int(position)]
        windows[group_of(row["source"])].append(cache.read(row["extra_file"])["actions"])
    return {episode: torch.cat(each) for episode, each in windows.items()}


def add_embedder(transformer: CosmosTransformer3DModel, caches: Sequence[Cache]) -> None:
    if shape := action_shape(caches):
        add_action_embedder(transformer, shape[0] * shape[1])
