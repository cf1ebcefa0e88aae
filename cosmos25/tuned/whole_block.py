"""Compiling a block as one graph. On small clips the GPU would otherwise wait for the host between thirty small passes.

The graph is traced through the same hand-written backward passes, so it keeps no more than the plan counted.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cosmos25.tuned.block import HEAD_NORMS, LAYERS, BlockWeights, Shared, Text, block_forward
from cosmos25.tuned.context_parallel import Ranks, TokenSplit
from cosmos25.tuned.linear import Layer, Projection
from cosmos25.tuned.plan import BlockPlan
from cosmos25.tuned.pointwise import RECOMPILE_LIMIT, Backend, Kernels

# A graph is for one shape and takes long to compile. Further shapes use the small kernels, which take any.
SHAPES_COMPILED_WHOLE = 2
# The patterns would put the adapters' sums back into the matmuls.
INDUCTOR_OPTIONS = {"pattern_matcher": False}


class WholeBlocks:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._shapes: dict[bool, set[tuple[int, ...]]] = {True: set(), False: set()}  # in training, and in inference

    def can_run(self, weights: BlockWeights, hidden: Tensor, shared: Shared, plan: BlockPlan) -> bool:
        # Float8 has a scale for each matrix, which would make each block a graph of its own.
        is_plain = all(isinstance(layer, Layer) and layer.weight.itemsize > 1 for layer in weights.layers.values())
        if not (is_plain and plan == BlockPlan("none") and shared.split.ranks.size == 1):
            return False
        known, shape = self._shapes[torch.is_grad_enabled()], (shared.split.frames, *hidden.shape)
        if len(known) < SHAPES_COMPILED_WHOLE:
            known.add(shape)
        return shape in known

    def run(
        self, weights: BlockWeights, hidden: Tensor, text: Text, time: Tensor, offset: Tensor, shared: Shared
    ) -> Tensor:
        layers: Any = weights.layers.values()
        matrices = [matrix for layer in layers for matrix in layer[:3]]
        scales = tuple(layer.lora_scale for layer in layers)
        tensors = [hidden, text, time, offset, shared.cos, shared.sin, shared.text_mask]
        with (
            torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
            torch.autocast(hidden.device.type, enabled=False),
        ):
            return _compiled(self.backend)(tensors, matrices, list(weights.norms.values()), scales, shared.split.frames)


def _flat_block(
    tensors: list[Any], matrices: list[Any], norms: list[Tensor], scales: tuple[float, ...], frames: int
) -> Tensor:
    hidden, text, time, offset, cos, sin, text_mask = tensors
    layers: dict[str, Projection] = {
        path: Layer._make((*matrices[3 * i : 3 * i + 3], 1.0, scales[i], False)) for i, path in enumerate(LAYERS)
    }
    weights = BlockWeights(layers, dict(zip(HEAD_NORMS, norms, strict=True)))
    shared = Shared(Kernels(), TokenSplit(Ranks(), frames, hidden.shape[1]), cos, sin, text_mask)
    return block_forward(weights, hidden, text, time, offset, shared, BlockPlan("none"))


@functools.cache
def _compiled(backend: Backend) -> Callable[..., Tensor]:
    # Dynamo then checks only these arguments at each call, and not all that the block's Python touches.
    torch.compiler.allow_in_graph(_flat_block)

    def block(*arguments: Any) -> Tensor:
        return _flat_block(*arguments)

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        # Merging equal expressions would keep what the backward pass means to compute again.
        with torch._functorch.config.patch(cse=False):
            options = {"config_patches": INDUCTOR_OPTIONS} if backend == "inductor" else {}
            return torch._dynamo.lookup_backend(backend)(graph, inputs, **options)

    return torch.compile(block, backend=compile_graph, dynamic=False)
