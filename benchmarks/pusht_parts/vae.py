"""Fit the miniature's VAE, which knows only bright shapes on black, to PushT."""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch import Tensor
from tqdm import trange

from cosmos25.model.files import MINIATURE_DIR

CLIP_FRAMES = 5
BATCH_SIZE = 4
FOREGROUND_WEIGHT = 4
LATENT_NOISE = 0.04  # It teaches the decoder to forgive the transformer's errors.


def draw_clips(videos: np.ndarray, count: int, rng: np.random.Generator) -> Tensor:
    episodes = rng.integers(len(videos), size=(count, 1))
    frames = rng.integers(videos.shape[1] - CLIP_FRAMES, size=(count, 1)) + np.arange(CLIP_FRAMES)
    return torch.from_numpy(videos[episodes, frames]).permute(0, 4, 1, 2, 3) / 127.5 - 1


def decode_unclamped(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """The clamp at the end of `decode` would stop gradients."""
    parts: list[Tensor] = []
    with vae.decoder.register_forward_hook(lambda module, inputs, output: parts.append(output)):
        vae.decode(latents)
    return torch.cat(parts, dim=2)


def fit_vae(videos: np.ndarray, destination: Path, steps: int) -> None:
    """`videos` is uint8 [episodes, frames, height, width, 3]."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    vae = AutoencoderKLWan.from_pretrained(MINIATURE_DIR / "vae").train()
    for tensor in (vae.encoder.conv_in.weight, vae.decoder.conv_out.weight, vae.decoder.conv_out.bias):
        tensor.data.neg_()  # for dark shapes on white
    background = draw_clips(videos, 64, rng)[:, :, :1].median(dim=0).values

    optimizer = torch.optim.AdamW(vae.parameters(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 30, steps)
    for _ in trange(steps, desc="VAE", mininterval=30):
        clips = draw_clips(videos, BATCH_SIZE, rng)
        latents = vae.encode(clips).latent_dist.mode()
        decoded = decode_unclamped(vae, latents + LATENT_NOISE * torch.randn_like(latents))
        error = (decoded - clips).masked_fill((decoded > 1) & (clips == 1), 0)
        is_foreground = (clips - background).abs().amax(dim=1, keepdim=True) > 0.1
        loss = ((1 + FOREGROUND_WEIGHT * is_foreground) * (error.square() + 0.05 * error.abs())).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    with torch.no_grad():
        channels = vae.encode(draw_clips(videos, 128, rng)).latent_dist.mode().transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=channels.mean(1).tolist(), latents_std=channels.std(1).tolist())
    vae.save_pretrained(destination)
