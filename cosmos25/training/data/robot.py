"""A robot's actions, states and rewards: their order, and the statistics that normalize them."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.index import episode_ids
from cosmos25.data.cache.reader import Cache
from cosmos25.errors import InputError
from cosmos25.migrations import repeats_all_actions
from cosmos25.model.actions import TARGETS, Normalizer
from cosmos25.training.base_model import starting_folders
from cosmos25.training.data.action_types import infer_action_type, with_spread_actions
from cosmos25.training.run import Run

logger = logging.getLogger(__name__)
MOST_CLIPS = 4096  # The statistics of so many, evenly spread, are read in seconds.
FAR_EPISODE = 10  # Episodes differ more than datasets do. Degrees are 57 times radians.
Episodes = dict[str, Tensor]  # each one's rows


def blank_normalizers(caches: Sequence[Cache]) -> dict[str, Normalizer]:
    """Sizes and names, without statistics. In a blend, the fastest dataset decides how many actions a frame has."""
    blanks = {}
    for kind, first in caches[0].manifest.robot_columns.items():
        if not all(kind in cache.manifest.robot_columns for cache in caches):
            continue
        columns = [cache.manifest.robot_columns[kind] for cache in caches]
        blank = Normalizer.from_scale([1] * first.size, max(each.frame_skip for each in columns))
        blanks[kind] = replace(blank, names=next((tuple(each.names) for each in columns if each.names), None))
    return blanks


def with_normalizers(run: Run, caches: Sequence[Cache]) -> list[Cache]:
    """The caches, giving their numbers in the model's order. Modules that were trained before keep their units."""
    blanks = blank_normalizers(caches)
    if not blanks:
        if run.args.reset_action_embedder:
            raise InputError("--reset_action_embedder needs data with actions: pass --action_column, or drop the flag")
        return list(caches)
    folder, trained = trained_normalizers(run)
    for kind in blanks.keys() & trained.keys():
        if describe(trained[kind]) != describe(blanks[kind]):
            raise InputError(
                f"{folder} takes {describe(trained[kind])} as {kind}, and the data has {describe(blanks[kind])}:"
                " start a new run with --reset_action_embedder, which trains new action MLPs"
            )
        blanks[kind] = replace(blanks[kind], names=trained[kind].names or blanks[kind].names)

    ordered = []
    for cache in caches:
        orders = {kind: column_order(cache, kind, blank) for kind, blank in blanks.items()}
        ordered.append(replace(cache, column_order=orders))
    action_type = choose_action_type(run, caches, trained.get("actions"))
    spreading = TARGETS if repeats_all_actions(run.defaults_version) else action_type
    ordered = [with_spread_actions(cache, spreading, blanks["actions"]) for cache in ordered]

    is_as_before = run.checkpoint and not run.args.resume_with_changes
    checks_units = not (run.args.allow_other_units or is_as_before)
    normalizers = {
        kind: fit(kind, blank, ordered, trained.get(kind), folder, checks_units) for kind, blank in blanks.items()
    }
    normalizers["actions"] = replace(normalizers["actions"], type=action_type)
    if "successes" in normalizers and normalizers["successes"].high == (0,):
        logger.warning("No training episode succeeds by its success column, so the model cannot tell success")
        del normalizers["successes"]
    return [replace(cache, normalizers=normalizers) for cache in ordered]


def choose_action_type(run: Run, caches: Sequence[Cache], trained: Normalizer | None) -> str | None:
    """The typed one, the starting weights', or what the data shows."""
    if run.args.action_type or run.checkpoint:
        return run.args.action_type or (trained.type if trained else None)
    found = {cache.name: infer_action_type(cache) for cache in caches}
    if trained:
        found["the starting weights"] = trained.type
    types = set(found.values()) - {None}
    if len(types) > 1:
        described = "; ".join(f"{name} has {kind}" for name, kind in found.items() if kind)
        raise InputError(f"the actions differ in kind ({described}): convert them, or overrule that with --action_type")
    return next(iter(types), None)


