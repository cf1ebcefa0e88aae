"""What a step got through, the memory that it took, and its trace."""

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from cosmos25.evaluation.held_out import dataset_labels
from cosmos25.model.clip_shape import count_tokens
from cosmos25.storage.outputs import claim
from cosmos25.trainer_types import Cache, Clip

logger = logging.getLogger(__name__)


class Throughput:
    def __init__(self, caches: Sequence[Cache]) -> None:
        self.blended = dict(zip(dataset_labels(caches), caches, strict=True)) if len(caches) > 1 else {}
        self._drawn: Counter[str] = Counter()

    def measure(self, clips: Sequence[Clip], seconds: float) -> dict[str, float]:
        drawn = {name: sum(cache is each for _, cache, _ in clips) for name, each in self.blended.items()}
        self._drawn.update(drawn)
        tokens = sum(count_tokens(row) for *_, row in clips)
        rates = {"samples_per_second": len(clips) / seconds, "tokens_per_second": tokens / seconds}
        return rates | {f"share/{name}": count / len(clips) for name, count in drawn.items()}

    def log_shares(self) -> None:
        if self.blended and self._drawn:
            shares = (f"{name} {self._drawn[name] / self._drawn.total():.1%}" for name in self.blended)
            logger.info(f"Shares of the samples drawn since this start: {', '.join(shares)}")


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def profiling(trace: Path) -> torch.profiler.profile:
    """Three steps, after one to warm up."""
    claim(trace)
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(trace)),
        record_shapes=True,
        acc_events=True,
    )
