"""The stock Cosmos transformer's outputs and gradients, in less time and memory. See docs/performance.md."""

from cosmos25.tuned.comparison import disagreement
from cosmos25.tuned.float8 import store_base_in_float8
from cosmos25.tuned.forward import apply_tuned_forward, reusing_text
from cosmos25.tuned.inference import tune_for_inference
from cosmos25.tuned.model_edits import describe_edits, unsupported_reason
from cosmos25.tuned.plan import BlockPlan, RecomputePlan
from cosmos25.tuned.planner import choose_plan, describe_cost, describe_hours, step_flops
from cosmos25.tuned.pointwise import compile_problem

__all__ = [
    "BlockPlan",
    "RecomputePlan",
    "apply_tuned_forward",
    "choose_plan",
    "compile_problem",
    "describe_cost",
    "describe_edits",
    "describe_hours",
    "disagreement",
    "step_flops",
    "reusing_text",
    "tune_for_inference",
    "store_base_in_float8",
    "unsupported_reason",
]
