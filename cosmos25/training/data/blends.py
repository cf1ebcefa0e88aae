"""Train on several datasets: whether one record of the weights' inputs describes them all, and whose turn it is."""

import bisect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial

from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.keys import camera_key
from cosmos25.data.windows import RATE_SPREAD
from cosmos25.errors import InputError

Manifests = Mapping[str, Manifest]  # by their datasets' names


def check_blend(manifests: Manifests) -> None:
    """A dry run can only guess some manifests, and those are not compared."""
    manifests = {name: manifest for name, manifest in manifests.items() if not manifest.is_guessed}
    if manifests:
        check_columns(manifests)
        check_cameras(manifests)
        check_rates(manifests)
        check_framing(manifests)


def differences(manifests: Manifests, describe: Callable[[Manifest], object]) -> str | None:
    """What each dataset has, unless all have the same."""
    found = {name: str(describe(manifest)) for name, manifest in manifests.items()}
    if len(set(found.values())) == 1:
        return None
    return "; ".join(f"{name} has {description}" for name, description in found.items())


def check_columns(manifests: Manifests) -> None:
    for kind in ("actions", "states", "rewards"):  # Success is learnt only if all have it.
        if found := differences(manifests, partial(describe_size, kind)):
            raise InputError(f"datasets with different {kind} cannot be blended ({found}): give all the same columns")
    if len({str(manifest.extra_names) for manifest in manifests.values() if manifest.extra_names}) > 1:
        found = differences(manifests, lambda manifest: manifest.extra_names)
        raise InputError(f"the aligned columns differ ({found}): give them one order")
    action_columns = [manifest.actions.columns for manifest in manifests.values() if manifest.actions]
    if len({"state" in str(columns) for columns in action_columns}) > 1:
        found = differences(manifests, lambda manifest: manifest.actions and manifest.actions.columns)
        raise InputError(
            f"one dataset's actions are commands and another's are states ({found}): give them one --action_column"
        )


def describe_size(kind: str, manifest: Manifest) -> str:
    columns = manifest.robot_columns.get(kind)
    return f"{columns.size} numbers" if columns else f"no {kind}"


def check_cameras(manifests: Manifests) -> None:
    layouts = [tiled_cameras(manifest) for manifest in manifests.values() if manifest.cameras]
    for layout in layouts[1:]:
        is_reordered = layout != layouts[0] and set(layout) == set(layouts[0])
        if len(layout) != len(layouts[0]) or is_reordered:
            found = differences(manifests, tiled_cameras)
            raise InputError(f"the datasets' cameras lie differently ({found}): give all one --camera, in one order")


def check_framing(manifests: Manifests) -> None:
    untiled = {name: manifest for name, manifest in manifests.items() if not manifest.tiled}
    if untiled and (found := differences(untiled, lambda manifest: f"the framing {manifest.framing or 'crop'}")):
        raise InputError(f"the datasets are framed differently ({found}): preprocess the cropped one into a new folder")


def tiled_cameras(manifest: Manifest) -> list[str]:
    return [camera_key(camera.name) for camera in manifest.cameras] if manifest.tiled else []


def check_rates(manifests: Manifests) -> None:
    rates = [manifest.fps for manifest in manifests.values()]
    if max(rates) <= min(rates) * (1 + RATE_SPREAD):
        return
    found = differences(manifests, lambda manifest: f"{manifest.fps:g} frames a second")
    action_rates = [round(each.fps * each.actions.frame_skip) for each in manifests.values() if each.actions]
    if action_rates:
        raise InputError(
            f"an action lasts longer in one dataset than in another ({found}):"
            f" encode them all with --fps {math.gcd(*action_rates)}, and say with --action_type whether actions are"
            " targets or changes"
        )
    raise InputError(f"one blend has one rate ({found}): encode them all with --fps {min(rates):g}")


def counts_among(samples: int, shares: Sequence[float]) -> list[int]:
    """How many of the run's first `samples` come from each dataset.

    The first dataset takes evenly spaced places, the second evenly spaced ones among the rest, and so on. So every
    part of the run has the asked shares, and nothing has to be replayed to resume.
    """
    exact_shares = [Fraction(share) for share in shares]
    counts = []
    for dataset, share in enumerate(exact_shares):
        count = math.floor(samples * share / sum(exact_shares[dataset:]) + Fraction(1, 2)) if share else 0
        counts.append(count)
        samples -= count
    return counts


def locate_in_blend(index: int, shares: Sequence[float]) -> tuple[int, int]:
    """The dataset that sample `index` comes from, and how many samples that dataset gave before it."""
    before = counts_among(index, shares)
    after = counts_among(index + 1, shares)
    dataset = next(number for number in range(len(shares)) if after[number] > before[number])
    return dataset, before[dataset]


def epoch_size(sizes: Sequence[int], shares: Sequence[float] | None, strategy: str) -> int:
    """The samples until the first dataset, or every dataset, has given each of its clips."""
    weights = shares or sizes
    ends = [
        bisect.bisect_left(range(sys.maxsize), size, key=lambda samples: counts_among(samples, weights)[dataset])
        for dataset, size in enumerate(sizes)
        if weights[dataset]
    ]
    return min(ends) if strategy == "first_exhausted" else max(ends)
