"""Compiling a block as one graph. On small clips the GPU would otherwise wait for the host between thirty small passes.

The graph is traced through the same hand-written backward passes, so it keeps no more than the plan counted. Recompute
is a checkpoint inside the graph, which the compiler turns into part of the backward graph.
"""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from cosmos25.tuned.block import HEAD_NORMS, LAYERS, BlockWeights, Shared, Text, block_forward
from cosmos25.tuned.context_parallel import Ranks, TokenSplit
from cosmos25.tuned.linear import Layer, Projection
from cosmos25.tuned.plan import BlockPlan
from cosmos25.tuned.pointwise import RECOMPILE_LIMIT, Backend, Kernels

# A graph is for one shape and takes long to compile. Further shapes use the small kernels, which take any.
SHAPES_COMPILED_WHOLE = 2
# The patterns would put the adapters' sums back into the matmuls. Dynamo has already checked the sizes. Folding a
# factor of 1 away marks an input as recomputed, and the graph can then not be split.
INDUCTOR_OPTIONS = {"pattern_matcher": False, "size_asserts": False, "joint_graph_constant_folding": False}


class WholeBlocks:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._shapes: dict[bool, set[tuple[int, ...]]] = {True: set(), False: set()}  # in training, and in inference

    def can_run(self, weights: BlockWeights, hidden: Tensor, shared: Shared, plan: BlockPlan) -> bool:
        if not weights.flat or shared.split.ranks.size > 1 or plan.offload or plan.chunk_mlp:
            return False
        known, shape = self._shapes[torch.is_grad_enabled()], (shared.split.frames, *hidden.shape)
        if len(known) < SHAPES_COMPILED_WHOLE:
            known.add(shape)
        return shape in known

    def run(
        self,
        weights: BlockWeights,
        hidden: Tensor,
        text: Text,
        time: Tensor,
        offset: Tensor,
        shared: Shared,
        plan: BlockPlan,
    ) -> Tensor:
        tensors = [hidden, text, time, offset, shared.cos, shared.sin, shared.text_mask]
        recompute = plan.recompute if torch.is_grad_enabled() else "none"
        # In a graph an adapter's branch is a tensor of its own, which at the MLP's width would pass the counted peak.
        chunk_mlp = recompute != "none" and getattr(weights.layers["ff.net.2"], "lora_a", None) is not None
        with torch.autocast(hidden.device.type, enabled=False):
            return _compiled(self.backend, recompute)(tensors, *weights.flat or (), shared.split.frames, chunk_mlp)


def _flat_block(
    tensors: list[Any],
    matrices: list[Any],
    norms: list[Tensor],
    scales: tuple[float, ...],
    frames: int,
    chunk_mlp: bool,
) -> Tensor:
    hidden, text, time, offset, cos, sin, text_mask = tensors
    layers: dict[str, Projection] = {
        path: Layer._make((*matrices[3 * i : 3 * i + 3], 1.0, scales[i], False)) for i, path in enumerate(LAYERS)
    }
    weights = BlockWeights(layers, dict(zip(HEAD_NORMS, norms, strict=True)))
    shared = Shared(Kernels(), TokenSplit(Ranks(), frames, hidden.shape[1]), cos, sin, text_mask)
    return block_forward(weights, hidden, text, time, offset, shared, BlockPlan(chunk_mlp=chunk_mlp))


def _keeping_self_attention() -> tuple:
    """A checkpoint's contexts. Self-attention is a block's first attention, whichever kernel runs it."""
    attentions = itertools.count()

    def policy(context: object, operator: object, *args: object, **kwargs: object) -> CheckpointPolicy:
        is_kept = "_scaled_dot_product" in str(operator) and next(attentions) == 0
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.MUST_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@functools.cache
def _compiled(backend: Backend, recompute: str) -> Callable[..., Tensor]:
    # Dynamo then checks only these arguments at each call, and not all that the block's Python touches.
    torch.compiler.allow_in_graph(_flat_block)
    # It warns of in-place operations under a policy. Ours change only temporaries, which are never kept.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)

    def block(*arguments: Any) -> Tensor:
        if recompute == "selective":
            return checkpoint(_flat_block, *arguments, use_reentrant=False, context_fn=_keeping_self_attention)
        if recompute == "full":
            return checkpoint(_flat_block, *arguments, use_reentrant=False)
        return _flat_block(*arguments)

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        # Merging equal expressions would keep what the backward pass means to compute again.
        # AOTAutograd's cache knows `_flat_block` only by its name, and would outlive any change to what it computes.
        with torch._functorch.config.patch(cse=False, enable_autograd_cache=False):
            options = {"config_patches": INDUCTOR_OPTIONS} if backend == "inductor" else {}
            return torch._dynamo.lookup_backend(backend)(graph, inputs, **options)

    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)(
        torch.compile(block, backend=compile_graph, dynamic=False)
    )
