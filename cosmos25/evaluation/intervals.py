"""Estimates with their confidence intervals. Where there are too few values, the ends are infinite."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    value: float
    low: float = -math.inf
    high: float = math.inf


def mean_of(values: ArrayLike) -> Estimate:
    """By Student's t."""
    values = np.asarray(values, float)
    mean = float(values.mean())
    if len(values) < 2:
        return Estimate(mean)
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * stats.sem(values))
    return Estimate(mean, mean - margin, mean + margin)


def share_of(outcomes: ArrayLike) -> Estimate:
    """By Wilson's interval. An outcome may be a mean over repeats."""
    outcomes = np.asarray(outcomes, float)
    low, high = stats.binomtest(round(outcomes.sum()), len(outcomes)).proportion_ci(CONFIDENCE, method="wilson")
    share = float(outcomes.mean())
    return Estimate(share, min(float(low), share), max(float(high), share))


def correlation_of(one: np.ndarray, other: np.ndarray) -> Estimate:
    """Pearson's. What never varies follows nothing."""
    if not (np.ptp(one) and np.ptp(other)):
        return Estimate(0.0, 0.0, 0.0)
    result = stats.pearsonr(one, other)
    return Estimate(float(result.statistic), *map(float, result.confidence_interval(CONFIDENCE)))


def chance_of_difference(differences: np.ndarray) -> float:
    """The p-value of a paired t-test, or of the sign test where that shows all there is."""
    if len(differences) < 2 or not differences.any():
        return 1.0
    untied = differences[differences != 0]
    if not np.ptp(np.abs(untied)):  # Then only their signs are evidence, as with successes.
        return float(stats.binomtest(int((untied > 0).sum()), len(untied)).pvalue)
    return float(stats.ttest_1samp(differences, 0).pvalue)


def are_significant(chances: ArrayLike) -> np.ndarray:
    """By Holm's rule, which allows one false finding among them all in 20 evaluations."""
    chances = np.asarray(chances, float)
    order = np.argsort(chances)
    limits = (1 - CONFIDENCE) / np.arange(len(chances), 0, -1)
    return np.logical_and.accumulate(chances[order] <= limits)[np.argsort(order)]


def mostly_wins(leads: ArrayLike) -> bool:
    """By the sign test, so that no single episode decides."""
    signs = np.sign(leads)
    wins = int((signs > 0).sum())
    return bool(wins and stats.binomtest(wins, int(np.abs(signs).sum()), alternative="greater").pvalue < 1 - CONFIDENCE)
