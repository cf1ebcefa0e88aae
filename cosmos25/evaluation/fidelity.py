"""How close predicted frames are to the true ones. Both measures take uint8 [..., height, width, 3]."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

PEAK = 255
HIGHEST_PSNR = 100.0  # for equal frames, in place of infinity, which has no mean and no JSON
WINDOW = 11
WINDOW_SIGMA = 1.5
LUMINANCE_FLOOR = (0.01 * PEAK) ** 2
CONTRAST_FLOOR = (0.03 * PEAK) ** 2


def psnr(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """In decibels, for each frame."""
    error = np.square(predicted.astype(np.float32) - truth).mean(axis=(-3, -2, -1), dtype=np.float64)
    least_error = PEAK**2 / 10 ** (HIGHEST_PSNR / 10)
    return 10 * np.log10(PEAK**2 / np.maximum(error, least_error))


@partial(np.vectorize, signature="(h,w,c),(h,w,c)->()", otypes=[float])
def ssim(predicted: np.ndarray, truth: np.ndarray) -> float:
    """For each frame, as Wang et al. (2004) define it, with their Gaussian window, averaged over the colours."""
    x = _as_planes(predicted)
    y = _as_planes(truth)
    mean_x = _local_mean(x)
    mean_y = _local_mean(y)
    variances = _local_mean(x * x + y * y) - mean_x**2 - mean_y**2
    covariance = _local_mean(x * y) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + LUMINANCE_FLOOR) / (mean_x**2 + mean_y**2 + LUMINANCE_FLOOR)
    structure = (2 * covariance + CONTRAST_FLOOR) / (variances + CONTRAST_FLOOR)
    return (luminance * structure).mean().item()


def _as_planes(frame: np.ndarray) -> torch.Tensor:
    """[3, 1, height, width]"""
    return torch.from_numpy(frame.astype(np.float64)).permute(2, 0, 1)[:, None]


def _local_mean(planes: torch.Tensor) -> torch.Tensor:
    offsets = torch.arange(WINDOW, dtype=planes.dtype) - WINDOW // 2
    weights = torch.softmax(-(offsets**2) / (2 * WINDOW_SIGMA**2), dim=0)
    return F.conv2d(F.conv2d(planes, weights.view(1, 1, -1, 1)), weights.view(1, 1, 1, -1))
