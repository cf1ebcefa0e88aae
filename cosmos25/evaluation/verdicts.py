"""Say what a run's figures show, and no more. The log, the report, the model card and compare.py all quote this."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cosmos25.evaluation.scores import CEILING, ERRORS, FLOOR, MARGIN, STILL, Scores, describe, measures_in
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.records.history import FEW_CLIPS, GAP_ERROR_KEY, GAP_KEY, History

FEW_EPISODES = 4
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


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda verdict: verdict.level)


def on_run(history: History, step: int, start_name: str, scores: Scores, is_world_model: bool) -> list[Verdict]:
    """On the weights of one step. `scores` are those of its rollouts."""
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
    return worst_first(verdicts)


def on_loss(history: History, step: int, start_name: str) -> Verdict:
    sentence = history.verdict(start_name, step)
    if not history.has_learnt(step):
        return Verdict(Level.BAD, sentence)
    last = history.evaluation_of(history.last_step)
    if last and history.is_clearly_worse(history.last_step):
        ending = f"The run later got worse than the {start_name}, with {last['eval_loss']:.4f} at step {last['step']}"
        return Verdict(Level.UNSURE, f"{sentence} {ending}; the weights here are those of step {step}.")
    num_clips = (history.evaluation_of(step) or {}).get("eval_clips", 0)
    is_sure = num_clips >= FEW_CLIPS and not history.is_on_training_clips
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
    """One for each measure. The first is on the whole picture."""
    level, sentence = _against_guess(scores, "psnr", "The model", STILL)
    sentences = [sentence, _on_episode_count(scores), _on_ceiling(scores)]
    verdicts = [Verdict(level, " ".join(filter(None, sentences)))]
    for measure in measures_in(scores)[1:]:
        subject, guess = describe(measure)
        verdicts.append(_against_guess(scores, measure, f"On {subject}, the model", guess))
    return verdicts


def _on_episode_count(scores: Scores) -> str | None:
    count = int(max(scores.get("episodes", [0])))
    if not count:
        return None
    episodes = "1 held-out episode" if count == 1 else f"{count} held-out episodes"
    if count < FEW_EPISODES:
        return f"That is on {episodes}, too few to rely on: compare.py replays more."
    return f"That is on {episodes}."


def _on_ceiling(scores: Scores) -> str | None:
    ceiling = scores.get("psnr" + CEILING)
    num_unbeatable = np.greater(scores["psnr" + FLOOR], ceiling).sum() if ceiling else 0
    if not num_unbeatable:
        return None
    return (
        f"At {num_unbeatable} of those frames, a still frame is closer to the truth than the VAE's own round trip is."
        " The VAE loses more there than the motion changes, so no model could win on the whole picture: judge by"
        " the parts that move, or train on larger frames or with a lower --fps."
    )


def _against_guess(scores: Scores, measure: str, subject: str, rival: str) -> Verdict:
    """The model wins where it leads by two standard errors, for at least as long as one latent frame lasts."""
    ours = np.array(scores[measure])
    theirs = np.array(scores[measure + FLOOR])
    if measure in ERRORS:
        lead = theirs - ours
        means = f"an error of {ours.mean() ** 0.5:.2f} standard deviations against {theirs.mean() ** 0.5:.2f}"
    else:
        lead = ours - theirs
        means = f"{ours.mean():.1f} dB PSNR against {theirs.mean():.1f}"
    figures = f"over {len(lead)} frames ahead, it averages {means}"

    wins = _longest_lead(lead, scores.get(measure + MARGIN, []))
    if len(wins) < FRAMES_PER_LATENT:
        if lead.mean() > 0:
            return Verdict(Level.UNSURE, f"{subject} is not clearly better than {rival}: {figures}.")
        return Verdict(Level.BAD, f"{subject} is no better than {rival}: {figures}.")
    span = f"up to {wins[-1]}" if wins[0] == 1 else f"from {wins[0]} to {wins[-1]}"
    if lead.mean() > 0:
        return Verdict(Level.GOOD, f"{subject} beats {rival} {span} frames ahead: {figures}.")
    return Verdict(
        Level.UNSURE, f"{subject} beats {rival} only {span} frames ahead, and is worse on average: {figures}."
    )


def _longest_lead(lead: np.ndarray, standard_errors: list[float]) -> np.ndarray:
    """The longest run of frames ahead, counted from 1, at which the lead is clear."""
    margins = np.zeros(len(lead))  # A frame that only one episode reaches has no standard error.
    margins[: len(standard_errors)] = standard_errors
    wins = np.flatnonzero(lead > 2 * margins) + 1
    runs = np.split(wins, np.flatnonzero(np.diff(wins) > 1) + 1)
    return max(runs, key=len)
