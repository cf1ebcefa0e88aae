"""Checks of one training step on random weights: of 2B's width on a GPU, and narrow on a CPU."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from diffusers import CosmosTransformer3DModel
from peft import LoraConfig
from torch import Tensor

from cosmos25.checkup.machine import DEVICE, ON_GPU
from cosmos25.checkup.measuring import ADAM_BYTES, StepTimer, peak_allocation, sharing_weights, table
from cosmos25.cli.device import choose_precision
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import Shape, shape_name
from cosmos25.model.released_configs import released_config
from cosmos25.tuned import RecomputePlan, apply_tuned_forward, compile_problem
from cosmos25.tuned.cost_model import CostModel, Workload
from cosmos25.tuned.planner import CHUNKED, FULL, FULL_OFFLOADED, NONE, OFFLOADED, SELECTIVE
from cosmos25.tuned.probing import without_tf32

BF16 = choose_precision(DEVICE, None) == "bf16"
SIZE = "2B" if ON_GPU else "narrow"
SMALL_SHAPE, ROBOT_SHAPE, VIDEO_SHAPE = (5, 64, 128), (13, 256, 320), (49, 480, 832)
MEMORY_MARGIN = 1.15  # on activations alone; the planner leaves 8% of all memory
# 2B's operations with next to no arithmetic, so that a step's time is the host's.
NARROW = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 8}
LORA_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]


def build_model(
    size: str, device: torch.device, *, lora: bool = True, bf16: bool = True, blocks: int | None = None
) -> CosmosTransformer3DModel:
    """A released config with random weights, set up as the trainers set it up. It takes text that is projected."""
    config = released_config("2B") | NARROW if size == "narrow" else released_config(size)
    config |= {"num_layers": blocks or config["num_layers"], "use_crossattn_projection": False}
    rank = 4 if size == "narrow" else 32
    torch.manual_seed(0)
    with device:
        model = CosmosTransformer3DModel(**config)
        if lora:
            model.requires_grad_(False)
            model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=LORA_LAYERS))
    for name, parameter in model.named_parameters():
        if bf16 and not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
        if "lora_B" in name:  # at its initial zero, lora_A would get no gradient to compare
            torch.nn.init.normal_(parameter, std=0.01)
    return model


@without_tf32()
def loss_and_gradients(model: CosmosTransformer3DModel, workload: Workload, inputs: dict[str, Tensor]) -> list[Tensor]:
    model.zero_grad()
    loss = workload.loss(model, inputs)
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def compare_with_stock(
    stock: CosmosTransformer3DModel, device: torch.device, bf16: bool, backend: str | None = None
) -> Iterator[str]:
    """Three blocks against the stock model in fp32. It widens the model's weights.

    They have one kind of plan each or, compiled by `backend`, those of a 24 GB GPU.
    """
    tuned = sharing_weights(stock)
    plan = RecomputePlan((SELECTIVE, SELECTIVE, NONE) if backend else (FULL_OFFLOADED, OFFLOADED, NONE))
    apply_tuned_forward(tuned, plan=plan, compile=bool(backend), compile_backend=backend or "")
    exact = Workload(SMALL_SHAPE, batch_size=2, bf16=False)
    inputs = exact.random_inputs(stock, device)
    theirs, ours = (loss_and_gradients(model, replace(exact, bf16=bf16), inputs) for model in (stock, tuned))
    for parameter in stock.parameters():
        parameter.data = parameter.data.float()
    truth = loss_and_gradients(stock, exact, inputs)

    def errors(found: list[Tensor]) -> Tensor:
        return torch.stack([(one - true).norm() / true.norm() for one, true in zip(found, truth, strict=True)])

    is_right = True
    if not (bf16 and backend):  # Compiling for a second precision would double the time.
        worst = errors(loss_and_gradients(tuned, exact, inputs)).max().item()
        is_right = worst < 1e-4
        yield f"- In fp32, the loss and every gradient are within {worst:.1e} of the stock model's."
    if bf16:
        is_right &= bool(errors(ours).mean() < 1.5 * errors(theirs).mean())
        yield f"- Mean distance of bf16 from fp32: stock {errors(theirs).mean():.2e}, tuned {errors(ours).mean():.2e}."
    if not is_right:
        advice = "--compile off" if backend else "--forward stock"
        raise InputError(f"the tuned forward differs from the stock model on this device. Train with {advice}.")


def agreement(scratch: Path) -> Iterator[str]:
    for name, lora in (("LoRA", True), ("Full fine-tune", False)):
        yield f"\n{name}:"
        yield from compare_with_stock(build_model(SIZE, DEVICE, lora=lora, bf16=BF16, blocks=3), DEVICE, BF16)


def compiled(scratch: Path) -> Iterator[str]:
    if problem := compile_problem(DEVICE) if ON_GPU else None:
        yield f"Nothing can be compiled here, so a run trains uncompiled: {problem}."
        return
    yield "A LoRA on three compiled blocks, of which two recompute:\n"
    model = build_model(SIZE, DEVICE, bf16=BF16, blocks=3)
    yield from compare_with_stock(model, DEVICE, BF16, "inductor" if ON_GPU else "aot_eager")


def memory(scratch: Path) -> Iterator[str]:
    workload = Workload(VIDEO_SHAPE if ON_GPU else (13, 128, 256), bf16=BF16, compile=False)
    model = build_model(SIZE, DEVICE, bf16=BF16, blocks=3)
    costs = CostModel(model, workload, ADAM_BYTES)
    rows, ratios = [], []

    def one_pass() -> None:
        workload.loss(model, workload.random_inputs(model, DEVICE)).backward()

    offloading = [OFFLOADED, FULL_OFFLOADED] if ON_GPU else []  # a CPU has nowhere to offload to
    for block in (NONE, SELECTIVE, CHUNKED, FULL, *offloading):
        plan = RecomputePlan((block,) * 3)
        apply_tuned_forward(model, plan=plan)
        one_pass()  # so that gradients and workspaces exist
        measured = peak_allocation(one_pass, DEVICE)
        counted = costs.cost(plan).memory - costs.weights - costs.gradients - costs.optimizer_state
        ratios.append(measured / counted)
        rows.append([str(block), f"{counted / 2**20:,.1f}", f"{measured / 2**20:,.1f}", f"{ratios[-1]:.2f}"])
    yield f"Peak activations of a LoRA step on 3 blocks at {shape_name(workload.shape)}, not compiled:\n"
    yield table(["plan", "counted MiB", "measured MiB", "measured / counted"], rows)
    if max(ratios) > MEMORY_MARGIN:
        raise InputError("a plan takes more memory than counted, so a run may run out. Pass a lower --gpu_memory_gib.")


def speed(scratch: Path) -> Iterator[str]:
    """The quickest to set up go first, so that a slow compiler still leaves a table."""
    model = build_model(SIZE, DEVICE, bf16=BF16, blocks=None if ON_GPU else 2)
    yield from time_steps(model, ROBOT_SHAPE if ON_GPU else SMALL_SHAPE)
    if ON_GPU:
        yield from time_steps(model, VIDEO_SHAPE)
    if problem := compile_problem(DEVICE) if ON_GPU else "the small size is too quick to repay it":
        yield f"\nThe compiled steps are skipped: {problem}."
    else:
        yield from time_steps(model, ROBOT_SHAPE, compile=True)


def time_steps(model: CosmosTransformer3DModel, shape: Shape, compile: bool = False) -> Iterator[str]:
    timer = StepTimer(model, Workload(shape, bf16=BF16, compile=compile), DEVICE)
    stock = timer.add_stock(compile, checkpointing=True)
    if shape != VIDEO_SHAPE:  # which would not fit
        timer.add_stock(compile, checkpointing=False)
    tuned = timer.add_tuned("auto")
    blocks = "the whole 2B model" if ON_GPU else "two narrow blocks"
    yield f"\nA LoRA step on {blocks} at {shape_name(shape)}, {'compiled' if compile else 'not compiled'}:\n"
    yield timer.results(rounds=3)
    if tuned.activations is None:
        raise InputError("the plan that was chosen ran out of memory. Pass a lower --gpu_memory_gib.")
    pairs = [(tuned.loss, stock.loss), (tuned.gradient_norm, stock.gradient_norm)]
    if stock.times and not all(abs(found - expected) < 0.05 * expected for found, expected in pairs):
        raise InputError("the tuned step's loss or gradient differs from the stock one's. Train with --forward stock.")
