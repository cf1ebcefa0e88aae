"""Counting the FLOPs, element-wise traffic and live memory of whatever PyTorch runs, on real or fake tensors."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm)
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
MOVE_NOTHING = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes_touched(*trees: Any) -> int:
    # An expanded tensor is read from a storage smaller than itself.
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in _tensors(trees))


class Tally(TorchDispatchMode):
    """Counts CPU operations while entered. Attention's backward pass counts as twice its forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.traffic = 0  # bytes read and written by everything but matmuls and attention
        self.live = 0  # bytes allocated since entering and not yet freed
        self.peak = 0
        self.offloaded = 0
        self._sizes: dict[int, int] = {}
        self._fusing = False

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Count `function` as one compiled kernel: it reads its inputs and writes its outputs, once each."""

        @functools.wraps(function)
        def fused(*inputs: Any) -> Any:
            self._fusing = True
            outputs = function(*inputs)
            self._fusing = False
            self.traffic += _bytes_touched(inputs, outputs)
            self._track(inputs, outputs)
            return outputs

        return fused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if self._fusing or func.is_view or func.namespace != "aten":
            return outputs
        operator = func.overloadpacket
        if operator in MATMULS:
            self.flops += 2 * args[-2].numel() * args[-1].shape[-1]
        elif operator is ATTENTION:
            self.flops += 4 * args[0].numel() * args[1].shape[2]
        elif operator is ATTENTION_BACKWARD:
            self.flops += 8 * args[1].numel() * args[2].shape[2]
        elif operator is aten.copy_ and args[2:] == (True,):  # only the trip to the host copies without blocking
            self.offloaded += outputs.nbytes
            self._release(id(outputs.untyped_storage()))
        elif operator not in MOVE_NOTHING:
            self.traffic += _bytes_touched(args, outputs)
        self._track(args, outputs)
        return outputs

    def _track(self, inputs: Any, outputs: Any) -> None:
        existing = {id(tensor.untyped_storage()) for tensor in _tensors(inputs)}
        for storage in (tensor.untyped_storage() for tensor in _tensors(outputs)):
            if id(storage) not in existing and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self.live)

    def _release(self, storage_id: int) -> None:
        self.live -= self._sizes.pop(storage_id, 0)
