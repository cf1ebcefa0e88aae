"""What the loop needs between the backward pass and the optimizer's step."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from cosmos25.errors import InputError
from cosmos25.records.history import Metrics
from cosmos25.training.data.training_data import Step
from cosmos25.training.run import Run, TrainState

logger = logging.getLogger(__name__)
NOT_FINITE_ADVICE = "Look at the clips named, or lower --learning_rate"
Losses = Sequence[dict[str, Tensor]]  # the terms of each of this rank's micro-batches


def gradient_norm(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Over all ranks' shards."""
    norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


def gather_metrics(run: Run, losses: Losses, grad_norm: Tensor) -> Metrics:
    """The mean of each term over the global batch, and the norm. They leave the GPU together, in one wait."""
    names = list(losses[0])
    sums = torch.stack([torch.cat([terms[name] for terms in losses]).sum().float() for name in names])
    means_over_ranks = run.accelerator.reduce(sums, "mean")
    *values, norm = torch.cat([means_over_ranks, grad_norm.to(sums).view(1)]).tolist()
    share = run.args.data_parallel_size / run.args.global_batch_size
    return {name: share * value for name, value in zip(names, values, strict=True)} | {"grad_norm": norm}


def check_finite(state: TrainState, step: Step, metrics: Metrics, losses: Losses) -> bool:
    """Whether the step may be applied."""
    if step.number == 1 and metrics["grad_norm"] == 0:
        raise InputError("the first step has no gradient, so nothing can be learnt: check the loss and what is trained")
    if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
        state.skipped_in_a_row = 0
        return True
    state.skipped_in_a_row += 1
    logger.error(f"Step {step.number} is not applied: {describe_fault(step, losses)}")
    return False


def stop_if_diverged(run: Run, state: TrainState) -> None:
    if state.skipped_in_a_row >= run.args.max_nonfinite_steps:
        raise InputError(f"{state.skipped_in_a_row} steps in a row were not finite. {NOT_FINITE_ADVICE}")


def describe_fault(step: Step, losses: Losses) -> str:
    sources = [source for micro_batch in step.micro_batches for source in micro_batch.sources]
    clip_losses = torch.cat([terms["loss"] for terms in losses]).tolist()
    faulty = [source for source, loss in zip(sources, clip_losses, strict=True) if not math.isfinite(loss)]
    if faulty:
        return f"the loss is not finite on {faulty}"
    return f"the gradient is not finite; this process had {sources}"
