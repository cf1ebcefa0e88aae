"""The page that compare.py writes: verdicts, videos side by side, errors by horizon, curves and settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError
from cosmos25.evaluation.charts import Series, horizon_charts, lay_out, render, titles_of
from cosmos25.evaluation.history import History
from cosmos25.evaluation.scores import FLOOR, MOVING, average
from cosmos25.evaluation.verdicts import (
    FEW_EPISODES,
    GOOD,
    UNSURE,
    Verdict,
    bad_news_first,
    on_loss,
    on_predictions,
)
from cosmos25.model.files import read_json
from cosmos25.records.checkpoint_info import checkpoints_in

TRUTH = "truth"
# Fewer steps are as good if they lose no more than this, even when one standard error is added to what they lose.
MOST_DECIBELS, MOST_SHARPNESS, MOST_ERROR = 0.5, 0.05, 0.05


@dataclass
class Model:
    label: str
    weights: Weights

    @property
    def run(self) -> Path | None:
        """The folder of the run that made it, if that is on this machine."""
        names = [Path(source.name) for source in self.weights.sources]
        folders = (folder for name in names for folder in [name, *name.parents[: min(2, len(name.parts) - 1)]])
        return next((folder for folder in folders if (folder / "run.json").is_file()), None)

    @property
    def record(self) -> dict:
        return read_json(self.run / "run.json") if self.run else {}

    @property
    def dataset(self) -> str:
        """The first that its run trained on. Where that is not here, the run's own cache of it will do."""
        if not (self.run and (names := self.record["flags"]["dataset_name"])):
            raise InputError(f"{self.label} does not say what it was trained on: pass --dataset_name")
        has_cache = (self.run / "cache" / "manifest.json").is_file()
        return str(self.run / "cache") if has_cache and not Path(names[0]).exists() else names[0]

    @property
    def settings(self) -> dict:
        """Of the flags that an edit added, only numbers: any other may be a key."""
        flags = self.record.get("added_flags", {})
        added = {name: value for name, value in flags.items() if isinstance(value, int | float)}
        own: dict = {"step": self.weights.info.step, "trigger_word": self.weights.info.trigger_word}
        own["lora_scale"] = self.weights.sources[0].lora_scale
        return own | self.weights.info.shape | self.record.get("settings", {}) | added


@dataclass
class Column:
    """A model at one number of sampling steps."""

    label: str
    model: Model
    steps: int
    scores: dict[str, pd.DataFrame] = field(default_factory=dict)  # by episode
    seconds: list[float] = field(default_factory=list)  # for each chunk, or each video

    def by_episode(self) -> pd.DataFrame:
        return pd.DataFrame({source: table.mean() for source, table in self.scores.items()}).T


Videos = dict[str, dict[str, str]]  # by row and by column, the file's path from the page


def judge(columns: Sequence[Column]) -> list[Verdict]:
    verdicts = []
    for model in {column.model.label: column.model for column in columns}.values():
        ours = sorted((each for each in columns if each.model is model and each.scores), key=lambda each: each.steps)
        found = list(on_predictions(average(list(ours[-1].scores.values())))) if ours else []
        if len(ours) > 1:
            found.insert(1, on_steps(ours))
        verdicts += [Verdict(news, f"{model.label}: {sentence}") for news, sentence in found]
    histories = histories_of(columns)
    for name, history in histories.items():
        verdicts.append(on_loss(history, f"{name}: {history.verdict('start')}"))
    starts = [history.start["eval_loss"] for history in histories.values() if history.start]
    start_alike = len(starts) == len(histories) and np.allclose(starts[1:], starts[:-1], rtol=1e-3)
    if len(histories) > 1 and not start_alike:
        doubt = "These runs' held-out losses do not begin at one value, so they may measure different things."
        advice = "Only runs with the same cache, --eval_fraction, --max_eval_samples and conditioning compare."
        verdicts.append(Verdict(UNSURE, f"{doubt} {advice}"))
    return bad_news_first(verdicts)


