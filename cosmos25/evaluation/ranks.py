"""Share evaluation between processes, and leave the run as it was."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel
from torch.distributed.fsdp import FSDPModule

Job = TypeVar("Job")


def is_model_parallel(args: Namespace) -> bool:
    """Whether ranks talk to each other inside a forward pass."""
    return args.fsdp or args.context_parallel_size > 1


def our_share(jobs: Sequence[Job], args: Namespace, accelerator: Accelerator) -> Iterator[tuple[Job, bool]]:
    """Yield (job, whether this rank's result counts).

    The ranks of a context-parallel group get the same jobs. Where the model is split, no rank may sit out a forward
    pass, so those without a job in the last round repeat one.
    """
    group, place = divmod(accelerator.process_index, args.context_parallel_size)
    for first in range(0, len(jobs), args.data_parallel_size):
        if first + group < len(jobs):
            yield jobs[first + group], place == 0
        elif is_model_parallel(args):
            yield jobs[first], False


@contextmanager
def eval_mode(transformer: CosmosTransformer3DModel, device: torch.device) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards modes, random generators and shards are as they were."""
    modes = [(module, module.training) for module in transformer.modules()]
    transformer.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training
        reshard(transformer)


def reshard(transformer: CosmosTransformer3DModel) -> None:
    """FSDP2 keeps the root's weights gathered for a backward pass, and a checkpoint would save those copies."""
    for module in transformer.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
