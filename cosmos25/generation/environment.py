"""A world model as a Gymnasium environment, with LeRobot's observations."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

from cosmos25.convert.training_info import Camera
from cosmos25.data.frames.video import read_clip
from cosmos25.data.migrations_to_merge import episode_id_from_source as episode_id
from cosmos25.data.samples import Sample
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.errors import InputError
from cosmos25.generation import plans
from cosmos25.generation.cameras import as_array, by_camera, framed, tile_of
from cosmos25.generation.rollout import Track
from cosmos25.generation.world_model import WorldModel

Observation = dict[str, Any]  # "pixels" by camera, and "agent_pos" if the model has a state
PROMPTS_AT_A_TIME = 16  # The real text encoder makes 103 MB of each.
STEPS_WITHOUT_A_DATASET = 300
SAMPLING = ("num_inference_steps", "sampler", "guidance_scale", "negative_prompt")  # what one batch shares


class WorldEnv(gym.Env):
    """It takes one action a step, and predicts every `predict_every` steps: by default, when a chunk is complete.

    Between predictions the observation stays as it was, `info["is_fresh"]` is false, and the reward is 0.
    `reward_fn` and `success_fn` are called with the observation of each new frame. `options` are `WorldModel`'s.
    """

    action_space: Box

    def __init__(
        self,
        weights: str | Path | WorldModel,
        dataset_name: str | Path | None = None,
        *,
        num_inference_steps: int = 4,
        sampler: str = "euler",
        predict_every: int | None = None,
        max_episode_steps: int | None = None,
        reward_fn: Callable[[Observation], float] | None = None,
        success_fn: Callable[[Observation], bool] | None = None,
        prompt: str | None = None,
        max_samples: int | None = None,
        render_mode: str | None = "rgb_array",
        **options: Any,
    ) -> None:
        if not all(each is None or each >= 1 for each in (predict_every, max_episode_steps)):
            raise InputError("predict_every and max_episode_steps count actions, from 1 up")
        if not isinstance(weights, WorldModel):
            options.setdefault("fast_vae", True)
            weights = WorldModel.from_pretrained(weights, **options)
        elif options:
            raise InputError(f"{list(options)} are no options of an environment whose model is already loaded")
        self.model = model = weights
        cameras = model.info.tiles or (model.info.cameras or [Camera("image", model.height, model.width)])[:1]
        self.info = info = dataclasses.replace(model.info, cameras=tuple(cameras))
        self.defaults = {"prompt": prompt, "num_inference_steps": num_inference_steps, "sampler": sampler}
        self.takes_episodes_prompt = info.caption is None and not prompt
        self.predict_every = predict_every or model.chunk_length
        self.reward_fn, self.success_fn = reward_fn, success_fn

        self.samples = self._list_episodes(str(dataset_name), max_samples) if dataset_name else []
        self.number, self.n_envs = 0, 1  # its place in a vector
        self.turn = 0  # through the samples
        lengths = [len(sample.robot["actions"].rows) for sample in self.samples]
        self._max_episode_steps = max_episode_steps or max(lengths, default=STEPS_WITHOUT_A_DATASET)
        self.task = self.task_description = prompt or info.caption or ""
        self.is_over = True
        self.last_start: dict = {}  # Without a dataset, a reset without options repeats it.
        self.result: tuple[float, bool, bool] | None = None  # the step's reward, is_fresh and is_success

        spec = model.action_spec
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round((info.fps or 16) * spec.frame_skip)}
        low, high = (spec.low, spec.high) if spec.low else (np.add(spec.mean, np.outer([-3, 3], spec.std)))
        self.action_space = Box(*np.array([low, high], np.float32))
        pixels: dict = {
            camera.short_name: Box(0, 255, (camera.height, camera.width, 3), np.uint8) for camera in cameras
        }
        self.observation_space = Dict({"pixels": Dict(pixels)})
        if info.states:
            self.observation_space["agent_pos"] = Box(-np.inf, np.inf, (info.states.size,))

    def _list_episodes(self, name: str, max_samples: int | None) -> list[Sample]:
        """The held-out ones come first."""
        options = plans.dataset_as_trained(name, self.info, with_extras=bool(self.info.trainer_flags))
        options = dataclasses.replace(options, max_samples=max_samples)
        listing = read_dataset(plans.with_cameras(options, self.info) if self.model.info.cameras else options)
        if not listing.samples:
            raise InputError(f"{name} has no episode to start from: {listing.skipped[:1]}")
        return sorted(listing.samples, key=lambda sample: not plans.is_held_out(sample.source, self.info))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        """`options` may name an "episode" of the dataset, give an "observation", and add `WorldModel.start`'s.

        In a vector, `options["each"]` is a list with each episode's own.
        """
        super().reset(seed=seed)
        start = dict(options or self.last_start)
        each = start.pop("each", [{}] * self.n_envs)
        if len(each) != self.n_envs:
            raise InputError(f'"each" has options for {len(each)} episodes, and there are {self.n_envs}')
        start |= each[self.number]
        info: dict = {"is_fresh": True, "is_success": False}
        if "observation" not in start:
            sample = self._choose_episode(start.pop("episode", None), seed)
            start = self._beginning_of(sample) | start
            info |= {"source": episode_id(sample.source), "is_held_out": plans.is_held_out(sample.source, self.info)}
        if not self.samples:
            self.last_start = copy.deepcopy(start)
        observation = start.pop("observation")
        if self.info.states and "agent_pos" not in observation:
            raise InputError("this model predicts from the last state: give the observation an agent_pos")
        pixels = observation["pixels"]
        frame = framed(pixels, self.info)
        if not isinstance(pixels, dict):
            pixels = {camera.short_name: tile_of(frame, camera, self.info) for camera in self.info.cameras or ()}
        self.pixels = {name.rpartition(".")[2]: as_array(picture).copy() for name, picture in pixels.items()}
        start = {"seed": self.np_random.integers(2**63), **self.defaults, **start}
        self.sampling = tuple(map(start.get, SAMPLING))
        episode = self.model.start(frame, state=observation["agent_pos"] if self.info.states else None, **start)
        self.rollout, (self.track,) = episode.rollout, episode.tracks
        self.task = self.task_description = start["prompt"] or self.info.caption or ""
        self.pending: list[torch.Tensor] = []  # the actions since the last whole chunk
        self.shown, self.paid = 0, 0.0  # that chunk's frames and reward so far
        self.steps, self.is_over, self.has_warned = 0, False, False
        self.frame, self.result = frame, None
        self.observation = self._observe(frame, self.track.state.numpy())
        return copy.deepcopy(self.observation), info

    def _choose_episode(self, name: str | int | None, seed: int | None) -> Sample:
        """A seed chooses among the held-out episodes. Resets without one take all in turn."""
        named = [sample for sample in self.samples if name is None or plans.is_named(sample.source, name)]
        if not named:
            which = "" if name is None else f" {name}"
            raise InputError(f"there is no episode{which} to start from: pass `dataset_name=`, or an observation")
        if name is not None:
            return named[0]
        place = self.turn % len(named)
        if seed is not None:
            choices = sum(plans.is_held_out(sample.source, self.info) for sample in named) or len(named)
            place = seed % choices
            # A vector's episodes continue from different places, even where their seeds chose the same one.
            self.turn = (seed - self.number) % choices + self.number
        self.turn += self.n_envs
        if self.takes_episodes_prompt:  # In fixed blocks, so that most resets find nothing new to encode.
            first = place - place % PROMPTS_AT_A_TIME
            self.model.prepare([sample.captions[0] for sample in named[first : first + PROMPTS_AT_A_TIME]])
        return named[place]

    def _beginning_of(self, sample: Sample) -> dict:
        """As the options of `reset`."""
        plan = plans.plan_from_sample(sample, self.info, most_frames=min(self.info.contexts, default=1) + 1)
        seconds = len(plan.history) / (self.info.fps or 16)
        pixels = {}
        for camera, (media, segment, *_) in zip(self.info.cameras or (), sample.cameras, strict=True):
            size: dict = self.info.framing_options | {"height": camera.height, "width": camera.width}
            clip = read_clip(media, num_frames=1, start_seconds=segment.start + seconds, **size)
            pixels[camera.short_name] = clip[0]
        start = plan.start
        start["observation"] = {"pixels": pixels, "agent_pos": start.pop("state")}
        if self.takes_episodes_prompt:
            start["prompt"] = plan.caption
        return start

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        if self.result is None:  # In a vector, all have stepped together.
            step_together([self], checked_actions(action, self.action_space)[None])
        assert self.result
        (reward, is_fresh, is_success), self.result = self.result, None
        is_cut = self.steps >= self._max_episode_steps
        self.is_over = is_success or is_cut
        info = {"is_fresh": is_fresh, "is_success": is_success}
        return copy.deepcopy(self.observation), reward, is_success, is_cut and not is_success, info

    def render(self) -> np.ndarray:
        """The latest frame, as the model has it."""
        return self.frame.copy()

    def take(self, action: torch.Tensor) -> bool:
        """Returns whether a prediction is due."""
        spec = self.model.action_spec
        if self.is_over:
            raise gym.error.ResetNeeded("no episode is running: call `reset` before `step`")
        self.is_over = True  # until the step is complete: an episode whose prediction failed cannot continue
        self.has_warned = self.has_warned or spec.warn_if_far(action, "the actions")
        self.pending.append(action)
        self.steps += 1
        waiting = len(self.pending) - self.shown * spec.frame_skip
        is_last = self.steps == self._max_episode_steps or len(self.pending) == self.model.chunk_length
        is_due = is_last or (waiting >= self.predict_every and not waiting % spec.frame_skip)
        self.result = None if is_due else (0.0, False, False)
        return is_due

    def show(self, frames: np.ndarray, outcomes: np.ndarray, after: Track) -> None:
        """Take a prediction of the chunk so far. A later one corrects the reward that an earlier one paid."""
        new = list(map(self._observe, frames[self.shown :], outcomes[self.shown :, :-1]))
        total = float(outcomes[:, -1].sum())
        reward = float(sum(map(self.reward_fn, new))) if self.reward_fn else total - self.paid
        if self.success_fn:
            is_success = any(map(self.success_fn, new))
        else:
            is_success = "success" in (self.info.reward_column or "") and outcomes[:, -1].max() > 0.5
        self.frame, self.observation, self.result = frames[-1], new[-1], (reward, True, bool(is_success))
        self.shown, self.paid = len(frames), total
        if len(self.pending) == self.model.chunk_length:
            self.track, self.pending, self.shown, self.paid = after, [], 0, 0.0

    def _observe(self, frame: np.ndarray, state: np.ndarray) -> Observation:
        pixels = {name: video[0] for name, video in by_camera(frame[None], self.pixels, self.info).items()}
        return {"pixels": pixels} | ({"agent_pos": state.copy()} if self.info.states else {})


def checked_actions(actions: np.ndarray, space: Box) -> torch.Tensor:
    """Before any episode has moved."""
    rows = torch.tensor(as_array(actions).astype(np.float32))
    if rows.shape != space.shape or not rows.isfinite().all():
        wanted = f"one action of {space.shape[-1]} numbers for each episode"
        raise InputError(f"a step takes {wanted}, finite and of the shape {space.shape}, not {rows}")
    return rows


def step_together(envs: Sequence[WorldEnv], actions: torch.Tensor) -> None:
    due = [env for env, action in zip(envs, actions, strict=True) if env.take(action)]
    for sampling in dict.fromkeys(env.sampling for env in due):
        _predict_together([env for env in due if env.sampling == sampling])


def _predict_together(due: list[WorldEnv]) -> None:
    """They are one batch, even if they are at different places in their chunks."""
    model = due[0].model
    taken = [model.action_spec.by_frame(torch.stack(env.pending)) for env in due]
    held = torch.arange(max(map(len, taken)))
    batch = torch.stack([each[held.clamp(max=len(each) - 1)] for each in taken])
    predicted = due[0].rollout.advance([env.track for env in due], model.action_spec.normalize(batch))
    model.guardrail.check_batch(predicted.frames)
    for env, own, frames, outcomes, after in zip(due, taken, *predicted, strict=True):
        env.show(frames[: len(own)], outcomes[: len(own)], after)


class WorldVectorEnv(gym.vector.SyncVectorEnv):
    envs: list[WorldEnv]  # type: ignore[assignment]
    action_space: Box

    def step(self, actions: np.ndarray) -> tuple:
        playing = [not env.is_over for env in self.envs]  # The others are reset.
        step_together(list(compress(self.envs, playing)), checked_actions(actions, self.action_space)[playing])
        return super().step(actions)


def make_env(
    weights: str | Path | WorldModel, dataset_name: str | Path | None = None, n_envs: int = 1, **options: Any
) -> WorldVectorEnv:
    """A vector of `WorldEnv`, which has the `options`. They share one model, and are predicted in one batch."""
    if n_envs < 1:
        raise InputError("n_envs must be 1 or more")
    first = WorldEnv(weights, dataset_name, **options)

    def make_one(number: int) -> WorldEnv:
        env = copy.copy(first)
        env.turn = env.number = number
        env.n_envs = n_envs
        return env

    return WorldVectorEnv([partial(make_one, number) for number in range(n_envs)])
