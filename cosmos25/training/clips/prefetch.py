"""Load the next step's batches while this one runs.

In a thread, not a DataLoader's worker process: that would pass every clip through shared memory, of which Docker
allows 64 MB, and a scheduler's signal that kills the worker would end the run before it could save.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from accelerate.utils import recursively_apply

from cosmos25.trainer_types import Batch, Clip

Step = tuple[list[Batch], list[Clip]]
Load = Callable[[int], Step]


class Prefetcher:
    """Stands in for a trainer's `load(step)`. Steps must come in order."""

    def __init__(self, load: Load, device: torch.device) -> None:
        self.load, self.device = load, device
        self.waited_seconds = 0.0
        self._thread = ThreadPoolExecutor(1)
        self._upcoming: Future[Step] | None = None

    def __call__(self, step: int) -> Step:
        asked = time.perf_counter()
        data = (self._upcoming or self._thread.submit(self._pinned, step)).result()
        self._upcoming = self._thread.submit(self._pinned, step + 1)
        self.waited_seconds = time.perf_counter() - asked
        return data

    def next_step_fails(self) -> bool:
        """Waits until the next step is loaded."""
        return self._upcoming is not None and self._upcoming.exception() is not None

    def close(self) -> None:
        self._thread.shutdown()

    def _pinned(self, step: int) -> Step:
        batches, clips = self.load(step)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # a new thread would open a context on GPU 0
                batches = recursively_apply(torch.Tensor.pin_memory, batches)
        return batches, clips
