"""Interleave several datasets, so that a sample's dataset follows from its index alone."""

import math
from collections.abc import Sequence
from fractions import Fraction


def locate_in_blend(index: int, weights: Sequence[float]) -> tuple[int, int]:
    """(the dataset that sample `index` comes from, how many samples that dataset gave before it).

    The first dataset takes evenly spaced places, the second evenly spaced ones among the rest, and so on. So every
    stretch of the run has the asked shares, and nothing has to be replayed to resume.
    """
    shares = [Fraction(weight) for weight in weights]
    for dataset, weight in enumerate(shares):
        share = weight / sum(shares[dataset:])
        taken = math.floor(index * share + Fraction(1, 2))
        if math.floor((index + 1) * share + Fraction(1, 2)) > taken:
            return dataset, taken
        index -= taken
    raise ValueError("a blend needs at least one dataset")


def epoch_size(sizes: Sequence[int], shares: Sequence[float] | None, strategy: str) -> int:
    """The samples until the first dataset, or every dataset, has given each of its clips."""
    weights = shares or sizes
    ends = [samples_until(dataset, size, weights) for dataset, size in enumerate(sizes) if weights[dataset]]
    return min(ends) if strategy == "first_exhausted" else max(ends)


def samples_until(dataset: int, count: int, weights: Sequence[float]) -> int:
    """The length of the shortest run that holds `count` samples of `dataset`: locate_in_blend, backwards."""
    shares = [Fraction(weight) for weight in weights]
    length = math.ceil((count - Fraction(1, 2)) * sum(shares[dataset:]) / shares[dataset])
    for earlier in reversed(range(dataset)):
        passed_on = 1 - shares[earlier] / sum(shares[earlier:])
        length = math.floor((length - Fraction(1, 2)) / passed_on) + 1
    return length
