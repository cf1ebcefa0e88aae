"""Predict held-out videos from their first frames, and compare the prediction with what really followed."""

import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.data.cache.ground_truth import CHAINED_WINDOWS
from cosmos25.data.cache.reader import Cache
from cosmos25.evaluation.episodes import CachedEpisode, episode_name, episodes_in
from cosmos25.evaluation.history import Video
from cosmos25.evaluation.renderer import Renderer
from cosmos25.evaluation.scores import MARGIN, Scores, average, score_frames, score_outcomes
from cosmos25.evaluation.verdicts import on_predictions
from cosmos25.generation.extras import Extras
from cosmos25.generation.rollout import Prediction, Rollout, round_trip
from cosmos25.generation.video_folder import slug_of
from cosmos25.ranks import gathered, on_main
from cosmos25.storage.outputs import write_file
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)


def choose_episodes(caches: Sequence[Cache], count: int, longer_than: int) -> list[tuple[Cache, CachedEpisode]]:
    """From each dataset in turn, with all their cameras."""
    queues = []
    for cache in filter(lambda cache: cache.held_out, caches):
        episodes = episodes_in(cache.folder, cache.manifest, cache.held_out, CHAINED_WINDOWS)
        long_enough = (views for views in episodes if views[0].windows[0]["num_frames"] > longer_than)
        queues.append([[(cache, view) for view in views] for views in itertools.islice(long_enough, count)])
    in_turn = list(filter(None, itertools.chain(*itertools.zip_longest(*queues))))
    return list(itertools.chain(*in_turn[:count]))


class Rollouts:
    def __init__(self, renderer: Renderer, caches: Sequence[Cache], count: int) -> None:
        self.renderer, self.args, self.info = renderer, renderer.args, renderer.info
        # A world model gets its whole context, as it does in all but the first chunk of an episode.
        self.given = (max if self.info.actions else min)(self.info.contexts or [1])
        self.episodes = choose_episodes(caches, count, self.given)
        self.names = [episode_name(episode.source) for _, episode in self.episodes]
        self.files: list[str] = []
        for stem in (f"episode-{slug_of(name)}" for name in self.names):  # Cameras and datasets may share a name.
            alike = sum(file.startswith((f"{stem}.", f"{stem}_")) for file in self.files)
            self.files.append(f"{stem}_{alike + 1}.mp4" if alike else f"{stem}.mp4")
        self.captions = [episode.windows[0]["caption"] for _, episode in self.episodes]
        on_main(renderer.guardrail.check_prompts, list(filter(None, self.captions)))

    def is_made(self, step: int) -> bool:
        return self._path(step, "rollouts.json").exists()

    def make(self, step: int, transformer: CosmosTransformer3DModel) -> None:
        scores, vae, first = [], self.renderer.pipeline.vae, self.given - 1

        def make_one(number: int, counts: bool) -> None:
            cache, episode = self.episodes[number]
            truth, is_exact = episode.frames(vae)
            numbers = episode.numbers(first)
            prediction = self._predict(cache, episode, truth[: self.given], numbers.get("states"))
            predicted = np.concatenate([truth[: self.given], prediction.frames[0]])
            truth = truth[: len(predicted)]
            if not counts:
                return
            ceiling = round_trip(vae, truth[None], episode.windows[0]["num_frames"])[0, first:] if is_exact else None
            of_frames = score_frames(predicted[first:], truth[first:], self.info, episode.source, ceiling)
            scores.append(pd.concat([of_frames, score_outcomes(prediction.outcomes[0], numbers, self.info)], axis=1))
            if (shown := self.renderer.guardrail.check_video(np.concatenate([truth, predicted], axis=2))) is None:
                logger.error(f"Step {step}: the safety checker blocked the prediction of episode {self.names[number]}")
            else:
                write_mp4(self._path(step, self.files[number]), shown, cache.manifest.fps)

        lengths = [len(episode.windows) for _, episode in self.episodes]
        groups = [[n for n, length in enumerate(lengths) if length == alike] for alike in sorted(set(lengths))]
        self.renderer.share_out(step, transformer, groups, make_one, self.captions)
        if (everyone := gathered(scores)) and self.renderer.accelerator.is_main_process:
            write_file(self._path(step, "rollouts.json"), json.dumps(average(everyone), indent=2).encode())
            logger.info(f"Step {step}: {next(on_predictions(self.scores(step))).sentence}")

    def _predict(
        self, cache: Cache, episode: CachedEpisode, first_frames: np.ndarray, states: np.ndarray | None
    ) -> Prediction:
        windows, pipeline = episode.windows, self.renderer.pipeline
        text = cache.read(windows[0]["text_files"][0])["text"][None]
        rollout = Rollout(
            pipeline.transformer,
            pipeline.vae,
            pipeline.scheduler,
            text,
            windows[0]["num_frames"],
            self.args.num_inference_steps,
            self.args.conditional_frame_timestep,
            self.args.guidance_scale,
            negative_text=cache.null_text.to(text.dtype).expand_as(text),  # which needs no text encoder
            contexts=self.info.contexts or [1],
        )
        extras = [cache.read_extra(row) for row in windows]
        actions = None
        if cache.normalizers:
            actions = torch.cat([extra.pop("actions") for extra in extras])[None, len(first_frames) - 1 :]
        state = torch.from_numpy(states[:1]) if self.info.states and states is not None else None
        return rollout.advance(rollout.begin([first_frames], 0, [Extras(extras[0])], state), actions)

    def at(self, step: int) -> list[Video]:
        videos = (
            Video(Path(file).stem, f"Episode {name}: {caption}", self._path(step, file), has_truth_beside_it=True)
            for name, file, caption in zip(self.names, self.files, self.captions, strict=True)
        )
        return [video for video in videos if video.path.exists()]

    def scores(self, step: int) -> Scores:
        return json.loads(self._path(step, "rollouts.json").read_bytes()) if self.is_made(step) else {}

    def mean_scores(self, step: int) -> dict[str, float]:
        scores = {name: each for name, each in self.scores(step).items() if not name.endswith((MARGIN, "episodes"))}
        return {f"rollout/{name}": float(np.mean(each)) for name, each in scores.items()}

    def _path(self, step: int, name: str) -> Path:
        return self.renderer.folder / f"step-{step}" / name
