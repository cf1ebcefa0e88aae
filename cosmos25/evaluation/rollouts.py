"""Predict held-out videos from their first frame, and compare the prediction with what really followed."""

import itertools
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from diffusers import CosmosTransformer3DModel

from cosmos25.data.cache.held_out import group_of, place_of
from cosmos25.data.cache.truth import read_truth, truth_file
from cosmos25.evaluation.history import Video
from cosmos25.evaluation.renderer import Renderer
from cosmos25.generation.extras import Extras
from cosmos25.generation.fidelity import psnr, ssim
from cosmos25.generation.rollout import Rollout, decode_latents, round_trip
from cosmos25.ranks import on_main
from cosmos25.storage.outputs import write_file
from cosmos25.storage.video_writer import write_mp4
from cosmos25.trainer_types import Cache, Line, Row

logger = logging.getLogger(__name__)
MOST_CHUNKS = 3
MEASURES = {"psnr": psnr, "ssim": ssim}
Scores = dict[str, list[float]]  # "psnr", "psnr_floor", "psnr_ceiling" and so for SSIM, for each frame ahead


class Episode(NamedTuple):
    cache: Cache
    windows: list[Row]  # each begins on the frame that the one before ends on


def choose_episodes(caches: Sequence[Cache], count: int, longer_than: int) -> list[Episode]:
    """From each dataset in turn, in the order in which preprocessing keeps true frames."""
    queues = [
        list(itertools.islice(episodes_of(cache, longer_than), count)) for cache in caches if cache.held_out is not None
    ]
    return list(filter(None, itertools.chain(*itertools.zip_longest(*queues))))[:count]


def episodes_of(cache: Cache, longer_than: int) -> Iterator[Episode]:
    held_out: Dataset = cache.held_out
    positions = defaultdict(list)
    for position, source in enumerate(held_out["source"]):
        positions[group_of(source)].append(position)
    for group in sorted(positions, key=place_of):
        rows = [held_out[position] for position in positions[group]]
        first, *others = [row for row in rows if (cache.folder / truth_file(row["latent_file"])).is_file()] or rows
        windows, chunk_seconds = [first], (first["num_frames"] - 1) / cache.manifest["fps"]
        for row in others if "actions" in cache.manifest else ():
            follows = math.isclose(row["start_seconds"] - windows[-1]["start_seconds"], chunk_seconds, abs_tol=1e-3)
            if row["source"] == first["source"] and follows and len(windows) < MOST_CHUNKS:
                windows.append(row)
        if first["num_frames"] > longer_than:
            yield Episode(cache, windows)


