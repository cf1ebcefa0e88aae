"""Predict held-out episodes from their first frames: with their own actions, with none, and with another's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.extras import NO_EXTRAS, Extras
from cosmos25.generation.prediction import Prediction
from cosmos25.generation.rollout_state import NO_ROBOT_STATE, PromptFeatures, RolloutState
from cosmos25.generation.sampler import Sampler, SamplingOptions
from cosmos25.model.actions import CHANGES, TARGETS, find_grippers, hold_last

MOST_EPISODES = 60
HORIZON = 256  # frames, unless an evaluation runs longer
PLANS = ("own", "idle", "other")


@dataclass(frozen=True, eq=False)
class Recorded:
    """A held-out episode. Its numbers are raw, with a row for each frame after the given ones."""

    given_frames: np.ndarray
    state: np.ndarray | None
    text: PromptFeatures
    actions: np.ndarray
    rewards: np.ndarray | None
    successes: np.ndarray | None
    extras: Extras = NO_EXTRAS

    @property
    def earnings(self) -> tuple[bool, float]:
        """To sort by."""
        is_success = self.successes is not None and bool(self.successes.any())
        return is_success, 0.0 if self.rewards is None else float((self.rewards - self.rewards[0]).sum())


@dataclass(frozen=True, eq=False)
class Trial:
    """An episode's rewards or successes: the recorded ones, and those predicted for each of `PLANS`."""

    recorded: np.ndarray  # [frames]
    predicted: np.ndarray  # [plans, frames]


Trials = dict[str, list[Trial]]  # under "return" and "success"


def idle_actions(episode: Recorded, episodes: Sequence[Recorded], info: TrainingInfo) -> np.ndarray:
    """One frame's row. A target stays where the robot is, a change is 0, and anything else stays as it began."""
    assert info.actions
    size = info.actions.size
    first = episode.actions[0, :size]
    has_own_states = episode.state is not None and len(episode.state) == size
    if info.actions.type == TARGETS:
        idle = episode.state if episode.state is not None and has_own_states else first
    elif info.actions.type == CHANGES or has_own_states:  # The states would have shown targets.
        idle = np.zeros(size, np.float32)
    else:
        idle = first
    all_actions = np.concatenate([each.actions for each in episodes]).reshape(-1, size)
    is_gripper = find_grippers(all_actions, info.actions.names)
    return np.tile(np.where(is_gripper, first, idle), info.actions.frame_skip)


def make_plans(episodes: Sequence[Recorded], info: TrainingInfo) -> torch.Tensor:
    """Raw [episodes, plans, frames, width]. The best episode borrows the worst one's actions, and so on."""
    length = max(len(episode.actions) for episode in episodes)
    order = sorted(range(len(episodes)), key=lambda number: episodes[number].earnings)
    # An idle episode's actions would only repeat the check of doing nothing.
    moving = [number for number in order if np.ptp(episodes[number].actions, axis=0).any()]
    lenders = dict(zip(order, reversed(order), strict=True))
    if len(moving) > len(order) / 3:
        lenders |= dict(zip(moving, reversed(moving), strict=True))
    plans = []
    for number, episode in enumerate(episodes):
        own = episode.actions, idle_actions(episode, episodes, info)[None], episodes[lenders[number]].actions
        plans.append(torch.stack([hold_last(torch.tensor(actions).float(), length) for actions in own]))
    return torch.stack(plans)


def run_trials(
    sampler: Sampler, options: SamplingOptions, info: TrainingInfo, episodes: Sequence[Recorded], plans: torch.Tensor
) -> Trials:
    """In one batch. An episode's plans share their noise."""
    assert info.actions
    rollouts = []
    for episode in episodes:
        state = NO_ROBOT_STATE if episode.state is None else torch.tensor(episode.state)
        start = RolloutState.start(episode.given_frames, options.contexts, episode.text, 0, episode.extras, state)
        rollouts += [start] * len(PLANS)
    actions = info.actions.normalize(plans.flatten(0, 1))
    chunks = sampler.chunks(rollouts, options, actions.shape[1], actions, decode_last=False)
    prediction = Prediction.concatenate([chunk.prediction.without_frames() for chunk in chunks])

    trials: Trials = {"return": [], "success": []}
    for number, episode in enumerate(episodes):
        own = prediction[len(PLANS) * number : len(PLANS) * (number + 1), : len(episode.actions)]
        if episode.rewards is not None:
            trials["return"].append(Trial(episode.rewards, own.rewards))
        if episode.successes is not None:
            trials["success"].append(Trial(episode.successes, own.successes))
    return trials


def joined(parts: Sequence[Trials]) -> Trials:
    return {measure: [trial for part in parts for trial in part[measure]] for measure in ("return", "success")}
