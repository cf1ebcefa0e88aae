"""Counting the FLOPs and the live memory of whatever PyTorch runs, on real or fake tensors."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm)
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


def _storages(tree: object) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {id(storage): storage for storage in storages}


class OpCounter(TorchDispatchMode):
    """Counts CPU operations while entered. Attention's backward pass counts as twice its forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.live = 0  # bytes allocated since entering and not yet freed
        self.peak = 0
        self.offloaded = 0
        self._sizes: dict[int, int] = {}
        self._fusing = False

    def fuse(self, function: Callable[..., object]) -> Callable[..., object]:
        """Count `function` as one compiled kernel: it allocates only its outputs."""

        def fused(*inputs: object) -> object:
            self._fusing = True
            outputs = function(*inputs)
            self._fusing = False
            self._track(inputs, outputs)
            return outputs

        return fused

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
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
        self._track(args, outputs)
        return outputs

    def _track(self, inputs: object, outputs: object) -> None:
        existing = _storages(inputs)
        for key, storage in _storages(outputs).items():
            if key not in existing and key not in self._sizes:
                self._sizes[key] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, key)
        self.peak = max(self.peak, self.live)

    def _release(self, storage_id: int) -> None:
        self.live -= self._sizes.pop(storage_id, 0)
