"""Train on a robot's actions, states and rewards: their order, their statistics, and the modules that read them."""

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
from cosmos25.data.cache.held_out import episode_id
from cosmos25.errors import InputError
from cosmos25.model.actions import Normalizer, by_name
from cosmos25.model.outcome_head import add_robot_modules
from cosmos25.trainer_types import ROBOT_KINDS, Cache, Settings
from cosmos25.training.checkpoints.run_record import resumed_folder
from cosmos25.training.checkpoints.starting_weights import starting_folders

logger = logging.getLogger(__name__)
MOST_CLIPS = 4096  # The statistics of so many, evenly spread, are read in seconds.
FAR_EPISODE = 10  # Episodes differ more than datasets do. Degrees are 57 times radians.


def blank_specs(caches: Sequence[Cache]) -> dict[str, Normalizer]:
    """Sizes and names, without statistics. In a blend, the fastest dataset decides how many actions a frame has."""
    specs = {}
    for kind in ROBOT_KINDS:
        if described := [cache.manifest[kind] for cache in caches if kind in cache.manifest]:
            spec = Normalizer.from_scale([1] * described[0]["size"], max(each["frame_skip"] for each in described))
            specs[kind] = replace(
                spec, names=next((tuple(each["names"]) for each in described if each.get("names")), None)
            )
    return specs


def describe(spec: Normalizer) -> str:
    return f"{spec.frame_skip} x {spec.size} numbers a frame"


def settle_normalisation(caches: Sequence[Cache], settings: Settings) -> None:
    """Set each cache's `specs` and `actions`. Trained modules keep the units that they learnt."""
    blanks = blank_specs(caches)
    if settings.reset_action_embedder and not blanks:
        raise InputError("--reset_action_embedder needs data with actions: pass --action_column, or drop the flag")
    inherited, folder = inherited_specs(settings) if blanks else ({}, None)
    specs = {kind: settle(kind, blank, caches, inherited.get(kind), folder) for kind, blank in blanks.items()}
    for cache in caches:
        cache.specs, cache.actions = specs, specs.get("actions")


def settle(
    kind: str, blank: Normalizer, caches: Sequence[Cache], learnt: Normalizer | None, folder: Path | None
) -> Normalizer:
    """`learnt` is the spec of the weights in `folder`."""
    if learnt and describe(learnt) != describe(blank):
        raise InputError(
            f"{folder} takes {describe(learnt)} as {kind}, and the data has {describe(blank)}:"
            " start a new run with --reset_action_embedder, which trains new action MLPs"
        )
    if learnt and learnt.names:
        blank = replace(blank, names=learnt.names)
    scale = caches[0].manifest[kind]["scale"]
    origin = f"as in {folder}" if learnt else "by NVIDIA's scale" if scale else "by the training clips' statistics"
    logger.info(f"{kind.title()}: {describe(blank)}, normalised {origin}")

    for cache in caches:
        arrange(cache, kind, blank)
    episodes = {cache.name: values_by_episode(cache, kind) for cache in caches}
    seen = torch.cat([values for each in episodes.values() for values in each.values()]).view(-1, blank.size)
    if kind != "rewards":  # Those of a failure are far from those of a success.
        warn_of_other_units(blank, episodes)
    elif not seen.std():
        logger.warning("The reward is the same in all the training clips, so nothing can be learnt of it")
    if learnt:
        learnt.warn_if_far(seen, "the data", f"the training of {folder}")
        seen = torch.cat([seen, *(torch.tensor([end]) for end in (learnt.low, learnt.high) if end)])
    spec = learnt or Normalizer.from_statistics(seen, scale=scale)
    return replace(spec, frame_skip=blank.frame_skip, names=blank.names).with_range(seen)


def arrange(cache: Cache, kind: str, spec: Normalizer) -> None:
    """From now on the cache gives these numbers in the model's order, and as many a frame as the model takes."""
    described = cache.manifest[kind]
    if "names" not in described:
        logger.warning(f"{cache.name} does not name its actions or cameras: preprocess it again, which encodes nothing")
    order = by_name(np.arange(spec.size), described.get("names"), spec.names, cache.name)
    if described["frame_skip"] != spec.frame_skip:
        logger.warning(
            f"{cache.name} has {described['frame_skip']} actions a frame, which are held to make {spec.frame_skip}:"
            " that is right for targets, and overstates changes"
        )
    held = np.arange(spec.frame_skip) * described["frame_skip"] // spec.frame_skip
    columns = (spec.size * held[:, None] + order).flatten()
    read = cache.read

    def read_arranged(file: str) -> dict[str, Tensor]:
        return {name: tensor[:, columns] if name == kind else tensor for name, tensor in read(file).items()}

    cache.read = read_arranged


def values_by_episode(cache: Cache, kind: str) -> dict[str, Tensor]:
    windows = defaultdict(list)
    for position in np.linspace(0, len(cache.rows) - 1, min(MOST_CLIPS, len(cache.rows))).round():
        row = cache.rows[int(position)]
        windows[episode_id(row["source"])].append(cache.read(row["extra_file"])[kind])
    return {episode: torch.cat(each).view(-1, cache.manifest[kind]["size"]) for episode, each in windows.items()}


def warn_of_other_units(spec: Normalizer, datasets: dict[str, dict[str, Tensor]]) -> None:
    """Between any two datasets, and between one episode and most of its dataset's."""
    whole = {name: torch.cat(list(episodes.values())) for name, episodes in datasets.items()}
    for one, other in itertools.permutations(whole, 2):
        spec.with_range(whole[other]).warn_if_far(whole[one], one, other)
    for name, episodes in datasets.items():
        low = torch.stack([values.amin(0) for values in episodes.values()]).quantile(0.3, 0, interpolation="nearest")
        high = torch.stack([values.amax(0) for values in episodes.values()]).quantile(0.7, 0, interpolation="nearest")
        usual = spec.with_range(torch.stack([low, high.where(high > low, torch.inf)]))  # A joint may mostly rest.
        for episode, values in episodes.items():
            if usual.warn_if_far(values, f"{episode} of {name}", "most episodes", FAR_EPISODE):
                break


def inherited_specs(settings: Settings) -> tuple[dict[str, Normalizer], Path | None]:
    checkpoint = resumed_folder(settings)
    folders = [checkpoint] if checkpoint else [] if settings.reset_action_embedder else starting_folders(settings)
    return next(((specs, folder) for folder in folders if (specs := TrainingInfo.read(folder).specs)), ({}, None))


def add_embedder(transformer: CosmosTransformer3DModel, caches: Sequence[Cache]) -> None:
    """A model without weights needs no statistics."""
    add_robot_modules(transformer, **getattr(caches[0], "specs", blank_specs(caches)) if caches else {})
