"""The tuned forward against the model's own on a small input, for edits that looking at modules cannot find.

Both run on random stand-ins for the weights. So no weight is read from disk or moved, a LoRA that starts at zero hides
nothing, and 14B needs less than 2 GiB.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

from cosmos25.model.actions import example_inputs
from cosmos25.tuned.context_parallel import Ranks
from cosmos25.tuned.cost_model import Workload
from cosmos25.tuned.forward import Tuning, install
from cosmos25.tuned.model_edits import HOOK_TABLES, unsupported_reason
from cosmos25.tuned.plan import RecomputePlan
from cosmos25.tuned.pointwise import Kernels

WORKLOAD = Workload((5, 32, 48), batch_size=2, bf16=False, text_tokens=5)
TOLERANCE = 1e-3  # fp32's rounding is a hundred times smaller
STAGGER = 64  # numbers between the starts of two stand-ins in one pool


def disagreement(transformer: CosmosTransformer3DModel, device: torch.device) -> str | None:
    """Why the tuned forward cannot be trusted with this model, if it cannot. Call it before sharding."""
    if reason := unsupported_reason(transformer):
        return reason
    weights = _stand_ins(transformer, device)

    def output(tuning: Tuning | None) -> Tensor:
        install(transformer, tuning)
        with _same_draws(device), torch.no_grad(), torch.autocast(device.type, enabled=False):
            inputs = _inputs(transformer, device) | {"return_dict": False}
            return torch.func.functional_call(transformer, weights, (), inputs, tie_weights=False)[0]

    def compare() -> str | None:
        expected = output(None)
        found = output(Tuning(RecomputePlan.uniform(len(transformer.transformer_blocks), "none"), Kernels(), Ranks()))
        error = ((found - expected).norm() / expected.norm()).item()
        return None if error < TOLERANCE else f"on a small input the tuned forward is {error:.1%} off the model's own"

    with _left_as_it_was(transformer), without_tf32():
        try:
            return compare()
        except Exception:  # noqa: BLE001  # a user's hook may need the real batch, and may fail in any way without it
            # The tuned forward finds hooks by looking, so only the rest needs this comparison.
            for module in transformer.modules():
                vars(module).update({table: {} for table in HOOK_TABLES})
        try:
            return compare()
        except Exception as error:  # noqa: BLE001
            return f"the edited model cannot be compared on a small input ({type(error).__name__}: {error})"


@contextmanager
def without_tf32() -> Iterator[None]:
    """NVIDIA's containers run fp32 matmuls in TF32, whose rounding would look like a wrong forward pass."""
    try:
        before = torch.get_float32_matmul_precision()
    except RuntimeError:  # how torch says that TF32 was switched on through its newer flags
        before = "high"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _stand_ins(transformer: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """Matrices with as many columns are overlapping views of one pool, scaled to keep activations near 1."""
    generator = torch.Generator(device).manual_seed(0)
    weights = {name: buffer.to(device, copy=True) for name, buffer in transformer.named_buffers()}
    by_columns: dict[int, dict[str, torch.Size]] = {}
    for name, parameter in transformer.named_parameters(remove_duplicate=False):
        by_columns.setdefault(parameter.shape[1:].numel(), {})[name] = parameter.shape
    for columns, shapes in by_columns.items():
        pool = torch.empty(max(shape.numel() for shape in shapes.values()) + STAGGER * len(shapes), device=device)
        bound = (3 / columns) ** 0.5
        pool.uniform_(*((0.5, 1.5) if columns == 1 else (-bound, bound)), generator=generator)
        for place, (name, shape) in enumerate(shapes.items()):
            weights[name] = pool[STAGGER * place :][: shape.numel()].view(shape)
    return weights


def _inputs(transformer: CosmosTransformer3DModel, device: torch.device) -> dict[str, Tensor]:
    inputs = WORKLOAD.random_inputs(transformer, device)
    inputs["condition_mask"][0, :, 0] = 1
    return inputs | example_inputs(transformer, WORKLOAD.batch_size, WORKLOAD.latent_size[0], device)


@contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Whatever draws random numbers gets the same ones in both passes, and the run's generators do not move."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _left_as_it_was(transformer: CosmosTransformer3DModel) -> Iterator[None]:
    """Also switches dropout off meanwhile: the modulation's masks have other shapes in the two passes."""
    states = {module: dict(vars(module)) for module in transformer.modules()}
    for module in states:
        if isinstance(module, nn.Dropout):
            module.eval()
    try:
        yield
    finally:
        for module, state in states.items():
            module.__dict__ = state
