"""The tuned forward pass of a stock `CosmosTransformer3DModel`, and putting it on a model."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule

from cosmos25.errors import InputError
from cosmos25.tuned import model_edits
from cosmos25.tuned.block import BlockWeights, Shared, Text, block_forward, modulation, text_heads
from cosmos25.tuned.context_parallel import Ranks, TokenSplit, check_heads
from cosmos25.tuned.linear import project, read
from cosmos25.tuned.plan import BlockPlan, RecomputePlan
from cosmos25.tuned.pointwise import Backend, Kernels, compile_kernel
from cosmos25.tuned.recompute import run_whole
from cosmos25.tuned.snapshot import Snapshot
from cosmos25.tuned.whole_block import WholeBlocks

logger = logging.getLogger(__name__)
TEXTS_REUSED = 2  # a prompt and its negative
ROTARY_TABLES_KEPT = 4  # a pair for 93x704x1280 takes 83 MiB
Rotary = tuple[Tensor, Tensor]  # cosines and sines
PreparedBlocks = dict[nn.Module, Text]


class Prepared(NamedTuple):
    """What stays the same through a video's steps."""

    given_text: Tensor  # held, so that its id stays its own
    text: Tensor
    known_blocks: list["KnownBlock"]
    blocks: PreparedBlocks | None  # filled in by each block, if there will be another step


class KnownBlock(NamedTuple):
    snapshot: Snapshot
    is_edited: bool
    weights: BlockWeights | None  # None where they are not there until the block is called


@dataclass
class Tuning:
    plan: RecomputePlan
    kernels: Kernels
    ranks: Ranks
    whole_blocks: WholeBlocks | None = None
    rotary: dict[tuple, Rotary] = field(default_factory=dict)
    texts: dict[tuple, Prepared] | None = None  # inside `reusing_text`
    known_blocks: dict[nn.Module, KnownBlock] = field(default_factory=dict)
    logged: str | None = None  # the last that was said about edits


class BlockCall(NamedTuple):
    shared: Shared
    plan: BlockPlan
    whole_blocks: WholeBlocks | None
    prepared: PreparedBlocks | None
    weights: BlockWeights | None


def apply_tuned_forward(
    transformer: CosmosTransformer3DModel,
    *,
    plan: RecomputePlan | None = None,
    compile: bool = False,
    context_group: ProcessGroup | None = None,
    compile_backend: Backend = "inductor",
) -> None:
    """Replace the forward pass of the model and its blocks. Modules and parameters stay as they are.

    Without a plan, the model's own `gradient_checkpointing` decides between full recompute and none. With a context
    group, all its ranks must pass the same inputs and compute the same loss, and average their gradients.
    """
    if reason := model_edits.unsupported_reason(transformer):
        raise InputError(f"the tuned forward cannot be used, because {reason}. Pass --forward stock.")
    num_blocks = len(transformer.transformer_blocks)
    plan = plan or RecomputePlan.uniform(num_blocks, "full" if transformer.gradient_checkpointing else "none")
    if len(plan.blocks) != num_blocks:
        raise ValueError(f"the plan is for {len(plan.blocks)} blocks, and the model has {num_blocks}")
    ranks = Ranks(context_group)
    check_heads(transformer.config.num_attention_heads, ranks.size)
    kernels = Kernels(functools.partial(compile_kernel, backend=compile_backend)) if compile else Kernels()
    whole_blocks = WholeBlocks(compile_backend) if compile else None
    install(transformer, Tuning(plan, kernels, ranks, whole_blocks))


@contextmanager
def reusing_text(transformer: CosmosTransformer3DModel) -> Iterator[None]:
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


def install(transformer: CosmosTransformer3DModel, tuning: Tuning | None) -> None:
    """Without a tuning, the model runs its own forward pass again."""
    # Only the first time: Accelerate may have wrapped the forward pass since.
    if not hasattr(transformer, "tuning"):
        transformer.forward = MethodType(_enter_model, transformer)
    transformer.tuning = tuning
    if tuning:
        tuning.logged = model_edits.describe_edits(transformer)  # the caller's to log


def _enter_block(block: nn.Module, *args: Tensor, tuned: BlockCall | None = None, **kwargs: object) -> Tensor:
    """The tuned pass goes through the block's own call, since that is where FSDP2 gathers its weights."""
    if tuned is None:
        return type(block).forward(block, *args, **kwargs)
    text: Text
    hidden, text, time, time_offset = args
    shared, plan, whole_blocks, prepared, weights = tuned
    weights = weights or BlockWeights.of(block)
    if prepared is not None:
        if block not in prepared:
            prepared[block] = text_heads(weights, text, Kernels())
        text = prepared[block]
    repays_a_graph = torch.is_grad_enabled() or prepared is not None  # held-out loss makes too few passes
    if whole_blocks and repays_a_graph and whole_blocks.can_run(weights, hidden, shared, plan):
        return whole_blocks.run(weights, hidden, text, time, time_offset, shared, plan)
    return block_forward(weights, hidden, text, time, time_offset, shared, plan)


