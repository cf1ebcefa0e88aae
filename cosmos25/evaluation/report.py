"""A run's report.html: one static page with no scripts and nothing from the network."""

import argparse
import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from cosmos25.evaluation import charts
from cosmos25.evaluation.charts import Chart, Series, lay_out
from cosmos25.evaluation.history import DATASET_KEY, SIGMA_KEY, History, label_of

if TYPE_CHECKING:
    from cosmos25.evaluation.videos import Video

TRAINING_CURVES = {
    "loss": "Training loss (mostly noise)",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "step_seconds": "Seconds a step",
}


def write_report(args: argparse.Namespace, history: History, videos: dict[int, list["Video"]], start_name: str) -> None:
    curves = history.curves
    training = [
        lay_out(title, "step", [Series("", curves["step"], curves[key])]) for key, title in TRAINING_CURVES.items()
    ]
    lines, rows = history.table()
    page = _template().render(
        name=args.output_dir.resolve().name,
        args=args,
        history=history,
        start_name=start_name,
        lines=lines,
        rows=rows,
        held_out_charts=filter(None, _held_out_charts(history, start_name)),
        training_charts=filter(None, training),
        videos={step: found for step, found in sorted(videos.items(), reverse=True) if found},
        plot=charts,
    )
    draft = args.output_dir / ".report.html"
    draft.write_text(page, encoding="utf-8", errors="replace")
    draft.replace(args.output_dir / "report.html")


def _held_out_charts(history: History, start_name: str) -> list[Chart | None]:
    if not history.evaluations:
        return []
    steps, last = [line["step"] for line in history.evaluations], history.evaluations[-1]

    def values(key: str) -> list[float]:
        return [line.get(key, math.nan) for line in history.evaluations]

    overall = [
        Series(label_of(key), steps, values(key)) for key in last if key == "eval_loss" or key.startswith(DATASET_KEY)
    ]
    levels = [key for key in last if key.startswith(SIGMA_KEY)]
    sigmas = [float(key.removeprefix(SIGMA_KEY)) for key in levels]
    ladders = [
        Series(f"step {line['step']}" if line["step"] else start_name, sigmas, [line[key] for key in levels])
        for line in history.table()[0]
    ]
    start = history.start or {}
    changes = [
        Series(label_of(key), steps, [100 * (value / start[key] - 1) for value in values(key)])
        for key in levels
        if start.get(key)
    ]
    return [
        lay_out("Held-out loss", "step", overall),
        lay_out("Loss by noise level", "σ (1 is pure noise)", ladders),
        lay_out(f"Change from the {start_name}, in %", "step", changes),
    ]


@functools.cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(source)
