"""Kernel launches, syncs, host time and memory of a LoRA step of 2B, on the mock GPU.

    python tests/mock_cuda/run.py --gib 140 benchmarks/launches.py

The mock's kernels take no time, so the seconds are the host's alone.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import mock_cuda
import torch

from cosmos25.checkup.measuring import StepTimer, table
from cosmos25.checkup.steps import ROBOT_SHAPE, VIDEO_SHAPE, build_model
from cosmos25.model.clip_shape import Shape, shape_name
from cosmos25.model.encoders import release_memory
from cosmos25.tuned.cost_model import Workload

SHAPES = {"robot": ROBOT_SHAPE, "video": VIDEO_SHAPE}
VARIANTS = {
    "example": lambda timer: timer.add_stock(compile=False, checkpointing=True),
    "stock": lambda timer: timer.add_stock(compile=True, checkpointing=False),
    "ours": lambda timer: timer.add_tuned("none"),
    "stock-checkpointing": lambda timer: timer.add_stock(compile=True, checkpointing=True),
    "ours-selective": lambda timer: timer.add_tuned("selective"),
}
ROUNDS = 5


def measure(shape: Shape, variant: str) -> list[str]:
    torch.compiler.reset()  # or a second shape would be compiled for sizes that vary
    release_memory()
    left_over = torch.cuda.memory_allocated()  # of the variants before
    device = torch.device("cuda")
    timer = StepTimer(build_model("2B", device), Workload(shape), device)
    timing = VARIANTS[variant](timer)
    timer.step(timing)

    torch.cuda.reset_peak_memory_stats()
    before = mock_cuda.counters()
    timer.step(timing)
    after = mock_cuda.counters()
    peak = (torch.cuda.max_memory_allocated() - left_over) / 2**30
    host_seconds = statistics.median(timer.time_step(timing) for _ in range(ROUNDS))
    counts = [f"{after[name] - before[name]:,}" for name in ("launches", "syncs")]
    return [shape_name(shape), timing.name, *counts, f"{1000 * host_seconds:.0f}", f"{peak:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    rows = [measure(SHAPES[shape], variant) for shape in args.shapes for variant in args.variants]
    print(table(["clip", "step", "launches", "syncs", "host ms", "GiB allocated"], rows))
