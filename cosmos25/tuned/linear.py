"""Linear layers, plain or with a LoRA, that share an input and keep as little of it as they can.

Against PEFT's forward: no fp32 copy of the input, no separate scaling and adding of the branch (the matmul's
accumulator adds it), one down-projection for all layers, and no kept bf16 copy of an fp32 or float8 weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from cosmos25.tuned.float8 import Float8Linear
from cosmos25.tuned.pointwise import Gradients, Operation


class Layer(NamedTuple):
    """The matrix weight * weight_scale + lora_b @ lora_a * lora_scale."""

    weight: Tensor
    lora_a: Tensor | None
    lora_b: Tensor | None
    weight_scale: float
    lora_scale: float
    sums_in_matmul: bool = True  # in a compiled graph that costs a copy, and the next kernel can add instead
    joins_factors: bool = False  # A widening product takes the branch in: x @ w + y @ b is [x, y] @ [w; b].


@dataclass(frozen=True)
class _Recipe:
    settings: list[tuple[Any, ...]]  # each layer's fields after its matrices
    operation: Operation | None
    outputs_unused: bool

    def unflatten(self, tensors: Sequence[Any]) -> tuple[list[Layer], Sequence[Tensor]]:
        """Autograd takes tensors only in a flat list: three a layer, then what the input is rebuilt from."""
        layers = [Layer._make((*tensors[3 * i : 3 * i + 3], *rest)) for i, rest in enumerate(self.settings)]
        return layers, tensors[3 * len(layers) :]


Projection = Layer | nn.Module  # a module is called as it is


def linear(layer: Projection, hidden: Tensor) -> Tensor:
    """`layer(hidden)`, computed in the dtype of `hidden`."""
    return project([layer], hidden)[0]


def project(
    layers: Sequence[Projection], *inputs: Tensor, after: Operation | None = None, outputs_unused: bool = False
) -> Sequence[Tensor]:
    """Each layer applied to `after(*inputs)`, which is not kept but computed again in the backward pass.

    With `outputs_unused` the caller wants only what the backward pass needs, and the outputs may hold anything.
    """
    hidden = after(*inputs) if after else inputs[0]
    plain = [layer for layer in layers if isinstance(layer, Layer)]
    if len(plain) < len(layers):
        return [linear(each, hidden) if isinstance(each, Layer) else _call(each, hidden) for each in layers]
    if not torch.is_grad_enabled():
        return _multiply(plain, hidden, outputs_unused)[0]
    recipe = _Recipe([layer[3:] for layer in plain], after, outputs_unused)
    matrices = [matrix for layer in plain for matrix in layer[:3]]
    return _Project.apply(recipe, hidden, *matrices, *(tensor.detach() for tensor in inputs))


def read(module: Any) -> Projection:
    """An unedited layer's matrices, or the module if it does more than multiply by them (DoRA, dropout, a bias)."""
    # Under FSDP2 this runs 450 times a pass, and a module's own tables are several times quicker than its attributes.
    parts = module._modules
    base = parts.get("base_layer", module)
    if (weight := _sole_weight(base)) is None:
        return module
    weight_scale = base.scale if type(base) is Float8Linear else 1.0
    if base is module:
        return Layer(weight, None, None, weight_scale, 0.0)
    downs = parts["lora_A"]._modules
    adapters = [name for name in module.active_adapters if name in downs]
    if module.merged or len(adapters) > 1:
        return module
    if not adapters or module.disable_adapters:
        return Layer(weight, None, None, weight_scale, 0.0)
    name = adapters[0]
    down, up = _sole_weight(downs[name]), _sole_weight(parts["lora_B"]._modules[name])
    dropout = parts["lora_dropout"]._modules[name]
    drops = dropout.training and type(dropout) is not nn.Identity
    if drops or name in module.lora_variant or down is None or up is None:
        return module
    return Layer(weight, down, up, weight_scale, module.scaling[name])


def _sole_weight(layer: nn.Module) -> Tensor | None:
    """None for a layer with a bias, or whose weight is computed."""
    return layer._parameters.get("weight") if layer._parameters.get("bias") is None else None


def _call(module: nn.Module, hidden: Tensor) -> Tensor:
    stored = next(module.parameters(), hidden).dtype
    # Without autocast, a bf16 layer cannot take the modulation's fp32 input.
    needs_cast = stored.itemsize > 1 and not torch.is_autocast_enabled(hidden.device.type)
    return module(hidden.to(stored) if needs_cast else hidden).to(hidden.dtype)


def _stack_lora_a(layers: list[Layer], dtype: torch.dtype) -> tuple[Tensor | None, list[int]]:
    matrices = [layer.lora_a for layer in layers if layer.lora_a is not None]
    ranks = [0 if layer.lora_a is None else len(layer.lora_a) for layer in layers]
    return torch.cat(matrices).to(dtype) if matrices else None, ranks


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor * scale


