"""The memory, FLOPs and communication of a step under any plan, from rehearsals of one and two blocks."""

from typing import NamedTuple

from diffusers import CosmosTransformer3DModel
from torch import nn

from cosmos25.tuned.plan import BlockPlan, Plan
from cosmos25.tuned.rehearsal import StepCount, Workload, rehearse, trained_parameters

GIB = 2**30


class Cost(NamedTuple):
    """Of one process. All but `flops` are bytes."""

    flops: int
    memory: int  # the peak on the device, with weights, gradients and optimiser state
    offloaded: int
    exchanged: int


def weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


class CostModel:
    def __init__(
        self, transformer: CosmosTransformer3DModel, workload: Workload, optimizer_bytes: int, shards: int = 1
    ) -> None:
        self.transformer, self.workload, self.shards = transformer, workload, shards
        self.num_blocks = len(transformer.transformer_blocks)
        self.weights = weight_bytes(transformer) // shards
        self.gradients = sum(p.nbytes for p in transformer.parameters() if p.requires_grad) // shards
        self.optimizer_state = trained_parameters(transformer) * optimizer_bytes // shards
        self._rehearsals: dict[BlockPlan, tuple[StepCount, StepCount, int]] = {}

    @property
    def resident(self) -> int:
        """The bytes that no plan can save."""
        return self.weights + self.gradients + self.optimizer_state + self._buffers()

    def cost(self, plan: Plan) -> Cost:
        first, _, _ = self._rehearse(plan.blocks[0])
        flops, offloaded, exchanged = first.flops, first.offloaded, first.exchanged
        for block in plan.blocks[1:]:
            _, added, _ = self._rehearse(block)
            flops, offloaded, exchanged = flops + added.flops, offloaded + added.offloaded, exchanged + added.exchanged
        kept = peak = 0
        for block in plan.blocks:
            _, added, working = self._rehearse(block)
            peak = max(peak, kept + working)
            kept += added.kept
        return Cost(flops, self.resident + peak, offloaded, exchanged)

    def _rehearse(self, block: BlockPlan) -> tuple[StepCount, StepCount, int]:
        """A model of one such block, what a further block adds, and its peak beyond what earlier blocks keep."""
        if block not in self._rehearsals:
            one, two = (rehearse(self.transformer, self.workload, Plan((block,) * count)) for count in (1, 2))
            added = StepCount._make(more - less for less, more in zip(one, two, strict=True))
            self._rehearsals[block] = one, added, two.peak - added.kept
        return self._rehearsals[block]

    def _buffers(self) -> int:
        """What a GPU run allocates and a rehearsal does not see."""
        config, block = self.transformer.config, self.transformer.transformer_blocks[0]
        width = config.num_attention_heads * config.attention_head_dim
        # Fused attention sums the query's gradient in fp32.
        attention = 4 * width * self.workload.tokens(self.transformer) // self.workload.context_size
        if self.shards == 1:
            return attention
        # FSDP2 holds the root whole, and a block three times: in use, prefetched, and as the all-gather's output.
        # A unit's gradient is whole in the compute dtype, and in fp32 for its own and the previous reduce-scatter.
        size = 2 if self.workload.bf16 else 4
        gathered = self.transformer.num_parameters() - (self.num_blocks - 3) * sum(
            p.numel() for p in block.parameters()
        )
        trained = trained_parameters(self.transformer) - (self.num_blocks - 1) * trained_parameters(block)
        return attention + gathered * size + max(trained, 0) * (size + 8)
