"""The stock rotary tables, cached by shape and laid out for `pointwise.norm_heads`."""

import torch
from torch import Tensor, nn

CACHED_SHAPES = 4  # a pair of tables for 93x704x1280 takes 83 MiB


class RotaryTables:
    def __init__(self) -> None:
        self._tables: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def get(self, rope: nn.Module, latents: Tensor, fps: int | None, share: slice) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines in fp32, [tokens, 1, head width], for `share` of every frame's tokens."""
        key = (latents.shape[2:], latents.device, fps, share.start, share.stop)
        tables = self._tables.pop(key, None) or _build(rope, latents, fps, share)
        self._tables[key] = tables
        if len(self._tables) > CACHED_SHAPES:
            del self._tables[next(iter(self._tables))]
        return tables


# Tables first built for a validation video must still serve a backward pass.
@torch.inference_mode(False)
def _build(rope: nn.Module, latents: Tensor, fps: int | None, share: slice) -> tuple[Tensor, Tensor]:
    cos, sin = (
        table.unflatten(0, (latents.shape[2], -1))[:, share].flatten(0, 1).unsqueeze(1)
        for table in rope(latents, fps=fps)
    )
    first, second = sin.chunk(2, dim=-1)
    return cos.contiguous(), torch.cat([-first, second], dim=-1)
