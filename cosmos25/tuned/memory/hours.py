"""From counted FLOPs to hours on common GPUs. This is an estimate, and nothing in it was timed."""

from typing import NamedTuple

from diffusers import CosmosTransformer3DModel

from cosmos25.tuned.memory.budget import USABLE_SHARE, card_bytes
from cosmos25.tuned.memory.cost import CostModel
from cosmos25.tuned.memory.rehearsal import Workload
from cosmos25.tuned.plan import Plan

SMALLEST_GIB = 24
USED_SHARES = (0.6, 0.3)  # of a GPU's peak rate, at best and at worst


class PeakRates(NamedTuple):
    """In TFLOP a second, from NVIDIA's data sheets: dense bf16 with fp32 sums, and fp32 without TF32."""

    bf16: float
    fp32: float


GPUS = {
    "RTX 4090 (24 GB)": PeakRates(165, 83),
    "L40S (48 GB)": PeakRates(362, 92),
    "A100 (80 GB)": PeakRates(312, 19.5),
    "H100 SXM (80 GB)": PeakRates(989, 67),
}


def step_flops(
    transformer: CosmosTransformer3DModel, *, shape: tuple[int, int, int], batch_size: int, mode: str = "auto"
) -> int:
    """Of one batch's forward and backward pass. `auto` recomputes unless the step fits the smallest of the GPUs."""
    costs = CostModel(transformer, Workload(shape, batch_size), optimizer_bytes=8)
    if mode == "auto":
        fits = costs.cost(Plan.uniform(costs.num_blocks, "none")).memory < USABLE_SHARE * card_bytes(SMALLEST_GIB)
        mode = "none" if fits else "selective"
    return costs.cost(Plan.uniform(costs.num_blocks, mode)).flops


def describe_hours(flops_a_step: float, steps: int, *, bf16: bool = True) -> str:
    """Lines to print: a range of hours for each GPU."""
    best, worst = USED_SHARES
    lines = [
        f"Estimated time on one GPU that the step fits on, for {steps:,} x {flops_a_step / 1e12:,.1f} TFLOP."
        f" This is the counted work at {worst:.0%} to {best:.0%} of the GPU's peak rate, not a measurement,"
        " and leaves out encoding, evaluation and saving:"
    ]
    for name, rates in GPUS.items():
        at_peak = flops_a_step * steps / ((rates.bf16 if bf16 else rates.fp32) * 1e12) / 3600
        least, most = at_peak / best, at_peak / worst
        hours = "under 0.1 hours" if most < 0.1 else f"{least:,.1f} to {most:,.1f} hours"
        lines.append(f"  {name:<18}{hours}")
    return "\n".join(lines)
