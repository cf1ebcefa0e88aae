"""Count what a step of the full-size models costs, on fake tensors: no GPU, no download and little memory.

python benchmarks/count.py [lora] [robot] [full] [cards] [clusters]
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from benchmarks.count_compiled import kept_by_compiled_block
from cosmos25.checkup.measuring import ADAM_BYTES, table
from cosmos25.checkup.steps import ROBOT_SHAPE, VIDEO_SHAPE, build_model
from cosmos25.model.clip_shape import shape_name
from cosmos25.tuned import BlockPlan, RecomputePlan, store_base_in_float8
from cosmos25.tuned.cost_model import (
    BlockCount,
    CostModel,
    FakeRanks,
    StepCount,
    Workload,
    add_up,
    count_step,
    fake_copy,
)
from cosmos25.tuned.forward import Tuning, install
from cosmos25.tuned.op_counter import ATTENTION, ATTENTION_BACKWARD, MATMULS, OpCounter, aten
from cosmos25.tuned.planner import CHUNKED, FULL, GIB, NONE, OFFLOADED, SELECTIVE, Budget, card_bytes, fastest_fitting
from cosmos25.tuned.pointwise import Kernels

SHAPES = [VIDEO_SHAPE, (93, 432, 768), (93, 704, 1280)]
ADAM_8BIT_BYTES = 2
MOVE_NOTHING = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
NOT_ELEMENTWISE = (*MATMULS, ATTENTION, ATTENTION_BACKWARD, *MOVE_NOTHING)


class TrafficCounter(OpCounter):
    """Also counts the bytes that element-wise operations read and write. A fused kernel touches each tensor once."""

    traffic = 0

    def fuse(self, function: Callable[..., object]) -> Callable[..., object]:
        fused = super().fuse(function)

        def counted(*inputs: object) -> object:
            outputs = fused(*inputs)
            self._add(inputs, outputs)
            return outputs

        return counted

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        offloaded = self.offloaded
        outputs = super().__torch_dispatch__(func, types, args, kwargs)
        is_elementwise = func.namespace == "aten" and not func.is_view and func.overloadpacket not in NOT_ELEMENTWISE
        if is_elementwise and not self._fusing and self.offloaded == offloaded:
            self._add(args, outputs)
        return outputs

    def _add(self, *trees: object) -> None:
        tensors = (leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor))
        # An expanded tensor is read from a storage smaller than itself.
        self.traffic += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class CountingRanks(FakeRanks):
    sent_bytes = 0

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self.sent_bytes += rows[sent[0] :].nbytes
        return super().all_to_all(rows, sent, received)


class FullCount(NamedTuple):
    """What the planner counts, and the bytes that it has no use for."""

    step: StepCount
    traffic: int  # through element-wise operations
    exchanged: int  # sent to the other ranks of the context group


def weightless_model(size: str, *, lora: bool) -> CosmosTransformer3DModel:
    """With the text projection, which takes memory although cached text bypasses it."""
    model = build_model(size, torch.device("meta"), lora=lora)
    widths = model.config.crossattn_proj_in_channels, model.config.encoder_hidden_states_channels
    projection = nn.Linear(*widths, device="meta", dtype=torch.bfloat16 if lora else torch.float32)
    model.crossattn_proj = nn.Sequential(projection, nn.GELU()).requires_grad_(False)
    return model


def count_blocks(
    model: CosmosTransformer3DModel, workload: Workload, blocks: int, plan: BlockPlan, *, stock: bool = False
) -> FullCount:
    counter, ranks = TrafficCounter(), CountingRanks(workload.context_size)
    with FakeTensorMode():
        fake = fake_copy(model, workload, blocks)
        if not stock:
            kernels = Kernels(counter.fuse) if workload.compile else Kernels()
            install(fake, Tuning(RecomputePlan((plan,) * blocks), kernels, ranks))
        elif plan != NONE:
            fake.enable_gradient_checkpointing()
        return FullCount(count_step(fake, workload, counter), counter.traffic, ranks.sent_bytes)


class ModelCount(NamedTuple):
    block: BlockCount
    traffic: int
    exchanged: int


def count_model(
    model: CosmosTransformer3DModel, workload: Workload, plan: BlockPlan, *, stock: bool = False
) -> ModelCount:
    """Each block after the first adds what the second does."""
    one, two = (count_blocks(model, workload, blocks, plan, stock=stock) for blocks in (1, 2))
    further = len(model.transformer_blocks) - 1
    traffic = one.traffic + further * (two.traffic - one.traffic)
    exchanged = one.exchanged + further * (two.exchanged - one.exchanged)
    return ModelCount(BlockCount.between(one.step, two.step), traffic, exchanged)


def compiled_rows(costs: CostModel, keeping: BlockCount, recomputing: BlockCount, *, lora: bool) -> list[list[str]]:
    """Stock with compiled blocks does stock's matmuls. Its peak is a lower bound: what is kept, and no temporaries."""
    workload, blocks = costs.workload, costs.num_blocks
    kept = kept_by_compiled_block(workload, lora=lora)

    def peak(count: int) -> int:
        return costs.resident + count * recomputing.added.kept + max(blocks - count, 1) * kept

    ours = costs.cost(RecomputePlan((NONE,) * blocks)).memory
    for_our_memory = next((count for count in range(blocks) if peak(count) <= ours), blocks)
    variants = {"": 0, ", checkpointing": blocks, f", {for_our_memory} blocks recompute for our memory": for_our_memory}
    rows = []
    for name, count in variants.items():
        flops = add_up([recomputing] * count + [keeping] * (blocks - count), 0).flops
        average = (
            (count * recomputing.added.kept + (blocks - count) * kept) / blocks / workload.tokens(costs.transformer)
        )
        figures = [f"{flops / 1e12:,.1f}", "", f"{average / 1e3:.1f}", f"over {peak(count) / GIB:.1f}", "0.0"]
        rows.append([shape_name(workload.shape), f"stock compiled{name}", *figures])
    return rows


