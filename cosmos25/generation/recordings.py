"""The episodes of a raw dataset, read as a model's training read them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.data.clip import Clip
from cosmos25.data.frames.video import read_clip
from cosmos25.data.samples import ClipError, DatasetOptions, Sample, Skip
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.windows import RATE_SPREAD, whole_clip
from cosmos25.errors import InputError
from cosmos25.generation.extras import Extras
from cosmos25.generation.trajectory import EpisodeId, Trajectory, is_named
from cosmos25.model.actions import by_name
from cosmos25.model.clip_shape import DEFAULT_FPS


@dataclass(frozen=True, eq=False)
class RawEpisode:
    """An episode as one camera saw it, or several in tiles. Nothing is decoded until it is asked for."""

    id: EpisodeId
    sample: Sample

    @property
    def source(self) -> str:
        return self.sample.source

    @property
    def caption(self) -> str:
        return self.sample.captions[0]

    @property
    def num_actions(self) -> int:
        return len(self.sample.robot["actions"].rows)

    def is_named(self, wanted: str | int) -> bool:
        return is_named(self.source, self.id.name, wanted)

    def trajectory(self, info: TrainingInfo, num_given: int | None = None, horizon: int | None = None) -> Trajectory:
        """By default, as few frames are given as the model can start from, and all the others are to be predicted."""
        num_given = num_given or min(info.contexts, default=1)
        with self._reading():
            clip = self._clip(info, num_given + horizon if horizon else None)
            self._check_rate(clip, info)
            frames = clip.read()
            arrays = clip.robot_arrays()
        numbers = {}
        for kind, (rows, names) in self.sample.robot.items():
            clip_rows = arrays[kind].reshape(-1, rows.shape[1])
            numbers[kind] = info.specs[kind].from_table(clip_rows, names, self.source)
        return Trajectory(
            self.id,
            self.source,
            self.caption,
            frames,
            num_given,
            actions=numbers.get("actions"),
            states=numbers.get("states"),
            rewards=numbers.get("rewards"),
            extras=self.extras(info),
        )

    def extras(self, info: TrainingInfo, max_frames: int | None = None) -> Extras:
        with self._reading():
            values = self._clip(info, max_frames).read_extras()
        trained_names = info.extra_names or {}
        for extra, names in self.sample.extra_names.items():
            values[extra] = by_name(np.asarray(values[extra]), names, trained_names.get(extra), self.source)
        return Extras(values, info.extras or {})

    def pictures(self, frame: int, cameras: Sequence[Camera], info: TrainingInfo) -> dict[str, np.ndarray]:
        """Of one of the model's frames, at each camera's own size."""
        seconds = frame / (info.fps or DEFAULT_FPS)
        pictures = {}
        for camera, video in zip(cameras, self.sample.cameras, strict=True):
            framing: dict = info.framing_options | {"height": camera.height, "width": camera.width}
            with self._reading():
                clip = read_clip(video.media, num_frames=1, start_seconds=video.segment.start + seconds, **framing)
            pictures[camera.short_name] = clip[0]
        return pictures

    def _clip(self, info: TrainingInfo, max_frames: int | None) -> Clip:
        frame_skip = info.actions.frame_skip if info.actions else None
        fps = info.fps or DEFAULT_FPS
        return whole_clip(self.sample, fps=fps, frame_skip=frame_skip, max_frames=max_frames, **info.framing_options)

    def _check_rate(self, clip: Clip, info: TrainingInfo) -> None:
        """Weights that do not record their context do not record their exact rate either."""
        if not (info.actions and info.context_frames):
            return
        rate = info.actions.frame_skip * clip.fps
        trained_rate = info.actions.frame_skip * (info.fps or 0)
        if not math.isclose(rate, trained_rate, rel_tol=RATE_SPREAD):
            raise InputError(
                f"{self.source} has {rate:g} actions a second, and the model was trained on {trained_rate:g}"
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ClipError as error:
            raise InputError(f"cannot replay {self.source}: {error}") from error


class RawDataset:
    """With the columns and the cameras that a model was trained on. The keywords give this dataset's names for them."""

    def __init__(
        self,
        name: str,
        info: TrainingInfo,
        *,
        with_extras: bool,
        action_column: Sequence[str] | None = None,
        camera: Sequence[str] | None = None,
        tile_cameras: bool = False,
    ) -> None:
        self.name = name
        extras = info.extras if with_extras and info.extras else {}
        trained_actions = (info.action_columns or ["action"]) if info.actions else ()
        self._options = DatasetOptions(
            name,
            default_caption="",
            action_column=action_column or trained_actions,
            state_column=info.state_columns or (),
            reward_column=info.reward_column,
            extra_column=[column for column, kind in extras.items() if kind == "whole"],
            aligned_column=[column for column, kind in extras.items() if kind != "whole"],
            camera=_choose_cameras(camera or (), info),
            tile_cameras=bool(info.tiles) if info.cameras else tile_cameras,
        )

    def recordings(self, max_samples: int | None = None) -> list[RawEpisode]:
        recordings, skipped = self._read(max_samples)
        if not recordings:
            example = f", such as {skipped[0].source}: {skipped[0].cause}" if skipped else ""
            raise InputError(f"{self.name} has no episode that can be read{example}")
        return recordings

    def find(self, episode: str | None) -> list[RawEpisode]:
        """One for each view of the episode, which is named by its number or its file. By default it is the first."""
        for max_samples in self._search_limits(episode):
            recordings, skipped = self._read(max_samples)
            found = [each for each in recordings if each.is_named(episode)] if episode else recordings[:1]
            if found:
                return found
        for skip in skipped:
            if not episode or is_named(skip.source, skip.source.rpartition("#")[2], episode):
                raise InputError(f"cannot replay {skip.source}: {skip.cause}")
        examples = ", ".join(recording.id.name for recording in recordings[:3])
        raise InputError(f"{self.name} has no episode {episode}: its first are {examples}")

    def _search_limits(self, episode: str | None) -> list[int | None]:
        """Episodes are usually listed in order, and then a Hub dataset's later ones need not be downloaded."""
        cameras = self._options.camera
        has_several_views = not self._options.tile_cameras and (len(cameras) > 1 or "all" in cameras)
        if has_several_views:
            return [None]
        number = int(episode) if episode and episode.isdecimal() else 0
        return [number + 1, None]

    def _read(self, max_samples: int | None) -> tuple[list[RawEpisode], list[Skip]]:
        listing = read_dataset(replace(self._options, max_samples=max_samples))
        recordings = [RawEpisode(EpisodeId(self.name, each.split, each.episode_id), each) for each in listing.samples]
        return recordings, listing.skipped


def _choose_cameras(typed: Sequence[str], info: TrainingInfo) -> Sequence[str]:
    """The trained ones in their trained order, unless others are typed."""
    cameras = info.cameras or ()
    trained = [camera.name for camera in cameras if camera.name]
    typed_short_names = {name.rpartition(".")[2] for name in typed}
    if trained and (not typed or typed_short_names == {camera.short_name for camera in cameras}):
        return trained
    if info.tiles and len(typed) != len(trained):
        raise InputError(
            f"this model sees the cameras {trained} together: drop --camera, or name as many, in that order"
        )
    return typed
