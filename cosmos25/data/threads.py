"""Work ahead of a reader, in threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
