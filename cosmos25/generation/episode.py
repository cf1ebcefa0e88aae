"""A rollout in progress, for a policy that chooses its next actions from what it sees."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.generation.cameras import Views, as_array, by_camera, framed, unstack
from cosmos25.generation.guardrail import Guardrail
from cosmos25.generation.rollout import Rollout, Track, fit_context
from cosmos25.model.actions import by_name


class Outcomes(NamedTuple):
    """In the dataset's units, for each frame. What the model does not predict is None."""

    states: np.ndarray | None
    rewards: np.ndarray | None


class Episode:
    """However its actions are cut into steps, each whole chunk ends on the same frame."""

    def __init__(
        self,
        rollout: Rollout,
        tracks: list[Track],
        views: list[Views],
        is_batch: bool,
        info: TrainingInfo,
        guardrail: Guardrail,
    ) -> None:
        assert info.actions
        self.rollout, self._info, self._spec, self._guardrail = rollout, info, info.actions, guardrail
        self._is_batch = is_batch
        self._pending = torch.zeros(len(tracks), 0, self._spec.size)  # the actions since the last whole chunk
        self._outcomes = rollout.advance(tracks, self._pending).outcomes  # of the last step
        self._state = torch.stack([track.state for track in tracks])  # at the latest frame
        self._has_warned = False
        self._stand_at(tracks, views)

    def _stand_at(self, tracks: list[Track], views: list[Views]) -> None:
        self.tracks, self._views = tracks, copy.deepcopy(views)
        self._latest = np.stack([track.frames[-1] for track in tracks])
        self._observation = self._as_given(self._latest[:, None].copy(), 0)

    @property
    def observation(self) -> Views:
        """The latest frames. Assign others, such as the real robot's, to predict from those, without a history."""
        return self._observation

    @observation.setter
    def observation(self, frames: Views) -> None:
        views = unstack(frames) if self._is_batch else [frames]
        if len(views) != len(self.tracks):
            raise InputError(f"this episode is a batch of {len(self.tracks)}, and not of {len(views)}")
        previewed = self._pending.shape[1] // self._spec.frame_skip
        tracks = []
        for track, view, state in zip(self.tracks, views, self._state, strict=True):
            context = fit_context(framed(view, self._info)[None], self.rollout.contexts)
            tracks.append(dataclasses.replace(track, frames=context, length=track.length + previewed, state=state))
        self._pending = self._pending[:, previewed * self._spec.frame_skip :]
        self._stand_at(tracks, views)

    @property
    def states(self) -> np.ndarray | None:
        """[batch, frames, size], for the frames of the last step."""
        return self._split(self._outcomes).states

    @property
    def rewards(self) -> np.ndarray | None:
        """[batch, frames]: what the actions that led to each frame earned."""
        return self._split(self._outcomes).rewards

    def step(self, actions: ArrayLike) -> Views:
        """The frames that these actions complete, which may be none. The last becomes the `observation`."""
        return self._show(self._advance(self._rows(actions))[:, 1:])

    def play(self, actions: ArrayLike, *, to_the_end: bool = False) -> Views:
        """As `step`, with the frame that it starts from in front. `to_the_end` holds an action to fill a frame."""
        rows = self._rows(actions)
        return self._show(self._advance(self._spec.rows(self._spec.by_frame(rows)) if to_the_end else rows))

    def fork(self) -> "Episode":
        """An episode that continues from here by itself, with the same model and the same noise."""
        fork = copy.copy(self)
        fork._observation = copy.deepcopy(self._observation)
        return fork

    def score(self, plans: ArrayLike) -> Outcomes:
        """The states and rewards that these actions would bring. The episode stays, and no last chunk is decoded."""
        if not (self._info.states or self._info.rewards):
            raise InputError("this model predicts only frames: train it with --state_column or --reward_column")
        fork = self.fork()
        fork._advance(fork._rows(plans), with_frames=False)
        return fork._split(fork._outcomes)

    def _rows(self, actions: ArrayLike) -> Tensor:
        names = [name for name in getattr(actions, "columns", ()) if isinstance(name, str)]  # of a DataFrame
        rows = by_name(as_array(actions).astype(np.float32), names, self._spec.names, "the table of actions")
        is_many_plans = rows.ndim == 3 and len(self.tracks) == 1  # One start goes with any number.
        expected = [len(self.tracks)] if self._is_batch else []
        if rows.ndim < 2 or not (is_many_plans or list(rows.shape[:-2]) == expected):
            raise InputError(f"the actions are {list(rows.shape)}, and must be {[*expected, 'n', 'size']}")
        raw = self._spec.rows(rows if rows.ndim == 3 else rows[None])
        if is_many_plans:
            count, self._is_batch = len(raw), True
            self.tracks, self._views = self.tracks * count, self._views * count
            self._pending, self._state = self._pending.expand(count, -1, -1), self._state.expand(count, -1)
            self._latest = self._latest.repeat(count, 0)
        self._has_warned = self._has_warned or self._spec.warn_if_far(raw, "the actions")
        return raw

    def _advance(self, rows: Tensor, *, with_frames: bool = True) -> np.ndarray:
        """The latest frame, and the new ones."""
        skip = self._spec.frame_skip
        previewed = self._pending.shape[1] // skip
        pending = torch.cat([self._pending, rows], dim=1)
        complete = pending.shape[1] // skip
        actions = self._spec.by_frame(pending[:, : complete * skip if complete > previewed else 0])
        predicted = self.rollout.advance(self.tracks, self._spec.normalize(actions), with_frames=with_frames)
        self._pending = pending[:, (predicted.tracks[0].length - self.tracks[0].length) * skip :]
        self.tracks, self._outcomes = predicted.tracks, predicted.outcomes[:, previewed:]
        if complete > previewed:
            self._state = torch.tensor(self._outcomes[:, -1, :-1])
        videos = np.concatenate([self._latest[:, None], predicted.frames[:, previewed:]], axis=1)
        self._latest = videos[:, -1].copy()
        return videos

    def _split(self, outcomes: np.ndarray) -> Outcomes:
        if np.isnan(outcomes).any():
            raise InputError("this model predicts from the last state: pass `state=` to `start`, or --state")
        outcomes = outcomes if self._is_batch else outcomes[0]
        return Outcomes(
            outcomes[..., :-1] if self._info.states else None, outcomes[..., -1] if self._info.rewards else None
        )

    def _show(self, videos: np.ndarray) -> Views:
        if videos.shape[1]:
            self._guardrail.check_batch(videos)
            self._observation = self._as_given(videos[:, -1:].copy(), 0)
        return self._as_given(videos, slice(None))

    def _as_given(self, videos: np.ndarray, frames: int | slice) -> Views:
        """These frames of [batch, frames, height, width, 3], in the form in which the first ones came."""
        clips = slice(None) if self._is_batch else 0
        if not isinstance(self._views[0], Mapping):
            return videos[clips, frames]
        parts = [by_camera(video, view, self._info) for video, view in zip(videos, self._views, strict=True)]
        return {name: np.stack([part[name] for part in parts])[clips, frames] for name in parts[0]}
