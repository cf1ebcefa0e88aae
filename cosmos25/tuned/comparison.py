"""The tuned forward against the model's own on a small input, for edits that looking at modules cannot find."""

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.model.actions import example_inputs
from cosmos25.tuned.context_parallel import Ranks
from cosmos25.tuned.cost_model import Workload
from cosmos25.tuned.forward import Tuning, install
from cosmos25.tuned.model_edits import HOOK_TABLES, unsupported_reason
from cosmos25.tuned.plan import RecomputePlan
from cosmos25.tuned.pointwise import Kernels
from cosmos25.tuned.probing import random_weights, restoring_modules, same_random_draws, without_tf32

WORKLOAD = Workload((5, 32, 48), batch_size=2, bf16=False, text_tokens=5)
TOLERANCE = 1e-3  # fp32's rounding is a hundred times smaller


def disagreement(transformer: CosmosTransformer3DModel, device: torch.device) -> str | None:
    """Why the tuned forward cannot be trusted with this model, if it cannot. Call it before sharding."""
    if reason := unsupported_reason(transformer):
        return reason
    weights = random_weights(transformer, device)

    def output(tuning: Tuning | None) -> Tensor:
        install(transformer, tuning)
        with same_random_draws(device), torch.no_grad(), torch.autocast(device.type, enabled=False):
            inputs = _inputs(transformer, device) | {"return_dict": False}
            return torch.func.functional_call(transformer, weights, (), inputs, tie_weights=False)[0]

    def compare() -> str | None:
        expected = output(None)
        found = output(Tuning(RecomputePlan.uniform(len(transformer.transformer_blocks), "none"), Kernels(), Ranks()))
        error = ((found - expected).norm() / expected.norm()).item()
        return None if error < TOLERANCE else f"on a small input the tuned forward is {error:.1%} off the model's own"

    with restoring_modules(transformer), without_tf32():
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


def _inputs(transformer: CosmosTransformer3DModel, device: torch.device) -> dict[str, Tensor]:
    inputs = WORKLOAD.random_inputs(transformer, device)
    inputs["condition_mask"][0, :, 0] = 1
    return inputs | example_inputs(transformer, WORKLOAD.batch_size, WORKLOAD.latent_size[0], device)
