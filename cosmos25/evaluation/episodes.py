"""Piece held-out episodes together from the windows of a cache."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file

from cosmos25.data.cache.ground_truth import read_truth, truth_file
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.reader import Row
from cosmos25.data.held_out import split_hash
from cosmos25.data.migrations_to_merge import episode_id_from_source as episode_id
from cosmos25.generation.rollout import decode_latents


class CachedEpisode(NamedTuple):
    folder: Path
    windows: list[Row]  # each begins on the frame that the one before ends on

    @property
    def source(self) -> str:
        return self.windows[0]["source"]

    def frames(self, vae: AutoencoderKLWan) -> tuple[np.ndarray, bool]:
        """The frames, and whether they are the video's own. Where the cache has none, its latents are decoded."""
        stored = [read_truth(self.folder, row) for row in self.windows]
        chunks = [chunk for chunk in stored if chunk is not None]
        is_exact = len(chunks) == len(stored)
        if not is_exact:
            latents = (load_file(self.folder / row["latent_file"])["latents"] for row in self.windows)
            chunks = [decode_latents(vae, each[None].float())[0] for each in latents]
        return np.concatenate([chunks[0], *(chunk[1:] for chunk in chunks[1:])]), is_exact

    def numbers(self, first_frame: int) -> dict[str, np.ndarray]:
        """The raw actions, states and rewards that it has, from that frame on."""
        files = [load_file(self.folder / row["extra_file"]) for row in self.windows if row.get("extra_file")]
        numbers = {}
        for kind in files[0].keys() & {"actions", "states", "rewards"} if files else ():
            shared = int(kind == "states")  # Neighbouring windows share a frame, and so its state.
            parts = [files[0][kind], *(file[kind][shared:] for file in files[1:])]
            numbers[kind] = np.concatenate(parts)[first_frame:]
        return numbers


def episodes_in(folder: Path, manifest: Manifest, rows: Dataset, most_windows: int) -> Iterator[list[CachedEpisode]]:
    """Each episode's cameras, in the order in which episodes are held out and preprocessing keeps true frames."""
    positions: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, source in enumerate(rows["source"]):
        positions[episode_id(source)][source].append(position)
    if not manifest.actions or manifest.aligned:  # Aligned extras are cached only for their own window.
        most_windows = 1

    def chain(view: list[Row]) -> CachedEpisode:
        first = next((row for row in view if (folder / truth_file(row["latent_file"])).is_file()), view[0])
        windows, seconds = [first], (first["num_frames"] - 1) / manifest.fps
        for row in view:
            if math.isclose(row["start_seconds"] - windows[-1]["start_seconds"], seconds, abs_tol=1e-3):
                windows.append(row)
        return CachedEpisode(folder, windows[:most_windows])

    for group in sorted(positions, key=split_hash):
        yield [chain([rows[position] for position in view]) for view in positions[group].values()]


def episode_name(source: str) -> str:
    """As --episode takes it: the dataset's own number, or the name of the file."""
    name = PurePosixPath(episode_id(source)).stem.removeprefix("episode_")
    return str(int(name)) if name.isdecimal() else name
