"""A training step on fake tensors: a full-size model's costs, on any machine and without allocating it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from cosmos25.model.clip_shape import TEXT_TOKENS
from cosmos25.tuned.context_parallel import Ranks
from cosmos25.tuned.float8 import FLOAT8
from cosmos25.tuned.forward import Tuning, install
from cosmos25.tuned.memory.tally import Tally
from cosmos25.tuned.memory.twin import fake_twin, trained_parameters
from cosmos25.tuned.plan import Plan
from cosmos25.tuned.pointwise import Kernels

__all__ = ["StepCount", "Workload", "rehearse", "trained_parameters"]
VAE_TIME_STRIDE, VAE_SPACE_STRIDE = 4, 8


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, int, int]  # frames, height and width in pixels
    batch_size: int = 1
    bf16: bool = True
    compile: bool = True
    context_size: int = 1

    @property
    def latent_size(self) -> tuple[int, int, int]:
        frames, height, width = self.shape
        return (frames - 1) // VAE_TIME_STRIDE + 1, height // VAE_SPACE_STRIDE, width // VAE_SPACE_STRIDE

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
        return {
            "hidden_states": torch.randn(batch, config.out_channels, *size, device=device),
            "timestep": torch.rand(batch, 1, 1, 1, 1, device=device).repeat(1, 1, size[0], 1, 1),
            "encoder_hidden_states": torch.randn(batch, TEXT_TOKENS, text_width, device=device, dtype=text_dtype),
            "condition_mask": torch.zeros(batch, 1, *size, device=device),
            "padding_mask": torch.zeros(1, 1, *self.shape[1:], device=device),
        }

    def loss(self, transformer: CosmosTransformer3DModel, inputs: dict[str, Tensor]) -> Tensor:
        """A stand-in with the real loss's cost."""
        with torch.autocast(inputs["hidden_states"].device.type, torch.bfloat16, enabled=self.bf16):
            prediction = transformer(**inputs, return_dict=False)[0]
        return F.mse_loss(prediction.float(), inputs["hidden_states"])


class StepCount(NamedTuple):
    """One process's forward and backward pass. All but `flops` are bytes; weights and gradients are left out."""

    flops: int
    traffic: int  # through element-wise operations
    kept: int  # on the device between the two passes
    peak: int
    offloaded: int
    exchanged: int  # sent to the other ranks of the context group


class _ImaginedRanks(Ranks):
    """The first rank of a group, which has the largest share."""

    def __init__(self, size: int) -> None:
        self.size, self.rank, self.sent_bytes = size, 0, 0

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self.sent_bytes += rows[sent[0] :].nbytes
        return rows.new_empty(sum(received), *rows.shape[1:])


def rehearse(
    transformer: CosmosTransformer3DModel, workload: Workload, plan: Plan | None, is_edited: bool = False
) -> StepCount:
    """Count a step of the tuned forward with as many blocks as the plan has, or without one of the stock forward.

    With `is_edited`, every block runs the stock code.
    """
    tally, ranks = Tally(), _ImaginedRanks(workload.context_size)
    with FakeTensorMode():
        num_blocks = len(plan.blocks if plan else transformer.transformer_blocks)
        model = fake_twin(transformer, num_blocks, is_edited, workload.stored_dtype)
        if plan:
            install(model, Tuning(plan, Kernels(tally.fuse) if workload.compile else Kernels(), ranks))
        with tally, torch.enable_grad():
            loss = workload.loss(model, workload.random_inputs(model, torch.device("cpu")))
            kept = tally.live
            loss.backward()
    return StepCount(tally.flops, tally.traffic, kept, tally.peak, tally.offloaded, ranks.sent_bytes)
