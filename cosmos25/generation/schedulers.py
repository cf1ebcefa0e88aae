"""The noise levels that sampling visits, and the rule that leads from one to the next."""

from pathlib import Path
from typing import TypeAlias

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.model.distilled import DistilledScheduler

SAMPLERS = ("stock", "euler")
MAX_STEPS = 1000  # The stock scheduler has no more timesteps.
DEFAULT_SAMPLING_STEPS = 36
WORLD_MODEL_STEPS = 4
FEW_STEPS = 16
SAMPLER_HELP = f"The default is euler below {FEW_STEPS} steps, and otherwise the stock pipeline's."
DEFAULT_FLOW_SHIFT = 5.0  # for weights that do not record theirs
Scheduler: TypeAlias = UniPCMultistepScheduler | FlowMatchEulerDiscreteScheduler | DistilledScheduler


def best_sampler(num_steps: int) -> str:
    """The stock one spends its last step at sigma 0.01, where it changes nothing. That matters when there are few."""
    return "euler" if num_steps < FEW_STEPS else "stock"


class Schedulers:
    """Those of one model."""

    def __init__(self, model_dir: Path, info: TrainingInfo) -> None:
        self.flow_shift = DEFAULT_FLOW_SHIFT if info.flow_shift is None else info.flow_shift
        if info.distilled:
            self.stock = DistilledScheduler()
        else:
            self.stock = UniPCMultistepScheduler.from_pretrained(model_dir / "scheduler")

    def start(self, sampler: str | None, num_steps: int, device: torch.device) -> Scheduler:
        """A scheduler at its first step. Euler's steps are even in training's own time."""
        if not sampler and not isinstance(self.stock, DistilledScheduler):
            sampler = best_sampler(num_steps)
        if sampler == "euler":
            scheduler = FlowMatchEulerDiscreteScheduler(num_train_timesteps=num_steps)
            scheduler.set_shift(self.flow_shift)  # Given to the constructor, it would be applied twice.
        else:
            scheduler = self.stock
        scheduler.set_timesteps(num_steps, device=device)
        return scheduler
