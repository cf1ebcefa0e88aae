"""What each block keeps for its backward pass."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

RECOMPUTE_MODES = ("none", "selective", "full")


class BlockPlan(NamedTuple):
    """`recompute` is "none" (only element-wise results), "selective" (all but self-attention) or "full".

    With `offload`, what a recomputing block keeps waits in host memory.
    """

    recompute: str = "none"
    offload: bool = False

    def __str__(self) -> str:
        name = "no recompute" if self.recompute == "none" else f"{self.recompute} recompute"
        return f"{name} offloaded to the host" if self.offload else name


@dataclass(frozen=True)
class Plan:
    blocks: tuple[BlockPlan, ...]
    remark: str = ""

    def __post_init__(self) -> None:
        for block in self.blocks:
            if block.recompute not in RECOMPUTE_MODES or block == ("none", True):
                raise ValueError(f"{block!r}: recompute is one of {RECOMPUTE_MODES}, and offload needs recompute")

    @classmethod
    def uniform(cls, num_blocks: int, recompute: str, offload: bool = False) -> "Plan":
        return cls((BlockPlan(recompute, offload),) * num_blocks)

    def __str__(self) -> str:
        counts = Counter(self.blocks)
        text = ", ".join(f"{count} block{'s' * (count > 1)} with {block}" for block, count in counts.items())
        return f"{text} ({self.remark})" if self.remark else text
