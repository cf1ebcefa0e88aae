"""The memory and FLOPs of a step under any plan, on any machine: counted on fake copies of one and two blocks."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from peft.tuners import lora
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from cosmos25.model.clip_shape import FRAMES_PER_LATENT, PIXELS_PER_LATENT, TEXT_TOKENS, Shape
from cosmos25.tuned.context_parallel import Ranks, check_heads
from cosmos25.tuned.float8 import FLOAT8, Float8Linear
from cosmos25.tuned.forward import Tuning, install
from cosmos25.tuned.model_edits import HOOK_TABLES, edited_blocks, has_edited_output, is_from_libraries, is_untouched
from cosmos25.tuned.op_counter import OpCounter
from cosmos25.tuned.plan import BlockPlan, RecomputePlan
from cosmos25.tuned.pointwise import Kernels

LINEAR_TYPES = (nn.Linear, lora.Linear, Float8Linear)


@dataclass(frozen=True)
class Workload:
    shape: Shape
    batch_size: int = 1
    bf16: bool = True
    compile: bool = True
    context_size: int = 1
    text_tokens: int = TEXT_TOKENS

    @property
    def latent_size(self) -> Shape:
        frames, height, width = self.shape
        return (frames - 1) // FRAMES_PER_LATENT + 1, height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT

    def stored_dtype(self, parameter: nn.Parameter) -> torch.dtype:
        """While training. A model about to be sharded may still be in the dtype of its files."""
        is_widened = parameter.requires_grad or not (self.bf16 or parameter.dtype == FLOAT8)
        return torch.float32 if is_widened else parameter.dtype

    def tokens(self, transformer: CosmosTransformer3DModel) -> int:
        frames, height, width = self.latent_size
        _, patch_height, patch_width = transformer.config.patch_size
        return self.batch_size * frames * (height // patch_height) * (width // patch_width)

    def random_inputs(self, transformer: CosmosTransformer3DModel, device: torch.device) -> dict[str, Tensor]:
        config, batch, size = transformer.config, self.batch_size, self.latent_size
        text_width = config.crossattn_proj_in_channels if config.use_crossattn_projection else config.text_embed_dim
        text_dtype = torch.bfloat16 if self.bf16 else torch.float32
        with device:
            return {
                "hidden_states": torch.randn(batch, config.in_channels - 1, *size),
                "timestep": torch.rand(batch, 1, size[0], 1, 1),
                "encoder_hidden_states": torch.randn(batch, self.text_tokens, text_width, dtype=text_dtype),
                "condition_mask": torch.zeros(batch, 1, *size),
                "padding_mask": torch.zeros(1, 1, *self.shape[1:]),
            }

    def loss(self, transformer: CosmosTransformer3DModel, inputs: dict[str, Tensor]) -> Tensor:
        """A stand-in with the real loss's cost."""
        latents = inputs["hidden_states"]
        with torch.autocast(latents.device.type, torch.bfloat16, enabled=self.bf16):
            prediction = transformer(**inputs).sample
        return F.mse_loss(prediction.float(), latents)


class StepCount(NamedTuple):
    """One process's forward and backward pass. All but `flops` are bytes; weights and gradients are left out."""

    flops: int
    offloaded: int
    kept: int  # on the device between the two passes
    peak: int


class BlockCount(NamedTuple):
    alone: StepCount  # a model of one such block
    added: StepCount  # by each further block
    working: int  # its peak, beyond what earlier blocks keep

    @classmethod
    def between(cls, one: StepCount, two: StepCount) -> "BlockCount":
        added = StepCount._make(more - less for less, more in zip(one, two, strict=True))
        return cls(one, added, two.peak - added.kept)


class Cost(NamedTuple):
    """Of one process. `memory` is the device's peak, with weights, gradients and optimiser state."""

    flops: int
    offloaded: int
    memory: int


def add_up(blocks: list[BlockCount], resident: int) -> Cost:
    counts = [blocks[0].alone, *(block.added for block in blocks[1:])]
    kept = peak = 0
    for block in blocks:
        peak = max(peak, kept + block.working)
        kept += block.added.kept
    return Cost(sum(each.flops for each in counts), sum(each.offloaded for each in counts), resident + peak)


class CostModel:
    """`optimizer_bytes` is the optimiser's and the EMA's state on the device, for one trained parameter."""

    def __init__(
        self, transformer: CosmosTransformer3DModel, workload: Workload, optimizer_bytes: int, shards: int = 1
    ) -> None:
        check_heads(transformer.config.num_attention_heads, workload.context_size)
        self.transformer = transformer
        self.workload = workload
        self.shards = shards
        self.num_blocks = len(transformer.transformer_blocks)
        self.width = transformer.config.num_attention_heads * transformer.config.attention_head_dim
        self.trained = trained_parameters(transformer)
        sizes = (each.numel() * workload.stored_dtype(each).itemsize for each in transformer.parameters())
        self.weights = sum(sizes) // shards
        self.gradients = self.trained * 4 // shards
        self.optimizer_state = self.trained * optimizer_bytes // shards
        self.resident = self.weights + self.gradients + self.optimizer_state + self._buffers()  # under any plan
        self._edited = edited_blocks(transformer)
        self._counted: dict[tuple[BlockPlan, bool], BlockCount] = {}

    def cost(self, plan: RecomputePlan) -> Cost:
        return add_up([self.count(*each) for each in zip(plan.blocks, self._edited, strict=True)], self.resident)

    def count(self, block: BlockPlan, edited: bool = False) -> BlockCount:
        if (block, edited) not in self._counted:
            one, two = (
                count_fake_step(self.transformer, self.workload, RecomputePlan((block,) * count), edited)
                for count in (1, 2)
            )
            self._counted[block, edited] = BlockCount.between(one, two)
        return self._counted[block, edited]

    def _buffers(self) -> int:
        """What a GPU run allocates and a step on fake tensors does not."""
        # Fused attention sums the query's gradient in fp32.
        attention = 4 * self.width * self.workload.tokens(self.transformer) // self.workload.context_size
        if self.shards == 1:
            return attention
        # FSDP2 holds the root whole, and a block three times: in use, prefetched, and as the all-gather's output.
        # A block's gradient is whole in the compute dtype, and in fp32 for its own and the previous reduce-scatter.
        size = 2 if self.workload.bf16 else 4
        block = self.transformer.transformer_blocks[0]
        in_block = sum(parameter.numel() for parameter in block.parameters())
        in_root = self.transformer.num_parameters() - self.num_blocks * in_block
        return attention + (in_root + 3 * in_block) * size + trained_parameters(block) * (size + 2 * 4)


