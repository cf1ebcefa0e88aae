"""Float8 storage of a frozen base. The only option here that changes the result: it rounds the weights."""

import math

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cosmos25.errors import InputError

FLOAT8 = torch.float8_e4m3fn


class Float8Linear(nn.Linear):
    """A linear layer without bias whose true weight is `weight * scale`. It computes in its input's dtype."""

    scale: float

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.to(input.dtype) * self.scale)


def store_base_in_float8(transformer: CosmosTransformer3DModel) -> None:
    """Halve the frozen attention and MLP weights, in place. Adapters and all other layers stay as they are."""
    if any(isinstance(layer, LoraLayer) and any(layer.use_dora.values()) for layer in transformer.modules()):
        raise InputError("DoRA needs the base weights at full precision. Drop either --float8_base or --use_dora.")
    for block in transformer.transformer_blocks:
        for part in (block.attn1, block.attn2, block.ff):
            for name, layer in part.named_modules():
                if type(layer) is nn.Linear and "lora_" not in name and not layer.weight.requires_grad:
                    _convert(layer)
    # DDP starts by broadcasting frozen weights too, and not every backend takes float8. All ranks read the same files.
    names = [name for name, parameter in transformer.named_parameters() if parameter.dtype == FLOAT8]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(transformer, names)


def _convert(layer: nn.Linear) -> None:
    # Unscaled, typical weights would fall among float8's subnormals. A power of two is undone without rounding.
    largest = 0.0 if layer.weight.is_meta else layer.weight.abs().max().item()
    scale = 2.0 ** math.ceil(math.log2(largest / torch.finfo(FLOAT8).max)) if largest else 1.0
    layer.weight = nn.Parameter((layer.weight / scale).to(FLOAT8), requires_grad=False)
    layer.__class__ = Float8Linear
    vars(layer)["scale"] = scale
