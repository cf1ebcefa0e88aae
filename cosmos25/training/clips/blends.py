"""Datasets can be trained on together only if one record of the weights' inputs describes them all."""

import logging
import math
from collections.abc import Callable, Mapping

from cosmos25.data.windows import RATE_SPREAD
from cosmos25.errors import InputError
from cosmos25.trainer_types import ROBOT_KINDS, Record

logger = logging.getLogger(__name__)


def check_blend(manifests: Mapping[str, Record]) -> None:
    """The manifests are by their datasets' names. A dry run can only guess some, and those are not compared."""
    if not (manifests := {name: each for name, each in manifests.items() if "is_guessed" not in each}):
        return

    def differences(fact: Callable[[Record], object]) -> str | None:
        found = {name: str(fact(manifest)) for name, manifest in manifests.items()}
        return "; ".join(map(" has ".join, found.items())) if len(set(found.values())) > 1 else None

    for kind in ROBOT_KINDS:
        if found := differences(lambda each: f"{each[kind]['size']} numbers" if kind in each else f"no {kind}"):  # noqa: B023
            raise InputError(
                f"datasets with different {kind} cannot be blended ({found}): give all the same columns of one robot"
            )
    if len({str(each["extra_names"]) for each in manifests.values() if each.get("extra_names")}) > 1:
        raise InputError(
            f"the aligned columns differ ({differences(lambda each: each.get('extra_names'))}): give them one order"
        )
    tiles = [_tiles(manifest) for manifest in manifests.values() if "cameras" in manifest]
    if any(len(each) != len(tiles[0]) or (each != tiles[0] and set(each) == set(tiles[0])) for each in tiles):
        raise InputError(
            f"the datasets' cameras lie differently ({differences(_tiles)}): give them the same --camera, in one order"
        )

    rates = [manifest["fps"] for manifest in manifests.values()]
    found = differences(lambda each: f"{each['fps']:g} frames a second")
    is_one_rate = max(rates) <= min(rates) * (1 + RATE_SPREAD)
    actions = [manifest["actions"] for manifest in manifests.values() if "actions" in manifest]
    if not actions:
        if not is_one_rate:
            logger.warning(f"The datasets' rates differ ({found}), and the weights record the first: --fps sets one")
        return
    if not is_one_rate:
        common = math.gcd(*(round(rate * each["frame_skip"]) for rate, each in zip(rates, actions, strict=True)))
        raise InputError(
            f"an action lasts longer in one dataset than in another ({found}): encode them all with --fps {common}"
        )
    if len({"state" in str(each["columns"]) for each in actions}) > 1:
        found = differences(lambda each: each["actions"]["columns"])
        raise InputError(
            f"one dataset's actions are commands and another's are states ({found}): give them one --action_column"
        )


def _tiles(manifest: Record) -> list[str]:
    return [camera["name"].rpartition(".")[2] for camera in manifest["cameras"]] if manifest.get("tiled") else []
