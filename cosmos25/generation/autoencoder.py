"""Frames to latents and back."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from cosmos25.generation.offloading import on_device
from cosmos25.model.clip_shape import FRAMES_PER_LATENT, PIXELS_PER_LATENT
from cosmos25.model.encoders import encode_clips, latent_statistics

logger = logging.getLogger(__name__)
PIXELS_AT_A_TIME = 2**22  # three clips of 13x256x320, which take 2.3 GiB
LEAST_FRAMES = 13  # It works through a clip in pieces, so a shorter one saves little.


@dataclass(frozen=True)
class Autoencoder:
    """Videos are uint8 [batch, frames, height, width, 3], and latents are normalised."""

    vae: AutoencoderKLWan  # If it is in host memory, it is offloaded between calls.
    device: torch.device

    def encode(self, videos: np.ndarray) -> Tensor:
        with on_device(self.vae, self.device):
            size = _clips_at_a_time(videos.shape[1:4])
            parts = [encode_clips(self.vae, videos[first : first + size]) for first in range(0, len(videos), size)]
        return torch.cat(parts)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> np.ndarray:
        mean, inverse_std = latent_statistics(self.vae, latents.device)
        latents = latents / inverse_std + mean
        frames, height, width = latents.shape[2:]
        size = _clips_at_a_time((FRAMES_PER_LATENT * frames, PIXELS_PER_LATENT * height, PIXELS_PER_LATENT * width))
        with on_device(self.vae, self.device):
            return np.concatenate([self._decode_to_bytes(part) for part in latents.split(size)])

    def _decode_to_bytes(self, latents: Tensor) -> np.ndarray:
        pixels = self._decode_or_tile(latents.to(self.device, self.vae.dtype)).float()
        if not pixels.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        levels = pixels.add_(1).mul_(127.5).round_().clamp_(0, 255).byte()
        return levels.permute(0, 2, 3, 4, 1).cpu().numpy()

    def round_trip(self, video: np.ndarray, num_frames: int) -> np.ndarray:
        """The best that a prediction of one video could be: the video through the VAE, in clips of `num_frames`."""
        pieces = [video[:1]]
        for start in range(0, len(video) - 1, num_frames - 1):
            clip = video.take(np.arange(start, start + num_frames), axis=0, mode="clip")
            (decoded,) = self.decode(self.encode(clip[None]))
            pieces.append(decoded[1:])
        return np.concatenate(pieces)[: len(video)]

    def _decode_or_tile(self, latents: Tensor) -> Tensor:
        """Decoding 704x1280 whole takes over 16 GiB, and comes last: failing then would waste all the denoising."""
        if not self.vae.use_tiling:
            with suppress(torch.OutOfMemoryError):
                return self.vae.decode(latents).sample
            logger.warning("The VAE ran out of GPU memory, so from now on it works in tiles, as with --vae_tiling")
            self.vae.enable_tiling()
        return self.vae.decode(latents).sample


def _clips_at_a_time(shape: Sequence[int]) -> int:
    """The VAE gains nothing from a large batch, and needs far more memory for it than the transformer."""
    frames, height, width = shape
    return max(1, PIXELS_AT_A_TIME // (max(frames, LEAST_FRAMES) * height * width))
