"""How much memory a run may plan with, on its device and on the host."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import nn

from cosmos25.tuned.cost import GIB

DRIVER_BYTES = GIB  # of a card's nominal size, what the driver, its libraries and NCCL take
USABLE_SHARE = 0.92  # the rest is left to the allocator's fragmentation


class Budget(NamedTuple):
    free: int
    host: float  # what may be offloaded

    @property
    def usable(self) -> int:
        return int(self.free * USABLE_SHARE)


def card_bytes(memory_gib: float) -> int:
    """What a card of this nominal size leaves to a run."""
    size = int(memory_gib * GIB)
    return size - min(DRIVER_BYTES, size // 8)


def measure_budget(transformer: nn.Module, device: torch.device, memory_gib: float | None) -> Budget:
    """The least that any rank has, so that all choose one plan. Weights already on the device count as free."""
    host = _free_host_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    placed = sum(parameter.nbytes for parameter in transformer.parameters() if parameter.device.type == device.type)
    if memory_gib is not None:
        free = card_bytes(memory_gib)
    elif device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached + placed
    else:
        free = host + placed
    # Pinned allocations are rounded up to a power of two. Without a GPU there is nowhere to offload to.
    sizes = [free, host // 2 if device.type == "cuda" else 0]
    if dist.is_available() and dist.is_initialized():
        least = torch.tensor(sizes, device=device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        sizes = least.tolist()
    return Budget(*sizes)


def _free_host_bytes() -> int:
    """Slurm and containers cap memory through control groups, which psutil does not look at."""
    free = psutil.virtual_memory().available
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            limits = [Path("/sys/fs/cgroup", folder, "memory.max") for folder in (group, *group.parents)]
            texts = [limit.read_text().strip() for limit in limits if limit.exists()]
            free = min([free, *(int(text) for text in texts if text != "max")])
    return free
