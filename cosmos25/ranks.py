"""Share work among the processes of `accelerate launch`. If one of them meets bad input, all of them stop."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from tqdm import tqdm

from cosmos25.errors import InputError, SyncedError

Item = TypeVar("Item")
# One process may wait hours for another's share. On the default group, NCCL's watchdog would end it in minutes.
TIMEOUT = timedelta(days=7)


class ConnectionLostError(InputError):
    """The other ranks cannot be reached, so nothing more can be done together."""


def join_processes() -> PartialState:
    # Unless told that it is on CPUs, PartialState leaves each launched process believing that it is alone.
    return PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())


def is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def on_all(work: Callable[..., Item], *arguments: object, is_ours: bool = True) -> list[Item]:
    """Call it on every rank. Returns each rank's result, or raises the first InputError on all, to be printed once."""
    if not dist.is_initialized():
        return [work(*arguments)]
    with _broadcasting_errors():
        result = work(*arguments) if is_ours else None
    return _all_gather(getattr(work, "__qualname__", ""), result)


def on_main(work: Callable[..., Item], *arguments: object) -> Item:
    """Call it on every rank. Only the main one works, and all get its result."""
    return on_all(work, *arguments, is_ours=is_main())[0]


def on_each_machine(work: Callable[..., Item], *arguments: object) -> Item:
    """Call it on every rank. The first on each machine works, and that machine's others get its result."""
    if not dist.is_initialized():
        return work(*arguments)
    place = join_processes().local_process_index
    return on_all(work, *arguments, is_ours=place == 0)[dist.get_rank() - place]


def gathered(items: Iterable[Item]) -> list[Item]:
    """Those of all ranks."""
    shares: list[list[Item]] = on_all(list, items)
    return list(chain(*shares))


def largest(*values: float) -> list[float]:
    """Each value's maximum over the ranks. It is cheap enough for every step, but is no part of `sync_errors`."""
    if not dist.is_initialized():
        return list(values)
    maxima = torch.tensor(values, dtype=torch.float64)
    try:
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group=_gloo_group(dist.group.WORLD))
    except RuntimeError as error:
        raise ConnectionLostError(_connection_lost(error)) from error
    return maxima.tolist()


@contextmanager
def sync_errors() -> Iterator[None]:
    """All ranks leave this block the same way: an InputError on any is raised on all, so all may catch it alike.

    Inside, ranks may talk only through this module. The others hear of an error at their next call to it.
    """
    with _broadcasting_errors():
        yield
    if dist.is_initialized():
        _all_gather("the end of a stage", None)


@contextmanager
def _broadcasting_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if dist.is_initialized() and not isinstance(error, SyncedError | ConnectionLostError):
            _all_gather("", error)
        raise


def _all_gather(stage: str, result: object) -> list:
    """Each rank's result. If one is an InputError, every rank raises it."""
    received: list = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(received, (stage, result), group=_gloo_group(dist.group.WORLD))
    except RuntimeError as error:
        raise ConnectionLostError(str(result) if isinstance(result, InputError) else _connection_lost(error)) from error
    stages, results = zip(*received, strict=True)
    for rank, other in enumerate(results):
        if isinstance(other, InputError):
            raise SyncedError(f"{other} (on process {rank})" if rank else str(other), is_main())
    if len(set(stages)) > 1:
        raise SyncedError(
            f"the processes are out of step, at {set(stages)}: give all the same files and flags", is_main()
        )
    return list(results)


def _connection_lost(error: RuntimeError) -> str:
    return f"another process has ended, and its log says why ({error})"


def our_part(items: Sequence[Item]) -> Sequence[Item]:
    """Neighbours stay together, since windows of one video are cheapest to decode in one go."""
    state = join_processes()
    first, last = (-(-len(items) * (state.process_index + offset) // state.num_processes) for offset in (0, 1))
    return items[first:last]


def progress(items: Iterable[Item], label: str, total: int, unit: str) -> Iterable[Item]:
    return tqdm(items, label, total, unit=unit, disable=not (is_main() and total))


@functools.cache
def _gloo_group(world: object) -> dist.ProcessGroup:
    try:
        return dist.new_group(backend="gloo", timeout=TIMEOUT)  # type: ignore[return-value]
    except RuntimeError as error:
        raise ConnectionLostError(
            "the processes cannot connect to each other over gloo: set GLOO_SOCKET_IFNAME to a network interface that"
            f" all machines share, such as eth0, and check the firewall ({error})"
        ) from error
