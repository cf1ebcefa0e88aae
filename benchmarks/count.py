"""Count what a step of the full-size models costs, on fake tensors: no GPU, no download and little memory.

python benchmarks/count.py [lora] [robot] [full] [cards] [clusters]
"""

import argparse
import itertools
import math
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from benchmarks.count_compiled import kept_by_compiled_block
from cosmos25.checkup.measuring import table
from cosmos25.checkup.random_models import ROBOT_SHAPE, SHAPES, build_model, shape_name
from cosmos25.tuned import Plan, store_base_in_float8
from cosmos25.tuned.memory.budget import Budget, card_bytes
from cosmos25.tuned.memory.cost import GIB, BlockCount, CostModel, add_up
from cosmos25.tuned.memory.planning import CHUNKED, FULL, NONE, OFFLOADED, SELECTIVE, fastest_fitting
from cosmos25.tuned.memory.rehearsal import Workload, rehearse, trained_parameters

META = torch.device("meta")
ADAM_BYTES, ADAM_8BIT_BYTES = 8, 2


def count_stock(size: str, workload: Workload, *, lora: bool, checkpointing: bool) -> BlockCount:
    models = [build_model(size, META, lora=lora, bf16=workload.bf16, blocks=blocks) for blocks in (1, 2)]
    for model in models if checkpointing else []:
        model.enable_gradient_checkpointing()
    return BlockCount.between(*(rehearse(model, workload, None) for model in models))


def compiled_rows(costs: CostModel, keeping: BlockCount, recomputing: BlockCount, *, lora: bool) -> list[list[str]]:
    """Stock with compiled blocks does stock's matmuls. Its peak is a lower bound: what is kept, and no temporaries."""
    workload, blocks = costs.workload, costs.num_blocks
    kept = kept_by_compiled_block(workload, lora=lora)

    def peak(count: int) -> int:
        return costs.resident + count * recomputing.added.kept + max(blocks - count, 1) * kept

    ours = costs.cost(Plan((NONE,) * blocks)).memory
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
    model, rows = build_model("2B", META, lora=lora), []
    for shape in shapes:
        workload = Workload(shape, batch_size)
        costs = CostModel(model, workload, ADAM_BYTES if lora else ADAM_8BIT_BYTES)
        counts = {
            "stock": count_stock("2B", workload, lora=lora, checkpointing=False),
            "stock, checkpointing": count_stock("2B", workload, lora=lora, checkpointing=True),
            **{f"tuned, {block}": costs.count(block) for block in (NONE, SELECTIVE, OFFLOADED, FULL)},
        }
        if shape == SHAPES[0]:
            eager = CostModel(model, replace(workload, compile=False), costs.optimizer_bytes)
            counts[f"tuned, {SELECTIVE}, not compiled"] = eager.count(SELECTIVE)
        for name, block in counts.items():
            cost = add_up([block] * costs.num_blocks, costs.resident)
            kept = block.added.kept / workload.tokens(model)
            figures = [f"{cost.flops / 1e12:,.1f}", f"{cost.traffic / 1e12:.2f}", f"{kept / 1e3:.1f}"]
            rows.append([shape_name(shape), name, *figures, f"{cost.memory / GIB:.1f}", f"{cost.offloaded / GIB:.1f}"])
        rows += compiled_rows(costs, counts["stock"], counts["stock, checkpointing"], lora=lora)
    print(
        table(["clip", "step", "TFLOP", "element-wise TB", "kept kB a token and block", "peak GiB", "host GiB"], rows)
    )


def print_cards() -> None:
    print("\nCounted: what `auto` picks for 14B LoRA (bf16, batch 1, AdamW), given enough host memory")
    rows = []
    for float8, shape in itertools.product((False, True), SHAPES):
        model = build_model("14B", META, lora=True)
        if float8:
            store_base_in_float8(model)
        costs, cells = CostModel(model, Workload(shape), ADAM_BYTES), []
        for card in (24, 48, 80):
            plan = fastest_fitting(costs, "auto", Budget(card_bytes(card), math.inf))
            cost = costs.cost(plan or Plan((OFFLOADED,) * costs.num_blocks))
            peak, host = f"{cost.memory / GIB:.1f}", f" + {cost.offloaded / GIB:.0f} host" * bool(cost.offloaded)
            cells.append(peak + host if plan else f"no ({peak})")
        rows.append([f"{'float8' if float8 else 'bf16'}, {costs.weights / GIB:.1f}", shape_name(shape), *cells])
    print(table(["weights, GiB", "clip", "GiB on a 24 GiB card", "on 48", "on 80"], rows))


def print_clusters() -> None:
    print(f"\nCounted: one GPU's share at {shape_name(SHAPES[-1])}, bf16, AdamW, {CHUNKED}, one clip a context group")
    rows = []
    for size, lora in itertools.product(("2B", "14B"), (True, False)):
        model = build_model(size, META, lora=lora)
        alone, shared = (CostModel(model, Workload(SHAPES[-1], context_size=ranks), ADAM_BYTES) for ranks in (1, 8))
        plan, gradients = Plan((CHUNKED,) * alone.num_blocks), 4 * trained_parameters(model)
        # In bf16, once for each pass. Cached text bypasses the projection.
        gathered = 2 * 2 * (model.num_parameters() - sum(each.numel() for each in model.crossattn_proj.parameters()))
        for engine, costs in itertools.product(("DDP", "FSDP2"), (alone, shared)):
            cells = []
            for gpus in (8, 64):
                cost = replace(costs, shards=gpus if engine == "FSDP2" else 1).cost(plan)
                ring = (gradients + (gathered if engine == "FSDP2" else gradients)) * (gpus - 1) / gpus
                cells += [f"{cost.memory / GIB:.1f}", f"{ring / 1e9:.1f}"]
            name = engine + " + context 8" * (costs is shared)
            rows.append([f"{size} {'LoRA' if lora else 'full'}", name, *cells, f"{cost.exchanged / 1e9:.1f}"])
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
