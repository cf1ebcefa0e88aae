"""Running a block's three stages under a plan: before self-attention, self-attention, and after it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from cosmos25.tuned.offload import Offloader, Parked
from cosmos25.tuned.plan import BlockPlan

Before = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]  # the block's input -> query, key, value
After = Callable[[Tensor, Tensor, bool], Tensor]  # the block's input, attention's output, replaying -> the output


def run_stages(plan: BlockPlan, before: Before, after: After, hidden: Tensor) -> Tensor:
    def all_stages(hidden: Tensor, replaying: bool) -> Tensor:
        return after(hidden, F.scaled_dot_product_attention(*before(hidden)), replaying)

    if plan.recompute != "selective" or not torch.is_grad_enabled():
        return run_whole(plan, all_stages, hidden)
    with _offloading(plan) as offloader:
        heads = _checkpoint(lambda hidden, _: _Rebuildable.apply(*before(hidden)), hidden)
        attended = _attend_without_keeping(heads, offloader)
        del heads
        return _checkpoint(after, hidden, attended)


def run_whole(plan: BlockPlan, block: Callable[[Tensor, bool], Tensor], hidden: Tensor) -> Tensor:
    """For a block that has no stages, any recompute is full."""
    if plan.recompute == "none" or not torch.is_grad_enabled():
        return block(hidden, False)
    with _offloading(plan):
        return _checkpoint(block, hidden)


@contextmanager
def _offloading(plan: BlockPlan) -> Iterator[Offloader | None]:
    offloader = Offloader() if plan.offload else None
    with saved_tensors_hooks(offloader.park, Parked.fetch) if offloader else nullcontext():
        yield offloader
    if offloader:
        offloader.close()


def _checkpoint(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """PyTorch's checkpoint, telling `function` in a last argument whether this is the backward pass's replay."""
    replaying = False
    output = checkpoint(lambda *inputs: function(*inputs, replaying), *inputs, use_reentrant=False)
    replaying = True
    return output


class _Rebuildable(torch.autograd.Function):
    """The identity. Last in a checkpoint, its node's `saved_tensors` are that checkpoint's outputs, rebuilt."""

    @staticmethod
    def forward(ctx: FunctionCtx, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        return tensors

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def _attend_without_keeping(heads: tuple[Tensor, Tensor, Tensor], offloader: Offloader | None) -> Tensor:
    """Attention that keeps its output and softmax statistics, and has query, key and value rebuilt.

    Hooks on what is saved, unlike a policy that names operators, serve every attention backend.
    """
    node: Any = heads[0].grad_fn
    positions = {id(tensor): position for position, tensor in enumerate(heads)}
    output_shape = heads[0].shape
    rebuilt: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> int | Parked | Tensor:
        if id(tensor) in positions:
            return positions[id(tensor)]
        return offloader.park(tensor) if offloader and tensor.shape == output_shape else tensor.detach()

    def unpack(packed: int | Parked | Tensor) -> Tensor:
        if not isinstance(packed, int):
            return packed.fetch() if isinstance(packed, Parked) else packed
        if packed not in rebuilt:
            rebuilt.update(enumerate(node.saved_tensors))
        return rebuilt.pop(packed)

    with saved_tensors_hooks(pack, unpack):
        return F.scaled_dot_product_attention(*heads)
