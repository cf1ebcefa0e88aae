"""A model's twin on fake tensors, with its adapters and types but none of the user's code, which may need real data.

Where the model is edited the twin has a hook that does nothing, so the tuned forward takes the same way through both.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from diffusers import CosmosTransformer3DModel
from peft.tuners import lora
from torch import Tensor, nn

from cosmos25.tuned import model_edits
from cosmos25.tuned.float8 import Float8Linear

LINEAR_TYPES = (nn.Linear, lora.Linear, Float8Linear)
StoredType = Callable[[nn.Parameter], torch.dtype]


def fake_twin(
    transformer: CosmosTransformer3DModel, num_blocks: int, is_edited: bool, stored_dtype: StoredType
) -> CosmosTransformer3DModel:
    """Call it under `FakeTensorMode`."""
    twin = CosmosTransformer3DModel.from_config(
        {**transformer.config, "num_layers": num_blocks, "_use_default_values": []}
    )
    for name, part in twin.named_children():
        if part is not twin.transformer_blocks:
            setattr(twin, name, _imitate(getattr(transformer, name), part, stored_dtype))
    # Adapters may sit on some blocks only: the block that trains most costs most.
    costliest = max(transformer.transformer_blocks, key=trained_parameters)
    for block in twin.transformer_blocks:
        _imitate(costliest, block, stored_dtype)
        if is_edited:
            block.register_forward_pre_hook(lambda *_: None)
    if not model_edits.has_stock_output(transformer):
        twin.norm_out.register_forward_pre_hook(lambda *_: None)
    # What an edit adds, such as an action's embedding, may be trained, and then all that follows keeps more.
    for name in ("patch_embed", "time_embed"):
        if not model_edits.is_untouched(getattr(transformer, name)):
            getattr(twin, name).register_forward_hook(_as_if_trained)
    if transformer.gradient_checkpointing:
        twin.enable_gradient_checkpointing()
    return twin


def _as_if_trained(module: nn.Module, args: Any, output: Tensor | tuple[Tensor, ...]) -> None:
    for tensor in output if isinstance(output, tuple) else [output]:
        tensor.requires_grad_()


def _imitate(real: nn.Module, stock: nn.Module, stored_dtype: StoredType) -> nn.Module:
    """`stock` with the linear layers and parameter types of `real`, or of the like module that `real` wraps."""
    if isinstance(stock, nn.Linear):
        layers = (each for each in real.modules() if type(each) in LINEAR_TYPES and model_edits.is_from_libraries(each))
        layer: Any = next(layers, None)
        if layer and layer.weight.shape == stock.weight.shape:
            return _copy_without_hooks(layer, stored_dtype)
    real = next((each for each in real.modules() if isinstance(each, type(stock))), real)
    for name, parameter in stock.named_parameters(recurse=False):
        like = real._parameters.get(name, next(real.parameters(), None))
        setattr(stock, name, _fake_parameter(parameter.shape, parameter if like is None else like, stored_dtype))
    for name, child in list(stock.named_children()):
        setattr(stock, name, _imitate(real._modules.get(name) or real, child, stored_dtype))
    return stock


def _copy_without_hooks(layer: nn.Module, stored_dtype: StoredType) -> nn.Module:
    swaps: dict[int, Any] = {id(real): _fake_parameter(real.shape, real, stored_dtype) for real in layer.parameters()}
    for module in layer.modules():
        swaps |= {id(vars(module)[table]): {} for table in model_edits.HOOK_TABLES}
        swaps |= {id(vars(module).get("forward")): None}
    twin = copy.deepcopy(layer, swaps)
    for module in twin.modules():
        vars(module).pop("forward", None)
    return twin.train()


def _fake_parameter(shape: torch.Size, like: nn.Parameter, stored_dtype: StoredType) -> nn.Parameter:
    fake = nn.Parameter(torch.empty(shape, dtype=stored_dtype(like), device="cpu"), like.requires_grad)
    if fake.requires_grad:
        fake.grad = torch.empty_like(fake)  # as when accumulating, so that gradients are not counted as activations
    return fake


def trained_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
