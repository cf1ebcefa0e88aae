"""Time a training step of a plain Diffusers + PEFT loop against the tuned one, on random weights of the 2B model.

    python benchmarks/step.py

A CPU runs two blocks on 1,024 tokens, and a GPU the whole model at three clip sizes. Nothing is downloaded.
"""

import argparse
import contextlib
import copy
import functools
import math
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from torch import Tensor

from benchmarks.count import ADAM_BYTES, count_stock, print_step_costs
from benchmarks.step_bf16 import bf16_through_fp32, cpu_lacks_bf16
from benchmarks.step_device import matmul_rate, peak_allocation, seconds
from benchmarks.step_models import SHAPES, build_model, print_table, shape_name
from cosmos25.errors import fail
from cosmos25.model.released_configs import SIZES
from cosmos25.tuned import BlockPlan, Plan, apply_tuned_forward, choose_plan, compile_problem
from cosmos25.tuned.memory.cost import GIB, CostModel, add_up
from cosmos25.tuned.memory.rehearsal import Workload, trained_parameters

CPU_SHAPE, CPU_BLOCKS = (13, 256, 256), 2
CHECK_SHAPE = (5, 64, 128)
BASELINE = "baseline, full checkpointing"


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--trainer", choices=["lora", "full"], default="lora")
    parser.add_argument("--mixed_precision", choices=["bf16", "no"], default="bf16")
    parser.add_argument("--compile", choices=["on", "off"], default="on")
    parser.add_argument("--blocks", type=int, help="default: 2 on a CPU, all on a GPU")
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--rounds", type=int, default=2, help="timed steps of each variant; the median is printed")
    parser.add_argument("--skip", nargs="+", choices=["check", "vae", "count"], default=[])
    args = parser.parse_args(argv)
    on_gpu = args.device.type == "cuda"
    args.shape = [tuple(shape) for shape in args.shape or (SHAPES if on_gpu else [CPU_SHAPE])]
    if args.blocks is None:
        args.blocks = SIZES["2B"][1] if on_gpu else CPU_BLOCKS
    if min(args.blocks, args.rounds) < 1:
        parser.error("--blocks and --rounds must be at least 1")
    if any(min(shape) < 1 or shape[0] % 4 != 1 or shape[1] % 16 or shape[2] % 16 for shape in args.shape):
        parser.error("--shape takes 4k+1 frames, and sides that are multiples of 16")
    args.lora, args.bf16, args.compile = args.trainer == "lora", args.mixed_precision == "bf16", args.compile == "on"
    return args


@dataclass
class Variant:
    name: str
    model: CosmosTransformer3DModel
    optimizer: torch.optim.Optimizer
    flops: int
    counted_activations: int
    activations: int = 0
    loss: float = 0.0
    times: list[float] = field(default_factory=list)


def sharing_weights(model: CosmosTransformer3DModel) -> CosmosTransformer3DModel:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def all_gradients(model: CosmosTransformer3DModel, workload: Workload, inputs: dict[str, Tensor]) -> list[Tensor]:
    model.zero_grad()
    loss = workload.loss(model, inputs)
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def check_against_stock(args: argparse.Namespace) -> None:
    """Three real-width blocks, one under each kind of plan, against the stock model in fp32."""
    stock = build_model("2B", args.device, lora=args.lora, bf16=args.bf16, blocks=3)
    plan = Plan((BlockPlan("full", True), BlockPlan("selective", True, True), BlockPlan("none")))
    tuned = sharing_weights(stock)
    apply_tuned_forward(tuned, plan=plan, compile=args.compile and args.device.type == "cuda")
    exact, mixed = Workload(CHECK_SHAPE, 2, bf16=False), Workload(CHECK_SHAPE, 2, bf16=args.bf16)
    inputs = exact.random_inputs(stock, args.device)
    theirs, ours = (all_gradients(model, mixed, inputs) for model in (stock, tuned))
    for parameter in stock.parameters():
        parameter.data = parameter.data.float()
    truth = all_gradients(stock, exact, inputs)

    def errors(found: list[Tensor]) -> Tensor:
        return torch.stack([(one - true).norm() / true.norm() for one, true in zip(found, truth, strict=True)])

    worst = errors(all_gradients(tuned, exact, inputs)).max().item()
    print(f"Tuned against stock, loss and every gradient: in fp32 at worst {worst:.1e} relative.")
    if args.bf16:
        print(f"Mean distance of bf16 from fp32: stock {errors(theirs).mean():.2e}, tuned {errors(ours).mean():.2e}.")
    if not worst < 1e-4:
        fail("the tuned forward differs from the stock model on this device. Train with --forward stock.")
    torch.compiler.reset()  # or the kernels below would be compiled for sizes that vary


def make_variants(args: argparse.Namespace, model: CosmosTransformer3DModel, workload: Workload) -> list[Variant]:
    # At a rate of zero a step costs the same, and all variants keep the same weights and loss.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    plain, fused = torch.optim.AdamW(trained, lr=0.0), torch.optim.AdamW(trained, lr=0.0, fused=True)
    variants = []
    for checkpointing in (True, False):
        stock = sharing_weights(model)
        if checkpointing:
            stock.enable_gradient_checkpointing()
        blocks = count_stock("2B", workload, lora=args.lora, checkpointing=checkpointing)
        cost = add_up([blocks] * args.blocks, resident=0)
        name = BASELINE if checkpointing else "baseline, no recompute"
        variants.append(Variant(name, stock, plain, cost.flops, cost.memory))
    automatic = choose_plan(
        model,
        "auto",
        shape=workload.shape,
        batch_size=1,
        device=args.device,
        bf16=args.bf16,
        optimizer_bytes=2 * ADAM_BYTES,
        compile=args.compile,
    )
    print(f"auto: {automatic}")
    costs = CostModel(model, workload, ADAM_BYTES)
    for name, plan in (("tuned, auto", automatic), ("tuned, selective", Plan.uniform(args.blocks, "selective"))):
        tuned = sharing_weights(model)
        apply_tuned_forward(tuned, plan=plan, compile=args.compile)
        cost = costs.cost(plan)
        variants.append(Variant(name, tuned, fused, cost.flops, cost.memory - costs.resident))
    return variants


