"""The held-out episodes on which several world models are compared, from a raw dataset or from a cache."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from glob import escape
from pathlib import Path

import datasets
from diffusers import AutoencoderKLWan

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.held_out import split_hash
from cosmos25.data.migrations_to_merge import episode_id_from_source as episode_id
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.errors import InputError
from cosmos25.evaluation.episodes import CachedEpisode, episodes_in
from cosmos25.generation import plans
from cosmos25.model.files import read_json

logger = logging.getLogger(__name__)


class Replays:
    """Every model starts from the same frame, and gets as many of those before it as it can use."""

    def __init__(
        self, dataset: str, infos: Sequence[TrainingInfo], count: int | None, horizon: int, any_episode: bool
    ) -> None:
        self.info = info = infos[0]
        if len({(each.height, each.width, each.fps, each.tiles) for each in infos}) > 1:
            raise InputError(
                "these models differ in size, frame rate or cameras, so their errors do not compare: take one kind"
            )
        self.given = max(max(each.contexts, default=1) for each in infos)
        self.horizon = horizon
        self.samples, self.episodes = [], []
        if (manifest_file := Path(dataset, "manifest.json")).is_file() and Path(dataset, "index").is_dir():
            self.manifest = read_json(manifest_file)
            self.episodes = self._episodes_in_cache(Path(dataset))
        else:
            options = plans.with_cameras(plans.dataset_as_trained(dataset, info, with_extras=True), info)
            self.samples = read_dataset(options).samples

        splitting = [] if any_episode else [each for each in infos if each.held_out is not None]
        if len(splitting) < len(infos):
            logger.warning("Some of these episodes may have been trained on, which would flatter a model")
        sources = [each.source for each in self.samples] + [each.source for each in self.episodes]
        groups = sorted(set(map(episode_id, sources)), key=split_hash)
        self.groups = [group for group in groups if all(plans.is_held_out(group, each) for each in splitting)][:count]
        if not self.groups:
            raise InputError(
                f"{dataset} has no episode that all these models held out: train with --eval_fraction, or name a"
                " --dataset_name that they have not seen, with --any_episode"
            )
        self.samples, self.episodes = self._chosen(self.samples), self._chosen(self.episodes)
        self.captions = [each.captions[0] for each in self.samples]
        self.captions += [each.windows[0]["caption"] for each in self.episodes]
        logger.info(f"Replaying {len(self.groups)} of the {len(groups)} episodes of {dataset}")

    def _episodes_in_cache(self, folder: Path) -> list[CachedEpisode]:
        files = [escape(str(folder.absolute() / file)) for file in self.manifest["index"].values()]
        rows = datasets.load_dataset("parquet", data_files=files, split="train")
        ours = rows[0]["height"], rows[0]["width"], self.manifest["fps"]
        if ours != (self.info.height, self.info.width, self.info.fps) or self.info.specs.keys() - self.manifest.keys():
            raise InputError(
                f"the cache {folder} was not made as these models' was: pass the raw dataset as --dataset_name"
            )
        windows = math.ceil((self.given - 1 + self.horizon) / (rows[0]["num_frames"] - 1))
        return list(itertools.chain(*episodes_in(folder, Manifest.load(folder), rows, windows)))

    def plans(self, info: TrainingInfo, vae: AutoencoderKLWan) -> Iterator[tuple[plans.Plan, bool]]:
        """Each with whether its truth is the video's own. One at a time, since there may be thousands."""
        frames, first = self.given + self.horizon, self.given - 1
        for sample in self.samples:
            yield plans.plan_from_sample(sample, info, frames, self.given), True
        for episode in self.episodes:
            video, is_exact = episode.frames(vae)
            numbers: dict = {}
            for kind, rows in episode.numbers(first).items():
                if spec := info.specs.get(kind):
                    names, size = self.manifest[kind].get("names"), self.manifest[kind]["size"]
                    numbers[kind] = plans.rows_by_frame(rows.reshape(-1, size), names, spec, episode.source)
            numbers["actions"] = numbers["actions"][: self.horizon]
            truth, caption = video[first:frames], episode.windows[0]["caption"]
            plan = plans.Plan(episode.source, truth[0], caption=caption, truth=truth, history=video[:first], **numbers)
            yield plan, is_exact

    def _chosen(self, episodes: Iterable) -> list:
        places = {group: place for place, group in enumerate(self.groups)}
        chosen = (each for each in episodes if episode_id(each.source) in places)
        return sorted(chosen, key=lambda each: places[episode_id(each.source)])