def trained_normalizers(run: Run) -> tuple[Path | None, dict[str, Normalizer]]:
    """Those of the weights that the run starts from, with their folder."""
    if run.checkpoint:
        folders = [run.checkpoint]
    elif run.args.reset_action_embedder:
        folders = []
    else:
        folders = starting_folders(run)
    for folder in folders:
        if normalizers := TrainingInfo.read(folder).specs:
            return folder, normalizers
    return None, {}


def describe(normalizer: Normalizer) -> str:
    return f"{normalizer.frame_skip} x {normalizer.size} numbers a frame"


def column_order(cache: Cache, kind: str, model: Normalizer) -> np.ndarray:
    """The columns of a stored row that give the numbers in the model's order, and as many a frame as it takes."""
    stored = cache.manifest.robot_columns[kind]
    return model.columns_in(stored.names, stored.frame_skip, cache.name)


def fit(
    kind: str,
    blank: Normalizer,
    caches: Sequence[Cache],
    trained: Normalizer | None,
    folder: Path | None,
    checks_units: bool,
) -> Normalizer:
    """`trained` is the normalizer of the weights in `folder`."""
    datasets = {cache.name: rows_by_episode(cache, kind) for cache in caches}
    seen = torch.cat([rows for episodes in datasets.values() for rows in episodes.values()])
    has_units = kind in ("actions", "states")  # The rewards of a failure are far from those of a success.
    if has_units:
        compare_units(blank, datasets, checks_units)
    elif kind == "rewards" and not seen.std():
        logger.warning("The reward is the same in all the training clips, so nothing can be learnt of it")

    if trained:
        origin = f"as in {folder}"
        normalizer = trained
        if has_units and checks_units:
            trained.check_units(seen, "the data", f"the training of {folder}", is_whole=True)
        trained.warn_if_far(seen, "the data", f"the training of {folder}")
        if trained.low and trained.high:
            seen = torch.cat([seen, torch.tensor([trained.low, trained.high])])
    else:
        scale = caches[0].manifest.robot_columns[kind].scale
        origin = "by NVIDIA's scale" if scale else "by the training clips' statistics"
        normalizer = Normalizer.from_statistics(seen, scale=scale)
    logger.info(f"{kind.title()}: {describe(blank)}, normalized {origin}")
    return replace(normalizer, frame_skip=blank.frame_skip, names=blank.names).with_range(seen)


def rows_by_episode(cache: Cache, kind: str) -> Episodes:
    windows = defaultdict(list)
    names = episode_ids(cache.rows.with_format("arrow")[:])
    for position in np.linspace(0, len(cache.rows) - 1, min(MOST_CLIPS, len(cache.rows))).round():
        row = cache.rows[int(position)]
        windows[names[int(position)]].append(cache.read(row["extra_file"])[kind])
    size = cache.manifest.robot_columns[kind].size
    return {episode: torch.cat(each).view(-1, size) for episode, each in windows.items()}


def compare_units(blank: Normalizer, datasets: dict[str, Episodes], refuses: bool) -> None:
    """Between any two datasets, and between one episode and most of its dataset's."""
    whole = {name: torch.cat(list(episodes.values())) for name, episodes in datasets.items()}
    for one, other in itertools.permutations(whole, 2):
        reference = blank.with_range(whole[other])
        if refuses:
            reference.check_units(whole[one], one, other)
        reference.warn_if_far(whole[one], one, other)
    for name, episodes in datasets.items():
        lows = torch.stack([rows.amin(0) for rows in episodes.values()])
        highs = torch.stack([rows.amax(0) for rows in episodes.values()])
        low = lows.quantile(0.3, 0, interpolation="nearest")
        high = highs.quantile(0.7, 0, interpolation="nearest")
        usual = blank.with_range(torch.stack([low, high.where(high > low, torch.inf)]))  # A joint may mostly rest.
        for episode, rows in episodes.items():
            if usual.warn_if_far(rows, f"{episode} of {name}", "most episodes", FAR_EPISODE):
                break
