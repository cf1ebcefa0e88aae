"""NVIDIA's distilled 2B checkpoint, which needs 4 passes where the others need 72, and its sampler."""

import torch
from torch import Tensor

DISTILLED_FILE = "575edf0f-d973-4c74-b52c-69929a08d0a5_ema_bf16.pt"
DISTILLED_WEIGHTS = f"nvidia/Cosmos-Predict2.5-2B/base/distilled/{DISTILLED_FILE}"
SIGMAS = (1.0, 15 / 16, 5 / 6, 5 / 8)  # 1, 3/4, 1/2 and 1/4, with a shift of 5


class DistilledScheduler:
    """Each step predicts the clean video, and mixes it again with the noise that the first step began with.

    It has the interface of Diffusers' schedulers.
    """

    order = 1

    def set_timesteps(self, num_inference_steps: int, device: torch.device | None = None) -> None:
        self.sigmas = torch.tensor([*SIGMAS[:num_inference_steps], 0.0])
        self.timesteps = torch.arange(len(self.sigmas) - 1)

    def step(self, velocity: Tensor, timestep: Tensor, sample: Tensor, return_dict: bool) -> tuple[Tensor]:
        index = int(timestep)
        if index == 0:
            self.noise = sample
        sigma, next_sigma = self.sigmas[index : index + 2].tolist()
        clean = sample - sigma * velocity.float()
        return ((1 - next_sigma) * clean + next_sigma * self.noise,)