def on_steps(columns: list[Column]) -> Verdict:
    """The columns are one model's, from the fewest steps to the most."""
    most = columns[-1]
    if len(most.scores) < FEW_EPISODES:
        return Verdict(UNSURE, f"It takes {FEW_EPISODES} episodes or more to tell how few steps will do.")
    fewest = next(column for column in columns if is_as_good(column.by_episode(), most.by_episode()))
    within = f"within {MOST_DECIBELS} dB, and {MOST_SHARPNESS:.0%} of the sharpness"
    if fewest is most:
        return Verdict(UNSURE, f"No fewer steps are surely as good as {most.steps}, which means {within}.")
    share = np.median(fewest.seconds) / np.median(most.seconds)
    found = f"The fewest steps that are as good as {most.steps} are {fewest.steps}"
    return Verdict(GOOD, f"{found}: {within}, in {share:.0%} of the time.")


def is_as_good(few: pd.DataFrame, many: pd.DataFrame) -> bool:
    """Each episode is paired with itself. Noise counts as edges, so too much sharpness is as bad as too little."""
    sharpness = few["sharpness"] / many["sharpness"] - 1
    losses = [(many - few).filter(["psnr", MOVING]) / MOST_DECIBELS, sharpness / MOST_SHARPNESS]
    losses += [-sharpness / MOST_SHARPNESS, (few**0.5 - many**0.5).filter(["state_error", "reward_error"]) / MOST_ERROR]
    table = pd.concat(losses, axis=1)
    return not (table.mean().to_numpy() + table.sem().to_numpy() > 1).any()


def histories_of(columns: Sequence[Column]) -> dict[str, History]:
    histories = {}
    for run in dict.fromkeys(filter(None, (column.model.run for column in columns))):
        history = History.read(run / "metrics.jsonl")
        if checkpoints := checkpoints_in(run):
            measured = read_json(checkpoints[max(checkpoints)] / "checkpoint.json").get("held_out", {})
            history.clip_losses = {int(step): losses for step, losses in measured.get("losses", {}).items()}
        if history.best:
            histories[str(run)] = history
    return histories


def horizon_tables(columns: Sequence[Column]) -> Iterator[tuple[str, pd.DataFrame]]:
    """For each measure, the mean and its standard error over the episodes, at a few horizons and over all frames."""
    tables = {column.label: pd.concat(column.scores) for column in columns if column.scores}
    first = next(iter(tables.values()), pd.DataFrame())
    for name, (title, guess) in titles_of(list(first)).items():
        values = {label: table[name] for label, table in tables.items() if name in table}
        if name + FLOOR in first:
            values[guess] = first[name + FLOOR]
        rows = {}
        for label, scores in values.items():
            by_frame = scores.unstack()
            horizons = [each for each in by_frame if each in (1, 4, 8, 16, 32, 64, 128, by_frame.columns[-1])]
            shown = by_frame[horizons].assign(all=by_frame.mean(axis=1))
            rows[label] = shown.mean().map("{:.3g}".format) + shown.sem().map(" ± {:.2g}".format).replace(" ± nan", "")
        yield title, pd.DataFrame(rows).T


def comparison_page(columns: Sequence[Column], videos: Videos, verdicts: list[Verdict]) -> str:
    settings = {column.model.label: column.model.settings for column in columns if column.model.weights.sources}
    table = pd.DataFrame(settings, dtype=object).fillna("").map(str)
    curves = [
        Series(name, [line["step"] for line in lines], [line["eval_loss"] for line in lines])
        for name, history in histories_of(columns).items()
        if (lines := history.comparable)
    ]
    scores = {column.label: average(list(column.scores.values())) for column in columns if column.scores}
    return render(
        "comparison",
        verdicts=verdicts,
        videos=videos,
        labels=[TRUTH] * bool(scores) + [column.label for column in columns],
        seconds={column.label: np.median(column.seconds) for column in columns if column.seconds},
        horizon_charts=horizon_charts(scores) if scores else [],
        horizon_tables=list(horizon_tables(columns)),
        curves=lay_out("Held-out loss", "step", curves),
        settings=table[table.nunique(axis=1) > 1],
    )