@functools.wraps(model_edits.STOCK_MODEL_FORWARD, assigned=("__doc__",))
def _enter_model(model: CosmosTransformer3DModel, *args: Any, **kwargs: Any) -> Transformer2DModelOutput:
    if model.tuning is None:
        return type(model).forward(model, *args, **kwargs)
    if reason := model_edits.reason_to_step_aside(model):
        _log_once(model.tuning, f"The tuned forward steps aside, because {reason}")
        if any(block.recompute != "none" for block in model.tuning.plan.blocks):
            model.enable_gradient_checkpointing()
        return type(model).forward(model, *args, **kwargs)
    return model_forward(model, *args, **kwargs)


def _log_once(tuning: Tuning, news: str | None) -> None:
    if news and news != tuning.logged:
        logger.warning(news)
        tuning.logged = news


def model_forward(
    model: CosmosTransformer3DModel,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    block_controlnet_hidden_states: list[Tensor] | None = None,
    attention_mask: Tensor | None = None,
    fps: int | None = None,
    condition_mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    return_dict: bool = True,
) -> tuple[Tensor] | Transformer2DModelOutput:
    if block_controlnet_hidden_states is not None or not isinstance(encoder_hidden_states, Tensor):
        raise ValueError("the tuned forward takes neither ControlNet residuals nor image context")
    tuning: Tuning = model.tuning
    batch, _, frames, height, width = hidden_states.shape
    _, patch_height, patch_width = model.config.patch_size
    rows, columns = height // patch_height, width // patch_width
    split = TokenSplit(tuning.ranks, frames, rows * columns)
    device_type = hidden_states.device.type
    autocast = torch.is_autocast_enabled(device_type)
    dtype = (
        torch.get_autocast_dtype(device_type) if autocast else next(model.proj_out.parameters(), hidden_states).dtype
    )

    channels = [hidden_states] if condition_mask is None else [hidden_states, condition_mask]
    if model.config.concat_padding_mask:
        if padding_mask is None:
            raise ValueError("this model needs a padding_mask")
        resized = F.interpolate(padding_mask, size=(height, width), mode="nearest")
        channels.append(resized.unsqueeze(2).expand(batch, -1, frames, -1, -1))
    latents = torch.cat([tensor.to(dtype) for tensor in channels], dim=1)
    tokens = model.patch_embed(latents).to(dtype).flatten(1, 3)
    embedded = _embed_time(model.time_embed, tokens, timestep, frames)
    hidden = tokens.reshape(batch * frames, rows * columns, -1)[:, split.share].contiguous()
    del tokens
    time, time_offset = (_by_frame(each, timestep, batch, frames) for each in embedded)
    stock = StockParts(model, split, latents, embedded, is_per_frame=timestep.ndim == 5, fps=fps)

    _, text, known_blocks, prepared = _prepare(model, encoder_hidden_states, dtype, batch)
    text_mask = None if attention_mask is None else attention_mask[:, None, None]
    cos, sin = _rotary_tables(model, latents, fps, split.share)
    shared = Shared(tuning.kernels, split, cos, sin, text_mask)
    if any(edited_blocks := [known.is_edited for known in known_blocks]):
        _log_once(tuning, model_edits.describe_edits(model, edited_blocks))
    for block, plan, known in zip(model.transformer_blocks, tuning.plan.blocks, known_blocks, strict=True):
        if known.is_edited:
            hidden = stock.block(block, hidden, text, text_mask, plan)
            continue
        call = BlockCall(shared, plan, tuning.whole_blocks, prepared, known.weights)
        hidden = block(hidden, text, time, time_offset, tuned=call)

    if model_edits.has_edited_output(model):
        output = stock.output(hidden)
    else:
        shift, scale = modulation(read(model.norm_out.linear_1), read(model.norm_out.linear_2), time, time_offset, 2)
        (output,) = project([read(model.proj_out)], hidden, shift, scale, after=tuning.kernels.modulate)
        output = split.gather(output)
    # Channels come last in an output patch, and first in an input patch.
    output = output.reshape(batch, frames, rows, columns, patch_height, patch_width, -1)
    output = output.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, -1, frames, height, width)
    return Transformer2DModelOutput(sample=output) if return_dict else (output,)


def _prepare(model: CosmosTransformer3DModel, given_text: Tensor, dtype: torch.dtype, batch: int) -> Prepared:
    projection = model.crossattn_proj if model.config.use_crossattn_projection else nn.Identity()
    texts, key = model.tuning.texts, (id(given_text), dtype, batch)
    reuses = texts is not None and not torch.is_grad_enabled() and model_edits.is_untouched(projection)
    if reuses and key in texts:
        return texts[key]
    text = projection(given_text.to(dtype)).to(dtype).expand(batch, -1, -1)
    known_blocks = [_look_at(block, model.tuning.known_blocks) for block in model.transformer_blocks]
    prepared = Prepared(given_text, text, known_blocks, {} if reuses else None)
    if reuses:
        _remember(texts, key, prepared, TEXTS_REUSED)
    return prepared


