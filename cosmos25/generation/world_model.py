"""A fine-tuned world model as a simulator: frames and actions in, the frames that follow out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import CosmosTransformer3DModel
from PIL import Image
from torch import Tensor

from cosmos25 import tuned
from cosmos25.cli.device import check_device, choose_precision
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights, load_weights
from cosmos25.data.frames.pictures import fit_still
from cosmos25.errors import ArgumentError, fail
from cosmos25.generation.guardrail import BlockedError, Guardrail, find_checker, load_safety_checker
from cosmos25.generation.pipeline import DEFAULT_NEGATIVE_PROMPT, encode_texts, load_models
from cosmos25.generation.rollout import Rollout, noise_generators
from cosmos25.model.actions import ActionSpec
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.model.files import INFO_FILE

Prompts = str | Sequence[str] | None


def check_world_model(info: TrainingInfo) -> ActionSpec:
    if info.actions is None:
        fail("these weights were not trained on actions: name a run that was trained with --action_column")
    if len(info.shape) < 3:
        fail(f"the {INFO_FILE} of these weights lacks the clips' height, width or num_frames: add it there")
    check_clip_shape(**info.shape)
    if info.num_frames == 1:
        fail("a world model predicts 4 or more frames at a time, so num_frames must be 5 or more")
    return info.actions


class WorldModel:
    """Frames are uint8 RGB, [height, width, 3], and actions are rows in the dataset's own units.

    Both may have a batch axis in front, and the result then has one too.
    """

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        *,
        safety_checker: str | None = None,
        offload: bool = False,
        vae_tiling: bool = False,
        forward: str = "auto",
        compile: str = "auto",
    ) -> None:
        self.info, self.device = weights.info, device
        self.action_spec = check_world_model(weights.info)
        self.height, self.width, self.num_frames = weights.info.shape.values()
        self._base = weights.base
        self._timestep = weights.base.timestep_of_clean_frames()
        find_checker(self._base.name, safety_checker)  # before anything large is downloaded
        self._guardrail = Guardrail(load_safety_checker(self._base.locate("vae"), safety_checker), device)
        options: dict[str, Any] = {"offload": "blocks" if offload else "none", "forward": forward, "compile": compile}
        pipeline = load_models(weights, self._guardrail, device, dtype, tiling=vae_tiling, **options)
        self.transformer, self.vae, self.scheduler = pipeline.transformer, pipeline.vae, pipeline.scheduler
        self._caption_features = weights.caption_features
        self._texts: dict[str, Tensor] = {}
        self._checked_prompts = {""}  # an empty caption has nothing to check

    @classmethod
    def from_pretrained(
        cls,
        weights: str | Path,
        *,
        base_model: str | Path | None = None,
        revision: str | None = None,
        use_ema: bool = False,
        device: str | torch.device | None = None,
        mixed_precision: str | None = None,
        **options: Any,
    ) -> "WorldModel":
        """`weights` is what generate.py takes as --weights. The `options` are the constructor's."""
        opened = load_weights(str(weights), str(base_model) if base_model else None, revision, use_ema=use_ema)
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        check_device(chosen, opened.base.name, asked_for_cpu=device is not None)
        dtype = torch.bfloat16 if choose_precision(chosen, mixed_precision) == "bf16" else torch.float32
        return cls(opened, chosen, dtype, **options)

    @property
    def chunk_length(self) -> int:
        """The actions that one pass predicts: the best number to give `Episode.step`."""
        return (self.num_frames - 1) * self.action_spec.frame_skip

    def rollout(self, frames: Any, actions: Any, **options: Any) -> np.ndarray:
        """The given frame, and one more for each action. The `options` are those of `start`."""
        return self.start(frames, **options).play(actions)

    def start(
        self,
        frames: Any,
        *,
        prompt: Prompts = None,
        seed: int | Sequence[int] = 0,
        num_inference_steps: int = 36,
        guidance_scale: float = 1.0,
        negative_prompt: str = DEFAULT_NEGATIVE_PROMPT,
    ) -> "Episode":
        """Begin at these frames. With one seed, every clip gets the same noise, so that only the actions differ."""
        if num_inference_steps < 1:
            raise ArgumentError("num_inference_steps must be 1 or more")
        is_batch = isinstance(frames, list | tuple) or getattr(frames, "ndim", 3) == 4
        first_frames = np.stack([self._fit(frame) for frame in (frames if is_batch else [frames])])
        prompts = self._prompts(prompt)
        if len(prompts) not in (1, len(first_frames)):
            raise ArgumentError(
                f"there are {len(prompts)} prompts for {len(first_frames)} frames: pass one, or one each"
            )
        if unchecked := [each for each in prompts if each not in self._checked_prompts]:
            self._guardrail.check_prompts(unchecked)
            self._checked_prompts.update(unchecked)
        self._encode([*prompts, negative_prompt] if guidance_scale > 1 else prompts)
        rollout = Rollout(
            self.transformer,
            self.vae,
            self.scheduler,
            text=torch.cat([self._texts[each] for each in prompts]),
            num_frames=self.num_frames,
            num_inference_steps=num_inference_steps,
            conditional_frame_timestep=self._timestep,
            guidance_scale=guidance_scale,
            negative_text=self._texts.get(negative_prompt),
        )
        return Episode(rollout, self.action_spec, self._guardrail, first_frames, seed, is_batch)

    def _fit(self, frame: Any) -> np.ndarray:
        """At the trained size, framed as the training clips were."""
        if not isinstance(frame, Image.Image):
            pixels = _as_array(frame)
            if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3:
                raise ArgumentError(
                    f"a frame must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}"
                )
            frame = Image.fromarray(pixels)
        return fit_still(frame.convert("RGB"), self.height, self.width, stretch=self.info.framing == "resize")

    def _prompts(self, prompt: Prompts) -> list[str]:
        if prompt is not None:
            return [self.info.with_trigger_word(each) for each in ([prompt] if isinstance(prompt, str) else prompt)]
        if self.info.caption is None:
            raise ArgumentError("this model was trained on several captions, so it needs `prompt=`")
        return [self.info.caption]

    @torch.no_grad()
    def _encode(self, prompts: list[str]) -> None:
        """Keep each new prompt's projected features. The text encoder is loaded only if need be, and freed again."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._texts]
        features = {}
        if self.info.caption in new and self._caption_features is not None:
            features[self.info.caption] = self._caption_features[None]
        if missing := [prompt for prompt in new if prompt not in features]:
            encoder_dir = self._base.locate("tokenizer", "text_encoder")
            features.update(encode_texts(encoder_dir, missing, self.device, project=False))
        projection = self.transformer.crossattn_proj
        for prompt, text in features.items():
            is_raw = text.shape[-1] == self.transformer.config.crossattn_proj_in_channels
            self._texts[prompt] = (projection(text.to(projection[0].weight)) if is_raw else text).cpu()


class Episode:
    """A rollout in progress, for a policy that chooses its next actions from what it sees."""

    def __init__(
        self,
        rollout: Rollout,
        action_spec: ActionSpec,
        guardrail: Guardrail,
        first_frames: np.ndarray,
        seed: int | Sequence[int],
        is_batch: bool,
    ) -> None:
        self._rollout, self._action_spec, self._guardrail = rollout, action_spec, guardrail
        self._generators = noise_generators(seed, len(first_frames))
        self._is_batch = is_batch
        self._latest = first_frames  # as the model drew them: the guardrail may alter the frames that are shown
        self.observation = first_frames if is_batch else first_frames[0]

    def step(self, actions: Any) -> np.ndarray:
        """The frames that these actions lead to. The last of them becomes the `observation`."""
        return self._show(self._advance(actions)[:, 1:])

    def play(self, actions: Any) -> np.ndarray:
        """As `step`, with the frame that it starts from in front."""
        return self._show(self._advance(actions))

    def _advance(self, actions: Any) -> np.ndarray:
        normalised = self._action_spec.normalise(self._action_spec.by_frame(self._batch_of(actions)))
        transformer = self._rollout.transformer
        with _taking_projected_text(transformer), tuned.reusing_text(transformer):
            chunks = list(self._rollout.chunks(self._latest, normalised, self._generators))
        videos = np.concatenate([self._latest[:, None], *chunks], axis=1)
        self._latest = videos[:, -1].copy()
        return videos

    def _batch_of(self, actions: Any) -> np.ndarray:
        rows = _as_array(actions).astype(np.float32)
        expected = [len(self._latest)] if self._is_batch else []
        if rows.ndim < 2 or list(rows.shape[:-2]) != expected:
            raise ArgumentError(f"the actions are {list(rows.shape)}, and must be {[*expected, 'n', 'size']}")
        return rows if self._is_batch else rows[None]

    def _show(self, videos: np.ndarray) -> np.ndarray:
        for video in videos if videos.shape[1] else ():
            if (checked := self._guardrail.check_video(video)) is None:
                raise BlockedError("the safety checker blocked the video")
            video[:] = checked
        shown = videos if self._is_batch else videos[0]
        if videos.shape[1]:
            self.observation = shown[..., -1, :, :, :]
        return shown


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bf16
    return np.asarray(values)


@contextmanager
def _taking_projected_text(transformer: CosmosTransformer3DModel) -> Iterator[None]:
    """Only for a while, so that `WorldModel.transformer` otherwise takes what the stock model takes."""
    transformer.register_to_config(use_crossattn_projection=False)
    try:
        yield
    finally:
        transformer.register_to_config(use_crossattn_projection=True)
