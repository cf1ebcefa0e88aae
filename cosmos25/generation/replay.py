"""Predict a recorded episode from its first frames and its own actions."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.prediction import Prediction
from cosmos25.generation.rollout_state import NO_ROBOT_STATE, PromptFeatures, RolloutState
from cosmos25.generation.sampler import Sampler, SamplingOptions
from cosmos25.generation.trajectory import Trajectory

LONG_REPLAY = 96  # frames, from which on there is a progress bar


@dataclass(frozen=True, eq=False)
class Replay:
    """Its frames are as the model made them, so pass them through the guardrail before they are shown."""

    trajectory: Trajectory
    prediction: Prediction  # for the frames after the given ones, without a batch axis
    seconds_a_chunk: float

    @property
    def video(self) -> np.ndarray:
        """The last given frame, and the predicted ones."""
        return np.concatenate([self.trajectory.truth[:1], self.prediction.frames])


def replay(
    sampler: Sampler,
    trajectory: Trajectory,
    info: TrainingInfo,
    options: SamplingOptions,
    text: PromptFeatures,
    seed: int,
) -> Replay:
    given = trajectory.frames[: trajectory.num_given]
    robot_state = torch.tensor(trajectory.start_state) if info.states else NO_ROBOT_STATE
    rollout = RolloutState.start(given, options.contexts, text, seed, trajectory.extras, robot_state)
    actions = None
    if info.actions and trajectory.actions is not None:
        actions = info.actions.normalize(trajectory.actions[None, trajectory.start :])

    count = trajectory.num_predicted
    predictions = []
    started = time.perf_counter()
    with tqdm(total=count, unit="frame", disable=count <= LONG_REPLAY) as progress:
        for chunk in sampler.chunks([rollout], options, count, actions):
            predictions.append(chunk.prediction)
            progress.update(chunk.prediction.frames.shape[1])
    seconds = time.perf_counter() - started
    return Replay(trajectory, Prediction.concatenate(predictions)[0], seconds / len(predictions))
