"""NVIDIA's power-function average of the weights (Karras et al., EDM2), whose memory grows with the run."""

from pathlib import Path

import numpy as np
import torch

from cosmos25.model.files import stored_tensors
from cosmos25.training.sharding import as_sharded, local_part, shard_of


def exponent_for(rate: float) -> float:
    """The exponent whose averaging profile has a standard deviation of `rate` times the run so far."""
    return float(np.roots([1, 7, 16 - rate**-2, 12 - rate**-2]).real.max())


class PowerEMA:
    """An fp32 average of this rank's share of the trained weights, from `checkpoint` if there is one."""

    def __init__(self, transformer: torch.nn.Module, rate: float, on_host: bool, checkpoint: Path | None) -> None:
        self.is_swapped_in = False
        self.exponent = exponent_for(rate)
        folders = [checkpoint / "ema" / "transformer", checkpoint / "ema"] if checkpoint else []
        saved = {name: tensor for folder in folders for name, tensor in stored_tensors(folder)}
        self.pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for name, weight in transformer.named_parameters():
            if weight.requires_grad:
                start = shard_of(saved[name], weight) if checkpoint else local_part(weight)
                self.pairs[name] = weight, start.to("cpu" if on_host else weight.device, copy=True)

    def update(self, step: int) -> None:
        """After optimizer step `step`, counted from 1. The first update copies the weights."""
        beta = (1 - 1 / step) ** (self.exponent + 1)
        for weight, average in self.pairs.values():
            average.lerp_(local_part(weight).to(average.device), 1 - beta)

    def pick(self, name: str, is_average: bool) -> torch.Tensor:
        """The average or the trained weight, wherever it now is, sharded as the weight is and on its device."""
        weight, set_aside = self.pairs[name]
        return weight if is_average == self.is_swapped_in else as_sharded(set_aside, weight)

    def swap(self) -> None:
        """Put the average into the model, or take it out again."""
        self.is_swapped_in = not self.is_swapped_in
        for weight, average in self.pairs.values():
            plain = local_part(weight).clone()
            local_part(weight).copy_(average)
            average.copy_(plain)
