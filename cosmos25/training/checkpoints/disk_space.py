"""Count the disk that a run's checkpoints take, and refuse a run that would fill it."""

import math
from dataclasses import dataclass

from diffusers import CosmosTransformer3DModel

from cosmos25.errors import InputError
from cosmos25.records.checkpoint_info import checkpoints_in
from cosmos25.storage.outputs import free_bytes, size_text
from cosmos25.training.defaults import CHECKPOINTING_STEPS
from cosmos25.training.optimizers import optimizer_bytes
from cosmos25.training.run import Run

FP32_BYTES = 4


@dataclass(frozen=True)
class DiskNeed:
    weights: int  # in bytes
    checkpoint: int
    scheduled: int  # the checkpoints that are still to come
    existing: int
    best_is_scheduled: bool  # or else it may be one more
    keeps_best: bool

    @classmethod
    def count(cls, run: Run, transformer: CosmosTransformer3DModel, keeps_best: bool) -> "DiskNeed":
        args = run.args
        trained = sum(parameter.numel() for parameter in transformer.parameters() if parameter.requires_grad)
        saved = trained if run.kind == "lora" else transformer.num_parameters()
        weights = FP32_BYTES * saved * (2 if run.uses_ema else 1)
        interval = args.checkpointing_steps or CHECKPOINTING_STEPS
        scheduled = math.ceil(args.max_train_steps / interval) - run.first_step // interval
        return cls(
            weights=weights,
            checkpoint=weights + optimizer_bytes(args) * trained,
            scheduled=scheduled if args.max_train_steps > run.first_step else 0,
            existing=sum(step <= run.first_step for step in checkpoints_in(args.output_dir)),
            best_is_scheduled=(args.eval_steps or interval) % interval == 0,
            keeps_best=keeps_best,
        )

    def new_checkpoints(self, limit: int | None) -> int:
        """The most that are on the disk at once, beyond those that are there now."""
        count = self.scheduled
        if self.keeps_best and not self.best_is_scheduled:
            count += 1
        if limit:  # The best is kept besides, and a new checkpoint is written before an old one is deleted.
            most_at_once = limit + self.keeps_best + 1
            count = min(count, max(most_at_once - self.existing, 1))
        return count

    def total(self, limit: int | None) -> int:
        return self.new_checkpoints(limit) * self.checkpoint + self.weights

    def advice(self, free: int) -> str:
        limits = range(self.scheduled + self.existing, 0, -1)
        limit = next((limit for limit in limits if self.total(limit) <= free), None)
        if limit:
            return f"pass --checkpoints_total_limit {limit}, or another --output_dir"
        return (
            f"even --checkpoints_total_limit 1 needs {size_text(self.total(1))}, so pass an --output_dir on a larger"
            " disk, or make checkpoints smaller with --use_8bit_adam, or fewer with --checkpointing_steps"
        )


def check_disk_space(run: Run, need: DiskNeed) -> None:
    limit = run.args.checkpoints_total_limit
    free = free_bytes(run.args.output_dir)
    if need.total(limit) > free:
        raise InputError(
            f"{need.new_checkpoints(limit)} checkpoints and the final weights take {size_text(need.total(limit))},"
            f" and the disk of {run.args.output_dir} has {size_text(free)} free: {need.advice(free)}"
        )
