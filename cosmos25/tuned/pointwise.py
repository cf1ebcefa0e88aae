"""Everything a block does between its matmuls, as four operations with their backward passes.

Each reads its inputs once, computes in fp32 and rounds once. Writing the backward passes out means that autograd keeps
only the inputs, compiled or not, so one memory count serves both; `torch.compile` is asked for nothing but fusion.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

LAYER_NORM_EPS = 1e-6
HEAD_NORM_EPS = 1e-5
# A kernel is traced once more when a size first varies, and for sizes of 1, however many buckets there are. With
# validation's dtypes that can pass Dynamo's default of 8, after which it would run uncompiled.
RECOMPILE_LIMIT = 64

Needs = tuple[bool, ...]
Gradients = tuple[Tensor | None, ...]
Wrapper = Callable[[Callable[..., object]], Callable[..., Any]]
Backend = str | Callable[..., Any]  # of torch.compile


def modulate(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Layer norm of [frames, tokens, width], shifted and scaled by [frames, 1, width]."""
    normed = F.layer_norm(hidden.float(), hidden.shape[-1:], eps=LAYER_NORM_EPS)
    return torch.addcmul(shift, normed, 1 + scale).to(hidden.dtype)


def modulate_backward(grad: Tensor, needs: Needs, hidden: Tensor, shift: Tensor, scale: Tensor) -> Gradients:
    wide, grad, width = hidden.float(), grad.float(), hidden.shape[-1:]
    normed, mean, inverse_std = torch.native_layer_norm(wide, width, None, None, LAYER_NORM_EPS)
    grad_shift = grad.sum(1, keepdim=True) if needs[1] else None
    grad_scale = (grad * normed).sum(1, keepdim=True) if needs[2] else None
    del normed
    grad_hidden = torch.ops.aten.native_layer_norm_backward(
        grad * (1 + scale), wide, width, mean, inverse_std, None, None, [True, False, False]
    )[0]
    return grad_hidden.to(hidden.dtype), grad_shift, grad_scale


def _inverse_rms(heads: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(heads, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(length.square() / heads.shape[-1] + HEAD_NORM_EPS)


def _swap_halves(heads: Tensor) -> Tensor:
    return heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)


def norm_heads(heads: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    """RMSNorm of [batch, tokens, heads, head width], then the rotation if there are tables."""
    normed = (heads * _inverse_rms(heads)).mul_(weight)
    if cos is not None and sin is not None:
        normed = torch.addcmul(normed * cos, _swap_halves(normed), sin)
    return normed.to(heads.dtype)


def norm_heads_backward(
    grad: Tensor, needs: Needs, heads: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None
) -> Gradients:
    if cos is not None and sin is not None:
        grad = torch.addcmul(grad * cos, _swap_halves(grad), sin, value=-1)
    inverse_rms = _inverse_rms(heads)
    normed = heads * inverse_rms
    product = grad * normed
    grad_weight = product.sum((0, 1, 2)).to(weight.dtype) if needs[1] else None
    along_input = product.mul_(weight).mean(-1, keepdim=True)
    grad = normed.mul_(-along_input).addcmul_(grad, weight).mul_(inverse_rms)
    return grad.to(heads.dtype), grad_weight, None, None


def gelu(hidden: Tensor) -> Tensor:
    return F.gelu(hidden)


def gelu_backward(grad: Tensor, needs: Needs, hidden: Tensor) -> Gradients:
    return (torch.ops.aten.gelu_backward(grad, hidden),)


def add_gated(hidden: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(hidden, update, gate).to(hidden.dtype)


def add_gated_backward(grad: Tensor, update: Tensor | None, gate: Tensor) -> Gradients:
    grad_gate = None if update is None else (grad.float() * update).sum(1, keepdim=True)
    return (grad * gate).to(grad.dtype), grad_gate


@dataclass(frozen=True)
class Operation:
    forward: Callable[..., Tensor]
    backward: Callable[..., Gradients]

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        return _KeepInputs.apply(self, *inputs) if torch.is_grad_enabled() else self.forward(*inputs)


class GatedSum(Operation):
    def __call__(self, *inputs: Tensor | None) -> Tensor:
        return _KeepGate.apply(self, *inputs) if torch.is_grad_enabled() else self.forward(*inputs)


class _KeepInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *inputs: Tensor | None) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*inputs)
        return operation.forward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, *ctx.operation.backward(grad, ctx.needs_input_grad[1:], *ctx.saved_tensors)


class _KeepGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, hidden: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(update if gate.requires_grad else None, gate)
        return operation.forward(hidden, update, gate)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, grad, *ctx.operation.backward(grad, *ctx.saved_tensors)


class Kernels:
    """The four operations, with each pass sent through `wrap`."""

    def __init__(self, wrap: Wrapper = lambda function: function) -> None:
        self.modulate = Operation(wrap(modulate), wrap(modulate_backward))
        self.norm_heads = Operation(wrap(norm_heads), wrap(norm_heads_backward))
        self.gelu = Operation(wrap(gelu), wrap(gelu_backward))
        self.add_gated = GatedSum(wrap(add_gated), wrap(add_gated_backward))


def compile_kernel(function: Callable[..., object], backend: Backend) -> Callable[..., object]:
    compiled = torch.compile(function, backend=backend)

    @functools.wraps(function)
    def call(*arguments: Any) -> object:
        # Dynamo would trace again for each state of requires_grad and of autocast, and neither matters here.
        plain = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
        with (
            torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
            torch.autocast(plain[0].device.type, enabled=False),
        ):
            return compiled(*plain)

    return call


def compile_problem(device: torch.device) -> str | None:
    """Why kernels cannot be compiled here, if they cannot. Triton needs a C compiler and Python's headers."""
    from torch._dynamo.exc import ShortenTraceback  # the base of the backend's errors; slow to import

    try:
        torch.compile(lambda tensor: tensor + 1)(torch.zeros(8, device=device))
    except ShortenTraceback as error:
        return str(getattr(error, "inner_exception", error)).partition("\n")[0]
    return None
