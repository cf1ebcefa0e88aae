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
    return interleave_ahead(lambda job: (work(item) for item in job), ([item] for item in items), threads)


def interleave_ahead(
    work: Callable[[Sequence[Item]], Generator[Result, None, None]], jobs: Iterable[Sequence[Item]], threads: int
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
