"""A world model as a Gymnasium environment, with LeRobot's observations."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from cosmos25 import register_env
from cosmos25.errors import InputError
from cosmos25.generation.cameras import (
    Frame,
    as_array,
    as_image,
    cameras_of,
    known_cameras,
    tile_of,
    to_cameras,
    to_model_frame,
)
from cosmos25.generation.episode import Episode, Update
from cosmos25.generation.schedulers import WORLD_MODEL_STEPS
from cosmos25.generation.starts import Starts
from cosmos25.generation.texts import PROMPTS_AT_A_TIME
from cosmos25.generation.world_model import WorldModel
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.model.encoders import release_memory

logger = logging.getLogger(__name__)
BARE_CAMERA = "observation.image"  # LeRobot gives this name to pixels that are one array.
Observation = dict[str, dict[str, np.ndarray] | np.ndarray]  # "pixels" by camera, and "agent_pos" if there is a state
STEPS_WITHOUT_A_DATASET = 300
ACTION_RANGE = 3  # standard deviations, for weights that do not record the range of their actions
SUCCESS_THRESHOLD = 0.5
register_env()


class StepResult(NamedTuple):
    reward: float = 0.0
    is_fresh: bool = False
    is_success: bool = False


class WorldEnv(gym.Env):
    """It takes one action a step, and predicts what follows it. `options` are `WorldModel`'s.

    With `predict_every`, only the last `n_obs_steps` of so many steps are sure to be fresh. In between, the observation
    stays as it was, and rewards come with the next prediction.
    """

    action_space: spaces.Box

    def __init__(
        self,
        weights: str | Path | WorldModel,
        dataset_name: str | Path | None = None,
        *,
        num_inference_steps: int = WORLD_MODEL_STEPS,
        sampler: str | None = None,
        predict_every: int = 1,
        n_obs_steps: int = 1,
        max_episode_steps: int | None = None,
        reward_fn: Callable[[Observation], float] | None = None,
        success_fn: Callable[[Observation], bool] | float | None = None,
        success_threshold: float | None = None,
        prompt: str | None = None,
        max_samples: int | None = None,
        render_mode: str | None = "rgb_array",
        **options: object,
    ) -> None:
        named = {name: value for name, value in locals().items() if name not in ("self", "options")}
        self._arguments: dict = named | options
        _check_count(predict_every, "predict_every")
        _check_count(n_obs_steps, "n_obs_steps")
        _check_count(max_episode_steps, "max_episode_steps")
        self.model = _open_model(weights, options)
        self.predict_every = predict_every or 1
        self.n_obs_steps = n_obs_steps
        self.reward_fn = reward_fn
        self.success_fn = success_fn if callable(success_fn) else None
        self._success_threshold = self._choose_threshold(
            success_fn if isinstance(success_fn, Real) else success_threshold
        )
        self._start_defaults = {"prompt": prompt, "num_inference_steps": num_inference_steps, "sampler": sampler}

        # Of cameras that share no frame, the environment shows the first.
        info = self.model.info
        self._cameras = info.tiles or known_cameras(info)[:1]
        self._info = replace(info, cameras=self._cameras)
        self._has_bare_camera = [camera.name for camera in self._cameras] == [BARE_CAMERA]
        self._takes_episodes_prompt = info.caption is None and not prompt
        self._starts = Starts()
        if dataset_name:
            self._starts = Starts.of_dataset(str(dataset_name), self._info if info.cameras else info, max_samples)
        self._last_options: dict = {}  # Without a dataset, a reset without options repeats them.

        self._checks_units = self.model.checks_units
        self.new_frames: list[np.ndarray] = []  # the whole ones of the last step, as the model has them
        self._is_running = False
        self._result: StepResult | None = None  # of a step that has been taken, until `step` returns it

        # LeRobot reads these three.
        lengths = [recording.num_actions for recording in self._starts.recordings[: self._starts.count]]
        self._max_episode_steps = max_episode_steps or max(lengths, default=STEPS_WITHOUT_A_DATASET)
        self.task = self.task_description = prompt or info.caption or ""

        render_fps = round((info.fps or DEFAULT_FPS) * self.model.action_spec.frame_skip)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": render_fps}
        self.render_mode = render_mode
        self.action_space = self._make_action_space()
        self.observation_space = self._make_observation_space()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        """`options` may name an "episode" of the dataset, give an "observation", and add `WorldModel.start`'s.

        In a vector, `options["each"]` is a list with each episode's own.
        """
        super().reset(seed=seed)
        options = {name: value for name, value in (options or {}).items() if not name.startswith("lerobot_")}
        options = self._own_options(options or self._last_options)
        info = self._describe(StepResult(is_fresh=True))
        if "observation" not in options:
            index = self._starts.choose(options.pop("episode", None), seed)
            options = self._options_of_recording(index) | options
            episode_id = self._starts.recordings[index].id
            info["source"] = episode_id.name
            info["is_held_out"] = episode_id.is_held_out(self._info)  # None if it is unknown
            info["num_starts"] = self._starts.count
        if not self._starts.recordings:
            self._last_options = copy.deepcopy(options)
        observation = options.pop("observation")
        self._begin(observation, {"seed": self.np_random.integers(2**63), **self._start_defaults, **options})
        return copy.deepcopy(self._observation), info

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        if self._result is None:  # In a vector, all have stepped together already.
            self.step_together([self], _checked_actions(action, self.action_space)[None])
        result = self._result
        assert result is not None
        self._result = None
        is_truncated = self._num_steps >= self._step_limit and not result.is_success
        self._is_running = not (result.is_success or is_truncated)
        return copy.deepcopy(self._observation), result.reward, result.is_success, is_truncated, self._describe(result)

    def close(self) -> None:
        """The model is freed once nothing else holds it."""
        self._is_running = False
        for name in ("model", "_episode", "_arguments"):
            vars(self).pop(name, None)
        release_memory()

    def __reduce__(self) -> tuple:
        """It is pickled as the call that made it, and so needs a `reset` afterwards."""
        return partial(WorldEnv, **self._arguments), ()

    @property
    def tells_success(self) -> bool:
        return bool(self.success_fn or self._info.successes) or self._success_threshold is not None

    @property
    def max_episode_steps(self) -> int:
        return self._max_episode_steps

    @max_episode_steps.setter
    def max_episode_steps(self, steps: int) -> None:
        self._max_episode_steps = steps

    @property
    def starts(self) -> Starts:
        return self._starts

    def render(self) -> np.ndarray:
        """The latest frame, as the model has it."""
        return self._frame.copy()

    @property
    def is_running(self) -> bool:
        return self._is_running

    def for_vector(self, env_index: int, num_envs: int) -> "WorldEnv":
        """A copy that shares the model and the dataset."""
        env = object.__new__(type(self))
        vars(env).update(vars(self))
        env._starts = replace(self._starts, env_index=env_index, num_envs=num_envs)
        return env

    @staticmethod
    def step_together(envs: Sequence["WorldEnv"], actions: np.ndarray) -> None:
        """Take an action in each, and predict those that are due in one batch. `step` then returns the results."""
        if any(env._checks_units for env in envs):
            envs[0].model.action_spec.check_units(torch.tensor(actions), "the actions")
        for env, action in zip(envs, actions, strict=True):
            env._checks_units = False  # Units do not change on the way, but a later action may be extreme.
            env._queue(action)
        due = [env for env in envs if env._is_prediction_due()]
        first_actions = [env._num_steps - env._episode.num_queued for env in due]
        updates = Episode.step_together([env._episode for env in due]) if due else []
        results = {
            env: env._apply(update, first) for env, update, first in zip(due, updates, first_actions, strict=True)
        }
        for env in envs:
            env._result = results.get(env, StepResult())

    def _choose_threshold(self, threshold: object) -> float | None:
        """On a step's reward. A reward that is itself a flag of success has one by default."""
        info = self.model.info
        if threshold is None:
            is_flag = "success" in (info.reward_column or "") and not info.successes
            return SUCCESS_THRESHOLD / self.model.action_spec.frame_skip if is_flag else None
        if not isinstance(threshold, Real) or not (info.rewards or self.reward_fn):
            raise InputError("success_threshold is a number, and needs a model with a reward or a reward_fn")
        frame_skip = self.model.action_spec.frame_skip
        highest = info.rewards.high[0] if info.rewards and info.rewards.high and not self.reward_fn else math.inf
        if highest / frame_skip < float(threshold) <= highest:
            raise InputError(
                f"no step reaches a success_threshold of {threshold}, since {frame_skip} steps share each frame's"
                f" reward: for a reward that is paid once, pass {float(threshold) / frame_skip:.3g}"
            )
        return float(threshold)

    def _describe(self, result: StepResult) -> dict[str, object]:
        info: dict[str, object] = {"is_fresh": result.is_fresh}
        if self.tells_success:
            info["is_success"] = result.is_success
        return info

    def _make_action_space(self) -> spaces.Box:
        spec = self.model.action_spec
        low = spec.low or np.subtract(spec.mean, np.multiply(ACTION_RANGE, spec.std))
        high = spec.high or np.add(spec.mean, np.multiply(ACTION_RANGE, spec.std))
        return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))

    def _make_observation_space(self) -> spaces.Dict:
        pixels: dict[str, spaces.Space] = {
            camera.short_name: spaces.Box(0, 255, (camera.height, camera.width, 3), np.uint8)
            for camera in self._cameras
        }
        space = spaces.Dict({"pixels": pixels["image"] if self._has_bare_camera else spaces.Dict(pixels)})
        if self._info.states:
            space["agent_pos"] = spaces.Box(-np.inf, np.inf, (self._info.states.size,))
        return space

    def _own_options(self, options: dict) -> dict:
        shared = dict(options)
        num_envs = self._starts.num_envs
        each = shared.pop("each", [{}] * num_envs)
        if len(each) != num_envs:
            raise InputError(f'"each" has options for {len(each)} episodes, and there are {num_envs}')
        return shared | each[self._starts.env_index]

    def _options_of_recording(self, index: int) -> dict:
        recordings = self._starts.recordings
        recording = recordings[index]
        start = recording.start(self._info, self._cameras)
        options = {
            "observation": {"pixels": start.pictures, "agent_pos": start.state},
            "history": start.history,
            "extra": recording.extras(self._info),
        }
        if self._takes_episodes_prompt:
            options["prompt"] = recording.caption
            first = index - index % PROMPTS_AT_A_TIME  # In fixed blocks, so that most resets find nothing to encode.
            captions = [each.caption for each in recordings[first : first + PROMPTS_AT_A_TIME]]
            self.model.prepare([caption for caption in captions if caption is not None])
        return options

    def _begin(self, observation: Mapping, start_options: dict) -> None:
        if not isinstance(observation, Mapping) or "pixels" not in observation:
            raise InputError('an observation is a dict with "pixels"')
        if self._info.states and "agent_pos" not in observation:
            raise InputError("this model predicts from the last state: give the observation an agent_pos")
        frame = to_model_frame(observation["pixels"], self._info)
        state = observation["agent_pos"] if self._info.states else None
        if unknown := start_options.keys() - inspect.signature(self.model.start).parameters.keys():
            raise InputError(
                f"reset has no option {min(unknown)!r}: give an episode, an observation, or those of start"
            )
        self._episode = self.model.start(frame, state=state, **start_options)

        self.task = self.task_description = start_options["prompt"] or self._info.caption or ""
        self._first_pictures = self._pictures_by_camera(observation["pixels"], frame)
        self._frame = frame
        self._observation = self._observe(frame, state)
        self._num_steps = 0
        self._num_paid = 0  # the steps whose reward has been given
        self._state = as_array(state, "agent_pos", np.float32).flatten()  # at the last whole frame
        frames_left = self._episode.frames_left
        self._step_limit = min(self._max_episode_steps, frames_left * self.model.action_spec.frame_skip)
        self._result = None
        self._is_running = True

    def _pictures_by_camera(self, pixels: Frame, frame: np.ndarray) -> dict[str, np.ndarray]:
        if isinstance(pixels, Mapping):
            cameras = cameras_of(pixels, self._info)
            return {cameras[name].short_name: as_array(picture, "pixels").copy() for name, picture in pixels.items()}
        if self._has_bare_camera:
            return {"image": np.array(as_image(pixels))}
        return {camera.short_name: tile_of(frame, camera, self._info).copy() for camera in self._cameras}

    def _queue(self, action: np.ndarray) -> None:
        if not self._is_running:
            raise gym.error.ResetNeeded("no episode is running: call `reset` before `step`")
        self._is_running = False  # until the step is complete, since an episode whose prediction failed cannot continue
        self.new_frames = []
        self._episode.queue(action[None])
        self._num_steps += 1

    def _is_prediction_due(self) -> bool:
        episode = self._episode
        if self._num_steps == self._step_limit or episode.actions_in_chunk == self.model.chunk_length:
            return True
        steps_until_a_look = -self._num_steps % self.predict_every
        return steps_until_a_look < self.n_obs_steps

    def _apply(self, update: Update, first_action: int) -> StepResult:
        """Frame by frame, up to the first success. A frame of several actions shares its reward among them."""
        frame_skip = self.model.action_spec.frame_skip
        new = update.new[0]
        reward = 0.0
        for number, frame in enumerate(new.frames):
            start = first_action + number * frame_skip
            end = min(start + frame_skip, self._num_steps)
            state = new.states[number]
            if end == start + frame_skip:
                self._state = state
            elif self._info.states:
                state = self._state + (state - self._state) * (end - start) / frame_skip
            if end <= self._num_paid:  # A preview that ended inside a frame has shown it.
                continue
            if end == start + frame_skip:
                self.new_frames.append(frame)
            self._frame = frame
            self._observation = self._observe(frame, state)

            of_frame = self.reward_fn(self._observation) if self.reward_fn else new.rewards[number]
            is_success = self._is_success(of_frame if self.reward_fn else of_frame / frame_skip, new.successes[number])
            if is_success:  # No later step is left to earn the rest of the frame's reward.
                end = start + frame_skip
            reward += float(of_frame) * (end - self._num_paid) / frame_skip
            self._num_paid = end
            if is_success:
                return StepResult(reward, is_fresh=True, is_success=True)
        return StepResult(reward, is_fresh=True)

    def _is_success(self, reward: float, is_predicted: bool) -> bool:
        if self.success_fn:
            return bool(self.success_fn(self._observation))
        return bool(is_predicted if self._success_threshold is None else reward >= self._success_threshold)

    def _observe(self, frame: np.ndarray, state: np.ndarray | None) -> Observation:
        videos = to_cameras(frame[None], self._first_pictures, self._info)
        pictures = {name: video[0] for name, video in videos.items()}
        observation: Observation = {"pixels": pictures["image"] if self._has_bare_camera else pictures}
        if self._info.states:
            observation["agent_pos"] = as_array(state, "agent_pos", np.float32).flatten()
        return observation


