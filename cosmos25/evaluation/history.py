"""A run's numbers so far, and what follows from them: the best step, and how long ago it was."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

Line = dict[str, Any]
SIGMA_KEY, DATASET_KEY = "eval_loss_by_sigma/", "eval_loss_by_dataset/"
CURVES = ("step", "loss", "lr", "grad_norm", "step_seconds")


class History:
    def __init__(self) -> None:
        self.evaluations: list[Line] = []
        self.curves: dict[str, array[float]] = defaultdict(lambda: array("d"))

    @classmethod
    def read(cls, path: Path) -> "History":
        history = cls()
        if path.exists():
            with path.open() as file:
                for text in file:
                    line = {key: math.nan if value is None else value for key, value in json.loads(text).items()}
                    if "eval_loss" in line:
                        history.evaluations.append(line)
                    elif "loss" in line:
                        history.add_step(line)
        return history

    def add_step(self, line: Line) -> None:
        for key in CURVES:
            self.curves[key].append(line.get(key, math.nan))

    @property
    def last_step(self) -> int:
        return int(self.curves["step"][-1]) if self.curves["step"] else 0

    @property
    def start(self) -> Line | None:
        """The evaluation before any training."""
        return next((line for line in self.evaluations if line["step"] == 0), None)

    @property
    def best(self) -> Line | None:
        """The best evaluation of trained weights; the earliest, if several are equal."""
        trained = (line for line in self.evaluations if line["step"] and math.isfinite(line["eval_loss"]))
        return min(trained, key=lambda line: line["eval_loss"], default=None)

    @property
    def evaluations_since_best(self) -> int:
        lowest, count = math.inf, 0
        for line in self.evaluations:
            lowest, count = (line["eval_loss"], 0) if line["eval_loss"] < lowest else (lowest, count + 1)
        return count

    def verdict(self, start_name: str) -> str:
        """One sentence on whether the run learnt."""
        start, best = self.start, self.best
        if not best:
            return "No held-out loss has been measured on trained weights."
        found = f"The best held-out loss is {best['eval_loss']:.4f}, at step {best['step']}"
        if not start or not 0 < start["eval_loss"] < math.inf:
            return f"{found}."
        change = best["eval_loss"] / start["eval_loss"] - 1
        comparison = f"{-change:.1%} below" if change < 0 else "no better than"
        return f"{found}: {comparison} the {start['eval_loss']:.4f} of the {start_name}."

    def table(self) -> tuple[list[Line], list[tuple[str, list[float]]]]:
        """The first, the best and the last evaluation, and a row of their losses for each noise level and dataset."""
        lines = list({line["step"]: line for line in [self.start, self.best, *self.evaluations[-1:]] if line}.values())
        keys = [key for line in lines[-1:] for key in line if key.startswith("eval_loss")]
        return lines, [(label_of(key), [line.get(key, math.nan) for line in lines]) for key in keys]


def label_of(key: str) -> str:
    return f"σ = {key.removeprefix(SIGMA_KEY)}" if key.startswith(SIGMA_KEY) else key.partition("/")[2] or "overall"
