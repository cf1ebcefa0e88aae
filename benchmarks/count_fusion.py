"""Check, without a GPU, the counts' premise that a compiled element-wise pass reads and writes each tensor once.

    python benchmarks/count_fusion.py

Inductor's Triton scheduler plans every pass at 49x480x832, and is stopped before it generates code.
"""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import torch._inductor.config

from benchmarks.count import TrafficCounter
from cosmos25.checkup.measuring import table
from cosmos25.tuned import pointwise

FRAMES, FRAME_TOKENS, HEADS, HEAD_WIDTH = 13, 1560, 16, 128


class Scheduled(BaseException):
    """Not an Exception, which the compiler would report as its own failure."""


def scheduled_bytes(function: Callable[..., Any], inputs: tuple[Any, ...]) -> list[int]:
    kernels: list[int] = []

    def record(nodes: list[Any]) -> None:
        kernels.extend(node.get_read_write_buffers_sizes() for node in nodes)
        raise Scheduled

    torch.compiler.reset()
    settings = {"cpu_backend": "triton", "_post_fusion_custom_pass": record, "fx_graph_cache": False}
    with torch._inductor.config.patch(settings), contextlib.suppress(Scheduled):
        torch.compile(function, fullgraph=True)(*inputs)
    return kernels


def main() -> None:
    hidden, grad = (torch.zeros(FRAMES, FRAME_TOKENS, HEADS * HEAD_WIDTH, dtype=torch.bfloat16) for _ in range(2))
    shift, scale, gate = torch.zeros(FRAMES, 1, 3 * HEADS * HEAD_WIDTH).chunk(3, dim=-1)
    heads, grad_heads = (tensor.view(1, -1, HEADS, HEAD_WIDTH) for tensor in (hidden, grad))
    rotation = (torch.ones(HEAD_WIDTH), *(torch.zeros(FRAMES * FRAME_TOKENS, 1, HEAD_WIDTH) for _ in range(2)))
    passes: list[tuple[str, Callable[..., Any], tuple[Any, ...]]] = [
        ("both", pointwise.modulate, (hidden, shift, scale)),
        ("both", pointwise.norm_heads, (heads, *rotation)),
        ("both", pointwise.add_gated, (hidden, grad, gate)),
    ]
    for trainer, trains in (("LoRA", False), ("full", True)):
        passes += [
            (trainer, pointwise.modulate_backward, (grad, (True, trains, trains), hidden, shift, scale)),
            (trainer, pointwise.norm_heads_backward, (grad_heads, (True, trains), heads, *rotation)),
            (trainer, pointwise.add_gated_backward, (grad, hidden if trains else None, gate)),
        ]
    rows = []
    for trainer, function, inputs in passes:
        kernels, counter = scheduled_bytes(function, inputs), TrafficCounter()
        counter.fuse(function)(*inputs)
        megabytes = (f"{size / 1e6:.0f}" for size in (sum(kernels), counter.traffic))
        rows.append([trainer, function.__name__, str(len(kernels)), *megabytes])
    print(table(["trainer", "pass", "kernels", "MB as scheduled", "MB as counted"], rows))


if __name__ == "__main__":
    main()
