"""Count what a step of the full-size models costs, on fake tensors: no GPU, no download and little memory.

python benchmarks/count.py [lora] [full] [cards] [clusters]
"""

import argparse
import itertools
import math
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from benchmarks.step_models import SHAPES, build_model, print_table, shape_name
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


def print_step_costs(shapes: list[tuple[int, int, int]], *, lora: bool) -> None:
    print(f"\nCounted: 2B, {'LoRA, AdamW' if lora else 'full fine-tune, 8-bit AdamW'}, bf16, batch 1, no encoders")
    model, rows = build_model("2B", META, lora=lora), []
    for shape in shapes:
        workload = Workload(shape)
        costs = CostModel(model, workload, ADAM_BYTES if lora else ADAM_8BIT_BYTES)
        counts = {
            "baseline, no recompute": count_stock("2B", workload, lora=lora, checkpointing=False),
            "baseline, full checkpointing": count_stock("2B", workload, lora=lora, checkpointing=True),
            **{f"tuned, {block}": costs.count(block) for block in (NONE, SELECTIVE, OFFLOADED, FULL)},
        }
        if shape == SHAPES[0]:
            eager = CostModel(model, replace(workload, compile=False), costs.optimizer_bytes)
            counts[f"tuned, {SELECTIVE}, not compiled"] = eager.count(SELECTIVE)
        for name, block in counts.items():
            cost = add_up([block] * costs.num_blocks, costs.resident)
            kept = block.added.kept / workload.tokens(model)
            figures = [f"{cost.flops / 1e12:,.0f}", f"{cost.traffic / 1e12:.2f}", f"{kept / 1e3:.1f}"]
            rows.append([shape_name(shape), name, *figures, f"{cost.memory / GIB:.1f}", f"{cost.offloaded / GIB:.1f}"])
    print_table(["clip", "step", "TFLOP", "element-wise TB", "kept kB a token and block", "peak GiB", "host GiB"], rows)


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
    print_table(["weights, GiB", "clip", "GiB on a 24 GiB card", "on 48", "on 80"], rows)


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
    print_table(header, rows)


TABLES = {
    "lora": lambda: print_step_costs(SHAPES, lora=True),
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
    for table in args.tables or TABLES:
        TABLES[table]()


if __name__ == "__main__":
    main(parse_args())
