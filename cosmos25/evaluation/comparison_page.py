"""The page that compare.py writes: verdicts, videos side by side, errors by horizon, curves and settings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cosmos25.evaluation.charts import Chart, Series, horizon_charts, lay_out, render, titles_of
from cosmos25.evaluation.comparison import PAGE_FILE, TRUTH, Column, Comparison
from cosmos25.evaluation.scores import FLOOR
from cosmos25.evaluation.verdicts import Verdict
from cosmos25.storage.outputs import write_file

HORIZONS = (1, 4, 8, 16, 32, 64, 128)


def write_page(comparison: Comparison, verdicts: list[Verdict]) -> Path:
    labels = {number: column.label for number, column in enumerate(comparison.columns, start=1)}
    scored = comparison.scored_columns
    page = render(
        "comparison",
        verdicts=verdicts,
        rows=list(comparison.rows.values()),
        labels={0: TRUTH} | labels if scored else labels,
        seconds={number: np.median(each.seconds) for number, each in enumerate(comparison.columns, 1) if each.seconds},
        horizon_charts=horizon_charts({column.label: column.by_frame() for column in scored}) if scored else [],
        horizon_tables=_horizon_tables(scored) if scored else {},
        curves=_loss_chart(comparison),
        settings=_differing_settings(comparison),
    )
    path = comparison.folder / PAGE_FILE
    write_file(path, page.encode(errors="replace"))
    return path


def _horizon_tables(columns: Sequence[Column]) -> dict[str, pd.DataFrame]:
    """One for each measure, by its title, with a row for each column and one for the trivial guess."""
    scores = {column.label: pd.concat(column.scores) for column in columns}
    first = scores[columns[0].label]
    tables = {}
    for measure, (title, guess) in titles_of(list(first)).items():
        rows = {label: _cells(table[measure]) for label, table in scores.items() if measure in table}
        if measure + FLOOR in first:
            rows[guess if guess not in rows else f"({guess})"] = _cells(first[measure + FLOOR])
        tables[title] = pd.DataFrame(rows).T
    return tables


def _cells(scores: pd.Series) -> pd.Series:
    """The mean and its standard error over the episodes, at a few horizons and over all frames."""
    by_frame = scores.unstack()
    last = by_frame.columns[-1]
    horizons = [frame for frame in by_frame if frame in HORIZONS or frame == last]
    shown = by_frame[horizons].assign(all=by_frame.mean(axis=1))
    return pd.Series({horizon: _mean_and_error(values) for horizon, values in shown.items()})


def _mean_and_error(values: pd.Series) -> str:
    if values.count() < 2:
        return f"{values.mean():.3g}"
    return f"{values.mean():.3g} ± {values.sem():.2g}"


def _loss_chart(comparison: Comparison) -> Chart | None:
    curves = []
    for name, history in comparison.histories().items():
        steps = [line["step"] for line in history.comparable]
        losses = [line["eval_loss"] for line in history.comparable]
        curves.append(Series(name, steps, losses))
    return lay_out("Held-out loss", "step", curves)


def _differing_settings(comparison: Comparison) -> pd.DataFrame:
    settings = {model.label: model.settings() for model in comparison.models if model.weights.sources}
    table = pd.DataFrame(settings, dtype=object).fillna("").map(str)
    return table[table.nunique(axis=1) > 1]
