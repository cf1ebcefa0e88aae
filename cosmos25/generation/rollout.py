"""Predict what follows a batch of frames, chunk by chunk, given the actions that are taken.

The stock pipeline takes neither actions nor a batch of first frames, so its denoising loop is repeated here. A test
holds the two equal.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from diffusers import AutoencoderKLWan
from torch import Tensor

from cosmos25 import tuned
from cosmos25.errors import InputError
from cosmos25.generation.denoiser import Denoiser
from cosmos25.generation.extras import Extras, collate_extras
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.encoders import encode_clips
from cosmos25.model.outcome_head import HEAD

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """Where one clip stands between two chunks. It never changes, so any number of futures can start from it."""

    frames: np.ndarray  # the latest ones, as the model drew them: the guardrail may alter those that are shown
    text: Tensor  # [1, 512, width]
    noise: Tensor  # the state of a generator on the CPU, so that a clip depends neither on its batch nor on the device
    extras: Extras
    length: int  # the frames so far, counting those that were given
    state: Tensor  # at the latest frame: empty for a model without one, and NaN where it is not known
    # The latents of its context, once they have been needed: every preview and every plan starts from the same.
    encoded: list[Tensor] = dataclasses.field(default_factory=list, init=False)


class Prediction(NamedTuple):
    frames: np.ndarray  # [batch, frames, height, width, 3]
    outcomes: np.ndarray  # [batch, frames, size + 1]: each frame's state, and then its reward
    tracks: list[Track]  # after the last chunk that is whole


@dataclasses.dataclass
class Rollout:
    """Frames are uint8 RGB arrays and actions are normalised. The caller passes the result through the guardrail."""

    transformer: Denoiser  # or the transformer itself
    vae: AutoencoderKLWan  # on the device that the work is done on
    scheduler: Any
    text: Tensor  # [1 or batch, 512, width], as the transformer takes it
    num_frames: int  # of a pass, counting the frames that it starts from
    num_inference_steps: int = 36
    conditional_frame_timestep: float = -1.0  # negative means sigma
    guidance_scale: float = 1.0  # above 1, it needs `negative_text`
    negative_text: Tensor | None = None
    contexts: Sequence[int] = (1,)  # the numbers of clean frames that the model was trained with, in rising order

    @property
    def chunk_frames(self) -> int:
        """The new frames of a pass. A shorter context gives no more, so that all chunks are alike."""
        return self.num_frames - self.contexts[-1]

    def begin(
        self,
        videos: Sequence[np.ndarray],
        seed: int | Sequence[int],
        extras: Sequence[Extras],
        states: Tensor | None = None,
    ) -> list[Track]:
        """Each video is the frames so far of one clip."""
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(videos)
        if len(seeds) != len(videos):
            raise InputError(f"there are {len(seeds)} seeds for {len(videos)} clips: pass one, or one for each clip")
        if not all(isinstance(each, int | np.integer) and -(2**63) <= each < 2**64 for each in seeds):
            raise InputError(f"a seed must be a whole number below 2**64, not {seed!r}")
        noises = [torch.Generator().manual_seed(int(each)).get_state() for each in seeds]
        texts = list(self.text.split(1)) * (len(videos) // len(self.text))
        contexts = [fit_context(video, self.contexts) for video in videos]
        if states is None:
            head = getattr(self.transformer, HEAD, None)
            states = torch.full((len(videos), head.states.size if head and head.states else 0), torch.nan)
        return list(map(Track, contexts, texts, noises, extras, map(len, videos), states))

    def advance(self, tracks: list[Track], actions: Tensor | None, *, with_frames: bool = True) -> Prediction:
        """A new frame for each of [batch, n, width]. Without frames, the last chunk is not decoded.

        What follows the last whole chunk is a preview: it has the noise with which its chunk will be predicted again.
        """
        count = self.num_frames - len(tracks[0].frames) if actions is None else actions.shape[1]
        frames = [np.stack([track.frames[:0] for track in tracks])]
        outcomes = [np.zeros((len(tracks), 0, len(tracks[0].state) + 1), np.float32)]
        length = count if actions is None else self.chunk_frames
        for start in range(0, count, length):
            taken = None if actions is None else actions[:, start : start + length]
            chunk = self._predict(tracks, taken, min(length, count - start), with_frames or start + length < count)
            frames.append(chunk.frames)
            outcomes.append(chunk.outcomes)
            if chunk.frames.shape[1] == self.chunk_frames:
                tracks = chunk.tracks
        return Prediction(np.concatenate(frames, axis=1), np.concatenate(outcomes, axis=1), tracks)

    @torch.no_grad()
    def _predict(self, tracks: list[Track], actions: Tensor | None, count: int, decodes: bool) -> Prediction:
        device, dtype = self.vae.device, self.transformer.dtype
        contexts = [fit_context(track.frames, self.contexts) for track in tracks]
        given = torch.tensor(list(map(len, contexts)))
        self._encode(dict(zip(tracks, contexts, strict=True)))
        latent_frames = torch.arange(math.ceil(self.num_frames / FRAMES_PER_LATENT))
        encoded = (track.encoded[0] for track in tracks)
        start = torch.stack([each[:, latent_frames.clamp(max=each.shape[1] - 1)] for each in encoded]).to(device)
        clean = (FRAMES_PER_LATENT * latent_frames < given[:, None]).to(device)[:, None, :, None, None]

        generators = [torch.Generator().set_state(track.noise) for track in tracks]
        noise = torch.stack([torch.randn(start.shape[1:], generator=each) for each in generators])
        inputs = {
            "condition_mask": clean.expand_as(start[:, :1]).to(dtype),
            "padding_mask": torch.zeros(1, 1, *contexts[0].shape[1:3], device=device, dtype=dtype),
        }
        if actions is not None:
            # Clean frames' actions are not read. The model knows only whole clips, so the last action is held.
            rows = (torch.arange(1, self.num_frames) - given[:, None]).clamp(0, count - 1)
            inputs["actions"] = actions.take_along_dim(rows[..., None], dim=1).to(device)
        windows = [
            track.extras.window(
                track.length - len(context) + np.arange(self.num_frames), track.length + count, self.vae
            )
            for track, context in zip(tracks, contexts, strict=True)
        ]
        self.transformer.extra = collate_extras(windows, tracks[0].extras.kinds, device)

        text = torch.cat([track.text for track in tracks]).to(device, dtype)
        latents = self._denoise(noise.to(device), start, clean, inputs, text)
        new = torch.arange(len(tracks))[:, None], given[:, None] + torch.arange(count)
        outcomes = torch.zeros(len(tracks), count, 1)
        if head := getattr(self.transformer, HEAD, None):
            states = torch.stack([track.state for track in tracks])
            conditions = send_to_device([latents, given, inputs["actions"], states], head.see.weight.device)
            outcomes = head(*conditions).cpu()[new[0], new[1] - 1]
        if not decodes:
            return Prediction(np.stack([each[:0] for each in contexts]), outcomes.numpy(), tracks)
        needed = latents[:, :, : 1 + math.ceil(new[1].max() / FRAMES_PER_LATENT)]  # A preview ends early.
        frames = torch.from_numpy(decode_latents(self.vae, needed))[new].numpy()
        after = [
            dataclasses.replace(
                track,
                frames=np.concatenate([track.frames, frames[clip]])[-self.contexts[-1] :].copy(),
                noise=generators[clip].get_state(),
                length=track.length + count,
                state=outcomes[clip, -1, :-1].clone(),
            )
            for clip, track in enumerate(tracks)
        ]
        return Prediction(frames, outcomes.numpy(), after)

    def _encode(self, contexts: dict[Track, np.ndarray]) -> None:
        if new := {track: frames for track, frames in contexts.items() if not track.encoded}:
            # The VAE is causal, so what pads a shorter context changes none of its latents.
            numbers = np.arange(max(map(len, new.values())))
            pixels = np.stack([frames.take(numbers, axis=0, mode="clip") for frames in new.values()])
            for track, latents in zip(new, encode_clips(self.vae, pixels), strict=True):
                track.encoded.append(latents)

    def _denoise(self, noise: Tensor, start: Tensor, clean: Tensor, inputs: dict, text: Tensor) -> Tensor:
        latents, negative = noise, None
        if self.guidance_scale > 1:
            assert self.negative_text is not None, "a guidance_scale above 1 needs a negative_text"
            negative = self.negative_text.expand(len(text), -1, -1).to(text)
        self.scheduler.set_timesteps(self.num_inference_steps, device=noise.device)
        with tuned.reusing_text(self.transformer):
            for step, sigma in zip(self.scheduler.timesteps, self.scheduler.sigmas.tolist(), strict=False):
                clean_timestep = sigma if self.conditional_frame_timestep < 0 else self.conditional_frame_timestep
                inputs["timestep"] = torch.where(clean, clean_timestep, sigma)
                inputs["hidden_states"] = torch.where(clean, start, latents).to(self.transformer.dtype)
                velocity = self._velocity(inputs, text)
                if negative is not None:
                    velocity = velocity + self.guidance_scale * (velocity - self._velocity(inputs, negative))
                velocity = torch.where(clean, noise - start, velocity)
                latents = self.scheduler.step(velocity, step, latents, return_dict=False)[0]
        return latents

    def _velocity(self, inputs: dict[str, Tensor], text: Tensor) -> Tensor:
        return self.transformer(**inputs, encoder_hidden_states=text, return_dict=False)[0].float()


def fit_context(frames: np.ndarray, contexts: Sequence[int]) -> np.ndarray:
    """The latest frames, as many as the model was trained with. If there are too few, the first is repeated."""
    count = max([contexts[0], *(each for each in contexts if each <= len(frames))])
    if count > len(frames):
        logger.warning(
            f"This model was trained to start from {count} frames, so the first one is repeated, as if nothing had"
            " moved: give it the earlier frames, with --video or `history=`"
        )
    return frames[np.arange(len(frames) - count, len(frames)).clip(min=0)]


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
