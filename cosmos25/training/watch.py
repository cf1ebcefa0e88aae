"""What goes on around the steps: prefetching, stop signals, saving by the clock, throughput and the profiler."""

import argparse
import contextlib
import logging
import math
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch
from accelerate import Accelerator

from cosmos25.training.selection import count_tokens

logger = logging.getLogger(__name__)
REQUEUE_STATUS = 75  # EX_TEMPFAIL: stopped on request, with a checkpoint to go on from
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class Watch:
    """A context around the loop. A rank's `notes` travel with the step's metrics, so all ranks act together."""

    def __init__(self, args: argparse.Namespace, accelerator: Accelerator, caches: Sequence[Any]) -> None:
        self.args, self.accelerator, self.caches = args, accelerator, caches
        self.wants_checkpoint = False
        self._is_signalled = self._is_stopping = False
        self._profiler: torch.profiler.profile | None = None
        self._cleanup = contextlib.ExitStack()
        self._drawn: Counter[str] = Counter()
        self._upcoming: Future[Any] | None = None
        self._waited = 0.0

    def __enter__(self) -> Self:
        self._last_saved = time.monotonic()
        self._loader = self._cleanup.enter_context(ThreadPoolExecutor(1))
        for number in STOP_SIGNALS:
            self._cleanup.callback(signal.signal, number, signal.signal(number, self._note_signal))
        if self.args.profile and self.accelerator.is_main_process:
            profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
                on_trace_ready=lambda done: done.export_chrome_trace(str(self.args.output_dir / "trace.json")),
                record_shapes=True,
                acc_events=True,
            )
            self._profiler = self._cleanup.enter_context(profiler)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        if len(self.caches) > 1 and self._drawn:
            shares = (f"{cache.name} {self._drawn[cache.name] / self._drawn.total():.1%}" for cache in self.caches)
            logger.info(f"Shares of the samples drawn since this start: {', '.join(shares)}")

    def _note_signal(self, number: int, _: object) -> None:
        self._is_signalled = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C interrupts at once

    def fetch(self, load: Callable[[int], Any], step: int) -> Any:
        """`load(step)`, which was begun during the step before. Steps must come in order."""
        asked = time.perf_counter()
        data = (self._upcoming or self._loader.submit(self._pinned, load, step)).result()
        self._upcoming = self._loader.submit(self._pinned, load, step + 1)
        self._waited = time.perf_counter() - asked
        return data

    def _pinned(self, load: Callable[[int], Any], step: int) -> Any:
        batches, clips = load(step)
        if self.accelerator.device.type == "cuda":
            with torch.cuda.device(self.accelerator.device):  # a new thread would open a context on GPU 0
                for batch in batches:
                    batch |= {key: value.pin_memory() for key, value in batch.items() if torch.is_tensor(value)}
        return batches, clips

    def notes(self) -> dict[str, float]:
        is_overdue = time.monotonic() - self._last_saved > 60 * (self.args.checkpointing_minutes or math.inf)
        figures = {"data_wait_seconds": self._waited, "peak_memory_gib": peak_bytes(self.accelerator.device) / 2**30}
        return figures | {"signalled": self._is_signalled, "overdue": is_overdue}

    def finish_step(self, line: dict[str, float], clips: Sequence[tuple[int, Any, Any]]) -> dict[str, float]:
        """Take the ranks' requests out of a step's metrics, and add its throughput and each dataset's share."""
        line = dict(line)
        self._is_stopping = bool(line.pop("signalled"))
        self.wants_checkpoint = bool(line.pop("overdue")) or self._is_stopping
        line["samples_per_second"] = len(clips) / line["step_seconds"]
        line["tokens_per_second"] = sum(count_tokens(row) for *_, row in clips) / line["step_seconds"]
        self._drawn.update(drawn := Counter(cache.name for _, cache, _ in clips))
        if len(self.caches) > 1:
            line |= {f"share/{cache.name}": drawn[cache.name] / len(clips) for cache in self.caches}
        if self._profiler:
            self._profiler.step()
        return line

    def after_checkpoint(self, step: int) -> None:
        """Restart the clock, and exit if a signal asked for this checkpoint."""
        self._last_saved = time.monotonic()
        if self._is_stopping:
            logger.info(f"Saved and stopped after step {step}. Go on with --resume_from_checkpoint latest")
            self.accelerator.wait_for_everyone()  # the first rank to exit makes the launcher end the others
            sys.exit(REQUEUE_STATUS)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
