"""Ulysses context parallelism: a rank holds its share of every frame's tokens, and in self-attention of the heads."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cosmos25.errors import InputError


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise InputError(
            f"--context_parallel_size {ranks} does not divide the model's {heads} attention heads. Use one of {sizes}."
        )


class Ranks:
    """The processes that share a clip. Without a group, this process alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self  # a process group cannot be copied, and a copy of the model may share it

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group=self.group)
        return output


@dataclass(frozen=True)
class TokenSplit:
    """How the clips of one call are shared out. Splitting within frames keeps the modulation one row a frame."""

    ranks: Ranks
    frames: int
    frame_tokens: int

    def __post_init__(self) -> None:
        if self.frame_tokens < self.ranks.size:
            raise InputError(
                f"a frame has {self.frame_tokens} tokens, too few for --context_parallel_size {self.ranks.size}. "
                "Lower it, or use larger clips."
            )

    @property
    def widths(self) -> list[int]:
        each, extra = divmod(self.frame_tokens, self.ranks.size)
        return [each + (rank < extra) for rank in range(self.ranks.size)]

    @property
    def share(self) -> slice:
        start = sum(self.widths[: self.ranks.rank])
        return slice(start, start + self.widths[self.ranks.rank])

    def _token_counts(self) -> tuple[list[int], list[int]]:
        everyone = [self.frames * width for width in self.widths]
        return [everyone[self.ranks.rank]] * self.ranks.size, everyone

    def split_heads(self, heads: Tensor) -> Tensor:
        """[batch, my tokens, heads, width] to [batch, my heads, tokens, width]. Attention ignores the tokens' order."""
        if self.ranks.size == 1:
            return heads.transpose(1, 2)
        mine, everyone = self._token_counts()
        rows = heads.unflatten(2, (self.ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        return _Exchange.apply(rows, self.ranks, mine, everyone).transpose(0, 1).contiguous().transpose(1, 2)

    def join_heads(self, heads: Tensor) -> Tensor:
        """[batch, my heads, tokens, width] to [batch, my tokens, heads * width]."""
        if self.ranks.size == 1:
            return heads.transpose(1, 2).flatten(2)
        mine, everyone = self._token_counts()
        rows = _Exchange.apply(heads.permute(2, 0, 1, 3), self.ranks, everyone, mine)
        return rows.unflatten(0, (self.ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(2)

    def gather(self, output: Tensor) -> Tensor:
        """[frames, my share, channels] to whole frames on every rank.

        Backwards, a share receives the sum of all ranks' gradients: the group's size times its own, as all compute
        the same loss. That is what DDP's or FSDP2's average over the ranks must undo.
        """
        if self.ranks.size == 1:
            return output
        rows = torch.cat([output.transpose(0, 1)] * self.ranks.size)
        return _Exchange.apply(rows, self.ranks, [output.shape[1]] * self.ranks.size, self.widths).transpose(0, 1)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, sent: list[int], received: list[int]) -> Tensor:
        ctx.ranks, ctx.sent, ctx.received = ranks, sent, received
        return ranks.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.ranks.all_to_all(grad, ctx.received, ctx.sent), None, None, None
