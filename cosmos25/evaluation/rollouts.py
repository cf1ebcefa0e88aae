"""Replay held-out episodes during a run, and compare each prediction with what really followed."""

import itertools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from diffusers import CosmosTransformer3DModel

from cosmos25.data.cache.ground_truth import CHAINED_WINDOWS
from cosmos25.data.cache.reader import Cache
from cosmos25.evaluation.episodes import CachedEpisode, episodes_in
from cosmos25.evaluation.sampling import ValidationSampler
from cosmos25.evaluation.scores import LEADS, Scores, average, score_replay, vae_ceiling
from cosmos25.evaluation.shared_videos import shared_path
from cosmos25.evaluation.verdicts import on_predictions
from cosmos25.generation.extras import Extras
from cosmos25.generation.guardrail import BlockedError
from cosmos25.generation.replay import Replay, replay
from cosmos25.generation.rollout_state import PromptFeatures
from cosmos25.generation.sampler import Sampler, SamplingOptions
from cosmos25.generation.video_folder import slug_of
from cosmos25.ranks import gathered, on_main
from cosmos25.records.history import Video
from cosmos25.storage.outputs import write_file
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)
SCORES_FILE = "rollouts.json"


class Rollouts:
    def __init__(self, validation: ValidationSampler, caches: Sequence[Cache], count: int) -> None:
        self._validation = validation
        self._info = validation.info
        self._contexts = tuple(self._info.contexts or [1])
        # A world model gets its whole context, as it does in all but the first chunk of an episode.
        self._num_given = self._contexts[-1] if self._info.actions else self._contexts[0]
        self._episodes = _choose_episodes(caches, count, self._num_given)
        self.files = _file_names(self._episodes)
        on_main(validation.guardrail.check_prompts, [each.caption for each in self._episodes if each.caption])

    def is_made(self, step: int) -> bool:
        return self._path(step, SCORES_FILE).exists()

    def make(self, step: int, transformer: CosmosTransformer3DModel) -> None:
        scores = []

        def make_one(sampler: Sampler, number: int, is_counted: bool) -> None:
            result = self._replay(sampler, self._episodes[number])
            if is_counted:
                ceiling = vae_ceiling(result.trajectory, sampler.autoencoder, self._episodes[number].window_frames)
                scores.append(score_replay(result, self._info, ceiling))
                self._save_beside_truth(step, number, result)

        captions = [episode.caption for episode in self._episodes]
        self._validation.share_out(step, transformer, self._groups(), make_one, captions)
        all_scores = gathered(scores)
        if all_scores and self._validation.accelerator.is_main_process:
            means = average(all_scores)
            write_file(self._path(step, SCORES_FILE), json.dumps(means, indent=2).encode())
            logger.info(f"Step {step}: {on_predictions(means)[0].sentence}")

    def at(self, step: int) -> list[Video]:
        videos = []
        for episode, file in zip(self._episodes, self.files, strict=True):
            path = self._path(step, file)
            if path.exists():
                title = f"Episode {episode.id.number}: {episode.caption}"
                videos.append(Video(path.stem, title, path, has_truth_beside_it=True))
        return videos

    def shared_at(self, step: int) -> list[Video]:
        paths = [shared_path(self._path(step, file)) for file in self.files]
        return [Video(path.stem, "The prediction of a held-out video", path) for path in paths if path.exists()]

    def scores(self, step: int) -> Scores:
        return json.loads(self._path(step, SCORES_FILE).read_bytes()) if self.is_made(step) else {}

    def mean_scores(self, step: int) -> dict[str, float]:
        """For the trackers."""
        means = {}
        for name, by_frame in self.scores(step).items():
            if name != "episodes" and not name.endswith(LEADS):
                means[f"rollout/{name}"] = float(np.mean(by_frame))
        return means

    def _replay(self, sampler: Sampler, episode: CachedEpisode) -> Replay:
        args = self._validation.args
        cache = episode.cache
        window = episode.windows[0]
        extra = cache.read_extra(window)
        extra.pop("actions", None)  # The sampler passes each chunk's own.
        trajectory = episode.trajectory(self._info, sampler.autoencoder, self._num_given)
        trajectory = replace(trajectory, extras=Extras(extra))

        caption = cache.read(window["text_files"][0])["text"][None]
        dropped_caption = cache.null_text.to(caption.dtype).expand_as(caption)  # which needs no text encoder
        text = PromptFeatures(caption, negative=dropped_caption)
        options = SamplingOptions(
            episode.window_frames, self._contexts, args.num_inference_steps, args.guidance_scale, args.sampler
        )
        return replay(sampler, trajectory, self._info, options, text, seed=0)

    def _save_beside_truth(self, step: int, number: int, result: Replay) -> None:
        episode = self._episodes[number]
        truth = result.trajectory.frames
        predicted = np.concatenate([truth[: self._num_given], result.prediction.frames])
        try:
            video = self._validation.guardrail.check_video(np.concatenate([truth, predicted], axis=2))
        except BlockedError:
            logger.error(f"Step {step}: the safety checker blocked the prediction of episode {episode.id.number}")
            return
        path = self._path(step, self.files[number])
        fps = episode.cache.manifest.fps
        write_mp4(path, video, fps)
        write_mp4(shared_path(path), video[self._num_given :, :, truth.shape[2] :], fps)

    def _groups(self) -> list[list[int]]:
        """Of episodes that take as many forward passes."""
        groups = defaultdict(list)
        for number, episode in enumerate(self._episodes):
            groups[len(episode.windows), episode.window_frames].append(number)
        return [groups[length] for length in sorted(groups)]

    def _path(self, step: int, name: str) -> Path:
        return self._validation.folder / f"step-{step}" / name


def _choose_episodes(caches: Sequence[Cache], count: int, num_given: int) -> list[CachedEpisode]:
    """From each dataset in turn, with all their cameras."""
    by_cache = [_first_episodes(cache, count, num_given) for cache in caches if cache.held_out]
    in_turn = [views for one_of_each in itertools.zip_longest(*by_cache) for views in one_of_each if views]
    return [view for views in in_turn[:count] for view in views]


def _first_episodes(cache: Cache, count: int, num_given: int) -> list[list[CachedEpisode]]:
    episodes = episodes_in(cache, cache.held_out_split, cache.held_out, CHAINED_WINDOWS)
    long_enough = (views for views in episodes if views[0].window_frames > num_given)
    return list(itertools.islice(long_enough, count))


def _file_names(episodes: Sequence[CachedEpisode]) -> list[str]:
    names = []
    uses: Counter[str] = Counter()  # Cameras and datasets may share a number.
    for episode in episodes:
        stem = f"episode-{slug_of(episode.id.number)}"
        uses[stem] += 1
        names.append(f"{stem}.mp4" if uses[stem] == 1 else f"{stem}_{uses[stem]}.mp4")
    return names
