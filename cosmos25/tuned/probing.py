"""Run a model on a small input to learn what it does, and leave it as it was.

It runs on random weights in place of its own. So no weight is read from disk or moved, a layer that starts at zero
hides nothing, and 14B needs less than 2 GiB.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

STAGGER = 64  # numbers between the starts of two weights in one pool


def random_weights(transformer: nn.Module, device: torch.device) -> dict[str, Tensor]:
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


@contextmanager
def same_random_draws(device: torch.device) -> Iterator[None]:
    """Whatever draws random numbers gets the same ones in both passes, and the run's generators do not move."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def filled_with_nan(tensors: Sequence[Tensor]) -> Iterator[None]:
    """NaN reaches whatever depends on them, even through a factor that is still zero."""
    originals = [(tensor, tensor.clone()) for tensor in tensors if tensor.is_floating_point()]
    try:
        for tensor, _ in originals:
            tensor.fill_(torch.nan)
        yield
    finally:
        for tensor, original in originals:
            tensor.copy_(original)


@contextmanager
def restoring_modules(transformer: CosmosTransformer3DModel) -> Iterator[None]:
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
