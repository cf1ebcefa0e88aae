"""What a model predicts for each new frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Prediction:
    """Numbers are in the dataset's units. Indexing applies to all the arrays, which begin with [batch, frames]."""

    frames: np.ndarray  # uint8 [batch, frames, height, width, 3]
    states: np.ndarray  # [batch, frames, size], of size 0 for a model without a state
    rewards: np.ndarray  # [batch, frames], all 0 for a model without a reward
    successes: np.ndarray  # bool [batch, frames], all false for a model that cannot tell

    def __getitem__(self, index: int | tuple[slice, slice]) -> "Prediction":
        return Prediction(self.frames[index], self.states[index], self.rewards[index], self.successes[index])

    def without_frames(self) -> "Prediction":
        """To keep the numbers, at little cost in memory."""
        return replace(self, frames=self.frames[:, :0].copy())

    @classmethod
    def empty(cls, batch_size: int, frame_shape: Sequence[int], state_size: int) -> "Prediction":
        return cls(
            frames=np.zeros((batch_size, 0, *frame_shape), np.uint8),
            states=np.zeros((batch_size, 0, state_size), np.float32),
            rewards=np.zeros((batch_size, 0), np.float32),
            successes=np.zeros((batch_size, 0), bool),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """In time."""
        return cls(
            frames=np.concatenate([part.frames for part in parts], axis=1),
            states=np.concatenate([part.states for part in parts], axis=1),
            rewards=np.concatenate([part.rewards for part in parts], axis=1),
            successes=np.concatenate([part.successes for part in parts], axis=1),
        )
