"""The held-out episodes on which several world models are compared, from a raw dataset or from a cache."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from glob import escape
from pathlib import Path

import datasets

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.ground_truth import CHAINED_WINDOWS
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.reader import Cache, Row
from cosmos25.data.cache_marks import MANIFEST
from cosmos25.errors import InputError
from cosmos25.evaluation.episodes import CachedEpisode, episodes_in
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.recordings import RawDataset, RawEpisode
from cosmos25.generation.trajectory import EpisodeId, Trajectory
from cosmos25.model.actions import Normalizer

logger = logging.getLogger(__name__)
StoredEpisode = RawEpisode | CachedEpisode


class ReplaySet:
    """Every model starts from the same frame, and gets as many of those before it as it can use."""

    def __init__(
        self, dataset: str, infos: Sequence[TrainingInfo], count: int | None, horizon: int | None, any_episode: bool
    ) -> None:
        """A `count` of None takes all."""
        if len({(info.height, info.width, info.fps, info.tiles) for info in infos}) > 1:
            raise InputError(
                "these --weights differ in size, frame rate or cameras, so their errors do not compare: take one kind"
            )
        self._num_given = max(max(info.contexts, default=1) for info in infos)
        in_validation = CHAINED_WINDOWS * (max(info.shape["num_frames"] for info in infos) - 1) + 1 - self._num_given
        self._horizon = horizon or in_validation
        stored: Sequence[StoredEpisode]
        if Path(dataset, MANIFEST).is_file() and Path(dataset, "index").is_dir():
            stored = _read_cache(dataset, infos, self._num_given + self._horizon)
        else:
            stored = RawDataset(dataset, infos[0], with_extras=True).recordings()
            if any_episode or infos[0].held_out is None:
                stored = [episode for episode in stored if episode.can_start(infos[0])]

        stored = sorted(stored, key=lambda episode: episode.id.split_hash)
        all_ids = list(dict.fromkeys(episode.id for episode in stored))
        chosen_ids = set(_fair_episodes(all_ids, infos, any_episode)[:count])
        if not chosen_ids:
            raise InputError(
                f"{dataset} has no episode that all these models held out: train with --eval_fraction, or name a"
                " --dataset_name that they have not seen, with --any_episode"
            )
        self._episodes = [episode for episode in stored if episode.id in chosen_ids]
        logger.info(f"Replaying {len(chosen_ids)} of the {len(all_ids)} episodes of {dataset}")

    @property
    def captions(self) -> list[str]:
        return [episode.caption for episode in self._episodes if episode.caption is not None]

    def trajectories(self, info: TrainingInfo, autoencoder: Autoencoder) -> Iterator[Trajectory]:
        """One at a time, since there may be thousands."""
        for episode in self._episodes:
            if isinstance(episode, CachedEpisode):
                ordered = replace(episode, cache=_in_order_of(info, episode.cache))
                yield ordered.trajectory(info, autoencoder, self._num_given, self._horizon)
            else:
                yield episode.trajectory(info, self._num_given, self._horizon)


def _fair_episodes(ids: list[EpisodeId], infos: Sequence[TrainingInfo], any_episode: bool) -> list[EpisodeId]:
    """Those that all models held out. Weights that record nothing of it rule none out."""
    if not any_episode:
        ids = [each for each in ids if all(info.held_out is None or each.is_fair_test(info) for info in infos)]
    answers = {each.is_held_out(info) for each in ids for info in infos}
    if False in answers:
        logger.warning("A model was trained on some of these episodes, which flatters it")
    elif None in answers:
        logger.warning("It is unknown whether a model was trained on these episodes, which would flatter it")
    return ids


def _read_cache(name: str, infos: Sequence[TrainingInfo], num_frames: int) -> list[CachedEpisode]:
    folder = Path(name)
    manifest = Manifest.load(folder)
    episodes = []
    for split, index_file in manifest.index.items():
        rows = datasets.load_dataset("parquet", data_files=escape(str(folder.absolute() / index_file)), split="train")
        if not all(_suits(manifest, rows[0], info) for info in infos):
            raise InputError(
                f"the cache {folder} was not made as these models' was: pass the raw dataset as --dataset_name"
            )
        cache = Cache(name, folder, manifest, rows, held_out=None)
        max_windows = math.ceil((num_frames - 1) / (rows[0]["num_frames"] - 1))
        for views in episodes_in(cache, split, rows, max_windows):
            episodes += views
    return episodes


def _needed(info: TrainingInfo) -> dict[str, Normalizer]:
    return {kind: spec for kind, spec in info.specs.items() if kind != "successes"}


def _suits(manifest: Manifest, row: Row, info: TrainingInfo) -> bool:
    stored = {kind: (columns.size, columns.frame_skip) for kind, columns in manifest.robot_columns.items()}
    has_numbers = all(stored.get(kind) == (spec.size, spec.frame_skip) for kind, spec in _needed(info).items())
    return has_numbers and (row["height"], row["width"], manifest.fps) == (info.height, info.width, info.fps)


def _in_order_of(info: TrainingInfo, cache: Cache) -> Cache:
    orders = {}
    for kind, spec in _needed(info).items():
        stored = cache.manifest.robot_columns[kind]
        orders[kind] = spec.columns_in(stored.names, stored.frame_skip, cache.name)
    return replace(cache, column_order=orders)
