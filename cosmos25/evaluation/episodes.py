"""Piece episodes together from the windows of a cache."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from datasets import Dataset
from safetensors.torch import load_file

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.truth import read_truth, truth_file
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.trajectory import EpisodeId, Trajectory
from cosmos25.model.actions import Normalizer


class Window(TypedDict):
    """A row of a cache's index, as far as it matters here."""

    source: str
    caption: str
    start_seconds: float
    num_frames: int
    latent_file: str
    text_files: list[str]
    extra_file: str


class StoredNumbers(NamedTuple):
    """How a cache holds its actions, its states or its rewards."""

    names: list[str] | None
    frame_skip: int


@dataclass(frozen=True)
class CacheLayout:
    """All that replays need to know of a cache's manifest."""

    name: str
    folder: Path
    fps: float
    numbers: dict[str, StoredNumbers]  # by the kinds of `TrainingInfo.specs`
    has_aligned_extras: bool

    @classmethod
    def from_manifest(cls, name: str, folder: Path, manifest: Mapping) -> "CacheLayout":
        kinds = [kind for kind in ("actions", "states", "rewards") if kind in manifest]
        numbers = {kind: StoredNumbers(manifest[kind].get("names"), manifest[kind]["frame_skip"]) for kind in kinds}
        return cls(name, folder, manifest["fps"], numbers, bool(manifest.get("aligned")))


@dataclass(frozen=True, eq=False)
class CachedEpisode:
    """An episode as one camera saw it, or several in tiles."""

    id: EpisodeId
    cache: CacheLayout
    windows: list[Window]  # Each begins on the frame that the one before ends on.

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

        numbers = {}
        for kind, spec in info.specs.items():
            overlap = 1 if kind == "states" else 0  # Neighbouring windows share a frame, and so its state.
            numbers[kind] = _join(self._read_numbers(kind, spec), overlap)[: len(frames) - 1 + overlap]
        return Trajectory(
            self.id,
            self.source,
            self.caption,
            frames,
            num_given,
            actions=numbers.get("actions"),
            states=numbers.get("states"),
            rewards=numbers.get("rewards"),
            is_exact=is_exact,
        )

    def _decode(self, autoencoder: Autoencoder) -> list[np.ndarray]:
        clips = []
        for window in self.windows:
            latents = load_file(self.cache.folder / window["latent_file"])["latents"]
            clips.append(autoencoder.decode(latents[None].float())[0])
        return clips

    def _read_numbers(self, kind: str, spec: Normalizer) -> list[np.ndarray]:
        names, frame_skip = self.cache.numbers[kind]
        columns = spec.columns_in(names, frame_skip, self.cache.name)
        files = [load_file(self.cache.folder / window["extra_file"]) for window in self.windows]
        return [file[kind].numpy()[:, columns] for file in files]


def _join(parts: list[np.ndarray], overlap: int) -> np.ndarray:
    first, *others = parts
    return np.concatenate([first, *(part[overlap:] for part in others)])


def episodes_in(cache: CacheLayout, split: str, rows: Dataset, max_windows: int) -> Iterator[list[CachedEpisode]]:
    """Each episode's cameras, in the order in which episodes are held out and preprocessing keeps true frames."""
    positions: dict[str, list[int]] = defaultdict(list)
    for position, source in enumerate(rows["source"]):
        positions[source].append(position)
    sources: dict[EpisodeId, list[str]] = defaultdict(list)
    for source in positions:
        sources[EpisodeId.of(cache.name, split, source)].append(source)
    if "actions" not in cache.numbers or cache.has_aligned_extras:  # Those are cached only for their own window.
        max_windows = 1

    for episode_id in sorted(sources, key=lambda episode_id: episode_id.split_hash):
        views = []
        for source in sources[episode_id]:
            windows = _chain(cache, [rows[position] for position in positions[source]])
            views.append(CachedEpisode(episode_id, cache, windows[:max_windows]))
        yield views


def _chain(cache: CacheLayout, windows: list[Window]) -> list[Window]:
    """Those that follow on from each other, from the first that has its true frames."""
    with_truth = (window for window in windows if (cache.folder / truth_file(window["latent_file"])).is_file())
    chain = [next(with_truth, windows[0])]
    seconds = (chain[0]["num_frames"] - 1) / cache.fps
    for window in windows:
        if math.isclose(window["start_seconds"] - chain[-1]["start_seconds"], seconds, abs_tol=1e-3):
            chain.append(window)
    return chain
