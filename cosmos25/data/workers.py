"""Share work among the processes of `accelerate launch`, and among threads within each."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

# One process may wait hours for another's share. On the default group, NCCL's watchdog would end it in minutes.
PATIENCE = timedelta(days=7)


def join_processes() -> PartialState:
    # Unless told that it is on CPUs, PartialState leaves each launched process believing that it is alone.
    return PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())


class Team:
    """The processes that build one cache together; a team of one when there is no launcher."""

    def __init__(self) -> None:
        state = join_processes()
        self.device, self.rank, self.size = state.device, state.process_index, state.num_processes
        self.is_main = self.rank == 0
        self._group: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Neighbours stay together, since windows of one video are cheapest to decode in one go."""
        first, last = (-(-len(items) * rank // self.size) for rank in (self.rank, self.rank + 1))
        return items[first:last]

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` in every process and return all the results. If it fails in one, it fails in all."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: Any = work()
        except SystemExit as failure:
            outcome = failure
        dist.all_gather_object(outcomes, outcome, group=self._group)
        for outcome in outcomes:
            if isinstance(outcome, SystemExit):
                raise outcome
        return outcomes

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Run `work` in the main process, and give every process its result."""
        results: list[Any] = self.together(lambda: work() if self.is_main else None)
        result: Result = results[0]
        return result

    def progress(self, items: Iterable[Item], label: str, total: int, unit: str) -> Iterable[Item]:
        bar: Iterable[Item] = tqdm(items, label, total, unit=unit, disable=not (self.is_main and total))
        return bar


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, in order, with threads that stay at most one result each ahead of the reader.

    Threads suffice, since FFmpeg and hashlib release the interpreter's lock, and they copy no frames between processes.
    """
    if threads == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def interleave_ahead(
    work: Callable[[Sequence[Item]], Generator[Result, None, None]], jobs: Iterable[Sequence[Item]], threads: int
) -> Iterator[tuple[Item, Result]]:
    """`work` yields a result for each item of a job. Several jobs run at once, each one result ahead of the reader."""
    if threads == 0:
        for job in jobs:
            yield from zip(job, work(job), strict=True)
        return
    waiting = iter(jobs)
    running: deque[tuple[deque[Item], Generator[Result, None, None], Future[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:

        def advance(items: deque[Item], results: Generator[Result, None, None]) -> None:
            running.append((items, results, pool.submit(next, results)))

        for job in islice(waiting, threads):
            advance(deque(job), work(job))
        while running:
            items, results, future = running.popleft()
            done = items.popleft(), future.result()
            if items:
                advance(items, results)
            else:
                results.close()
                for job in islice(waiting, 1):
                    advance(deque(job), work(job))
            yield done
