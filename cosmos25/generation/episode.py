"""A rollout in progress, for a policy that chooses its next actions from what it sees."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.generation.cameras import Frame, FrameArrays, Frames, as_array, as_batch, to_cameras, to_model_frame
from cosmos25.generation.guardrail import Guardrail
from cosmos25.generation.prediction import Prediction
from cosmos25.generation.rollout_state import RolloutState, fit_context
from cosmos25.generation.sampler import Sampler, SamplingOptions
from cosmos25.model.actions import by_name, hold_last


class Outcomes(NamedTuple):
    """In the dataset's units, for each frame. What the model does not predict is None."""

    states: np.ndarray | None
    rewards: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Position:
    """How far an episode has come. A step replaces it whole, so one that fails leaves the episode where it was."""

    rollouts: list[RolloutState]  # of each video, after its last whole chunk
    actions: Tensor  # raw [batch, n, size]: those taken since
    num_previewed: int  # the frames that have been predicted since
    frames: np.ndarray  # [batch, height, width, 3]: the latest
    robot_states: Tensor  # [batch, size], at those frames

    @classmethod
    def at(cls, rollouts: list[RolloutState], actions: Tensor) -> "Position":
        frames = np.stack([rollout.frames[-1] for rollout in rollouts])
        robot_states = torch.stack([rollout.robot_state for rollout in rollouts])
        return cls(rollouts, actions, 0, frames, robot_states)

    def with_actions(self, actions: Tensor) -> "Position":
        """A single video becomes a batch, if the actions are one."""
        copies = len(actions) // len(self.rollouts)
        return replace(
            self,
            rollouts=self.rollouts * copies,
            actions=torch.cat([self.actions.repeat(copies, 1, 1), actions], dim=1),
            frames=self.frames.repeat(copies, axis=0) if copies > 1 else self.frames,
            robot_states=self.robot_states.repeat(copies, 1),
        )

    def no_prediction(self) -> Prediction:
        return Prediction.empty(len(self.rollouts), self.frames.shape[1:], self.robot_states.shape[1])


class Update(NamedTuple):
    """What one prediction brought an episode."""

    new: Prediction
    position: Position  # after it


