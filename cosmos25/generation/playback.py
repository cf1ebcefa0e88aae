"""Roll a plan out piece by piece, so that its length costs no memory."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from tqdm import tqdm

from cosmos25.generation.cameras import framed
from cosmos25.generation.episode import Outcomes
from cosmos25.generation.plans import Plan
from cosmos25.generation.world_model import WorldModel

FRAMES_AT_A_TIME = 96  # The guardrail judges each piece as one video.


class Playback:
    """It yields the plan's first frame and the predicted ones, once."""

    def __init__(self, model: WorldModel, plan: Plan, options: dict) -> None:
        """The `options` are those of `WorldModel.start`."""
        self.info, self.plan = model.info, plan
        self.episode = model.start(framed(plan.first_frame, model.info), **plan.start, **options)
        self.outcomes: list[Outcomes] = []

    def __iter__(self) -> Iterator[np.ndarray]:
        actions, chunk = self.plan.actions, self.episode.rollout.chunk_frames
        piece = chunk * math.ceil(FRAMES_AT_A_TIME / chunk)
        has_outcomes = self.plan.states is not None if self.info.states else self.info.rewards
        with tqdm(total=len(actions), unit="frame", disable=len(actions) <= piece) as bar:
            for first in range(0, len(actions), piece):
                taken = actions[first : first + piece]
                yield from self.episode.step(taken) if first else self.episode.play(taken)
                if has_outcomes:
                    self.outcomes.append(Outcomes(self.episode.states, self.episode.rewards))
                bar.update(len(taken))

    def table(self) -> pd.DataFrame:
        """The state and the reward of each predicted frame."""
        columns = {}
        if spec := self.info.states:
            names = spec.names or [f"state_{number}" for number in range(spec.size)]
            columns = dict(zip(names, np.concatenate([each.states for each in self.outcomes]).T, strict=True))
        if self.info.rewards:
            columns["reward"] = np.concatenate([each.rewards for each in self.outcomes])
        return pd.DataFrame(columns, index=range(1, len(self.plan.actions) + 1))
