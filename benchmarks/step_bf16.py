"""Fair bf16 timings on a CPU that has no bf16 matmul unit.

There PyTorch's fallback is up to 300 times slower than fp32, by operand layout, so a timing would compare layouts and
nothing else. This sends the bf16 matmuls of baseline and tuned step alike through fp32 and rounds the result, which is
also the arithmetic of a GPU. Tensors stay bf16.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cosmos25.checkup.measuring import seconds

ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"


def matmul_rate(device: torch.device, dtype: torch.dtype, rows: int, width: int) -> float:
    """FLOP a second, at best, of a product laid out as in a linear layer's backward pass."""
    left, right = (torch.randn(size, width, device=device, dtype=dtype) for size in (rows, width))
    return 2 * rows * width**2 / min(seconds(lambda: left @ right, device) for _ in range(8))


def cpu_lacks_bf16() -> bool:
    bf16, fp32 = (matmul_rate(torch.device("cpu"), dtype, 128, 512) for dtype in (torch.bfloat16, torch.float32))
    return bf16 < fp32 / 2


@contextmanager
def bf16_through_fp32() -> Iterator[None]:
    scratch: dict[int, Tensor] = {}  # reused, so that it shows in neither side's allocations
    names = ("mm", "mm.out", "addmm_", "addmm.out", ATTENTION_BACKWARD)  # compiled code calls the `out` forms
    stock = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in names}

    def wide_like(tensor: Tensor, slot: int) -> Tensor:
        if slot not in scratch or len(scratch[slot]) < tensor.numel():
            scratch[slot] = torch.empty(tensor.numel())
        flat = scratch[slot][: tensor.numel()]
        return flat.view(tensor.mT.shape).mT if tensor.mT.is_contiguous() else flat.view(tensor.shape)

    def widen(*tensors: Tensor) -> list[Tensor]:
        return [wide_like(tensor, slot).copy_(tensor) for slot, tensor in enumerate(tensors)]

    def mm(keys: Any, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype != torch.bfloat16:
            return stock["mm"].call_boxed(keys, left, right)
        return mm_out(keys, left, right, out=left.new_empty(len(left), right.shape[1]))

    def mm_out(keys: Any, left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
        if left.dtype != torch.bfloat16:
            return stock["mm.out"].call_boxed(keys, left, right, out=out)
        return out.copy_(torch.mm(*widen(left, right), out=wide_like(out, 2)))

    def addmm_out(keys: Any, total: Tensor, left: Tensor, right: Tensor, *, out: Tensor, **scales: float) -> Tensor:
        if total.dtype != torch.bfloat16:
            return stock["addmm.out"].call_boxed(keys, total, left, right, out=out, **scales)
        return out.copy_(total).addmm_(left, right, **scales)

    def addmm_(keys: Any, total: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor:
        if total.dtype != torch.bfloat16:
            return stock["addmm_"].call_boxed(keys, total, left, right, **scales)
        left, right, wide_total = widen(left, right, total)
        return total.copy_(wide_total.addmm_(left, right, **scales))

    def attention_backward(keys: Any, *args: Any, **options: Any) -> Any:
        if args[0].dtype != torch.bfloat16:
            return stock[ATTENTION_BACKWARD].call_boxed(keys, *args, **options)
        # Token by token, as the real kernel lays them out and compiled code expects.
        grads = [tensor.new_empty(tensor.transpose(1, 2).shape).transpose(1, 2) for tensor in args[1:4]]
        group = torch.get_num_threads()
        for start in range(0, args[0].shape[1], group):  # a head a thread, to keep the fp32 results small
            *tensors, statistics = (tensor[:, start : start + group] for tensor in args[:6])
            parts = stock[ATTENTION_BACKWARD].call_boxed(keys, *widen(*tensors), statistics, *args[6:], **options)
            for grad, part in zip(grads, parts, strict=True):
                grad[:, start : start + group] = part
        return tuple(grads)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in zip(names, (mm, mm_out, addmm_, addmm_out, attention_backward), strict=True):
            library.impl(name, kernel, "CPU", with_keyset=True)
        yield
