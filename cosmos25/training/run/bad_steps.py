"""Steps whose loss or gradient is not finite: skip them, name their clips, and stop after too many."""

import logging
import math
from collections.abc import Sequence

import torch

from cosmos25.errors import fail
from cosmos25.trainer_types import Batch, Line

logger = logging.getLogger(__name__)
ADVICE = "Look at the clips named, or lower --learning_rate"


class BadSteps:
    def __init__(self, limit: int, has_applied_any: bool) -> None:
        self.limit, self.has_applied_any = limit, has_applied_any
        self.in_a_row = 0

    def judge(self, line: Line, batches: Sequence[Batch], losses: torch.Tensor) -> bool:
        """Whether the step may be applied. `batches` and `losses` are this rank's."""
        if math.isfinite(line["loss"] + line["grad_norm"]):
            self.in_a_row, self.has_applied_any = 0, True
            return True
        self.in_a_row += 1
        logger.error(f"Step {line['step']} is not applied: {blame(batches, losses)}")
        return False

    def stop_if_too_many(self) -> None:
        if self.in_a_row >= self.limit:
            fail(f"{self.in_a_row} steps in a row were not finite. {ADVICE}")

    def check_result(self, steps: int) -> None:
        if steps and not self.has_applied_any:
            fail(f"no step of the run was finite, so nothing was trained. {ADVICE}")
        if self.in_a_row > 1:
            logger.warning(f"The last {self.in_a_row} steps were not finite: these weights have probably diverged")


def blame(batches: Sequence[Batch], losses: torch.Tensor) -> str:
    sources = [source for batch in batches for source in batch["source"]]
    bad = [source for source, loss in zip(sources, losses.tolist(), strict=True) if not math.isfinite(loss)]
    return f"the loss is not finite on {bad}" if bad else f"the gradient is not finite; this process had {sources}"
