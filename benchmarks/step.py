"""Time a training step beside stock Diffusers + PEFT, eager and with compiled blocks, on random weights.

    python benchmarks/step.py [case ...]

A GPU runs the whole 2B model, and a CPU two of its blocks. The host case has 28 blocks so narrow that their arithmetic
takes next to no time. Nothing is downloaded.
"""

import argparse
import contextlib
import math
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from diffusers import AutoencoderKLWan
from torch.utils.checkpoint import checkpoint

from benchmarks.count import SHAPES, print_step_costs
from benchmarks.step_bf16 import bf16_through_fp32, cpu_lacks_bf16, matmul_rate
from cosmos25.checkup.measuring import StepTimer, Timing, seconds, sharing_weights
from cosmos25.checkup.steps import ROBOT_SHAPE, build_model, compare_with_stock
from cosmos25.cli.device import device_name
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import TEXT_TOKENS, shape_name
from cosmos25.model.released_configs import SIZES
from cosmos25.tuned import compile_problem
from cosmos25.tuned.cost_model import Workload

ALL_BLOCKS, CPU_BLOCKS, HOST_TEXT_TOKENS = SIZES["2B"][1], 2, 16


class Case(NamedTuple):
    shape: tuple[int, int, int]
    batch_size: int = 1
    size: str = "2B"


