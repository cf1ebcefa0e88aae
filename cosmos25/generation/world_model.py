"""A fine-tuned world model as a simulator: frames and actions in, the frames that follow out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cosmos25.convert.stacking import load_stacked
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError
from cosmos25.generation.cameras import (
    Frame,
    FrameArrays,
    Frames,
    as_array,
    as_batch,
    check_is_batch,
    is_several,
    to_model_frame,
    unstack,
)
from cosmos25.generation.episode import Episode
from cosmos25.generation.extras import Extras
from cosmos25.generation.loading import Runtime, load_guardrail, load_sampler
from cosmos25.generation.number_files import read_extras
from cosmos25.generation.replay import Replay, replay
from cosmos25.generation.rollout_state import PromptFeatures, RolloutState
from cosmos25.generation.sampler import SamplingOptions
from cosmos25.generation.texts import DEFAULT_NEGATIVE_PROMPT, TEXT_ENCODER_PARTS, encode_texts
from cosmos25.generation.trajectory import Trajectory
from cosmos25.model.actions import Normalizer
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.model.files import INFO_FILE

Prompts = str | Sequence[str] | None
ExtraValues = Mapping[str, object] | Extras  # arrays or files by name, or what was read of them


def check_world_model(info: TrainingInfo) -> Normalizer:
    """Returns the description of its actions."""
    if info.actions is None:
        raise InputError("these weights were not trained on actions: name a run that was trained with --action_column")
    if len(info.shape) < 3:
        raise InputError(f"the {INFO_FILE} of these weights lacks the clips' height, width or num_frames: add it there")
    check_clip_shape(**info.shape)
    longest_context = max(info.contexts, default=1)
    if info.shape["num_frames"] <= longest_context:
        raise InputError(
            f"a world model predicts 4 or more frames at a time, so num_frames must be {longest_context + 4} or more"
        )
    return info.actions


class WorldModel:
    """Frames are uint8 RGB, [height, width, 3], and actions are rows in the dataset's own units.

    Both may have a batch axis in front, and the result then has one too. Frames may also be a dict of each camera's
    pictures, and so is the result then.
    """

    def __init__(self, weights: Weights, runtime: Runtime, allow_other_units: bool = False) -> None:
        self.info = weights.info
        self.checks_units = not allow_other_units
        self._load_again: Callable[[], WorldModel] | None = None
        self.action_spec = check_world_model(self.info)
        self.height = self.info.shape["height"]
        self.width = self.info.shape["width"]
        self.num_frames = self.info.shape["num_frames"]
        self.device = runtime.device
        self.guardrail = load_guardrail(weights.base, runtime, keeps_video_part=True)
        self.sampler = load_sampler(weights, runtime)
        self.transformer = self.sampler.denoiser.transformer
        self.vae = self.sampler.autoencoder.vae

        self._base = weights.base
        self._contexts = tuple(self.info.contexts or [1])
        self._checked_prompts = {""}  # An empty caption has nothing to check.
        # Each prompt's projected features. Models on one base share them, unless the projection may have been trained.
        self._texts: dict[str, Tensor] = {} if weights.has_own_projection else self._base.load_once("texts", dict)
        if self.info.caption is not None and weights.caption_features is not None:
            self._texts[self.info.caption] = self.sampler.denoiser.project(weights.caption_features[None])

    @classmethod
    def from_pretrained(
        cls,
        weights: str | Path | Sequence[str | Path],
        *,
        base_model: str | Path | None = None,
        revision: str | None = None,
        use_ema: bool = False,
        device: str | torch.device | None = None,
        mixed_precision: str | None = None,
        safety_checker: str | None = None,
        offload: bool | str | None = False,
        vae_tiling: bool = False,
        fast_vae: bool = False,
        forward: str = "auto",
        compile: str = "auto",
        trainer: str | Path | None = None,
        allow_other_units: bool = False,
    ) -> "WorldModel":
        """The arguments mean what generate.py's flags do. `offload=True` is "blocks"."""
        arguments = {name: value for name, value in locals().items() if name != "cls"}
        if not isinstance(offload, str):
            offload = "blocks" if offload else "none"
        runtime = replace(
            Runtime.on(device, mixed_precision),
            offload=offload,
            vae_tiling=vae_tiling,
            fast_vae=fast_vae,
            forward=forward,
            compile=compile,
            trainer=Path(_as_name(trainer, "trainer")) if trainer else None,
            safety_checker=safety_checker,
        )
        names = [_as_name(name, "weights") for name in (weights if isinstance(weights, list | tuple) else [weights])]
        base_name = _as_name(base_model, "base_model") if base_model else None
        opened = load_stacked(names, base_name, revision, use_ema=use_ema)
        check_world_model(opened.info)
        runtime.check_can_run(opened)
        model = cls(opened, runtime, allow_other_units)
        model._load_again = partial(cls.from_pretrained, **arguments)
        return model

    def __reduce__(self) -> tuple:
        """It is pickled as the call that loaded it."""
        if not self._load_again:
            raise TypeError("only a WorldModel that from_pretrained has loaded can be pickled")
        return self._load_again, ()

    @property
    def chunk_length(self) -> int:
        """The actions that one pass predicts: the best number to give `Episode.step`."""
        return (self.num_frames - self._contexts[-1]) * self.action_spec.frame_skip

    def start(
        self,
        frames: Frames,
        *,
        history: Frames | None = None,
        state: ArrayLike | None = None,
        extra: ExtraValues | list[ExtraValues] | None = None,
        prompt: Prompts = None,
        seed: int | Sequence[int] = 0,
        num_inference_steps: int = 36,
        guidance_scale: float = 1.0,
        negative_prompt: str = DEFAULT_NEGATIVE_PROMPT,
        sampler: str | None = None,
    ) -> Episode:
        """Begin at these frames. With one seed, every clip gets the same noise, so that only the actions differ."""
        options = SamplingOptions(self.num_frames, self._contexts, num_inference_steps, guidance_scale, sampler)
        is_batch = is_several(frames)
        batch = as_batch(frames, is_batch)
        if not batch:
            raise InputError("frames is an empty batch: pass a frame for each video")
        if isinstance(frames, list | tuple):
            check_is_batch(batch, self.info)

        videos = self._videos_so_far(batch, history, is_batch)
        seeds = _one_each(_seeds(seed), len(batch), "seed")
        robot_states = self._robot_states(state, len(batch))
        extras = _one_each(self._extras(extra), len(batch), "extra")
        prompts = _one_each(self._prompts(prompt), len(batch), "prompt")
        texts = self._text_features(prompts, negative_prompt, options)

        rollouts = [
            RolloutState.start(video, self._contexts, texts[row], seeds[row], extras[row], robot_states[row])
            for row, video in enumerate(videos)
        ]
        return Episode(self.sampler, options, self.guardrail, self.info, rollouts, batch, is_batch, self.checks_units)

    def rollout(self, frames: Frames, actions: ArrayLike, **options: object) -> FrameArrays:
        """The given frame, and one more for each action. The `options` are those of `start`."""
        episode = self.start(frames, **options)  # type: ignore[arg-type]
        return episode.play(actions, to_the_end=True)

    def replay(
        self,
        trajectory: Trajectory,
        *,
        prompt: str | None = None,
        seed: int = 0,
        num_inference_steps: int = 36,
        guidance_scale: float = 1.0,
        negative_prompt: str = DEFAULT_NEGATIVE_PROMPT,
        sampler: str | None = None,
    ) -> Replay:
        """Predict a recorded episode. The result has not been through the guardrail."""
        options = SamplingOptions(self.num_frames, self._contexts, num_inference_steps, guidance_scale, sampler)
        text = self.text_of(trajectory, options, prompt, negative_prompt)
        self.check_numbers(self.action_spec, torch.tensor(trajectory.actions), "the actions")
        if self.info.states:
            self.check_numbers(self.info.states, torch.tensor(trajectory.start_state), "the state")
        return replay(self.sampler, trajectory, self.info, options, text, seed)

    def sampling_options(self, num_inference_steps: int) -> SamplingOptions:
        """Without guidance."""
        return SamplingOptions(self.num_frames, self._contexts, num_inference_steps, guidance_scale=1.0)

    def text_of(
        self,
        trajectory: Trajectory,
        options: SamplingOptions,
        prompt: str | None = None,
        negative_prompt: str = DEFAULT_NEGATIVE_PROMPT,
    ) -> PromptFeatures:
        if prompt is None and self.info.caption is None:
            prompt = trajectory.caption
        (text,) = self._text_features(self._prompts(prompt), negative_prompt, options)
        return text

    def check_numbers(self, spec: Normalizer, values: Tensor, place: str) -> None:
        if self.checks_units:
            spec.check_units(values, place)
        spec.warn_if_far(values, place)

    def prepare(self, prompts: Sequence[str]) -> None:
        """Encode prompts that later episodes will have, with one load of the text encoder."""
        self._encode(self._prompts(prompts))

    def _videos_so_far(self, batch: list[Frame], history: Frames | None, is_batch: bool) -> list[np.ndarray]:
        """Each frame with its history in front, as the model takes them."""
        if history is None:
            histories: list[list[Frame]] = [[] for _ in batch]
        elif is_batch:
            histories = [unstack(video) for video in unstack(history)]
        else:
            histories = [unstack(history)]
        if len(histories) != len(batch):
            raise InputError(f"history has {len(histories)} videos for {len(batch)} frames: pass one for each")
        videos = []
        for earlier, latest in zip(histories, batch, strict=True):
            videos.append(np.stack([to_model_frame(frame, self.info) for frame in (*earlier, latest)]))
        return videos

    def _robot_states(self, state: ArrayLike | None, batch_size: int) -> Tensor:
        spec = self.info.states
        if state is None:
            return torch.full((batch_size, spec.size if spec else 0), torch.nan)
        if not spec:
            raise InputError("this model was trained without --state_column, so it takes no state")
        states = torch.from_numpy(as_array(state, "state", np.float32).copy())
        if list(states.shape) not in ([spec.size], [batch_size, spec.size]) or not states.isfinite().all():
            raise InputError(f"a state is {spec.size} finite numbers for each of {batch_size} frames, not {states}")
        self.check_numbers(spec, states, "the state")
        return states.expand(batch_size, -1)

    def _extras(self, extra: ExtraValues | list[ExtraValues] | None) -> list[Extras]:
        extras = []
        for values in extra if isinstance(extra, list) else [{} if extra is None else extra]:
            if not isinstance(values, Mapping | Extras):
                raise InputError(f"extra must be a dict of arrays or files, and not a {type(values).__name__}")
            extras.append(values if isinstance(values, Extras) else read_extras(values, self.info))
        return extras

    def _prompts(self, prompt: Prompts) -> list[str]:
        if prompt is not None:
            prompts = list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str) else [prompt]
            return [self.info.with_trigger_word(_as_text(each, "prompt")) for each in prompts]
        if self.info.caption is None:
            raise InputError("this model was trained on several captions, so it needs `prompt=`")
        return [self.info.caption]

    def _text_features(
        self, prompts: list[str], negative_prompt: str, options: SamplingOptions
    ) -> list[PromptFeatures]:
        if unchecked := [prompt for prompt in prompts if prompt not in self._checked_prompts]:
            self.guardrail.check_prompts(unchecked)
            self._checked_prompts.update(unchecked)
        if not options.is_guided:
            self._encode(prompts)
            return [PromptFeatures(self._texts[prompt]) for prompt in prompts]
        self._encode([*prompts, _as_text(negative_prompt, "negative_prompt")])
        return [PromptFeatures(self._texts[prompt], self._texts[negative_prompt]) for prompt in prompts]

    def _encode(self, prompts: list[str]) -> None:
        """The text encoder is loaded only if need be, and freed again."""
        if new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._texts]:
            encoder_dir = self._base.locate(*TEXT_ENCODER_PARTS)
            for prompt, text in encode_texts(encoder_dir, new, self.device, project=False).items():
                self._texts[prompt] = self.sampler.denoiser.project(text)


def _as_name(value: object, argument: str) -> str:
    if not isinstance(value, str | PathLike):
        raise InputError(f"{argument} must be a name or a path, not {value!r}")
    return str(value)


def _as_text(value: object, argument: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{argument} must be text, not {value!r}")
    return value


def _seeds(seed: int | Sequence[int]) -> list[int]:
    seeds = list(seed) if isinstance(seed, Iterable) else [seed]
    if not all(isinstance(each, Integral) and -(2**63) <= int(each) < 2**64 for each in seeds):
        raise InputError(f"a seed must be a whole number below 2**64, not {seed!r}")
    return [int(each) for each in seeds]


def _one_each(values: list, batch_size: int, argument: str) -> list:
    """One value stands for the whole batch."""
    if len(values) not in (1, batch_size):
        raise InputError(f"{argument} has {len(values)} values for {batch_size} frames: pass one, or one for each")
    return values * (batch_size // len(values))
