"""A rollout in progress, for a policy that chooses its next actions from what it sees."""

import copy
import dataclasses
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import ArgumentError
from cosmos25.generation.cameras import Views, as_array, by_camera, framed, unstack
from cosmos25.generation.guardrail import BlockedError, Guardrail
from cosmos25.generation.rollout import Rollout, Track, fit_context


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
        self._rollout, self._info, self._spec, self._guardrail = rollout, info, info.actions, guardrail
        self._is_batch = is_batch
        self._pending = torch.zeros(len(tracks), 0, self._spec.size)  # the actions since the last whole chunk
        self._has_warned = False
        self._stand_at(tracks, views)

    def _stand_at(self, tracks: list[Track], views: list[Views]) -> None:
        self._tracks, self._views = tracks, copy.deepcopy(views)
        self._latest = np.stack([track.frames[-1] for track in tracks])
        self._observation = self._as_given(self._latest[:, None].copy(), 0)

    @property
    def observation(self) -> Views:
        """The latest frames. Assign others, such as the real robot's, to predict from those, without a history."""
        return self._observation

    @observation.setter
    def observation(self, frames: Views) -> None:
        views = unstack(frames) if self._is_batch else [frames]
        if len(views) != len(self._tracks):
            raise ArgumentError(f"this episode is a batch of {len(self._tracks)}, and not of {len(views)}")
        previewed = self._pending.shape[1] // self._spec.frame_skip
        tracks = []
        for track, view in zip(self._tracks, views, strict=True):
            context = fit_context(framed(view, self._info)[None], self._rollout.contexts)
            tracks.append(dataclasses.replace(track, frames=context, length=track.length + previewed))
        self._pending = self._pending[:, previewed * self._spec.frame_skip :]
        self._stand_at(tracks, views)

    def step(self, actions: ArrayLike) -> Views:
        """The frames that these actions complete, which may be none. The last becomes the `observation`."""
        return self._show(self._advance(self._rows(actions))[:, 1:])

    def play(self, actions: ArrayLike, *, to_the_end: bool = False) -> Views:
        """As `step`, with the frame that it starts from in front. `to_the_end` holds an action to fill a frame."""
        rows = self._rows(actions)
        return self._show(self._advance(self._spec.rows(self._spec.by_frame(rows)) if to_the_end else rows))

    def _rows(self, actions: ArrayLike) -> Tensor:
        rows = as_array(actions).astype(np.float32)
        expected = [len(self._tracks)] if self._is_batch else []
        if rows.ndim < 2 or list(rows.shape[:-2]) != expected:
            raise ArgumentError(f"the actions are {list(rows.shape)}, and must be {[*expected, 'n', 'size']}")
        raw = self._spec.rows(rows if self._is_batch else rows[None])
        self._has_warned = self._has_warned or self._spec.warn_if_far(raw, "the actions")
        return raw

    def _advance(self, rows: Tensor) -> np.ndarray:
        """The latest frame, and the new ones."""
        skip = self._spec.frame_skip
        previewed = self._pending.shape[1] // skip
        pending = torch.cat([self._pending, rows], dim=1)
        complete = pending.shape[1] // skip
        actions = pending[:, : complete * skip if complete > previewed else 0]
        frames, tracks = self._rollout.advance(self._tracks, self._spec.normalise(self._spec.by_frame(actions)))
        self._pending = pending[:, (tracks[0].length - self._tracks[0].length) * skip :]
        self._tracks = tracks
        videos = np.concatenate([self._latest[:, None], frames[:, previewed:]], axis=1)
        self._latest = videos[:, -1].copy()
        return videos

    def _show(self, videos: np.ndarray) -> Views:
        if videos.shape[1]:
            for video in videos:
                if (checked := self._guardrail.check_video(video)) is None:
                    raise BlockedError("the safety checker blocked the video")
                video[:] = checked
            self._observation = self._as_given(videos[:, -1:].copy(), 0)
        return self._as_given(videos, slice(None))

    def _as_given(self, videos: np.ndarray, frames: int | slice) -> Views:
        """These frames of [batch, frames, height, width, 3], in the form in which the first ones came."""
        clips = slice(None) if self._is_batch else 0
        if not isinstance(self._views[0], Mapping):
            return videos[clips, frames]
        parts = [by_camera(video, view, self._info) for video, view in zip(videos, self._views, strict=True)]
        return {name: np.stack([part[name] for part in parts])[clips, frames] for name in parts[0]}
