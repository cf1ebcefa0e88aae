"""How much memory a run may plan with, on its device and on the host."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import nn

from cosmos25.tuned.memory.cost import GIB

DRIVER_BYTES = GIB  # of a card's nominal size, what the driver, its libraries and NCCL take
USABLE_SHARE = 0.92  # the rest is left to the allocator's fragmentation
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller; v2 names none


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
    host = min([psutil.virtual_memory().available, *memory_limits()]) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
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


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Slurm's and containers' caps on this process, which psutil does not look at. Control groups v2 and v1."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                limit = root / "sys/fs/cgroup" / controllers / folder / LIMIT_FILES[controllers]
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    yield int(text)
