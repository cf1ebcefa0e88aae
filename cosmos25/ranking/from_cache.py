"""Check the weights in training, on the held-out episodes of their caches."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.reader import Cache, Row
from cosmos25.evaluation.controls import HORIZON, MOST_EPISODES, PLANS, Recorded, joined, make_plans, run_trials
from cosmos25.evaluation.episodes import CachedEpisode, episodes_in
from cosmos25.evaluation.sampling import ValidationSampler
from cosmos25.evaluation.trust import Trust, judge, obstacle_to_trials
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.extras import Extras
from cosmos25.generation.rollout_state import PromptFeatures
from cosmos25.generation.sampler import Sampler, SamplingOptions
from cosmos25.generation.schedulers import WORLD_MODEL_STEPS
from cosmos25.model.clip_shape import count_tokens
from cosmos25.ranks import gathered

logger = logging.getLogger(__name__)
TOKENS_AT_A_TIME = 8192
MOST_AT_A_TIME = 10  # episodes


def check_weights(
    validation: ValidationSampler, caches: Sequence[Cache], transformer: CosmosTransformer3DModel, step: int
) -> Trust:
    """Every rank must call this."""
    info = validation.info
    assert info.actions
    stored = _held_out_episodes(caches, info)
    if obstacle := obstacle_to_trials(info, len(stored)):
        return obstacle
    if any(cache.manifest.aligned for cache in caches):  # A cache has them only window by window.
        return Trust()

    logger.info(f"Checking on {len(stored)} held-out episodes whether the model can rank policies")
    episodes = [_read(episode, windows, info, validation.autoencoder) for episode, windows in stored]
    plans = make_plans(episodes, info)
    first_window = stored[0][1][0]
    options = SamplingOptions(first_window["num_frames"], tuple(info.contexts or [1]), WORLD_MODEL_STEPS, 1.0)
    size = int(np.clip(TOKENS_AT_A_TIME // (len(PLANS) * count_tokens(first_window)), 1, MOST_AT_A_TIME))
    batches = [slice(first, first + size) for first in range(0, len(episodes), size)]
    parts = []

    def run_batch(sampler: Sampler, number: int, is_counted: bool) -> None:
        trials = run_trials(sampler, options, info, episodes[batches[number]], plans[batches[number]])
        if is_counted:
            parts.append(trials)

    validation.share_out(step, transformer, [range(len(batches))], run_batch, ["held-out episodes"] * len(batches))
    all_parts = gathered(parts)
    return judge(joined(all_parts), info.actions.frame_skip) if len(all_parts) == len(batches) else Trust()


def _held_out_episodes(caches: Sequence[Cache], info: TrainingInfo) -> list[tuple[CachedEpisode, list[Row]]]:
    """Each by its first camera, with all its windows."""
    found = []
    for cache in caches:
        windows = defaultdict(list)
        for row in cache.held_out or ():
            windows[row["source"]].append(row)
        if windows:
            views = episodes_in(cache, cache.held_out_split, cache.held_out, max_windows=1)
            found += [(first, windows[first.source]) for first, *_ in views if first.id.is_held_out(info)]
    usual = [each for each in found if all(each[1][0][name] == size for name, size in info.shape.items())]
    return sorted(usual, key=lambda each: each[0].id.split_hash)[:MOST_EPISODES]


def _read(episode: CachedEpisode, windows: list[Row], info: TrainingInfo, autoencoder: Autoencoder) -> Recorded:
    cache = episode.cache
    first = min(windows, key=lambda window: window["start_seconds"])
    num_given = min(info.contexts, default=1)
    trajectory = CachedEpisode(episode.id, cache, [first]).trajectory(info, autoencoder, num_given)

    rows: dict[str, np.ndarray] = {}
    for window in sorted(windows, key=lambda window: window["start_seconds"]):
        offset = round((window["start_seconds"] - first["start_seconds"]) * cache.manifest.fps)
        if offset > min(len(rows.get("actions", ())), HORIZON):  # Frames are missing, or no more are needed.
            break
        for kind, tensor in cache.read(window["extra_file"]).items():
            if kind in info.specs and kind != "states":
                rows[kind] = np.concatenate([rows.get(kind, tensor.numpy())[:offset], tensor.numpy()])
    rows = {kind: values[trajectory.start :][:HORIZON] for kind, values in rows.items()}

    extra = cache.read_extra(first)
    extra.pop("actions")  # The sampler passes each chunk's own.
    return Recorded(
        given_frames=trajectory.frames[:num_given].copy(),
        state=trajectory.start_state,
        text=PromptFeatures(cache.read(first["text_files"][0])["text"][None]),
        actions=rows["actions"],
        rewards=rows["rewards"][:, 0] if "rewards" in rows else None,
        successes=rows["successes"][:, 0] if "successes" in rows else None,
        extras=Extras(extra),
    )