def train_step(variant: Variant, workload: Workload, inputs: dict[str, Tensor]) -> None:
    variant.optimizer.zero_grad()
    workload.loss(variant.model, inputs).backward()
    torch.nn.utils.clip_grad_norm_(variant.model.parameters(), 1.0)
    variant.optimizer.step()


def warm_up(variant: Variant, workload: Workload, inputs: dict[str, Tensor], device: torch.device) -> bool:
    """Compile, then measure the memory of a pass whose gradients exist already. False if the variant does not fit."""

    def one_pass() -> None:
        loss = workload.loss(variant.model, inputs)
        loss.backward()
        variant.loss = loss.item()

    try:
        train_step(variant, workload, inputs)
        variant.activations = peak_allocation(one_pass, device)
    except torch.OutOfMemoryError:
        print(f"{variant.name}: out of memory")
        return False
    return True


def vae_seconds(args: argparse.Namespace, shape: tuple[int, int, int]) -> float:
    """Encoding one clip. A share of the model's blocks is charged for the same share of the picture."""
    frames, height, width = shape
    share = args.blocks / SIZES["2B"][1]
    sides = [max(16, round(side * share**0.5 / 16) * 16) for side in (height, width)]
    dtype = torch.bfloat16 if args.bf16 and args.device.type == "cuda" else torch.float32
    vae = AutoencoderKLWan().type(dtype).to(args.device).requires_grad_(False)
    clip = torch.randn(1, 3, frames, *sides, device=args.device, dtype=dtype)
    vae.encode(clip[:, :, :5])
    return seconds(lambda: vae.encode(clip), args.device) * share * height * width / math.prod(sides)


def compare(args: argparse.Namespace, model: CosmosTransformer3DModel, workload: Workload, rate: float) -> None:
    tokens = workload.tokens(model)
    print(f"\n{shape_name(workload.shape)}, {tokens:,} tokens, {args.blocks} blocks")
    encoding = None if "vae" in args.skip else vae_seconds(args, workload.shape)
    inputs = workload.random_inputs(model, args.device)
    variants = [each for each in make_variants(args, model, workload) if warm_up(each, workload, inputs, args.device)]
    if not variants:
        return
    for _ in range(args.rounds):
        for variant in variants:
            variant.times.append(seconds(functools.partial(train_step, variant, workload, inputs), args.device))

    resident = sum(parameter.nbytes for parameter in model.parameters()) + trained_parameters(model) * (4 + ADAM_BYTES)
    first = statistics.median(variants[0].times)

    def row(name: str, variant: Variant, extra: float) -> list[str]:
        time = statistics.median(variant.times) + extra
        return [
            name,
            f"{time:.2f} ({min(variant.times) + extra:.2f} to {max(variant.times) + extra:.2f})",
            f"{first / time:.2f}x",
            f"{tokens / time:,.0f}",
            f"{variant.flops / time / rate:.0%}",
            f"{(resident + variant.activations) / GIB:.2f}",
            f"{variant.activations / 2**20:,.0f} / {variant.counted_activations / 2**20:,.0f}",
            f"{variant.loss:.4f}",
        ]

    rows = [row(variant.name, variant, 0.0) for variant in variants]
    if encoding is not None and variants[0].name == BASELINE:
        rows.insert(1, row(f"{variants[0].name}, with the VAE", variants[0], encoding))
    header = ["step", "seconds", "speed", "tokens/s", "of matmul rate", "peak GiB", "activation MiB / counted", "loss"]
    print_table(header, rows)


def main(args: argparse.Namespace) -> None:
    on_gpu = args.device.type == "cuda"
    if on_gpu and args.device.index is not None:
        torch.cuda.set_device(args.device)
    if args.compile and (problem := compile_problem(args.device)):
        fail(f"cannot compile on this machine ({problem}): pass --compile off")
    emulate = args.bf16 and not on_gpu and cpu_lacks_bf16()
    with bf16_through_fp32() if emulate else contextlib.nullcontext():
        dtype, size = torch.bfloat16 if args.bf16 else torch.float32, 8192 if on_gpu else 2048
        rate = matmul_rate(args.device, dtype, size, size)
        name = torch.cuda.get_device_name() if on_gpu else f"a CPU, {torch.get_num_threads()} threads"
        print(f"Measured on {name}, torch {torch.__version__}. Matmul rate in {dtype}: {rate / 1e12:.3g} TFLOP/s.")
        if emulate:
            print("This CPU has no bf16 matmul unit: on both sides, bf16 matmuls run through fp32.")
        if "check" not in args.skip:
            check_against_stock(args)
        model = build_model("2B", args.device, lora=args.lora, bf16=args.bf16, blocks=args.blocks)
        for shape in args.shape:
            compare(args, model, Workload(shape, 1, args.bf16, args.compile), rate)
    if "count" not in args.skip:
        print_step_costs(SHAPES[:1], lora=args.lora)


if __name__ == "__main__":
    main(parse_args())
