"""Measuring time, memory and the matmul rate on a CPU or a GPU."""

import os
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def cpu_time() -> float:
    """With that of finished child processes, such as the C++ compiler."""
    return time.process_time() + os.times().children_user + os.times().children_system


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    # One thread's CPU time is its wall time on an idle machine, and on a busy one leaves the other programs out.
    clock = cpu_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    wait()
    start = clock()
    work()
    wait()
    return clock() - start


def peak_allocation(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` holds at once, as the allocator itself reports them."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def matmul_rate(device: torch.device, dtype: torch.dtype, rows: int, width: int) -> float:
    """FLOP a second, at best, of a product laid out as in a linear layer's backward pass."""
    left, right = (torch.randn(size, width, device=device, dtype=dtype) for size in (rows, width))
    return 2 * rows * width**2 / min(seconds(lambda: left @ right, device) for _ in range(8))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, aligned for a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    padded = (map(str.ljust, row, widths) for row in (header, ["-" * width for width in widths], *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
