"""Whether a world model can rank policies. evaluate.py, a run's report and its model card all quote this."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.evaluation.controls import Trial, Trials
from cosmos25.evaluation.intervals import Estimate, correlation_of, mean_of, share_of
from cosmos25.evaluation.verdicts import FEW_EPISODES, Level, Verdict
from cosmos25.model.files import read_json
from cosmos25.storage.outputs import write_file

MANY_EPISODES = 20  # From so many on, a figure that falls short is a "no" without its whole interval doing so.
LEAST_GROUP = 3  # of good episodes, and of failures
HORIZON_SHARES = (0.25, 0.5, 1.0)
NO_FAILURES = "the held-out episodes have too few failures: record some, with idle, random and clumsy actions"
NO_SUCCESSES = "the held-out episodes all earn about the same, or too few succeed: record good ones and failures"
NOT_CHECKED = "these weights have not been checked: a run does that at its last step, and evaluate.py for any"


class Question(NamedTuple):
    text: str
    needed: float
    chance: float  # The interval must lie above this.
    flaw: str
    advice: str


QUESTIONS = {
    "follows": Question(
        "Do predictions follow the record? (correlation)",
        needed=0.7,
        chance=0.0,
        flaw="its predictions do not follow what the recorded actions earned",
        advice="more episodes, from policies of several levels of skill",
    ),
    "failures": Question(
        "Are failures predicted as failures? (share)",
        needed=0.75,
        chance=0.5,
        flaw="it predicts failures as successes",
        advice="more failures, above all near misses of the policies that you want to rank",
    ),
    "idle": Question(
        "Does doing nothing earn less than a good episode? (share of its lead)",
        needed=0.5,
        chance=0.0,
        flaw="doing nothing earns nearly as much as a good episode's actions",
        advice="episodes in which the robot does nothing",
    ),
    "other": Question(
        "Do another episode's actions earn less? (share of its lead)",
        needed=0.5,
        chance=0.0,
        flaw="another episode's actions earn nearly as much as a good episode's own",
        advice="episodes with random and wrong actions",
    ),
}


@dataclass(frozen=True)
class Check:
    question: str  # a key of QUESTIONS
    measure: str
    estimate: Estimate
    passes: bool | None


@dataclass(frozen=True)
class Horizon:
    steps: int
    checks: list[Check]
    lack: str | None = None  # what keeps the data from showing a "yes"

    @property
    def can_rank(self) -> bool | None:
        if any(check.passes is False for check in self.checks):
            return False
        return True if not self.lack and all(check.passes for check in self.checks) else None


@dataclass(frozen=True)
class Trust:
    episodes: int = 0
    horizons: list[Horizon] = field(default_factory=list)  # from the shortest
    obstacle: str = NOT_CHECKED  # why there are none

    @classmethod
    def of_step(cls, run: Path, step: int, info: TrainingInfo) -> "Trust | None":
        """What a run found of that step's weights. None unless they are a world model's."""
        if not info.actions:
            return None
        path = trust_file(run, step)
        if path.exists():
            return TypeAdapter(cls).validate_python(read_json(path))
        return obstacle_to_trials(info, sum(len(record.held_out) for record in info.datasets or ())) or cls()

    def write(self, run: Path, step: int) -> None:
        write_file(trust_file(run, step), json.dumps(asdict(self), indent=2).encode())

    @property
    def reach(self) -> int:
        """The steps ahead up to which the checks pass."""
        return max((horizon.steps for horizon in self.horizons if horizon.can_rank), default=0)

    def deciding(self, steps: int | None = None) -> Horizon | None:
        """For episodes of so many steps, and by default as long as the recorded ones."""
        covering = [horizon for horizon in self.horizons if steps and horizon.steps >= steps] or self.horizons[-1:]
        answered = [horizon for horizon in covering if horizon.can_rank is not None]
        return next(iter(answered or covering), None)

    def can_rank(self, steps: int | None = None) -> bool | None:
        horizon = self.deciding(steps)
        if not horizon or (horizon.can_rank and (steps or 0) > horizon.steps):
            return None
        return horizon.can_rank

    def verdict(self, steps: int | None = None) -> Verdict:
        unknown = "It cannot be told whether this model can rank policies"
        horizon = self.deciding(steps)
        if not horizon:
            return Verdict(Level.UNSURE, f"{unknown}, since {self.obstacle}.")
        evidence = f"on {self.episodes} held-out episodes, over {horizon.steps} steps"
        if self.can_rank(steps):
            return Verdict(Level.GOOD, f"Yes, this model can rank policies: it passes every check {evidence}.")

        reach = f" It passes up to {self.reach} steps: pass that as --max_episode_steps." if self.reach else ""
        if horizon.can_rank:
            longer = f"this evaluation's {steps} steps are more than the held-out episodes show"
            return Verdict(Level.UNSURE, f"{unknown} so far ahead, since {longer}.{reach}")
        if horizon.can_rank is None:
            lack = horizon.lack or "the checks are too close to call: hold out more episodes with --eval_fraction"
            return Verdict(Level.UNSURE, f"{unknown} {evidence}, since {lack}.{reach}")
        failed = dict.fromkeys(QUESTIONS[check.question] for check in horizon.checks if check.passes is False)
        flaws = "; ".join(question.flaw for question in failed)
        advice = "; ".join(question.advice for question in failed)
        sentence = f"No, this model cannot rank policies: {evidence}, {flaws}. Record {advice}. Then train for longer."
        return Verdict(Level.BAD, sentence + reach)


def trust_file(run: Path, step: int) -> Path:
    return run / "validation" / f"step-{step}" / "can_rank.json"


def obstacle_to_trials(info: TrainingInfo, num_episodes: int) -> Trust | None:
    """What can be said without predicting anything."""
    if not (info.rewards or info.successes):
        return Trust(obstacle="it predicts no reward or success: train it with --reward_column or --success_column")
    if num_episodes < FEW_EPISODES:
        lack = f"that takes {FEW_EPISODES} episodes that it is known not to have seen, and there are {num_episodes}"
        return Trust(num_episodes, obstacle=f"{lack}: record more, or train with a higher --eval_fraction")
    return None


def judge(trials: Trials, frame_skip: int) -> Trust:
    trials = {measure: each for measure, each in trials.items() if len(each) >= FEW_EPISODES}
    lengths = [len(trial.recorded) for each in trials.values() for trial in each]
    if not lengths:
        return Trust(obstacle="too few held-out episodes have a recorded reward or success")
    longest = np.quantile(lengths, 0.75, method="lower")  # A few long episodes show nothing of what comes later.
    horizons = []
    for frames in sorted({math.ceil(share * longest) for share in HORIZON_SHARES}):
        results = {measure: _check(measure, each, frames) for measure, each in trials.items()}
        checks = [check for of_measure, _ in results.values() for check in of_measure]
        lacks = [lack for _, lack in results.values()]
        # One measure that tells good episodes from failures will do, unless all are marked as successes.
        is_lacking = all(lacks) or results.get("success", ([], None))[1] == NO_FAILURES
        horizons.append(Horizon(frames * frame_skip, checks, lacks[-1] if is_lacking else None))
    return Trust(max(map(len, trials.values())), horizons)


class Scores(NamedTuple):
    """Of each episode."""

    recorded: np.ndarray
    predicted: np.ndarray  # [plans, episodes]
    is_good: np.ndarray
    is_failure: np.ndarray
    lead: float  # of the good episodes, over what an ordinary one earns


def _check(measure: str, trials: list[Trial], frames: int) -> tuple[list[Check], str | None]:
    scores = _score_successes(trials, frames) if measure == "success" else _score_returns(trials, frames)
    recorded, (own, idle, other), is_good, is_failure, lead = scores
    has_good_ones = is_good.sum() >= LEAST_GROUP and lead > 0
    has_failures = is_failure.sum() >= LEAST_GROUP
    estimates = {}
    if has_good_ones and has_failures:
        estimates["follows"] = correlation_of(recorded, own)
    if has_failures and (has_good_ones or measure == "success"):  # An invented success shows without a true one.
        midpoint = 0.5 if measure == "success" else (recorded[is_good].mean() + recorded[is_failure].mean()) / 2
        estimates["failures"] = share_of(own[is_failure] < midpoint)
    if has_good_ones:
        estimates["idle"] = mean_of((own - idle)[is_good] / lead)
        estimates["other"] = mean_of((own - other)[is_good] / lead)
    checks = [
        Check(name, measure, estimate, _passes(QUESTIONS[name], estimate, len(trials)))
        for name, estimate in estimates.items()
    ]
    if not has_good_ones:
        return checks, NO_SUCCESSES
    return checks, None if has_failures else NO_FAILURES


def _passes(question: Question, estimate: Estimate, num_episodes: int) -> bool | None:
    if estimate.value >= question.needed:
        return True if estimate.low > question.chance else None
    return False if estimate.high < question.needed or num_episodes >= MANY_EPISODES else None


def _score_successes(trials: list[Trial], frames: int) -> Scores:
    recorded = np.array([trial.recorded[:frames].any() for trial in trials])
    predicted = np.stack([trial.predicted[:, :frames].any(axis=1) for trial in trials], axis=1)
    return Scores(recorded.astype(float), predicted.astype(float), recorded, ~recorded, lead=1.0)


def _score_returns(trials: list[Trial], frames: int) -> Scores:
    """What the first reward explains is taken off, since a model earns no trust for keeping a good start."""
    lengths = np.array([len(trial.recorded[:frames]) for trial in trials])
    first = np.array([trial.recorded[0] for trial in trials], float)
    recorded = np.array([trial.recorded[:frames].sum(dtype=float) for trial in trials])
    predicted = np.stack([trial.predicted[:, :frames].sum(axis=1, dtype=float) for trial in trials], axis=1)

    starts = np.column_stack([np.ones(len(trials)), (first - first.mean()) * lengths])
    gains = recorded - first * lengths
    expected = first * lengths + starts @ np.linalg.lstsq(starts, gains)[0]
    earned = recorded - expected
    tolerance = 1e-6 * np.abs(recorded).max()
    lower_third, upper_third = np.quantile(earned, [1 / 3, 2 / 3])
    is_good = earned >= upper_third - tolerance
    is_good &= earned > tolerance
    # Among experts alone, even the worst episodes gain much.
    good_gain = gains[is_good].mean() if is_good.any() else 0.0
    is_failure = (earned <= lower_third + tolerance) & (gains <= max(good_gain, 0) / 2) & ~is_good
    lead = float(earned[is_good].mean()) if is_good.any() else 0.0
    return Scores(earned, predicted - expected, is_good, is_failure, lead)
