"""A run's numbers so far, and what follows from them: the best step, and how long ago it was."""

import json
import math
import statistics
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cosmos25.errors import InputError
from cosmos25.records.checkpoint_info import CheckpointInfo, checkpoints_in
from cosmos25.records.run_info import METRICS_FILE

Metrics = dict[str, float]  # a line of metrics.jsonl
SIGMA_KEY, DATASET_KEY = "eval_loss_by_sigma/", "eval_loss_by_dataset/"
SHUFFLED_KEY = "eval_loss_shuffled_actions"
GAP_KEY, GAP_ERROR_KEY = "eval_action_gap", "eval_action_gap_standard_error"
ON_TRAINING_CLIPS = "train_"  # in front of each eval_ key, where nothing is held out
START_KEY = "eval_start_estimate"  # after a change in what is measured
FEW_CLIPS = 8
CLEARLY_WORSE = 1.1  # times the held-out loss of step 0
CURVES = ("step", "loss", "lr", "grad_norm", "step_seconds")


class Video(NamedTuple):
    number: int | str
    prompt: str
    path: Path
    has_start_beside_it: bool = False
    has_truth_beside_it: bool = False


class History:
    def __init__(self) -> None:
        self.evaluations: list[Metrics] = []
        self.curves: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.clip_losses: dict[int, list[float]] = {}  # by step
        self.since = 0  # Losses up to this step, if it is not 0, measured something else than later ones.
        self.is_on_training_clips = False  # Its latest evaluation is.
        self.last_change = 0  # the step after which the run was last resumed with other settings

    @classmethod
    def read(cls, path: Path) -> "History":
        try:
            return cls.parse(path.read_bytes() if path.exists() else b"")
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error}): remove it, or name one of the run's checkpoints") from error

    @classmethod
    def of_run(cls, run: Path) -> "History":
        """With each held-out clip's own losses, which the checkpoints keep."""
        history = cls.read(run / METRICS_FILE)
        for checkpoint in checkpoints_in(run).values():
            with suppress(InputError):  # The verdict then lacks its standard error.
                history.clip_losses |= CheckpointInfo.load(checkpoint).held_out.losses
        return history

    @classmethod
    def parse(cls, metrics: bytes) -> "History":
        history = cls()
        whole_lines = metrics[: metrics.rfind(b"}") + 1]  # A kill may have cut the last line short.
        for text in whole_lines.splitlines():
            line = {key: math.nan if value is None else value for key, value in json.loads(text).items()}
            if "eval_loss" in line or f"{ON_TRAINING_CLIPS}eval_loss" in line:
                history.add_evaluation(line)
            elif "loss" in line:
                history.add_step(line)
        return history

    def add_evaluation(self, line: Metrics) -> None:
        self.is_on_training_clips = "eval_loss" not in line
        line = {key.removeprefix(ON_TRAINING_CLIPS): value for key, value in line.items()}
        self.evaluations.append(line)
        self.since = int(line.get("eval_since", 0))

    @property
    def loss_name(self) -> str:
        return "fixed-noise loss on training clips" if self.is_on_training_clips else "held-out loss"

    def add_step(self, line: Metrics) -> None:
        for key in [*CURVES, *(key for key in line if key.startswith("loss/"))]:
            self.curves[key].append(line.get(key, math.nan))

    @property
    def last_step(self) -> int:
        return int(self.curves["step"][-1]) if self.curves["step"] else 0

    @property
    def comparable(self) -> list[Metrics]:
        """The evaluations that measured the same thing as the latest."""
        return [line for line in self.evaluations if line["step"] > self.since or not self.since]

    @property
    def start(self) -> Metrics | None:
        """The evaluation before any training."""
        return next((line for line in self.comparable if line["step"] == 0), None)

    @property
    def best(self) -> Metrics | None:
        """The best evaluation of trained weights; the earliest, if several are equal. Training clips choose none."""
        return None if self.is_on_training_clips else next(iter(self._best_first()), None)

    def _best_first(self) -> list[Metrics]:
        trained = [line for line in self.evaluations if line["step"] > self.since and math.isfinite(line["eval_loss"])]
        return sorted(trained, key=lambda line: line["eval_loss"])

    @property
    def best_step(self) -> int | None:
        return int(self.best["step"]) if self.best else None

    @property
    def steps_best_first(self) -> list[int]:
        return [int(line["step"]) for line in self._best_first()]

    def evaluation_of(self, step: int) -> Metrics | None:
        """The latest of trained weights up to that step."""
        return next((line for line in reversed(self.comparable) if 0 < line["step"] <= step), None)

    def is_unmeasured(self, step: int) -> bool:
        """In a run that measures others."""
        return bool(self.evaluations) and all(line["step"] != step for line in self.evaluations)

    def start_loss(self, line: Metrics) -> float:
        """Step 0's loss on what that evaluation measured. It is NaN where that is unknown."""
        if line.get("eval_since"):
            return line.get(START_KEY, math.nan)
        return next((each["eval_loss"] for each in self.evaluations if each["step"] == 0), math.nan)

    def is_clearly_worse(self, step: int) -> bool:
        """Than the weights that the run started from, as far as that was measured."""
        line = self.evaluation_of(step)
        if not line or not math.isfinite(self.start_loss(line)):
            return False
        return not line["eval_loss"] <= CLEARLY_WORSE * self.start_loss(line)

    @property
    def clips_measured(self) -> int | None:
        return int(self.evaluations[-1]["eval_clips"]) if self.evaluations else None

    @property
    def has_applied_a_step(self) -> bool:
        return any(map(math.isfinite, self.curves["grad_norm"]))

    def has_learnt(self, step: int) -> bool:
        """As far as the losses say anything against it."""
        line = self.evaluation_of(step)
        return not line or math.isnan(self.start_loss(line)) or line["eval_loss"] < self.start_loss(line)

    @property
    def evaluations_since_best(self) -> int:
        lowest, count = math.inf, 0
        for line in self.comparable:
            lowest, count = (line["eval_loss"], 0) if line["eval_loss"] < lowest else (lowest, count + 1)
            if line["step"] <= self.last_change:  # New settings get their own patience.
                count = 0
        return count

    def verdict(self, start_name: str, step: int) -> str:
        """Whether the weights of that step have learnt."""
        start, line, best = self.start, self.evaluation_of(step), self.best
        if not line:
            return "No held-out loss has been measured on these weights."
        sentences = [f"The {self.loss_name} at step {line['step']} is {line['eval_loss']:.4f}."]
        if self.since:
            sentences.append(f"Losses up to step {self.since} are left out, since a change altered what is measured.")
            if not self.has_learnt(step):
                comparison = "clearly worse" if self.is_clearly_worse(step) else "no better"
                estimate = f"whose loss is now about {self.start_loss(line):.4f}"
                sentences.append(f"These weights are {comparison} than the {start_name}, {estimate}.")
        elif start and 0 < start["eval_loss"] < math.inf:
            change = line["eval_loss"] / start["eval_loss"] - 1
            comparison = f"{-change:.1%} below" if change < 0 else "no better than"
            if self.is_clearly_worse(step):
                comparison = "clearly worse than"
            sentences = [f"{sentences[0][:-1]}: {comparison} the {start['eval_loss']:.4f} of the {start_name}."]
            sentences.append(self._uncertainty(line))
        if line["step"] != step:
            sentences.insert(0, f"Step {step} itself has not been measured.")
        if best and best is not line and not self.is_clearly_worse(int(best["step"])):
            sentences.append(f"The best is {best['eval_loss']:.4f}, at step {best['step']}.")
        return " ".join(filter(None, sentences))

    def _uncertainty(self, line: Metrics) -> str:
        """Both steps saw the same clips and noise, so the error comes from each clip's own change."""
        count = line.get("eval_clips", 0)
        if self.is_on_training_clips:
            return "No video is held out, so that says nothing of other footage."
        if count == 1:
            return "That is one clip, so its uncertainty is unknown: raise --eval_fraction and --max_eval_samples."
        before, after = self.clip_losses.get(0), self.clip_losses.get(int(line["step"]))
        if not before or not after or not all(map(math.isfinite, after)):
            return f"That is measured on {count} clips." if count else ""
        ratio = sum(after) / sum(before)
        residuals = [new - ratio * old for old, new in zip(before, after, strict=True)]
        error = statistics.stdev(residuals) / math.sqrt(count) / statistics.mean(before)
        caution = ", too few to rely on" if count < FEW_CLIPS else ""
        return f"The standard error is {100 * error:.1f} percentage points, from {count} clips{caution}."

    def table(self, step: int = 0) -> tuple[list[Metrics], list[tuple[str, list[float]]]]:
        """The first, best and last evaluation and that step's, and their losses for each noise level and dataset."""
        shown = [self.start, self.best, self.evaluation_of(step), *self.comparable[-1:]]
        lines = [line for line in self.comparable if any(line is each for each in shown)]
        keys = [key for line in lines[-1:] for key in line if key.startswith("eval_loss")]
        return lines, [(label_of(key), [line.get(key, math.nan) for line in lines]) for key in keys]


def label_of(key: str) -> str:
    if key == SHUFFLED_KEY:
        return "with shuffled actions"
    return f"σ = {key.removeprefix(SIGMA_KEY)}" if key.startswith(SIGMA_KEY) else key.partition("/")[2] or "overall"
