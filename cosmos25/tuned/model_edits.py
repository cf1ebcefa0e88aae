"""Find where a model differs from the stock one: a hook, a subclass, a replaced forward, module or setting.

The tuned forward asks at every call, so that an edit made after tuning takes effect too.
"""

from collections.abc import Container

import torch
from diffusers import CosmosTransformer3DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_cosmos import CosmosAttnProcessor2_0
from peft.tuners import lora
from peft.tuners.lora.dora import DoraLinearLayer
from torch import nn

from cosmos25.tuned.float8 import Float8Linear

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
SETTINGS = ("eps", "elementwise_affine", "p", "approximate")  # of norms, dropout and GELU
# Functions are taken at import, so that patching a class counts as an edit.
STOCK_CALL = nn.Module.__call__
STOCK_ATTENTION = CosmosAttnProcessor2_0.__call__
STOCK_MODEL_FORWARD = CosmosTransformer3DModel.forward
LINEAR_FORWARDS = (lora.Linear.forward, nn.Linear.forward, Float8Linear.forward)
INSIDE_LORA = (
    nn.Linear.forward,
    nn.Identity.forward,
    nn.Dropout.forward,
    Float8Linear.forward,
    DoraLinearLayer.forward,
)


class StockModule:
    """What a module of the stock model is like. Its linear layers may also have a LoRA, or be in float8."""

    def __init__(self, module: nn.Module) -> None:
        self.kind = type(module)
        self.forwards = LINEAR_FORWARDS if self.kind is nn.Linear else (self.kind.forward,)
        self.settings = {name: value for name, value in vars(module).items() if name in SETTINGS}
        self.parameter_names = module._parameters.keys()
        self.children = {name: StockModule(child) for name, child in module.named_children()}

    def matches(self, module: nn.Module | None) -> bool:
        if module is None or not runs_only(module, self.forwards):
            return False
        if self.kind is nn.Linear:
            return "base_layer" not in module._modules or _has_stock_adapters(module)
        if self.kind is Attention and not _has_stock_processor(module):
            return False
        if self.settings and not self._has_settings(module):
            return False
        children = module._modules
        for name, child in self.children.items():
            if not child.matches(children.get(name)):
                return False
        return len(children) == len(self.children)

    def _has_settings(self, module: nn.Module) -> bool:
        return self.settings.items() <= vars(module).items() and self.parameter_names == module._parameters.keys()


with torch.device("meta"):
    STOCK = StockModule(CosmosTransformer3DModel(num_layers=1)).children
STOCK_BLOCK = STOCK["transformer_blocks"].children["0"]


def runs_only(module: nn.Module, forwards: Container[object]) -> bool:
    """Whether calling the module runs one of these functions, and nothing else."""
    kind = type(module)
    return kind.forward in forwards and kind.__call__ is STOCK_CALL and not _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    """FSDP2's hooks and the tuned forward's own entry do not count: neither looks at shapes."""
    own = module.__dict__
    if own.get("forward") is not own.get("tuned_forward"):
        return True
    if not (own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]):
        return False
    origins = (getattr(hook, "__module__", None) or "" for table in HOOK_TABLES for hook in own[table].values())
    return not all(origin.startswith("torch.distributed.fsdp") for origin in origins)


def _has_stock_processor(attention: Attention) -> bool:
    return type(attention.processor).__call__ is STOCK_ATTENTION


def _has_stock_adapters(layer: lora.Linear) -> bool:
    parts = layer._modules
    inside = [parts["base_layer"]]
    for name in ("lora_A", "lora_B", "lora_dropout", "lora_magnitude_vector"):
        inside += parts[name]._modules.values()
    for part in inside:  # noqa: SIM110  # a generator would slow every pass
        if type(part).forward not in INSIDE_LORA or _is_hooked(part):
            return False
    return True


def is_from_libraries(module: nn.Module) -> bool:
    libraries = ("torch.", "diffusers.", "peft.", Float8Linear.__module__)
    return all(type(each).__module__.startswith(libraries) for each in module.modules())


def is_untouched(module: nn.Module) -> bool:
    """For a module that the tuned forward calls, and so need not know."""
    return is_from_libraries(module) and not any(map(_is_hooked, module.modules()))


def edited_blocks(model: CosmosTransformer3DModel) -> list[bool]:
    return [not STOCK_BLOCK.matches(block) for block in model.transformer_blocks]


def has_edited_output(model: CosmosTransformer3DModel) -> bool:
    return not (STOCK["norm_out"].matches(model.norm_out) and STOCK["proj_out"].matches(model.proj_out))


def unsupported_reason(transformer: CosmosTransformer3DModel) -> str | None:
    """Why the tuned forward would not compute what this model's own does, if it would not."""
    config = transformer.config
    for option in ("extra_pos_embed_type", "img_context_dim_in", "controlnet_block_every_n"):
        if config[option]:
            return f"the model's config sets {option}"
    if config.patch_size[0] != 1:
        return "the model's patches span several frames"
    if "forward" in vars(transformer) and not hasattr(transformer, "tuning"):
        return "the transformer's forward is replaced"
    for module in transformer.transformer_blocks.modules():
        if isinstance(module, Attention) and not _has_stock_processor(module):
            return "the model has a custom attention processor"
    return reason_to_step_aside(transformer)


def reason_to_step_aside(model: CosmosTransformer3DModel) -> str | None:
    """What may also come about after tuning."""
    if type(model).forward is not STOCK_MODEL_FORWARD:
        return f"{type(model).__name__} has a forward of its own"
    if any(getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES):
        return "a global hook watches every module"
    if not STOCK["rope"].matches(model.rope):
        return "rope is hooked or replaced"
    if getattr(model, "tuning", None) and len(model.tuning.plan.blocks) != len(model.transformer_blocks):
        return "blocks were added or removed after tuning"
    return None


def describe_edits(transformer: CosmosTransformer3DModel, edited: list[bool] | None = None) -> str | None:
    """For the log: what is hooked or replaced inside the model, and what the tuned forward does about it."""
    outer = ("patch_embed", "time_embed", "crossattn_proj", "norm_out", "proj_out")
    paths = [name for name, module in transformer.named_children() if name in outer and not is_untouched(module)]
    edited = edited or edited_blocks(transformer)
    paths += [f"transformer_blocks.{number}" for number, is_edited in enumerate(edited) if is_edited]
    if not paths:
        return None
    named = ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
    text = f"The tuned forward honours the edits to {named}"
    if any(edited):
        return f"{text}: {sum(edited)} of {len(edited)} blocks run the stock code, which takes more time and memory"
    return f"{text}, at full speed"
