"""The tuned forward for making videos."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.errors import fail
from cosmos25.tuned.forward import apply_tuned_forward
from cosmos25.tuned.model_edits import unsupported_reason
from cosmos25.tuned.plan import Plan
from cosmos25.tuned.pointwise import compile_problem


def tune_for_inference(transformer: CosmosTransformer3DModel, *, compile: bool | None = None) -> str | None:
    """Apply the tuned forward to a pipeline's transformer, or return why its own stays.

    Call it before any offloading is enabled. By default it is compiled if the model is on a GPU that can compile.
    """
    device: torch.device = transformer.device
    if reason := unsupported_reason(transformer):
        return reason
    wants_compile = device.type == "cuda" if compile is None else compile
    problem = compile_problem(device) if wants_compile else None
    if compile and problem:
        fail(f"cannot compile kernels here ({problem}): install a C and C++ compiler and Python's headers")
    plan = Plan.uniform(len(transformer.transformer_blocks), "none")
    apply_tuned_forward(transformer, plan=plan, compile=wants_compile and not problem)
    return None


@contextmanager
def reusing_text(transformer: Any) -> Iterator[None]:
    """Compute each text's projection, keys and values once. For one video: change no weight, hook or text inside.

    A text is known by its tensor, so pass the same one at every step. This does nothing to an untuned model.
    """
    tuning = getattr(transformer, "tuning", None)
    if tuning is None or tuning.texts is not None:
        yield
        return
    tuning.texts = {}
    try:
        yield
    finally:
        tuning.texts = None
