"""Frames to latents and back."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from cosmos25.generation.offloading import on_device
from cosmos25.model.encoders import encode_clips, latent_statistics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Autoencoder:
    """Videos are uint8 [batch, frames, height, width, 3], and latents are normalised."""

    vae: AutoencoderKLWan  # If it is in host memory, it is offloaded between calls.
    device: torch.device

    def encode(self, videos: np.ndarray) -> Tensor:
        with on_device(self.vae, self.device):
            return encode_clips(self.vae, videos)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> np.ndarray:
        mean, inverse_std = latent_statistics(self.vae, latents.device)
        latents = latents / inverse_std + mean
        with on_device(self.vae, self.device):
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
