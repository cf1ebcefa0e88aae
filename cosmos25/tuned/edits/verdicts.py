"""Whether the tuned forward honours a model's edits or steps aside, and saying which."""

from diffusers import CosmosTransformer3DModel
from diffusers.models.attention_processor import Attention

from cosmos25.tuned.block import TOKEN_LAYERS
from cosmos25.tuned.edits import finding
from cosmos25.tuned.edits.finding import Edits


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
    attentions = (each for each in transformer.transformer_blocks.modules() if isinstance(each, Attention))
    if not all(map(finding.has_stock_processor, attentions)):
        return "the model has a custom attention processor"
    return reason_to_step_aside(transformer)


def reason_to_step_aside(model: CosmosTransformer3DModel) -> str | None:
    """What may also come about after tuning."""
    if type(model).forward is not finding.STOCK_MODEL_FORWARD:
        return f"{type(model).__name__} has a forward of its own"
    if finding.has_global_hooks():
        return "a global hook watches every module"
    if finding.ROPE.edits(model.rope):
        return "rope is hooked or replaced"
    if getattr(model, "tuning", None) and len(model.tuning.plan.blocks) != len(model.transformer_blocks):
        return "blocks were added or removed after tuning"
    return None


def describe_edits(transformer: CosmosTransformer3DModel) -> str | None:
    """For the log: what is hooked or replaced inside the model, and what the tuned forward does about it."""
    ranks = transformer.tuning.ranks.size if getattr(transformer, "tuning", None) else 1
    return describe_found(transformer, [finding.BLOCK.edits(block) for block in transformer.transformer_blocks], ranks)


def describe_found(model: CosmosTransformer3DModel, block_edits: list[Edits], ranks: int) -> str | None:
    outer = ("patch_embed", "time_embed", "crossattn_proj", "norm_out", "proj_out")
    paths = [name for name in outer if hasattr(model, name) and not finding.is_untouched(getattr(model, name))]
    paths += [f"transformer_blocks.{i}.{path}".rstrip(".") for i, found in enumerate(block_edits) for path in found]
    if not paths:
        return None
    named = ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
    text = f"The tuned forward honours the edits to {named}"
    if stock := sum(needs_stock_code(found, ranks) for found in block_edits):
        return f"{text}: {stock} of {len(block_edits)} blocks run the stock code, which takes more time and memory"
    return f"{text}, at full speed"


def needs_stock_code(block_edits: Edits, ranks: int) -> bool:
    """A tuned block can show a linear layer the stock model's tokens, unless other ranks hold some of them."""
    return any(ranks > 1 or path not in TOKEN_LAYERS for path in block_edits)
