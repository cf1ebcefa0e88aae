"""What each block keeps for its backward pass."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

RECOMPUTE_MODES = ("none", "selective", "full")


class BlockPlan(NamedTuple):
    """`recompute` is "none" (only element-wise results), "selective" (all but self-attention) or "full".

    With `offload`, what a recomputing block keeps waits in host memory. With `chunk_mlp`, the MLP takes a few frames
    at a time, which lowers the peak of the block's backward pass by a third.
    """

    recompute: str = "none"
    offload: bool = False
    chunk_mlp: bool = False

    def __str__(self) -> str:
        name = "no recompute" if self.recompute == "none" else f"{self.recompute} recompute"
        return name + " + offload" * self.offload + " + chunked MLP" * self.chunk_mlp


@dataclass(frozen=True)
class RecomputePlan:
    blocks: tuple[BlockPlan, ...]
    remark: str = ""

    def __post_init__(self) -> None:
        for block in self.blocks:
            if block.recompute not in RECOMPUTE_MODES or (block.offload and block.recompute == "none"):
                raise ValueError(f"{block!r}: recompute is one of {RECOMPUTE_MODES}, and offload needs recompute")

    @classmethod
    def uniform(
        cls, num_blocks: int, recompute: str, offload: bool = False, chunk_mlp: bool = False
    ) -> "RecomputePlan":
        return cls((BlockPlan(recompute, offload, chunk_mlp),) * num_blocks)

    def __str__(self) -> str:
        counts = Counter(self.blocks)
        text = ", ".join(f"{count} block{'s' * (count > 1)} with {block}" for block, count in counts.items())
        return f"{text} ({self.remark})" if self.remark else text