def _look_at(block: nn.Module, known: dict[nn.Module, KnownBlock]) -> KnownBlock:
    if block not in known or not known[block].snapshot.is_current():
        is_edited = not model_edits.STOCK_BLOCK.matches(block)
        if not is_edited and "forward" not in vars(block):
            block.forward = vars(block)["tuned_forward"] = MethodType(_enter_block, block)
        weights = None if is_edited or isinstance(block, FSDPModule) else BlockWeights.of(block)
        known[block] = KnownBlock(Snapshot(block), is_edited, weights)
    return known[block]


# Tables first built for a validation video must still serve a backward pass.
@torch.inference_mode(False)
def _rotary_tables(model: CosmosTransformer3DModel, latents: Tensor, fps: int | None, share: slice) -> Rotary:
    """Cosines and signed sines in fp32, [tokens, 1, head width], for `share` of every frame's tokens."""
    key = (latents.shape[2:], latents.device, fps, share.start, share.stop)
    tables = model.tuning.rotary.pop(key, None)
    if tables is None:
        cos, sin = (
            table.unflatten(0, (latents.shape[2], -1))[:, share].flatten(0, 1).unsqueeze(1)
            for table in model.rope(latents, fps=fps)
        )
        first, second = sin.chunk(2, dim=-1)
        tables = cos.contiguous(), torch.cat([-first, second], dim=-1)
    _remember(model.tuning.rotary, key, tables, ROTARY_TABLES_KEPT)
    return tables


def _remember(cache: dict, key: tuple, value: object, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


def _embed_time(embedding: nn.Module, tokens: Tensor, timestep: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """The input of every modulation, and the offset added to its output: from the model's own module, in fp32."""
    if timestep.shape not in ((1,), (len(tokens),), (len(tokens), 1, frames, 1, 1)):
        raise ValueError(f"expected a timestep of shape [B, 1, T, 1, 1] or [B], but got {list(timestep.shape)}")
    # The stock module reads only the tokens' type, which saves widening them.
    is_stock = model_edits.runs_only(embedding, model_edits.STOCK["time_embed"].forwards)
    tokens = (tokens[:0] if is_stock else tokens).float()
    wide = {name: parameter.float() for name, parameter in embedding.named_parameters()}
    with torch.autocast(tokens.device.type, enabled=False):
        time_offset, time = torch.func.functional_call(embedding, wide, (tokens, timestep.flatten()))
    return time.float(), time_offset.float()


def _by_frame(rows: Tensor, timestep: Tensor, batch: int, frames: int) -> Tensor:
    """[batch * frames, 1, width]"""
    return rows.reshape(len(timestep), -1, rows.shape[-1]).expand(batch, frames, -1).flatten(0, 1).unsqueeze(1)


@dataclass
class StockParts:
    """Runs the edited blocks and output layer of one call as Diffusers wrote them, between tuned ones.

    They see whole clips in the stock model's shapes, so under context parallelism every rank computes all of them.
    """

    model: CosmosTransformer3DModel
    split: TokenSplit
    latents: Tensor
    embedded_time: tuple[Tensor, Tensor]  # as `_embed_time` returned it
    is_per_frame: bool
    fps: int | None

    @functools.cached_property
    def rotary(self) -> Rotary:
        return self.model.rope(self.latents, fps=self.fps)

    @functools.cached_property
    def times(self) -> list[Tensor]:
        rows = [each.to(self.latents.dtype) for each in self.embedded_time]
        if not self.is_per_frame:
            return rows
        by_frame = (each.reshape(len(self.latents), self.split.frames, 1, -1) for each in rows)
        return [each.expand(-1, -1, self.split.frame_tokens, -1).flatten(1, 2) for each in by_frame]

    def block(
        self, block: nn.Module, hidden: Tensor, text: Tensor, text_mask: Tensor | None, plan: BlockPlan
    ) -> Tensor:
        arguments = (text, *self.times, self.rotary, None, text_mask, None)

        def run(hidden: Tensor, replaying: bool) -> Tensor:
            output = block(self._whole_clips(hidden), *arguments).to(hidden.dtype)
            return output.reshape(len(hidden), self.split.frame_tokens, -1)[:, self.split.share].contiguous()

        return run_whole(plan, run, hidden)

    def output(self, hidden: Tensor) -> Tensor:
        return self.model.proj_out(self.model.norm_out(self._whole_clips(hidden), *self.times))

    def _whole_clips(self, hidden: Tensor) -> Tensor:
        return self.split.gather(hidden).reshape(len(self.latents), -1, hidden.shape[-1])
