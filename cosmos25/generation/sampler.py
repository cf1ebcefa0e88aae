"""The one denoising loop, and the one way to chain its clips into a longer video.

The stock pipeline takes no actions, no extras and no batch of first frames, so its loop is repeated here. A test holds
the two equal.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from tqdm import tqdm

from cosmos25 import tuned
from cosmos25.errors import InputError
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.denoiser import Conditioning, Denoiser
from cosmos25.generation.extras import collate_extras
from cosmos25.generation.prediction import Prediction
from cosmos25.generation.rollout_state import RolloutState, fit_context
from cosmos25.generation.schedulers import MAX_STEPS, SAMPLERS, Schedulers
from cosmos25.model.clip_shape import FRAMES_PER_LATENT, LATENT_CHANNELS, PIXELS_PER_LATENT, count_latent_frames


@dataclass(frozen=True)
class SamplingOptions:
    """What the videos of one batch share."""

    num_frames: int  # of one clip, counting the frames that it starts from
    contexts: tuple[int, ...]  # the numbers of frames that the model can start from, in rising order
    num_inference_steps: int
    guidance_scale: float
    sampler: str | None = None  # which takes the one that suits the number of steps

    def __post_init__(self) -> None:
        steps = self.num_inference_steps
        if not isinstance(steps, Integral) or not 1 <= steps <= MAX_STEPS:
            raise InputError(f"num_inference_steps must be a whole number from 1 to {MAX_STEPS}, not {steps!r}")
        if not isinstance(self.guidance_scale, Real) or not 0 <= self.guidance_scale < math.inf:
            raise InputError(f"guidance_scale must be a number from 0 up, not {self.guidance_scale!r}")
        if self.sampler not in (*SAMPLERS, None):
            raise InputError(f"sampler must be one of {SAMPLERS}, not {self.sampler!r}")

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale > 1

    @property
    def chunk_frames(self) -> int:
        """The new frames of a chunk with actions. A shorter context gives no more, so that all chunks are alike."""
        return self.num_frames - self.contexts[-1]


class Chunk(NamedTuple):
    clips: np.ndarray  # as they were decoded, with the frames that they start from
    prediction: Prediction  # for the new frames
    rollouts: list[RolloutState]  # at its end


@dataclass
class Sampler:
    """The caller passes its frames through the guardrail."""

    denoiser: Denoiser
    autoencoder: Autoencoder
    schedulers: Schedulers
    conditional_frame_timestep: float  # A negative value means sigma.
    progress_label: str | None = None  # With one, a terminal shows the steps of each chunk.

    def chunks(
        self,
        rollouts: list[RolloutState],
        options: SamplingOptions,
        num_new: int,
        actions: Tensor | None = None,
        *,
        decode_last: bool = True,
    ) -> Iterator[Chunk]:
        """Continue a batch of videos by `num_new` frames. `actions` are normalised, [batch, num_new, width].

        A chunk that ends early has the noise of the whole one, so it is a preview of that. A last chunk that is not
        decoded has only states and rewards.
        """
        done = 0
        while done < num_new:
            room = options.num_frames - len(rollouts[0].frames) if actions is None else options.chunk_frames
            count = min(room, num_new - done)
            chunk_actions = None if actions is None else actions[:, done : done + count]
            done += count
            chunk = self._sample_chunk(rollouts, options, count, chunk_actions, decode=decode_last or done < num_new)
            rollouts = chunk.rollouts
            yield chunk

    @torch.no_grad()
    def _sample_chunk(
        self, rollouts: list[RolloutState], options: SamplingOptions, count: int, actions: Tensor | None, decode: bool
    ) -> Chunk:
        contexts = [fit_context(rollout.frames, options.contexts) for rollout in rollouts]
        num_given = torch.tensor([len(context) for context in contexts])
        context_latents = self._context_latents(rollouts, contexts, options)
        conditioning = self._conditioning(rollouts, num_given, count, actions, options)
        generators = [rollout.generator() for rollout in rollouts]
        noise = torch.stack([torch.randn(context_latents.shape[1:], generator=generator) for generator in generators])
        negative_text = self._batch([rollout.text.negative for rollout in rollouts]) if options.is_guided else None

        with self.denoiser.on_device():
            latents = self._denoise(noise.to(context_latents), context_latents, conditioning, negative_text, options)
            states, rewards, successes = self._predict_outcomes(rollouts, latents, conditioning, num_given, count)

        if not decode:
            no_frames = np.stack([context[:0] for context in contexts])
            return Chunk(no_frames, Prediction(no_frames, states, rewards, successes), rollouts)
        # The VAE is causal, so a chunk that ends early needs none of the later latents.
        num_latent_frames = count_latent_frames(int(num_given.max()) + count)
        clips = self.autoencoder.decode(latents[:, :, :num_latent_frames])
        frames = _cut(clips, num_given, count)

        max_context = options.contexts[-1]
        after = []
        for row, rollout in enumerate(rollouts):
            if actions is None:
                after.append(rollout.after_video_chunk(clips[row, : num_given[row] + count], count, max_context))
            else:
                robot_state = torch.tensor(states[row, -1])
                after.append(rollout.after_action_chunk(frames[row], robot_state, generators[row], max_context))
        return Chunk(clips, Prediction(frames, states, rewards, successes), after)

    def _denoise(
        self,
        noise: Tensor,
        context_latents: Tensor,
        conditioning: Conditioning,
        negative_text: Tensor | None,
        options: SamplingOptions,
    ) -> Tensor:
        clean = conditioning.clean
        scheduler = self.schedulers.start(options.sampler, options.num_inference_steps, noise.device)
        sigmas = scheduler.sigmas[:-1].tolist()
        steps = zip(scheduler.timesteps, sigmas, strict=True)
        is_hidden = None if self.progress_label else True  # None leaves it to tqdm, which looks for a terminal.

        latents = noise
        noisy = torch.where(clean, context_latents, latents)
        self.denoiser.check_added_modules(noisy, self._timestep(sigmas[0], clean), conditioning)
        with tuned.reusing_text(self.denoiser.transformer):
            for step, sigma in tqdm(steps, self.progress_label, len(sigmas), leave=False, disable=is_hidden):
                noisy = torch.where(clean, context_latents, latents)
                timestep = self._timestep(sigma, clean)
                velocity = self.denoiser(noisy, timestep, conditioning)
                if negative_text is not None:
                    negative_velocity = self.denoiser(noisy, timestep, replace(conditioning, text=negative_text))
                    velocity = velocity + options.guidance_scale * (velocity - negative_velocity)
                velocity = torch.where(clean, noise - context_latents, velocity)
                (latents,) = scheduler.step(velocity, step, latents, return_dict=False)
        return latents

    def _timestep(self, sigma: float, clean: Tensor) -> Tensor:
        """One for each clip where that will do, since the stock forward embeds one for each frame at far more cost."""
        if self.conditional_frame_timestep < 0:
            return torch.full((len(clean),), sigma, device=clean.device)
        return torch.where(clean, self.conditional_frame_timestep, sigma)

    def _context_latents(
        self, rollouts: list[RolloutState], contexts: list[np.ndarray], options: SamplingOptions
    ) -> Tensor:
        """A whole clip's latents for each rollout, of which only those of its context mean anything."""
        pairs = zip(rollouts, contexts, strict=True)
        # A dict, since many plans may share one start.
        missing = {rollout: context for rollout, context in pairs if len(context) and rollout.context_latents is None}
        if missing:
            # The VAE is causal, so what pads a shorter context changes none of its latents.
            numbers = np.arange(max(len(context) for context in missing.values()))
            videos = np.stack([context.take(numbers, axis=0, mode="clip") for context in missing.values()])
            for rollout, latents in zip(missing, self.autoencoder.encode(videos), strict=True):
                rollout.context_latents = latents

        height, width = (side // PIXELS_PER_LATENT for side in contexts[0].shape[1:3])
        batch = torch.zeros(len(rollouts), LATENT_CHANNELS, count_latent_frames(options.num_frames), height, width)
        for clip, rollout in zip(batch, rollouts, strict=True):
            if rollout.context_latents is not None:
                clip[:, : rollout.context_latents.shape[1]] = rollout.context_latents
        return batch.to(self.denoiser.device)

    def _conditioning(
        self,
        rollouts: list[RolloutState],
        num_given: Tensor,
        count: int,
        actions: Tensor | None,
        options: SamplingOptions,
    ) -> Conditioning:
        device = self.denoiser.device
        last_frames = torch.arange(0, options.num_frames, FRAMES_PER_LATENT)  # of each latent frame
        clean = last_frames < num_given[:, None]

        if actions is not None:
            # Clean frames' actions are not read. The model knows only whole clips, so the last action is held.
            rows = (torch.arange(1, options.num_frames) - num_given[:, None]).clamp(0, count - 1)
            actions = actions.take_along_dim(rows[..., None], dim=1).to(device)

        extras = []
        for rollout, given in zip(rollouts, num_given.tolist(), strict=True):
            rollout.extras.check_length(rollout.length + count)
            frame_numbers = rollout.length - given + np.arange(options.num_frames)
            extras.append(rollout.extras.of_clip(frame_numbers, self.autoencoder))

        return Conditioning(
            text=self._batch([rollout.text.positive for rollout in rollouts]),
            clean=clean[:, None, :, None, None].to(device),
            actions=actions,
            extra=collate_extras(extras, rollouts[0].extras.kinds, device),
        )

    def _batch(self, texts: Sequence[Tensor | None]) -> Tensor:
        known = [text for text in texts if text is not None]
        assert len(known) == len(texts), "guidance needs a negative text"
        return torch.cat(known).to(self.denoiser.device, self.denoiser.dtype)

    def _predict_outcomes(
        self, rollouts: list[RolloutState], latents: Tensor, conditioning: Conditioning, num_given: Tensor, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The new frames' states, rewards and successes."""
        head = self.denoiser.outcome_head
        if head is None:
            outcomes = np.zeros((len(rollouts), count, 2), np.float32)
        else:
            robot_states = torch.stack([rollout.robot_state for rollout in rollouts])
            inputs = send_to_device([latents, num_given, conditioning.actions, robot_states], head.device)
            of_clips = head.in_trained_range(head(*inputs)).cpu().numpy()
            outcomes = _cut(of_clips, num_given - 1, count)  # A clip's first frame has none.
        return outcomes[..., :-2], outcomes[..., -2], outcomes[..., -1] > 0


def _cut(batch: np.ndarray, starts: Tensor, count: int) -> np.ndarray:
    """`count` frames of each clip, from its own start."""
    return np.stack([clip[start : start + count] for clip, start in zip(batch, starts.tolist(), strict=True)])