CASES = {
    "host": Case((13, 32, 32), size="narrow"),
    "1024": Case((13, 256, 256)),
    "robot": Case(ROBOT_SHAPE),
    "robot-8": Case(ROBOT_SHAPE, batch_size=8),
    **{shape_name(shape): Case(shape) for shape in SHAPES},
}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", help=f"Any of {', '.join(CASES)}. The default is all on a GPU, and the first two on a CPU.")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--trainer", choices=["lora", "full"], default="lora")
    add("--mixed_precision", choices=["bf16", "no"], default="bf16")
    add("--compile", choices=["on", "off"], default="on")
    add("--blocks", type=int, help="The default is 2 on a CPU, and all on a GPU.")
    add("--shape", type=int, nargs=3, action="append", default=[], metavar=("FRAMES", "HEIGHT", "WIDTH"))
    add("--rounds", type=int, default=3, help="Timed steps of each variant; the host case takes ten times as many.")
    add("--skip", nargs="+", choices=["check", "vae", "count", "eager"], default=[])
    args = parser.parse_args(argv)
    on_gpu = args.device.type == "cuda"
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no case named {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if any(min(shape) < 1 or shape[0] % 4 != 1 or shape[1] % 16 or shape[2] % 16 for shape in args.shape):
        parser.error("--shape takes 4k+1 frames, and sides that are multiples of 16")
    chosen = [CASES[name] for name in args.cases] + [Case(tuple(shape)) for shape in args.shape]
    args.cases = chosen or list(CASES.values())[: None if on_gpu else 2]
    if args.blocks is None:
        args.blocks = ALL_BLOCKS if on_gpu else CPU_BLOCKS
    if min(args.blocks, args.rounds) < 1:
        parser.error("--blocks and --rounds must be at least 1")
    args.lora, args.bf16, args.compile = args.trainer == "lora", args.mixed_precision == "bf16", args.compile == "on"
    return args


def vae_seconds(args: argparse.Namespace, shape: tuple[int, int, int]) -> float:
    """Encoding one clip. A share of the model's blocks is charged for the same share of the picture."""
    frames, height, width = shape
    share = args.blocks / ALL_BLOCKS
    sides = [max(16, round(side * share**0.5 / 16) * 16) for side in (height, width)]
    dtype = torch.bfloat16 if args.bf16 and args.device.type == "cuda" else torch.float32
    vae = AutoencoderKLWan().type(dtype).to(args.device).requires_grad_(False)
    clip = torch.randn(1, 3, frames, *sides, device=args.device, dtype=dtype)
    vae.encode(clip[:, :, :5])
    return seconds(lambda: vae.encode(clip), args.device) * share * height * width / math.prod(sides)


def add_variants(timer: StepTimer, *, eager: bool, compiled: bool) -> None:
    if eager:
        timer.add_stock(compile=False, checkpointing=True)
        timer.add_stock(compile=False, checkpointing=False)
    if compiled:
        least = timer.add_stock(compile=True, checkpointing=True).activations
        most = timer.add_stock(compile=True, checkpointing=False).activations
    ours = timer.add_tuned("auto").activations
    timer.add_tuned("selective")
    if compiled:
        add_stock_at_our_memory(timer, share_to_recompute(least, most, ours))


def share_to_recompute(least: int | None, most: int | None, ours: int | None) -> float:
    """Of the blocks, how many stock compiled must recompute to need no more than the tuned step."""
    if most is None or least is None or ours is None or ours <= least:
        return 1.0
    return max(0.0, (most - ours) / (most - least))


def add_stock_at_our_memory(timer: StepTimer, share: float) -> None:
    model = sharing_weights(timer.model)
    blocks = list(model.transformer_blocks)
    for block in blocks:
        block.compile()
    recomputing = blocks[: math.ceil(share * len(blocks))]

    def run_block(block: torch.nn.Module, *inputs: object) -> torch.Tensor:
        return checkpoint(block, *inputs, use_reentrant=False) if block in recomputing else block(*inputs)

    if recomputing:
        model.enable_gradient_checkpointing(run_block)
    timer.add(Timing("stock compiled, at our memory", model, f"{len(recomputing)} of {len(blocks)} blocks recompute"))


def compare(args: argparse.Namespace, case: Case) -> None:
    is_host = case.size == "narrow"
    blocks = ALL_BLOCKS if is_host else args.blocks
    model = build_model(case.size, args.device, lora=args.lora, bf16=args.bf16, blocks=blocks)
    text_tokens = HOST_TEXT_TOKENS if is_host else TEXT_TOKENS
    workload = Workload(case.shape, case.batch_size, args.bf16, args.compile, text_tokens=text_tokens)
    clips = f"{case.batch_size} x {shape_name(case.shape)}"
    print(f"\n{clips}, {workload.tokens(model):,} tokens, {blocks} {case.size} blocks")
    torch.compiler.reset()  # or this case would be compiled for sizes that vary
    timer = StepTimer(model, workload, args.device)
    # Narrow blocks would time the detour through fp32, and not the host.
    with bf16_through_fp32() if args.emulate and not is_host else contextlib.nullcontext():
        add_variants(timer, eager="eager" not in args.skip, compiled=args.compile)
        print(timer.results(args.rounds * (10 if is_host else 1)), flush=True)
    if "vae" not in args.skip and not is_host:
        print(f"Encoding in the step, as Diffusers' example does, adds {vae_seconds(args, case.shape):.2f} s a clip.")


def main(args: argparse.Namespace) -> None:
    on_gpu = args.device.type == "cuda"
    if on_gpu and args.device.index is not None:
        torch.cuda.set_device(args.device)
    if args.compile and (problem := compile_problem(args.device)):
        raise InputError(f"cannot compile on this machine ({problem}): pass --compile off")
    args.emulate = args.bf16 and not on_gpu and cpu_lacks_bf16()
    with bf16_through_fp32() if args.emulate else contextlib.nullcontext():
        dtype, size = torch.bfloat16 if args.bf16 else torch.float32, 8192 if on_gpu else 2048
        rate = matmul_rate(args.device, dtype, size, size)
        print(f"Measured on {device_name(args.device)}, {torch.get_num_threads()} threads, torch {torch.__version__}.")
        print(f"Matmul rate in {dtype}: {rate / 1e12:.3g} TFLOP/s.")
        if args.emulate:
            print("This CPU has no bf16 matmul unit: for every variant, real-width bf16 matmuls run through fp32.")
        if "check" not in args.skip:
            stock = build_model("2B", args.device, lora=args.lora, bf16=args.bf16, blocks=3)
            print(*compare_with_stock(stock, args.device, args.bf16), sep="\n")
            del stock
    for case in args.cases:
        compare(args, case)
    if "count" not in args.skip:
        print_step_costs(SHAPES[:1], lora=args.lora)


if __name__ == "__main__":
    main(parse_args())
