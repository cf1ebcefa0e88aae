"""A world model's episodes as a Stable-Baselines3 vector environment, for its MultiInputPolicy."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from cosmos25.generation.environment import WorldEnv, WorldVectorEnv, make_env
from cosmos25.generation.world_model import WorldModel


class BatchedVecEnv(DummyVecEnv):
    """Its environments are predicted in one batch."""

    def __init__(self, vector: WorldVectorEnv) -> None:
        self.vector = vector  # Gymnasium 1.1 closes its environments once nothing holds it.
        space = gym.spaces.Dict(_flat(vector.single_observation_space))  # type: ignore[arg-type]
        super().__init__([partial(gym.wrappers.TransformObservation, env, _flat, space) for env in vector.envs])

    def close(self) -> None:
        self.vector.close()

    def step_async(self, actions: np.ndarray) -> None:
        super().step_async(actions)
        WorldEnv.step_together([env.unwrapped for env in self.envs], np.asarray(actions, np.float32))


def make_sb3_env(
    weights: str | Path | WorldModel, dataset_name: str | Path | None = None, n_envs: int = 1, **options: object
) -> BatchedVecEnv:
    """As `make_env`, but each camera has a key of its own beside `agent_pos`."""
    return BatchedVecEnv(make_env(weights, dataset_name, n_envs, **options))


def _flat(observation: Mapping) -> dict:
    """Of an observation, or of its space."""
    flat = dict(observation.items())
    if isinstance(flat["pixels"], Mapping | gym.spaces.Dict):
        flat |= {name.replace(".", "_"): picture for name, picture in flat.pop("pixels").items()}
    return flat
