"""Share work among the processes of `accelerate launch`. If one of them refuses its input, all of them stop."""

import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from tqdm import tqdm

from cosmos25.errors import InputError

Item = TypeVar("Item")
# One process may wait hours for another's share. On the default group, NCCL's watchdog would end it in minutes.
PATIENCE = timedelta(days=7)


def join_processes() -> PartialState:
    # Unless told that it is on CPUs, PartialState leaves each launched process believing that it is alone.
    return PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())


def is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def on_all(work: Callable[..., Item], *arguments: object) -> list[Item]:
    """Call it on every rank. Returns each rank's result, or raises the first refusal on all, to be printed once."""
    if not dist.is_initialized():
        return [work(*arguments)]
    outcomes: list = [None] * dist.get_world_size()
    try:
        outcome: Item | SystemExit = work(*arguments)
    except SystemExit as refusal:
        outcome = refusal
    dist.all_gather_object(outcomes, outcome, group=_patient_group(dist.group.WORLD))
    for outcome in outcomes:
        if isinstance(outcome, SystemExit):
            raise outcome if is_main() else InputError(1)
    return outcomes


def on_main(work: Callable[..., Item], *arguments: object) -> Item:
    """Call it on every rank. Only the main one works, and all get its result."""
    results: list = on_all(lambda: work(*arguments) if is_main() else None)
    return results[0]


def on_each_machine(work: Callable[..., Item], *arguments: object) -> Item:
    """Call it on every rank. The first on each machine works, and that machine's others get its result."""
    if not dist.is_initialized():
        return work(*arguments)
    place = join_processes().local_process_index
    results: list = on_all(lambda: None if place else work(*arguments))
    return results[dist.get_rank() - place]


def our_part(items: Sequence[Item]) -> Sequence[Item]:
    """Neighbours stay together, since windows of one video are cheapest to decode in one go."""
    state = join_processes()
    first, last = (-(-len(items) * (state.process_index + offset) // state.num_processes) for offset in (0, 1))
    return items[first:last]


def progress(items: Iterable[Item], label: str, total: int, unit: str) -> Iterable[Item]:
    return tqdm(items, label, total, unit=unit, disable=not (is_main() and total))


@functools.cache
def _patient_group(world: object) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=PATIENCE)  # type: ignore[return-value]
