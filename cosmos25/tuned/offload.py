"""Parking a block's kept tensors in pinned host memory until its backward pass.

The copies are queued on the compute stream: the host never waits, and no tensor can be reused before it is read.
"""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def to_host(tensor: Tensor) -> Tensor:
    host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True)


class Parked:
    """One tensor on the host. However many operations need it, it crosses the bus once each way."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        self._host, self._device = host, device
        self._fetched: Tensor | None = None
        self.waiting = 0

    def fetch(self) -> Tensor:
        tensor = self._host.to(self._device, non_blocking=True, copy=True) if self._fetched is None else self._fetched
        self.waiting -= 1
        self._fetched = tensor if self.waiting > 0 else None
        return tensor


class Offloader:
    """Serves one call of one block."""

    def __init__(self) -> None:
        self._parked: dict[tuple[object, ...], Parked] = {}

    def park(self, tensor: Tensor) -> Parked:
        key = (StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
        if key not in self._parked:
            self._parked[key] = Parked(to_host(tensor.detach()), tensor.device)
        self._parked[key].waiting += 1
        return self._parked[key]

    def close(self) -> None:
        """In torch 2.8 a storage's weak reference keeps its Python object, so the count would not see it freed."""
        self._parked.clear()
