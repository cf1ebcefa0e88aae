"""What evaluate.py finds: each policy's figures with their intervals, and which pairs can be told apart."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic_core import to_jsonable_python

from cosmos25.evaluation.charts import render
from cosmos25.evaluation.intervals import Estimate, are_significant, chance_of_difference, mean_of, share_of
from cosmos25.evaluation.trust import QUESTIONS, Trust
from cosmos25.ranking.play import Played
from cosmos25.storage.outputs import failing_to_write, write_file
from cosmos25.storage.video_writer import write_mp4

PAGE_FILE = "evaluation.html"
RESULTS_FILE = "results.json"
VIDEO_FOLDER = "videos"
OUTPUTS = (PAGE_FILE, RESULTS_FILE, VIDEO_FOLDER)


class Pair(NamedTuple):
    better: str
    worse: str
    measure: str  # "success" or "return"
    difference: Estimate
    can_be_told_apart: bool


@dataclass
class Results:
    folder: Path
    settings: dict[str, str | int]
    trust: Trust
    max_episode_steps: int
    fps: float
    has_rewards: bool  # Otherwise a success counts as a return of 1.
    tells_success: bool
    starts: list[str] = field(default_factory=list)
    returns: dict[str, list[float]] = field(default_factory=dict)
    successes: dict[str, list[bool]] = field(default_factory=dict)
    videos: dict[str, list[str]] = field(default_factory=dict)

    def add(self, policy: str, episodes: list[Played]) -> None:
        self.starts = [episode.start for episode in episodes]
        self.returns[policy] = [each.total_reward if self.has_rewards else float(each.is_success) for each in episodes]
        self.successes[policy] = [episode.is_success for episode in episodes]
        self.videos[policy] = []
        for number, episode in enumerate(each for each in episodes if each.frames):
            file = f"{VIDEO_FOLDER}/policy{len(self.returns)}-episode{number + 1}.mp4"
            with failing_to_write(self.folder):
                write_mp4(self.folder / file, episode.frames, self.fps)
            self.videos[policy].append(file)

    def by_start(self, values: list) -> np.ndarray:
        """Episodes that share a start count as one."""
        return pd.Series(values, dtype=float).groupby(self.starts).mean().to_numpy()

    def figures(self) -> dict[str, dict[str, Estimate]]:
        """From the best policy to the worst. Success comes first, since it ends an episode and so cuts its return."""
        estimate_return = mean_of if self.has_rewards else share_of
        figures = {name: {"return": estimate_return(self.by_start(each))} for name, each in self.returns.items()}
        if self.tells_success:
            for name, successes in self.successes.items():
                figures[name]["success"] = share_of(self.by_start(successes))
        merits = {
            name: (self.by_start(self.successes[name]).mean(), own["return"].value) for name, own in figures.items()
        }
        return {name: figures[name] for name in sorted(merits, key=merits.__getitem__, reverse=True)}

    def pairs(self) -> list[Pair]:
        """Each start is paired with itself. Returns are compared only where neither policy ever succeeds."""
        pairs = []
        chances = []
        for better, worse in itertools.combinations(self.figures(), 2):
            measure = "success" if any(self.successes[better]) else "return"
            values = self.successes if measure == "success" else self.returns
            gaps = self.by_start(values[better]) - self.by_start(values[worse])
            pairs.append(Pair(better, worse, measure, mean_of(gaps), can_be_told_apart=False))
            chances.append(chance_of_difference(gaps))
        are_apart = are_significant(chances)
        return [pair._replace(can_be_told_apart=bool(apart)) for pair, apart in zip(pairs, are_apart, strict=True)]

    def write(self) -> Path:
        """Returns the page."""
        steps = self.max_episode_steps
        figures = self.figures()
        pairs = self.pairs()
        content = {
            "can_rank": self.trust.can_rank(steps),
            "verdict": self.trust.verdict(steps).sentence,
            "holds_for_steps": self.trust.reach,
            "max_episode_steps": steps,
            "settings": self.settings,
            "starts": self.starts,
            "returns": self.returns,
            "successes": self.successes if self.tells_success else None,
            "policies": {name: {key: each._asdict() for key, each in own.items()} for name, own in figures.items()},
            "pairs": [pair._asdict() | {"difference": pair.difference._asdict()} for pair in pairs],
            "checks": self.trust.horizons,
        }
        as_json = json.dumps(to_jsonable_python(content, inf_nan_mode="null"), indent=2)
        write_file(self.folder / RESULTS_FILE, as_json.encode())

        ends = [end for own in figures.values() for end in own["return"] if np.isfinite(end)]
        page = render(
            "evaluation",
            results=self,
            verdict=self.trust.verdict(steps),
            can_rank=content["can_rank"],
            questions=QUESTIONS,
            figures=figures,
            pairs={(pair.better, pair.worse): pair for pair in pairs},
            place=lambda value: round(float(np.interp(value, [min(ends), max(ends)], [6, 234])), 1),
        )
        write_file(self.folder / PAGE_FILE, page.encode(errors="replace"))
        return self.folder / PAGE_FILE
