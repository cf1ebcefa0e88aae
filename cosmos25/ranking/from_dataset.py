"""Check a world model on the held-out episodes that its environment starts from."""

import math
from itertools import islice

from tqdm import tqdm

from cosmos25.evaluation.controls import HORIZON, MOST_EPISODES, PLANS, Recorded, Trial, joined, make_plans, run_trials
from cosmos25.evaluation.trust import Trust, judge, obstacle_to_trials
from cosmos25.generation.environment import WorldEnv
from cosmos25.generation.recordings import RawEpisode
from cosmos25.generation.sampler import SamplingOptions
from cosmos25.generation.world_model import WorldModel


def check_environment(
    env: WorldEnv, num_inference_steps: int, batch_size: int, is_unseen: bool, success_threshold: float | None
) -> Trust:
    """`is_unseen` is the user's word for episodes of which the weights know nothing."""
    model = env.model
    info = model.info
    recordings = sorted(env.starts.recordings[: env.starts.count], key=lambda each: each.id.split_hash)
    answers = (True, None) if is_unseen else (True,)
    held_out = list(islice((each for each in recordings if each.id.is_held_out(info) in answers), MOST_EPISODES))
    if obstacle := obstacle_to_trials(info, len(held_out)):
        return obstacle

    frame_skip = model.action_spec.frame_skip
    horizon = max(HORIZON, math.ceil(env.max_episode_steps / frame_skip))
    options = model.sampling_options(num_inference_steps)
    if info.caption is None:
        model.prepare([each.caption for each in held_out if each.caption is not None])
    episodes = [_read(recording, model, options, horizon) for recording in held_out]
    plans = make_plans(episodes, info)

    size = 1 if info.extras else max(1, batch_size // len(PLANS))  # Aligned extras end with their own episode.
    parts = []
    for first in tqdm(range(0, len(episodes), size), desc="checking the model", unit="batch"):
        batch = episodes[first : first + size]
        length = max(len(episode.actions) for episode in batch)
        parts.append(run_trials(model.sampler, options, info, batch, plans[first : first + size, :, :length]))
    trials = joined(parts)
    if success_threshold is not None:  # Then that ends episodes, and not the model's own success.
        least = success_threshold * frame_skip
        trials["success"] = [Trial(each.recorded >= least, each.predicted >= least) for each in trials["return"]]
    return judge(trials, frame_skip)


def _read(recording: RawEpisode, model: WorldModel, options: SamplingOptions, horizon: int) -> Recorded:
    trajectory = recording.trajectory(model.info, horizon=horizon)
    start = trajectory.start
    assert trajectory.actions is not None
    return Recorded(
        given_frames=trajectory.frames[: trajectory.num_given].copy(),
        state=trajectory.start_state,
        text=model.text_of(trajectory, options),
        actions=trajectory.actions[start:],
        rewards=None if trajectory.rewards is None else trajectory.rewards[start:, 0],
        successes=None if trajectory.successes is None else trajectory.successes[start:, 0],
        extras=trajectory.extras,
    )
