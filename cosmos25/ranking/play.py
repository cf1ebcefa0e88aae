"""Run a policy in a world model. The i-th episode has the same start and the same noise for every policy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from accelerate.utils import set_seed
from gymnasium.vector.utils import concatenate, create_empty_array
from tqdm import tqdm

from cosmos25.errors import InputError
from cosmos25.generation.cameras import as_array
from cosmos25.generation.environment import WorldEnv
from cosmos25.ranking.policies import Policy

SHOWN_EPISODES = 4


@dataclass
class Played:
    start: str
    total_reward: float = 0.0
    is_success: bool = False
    frames: list[np.ndarray] = field(default_factory=list)  # only of an episode that is shown


def play(name: str, policy: Policy, env: WorldEnv, count: int, batch_size: int, seed: int) -> Iterator[Played]:
    with tqdm(desc=name, total=count * env.max_episode_steps, unit="step") as progress:
        for first in range(0, count, batch_size):
            numbers = range(first, min(first + batch_size, count))
            envs = [env.for_vector(index, len(numbers)) for index in range(len(numbers))]
            set_seed((seed + first) % 2**32)  # for a policy that draws numbers
            yield from _play_batch(name, policy, envs, numbers, seed, progress)


def _play_batch(
    name: str, policy: Policy, envs: Sequence[WorldEnv], numbers: range, seed: int, progress: tqdm
) -> list[Played]:
    """An episode that has ended keeps its place in the policy's batch, and is predicted no further."""
    policy.reset()
    observations = []
    played = []
    for env, number in zip(envs, numbers, strict=True):
        env.predict_every = policy.predict_every
        env.n_obs_steps = policy.n_obs_steps
        observation, info = env.reset(seed=seed + number)
        observations.append(observation)
        played.append(Played(info["source"], frames=[env.render()] if number < SHOWN_EPISODES else []))

    space = envs[0].observation_space
    taken = []
    for _ in range(envs[0].max_episode_steps):
        if running := [index for index, env in enumerate(envs) if env.is_running]:
            batch = cast(dict, create_empty_array(space, len(envs)))
            concatenate(space, observations, out=batch)
            actions = policy(batch, [env.task for env in envs])
            checked = _checked(name, actions, (len(envs), *envs[0].action_space.shape))
            taken.append(checked[running])
            WorldEnv.step_together([envs[index] for index in running], checked[running])
        for index in running:
            episode = played[index]
            observations[index], reward, episode.is_success, *_ = envs[index].step(checked[index])
            episode.total_reward += reward
            if episode.frames:
                episode.frames += envs[index].new_frames
        progress.update(len(envs))
    model = envs[0].model
    if model.checks_units:  # One step cannot show that actions are too small.
        model.action_spec.check_units(torch.tensor(np.concatenate(taken)), f"the actions of {name}", is_whole=True)
    return played


def _checked(name: str, actions: object, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(actions, torch.Tensor):
        actions = actions.detach().float().cpu()
    rows = as_array(actions, f"the result of the policy {name}", np.float32)
    if rows.shape != shape or not np.isfinite(rows).all():
        raise InputError(
            f"the policy {name} must return finite actions of the shape {shape}, one for each episode of its"
            f" observation, and returned {'others' if rows.shape == shape else rows.shape}"
        )
    return rows
