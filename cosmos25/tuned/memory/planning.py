"""Choosing the fastest plan that fits, and saying what a run will cost."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.errors import fail
from cosmos25.model.clip_shape import TEXT_TOKENS
from cosmos25.tuned.context_parallel import check_heads
from cosmos25.tuned.float8 import Float8Linear
from cosmos25.tuned.memory.budget import Budget, card_bytes, measure_budget
from cosmos25.tuned.memory.cost import GIB, CostModel
from cosmos25.tuned.memory.rehearsal import Workload, trained_parameters
from cosmos25.tuned.plan import BlockPlan, Plan

NONE, SELECTIVE = BlockPlan("none"), BlockPlan("selective")
CHUNKED, OFFLOADED = (BlockPlan("selective", offload, chunk_mlp=True) for offload in (False, True))
FULL, FULL_OFFLOADED = (BlockPlan("full", offload, chunk_mlp=True) for offload in (False, True))
# Each pair trades speed for memory, one block at a time. Offloading a block costs two copies of two tensors, far
# less than repeating its attention, so full recompute is for when the host has no room either.
SAVINGS = ((NONE, SELECTIVE), (CHUNKED, OFFLOADED), (CHUNKED, FULL), (FULL, FULL_OFFLOADED))


def choose_plan(
    transformer: CosmosTransformer3DModel,
    mode: str,
    *,
    shape: tuple[int, int, int],
    batch_size: int,
    device: torch.device,
    bf16: bool,
    optimizer_bytes: int,
    shards: int = 1,
    context_size: int = 1,
    memory_gib: float | None = None,
    compile: bool = False,
) -> Plan:
    """The plan for `--gradient_checkpointing mode`. Call it on every rank, before the model is sharded.

    `shape` is the largest clip's frames, height and width in pixels, `optimizer_bytes` the optimiser's and the EMA's
    state on the device for one trained parameter, and `memory_gib` a card size to use instead of the free memory.
    """
    costs = _cost_model(transformer, Workload(shape, batch_size, bf16, compile, context_size), optimizer_bytes, shards)
    budget = measure_budget(transformer, device, memory_gib)
    if _generous_bound(costs) <= budget.usable:
        plan = next(_candidates(mode, costs.num_blocks))
        return replace(plan, remark=f"ample room in {budget.free / GIB:.1f} GiB")
    return fastest_fitting(costs, mode, budget) or fail(_does_not_fit(costs, mode, budget))


def describe_cost(
    transformer: CosmosTransformer3DModel,
    *,
    mode: str,
    shape: tuple[int, int, int],
    batch_size: int,
    device: torch.device,
    bf16: bool,
    optimizer_bytes: int,
    shards: int = 1,
    context_size: int = 1,
    memory_gib: float | None = None,
    compile: bool = False,
) -> str:
    """What `choose_plan` would weigh and choose. The model may be on the meta device."""
    workload = Workload(shape, batch_size, bf16, compile, context_size)
    costs = _cost_model(transformer, workload, optimizer_bytes, shards)
    # A card named by its size is in another machine, whose host memory is not known here.
    budget = Budget(card_bytes(memory_gib), math.inf) if memory_gib else measure_budget(transformer, device, None)
    lines = [
        f"Counted for one device and one batch of {batch_size} x {'x'.join(map(str, shape))} "
        f"({workload.tokens(transformer):,} tokens), in {'bf16' if bf16 else 'fp32'}, "
        f"{'compiled' if compile else 'not compiled'}.",
        f"{transformer.num_parameters():,} parameters, {trained_parameters(transformer):,} trained: "
        f"weights {costs.weights / GIB:.1f} GiB, gradients {costs.gradients / GIB:.1f} GiB, "
        f"optimiser state {costs.optimizer_state / GIB:.1f} GiB.",
        f"{'every block with':<46}{'TFLOP':>10}{'peak GiB':>10}{'host GiB':>10}",
    ]
    for block in (NONE, SELECTIVE, CHUNKED, OFFLOADED, FULL, FULL_OFFLOADED):
        cost = costs.cost(Plan((block,) * costs.num_blocks))
        lines.append(f"{block!s:<46}{cost.flops / 1e12:>10,.1f}{cost.memory / GIB:>10.1f}{cost.offloaded / GIB:>10.1f}")
    plan = fastest_fitting(costs, mode, budget)
    verdict = plan or _does_not_fit(costs, mode, budget)
    return "\n".join([*lines, f"--gradient_checkpointing {mode}: {verdict}"])


def _cost_model(transformer: CosmosTransformer3DModel, workload: Workload, state_bytes: int, shards: int) -> CostModel:
    check_heads(transformer.config.num_attention_heads, workload.context_size)
    return CostModel(transformer, workload, state_bytes, shards)


def _generous_bound(costs: CostModel) -> int:
    """Several times what any plan needs. It spares a small run the seconds that a rehearsal takes."""
    config, workload = costs.transformer.config, costs.workload
    tokens = workload.tokens(costs.transformer) + workload.batch_size * TEXT_TOKENS
    width = config.num_attention_heads * config.attention_head_dim
    return 4 * costs.resident + (costs.num_blocks + 1) * tokens * width * 4 * 100


def _candidates(mode: str, num_blocks: int) -> Iterator[Plan]:
    """Fastest first. Early blocks save first: what late blocks keep is freed before the early ones recompute."""
    if mode != "auto":
        yield from (Plan.uniform(num_blocks, mode, chunk_mlp=chunk_mlp) for chunk_mlp in (False, True))
        return
    for faster, smaller in SAVINGS:
        for count in range(num_blocks + 1):
            yield Plan((smaller,) * count + (faster,) * (num_blocks - count))


def fastest_fitting(costs: CostModel, mode: str, budget: Budget) -> Plan | None:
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
    trains_all = trained_parameters(transformer) > transformer.num_parameters() / 2
    large_state = costs.optimizer_state * costs.shards >= 8 * trained_parameters(transformer)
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
        f"a step on {workload.batch_size} x {'x'.join(map(str, workload.shape))} needs at least {least / GIB:.1f} GiB "
        f"and a margin, {costs.resident / GIB:.1f} GiB of it whatever the plan, but the device has "
        f"{budget.free / GIB:.1f} GiB free. These would help: "
        f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )
