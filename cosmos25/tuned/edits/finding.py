"""Find where a model differs from the stock one: a hook, a subclass, a replaced forward, module or setting.

The tuned forward asks at every call, so that an edit made after tuning takes effect too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import Attention
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers import transformer_cosmos as stock
from peft.tuners import lora
from torch import nn

from cosmos25.tuned.float8 import Float8Linear
from cosmos25.tuned.pointwise import HEAD_NORM_EPS, LAYER_NORM_EPS

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
STOCK_MODEL_FORWARD = stock.CosmosTransformer3DModel.forward
STOCK_CALL = nn.Module.__call__
STOCK_ATTENTION = stock.CosmosAttnProcessor2_0.__call__
Edits = tuple[str, ...]  # paths as for `get_submodule`, where "" is the module itself


@dataclass(frozen=True)
class Part:
    """A stock module whose arithmetic the tuned forward does without calling it."""

    forwards: tuple[Callable[..., Any], ...]  # taken at import, so that patching a class counts as an edit
    children: dict[str, "Part"] = field(default_factory=dict)
    has_stock_settings: Callable[[Any], bool] | None = None

    def edits(self, module: Any) -> Edits:
        kind = type(module)
        if module is None or kind.forward not in self.forwards or kind.__call__ is not STOCK_CALL or is_hooked(module):
            return ("",)
        if self.has_stock_settings and not self.has_stock_settings(module):
            return ("",)
        found: Edits = ()
        for name, child in self.children.items():
            for path in child.edits(module._modules.get(name)):
                found += (f"{name}.{path}" if path else name,)
        return found


def is_hooked(module: nn.Module) -> bool:
    """FSDP2's hooks and the tuned forward's own entry do not count: neither looks at shapes."""
    own = module.__dict__
    if own.get("forward") is not own.get("tuned_forward"):
        return True
    if not (own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]):
        return False
    origins = (getattr(hook, "__module__", None) or "" for table in HOOK_TABLES for hook in own[table].values())
    return not all(origin.startswith("torch.distributed.fsdp") for origin in origins)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)


def has_stock_processor(attention: Any) -> bool:
    return type(attention.processor).__call__ is STOCK_ATTENTION


def _has_stock_adapters(layer: nn.Module) -> bool:
    if not isinstance(layer, lora.Linear):
        return True
    parts: Any = layer._modules
    inside = [parts["base_layer"]]
    for name in ("lora_A", "lora_B", "lora_dropout"):
        inside += parts[name]._modules.values()
    for part in inside:  # noqa: SIM110  # a generator would slow every pass
        if type(part).forward not in INSIDE_LORA or is_hooked(part):
            return False
    return True


INSIDE_LORA = (nn.Linear.forward, nn.Identity.forward, nn.Dropout.forward, Float8Linear.forward)
LINEAR = Part((lora.Linear.forward, nn.Linear.forward, Float8Linear.forward), {}, _has_stock_adapters)
NO_DROPOUT = Part((nn.Dropout.forward,), {}, lambda dropout: dropout.p == 0)
LAYER_NORM = Part((nn.LayerNorm.forward,), {}, lambda norm: norm.eps == LAYER_NORM_EPS and not norm.elementwise_affine)
HEAD_NORM = Part(
    (RMSNorm.forward,),
    {},
    lambda norm: norm.eps == HEAD_NORM_EPS and norm.elementwise_affine and "bias" not in norm._parameters,
)
MODULATION = {"norm": LAYER_NORM, "activation": Part((nn.SiLU.forward,)), "linear_1": LINEAR, "linear_2": LINEAR}
ATTENTION = Part(
    (Attention.forward,),
    {
        **dict.fromkeys(("to_q", "to_k", "to_v"), LINEAR),
        **dict.fromkeys(("norm_q", "norm_k"), HEAD_NORM),
        "to_out": Part((nn.ModuleList.forward,), {"0": LINEAR, "1": NO_DROPOUT}),
    },
    has_stock_processor,
)
MLP_LAYERS = Part(
    (nn.ModuleList.forward,),
    {
        "0": Part((GELU.forward,), {"proj": LINEAR}, lambda gelu: gelu.approximate == "none"),
        "1": NO_DROPOUT,
        "2": LINEAR,
    },
    lambda layers: len(layers) == 3,
)
BLOCK = Part(
    (stock.CosmosTransformerBlock.forward,),
    {
        **dict.fromkeys(("norm1", "norm2", "norm3"), Part((stock.CosmosAdaLayerNormZero.forward,), MODULATION)),
        **dict.fromkeys(("attn1", "attn2"), ATTENTION),
        "ff": Part((FeedForward.forward,), {"net": MLP_LAYERS}),
    },
    lambda block: block.before_proj is None and block.after_proj is None,
)
OUTPUT_NORM = Part((stock.CosmosAdaLayerNorm.forward,), MODULATION)
TIME_EMBEDDING = Part((stock.CosmosEmbedding.forward,))
ROPE = Part((stock.CosmosRotaryPosEmbed.forward,))


def is_from_libraries(module: nn.Module) -> bool:
    libraries = ("torch.", "diffusers.", "peft.", Float8Linear.__module__)
    return all(type(each).__module__.startswith(libraries) for each in module.modules())


def is_untouched(module: nn.Module) -> bool:
    return is_from_libraries(module) and not any(map(is_hooked, module.modules()))
