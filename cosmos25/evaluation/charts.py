"""Lay out line charts, and fill the pages that draw them as SVG."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jinja2
import numpy as np

from cosmos25.evaluation.scores import CEILING, ERRORS, FLOOR, STILL, Scores, describe, measures_in

# The plot's edges, in a picture of 480 by 250.
LEFT = 58
RIGHT = 464
TOP = 10
BOTTOM = 214
MAX_POINTS = 200
COUNTED_AXES = ("step", "frames ahead")  # whose ticks are whole numbers
PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
PAGES.globals["plot"] = {"LEFT": LEFT, "RIGHT": RIGHT, "TOP": TOP, "BOTTOM": BOTTOM}


class Series(NamedTuple):
    label: str
    x: Sequence[float]
    y: Sequence[float]


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    x_range: tuple[float, float]
    y_ticks: list[tuple[float, str]]
    lines: list[tuple[str, list[tuple[float, float]]]]


def lay_out(title: str, x_label: str, series: Sequence[Series]) -> Chart | None:
    """None when there is nothing to draw."""
    thinned = {each.label: _thinned(each) for each in series}
    drawn = {label: points for label, points in thinned.items() if len(points)}
    if not drawn:
        return None
    xs, ys = np.concatenate(list(drawn.values())).T
    x_ticks = _ticks(xs, least_spacing=1 if x_label in COUNTED_AXES else 0)
    y_ticks = _ticks(ys, least_spacing=0)

    def across(x: float) -> float:
        return round(float(np.interp(x, x_ticks[[0, -1]], [LEFT, RIGHT])), 1)

    def down(y: float) -> float:
        return round(float(np.interp(y, y_ticks[[0, -1]], [BOTTOM, TOP])), 1)

    lines = [(label, [(across(x), down(y)) for x, y in points]) for label, points in drawn.items()]
    x_labels = [(across(x), f"{x:.8g}") for x in x_ticks]
    y_labels = [(down(y), f"{y:.5g}") for y in y_ticks]
    return Chart(title, x_label, x_labels, (x_ticks[0], x_ticks[-1]), y_labels, lines)


def titles_of(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each measure among these names of scores, with its title and the name of its trivial guess."""
    titles = {}
    for name in measures_in(names):
        subject, guess = describe(name)
        kind = "Squared error, in standard deviations," if name in ERRORS else "PSNR, in dB,"
        titles[name] = f"{kind} on {subject}", guess
    titles["ssim"] = "SSIM", STILL
    titles["sharpness"] = "Sharpness of the parts that move, where the truth's is 1", ""
    return {name: title for name, title in titles.items() if name in names}


def horizon_charts(models: Mapping[str, Scores]) -> list[Chart]:
    """One for each measure. All models share the trivial guess and the VAE, so those are taken from the first."""
    first = next(iter(models.values()))
    charts = []
    for name, (title, guess) in titles_of(first).items():
        curves = {label: scores.get(name) for label, scores in models.items()}
        curves[guess] = first.get(name + FLOOR)
        curves["the VAE's round trip"] = first.get(name + CEILING)
        series = [Series(label, range(1, len(values) + 1), values) for label, values in curves.items() if values]
        charts.append(lay_out(title, "frames ahead", series))
    return list(filter(None, charts))


def render(page: str, **values: object) -> str:
    return PAGES.get_template(f"{page}.html.jinja").render(values)


def _thinned(series: Series) -> np.ndarray:
    """The finite points, as [count, 2]; the means of neighbours where there are too many to draw."""
    points = np.column_stack([series.x, series.y])
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= MAX_POINTS:
        return points
    return np.stack([part.mean(axis=0) for part in np.array_split(points, MAX_POINTS)])


def _ticks(values: np.ndarray, least_spacing: float) -> np.ndarray:
    """A few round numbers that span the values."""
    low, high = values.min(), values.max()
    if math.isclose(low, high):
        low, high = min(low, 0), max(high, 0)
    rough = max((high - low) / 5, least_spacing, abs(high) * 1e-3) or 1.0
    unit = 10.0 ** math.floor(math.log10(rough))
    spacing = unit * next(factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing), first + 1)
    return spacing * np.arange(first, last + 1)