class Rollouts:
    def __init__(self, renderer: Renderer, episodes: list[Episode]) -> None:
        self.renderer, self.settings, self.episodes = renderer, renderer.settings, episodes
        self.captions = [episode.windows[0]["caption"] for episode in episodes]
        on_main(renderer.guardrail.check_prompts, list(filter(None, self.captions)))

    def is_made(self, step: int) -> bool:
        return self._path(step, "rollouts.json").exists()

    def make(self, step: int, transformer: CosmosTransformer3DModel) -> None:
        scores = []

        def make_one(number: int, counts: bool) -> None:
            truth, is_exact = self._truth(self.episodes[number])
            given = (self.renderer.info.contexts or [1])[0]
            predicted = self._predict(self.episodes[number], truth[:given])
            truth = truth[: len(predicted)]
            if not counts:
                return
            compared = {"": predicted, "_floor": truth[given - 1 : given]}
            if is_exact:
                chunk = self.episodes[number].windows[0]["num_frames"]
                compared["_ceiling"] = round_trip(self.renderer.pipeline.vae, truth[None], chunk)[0]
            pairs = itertools.product(MEASURES.items(), compared.items())
            scores.append({name + kind: measure(x, truth)[given:].tolist() for (name, measure), (kind, x) in pairs})
            if (shown := self.renderer.guardrail.check_video(np.concatenate([truth, predicted], axis=2))) is None:
                logger.error(f"Step {step}: the safety checker blocked the prediction of {self.captions[number]!r}")
            else:
                write_mp4(self._path(step, f"episode-{number}.mp4"), shown, self.episodes[number].cache.manifest["fps"])

        lengths = [len(episode.windows) for episode in self.episodes]
        groups = [[n for n, length in enumerate(lengths) if length == alike] for alike in sorted(set(lengths))]
        self.renderer.share_out(step, transformer, groups, make_one, self.captions)
        if (everyone := gather_object(scores)) and self.renderer.accelerator.is_main_process:
            write_file(self._path(step, "rollouts.json"), json.dumps(average(everyone), indent=2).encode())
            logger.info(f"Step {step}: {verdict(self.scores(step))}")

    def _truth(self, episode: Episode) -> tuple[np.ndarray, bool]:
        """The frames, and whether they are the video's own. Where the cache has none, its latents are decoded."""
        stored = [read_truth(episode.cache.folder, row) for row in episode.windows]
        chunks = [chunk for chunk in stored if chunk is not None]
        is_exact = len(chunks) == len(stored)
        if not is_exact:
            latents = (episode.cache.read(row["latent_file"])["latents"][None].float() for row in episode.windows)
            chunks = [decode_latents(self.renderer.pipeline.vae, each)[0] for each in latents]
        return np.concatenate([chunks[0], *(chunk[1:] for chunk in chunks[1:])]), is_exact

    def _predict(self, episode: Episode, first_frames: np.ndarray) -> np.ndarray:
        cache, windows, pipeline = *episode, self.renderer.pipeline
        text = cache.read(windows[0]["text_files"][0])["text"][None]
        info = self.renderer.info
        rollout = Rollout(
            pipeline.transformer,
            pipeline.vae,
            pipeline.scheduler,
            text,
            windows[0]["num_frames"],
            self.settings.num_inference_steps,
            self.settings.conditional_frame_timestep,
            self.settings.guidance_scale,
            negative_text=cache.null_text.to(text.dtype).expand_as(text),  # which needs no text encoder
            contexts=info.contexts or [1],
        )
        extras = [cache.read_extra(row) for row in windows]
        actions = None
        if cache.actions:
            actions = torch.cat([extra.pop("actions") for extra in extras])[None, len(first_frames) - 1 :]
            if cache.manifest.get("aligned"):  # The cache has them only for its own windows.
                actions = actions[:, : rollout.chunk_frames]
        frames = rollout.advance(rollout.begin([first_frames], 0, [Extras(extras[0])]), actions).frames
        return np.concatenate([first_frames, frames[0]])

    def at(self, step: int) -> list[Video]:
        paths = [self._path(step, f"episode-{number}.mp4") for number in range(len(self.episodes))]
        found = ((path, caption) for path, caption in zip(paths, self.captions, strict=True) if path.exists())
        return [Video(path.stem, caption, path, has_truth_beside_it=True) for path, caption in found]

    def scores(self, step: int) -> Scores:
        return json.loads(self._path(step, "rollouts.json").read_bytes()) if self.is_made(step) else {}

    def line(self, step: int) -> Line:
        return {"step": step} | {f"rollout/{name}": float(np.mean(each)) for name, each in self.scores(step).items()}

    def _path(self, step: int, name: str) -> Path:
        return self.renderer.folder / f"step-{step}" / name


def average(episodes: list[Scores]) -> Scores:
    """For each frame ahead, over the episodes that last so long. A ceiling counts only if all of them have one."""
    names = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    by_frame = {name: itertools.zip_longest(*(each[name] for each in episodes), fillvalue=np.nan) for name in names}
    return {name: np.nanmean(list(frames), axis=1).tolist() for name, frames in by_frame.items()}


def verdict(scores: Scores) -> str:
    def mean(kind: str) -> str:
        return f"{np.mean(scores['psnr' + kind]):.1f} dB PSNR and {np.mean(scores['ssim' + kind]):.3f} SSIM"

    found = f"Over {len(scores['psnr'])} frames ahead, predictions average {mean('')}."
    floor = f"Repeating the first frame gives {mean('_floor')}"
    if "psnr_ceiling" not in scores:
        return f"{found} {floor}. The cache lacks these true frames, so the truth is its decoded latents."
    return f"{found} {floor}, and the VAE's round trip {mean('_ceiling')}."