def trained_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


class FakeRanks(Ranks):
    """The first rank of a group, which has the largest share."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return rows.new_empty(sum(received), *rows.shape[1:])


def count_fake_step(
    transformer: CosmosTransformer3DModel, workload: Workload, plan: RecomputePlan, edited: bool = False
) -> StepCount:
    """Of the tuned forward, with as many blocks as the plan has. With `edited`, they run the stock code."""
    counter = OpCounter()
    kernels = Kernels(counter.fuse) if workload.compile else Kernels()
    with FakeTensorMode():
        model = fake_copy(transformer, workload, len(plan.blocks))
        if edited:
            for block in model.transformer_blocks:
                _mark_as_edited(block)
        install(model, Tuning(plan, kernels, FakeRanks(workload.context_size)))
        return count_step(model, workload, counter)


def count_step(model: CosmosTransformer3DModel, workload: Workload, counter: OpCounter) -> StepCount:
    with counter, torch.enable_grad():
        loss = workload.loss(model, workload.random_inputs(model, torch.device("cpu")))
        kept = counter.live
        loss.backward()
    return StepCount(counter.flops, counter.offloaded, kept, counter.peak)


def fake_copy(transformer: CosmosTransformer3DModel, workload: Workload, num_blocks: int) -> CosmosTransformer3DModel:
    """The model's adapters and types, but none of the user's code, which may need real data. Needs `FakeTensorMode`."""
    fake = CosmosTransformer3DModel.from_config(
        {**transformer.config, "num_layers": num_blocks, "_use_default_values": []}
    )
    for name, part in fake.named_children():
        if part is not fake.transformer_blocks:
            setattr(fake, name, _imitate(getattr(transformer, name), part, workload))
    # Adapters may sit on some blocks only: the block that trains most costs most.
    costliest = max(transformer.transformer_blocks, key=trained_parameters)
    for block in fake.transformer_blocks:
        _imitate(costliest, block, workload)
    if has_edited_output(transformer):
        _mark_as_edited(fake.norm_out)
    # What an edit adds, such as an action's embedding, may be trained, and then all that follows keeps more.
    for name in ("patch_embed", "time_embed"):
        if not is_untouched(getattr(transformer, name)):
            getattr(fake, name).register_forward_hook(_as_if_trained)
    return fake


def _mark_as_edited(module: nn.Module) -> None:
    module.register_forward_pre_hook(lambda *_: None)


def _as_if_trained(module: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
    for tensor in output if isinstance(output, tuple) else [output]:
        tensor.requires_grad_()


def _imitate(real: nn.Module, stock: nn.Module, workload: Workload) -> nn.Module:
    """`stock` with the linear layers and parameter types of `real`, or of the like module that `real` wraps."""
    if isinstance(stock, nn.Linear):
        layers = (each for each in real.modules() if type(each) in LINEAR_TYPES and is_from_libraries(each))
        layer: lora.Linear | None = next(layers, None)
        if layer and layer.weight.shape == stock.weight.shape:
            return _copy_without_hooks(layer, workload)
    real = next((each for each in real.modules() if isinstance(each, type(stock))), real)
    for name, parameter in stock.named_parameters(recurse=False):
        like = real._parameters.get(name, next(real.parameters(), None))
        setattr(stock, name, _fake_parameter(parameter.shape, parameter if like is None else like, workload))
    for name, child in list(stock.named_children()):
        setattr(stock, name, _imitate(real._modules.get(name) or real, child, workload))
    return stock


def _copy_without_hooks(layer: nn.Module, workload: Workload) -> nn.Module:
    swaps: dict[int, object] = {id(real): _fake_parameter(real.shape, real, workload) for real in layer.parameters()}
    for module in layer.modules():
        swaps |= {id(vars(module)[table]): {} for table in HOOK_TABLES}
        swaps |= {id(vars(module).get("forward")): None}
    fake = copy.deepcopy(layer, swaps)
    for module in fake.modules():
        vars(module).pop("forward", None)
    return fake.train()


def _fake_parameter(shape: torch.Size, like: nn.Parameter, workload: Workload) -> nn.Parameter:
    fake = nn.Parameter(torch.empty(shape, dtype=workload.stored_dtype(like), device="cpu"), like.requires_grad)
    if fake.requires_grad:
        fake.grad = torch.empty_like(fake)  # as when accumulating, so that gradients are not counted as activations
    return fake
