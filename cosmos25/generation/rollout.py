"""Predict what follows a batch of frames, chunk by chunk, given the actions that are taken.

The stock pipeline takes neither actions nor a batch of first frames, so its denoising loop is repeated here. A test
holds the two equal.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from torch import Tensor

from cosmos25.errors import ArgumentError
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.encoders import encode_clips


@dataclasses.dataclass
class Rollout:
    """Frames are uint8 RGB arrays and actions are normalised. The caller passes the result through the guardrail."""

    transformer: CosmosTransformer3DModel  # called as the stock pipeline calls it, and has a `dtype`
    vae: AutoencoderKLWan  # on the device that the work is done on
    scheduler: Any
    text: Tensor  # [1 or batch, 512, width], as the transformer takes it
    num_frames: int  # of a chunk, counting the frame that it starts from
    num_inference_steps: int = 36
    conditional_frame_timestep: float = -1.0  # negative means sigma
    guidance_scale: float = 1.0  # above 1, it needs `negative_text`
    negative_text: Tensor | None = None

    def __call__(self, first_frames: np.ndarray, actions: Tensor | None, seed: int | Sequence[int] = 0) -> np.ndarray:
        """From [batch, height, width, 3] and [batch, n, width], n + 1 frames a clip. Without actions, one chunk."""
        chunks = self.chunks(first_frames, actions, noise_generators(seed, len(first_frames)))
        return np.concatenate([first_frames[:, None], *chunks], axis=1)

    def chunks(
        self, frames: np.ndarray, actions: Tensor | None, generators: Sequence[torch.Generator]
    ) -> Iterator[np.ndarray]:
        """Each chunk's new frames. The last of them starts the next chunk."""
        length = self.num_frames - 1
        texts = [self.text, self.negative_text] if self.guidance_scale > 1 else [self.text]
        placed = [text.to(self.vae.device, self.transformer.dtype) for text in texts if text is not None]
        placed = [text.expand(len(frames), -1, -1) for text in placed]
        if len(placed) < len(texts):
            raise ArgumentError("a guidance_scale above 1 needs a negative_text")
        if actions is None:
            yield self._predict(frames, placed, {}, generators)
            return
        for start in range(0, actions.shape[1], length):
            taken = actions[:, start : start + length]
            # The model knows only whole chunks, so the last action is held, and the frames for that are dropped.
            held = torch.arange(length).clamp(max=taken.shape[1] - 1)
            chunk = self._predict(frames, placed, {"actions": taken[:, held].to(self.vae.device)}, generators)
            yield chunk[:, : taken.shape[1]]
            frames = chunk[:, -1]

    @torch.no_grad()
    def _predict(
        self,
        frames: np.ndarray,
        texts: list[Tensor],
        conditions: dict[str, Tensor],
        generators: Sequence[torch.Generator],
    ) -> np.ndarray:
        device, dtype = self.vae.device, self.transformer.dtype
        start = encode_clips(self.vae, frames[:, None].copy()).to(device)
        batch, channels, _, height, width = start.shape
        shape = channels, (self.num_frames - 1) // FRAMES_PER_LATENT + 1, height, width
        latents = torch.stack([torch.randn(shape, generator=generator) for generator in generators]).to(device)
        clean = (torch.arange(shape[1], device=device) == 0).view(1, 1, -1, 1, 1).expand(batch, -1, -1, -1, -1)
        velocity_to_start = latents - start
        inputs = conditions | {
            "condition_mask": clean.expand(-1, -1, -1, height, width).to(dtype),
            "padding_mask": torch.zeros(1, 1, *frames.shape[1:3], device=device, dtype=dtype),
        }
        self.scheduler.set_timesteps(self.num_inference_steps, device=device)
        for step, sigma in zip(self.scheduler.timesteps, self.scheduler.sigmas.tolist(), strict=False):
            clean_timestep = sigma if self.conditional_frame_timestep < 0 else self.conditional_frame_timestep
            inputs["timestep"] = torch.where(clean, clean_timestep, sigma)
            inputs["hidden_states"] = torch.where(clean, start, latents).to(dtype)
            velocity = torch.where(clean, velocity_to_start, self._velocity(inputs, texts))
            latents = self.scheduler.step(velocity, step, latents, return_dict=False)[0]
        return decode_latents(self.vae, latents)[:, 1:]

    def _velocity(self, inputs: dict[str, Tensor], texts: list[Tensor]) -> Tensor:
        velocity, *negative = (
            self.transformer(**inputs, encoder_hidden_states=text, return_dict=False)[0].float() for text in texts
        )
        return velocity + self.guidance_scale * (velocity - negative[0]) if negative else velocity


def noise_generators(seed: int | Sequence[int], batch: int) -> list[torch.Generator]:
    """One for each clip, so that a clip does not depend on its batch; on the CPU, so that it does not on the device."""
    seeds = [seed] * batch if isinstance(seed, int | np.integer) else seed
    if len(seeds) != batch:
        raise ArgumentError(f"there are {len(seeds)} seeds for {batch} clips: pass one seed, or one for each clip")
    return [torch.Generator().manual_seed(int(each)) for each in seeds]


@torch.no_grad()
def decode_latents(vae: AutoencoderKLWan, latents: Tensor) -> np.ndarray:
    """The inverse of `encode_clips`: uint8 [batch, frames, height, width, 3]."""
    mean = latents.new_tensor(vae.config.latents_mean).view(1, -1, 1, 1, 1)
    std = latents.new_tensor(vae.config.latents_std).view(1, -1, 1, 1, 1)
    pixels = vae.decode((latents * std + mean).to(vae.device, vae.dtype), return_dict=False)[0].float()
    if not pixels.isfinite().all():
        raise FloatingPointError("the model's output is not finite")
    return pixels.add_(1).mul_(127.5).round_().clamp_(0, 255).byte().permute(0, 2, 3, 4, 1).cpu().numpy()


def round_trip(vae: AutoencoderKLWan, videos: np.ndarray, num_frames: int) -> np.ndarray:
    """The best that a rollout could be: true videos [batch, frames, height, width, 3] through the VAE, in chunks."""
    count = videos.shape[1]
    chunks = [videos[:, :1]]
    for start in range(0, count - 1, num_frames - 1):
        window = np.arange(start, start + num_frames).clip(max=count - 1)
        chunks.append(decode_latents(vae, encode_clips(vae, videos[:, window]))[:, 1:])
    return np.concatenate(chunks, axis=1)[:, :count]
