"""Roll a plan out piece by piece, so that its length costs no memory."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from tqdm import tqdm

from cosmos25.generation.cameras import framed
from cosmos25.generation.plans import Plan
from cosmos25.generation.world_model import WorldModel

FRAMES_AT_A_TIME = 96  # The guardrail judges each piece as one video.


class Playback:
    """It yields the plan's first frame and the predicted ones, once."""

    def __init__(self, model: WorldModel, plan: Plan, options: dict) -> None:
        """The `options` are those of `WorldModel.start`."""
        self.info, self.plan = model.info, plan
        self.episode = model.start(framed(plan.first_frame, model.info), **plan.start, **options)
        self.tables: list[pd.DataFrame] = []  # of each piece, with a row for each predicted frame

    def __iter__(self) -> Iterator[np.ndarray]:
        actions, chunk = self.plan.actions, self.episode.rollout.chunk_frames
        piece = chunk * math.ceil(FRAMES_AT_A_TIME / chunk)
        has_outcomes = self.plan.states is not None if self.info.states else self.info.rewards
        with tqdm(total=len(actions), unit="frame", disable=len(actions) <= piece) as bar:
            for first in range(0, len(actions), piece):
                taken = actions[first : first + piece]
                yield from self.episode.step(taken) if first else self.episode.play(taken)
                if has_outcomes:
                    self.tables.append(self._table(range(first + 1, first + 1 + len(taken))))
                bar.update(len(taken))

    def _table(self, frames: range) -> pd.DataFrame:
        table = pd.DataFrame(self.episode.states, index=frames)
        if spec := self.info.states:
            table.columns = spec.names or table.add_prefix("state_").columns
        return table.assign(reward=self.episode.rewards) if self.info.rewards else table
