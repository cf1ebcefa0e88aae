"""Say what a comparison shows of each model, and how few sampling steps will do."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from cosmos25.evaluation.comparison import Column, Comparison
from cosmos25.evaluation.scores import ERRORS, MOVING
from cosmos25.evaluation.verdicts import Level, Verdict, on_loss, on_predictions, worst_first
from cosmos25.records.history import History

FEW_EPISODES = 4  # Each is paired with itself, so fewer will do than against a still frame.
# Fewer steps are as good if they lose no more than this, even when one standard error is added to what they lose.
MAX_DECIBELS = 0.5
MAX_SHARPNESS = 0.05  # as a share
MAX_ERROR = 0.05  # in standard deviations of the state or the reward
LOSSES_DIFFER = (
    "These runs' held-out losses do not begin at one value, so they may measure different things."
    " Only runs with the same cache, --eval_fraction, --max_eval_samples and conditioning compare."
)


def on_comparison(comparison: Comparison) -> list[Verdict]:
    verdicts = []
    for model in comparison.models:
        columns = [column for column in comparison.columns_of(model) if column.scores]
        verdicts += [Verdict(level, f"{model.label}: {sentence}") for level, sentence in _on_model(columns)]
    histories = comparison.histories()
    for model in comparison.models:
        history = histories.get(str(model.run))
        if history and model.weights.sources[0].lora_scale == 1:  # It was measured at that strength.
            level, sentence = on_loss(history, model.weights.info.step or history.last_step, "start")
            verdicts.append(Verdict(level, f"{model.label}: {sentence}"))
    if len(histories) > 1 and not _begin_alike(histories.values()):
        verdicts.append(Verdict(Level.UNSURE, LOSSES_DIFFER))
    return worst_first(verdicts)


def _on_model(columns: list[Column]) -> list[Verdict]:
    if not columns:
        return []
    verdicts = on_predictions(columns[-1].by_frame())
    if len(columns) > 1:
        verdicts.insert(1, on_steps(columns))
    return verdicts


def _begin_alike(histories: Collection[History]) -> bool:
    losses = [history.start["eval_loss"] for history in histories if history.start]
    return len(losses) == len(histories) and np.allclose(losses[1:], losses[:-1], rtol=1e-3)


def on_steps(columns: list[Column]) -> Verdict:
    """The columns are one model's, from the fewest steps to the most."""
    most = columns[-1]
    if len(most.scores) < FEW_EPISODES:
        return Verdict(Level.UNSURE, f"It takes {FEW_EPISODES} episodes or more to tell how few steps will do.")
    fewest = next(column for column in columns if _is_as_good(column.by_episode(), most.by_episode()))
    within = f"within {MAX_DECIBELS} dB, and {MAX_SHARPNESS:.0%} of the sharpness"
    if fewest is most:
        return Verdict(Level.UNSURE, f"No fewer steps are surely as good as {most.steps}, which means {within}.")
    share = np.median(fewest.seconds) / np.median(most.seconds)
    found = f"The fewest steps that are as good as {most.steps} are {fewest.steps}"
    return Verdict(Level.GOOD, f"{found}: {within}, in {share:.0%} of the time.")


def _is_as_good(few: pd.DataFrame, many: pd.DataFrame) -> bool:
    """Each episode is paired with itself. Each loss is a share of what may be lost."""
    decibels = (many - few).filter(["psnr", MOVING]) / MAX_DECIBELS
    errors = (few**0.5 - many**0.5).filter(ERRORS) / MAX_ERROR
    # Noise counts as edges, so too much sharpness is as bad as too little.
    sharpness = (few["sharpness"] / many["sharpness"] - 1) / MAX_SHARPNESS
    losses = pd.concat([decibels, errors, sharpness, -sharpness], axis=1)
    upper_bounds = losses.mean().to_numpy() + losses.sem().to_numpy()
    return not (upper_bounds > 1).any()
