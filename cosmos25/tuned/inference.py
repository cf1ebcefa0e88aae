"""Put the tuned forward on a model that only predicts."""

from diffusers import CosmosTransformer3DModel

from cosmos25.errors import InputError
from cosmos25.tuned.comparison import disagreement
from cosmos25.tuned.forward import apply_tuned_forward
from cosmos25.tuned.plan import RecomputePlan
from cosmos25.tuned.pointwise import compile_problem


def tune_for_inference(transformer: CosmosTransformer3DModel, *, compile: bool | None = None) -> str | None:
    """Apply the tuned forward to a pipeline's transformer, or return why its own stays.

    Call it before any offloading is enabled. By default it is compiled if the model is on a GPU that can compile.
    """
    device = transformer.device
    if reason := disagreement(transformer, device):
        return reason
    wants_compile = device.type == "cuda" if compile is None else compile
    problem = compile_problem(device) if wants_compile else None
    if compile and problem:
        raise InputError(f"cannot compile kernels here ({problem}): install a C and C++ compiler and Python's headers")
    plan = RecomputePlan.uniform(len(transformer.transformer_blocks), "none")
    apply_tuned_forward(transformer, plan=plan, compile=wants_compile and not problem)
    return None
