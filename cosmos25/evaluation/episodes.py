"""Piece episodes together from the windows of a cache."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.ground_truth import read_truth, truth_file
from cosmos25.data.cache.index import episode_ids
from cosmos25.data.cache.reader import Cache, Row
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.trajectory import EpisodeId, Trajectory


@dataclass(frozen=True, eq=False)
class CachedEpisode:
    """An episode as one camera saw it, or several in tiles."""

    id: EpisodeId
    cache: Cache  # which gives a robot's numbers in the model's order
    windows: list[Row]  # Each begins on the frame that the one before ends on.

    @property
    def source(self) -> str:
        return self.windows[0]["source"]

    @property
    def caption(self) -> str:
        return self.windows[0]["caption"]

    @property
    def window_frames(self) -> int:
        return self.windows[0]["num_frames"]

    def trajectory(
        self, info: TrainingInfo, autoencoder: Autoencoder, num_given: int, horizon: int | None = None
    ) -> Trajectory:
        """Where the cache does not have the true frames, its latents are decoded."""
        clips = [read_truth(self.cache.folder, window) for window in self.windows]
        true_clips = [clip for clip in clips if clip is not None]
        is_exact = len(true_clips) == len(clips)
        frames = _join(true_clips if is_exact else self._decode(autoencoder), overlap=1)
        if horizon:
            frames = frames[: num_given + horizon]

        files = [self.cache.read(window["extra_file"]) for window in self.windows] if info.specs else []
        numbers = {}
        for kind in [kind for kind in info.specs if kind in files[0]]:
            overlap = 1 if kind == "states" else 0  # Neighbouring windows share a frame, and so its state.
            rows = _join([file[kind].numpy() for file in files], overlap)
            numbers[kind] = rows[: len(frames) - 1 + overlap]
        return Trajectory(
            self.id,
            self.source,
            self.caption,
            frames,
            num_given,
            actions=numbers.get("actions"),
            states=numbers.get("states"),
            rewards=numbers.get("rewards"),
            successes=numbers.get("successes"),
            is_exact=is_exact,
        )

    def _decode(self, autoencoder: Autoencoder) -> list[np.ndarray]:
        clips = []
        for window in self.windows:
            latents = self.cache.read(window["latent_file"])["latents"]
            clips.append(autoencoder.decode(latents[None].float())[0])
        return clips


def _join(parts: list[np.ndarray], overlap: int) -> np.ndarray:
    first, *others = parts
    return np.concatenate([first, *(part[overlap:] for part in others)])


def episodes_in(cache: Cache, split: str, rows: Dataset, max_windows: int) -> Iterator[list[CachedEpisode]]:
    """Each episode's cameras, in the order in which episodes are held out and preprocessing keeps true frames."""
    positions: dict[str, list[int]] = defaultdict(list)
    for position, source in enumerate(rows["source"]):
        positions[source].append(position)
    sources: dict[EpisodeId, list[str]] = defaultdict(list)
    names = episode_ids(rows.with_format("arrow")[:])
    for source, (first, *_) in positions.items():
        key = rows[first].get("episode_key")
        sources[EpisodeId(cache.name, split, names[first], cache.manifest.dataset_key, key)].append(source)
    if not cache.manifest.actions or cache.manifest.aligned:  # Aligned extras are cached only for their own window.
        max_windows = 1

    for episode_id in sorted(sources, key=lambda episode_id: episode_id.split_hash):
        views = []
        for source in sources[episode_id]:
            windows = _chain(cache, [rows[position] for position in positions[source]])
            views.append(CachedEpisode(episode_id, cache, windows[:max_windows]))
        yield views


def _chain(cache: Cache, windows: list[Row]) -> list[Row]:
    """Those that follow on from each other, from the first that has its true frames."""
    with_truth = (window for window in windows if (cache.folder / truth_file(window["latent_file"])).is_file())
    chain = [next(with_truth, windows[0])]
    seconds = (chain[0]["num_frames"] - 1) / cache.manifest.fps
    for window in windows:
        if math.isclose(window["start_seconds"] - chain[-1]["start_seconds"], seconds, abs_tol=1e-3):
            chain.append(window)
    return chain
