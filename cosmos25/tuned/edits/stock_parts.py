"""Running an edited block or output layer as Diffusers wrote it, between tuned ones.

It sees whole clips in the stock model's shapes. Under context parallelism every rank therefore computes all of it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from cosmos25.tuned.context_parallel import TokenSplit
from cosmos25.tuned.plan import BlockPlan
from cosmos25.tuned.recompute import run_whole


@dataclass
class StockParts:
    """Serves one call of the model. `time` and `time_offset` are as `time_embed` returned them."""

    model: Any
    split: TokenSplit
    latents: Tensor
    time: Tensor
    time_offset: Tensor
    is_per_frame: bool
    fps: int | None

    @cached_property
    def rotary(self) -> tuple[Tensor, Tensor]:
        return self.model.rope(self.latents, fps=self.fps)

    @cached_property
    def times(self) -> list[Tensor]:
        rows = [each.to(self.latents.dtype) for each in (self.time, self.time_offset)]
        if not self.is_per_frame:
            return rows
        by_frame = (each.reshape(len(self.latents), self.split.frames, 1, -1) for each in rows)
        return [each.expand(-1, -1, self.split.frame_tokens, -1).flatten(1, 2) for each in by_frame]

    def block(self, block: Any, hidden: Tensor, text: Tensor, text_mask: Tensor | None, plan: BlockPlan) -> Tensor:
        arguments = (text, *self.times, self.rotary, None, text_mask, None)

        def run(hidden: Tensor, replaying: bool) -> Tensor:
            output = block(self._whole_clips(hidden), *arguments).to(hidden.dtype)
            return output.reshape(len(hidden), self.split.frame_tokens, -1)[:, self.split.share].contiguous()

        return run_whole(plan, run, hidden)

    def output(self, hidden: Tensor) -> Tensor:
        return self.model.proj_out(self.model.norm_out(self._whole_clips(hidden), *self.times))

    def _whole_clips(self, hidden: Tensor) -> Tensor:
        return self.split.gather(hidden).reshape(len(self.latents), -1, hidden.shape[-1])
