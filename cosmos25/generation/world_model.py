"""A fine-tuned world model as a simulator: frames and actions in, the frames that follow out."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from numpy.typing import ArrayLike
from torch import Tensor

from cosmos25.cli.device import check_device, choose_device, choose_precision
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights, load_stacked
from cosmos25.errors import InputError
from cosmos25.generation.cameras import Views, as_array, as_image, framed, is_several, one_camera_error, unstack
from cosmos25.generation.denoiser import Denoiser
from cosmos25.generation.episode import Episode
from cosmos25.generation.extras import Extras, read_extras
from cosmos25.generation.guardrail import Guardrail, find_checker, load_safety_checker
from cosmos25.generation.pipeline import DEFAULT_NEGATIVE_PROMPT, encode_texts, load_models
from cosmos25.generation.prompts import MAX_STEPS
from cosmos25.generation.rollout import Rollout
from cosmos25.model.actions import Normalizer
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.model.encoders import speed_up_vae
from cosmos25.model.files import INFO_FILE

SAMPLERS = ("stock", "euler")
FEW_STEPS = 16  # Below this, the stock sampler's idle last step is a large share of the work.
EULER_SHIFT = 5.0  # as in training
Prompts = str | Sequence[str] | None


def check_world_model(info: TrainingInfo) -> Normalizer:
    if info.actions is None:
        raise InputError("these weights were not trained on actions: name a run that was trained with --action_column")
    if len(info.shape) < 3:
        raise InputError(f"the {INFO_FILE} of these weights lacks the clips' height, width or num_frames: add it there")
    check_clip_shape(**info.shape)
    if info.num_frames == 1:
        raise InputError("a world model predicts 4 or more frames at a time, so num_frames must be 5 or more")
    return info.actions


class WorldModel:
    """Frames are uint8 RGB, [height, width, 3], and actions are rows in the dataset's own units.

    Both may have a batch axis in front, and the result then has one too. Frames may also be a dict of each camera's
    pictures, and so is the result then.
    """

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        *,
        safety_checker: str | None = None,
        offload: bool | str = False,
        vae_tiling: bool = False,
        forward: str = "auto",
        compile: str = "auto",
        trainer: str | Path | None = None,
        fast_vae: bool = False,
    ) -> None:
        if offload not in (False, True, None, "none", "model", "blocks"):
            raise InputError(f"offload must be True or False, not {offload!r}")
        self.info, self.device = weights.info, device
        self.action_spec = check_world_model(weights.info)
        self.height, self.width, self.num_frames = weights.info.shape.values()
        self._base = weights.base
        self._timestep = weights.base.timestep_of_clean_frames()
        find_checker(self._base.name, safety_checker)  # before anything large is downloaded
        checker = self._base.once("checker", lambda: load_safety_checker(self._base.locate("vae"), safety_checker))
        self.guardrail = Guardrail(checker, device)
        pipeline = load_models(
            weights,
            self.guardrail,
            device,
            dtype,
            offload="blocks" if offload and offload != "none" else "none",
            tiling=vae_tiling,
            forward=forward,
            compile=compile,
            trainer=trainer,
        )
        self._denoiser = pipeline.transformer if trainer else Denoiser(pipeline.transformer, device, dtype)
        self.transformer, self.vae, self.scheduler = self._denoiser.transformer, pipeline.vae, pipeline.scheduler
        if fast_vae and dtype == torch.bfloat16:
            speed_up_vae(self.vae)
        # Each prompt's projected features. Models on one base share them, unless the projection may have been trained.
        has_own_projection = weights.own or any("crossattn_proj" in key for key in weights.changed)
        self._texts: dict[str, Tensor] = {} if has_own_projection else self._base.once("texts", dict)
        if self.info.caption is not None and weights.caption_features is not None:
            self._texts[self.info.caption] = self._denoiser.project(weights.caption_features[None]).cpu()
        self._checked_prompts = {""}  # an empty caption has nothing to check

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
        **options: Any,
    ) -> "WorldModel":
        """`weights` is what generate.py takes as --weights. The `options` are the constructor's."""
        if mixed_precision not in (None, "no", "bf16"):
            raise InputError(f"mixed_precision must be 'no' or 'bf16', not {mixed_precision!r}")
        names = list(map(str, weights if isinstance(weights, list | tuple) else [weights]))
        opened = load_stacked(names, str(base_model) if base_model else None, revision, use_ema=use_ema)
        chosen = choose_device(device)
        check_device(chosen, opened.base.name, asked_for_cpu=device is not None)
        dtype = torch.bfloat16 if choose_precision(chosen, mixed_precision) == "bf16" else torch.float32
        return cls(opened, chosen, dtype, **options)

    @property
    def chunk_length(self) -> int:
        """The actions that one pass predicts: the best number to give `Episode.step`."""
        return (self.num_frames - max(self.info.contexts, default=1)) * self.action_spec.frame_skip

    def rollout(self, frames: Views, actions: ArrayLike, **options: Any) -> Views:
        """The given frame, and one more for each action. The `options` are those of `start`."""
        return self.start(frames, **options).play(actions, to_the_end=True)

    def start(
        self,
        frames: Views,
        *,
        history: Views = None,
        state: ArrayLike | None = None,
        extra: Mapping[str, object] | Extras | list | None = None,
        prompt: Prompts = None,
        seed: int | Sequence[int] = 0,
        num_inference_steps: int = 36,
        guidance_scale: float = 1.0,
        negative_prompt: str = DEFAULT_NEGATIVE_PROMPT,
        sampler: str = "stock",
    ) -> Episode:
        """Begin at these frames. With one seed, every clip gets the same noise, so that only the actions differ."""
        if not isinstance(num_inference_steps, Integral) or not 1 <= num_inference_steps <= MAX_STEPS:
            raise InputError(f"num_inference_steps must be 1 or more, up to {MAX_STEPS}")
        if not isinstance(guidance_scale, Real) or not 0 <= guidance_scale < math.inf:
            raise InputError(f"guidance_scale must be a number from 0 up, not {guidance_scale}")
        if sampler not in SAMPLERS:
            raise InputError(f"sampler must be one of {SAMPLERS}, not {sampler!r}")
        is_batch = is_several(frames)
        views = unstack(frames) if is_batch else [frames]
        if isinstance(frames, list | tuple) and self._may_be_cameras(views):
            raise one_camera_error(self.info)
        pasts = [()] * len(views) if history is None else unstack(history) if is_batch else [history]
        extras: list = extra if isinstance(extra, list) else [extra or {}] * len(views)
        prompts = self._prompts(prompt)
        if not views or len(prompts) not in (1, len(views)) or not len(views) == len(pasts) == len(extras):
            raise InputError(
                f"there are {len(prompts)} prompts for {len(views)} frames, {len(pasts)} histories and {len(extras)}"
                " extras: pass one of each for each frame, or one prompt for all"
            )
        if unchecked := [each for each in prompts if each not in self._checked_prompts]:
            self.guardrail.check_prompts(unchecked)
            self._checked_prompts.update(unchecked)
        self._encode([*prompts, negative_prompt] if guidance_scale > 1 else prompts)
        scheduler = self.scheduler
        if sampler == "euler":  # The stock one spends its last step at sigma 0.01, where it changes nothing.
            scheduler = FlowMatchEulerDiscreteScheduler(num_train_timesteps=num_inference_steps)
            scheduler.set_shift(EULER_SHIFT)  # Given to the constructor, it would be applied twice.
        rollout = Rollout(
            self._denoiser,
            self.vae,
            scheduler,
            text=torch.cat([self._texts[each] for each in prompts]),
            num_frames=self.num_frames,
            num_inference_steps=num_inference_steps,
            conditional_frame_timestep=self._timestep,
            guidance_scale=guidance_scale,
            negative_text=self._texts.get(negative_prompt),
            contexts=self.info.contexts or [1],
        )
        clips = zip(pasts, views, strict=True)
        videos = [np.stack([framed(each, self.info) for each in (*unstack(past), view)]) for past, view in clips]
        extras = [each if isinstance(each, Extras) else read_extras(each, self.info) for each in extras]
        tracks = rollout.begin(videos, seed, extras, None if state is None else self._states(state, len(views)))
        return Episode(rollout, tracks, views, is_batch, self.info, self.guardrail)

    def _states(self, state: ArrayLike, count: int) -> Tensor:
        if not (spec := self.info.states):
            raise InputError("this model was trained without --state_column, so it takes no state")
        states = torch.tensor(as_array(state)).float()
        if list(states.shape) not in ([spec.size], [count, spec.size]) or not states.isfinite().all():
            raise InputError(f"a state is {spec.size} finite numbers for each of {count} frames, not {states}")
        spec.warn_if_far(states, "the state")
        return states.expand(count, -1)

    def _may_be_cameras(self, views: list) -> bool:
        """Rather than a batch of whole frames."""
        if len(views) != len(self.info.tiles) or any(isinstance(view, Mapping) for view in views):
            return False
        whole = {(self.width, self.height)} - {(camera.width, camera.height) for camera in self.info.tiles}
        return any(as_image(view).size not in whole for view in views)

    def _prompts(self, prompt: Prompts) -> list[str]:
        if prompt is not None:
            return [self.info.with_trigger_word(each) for each in ([prompt] if isinstance(prompt, str) else prompt)]
        if self.info.caption is None:
            raise InputError("this model was trained on several captions, so it needs `prompt=`")
        return [self.info.caption]

    def prepare(self, prompts: Sequence[str]) -> None:
        """Encode prompts that later episodes will have, with one load of the text encoder."""
        self._encode(self._prompts(prompts))

    def _encode(self, prompts: list[str]) -> None:
        """The text encoder is loaded only if need be, and freed again."""
        if new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._texts]:
            encoder_dir = self._base.locate("tokenizer", "text_encoder")
            for prompt, text in encode_texts(encoder_dir, new, self.device, project=False):
                self._texts[prompt] = self._denoiser.project(text).cpu()
