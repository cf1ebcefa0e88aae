"""Say what a run's figures show, and no more. The log, the report, the model card and compare.py all quote this."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cosmos25.evaluation.history import FEW_CLIPS, GAP_ERROR_KEY, GAP_KEY, History
from cosmos25.evaluation.scores import CEILING, FLOOR, MARGIN, STILL, Scores, describe, measures_in
from cosmos25.model.clip_shape import FRAMES_PER_LATENT

BAD, UNSURE, GOOD = range(3)
FEW_EPISODES = 4
ALIKE = 0.01  # A loss that changes by less than this share has not changed in any way that matters.
# Student's t at 99%, by the number of clips. It is strict, since a run asks again at every evaluation.
STANDARD_ERRORS = {2: 31.8, 3: 7.0, 4: 4.5, 5: 3.7, 6: 3.4, 7: 3.1}
NOT_ROLLED_OUT = (
    "No prediction has been compared with a still frame, so nothing here shows that this world model is of use."
    " That takes --eval_fraction and --validation_episodes above 0, and the guardrail."
)


class Verdict(NamedTuple):
    news: int
    sentence: str


def bad_news_first(verdicts: Iterable[Verdict | None]) -> list[Verdict]:
    return sorted(filter(None, verdicts), key=lambda verdict: verdict.news)


def on_run(history: History, start_name: str, scores: Scores, is_world_model: bool) -> list[Verdict]:
    """`scores` are those of the latest rollouts."""
    predictions = list(on_predictions(scores)) if scores else [Verdict(BAD, NOT_ROLLED_OUT)] * is_world_model
    loss = history.verdict(start_name)
    if history.has_learnt and is_world_model:
        loss += " A lower loss alone does not make predictions useful."
    return bad_news_first([*predictions, on_actions(history), on_loss(history, loss) if history.best else None])


def on_loss(history: History, sentence: str) -> Verdict:
    is_sure = (history.best or {}).get("eval_clips", 0) >= FEW_CLIPS
    return Verdict(BAD if not history.has_learnt else GOOD if is_sure else UNSURE, sentence)


def on_actions(history: History) -> Verdict | None:
    """Whether the latest trained weights use their actions."""
    line = history.comparable[-1] if history.comparable else {}
    if not line.get("step") or GAP_KEY not in line:
        return None
    gap, error, clips = line[GAP_KEY], line.get(GAP_ERROR_KEY, np.inf), int(line["eval_clips"])
    spread = f"with a standard error of {error:.1%} over {clips} clips" if clips > 1 else "on a single clip"
    evidence = f"another clip's actions change the held-out loss by {gap:+.1%}, {spread}."
    doubt = error * STANDARD_ERRORS.get(clips, 3)
    if gap > max(doubt, ALIKE):
        return Verdict(GOOD, f"The model uses its actions: {evidence}")
    if gap + doubt < ALIKE:
        advice = "Train for longer, and check that --action_column names what moves the scene."
        return Verdict(BAD, f"The model seems to ignore its actions: {evidence} {advice}")
    advice = "Train for longer, or measure more clips with --eval_fraction and --max_eval_samples."
    return Verdict(UNSURE, f"The check cannot tell yet whether actions matter to the model: {evidence} {advice}")


def on_predictions(scores: Scores) -> Iterator[Verdict]:
    news, sentence = against_guess(scores, "psnr", "The model", STILL)
    if count := int(max(scores.get("episodes", [0]))):
        caution = ", too few to rely on: compare.py replays more" * (count < FEW_EPISODES)
        sentence += f" That is on {count} held-out episode{'s' * (count > 1)}{caution}."
    ceiling = scores.get("psnr" + CEILING)
    if unbeatable := ceiling and np.greater(scores["psnr" + FLOOR], ceiling).sum():
        sentence += (
            f" At {unbeatable} of those frames, a still frame is closer to the truth than the VAE's own round trip is."
            " The VAE loses more there than the motion changes, so no model could win on the whole picture: judge by"
            " the parts that move, or train on larger frames or with a lower --fps."
        )
    yield Verdict(news, sentence)
    for name in measures_in(scores)[1:]:
        subject, guess = describe(name)
        yield against_guess(scores, name, f"On {subject}, the model", guess)


def against_guess(scores: Scores, measure: str, subject: str, rival: str) -> Verdict:
    """The model wins where it leads by two standard errors, for at least as long as one latent frame lasts."""
    ours, theirs = np.array(scores[measure]), np.array(scores[measure + FLOOR])
    if measure.endswith("_error"):
        lead = theirs - ours
        figures = f"an error of {ours.mean() ** 0.5:.2f} standard deviations against {theirs.mean() ** 0.5:.2f}"
    else:
        lead = ours - theirs
        figures = f"{ours.mean():.1f} dB PSNR against {theirs.mean():.1f}"
    figures = f"over {len(lead)} frames ahead, it averages {figures}"
    margins = itertools.chain(scores.get(measure + MARGIN, ()), itertools.repeat(0.0))  # One episode has none.
    wins = np.flatnonzero([each > 2 * margin for each, margin in zip(lead, margins, strict=False)]) + 1
    longest = max(np.split(wins, np.flatnonzero(np.diff(wins) > 1) + 1), key=len)
    if len(longest) < FRAMES_PER_LATENT and lead.mean() > 0:
        return Verdict(UNSURE, f"{subject} is not clearly better than {rival}: {figures}.")
    if len(longest) < FRAMES_PER_LATENT:
        return Verdict(BAD, f"{subject} is no better than {rival}: {figures}.")
    span = f"up to {longest[-1]}" if longest[0] == 1 else f"from {longest[0]} to {longest[-1]}"
    if lead.mean() > 0:
        return Verdict(GOOD, f"{subject} beats {rival} {span} frames ahead: {figures}.")
    return Verdict(UNSURE, f"{subject} beats {rival} only {span} frames ahead, and is worse on average: {figures}.")
