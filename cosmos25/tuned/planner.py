"""Choosing the fastest plan that fits the free memory, and saying what a run will cost in memory and hours."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.errors import InputError
from cosmos25.model.clip_shape import Shape, shape_name
from cosmos25.ranks import gathered
from cosmos25.tuned.cost_model import CostModel, Workload
from cosmos25.tuned.float8 import Float8Linear
from cosmos25.tuned.plan import BlockPlan, RecomputePlan

GIB = 2**30
DRIVER_BYTES = GIB  # of a card's nominal size, what the driver, its libraries and NCCL take
USABLE_SHARE = 0.92  # the rest is left to the allocator's fragmentation
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller; v2 names none

NONE, SELECTIVE = BlockPlan("none"), BlockPlan("selective")
CHUNKED, OFFLOADED = (BlockPlan("selective", offload, chunk_mlp=True) for offload in (False, True))
FULL, FULL_OFFLOADED = (BlockPlan("full", offload, chunk_mlp=True) for offload in (False, True))
# Each pair trades speed for memory, one block at a time. Offloading a block costs two copies of two tensors, far
# less than repeating its attention, so full recompute is for when the host has no room either.
SAVINGS = ((NONE, SELECTIVE), (CHUNKED, OFFLOADED), (CHUNKED, FULL), (FULL, FULL_OFFLOADED))

SMALLEST_GIB = 24
USED_SHARES = (0.6, 0.3)  # of a GPU's peak rate, at best and at worst
# In TFLOP a second, from NVIDIA's data sheets: dense bf16 with fp32 sums, and fp32 without TF32.
PEAK_RATES = {
    "RTX 4090 (24 GB)": (165, 83),
    "L40S (48 GB)": (362, 92),
    "A100 (80 GB)": (312, 19.5),
    "H100 SXM (80 GB)": (989, 67),
}


class Budget(NamedTuple):
    free: int
    host: float  # what may be offloaded

    @property
    def usable(self) -> int:
        return int(self.free * USABLE_SHARE)


def card_bytes(memory_gib: float) -> int:
    """What a card of this nominal size leaves to a run."""
    size = int(memory_gib * GIB)
    return size - min(DRIVER_BYTES, size // 8)


def measure_budget(transformer: CosmosTransformer3DModel, device: torch.device, memory_gib: float | None) -> Budget:
    """The least that any rank has, so that all choose one plan. Weights already on the device count as free."""
    host = min([psutil.virtual_memory().available, *memory_limits()]) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    placed = sum(parameter.nbytes for parameter in transformer.parameters() if parameter.device.type == device.type)
    if memory_gib is not None:
        free = card_bytes(memory_gib)
    elif device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached + placed
    else:
        free = host + placed
    # Pinned allocations are rounded up to a power of two. Without a GPU there is nowhere to offload to.
    budgets = gathered([(free, host // 2 if device.type == "cuda" else 0)])
    return Budget(*map(min, zip(*budgets, strict=True)))


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Slurm's and containers' caps on this process, which psutil does not look at. Control groups v2 and v1."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                limit = root / "sys/fs/cgroup" / controllers / folder / LIMIT_FILES[controllers]
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    yield int(text)


def choose_plan(
    transformer: CosmosTransformer3DModel,
    mode: str,
    *,
    device: torch.device,
    memory_gib: float | None = None,
    **step: Any,
) -> RecomputePlan:
    """The plan for `--gradient_checkpointing mode`. Call it on every rank, before the model is sharded.

    `step` has the arguments of `CostModel` and of the `Workload` of the largest clip. `memory_gib` is a card size to
    use instead of the free memory.
    """
    costs = _cost_model(transformer, **step)
    budget = measure_budget(transformer, device, memory_gib)
    if _generous_bound(costs) <= budget.usable:
        plan = next(_candidates(mode, costs.num_blocks))
        return replace(plan, remark=f"ample room in {budget.free / GIB:.1f} GiB")
    fitting = fastest_fitting(costs, mode, budget)
    if fitting is None:
        raise InputError(_does_not_fit(costs, mode, budget))
    return fitting


def describe_cost(
    transformer: CosmosTransformer3DModel,
    mode: str,
    *,
    device: torch.device,
    memory_gib: float | None = None,
    **step: Any,
) -> str:
    """What `choose_plan` would weigh and choose. The model may be on the meta device."""
    costs = _cost_model(transformer, **step)
    workload = costs.workload
    # A card named by its size is in another machine, whose host memory is not known here.
    budget = Budget(card_bytes(memory_gib), math.inf) if memory_gib else measure_budget(transformer, device, None)
    lines = [
        f"Counted for one device and one batch of {workload.batch_size} x {shape_name(workload.shape)} "
        f"({workload.tokens(transformer):,} tokens), in {'bf16' if workload.bf16 else 'fp32'}, "
        f"{'compiled' if workload.compile else 'not compiled'}.",
        f"{transformer.num_parameters():,} parameters, {costs.trained:,} trained: "
        f"weights {costs.weights / GIB:.1f} GiB, gradients {costs.gradients / GIB:.1f} GiB, "
        f"optimiser state {costs.optimizer_state / GIB:.1f} GiB.",
        f"{'every block with':<46}{'TFLOP':>10}{'peak GiB':>10}{'host GiB':>10}",
    ]
    for block in (NONE, SELECTIVE, CHUNKED, OFFLOADED, FULL, FULL_OFFLOADED):
        cost = costs.cost(RecomputePlan((block,) * costs.num_blocks))
        lines.append(f"{block!s:<46}{cost.flops / 1e12:>10,.1f}{cost.memory / GIB:>10.1f}{cost.offloaded / GIB:>10.1f}")
    choice = fastest_fitting(costs, mode, budget) or _does_not_fit(costs, mode, budget)
    return "\n".join([*lines, f"--gradient_checkpointing {mode}: {choice}"])


def _cost_model(
    transformer: CosmosTransformer3DModel, optimizer_bytes: int, shards: int = 1, compile: bool = False, **sizes: Any
) -> CostModel:
    return CostModel(transformer, Workload(compile=compile, **sizes), optimizer_bytes, shards)


def _generous_bound(costs: CostModel) -> int:
    """Several times what any plan needs. It spares a small run the seconds that counting takes."""
    workload = costs.workload
    tokens = workload.tokens(costs.transformer) + workload.batch_size * workload.text_tokens
    return 4 * costs.resident + (costs.num_blocks + 1) * tokens * costs.width * 4 * 100


def _candidates(mode: str, num_blocks: int) -> Iterator[RecomputePlan]:
    """Fastest first. Early blocks save first: what late blocks keep is freed before the early ones recompute."""
    if mode != "auto":
        yield from (RecomputePlan.uniform(num_blocks, mode, chunk_mlp=chunk_mlp) for chunk_mlp in (False, True))
        return
    for faster, smaller in SAVINGS:
        for count in range(num_blocks + 1):
            yield RecomputePlan((smaller,) * count + (faster,) * (num_blocks - count))


def fastest_fitting(costs: CostModel, mode: str, budget: Budget) -> RecomputePlan | None:
    # A plan that the user named is refused only if it cannot fit even without a margin.
    limit = budget.usable if mode == "auto" else budget.free
    for plan in _candidates(mode, costs.num_blocks):
        cost = costs.cost(plan)
        if cost.memory <= limit and cost.offloaded <= budget.host:
            host = f", and {cost.offloaded / GIB:.1f} GiB on the host" if cost.offloaded else ""
            return replace(
                plan, remark=f"a counted peak of {cost.memory / GIB:.1f} of {budget.free / GIB:.1f} GiB{host}"
            )
    return None


def _does_not_fit(costs: CostModel, mode: str, budget: Budget) -> str:
    options = map(costs.cost, _candidates(mode, costs.num_blocks))
    least = min(cost.memory for cost in options if cost.offloaded <= budget.host)
    workload, transformer = costs.workload, costs.transformer
    trains_all = costs.trained > transformer.num_parameters() / 2
    large_state = costs.optimizer_state * costs.shards >= 8 * costs.trained
    float8 = any(isinstance(module, Float8Linear) for module in transformer.modules())
    remedies = {
        "--gradient_checkpointing auto": mode != "auto",
        "a lower --train_batch_size with more --gradient_accumulation_steps": workload.batch_size > 1,
        "--mixed_precision bf16": not workload.bf16,
        "--compile on": not workload.compile,
        "--use_8bit_adam": trains_all and large_state,
        "the LoRA trainer": trains_all,
        "--float8_base": not trains_all and not float8,
        "several GPUs with accelerate_configs/fsdp2.yaml or --context_parallel_size": True,
        "smaller clips (--num_frames, --height, --width)": True,
    }
    return (
        f"a step on {workload.batch_size} x {shape_name(workload.shape)} needs at least {least / GIB:.1f} GiB "
        f"and a margin, {costs.resident / GIB:.1f} GiB of it whatever the plan, but the device has "
        f"{budget.free / GIB:.1f} GiB free. These would help: "
        f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )


def step_flops(transformer: CosmosTransformer3DModel, *, shape: Shape, batch_size: int, mode: str = "auto") -> int:
    """Of one batch's forward and backward pass. `auto` recomputes unless the step fits the smallest of the GPUs."""
    costs = CostModel(transformer, Workload(shape, batch_size), optimizer_bytes=8)
    if mode == "auto":
        fits = costs.cost(RecomputePlan.uniform(costs.num_blocks, "none")).memory < USABLE_SHARE * card_bytes(
            SMALLEST_GIB
        )
        mode = "none" if fits else "selective"
    return costs.cost(RecomputePlan.uniform(costs.num_blocks, mode)).flops


def describe_hours(flops_a_step: float, steps: int, *, bf16: bool = True) -> str:
    """Lines to print: a range of hours for each GPU. It is an estimate, and nothing in it was timed."""
    best, worst = USED_SHARES
    lines = [
        f"Estimated time on one GPU that the step fits on, for {steps:,} x {flops_a_step / 1e12:,.1f} TFLOP."
        f" This is the counted work at {worst:.0%} to {best:.0%} of the GPU's peak rate, not a measurement,"
        " and leaves out encoding, evaluation and saving:"
    ]
    for name, (bf16_rate, fp32_rate) in PEAK_RATES.items():
        at_peak = flops_a_step * steps / ((bf16_rate if bf16 else fp32_rate) * 1e12) / 3600
        least, most = at_peak / best, at_peak / worst
        hours = "under 0.1 hours" if most < 0.1 else f"{least:,.1f} to {most:,.1f} hours"
        lines.append(f"  {name:<18}{hours}")
    return "\n".join(lines)
