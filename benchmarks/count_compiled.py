"""What a stock block keeps for its backward pass once `block.compile()` has partitioned it. Nothing is computed."""

from typing import Any, NoReturn

import torch
from torch._inductor.compile_fx import compile_fx
from torch.multiprocessing.reductions import StorageWeakRef

from cosmos25.checkup.steps import build_model
from cosmos25.model.clip_shape import TEXT_TOKENS
from cosmos25.tuned.cost_model import Workload


class Partitioned(BaseException):
    """Not an Exception, which the compiler would report as its own failure."""


def storages(nodes: list[Any]) -> dict[StorageWeakRef, int]:
    found = (node.meta["val"].untyped_storage() for node in nodes)
    return {StorageWeakRef(storage): storage.nbytes() for storage in found}


def stop_at_forward_graph(graph: Any, *_: Any, **__: Any) -> NoReturn:
    """The graph returns what is kept. Its own result stands for its input, and the other inputs are shared."""
    inputs = storages(graph.graph.find_nodes(op="placeholder"))
    outputs = storages(graph.graph.find_nodes(op="output")[0].all_input_nodes)
    raise Partitioned(sum(size for storage, size in outputs.items() if storage not in inputs))


def kept_by_compiled_block(workload: Workload, *, lora: bool) -> int:
    model = build_model("2B", torch.device("cpu"), lora=lora, blocks=1)
    (block,), config = model.transformer_blocks, model.config
    batch, width = workload.batch_size, config.num_attention_heads * config.attention_head_dim
    tokens = workload.tokens(model) // batch

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(batch, *shape, dtype=torch.bfloat16)  # never touched, so it takes no memory

    times = [empty(tokens, columns).requires_grad_(not lora) for columns in (width, 3 * width)]
    rotary = tuple(torch.empty(tokens, config.attention_head_dim) for _ in range(2))
    torch.compiler.reset()
    block.compile(backend=lambda graph, inputs: compile_fx(graph, inputs, inner_compile=stop_at_forward_graph))
    try:
        with torch.autocast("cpu", torch.bfloat16), torch._inductor.config.patch(force_disable_caches=True):
            block(empty(tokens, width).requires_grad_(), empty(TEXT_TOKENS, config.text_embed_dim), *times, rotary)
    except Partitioned as result:
        return result.args[0]
    raise RuntimeError("the block was not compiled")
