"""A sampler for few steps."""

import torch
from torch import Tensor

SHIFT = 5.0  # as in training


class EulerScheduler:
    """Even steps in training's own time. The stock one spends its last step at sigma 0.01, where it changes nothing."""

    def set_timesteps(self, num_inference_steps: int, device: torch.device | None = None) -> None:
        even = torch.linspace(1, 0, num_inference_steps + 1)
        self.sigmas = SHIFT * even / (1 + (SHIFT - 1) * even)
        self.timesteps = range(num_inference_steps)

    def step(self, velocity: Tensor, index: int, sample: Tensor, return_dict: bool) -> tuple[Tensor]:
        return (sample + (self.sigmas[index + 1] - self.sigmas[index]) * velocity,)