def _add_product(total: Tensor | None, left: Tensor, weight: Tensor, layer: Layer) -> Tensor:
    if total is not None and layer.sums_in_matmul:
        return total.addmm_(left, weight, alpha=layer.weight_scale)
    product = left @ weight if layer.weight_scale == 1 else (left @ weight).mul_(layer.weight_scale)
    return product if total is None else product + total


def _multiply(layers: list[Layer], hidden: Tensor, outputs_unused: bool) -> tuple[list[Tensor], Tensor]:
    """The outputs, and the adapters' low-rank activations."""
    rows, dtype = hidden.flatten(0, -2), hidden.dtype
    outputs = []
    with torch.autocast(hidden.device.type, enabled=False):
        lora_a, ranks = _stack_lora_a(layers, dtype)
        low_rank = rows.new_empty(len(rows), 0) if lora_a is None else rows @ lora_a.T
        for layer, part in zip(layers, low_rank.split(ranks, dim=1), strict=True):
            if outputs_unused:
                output = rows.new_empty(len(rows), len(layer.weight))
            elif layer.joins_factors and layer.lora_b is not None and len(layer.weight) > rows.shape[1]:
                up = _scaled(layer.lora_b, layer.lora_scale).to(dtype)
                output = torch.cat([rows, part], dim=1) @ torch.cat([layer.weight.to(dtype), up], dim=1).T
            else:
                # The thin product goes first, so that reading it back hides behind the wide one's arithmetic.
                branch = None if layer.lora_b is None else part @ _scaled(layer.lora_b, layer.lora_scale).to(dtype).T
                output = _add_product(branch, rows, layer.weight.to(dtype).T, layer)
            outputs.append(output.unflatten(0, hidden.shape[:-1]))
    return outputs, low_rank


def _input_gradient(layers: list[Layer], grads: list[Tensor], lora_a: Tensor | None, grad_low_rank: Tensor) -> Tensor:
    dtype = grad_low_rank.dtype
    first = layers[0]
    is_widening = len(layers) == 1 and first.weight.shape[1] > len(first.weight)
    if first.joins_factors and is_widening and lora_a is not None:
        return torch.cat([grads[0], grad_low_rank], dim=1) @ torch.cat([first.weight.to(dtype), lora_a])
    total = None if lora_a is None else grad_low_rank @ lora_a
    for layer, grad in zip(layers, grads, strict=True):
        total = _add_product(total, grad, layer.weight.to(dtype), layer)
    assert total is not None
    return total


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, hidden: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        layers, sources = recipe.unflatten(tensors)
        outputs, low_rank = _multiply(layers, hidden, recipe.outputs_unused)
        matrices = tensors[: 3 * len(layers)]
        trains = any(ctx.needs_input_grad[2:])
        ctx.recipe, ctx.input_shape = recipe, hidden.shape
        ctx.save_for_backward(low_rank, *matrices, *(sources if trains else [None] * len(sources)))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        low_rank, *tensors = ctx.saved_tensors
        layers, sources = ctx.recipe.unflatten(tensors)
        grads, dtype = [grad.flatten(0, -2) for grad in grad_outputs], low_rank.dtype
        grad_matrices: list[Tensor | None] = [None] * len(tensors)
        grad_hidden = None
        with torch.autocast(low_rank.device.type, enabled=False):
            lora_a, ranks = _stack_lora_a(layers, dtype)
            parts = [
                grad @ _scaled(layer.lora_b, layer.lora_scale).to(dtype)
                for layer, grad in zip(layers, grads, strict=True)
                if layer.lora_b is not None
            ]
            grad_low_rank = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0] if parts else low_rank
            if any(needs := ctx.needs_input_grad[2:]):
                operation = ctx.recipe.operation
                rows = (operation.forward(*sources) if operation else sources[0]).flatten(0, -2)
                grads_a, parts = (grad_low_rank.T @ rows).split(ranks), list(low_rank.split(ranks, dim=1))
                for i, (layer, grad) in enumerate(zip(layers, grads, strict=True)):
                    if needs[3 * i]:
                        grad_matrices[3 * i] = (grad.T @ rows).to(layer.weight.dtype)
                    if layer.lora_a is not None and layer.lora_b is not None:
                        grad_matrices[3 * i + 1] = grads_a[i].to(layer.lora_a.dtype, copy=True)
                        grad_matrices[3 * i + 2] = _scaled((grad.T @ parts[i]).to(layer.lora_b.dtype), layer.lora_scale)
                del rows  # before its gradient is allocated
            if ctx.needs_input_grad[1]:
                grad_hidden = _input_gradient(layers, grads, lora_a, grad_low_rank).view(ctx.input_shape)
        return None, grad_hidden, *grad_matrices
