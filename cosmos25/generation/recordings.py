"""The episodes of a raw dataset, read as a model's training read them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import NamedTuple, cast

import numpy as np

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.data.clip import Clip
from cosmos25.data.frames.video import probe, read_clip
from cosmos25.data.held_out import dataset_key, episode_key
from cosmos25.data.keys import camera_key
from cosmos25.data.samples import NO_COLUMN, ClipError, DatasetOptions, Sample, Skip
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.sources.lerobot import SUCCESS_COLUMN
from cosmos25.data.windows import RATE_SPREAD, media_of, native_fps, whole_clip
from cosmos25.errors import InputError
from cosmos25.generation.cameras import to_model_frame, unstack
from cosmos25.generation.extras import Extras
from cosmos25.generation.trajectory import EpisodeId, Trajectory, is_named
from cosmos25.model.actions import by_name
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.records.dataset_record import DatasetRecord


class Start(NamedTuple):
    """What an episode begins with."""

    pictures: dict[str, np.ndarray]  # by camera, at its own size
    history: np.ndarray  # the model's frames before those
    state: np.ndarray | None


@dataclass(frozen=True, eq=False)
class RawEpisode:
    """An episode as one camera saw it, or several in tiles. Nothing is decoded until it is asked for."""

    id: EpisodeId
    sample: Sample
    caption: str | None  # as in training; None if that is not on record

    @property
    def source(self) -> str:
        return self.sample.source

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
            self._check_rate(clip.fps * info.actions.frame_skip if info.actions else 0, info)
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
            successes=numbers.get("successes"),
            extras=self.extras(info),
        )

    def extras(self, info: TrainingInfo, max_frames: int | None = None) -> Extras:
        if not (self.sample.values or self.sample.aligned_videos):
            return Extras({}, info.extras or {})
        with self._reading():
            values = self._clip(info, max_frames).read_extras()
        trained_names = info.extra_names or {}
        for extra, names in self.sample.extra_names.items():
            values[extra] = by_name(np.asarray(values[extra]), names, trained_names.get(extra), self.source)
        return Extras(values, info.extras or {})

    def start(self, info: TrainingInfo, cameras: Sequence[Camera]) -> Start:
        """It reads only those frames, however long the episode's file is."""
        count = min(info.contexts, default=1)
        frame_skip = info.actions.frame_skip if info.actions else 1
        media_of([self.sample], info.fps)
        with self._reading():
            rate = self.sample.fps or native_fps(self.sample, probe(self.sample.media))
            self._check_rate(rate, info)
            videos = {}
            for camera, view in zip(cameras, self.sample.cameras, strict=False):
                framing: dict = info.framing_options | {"height": camera.height, "width": camera.width}
                timing: dict = {"num_frames": count, "fps": rate / frame_skip, "start_seconds": view.segment.start}
                videos[camera.short_name] = read_clip(view.media, **timing, **framing)
        *earlier, pictures = unstack(videos) if videos else [{}]
        history = np.array([to_model_frame(frame, info) for frame in earlier])
        state = None
        if info.states:
            rows, names = self.sample.robot["states"]
            state = info.states.from_table(rows, names, self.source)[(count - 1) * frame_skip]
        return Start(cast(dict, pictures), history, state)

    def can_start(self, info: TrainingInfo) -> bool:
        """Training skips an episode that fails these checks."""
        try:
            with self._reading():
                clip = self._clip(info, max_frames=None)
            self._check_rate(clip.fps * info.actions.frame_skip if info.actions else 0, info)
        except InputError:
            return False
        return clip.bucket.num_frames > min(info.contexts, default=1)

    def _clip(self, info: TrainingInfo, max_frames: int | None) -> Clip:
        frame_skip = info.actions.frame_skip if info.actions else None
        fps = info.fps or DEFAULT_FPS
        return whole_clip(self.sample, fps=fps, frame_skip=frame_skip, max_frames=max_frames, **info.framing_options)

    def _check_rate(self, rate: float, info: TrainingInfo) -> None:
        """Weights that do not record their context do not record their exact rate either."""
        if not (info.actions and info.context_frames):
            return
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
        self._info = info
        extras = info.extras if with_extras and info.extras else {}
        trained_actions = (info.action_columns or ["action"]) if info.actions else ()
        self._dataset_key = dataset_key(name)
        records = info.datasets or (DatasetRecord(),)
        self._record = next((record for record in records if record.key == self._dataset_key), records[0])
        reading: dict = {"action_shift": 0} | self._record.reading
        if self._record.key != self._dataset_key:
            reading.pop("dataset_revision", None)
        self._options = DatasetOptions(
            name,
            **reading,
            success_column=None if info.success_column == SUCCESS_COLUMN else info.success_column or NO_COLUMN,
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
            usable = islice((each for each in recordings if each.can_start(self._info)), 1)
            found = [each for each in recordings if each.is_named(episode)] if episode else list(usable)
            if found:
                return found
        if not episode and recordings:
            return recordings[:1]  # Reading it names the cause.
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
        return list(map(self._episode_of, listing.samples)), listing.skipped

    def _episode_of(self, sample: Sample) -> RawEpisode:
        key = episode_key(sample)
        episode_id = EpisodeId(self.name, sample.split, sample.episode_id, self._dataset_key, key)
        if not sample.has_own_caption:
            return RawEpisode(episode_id, sample, self._record.caption_of(key))
        captions = sample.captions if sample.caption_mask is None else compress(sample.captions, sample.caption_mask[0])
        return RawEpisode(episode_id, sample, next(iter(captions)))


def _choose_cameras(typed: Sequence[str], info: TrainingInfo) -> Sequence[str]:
    """The trained ones in their trained order, unless others are typed."""
    cameras = info.cameras or ()
    trained = [camera.name for camera in cameras if camera.name]
    typed_short_names = set(map(camera_key, typed))
    if trained and (not typed or typed_short_names == {camera.short_name for camera in cameras}):
        return trained
    if info.tiles and len(typed) != len(trained):
        raise InputError(
            f"this model sees the cameras {trained} together: drop --camera, or name as many, in that order"
        )
    return typed
