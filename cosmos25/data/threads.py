"""Work ahead of a reader, in threads.

Threads suffice, since FFmpeg and hashlib release the interpreter's lock, and they copy no frames between processes.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, in order."""

    def work_on_job(job: Sequence[Item]) -> Generator[Result, None, None]:
        yield from map(work, job)

    jobs = ([item] for item in items)
    return interleave_ahead(work_on_job, jobs, threads)


def interleave_ahead(
    work: Callable[[Sequence[Item]], Generator[Result, None, None]],
    jobs: Iterable[Sequence[Item]],
    threads: int,
) -> Iterator[tuple[Item, Result]]:
    """`work` yields a result for each item of a job. Several jobs run at once, each one result ahead of the reader."""
    if threads == 0:
        for job in jobs:
            yield from zip(job, work(job), strict=True)
        return
    waiting = iter(jobs)
    running: deque[tuple[deque[Item], Generator, Future[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:

        def advance(items: deque[Item], results: Generator) -> None:
            future = pool.submit(next, results)
            running.append((items, results, future))

        def start_jobs(count: int) -> None:
            for job in islice(waiting, count):
                advance(deque(job), work(job))

        start_jobs(threads)
        while running:
            items, results, future = running.popleft()
            item = items.popleft()
            result = future.result()
            if items:
                advance(items, results)
            else:
                results.close()
                start_jobs(1)
            yield item, result
