"""Attention through the fastest of PyTorch's fused kernels that the device has."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def preferred_backends(device: torch.device) -> list[SDPBackend]:
    """The CUDA backends that the user has left enabled, best first. PyTorch takes the first that fits the inputs."""
    cuda = torch.backends.cuda
    fastest = [
        (SDPBackend.FLASH_ATTENTION, cuda.flash_sdp_enabled()),
        (SDPBackend.CUDNN_ATTENTION, cuda.cudnn_sdp_enabled()),
    ]
    # PyTorch's flash kernel is written for Ampere. From Hopper on, only cuDNN's uses the newer matmul instructions.
    if torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0):
        fastest.reverse()
    rest = [
        (SDPBackend.EFFICIENT_ATTENTION, cuda.mem_efficient_sdp_enabled()),
        (SDPBackend.MATH, cuda.math_sdp_enabled()),
    ]
    return [backend for backend, enabled in fastest + rest if enabled]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """All tensors are [batch, heads, tokens, head width]."""
    if not query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    with sdpa_kernel(preferred_backends(query.device), set_priority=True):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)
