"""Where a video stands between two of its chunks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosmos25.generation.extras import NO_EXTRAS, Extras

logger = logging.getLogger(__name__)
NO_ROBOT_STATE = torch.empty(0)


class PromptFeatures(NamedTuple):
    """Each is [1, 512, width], as `Denoiser.project` leaves it."""

    positive: Tensor
    negative: Tensor | None = None  # Only guidance needs it.


@dataclass(eq=False)
class RolloutState:
    """Sampling makes a new state and leaves this one where it is, so any number of futures can start from it."""

    frames: np.ndarray  # The latest, as the model made them: the guardrail may alter those that are shown.
    length: int  # the frames so far, counting those that were given
    text: PromptFeatures
    rng_state: Tensor  # of a generator on the CPU, so that the noise depends neither on the batch nor on the device
    extras: Extras
    robot_state: Tensor  # At the latest frame. It is empty for a model without one, and NaN where it is not known.
    # Kept once they have been needed, since every preview and every plan starts from the same.
    context_latents: Tensor | None = field(default=None, init=False)

    @classmethod
    def start(
        cls,
        video: np.ndarray,
        contexts: Sequence[int],
        text: PromptFeatures,
        seed: int,
        extras: Extras = NO_EXTRAS,
        robot_state: Tensor = NO_ROBOT_STATE,
    ) -> "RolloutState":
        """At the end of a uint8 video [frames, height, width, 3]. To start from text alone, it has no frames."""
        return cls(fit_context(video, contexts), len(video), text, _rng_state_of(seed), extras, robot_state)

    def generator(self) -> torch.Generator:
        return torch.Generator().set_state(self.rng_state)

    def after_video_chunk(self, clip: np.ndarray, num_new: int, max_context: int) -> "RolloutState":
        """As a further call of the stock pipeline would continue: from the decoded clip, with the next seed."""
        next_seed = (self.generator().initial_seed() + 1) % 2**64
        return replace(
            self,
            frames=clip[-max_context:].copy(),
            length=self.length + num_new,
            rng_state=_rng_state_of(next_seed),
        )

    def after_action_chunk(
        self, new_frames: np.ndarray, robot_state: Tensor, generator: torch.Generator, max_context: int
    ) -> "RolloutState":
        """The noise continues, since episodes of neighbouring seeds must not share any."""
        frames = np.concatenate([self.frames, new_frames])
        return replace(
            self,
            frames=frames[-max_context:].copy(),
            length=self.length + len(new_frames),
            rng_state=generator.get_state(),
            robot_state=robot_state,
        )


def fit_context(frames: np.ndarray, contexts: Sequence[int]) -> np.ndarray:
    """The latest frames, as many as the model was trained with. If there are too few, the first is repeated."""
    if not len(frames):
        return frames
    count = max((context for context in contexts if context <= len(frames)), default=contexts[0])
    if count > len(frames):
        logger.warning(
            f"This model was trained to start from {count} frames, so the first one is repeated, as if nothing had"
            " moved: give it the earlier frames, with --video or `history=`"
        )
    return frames.take(np.arange(len(frames) - count, len(frames)), axis=0, mode="clip")


def _rng_state_of(seed: int) -> Tensor:
    return torch.Generator().manual_seed(seed).get_state()
