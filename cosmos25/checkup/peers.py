"""A training step of the tuned forward beside the plain alternatives, on the same weights and inputs."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cosmos25.checkup.measuring import peak_allocation, seconds, table
from cosmos25.checkup.random_models import sharing_weights
from cosmos25.tuned import apply_tuned_forward, choose_plan
from cosmos25.tuned.memory.rehearsal import Workload

ADAM_BYTES = 8
STOCK, STOCK_CHECKPOINTED = "stock", "stock, checkpointing"
COMPILED, COMPILED_CHECKPOINTED = "stock compiled", "stock compiled, checkpointing"
EQUAL_MEMORY = "stock compiled, at our memory"
TUNED, TUNED_SELECTIVE = "tuned, auto", "tuned, selective"
EVERYONE = (STOCK_CHECKPOINTED, STOCK, COMPILED_CHECKPOINTED, COMPILED, TUNED, TUNED_SELECTIVE, EQUAL_MEMORY)


@dataclass
class Contestant:
    name: str
    model: CosmosTransformer3DModel
    remark: str = ""
    first_step: float = 0.0  # in seconds, with compiling
    activations: int | None = None  # None if it ran out of memory
    loss: float = math.nan
    gradient_norm: float = math.nan
    times: list[float] = field(default_factory=list)

    @property
    def time(self) -> float:
        return statistics.median(self.times)


class Race:
    def __init__(self, model: CosmosTransformer3DModel, workload: Workload, device: torch.device) -> None:
        self.model, self.workload, self.device = model, workload, device
        self.inputs: dict[str, Tensor] = workload.random_inputs(model, device)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # At a learning rate of zero a step costs the same, and everyone keeps the same weights and loss.
        self.optimizer = torch.optim.AdamW(self.trained, lr=0.0, fused=True)
        self.contestants: dict[str, Contestant] = {}

    def enter(self, name: str) -> Contestant:
        """Set a contestant up, compile it, and measure the memory of a pass whose gradients exist already."""
        contestant = self.contestants[name] = Contestant(name, sharing_weights(self.model))
        contestant.remark = self._tune(contestant) if name.startswith("tuned") else self._set_up_stock(contestant)
        figures: list[Tensor] = []
        try:
            contestant.first_step = seconds(lambda: figures.extend(self.step(contestant)), self.device)
            contestant.loss, contestant.gradient_norm = (figure.item() for figure in figures)
            contestant.activations = peak_allocation(lambda: self._one_pass(contestant), self.device)
        except torch.OutOfMemoryError:
            contestant.remark = "out of memory"
        return contestant

    def _tune(self, contestant: Contestant) -> str:
        workload = self.workload
        sizes: dict[str, Any] = {"shape": workload.shape, "batch_size": workload.batch_size, "bf16": workload.bf16}
        mode = "auto" if contestant.name == TUNED else "selective"
        plan = choose_plan(
            self.model, mode, device=self.device, optimizer_bytes=ADAM_BYTES, compile=workload.compile, **sizes
        )
        apply_tuned_forward(contestant.model, plan=plan, compile=workload.compile)
        return str(plan).partition(" (")[0]

    def _set_up_stock(self, contestant: Contestant) -> str:
        blocks = list(contestant.model.transformer_blocks)
        for block in blocks if "compiled" in contestant.name else []:
            block.compile()
        share = self._share_for_our_memory() if contestant.name == EQUAL_MEMORY else "checkpointing" in contestant.name
        recomputing = blocks[: math.ceil(share * len(blocks))]

        def run_block(block: Any, *inputs: Any) -> Tensor:
            return checkpoint(block, *inputs, use_reentrant=False) if block in recomputing else block(*inputs)

        if recomputing:
            contestant.model.enable_gradient_checkpointing(run_block)
        return f"{len(recomputing)} of {len(blocks)} blocks recompute"

    def _share_for_our_memory(self) -> float:
        """Of the blocks, how many stock compiled must recompute to need no more than the tuned step."""
        most, least, ours = (self.contestants[name].activations for name in (COMPILED, COMPILED_CHECKPOINTED, TUNED))
        if most is None or least is None or ours is None or ours <= least:
            return 1.0
        return max(0.0, (most - ours) / (most - least))

    def _one_pass(self, contestant: Contestant) -> Tensor:
        loss = self.workload.loss(contestant.model, self.inputs)
        loss.backward()
        return loss.detach()

    def step(self, contestant: Contestant) -> tuple[Tensor, Tensor]:
        self.optimizer.zero_grad()
        loss = self._one_pass(contestant)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        return loss, norm

    def finishers(self) -> list[Contestant]:
        return [each for each in self.contestants.values() if each.activations is not None]

    def run(self, rounds: int) -> None:
        """In turns, so that a busy machine or a hot GPU slows all alike."""
        for _ in range(rounds):
            for each in self.finishers():
                each.times.append(seconds(lambda: self.step(each), self.device))  # noqa: B023

    def results(self) -> str:
        header = [
            "step",
            "plan",
            "seconds (range)",
            "speed",
            "activation MiB",
            "first step, s",
            "loss",
            "gradient norm",
        ]
        return table(header, list(self._rows(self.finishers())))

    def _rows(self, finishers: Sequence[Contestant]) -> Iterator[list[str]]:
        yardstick = next((each for each in finishers if each.name == COMPILED), finishers[0])
        for each in self.contestants.values():
            if each.activations is None:
                yield [each.name, each.remark, *[""] * 6]
                continue
            spread = f"{each.time:.3f} ({min(each.times):.3f} to {max(each.times):.3f})"
            figures = [
                f"{yardstick.time / each.time:.2f}x",
                f"{each.activations / 2**20:,.0f}",
                f"{each.first_step:.0f}",
            ]
            yield [each.name, each.remark, spread, *figures, f"{each.loss:.4f}", f"{each.gradient_norm:.4f}"]
