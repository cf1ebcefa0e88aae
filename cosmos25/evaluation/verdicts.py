"""Say what a run's figures show, and no more. The log, the report, the model card and compare.py all quote this."""

import logging
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from cosmos25.evaluation.intervals import mostly_wins
from cosmos25.evaluation.scores import CEILING, ERRORS, FLOOR, LEADS, STILL, Scores, describe, measures_in, pooled
from cosmos25.model.files import DEFAULT_MODEL
from cosmos25.records.history import FEW_CLIPS, GAP_ERROR_KEY, GAP_KEY, History

logger = logging.getLogger(__name__)
FEW_EPISODES = 8
LEAST_VAE_PSNR = 15
ALIKE = 0.01  # A loss that changes by less than this share has not changed in any way that matters.
# Student's t at 99%, by the number of clips. It is strict, since a run asks again at every evaluation.
STANDARD_ERRORS = {2: 31.8, 3: 7.0, 4: 4.5, 5: 3.7, 6: 3.4, 7: 3.1}
STANDARD_ERRORS_OF_MANY = 3
NOT_ROLLED_OUT = (
    "No prediction has been compared with a still frame, so nothing here shows that this world model is of use."
    " That takes --eval_fraction and --validation_episodes above 0, and the guardrail."
)


class Level(IntEnum):
    BAD = 0
    UNSURE = 1
    GOOD = 2


class Verdict(NamedTuple):
    level: Level
    sentence: str


def announce(verdict: Verdict) -> None:
    logger.log(logging.INFO if verdict.level == Level.GOOD else logging.WARNING, verdict.sentence)


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda verdict: verdict.level)


def on_run(history: History, step: int, start_name: str, scores: Scores, on_ranking: Verdict | None) -> list[Verdict]:
    """On the weights of one step. `scores` are those of its rollouts. A world model's begin with `on_ranking`."""
    is_world_model = on_ranking is not None
    verdicts = []
    if scores:
        verdicts += on_predictions(scores)
    elif is_world_model:
        verdicts.append(Verdict(Level.BAD, NOT_ROLLED_OUT))
    if of_actions := on_actions(history, step):
        verdicts.append(of_actions)
    if history.evaluation_of(step):
        level, sentence = on_loss(history, step, start_name)
        if history.has_learnt(step) and is_world_model:
            sentence += " A lower loss alone does not make predictions useful."
        verdicts.append(Verdict(level, sentence))
    return ([on_ranking] if on_ranking else []) + worst_first(verdicts)


def on_loss(history: History, step: int, start_name: str) -> Verdict:
    sentence = history.verdict(start_name, step)
    if not history.has_learnt(step):
        return Verdict(Level.BAD, sentence)
    last = history.evaluation_of(history.last_step)
    if last and history.is_clearly_worse(history.last_step):
        ending = f"The run later got worse than the {start_name}, with {last['eval_loss']:.4f} at step {last['step']}"
        return Verdict(Level.UNSURE, f"{sentence} {ending}; the weights here are those of step {step}.")
    num_clips = (history.evaluation_of(step) or {}).get("eval_clips", 0)
    is_sure = num_clips >= FEW_CLIPS and not history.is_on_training_clips and not history.is_unmeasured(step)
    return Verdict(Level.GOOD if is_sure else Level.UNSURE, sentence)


def on_actions(history: History, step: int) -> Verdict | None:
    """Whether the weights of that step use their actions."""
    line = history.evaluation_of(step)
    if not line or GAP_KEY not in line:
        return None
    gap = line[GAP_KEY]
    error = line.get(GAP_ERROR_KEY, np.inf)
    num_clips = int(line["eval_clips"])
    spread = f"with a standard error of {error:.1%} over {num_clips} clips" if num_clips > 1 else "on a single clip"
    evidence = f"another clip's actions change the {history.loss_name} by {gap:+.1%}, {spread}."
    margin = error * STANDARD_ERRORS.get(num_clips, STANDARD_ERRORS_OF_MANY)
    if gap > max(margin, ALIKE):
        return Verdict(Level.GOOD, f"The model uses its actions: {evidence}")
    if gap + margin < ALIKE:
        advice = "Train for longer, and check that --action_column names what moves the scene."
        return Verdict(Level.BAD, f"The model seems to ignore its actions: {evidence} {advice}")
    advice = "Train for longer, or measure more clips with --eval_fraction and --max_eval_samples."
    return Verdict(Level.UNSURE, f"The check cannot tell yet whether actions matter to the model: {evidence} {advice}")


def on_predictions(scores: Scores) -> list[Verdict]:
    """One for each measure, over the whole horizon. The first is on the whole picture."""
    level, sentence = _against_guess(scores, "psnr", "The model", STILL)
    verdicts = [Verdict(level, " ".join(filter(None, [sentence, _on_ceiling(scores)])))]
    for measure in measures_in(scores)[1:]:
        subject, guess = describe(measure)
        verdicts.append(_against_guess(scores, measure, f"On {subject}, the model", guess))
    return verdicts


def on_vae(decibels: float) -> str | None:
    """From the PSNR of its round trip."""
    if decibels >= LEAST_VAE_PSNR:
        return None
    return (
        f"The VAE cannot show this footage: its round trip has a PSNR of {decibels:.1f} dB, so no training will help."
        f" The miniature's knows only bright shapes on black: use {DEFAULT_MODEL}."
    )


def _over_horizon(scores: Scores, name: str) -> float:
    return pooled(pd.Series(scores[name], name=name))


def _on_ceiling(scores: Scores) -> str | None:
    if not scores.get("psnr" + CEILING):
        return None
    ceiling = _over_horizon(scores, "psnr" + CEILING)
    if ceiling < LEAST_VAE_PSNR or ceiling >= _over_horizon(scores, "psnr" + FLOOR):
        return on_vae(ceiling)
    return (
        f"A still frame is closer to the truth than the VAE's own round trip, at {ceiling:.1f} dB, so no model could"
        " win on the whole picture: judge by the parts that move, or train on larger frames or with a lower --fps."
    )


def _against_guess(scores: Scores, measure: str, subject: str, rival: str) -> Verdict:
    """The model wins if it is better on average, and in clearly more episodes than not."""
    ours = _over_horizon(scores, measure)
    theirs = _over_horizon(scores, measure + FLOOR)
    if measure in ERRORS:
        is_ahead = ours < theirs
        means = f"an error of {ours**0.5:.2f} standard deviations against {theirs**0.5:.2f}"
    else:
        is_ahead = ours > theirs
        means = f"{ours:.1f} dB PSNR against {theirs:.1f}"
    figures = f"over {len(scores[measure])} frames ahead, it averages {means}"

    leads = np.array(scores.get(measure + LEADS, []))
    if len(leads):
        figures += f", and wins in {(leads > 0).sum()} of {len(leads)} held-out episodes"
    if len(leads) < FEW_EPISODES:
        side = "ahead of" if is_ahead else "not ahead of"
        return Verdict(Level.UNSURE, f"{subject} is {side} {rival}, on too few episodes to rely on: {figures}.")
    if is_ahead and mostly_wins(leads):
        return Verdict(Level.GOOD, f"{subject} beats {rival}: {figures}.")
    if is_ahead or mostly_wins(leads):
        return Verdict(Level.UNSURE, f"{subject} beats {rival} only in part: {figures}.")
    return Verdict(Level.BAD, f"{subject} is no better than {rival}: {figures}.")
