"""Measuring time and memory on a CPU or a GPU, and a tuned training step beside the stock one."""

import copy
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from cosmos25.tuned import apply_tuned_forward, choose_plan
from cosmos25.tuned.cost_model import Workload

ADAM_BYTES = 8
COLUMNS = ("step", "plan", "seconds (range)", "speed", "activation MiB", "first step, s", "loss", "gradient norm")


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


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, aligned for a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    padded = (map(str.ljust, row, widths) for row in (header, ["-" * width for width in widths], *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def sharing_weights(model: CosmosTransformer3DModel) -> CosmosTransformer3DModel:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


@dataclass
class Timing:
    name: str
    model: CosmosTransformer3DModel
    plan: str
    first_step: float = 0.0  # in seconds, with compiling
    activations: int | None = None  # None if it ran out of memory
    loss: float = math.nan
    gradient_norm: float = math.nan
    times: list[float] = field(default_factory=list)

    def row(self, baseline: "Timing") -> list[str]:
        if self.activations is None:
            return [self.name, "out of memory", *[""] * 6]
        median = statistics.median(self.times)
        return [
            self.name,
            self.plan,
            f"{median:.3f} ({min(self.times):.3f} to {max(self.times):.3f})",
            f"{statistics.median(baseline.times) / median:.2f}x",
            f"{self.activations / 2**20:,.0f}",
            f"{self.first_step:.0f}",
            f"{self.loss:.4f}",
            f"{self.gradient_norm:.4f}",
        ]


class StepTimer:
    """Times several ways to take a training step, on the same weights and inputs."""

    def __init__(self, model: CosmosTransformer3DModel, workload: Workload, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.workload = workload
        self.inputs = workload.random_inputs(model, self.device)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # At a learning rate of zero a step costs the same, and all keep the same weights and loss.
        self.optimizer = torch.optim.AdamW(self.trained, lr=0.0, fused=True)
        self.timings: list[Timing] = []

    def add_stock(self, compile: bool, checkpointing: bool) -> Timing:
        model = sharing_weights(self.model)
        blocks = model.transformer_blocks
        if compile:
            for block in blocks:
                block.compile()
        if checkpointing:
            model.enable_gradient_checkpointing()
        name = "stock" + " compiled" * compile + ", checkpointing" * checkpointing
        return self.add(Timing(name, model, f"{len(blocks) * checkpointing} of {len(blocks)} blocks recompute"))

    def add_tuned(self, mode: str) -> Timing:
        model = sharing_weights(self.model)
        plan = choose_plan(model, mode, device=self.device, optimizer_bytes=ADAM_BYTES, **vars(self.workload))
        apply_tuned_forward(model, plan=plan, compile=self.workload.compile)
        return self.add(Timing(f"tuned, {mode}", model, str(plan).partition(" (")[0]))

    def add(self, timing: Timing) -> Timing:
        """Take a first step, which compiles, and measure the memory of a pass whose gradients exist already."""
        self.timings.append(timing)
        with suppress(torch.OutOfMemoryError):
            timing.first_step = self.time_step(timing)
            timing.activations = peak_allocation(lambda: self._one_pass(timing), self.device)
        return timing

    def results(self, rounds: int) -> str:
        """The steps take turns, so that a busy machine or a hot GPU slows all alike."""
        fitting = [timing for timing in self.timings if timing.activations is not None]
        for timing in fitting * rounds:
            timing.times.append(self.time_step(timing))
        baseline = next((timing for timing in fitting if timing.name == "stock compiled"), fitting[0])
        return table(COLUMNS, [timing.row(baseline) for timing in self.timings])

    def _one_pass(self, timing: Timing) -> Tensor:
        loss = self.workload.loss(timing.model, self.inputs)
        loss.backward()
        return loss.detach()

    def step(self, timing: Timing) -> None:
        self.optimizer.zero_grad()
        loss = self._one_pass(timing)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        timing.loss, timing.gradient_norm = torch.stack([loss, norm]).tolist()

    def time_step(self, timing: Timing) -> float:
        return seconds(lambda: self.step(timing), self.device)