class Episode:
    """However its actions are cut into steps, each whole chunk ends on the same frame."""

    _position: Position

    def __init__(
        self,
        sampler: Sampler,
        options: SamplingOptions,
        guardrail: Guardrail,
        info: TrainingInfo,
        rollouts: list[RolloutState],
        frames: list[Frame],
        is_batch: bool,
        checks_units: bool,
    ) -> None:
        """`frames` are those that the rollouts are at, in the form in which results are to be given."""
        assert info.actions
        self._sampler = sampler
        self._options = options
        self._guardrail = guardrail
        self._info = info
        self._spec = info.actions
        self._is_batch = is_batch
        self._checks_units = checks_units
        self._has_warned = False
        self._restart(Position.at(rollouts, torch.zeros(len(rollouts), 0, self._spec.size)), frames)
        self._last_step = self._position.no_prediction()

    @property
    def observation(self) -> FrameArrays:
        """The latest frames. Assign others, such as the real robot's, to predict from those, without a history."""
        return self._observation

    @observation.setter
    def observation(self, frames: Frames) -> None:
        position = self._position
        batch = as_batch(frames, self._is_batch)
        if len(batch) != len(position.rollouts):
            raise InputError(f"this episode is a batch of {len(position.rollouts)}, and not of {len(batch)}")
        rollouts = []
        for rollout, frame, robot_state in zip(position.rollouts, batch, position.robot_states, strict=True):
            context = fit_context(to_model_frame(frame, self._info)[None], self._options.contexts)
            length = rollout.length + position.num_previewed
            rollouts.append(replace(rollout, frames=context, length=length, robot_state=robot_state))
        unused_actions = position.actions[:, position.num_previewed * self._spec.frame_skip :]
        self._restart(Position.at(rollouts, unused_actions), batch)

    @property
    def states(self) -> np.ndarray | None:
        """[batch, frames, size], for the frames of the last step."""
        return self._outcomes(self._last_step, self._is_batch).states

    @property
    def rewards(self) -> np.ndarray | None:
        """[batch, frames]: what the actions that led to each frame earned."""
        return self._outcomes(self._last_step, self._is_batch).rewards

    @property
    def successes(self) -> np.ndarray | None:
        """bool [batch, frames], for a model that was trained with a success column."""
        if not self._info.successes:
            return None
        return self._last_step.successes if self._is_batch else self._last_step.successes[0]

    def step(self, actions: ArrayLike) -> FrameArrays:
        """The frames that these actions complete, which may be none. The last becomes the `observation`."""
        return self._show(self._advance(actions)[:, 1:])

    def play(self, actions: ArrayLike, *, to_the_end: bool = False) -> FrameArrays:
        """As `step`, with the frame that it starts from in front. `to_the_end` holds an action to fill a frame."""
        return self._show(self._advance(actions, to_the_end))

    def fork(self) -> "Episode":
        """An episode that continues from here by itself, with the same model and the same noise."""
        fork = copy.copy(self)
        fork._observation = copy.deepcopy(self._observation)
        return fork

    def score(self, plans: ArrayLike) -> Outcomes:
        """The states and rewards that these actions would bring. The episode stays, and no last chunk is decoded."""
        if not (self._info.states or self._info.rewards):
            raise InputError("this model predicts only frames: train it with --state_column or --reward_column")
        actions, is_batch = self._check_actions(plans)
        (update,) = self._predict([self._position.with_actions(actions)], decode_last=False)
        return self._outcomes(update.new, is_batch)

    # For an environment, which takes one action at a time, and predicts many episodes at once.

    def queue(self, actions: ArrayLike) -> None:
        """Take actions, and leave their prediction to `step_together`. The caller checks their units."""
        checked, _ = self._check_actions(actions, checks_units=False)
        self._position = self._position.with_actions(checked)

    @property
    def num_queued(self) -> int:
        """The actions whose frames have not been predicted."""
        return self.actions_in_chunk - self._position.num_previewed * self._spec.frame_skip

    @property
    def actions_in_chunk(self) -> int:
        """The actions since the last whole chunk."""
        return self._position.actions.shape[1]

    @property
    def frames_left(self) -> float:
        """Until an aligned video or array ends."""
        rollout = self._position.rollouts[0]
        return min((len(rows) - rollout.length for rows in rollout.extras.aligned.values()), default=math.inf)

    @staticmethod
    def step_together(episodes: Sequence["Episode"]) -> list[Update]:
        """Predict all that episodes of one model have queued.

        The last action is held to fill a frame, which is then only a preview: its episode stays before it.

        Those that sample alike are one batch, even if they are at different places in their chunks.
        """
        batches = defaultdict(list)
        for episode in episodes:
            batches[episode._options].append(episode)
        updates: dict[Episode, Update] = {}
        for batch in batches.values():
            positions = [episode._with_whole_frames(episode._position) for episode in batch]
            updates.update(zip(batch, batch[0]._predict(positions), strict=True))

        videos = [video for update in updates.values() for video in update.new.frames]
        episodes[0]._guardrail.check_in_place(videos)
        for episode, update in updates.items():
            if episode.num_queued % episode._spec.frame_skip == 0:
                episode._move_on(update)
                episode._observe(update.new.frames[:, -1])
        return [updates[episode] for episode in episodes]

    def _restart(self, position: Position, frames: list[Frame]) -> None:
        self._position = position
        self._given_frames = copy.deepcopy(frames)
        self._observe(position.frames)

    def _check_actions(
        self, actions: ArrayLike, is_whole_plan: bool = False, checks_units: bool = True
    ) -> tuple[Tensor, bool]:
        """Raw [batch, n, size], and whether they came as a batch."""
        names = [name for name in getattr(actions, "columns", ()) if isinstance(name, str)]  # of a DataFrame
        rows = by_name(as_array(actions, "actions", np.float32), names, self._spec.names, "the table of actions")
        batch_size = len(self._position.rollouts)
        batch_shape = [batch_size] if self._is_batch else []
        is_many_plans = rows.ndim == 3 and batch_size == 1 and len(rows) > 0  # One start goes with any number.
        if rows.ndim < 2 or not (is_many_plans or list(rows.shape[:-2]) == batch_shape):
            raise InputError(f"the actions are {list(rows.shape)}, and must be {[*batch_shape, 'n', 'size']}")
        is_batch = rows.ndim == 3
        checked = self._spec.rows(rows.copy() if is_batch else rows[None].copy())
        if checks_units and self._checks_units and checked.numel():
            self._spec.check_units(checked, "the actions", is_whole=is_whole_plan)
            self._checks_units = False  # Units do not change on the way, but a later action may be extreme.
        self._has_warned = self._has_warned or self._spec.warn_if_far(checked, "the actions")
        return checked, is_batch

    def _with_whole_frames(self, position: Position) -> Position:
        return replace(position, actions=self._spec.rows(self._spec.by_frame(position.actions)))

    def _advance(self, actions: ArrayLike, to_the_end: bool = False) -> np.ndarray:
        """Returns the frame that each video was at, and its new ones."""
        checked, is_batch = self._check_actions(actions, is_whole_plan=to_the_end)
        position = self._position.with_actions(checked)
        (update,) = self._predict([self._with_whole_frames(position) if to_the_end else position])
        self._is_batch = is_batch
        self._given_frames = self._given_frames * (len(checked) // len(self._given_frames))
        self._move_on(update)
        return np.concatenate([position.frames[:, None], update.new.frames], axis=1)

    def _move_on(self, update: Update) -> None:
        self._position = update.position
        self._last_step = update.new.without_frames()

    def _predict(self, positions: list[Position], *, decode_last: bool = True) -> list[Update]:
        """The frames that each position's actions complete, in one batch."""
        spec = self._spec
        counts = [position.actions.shape[1] // spec.frame_skip for position in positions]
        if counts == [position.num_previewed for position in positions]:
            return [Update(position.no_prediction(), position) for position in positions]

        actions = []
        for position, count in zip(positions, counts, strict=True):
            by_frame = spec.by_frame(position.actions)[:, :count]
            actions.append(hold_last(spec.normalize(by_frame), max(counts)))
        rollouts = [rollout for position in positions for rollout in position.rollouts]
        predictions = []
        rollouts_by_chunk = [rollouts]
        chunks = self._sampler.chunks(rollouts, self._options, max(counts), torch.cat(actions), decode_last=decode_last)
        for chunk in chunks:
            predictions.append(chunk.prediction)
            rollouts_by_chunk.append(chunk.rollouts)
        prediction = Prediction.concatenate(predictions)

        updates = []
        first_row = 0
        for position, count in zip(positions, counts, strict=True):
            rows = slice(first_row, first_row + len(position.rollouts))
            first_row = rows.stop
            new = prediction[rows, position.num_previewed : count]
            if decode_last:
                num_chunks, num_previewed = divmod(count, self._options.chunk_frames)
                position = Position(
                    rollouts=rollouts_by_chunk[num_chunks][rows],
                    actions=position.actions[:, (count - num_previewed) * spec.frame_skip :],
                    num_previewed=num_previewed,
                    frames=new.frames[:, -1].copy(),
                    robot_states=torch.tensor(new.states[:, -1]),
                )
            updates.append(Update(new, position))
        return updates

    def _outcomes(self, prediction: Prediction, is_batch: bool) -> Outcomes:
        if np.isnan(prediction.states).any() or np.isnan(prediction.rewards).any():
            raise InputError("this model predicts from the last state: pass `state=` to `start`, or --state")
        if not is_batch:
            prediction = prediction[0]
        states = prediction.states if self._info.states else None
        rewards = prediction.rewards if self._info.rewards else None
        return Outcomes(states, rewards)

    def _show(self, videos: np.ndarray) -> FrameArrays:
        if videos.shape[1]:
            self._guardrail.check_in_place(videos)
            self._observe(videos[:, -1])
        return self._as_given(videos, slice(None))

    def _observe(self, frames: np.ndarray) -> None:
        self._observation = self._as_given(frames[:, None].copy(), 0)

    def _as_given(self, videos: np.ndarray, frames: int | slice) -> FrameArrays:
        """These frames of [batch, frames, height, width, 3], in the form in which the first ones came."""
        rows = slice(None) if self._is_batch else 0
        named = [frame for frame in self._given_frames if isinstance(frame, Mapping)]
        if len(named) < len(videos):
            return videos[rows, frames]
        parts = [to_cameras(video, first, self._info) for video, first in zip(videos, named, strict=True)]
        return {name: np.stack([part[name] for part in parts])[rows, frames] for name in parts[0]}
