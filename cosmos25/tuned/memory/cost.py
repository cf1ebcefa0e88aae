"""The memory, FLOPs and communication of a step under any plan, from rehearsals of one and two blocks."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from diffusers import CosmosTransformer3DModel

from cosmos25.tuned.memory.rehearsal import StepCount, Workload, rehearse, trained_parameters
from cosmos25.tuned.model_edits import edited_blocks
from cosmos25.tuned.plan import BlockPlan, Plan

GIB = 2**30


class Cost(NamedTuple):
    """Of one process, as in `StepCount`. `memory` is the device's peak, with weights, gradients and optimiser state."""

    flops: int
    traffic: int
    offloaded: int
    exchanged: int
    memory: int


class BlockCount(NamedTuple):
    alone: StepCount  # a model of one such block
    added: StepCount  # by each further block
    working: int  # its peak, beyond what earlier blocks keep

    @classmethod
    def between(cls, one: StepCount, two: StepCount) -> "BlockCount":
        added = StepCount._make(more - less for less, more in zip(one, two, strict=True))
        return cls(one, added, two.peak - added.kept)


def add_up(blocks: list[BlockCount], resident: int) -> Cost:
    counts = [blocks[0].alone, *(block.added for block in blocks[1:])]
    total = StepCount._make(map(sum, zip(*counts, strict=True)))
    kept_before = accumulate((block.added.kept for block in blocks), initial=0)
    peak = max(block.working + kept for block, kept in zip(blocks, kept_before, strict=False))
    return Cost(total.flops, total.traffic, total.offloaded, total.exchanged, resident + peak)


@dataclass
class CostModel:
    transformer: CosmosTransformer3DModel
    workload: Workload
    optimizer_bytes: int
    shards: int = 1
    counted: dict[tuple[BlockPlan, bool], BlockCount] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sizes = (each.numel() * self.workload.stored_dtype(each).itemsize for each in self.transformer.parameters())
        self.num_blocks = len(self.transformer.transformer_blocks)
        self.edited_blocks = edited_blocks(self.transformer)
        self.weights = sum(sizes) // self.shards
        self.gradients = trained_parameters(self.transformer) * 4 // self.shards
        self.optimizer_state = trained_parameters(self.transformer) * self.optimizer_bytes // self.shards
        self.resident = self.weights + self.gradients + self.optimizer_state + self._buffers()  # under any plan

    def cost(self, plan: Plan) -> Cost:
        return add_up([self.count(*each) for each in zip(plan.blocks, self.edited_blocks, strict=True)], self.resident)

    def count(self, block: BlockPlan, is_edited: bool = False) -> BlockCount:
        if (block, is_edited) not in self.counted:
            one, two = (
                rehearse(self.transformer, self.workload, Plan((block,) * count), is_edited) for count in (1, 2)
            )
            self.counted[block, is_edited] = BlockCount.between(one, two)
        return self.counted[block, is_edited]

    def _buffers(self) -> int:
        """What a GPU run allocates and a rehearsal does not see."""
        config, block = self.transformer.config, self.transformer.transformer_blocks[0]
        width = config.num_attention_heads * config.attention_head_dim
        # Fused attention sums the query's gradient in fp32.
        attention = 4 * width * self.workload.tokens(self.transformer) // self.workload.context_size
        if self.shards == 1:
            return attention
        # FSDP2 holds the root whole, and a block three times: in use, prefetched, and as the all-gather's output.
        # A block's gradient is whole in the compute dtype, and in fp32 for its own and the previous reduce-scatter.
        size = 2 if self.workload.bf16 else 4
        in_block = sum(parameter.numel() for parameter in block.parameters())
        in_root = self.transformer.num_parameters() - self.num_blocks * in_block
        return attention + (in_root + 3 * in_block) * size + trained_parameters(block) * (size + 2 * 4)