class WorldVectorEnv(gym.vector.SyncVectorEnv):
    envs: list[WorldEnv]  # type: ignore[assignment]
    action_space: spaces.Box

    def step(self, actions: np.ndarray) -> tuple:
        checked = _checked_actions(actions, self.action_space)
        running = [index for index, env in enumerate(self.envs) if env.is_running]  # The others are reset.
        WorldEnv.step_together([self.envs[index] for index in running], checked[running])
        return super().step(actions)

    def close_extras(self, **options: object) -> None:
        self.env_fns = []  # They hold the model too.
        super().close_extras(**options)

    def __reduce__(self) -> tuple:
        return partial(make_env, n_envs=self.num_envs, **self.envs[0]._arguments), ()


def make_env(
    weights: str | Path | WorldModel, dataset_name: str | Path | None = None, n_envs: int = 1, **options: object
) -> WorldVectorEnv:
    """A vector of `WorldEnv`, which has the `options`. They share one model, and are predicted in one batch."""
    _check_count(n_envs, "n_envs")
    env = WorldEnv(weights, dataset_name, **options)  # type: ignore[arg-type]
    if not env.tells_success and (env.model.info.rewards or env.reward_fn):
        logger.warning(
            "Nothing tells success here, so `info` has no is_success, and a success rate of 0 means nothing. Pass"
            " success_threshold=, or train with --success_column"
        )
    return WorldVectorEnv([partial(env.for_vector, index, n_envs) for index in range(n_envs)])


def make_vector(weights: str | Path | WorldModel, num_envs: int = 1, **options: object) -> WorldVectorEnv:
    """For `gymnasium.make_vec`."""
    return make_env(weights, n_envs=num_envs, **options)  # type: ignore[arg-type]


def _open_model(weights: str | Path | WorldModel, options: dict) -> WorldModel:
    if not isinstance(weights, WorldModel):
        options.setdefault("fast_vae", True)
        return WorldModel.from_pretrained(weights, **options)
    if options:
        raise InputError(f"{list(options)} are no options of an environment whose model is already loaded")
    return weights


def _check_count(count: int | None, argument: str) -> None:
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise InputError(f"{argument} must be a whole number from 1 up, not {count!r}")


def _checked_actions(actions: np.ndarray, space: spaces.Box) -> np.ndarray:
    """Before any episode has moved."""
    rows = as_array(actions, "an action", np.float32)
    if rows.shape != space.shape or not np.isfinite(rows).all():
        raise InputError(
            f"a step takes one action of {space.shape[-1]} numbers for each episode, finite and of the shape"
            f" {space.shape}, not {rows}"
        )
    return rows
