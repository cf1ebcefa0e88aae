"""Bring a model from host memory to the device for as long as it works."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def on_device(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards the module is back where it was. One that is already on the device stays there."""
    home = next(module.parameters()).device
    if home == device:
        yield
        return
    try:
        module.to(device)
        yield
    finally:
        module.to(home)