def print_robot_costs() -> None:
    for batch_size in (1, 8):
        print_step_costs([ROBOT_SHAPE], lora=True, batch_size=batch_size)


def print_step_costs(shapes: list[tuple[int, int, int]], *, lora: bool, batch_size: int = 1) -> None:
    trainer = "LoRA, AdamW" if lora else "full fine-tune, 8-bit AdamW"
    print(f"\nCounted: 2B, {trainer}, bf16, batch {batch_size}, no encoders")
    model, rows = weightless_model("2B", lora=lora), []
    for shape in shapes:
        workload = Workload(shape, batch_size)
        costs = CostModel(model, workload, ADAM_BYTES if lora else ADAM_8BIT_BYTES)
        counts = {
            "stock": count_model(model, workload, NONE, stock=True),
            "stock, checkpointing": count_model(model, workload, FULL, stock=True),
            **{f"tuned, {block}": count_model(model, workload, block) for block in (NONE, SELECTIVE, OFFLOADED, FULL)},
        }
        if shape == SHAPES[0]:
            counts[f"tuned, {SELECTIVE}, not compiled"] = count_model(
                model, replace(workload, compile=False), SELECTIVE
            )
        for name, (block, traffic, _) in counts.items():
            cost = add_up([block] * costs.num_blocks, costs.resident)
            kept = block.added.kept / workload.tokens(model)
            figures = [f"{cost.flops / 1e12:,.1f}", f"{traffic / 1e12:.2f}", f"{kept / 1e3:.1f}"]
            rows.append([shape_name(shape), name, *figures, f"{cost.memory / GIB:.1f}", f"{cost.offloaded / GIB:.1f}"])
        rows += compiled_rows(costs, counts["stock"].block, counts["stock, checkpointing"].block, lora=lora)
    print(
        table(["clip", "step", "TFLOP", "element-wise TB", "kept kB a token and block", "peak GiB", "host GiB"], rows)
    )


def print_cards() -> None:
    print("\nCounted: what `auto` picks for 14B LoRA (bf16, batch 1, AdamW), given enough host memory")
    rows = []
    for float8, shape in itertools.product((False, True), SHAPES):
        model = weightless_model("14B", lora=True)
        if float8:
            store_base_in_float8(model)
        costs, cells = CostModel(model, Workload(shape), ADAM_BYTES), []
        for card in (24, 48, 80):
            plan = fastest_fitting(costs, "auto", Budget(card_bytes(card), math.inf))
            cost = costs.cost(plan or RecomputePlan((OFFLOADED,) * costs.num_blocks))
            peak, host = f"{cost.memory / GIB:.1f}", f" + {cost.offloaded / GIB:.0f} host" * bool(cost.offloaded)
            cells.append(peak + host if plan else f"no ({peak})")
        rows.append([f"{'float8' if float8 else 'bf16'}, {costs.weights / GIB:.1f}", shape_name(shape), *cells])
    print(table(["weights, GiB", "clip", "GiB on a 24 GiB card", "on 48", "on 80"], rows))


def print_clusters() -> None:
    print(f"\nCounted: one GPU's share at {shape_name(SHAPES[-1])}, bf16, AdamW, {CHUNKED}, one clip a context group")
    rows = []
    for size, lora in itertools.product(("2B", "14B"), (True, False)):
        model = weightless_model(size, lora=lora)
        plan = RecomputePlan((CHUNKED,) * len(model.transformer_blocks))
        gradients = 4 * model.num_parameters(only_trainable=True)
        # In bf16, once for each pass. Cached text bypasses the projection.
        gathered = 2 * 2 * (model.num_parameters() - sum(each.numel() for each in model.crossattn_proj.parameters()))
        for engine, ranks in itertools.product(("DDP", "FSDP2"), (1, 8)):
            workload, cells = Workload(SHAPES[-1], context_size=ranks), []
            for gpus in (8, 64):
                cost = CostModel(model, workload, ADAM_BYTES, shards=gpus if engine == "FSDP2" else 1).cost(plan)
                ring = (gradients + (gathered if engine == "FSDP2" else gradients)) * (gpus - 1) / gpus
                cells += [f"{cost.memory / GIB:.1f}", f"{ring / 1e9:.1f}"]
            name = engine + " + context 8" * (ranks > 1)
            exchanged = count_model(model, workload, CHUNKED).exchanged if ranks > 1 else 0
            rows.append([f"{size} {'LoRA' if lora else 'full'}", name, *cells, f"{exchanged / 1e9:.1f}"])
    header = ["model", "split", "8 GPUs: peak GiB", "GB sent", "64 GPUs: peak GiB", "GB sent", "all-to-all GB"]
    print(table(header, rows))


TABLES = {
    "lora": lambda: print_step_costs(SHAPES, lora=True),
    "robot": print_robot_costs,
    "full": lambda: print_step_costs(SHAPES[:1], lora=False),
    "cards": print_cards,
    "clusters": print_clusters,
}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help="default: all")
    args = parser.parse_args(argv)
    if unknown := set(args.tables) - TABLES.keys():
        parser.error(f"no table named {', '.join(sorted(unknown))}; choose from {', '.join(TABLES)}")
    return args


def main(args: argparse.Namespace) -> None:
    for name in args.tables or TABLES:
        TABLES[name]()


if __name__ == "__main__":
    main(parse_args())
