"""Checks of one training step on random weights: of 2B's width on a GPU, and narrow on a CPU."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cosmos25.cli.libraries  # noqa: F401

# isort: split
import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.checkup import peers
from cosmos25.checkup.machine import best_device
from cosmos25.checkup.measuring import peak_allocation, table
from cosmos25.checkup.random_models import ROBOT_SHAPE, SHAPES, build_model, shape_name, sharing_weights
from cosmos25.cli.device import choose_precision
from cosmos25.errors import fail
from cosmos25.tuned import Plan, apply_tuned_forward, compile_problem
from cosmos25.tuned.memory.cost import CostModel
from cosmos25.tuned.memory.planning import CHUNKED, FULL, FULL_OFFLOADED, NONE, OFFLOADED, SELECTIVE
from cosmos25.tuned.memory.rehearsal import Workload

SMALL_SHAPE, VIDEO_SHAPE = (5, 64, 128), SHAPES[0]
MEMORY_MARGIN = 1.15  # on activations alone; the planner leaves 8% of all memory


class Size(NamedTuple):
    device: torch.device
    bf16: bool

    @classmethod
    def here(cls) -> "Size":
        return cls(best_device(), choose_precision(best_device(), None) == "bf16")

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def model(self, blocks: int | None, lora: bool = True) -> CosmosTransformer3DModel:
        size = "2B" if self.on_gpu else "narrow"
        return build_model(size, self.device, lora=lora, bf16=self.bf16, blocks=blocks)


def loss_and_gradients(model: CosmosTransformer3DModel, workload: Workload, inputs: dict[str, Tensor]) -> list[Tensor]:
    model.zero_grad()
    loss = workload.loss(model, inputs)
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def compare_with_stock(stock: CosmosTransformer3DModel, device: torch.device, bf16: bool) -> Iterator[str]:
    """Three blocks, one under each kind of plan, against the stock model in fp32. It widens the model's weights."""
    tuned = sharing_weights(stock)
    apply_tuned_forward(tuned, plan=Plan((FULL_OFFLOADED, OFFLOADED, NONE)))
    exact = Workload(SMALL_SHAPE, batch_size=2, bf16=False)
    inputs = exact.random_inputs(stock, device)
    theirs, ours = (loss_and_gradients(model, replace(exact, bf16=bf16), inputs) for model in (stock, tuned))
    for parameter in stock.parameters():
        parameter.data = parameter.data.float()
    truth = loss_and_gradients(stock, exact, inputs)

    def errors(found: list[Tensor]) -> Tensor:
        return torch.stack([(one - true).norm() / true.norm() for one, true in zip(found, truth, strict=True)])

    worst = errors(loss_and_gradients(tuned, exact, inputs)).max().item()
    yield f"- In fp32, the loss and every gradient are within {worst:.1e} of the stock model's."
    if bf16:
        yield f"- Mean distance of bf16 from fp32: stock {errors(theirs).mean():.2e}, tuned {errors(ours).mean():.2e}."
    if not worst < 1e-4 or (bf16 and not errors(ours).mean() < 1.5 * errors(theirs).mean()):
        fail("the tuned forward differs from the stock model on this device. Train with --forward stock.")


def agreement(scratch: Path) -> Iterator[str]:
    size = Size.here()
    for name, lora in (("LoRA", True), ("Full fine-tune", False)):
        yield f"\n{name}:"
        yield from compare_with_stock(size.model(3, lora), size.device, size.bf16)


def memory(scratch: Path) -> Iterator[str]:
    size, blocks = Size.here(), 3
    workload = Workload(VIDEO_SHAPE if size.on_gpu else (13, 128, 256), bf16=size.bf16, compile=False)
    model = size.model(blocks)
    costs, rows, ratios = CostModel(model, workload, peers.ADAM_BYTES), [], []

    def one_pass() -> None:
        workload.loss(model, workload.random_inputs(model, size.device)).backward()

    offloading = [OFFLOADED, FULL_OFFLOADED] if size.on_gpu else []  # a CPU has nowhere to offload to
    for block in (NONE, SELECTIVE, CHUNKED, FULL, *offloading):
        plan = Plan((block,) * blocks)
        apply_tuned_forward(model, plan=plan)
        one_pass()  # so that gradients and workspaces exist
        measured = peak_allocation(one_pass, size.device)
        counted = costs.cost(plan).memory - costs.weights - costs.gradients - costs.optimizer_state
        ratios.append(measured / counted)
        rows.append([str(block), f"{counted / 2**20:,.1f}", f"{measured / 2**20:,.1f}", f"{ratios[-1]:.2f}"])
    yield f"Peak activations of a LoRA step on {blocks} blocks at {shape_name(workload.shape)}, not compiled:\n"
    yield table(["plan", "counted MiB", "measured MiB", "measured / counted"], rows)
    if max(ratios) > MEMORY_MARGIN:
        fail("a plan takes more memory than counted, so a run may run out. Pass a lower --gpu_memory_gib.")


def speed(scratch: Path) -> Iterator[str]:
    """The quickest to set up go first, so that a slow compiler still leaves a table."""
    size = Size.here()
    problem = compile_problem(size.device) if size.on_gpu else "the small size is too quick to repay it"
    model, blocks = size.model(None if size.on_gpu else 2), "the whole 2B model" if size.on_gpu else "two narrow blocks"
    robot = ROBOT_SHAPE if size.on_gpu else SMALL_SHAPE
    stock = [peers.STOCK_CHECKPOINTED, peers.STOCK]
    compiled = [peers.COMPILED_CHECKPOINTED, peers.COMPILED]
    races = [(robot, False, stock), *([(VIDEO_SHAPE, False, stock[:1])] if size.on_gpu else [])]
    if problem:
        yield f"The compiled steps are skipped: {problem}."
    else:
        races += [(robot, True, compiled)]
    for shape, compile, names in races:
        race = peers.Race(model, Workload(shape, bf16=size.bf16, compile=compile), size.device)
        first, *_, ours = (race.enter(name) for name in (*names, peers.TUNED))
        race.run(rounds=3)
        yield f"\nA LoRA step on {blocks} at {shape_name(shape)}, {'compiled' if compile else 'not compiled'}:\n"
        yield race.results()
        if ours.activations is None:
            fail("the plan that was chosen ran out of memory. Pass a lower --gpu_memory_gib.")
        pairs = [(ours.loss, first.loss), (ours.gradient_norm, first.gradient_norm)] if first.times else []
        if not all(abs(found - expected) < 0.05 * expected for found, expected in pairs):
            fail("the tuned step's loss or gradient differs from the stock one's. Train with --forward stock.")
