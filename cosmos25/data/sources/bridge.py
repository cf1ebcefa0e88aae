"""NVIDIA's Bridge layout: annotation/SPLIT/EPISODE.json lists an episode's texts, videos and arm states."""

import posixpath
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

import numpy as np

from cosmos25.data.samples import Sample, Skip, Value, View
from cosmos25.data.sources.arrays import to_array, to_single_value
from cosmos25.data.sources.cameras import choose_cameras, join_cameras
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.reader import Reader, SampleOrSkip, warn_of_unread_actions
from cosmos25.data.sources.splits import episode_name, episode_of_path, split_name
from cosmos25.storage.text_files import FormatError, parse_json

ANNOTATION_PATH = re.compile(r"(?P<root>(?:.*/)?)annotations?/(?P<split>[^/]+)/(?P<episode>[^/]+)\.json")
ACTION = "action"
STATE = "state"
GRIPPER = "continuous_gripper_state"
FILES_TRIED = 5  # enough to get past a few damaged files, when telling whether this is the layout
Annotation = dict[str, object]


class BridgeReader(Reader):
    layout = "Bridge"
    has_cameras = True
    warns_of_unused_files = False

    @cached_property
    def paths(self) -> dict[str, re.Match[str]]:
        matches = filter(None, map(ANNOTATION_PATH.fullmatch, self.folder.files))
        return {match[0]: match for match in matches}

    @cached_property
    def first(self) -> Annotation:
        """The first annotation that can be read, if any can."""
        for name in islice(self.paths, FILES_TRIED):
            with suppress(FormatError):
                return self._load(name)
        return {}

    def fits(self) -> bool:
        return bool(self.first)

    def read(self) -> Iterator[SampleOrSkip]:
        listed = list(_video_paths(self.first))
        cameras = choose_cameras(self.options, listed, listed, listed[0])
        self._check_columns()
        if list(self.options.action_column) == [ACTION]:
            from cosmos25.model.actions import BRIDGE_SCALE  # It imports torch, which listing otherwise does without.

            self.action_scale = BRIDGE_SCALE
        elif not self.options.action_column and STATE in self.first:
            warn_of_unread_actions([ACTION])
        splits = {name: split_name(path["split"]) for name, path in self.paths.items()}

        def read_episode(name: str) -> Sequence[SampleOrSkip]:
            try:
                annotation = self._load(name)
                entries = [self._camera_entry(name, annotation, camera, splits[name]) for camera in cameras]
            except FormatError as error:
                return [Skip.from_error(error, name, splits[name])]
            return join_cameras(entries, self.options)

        self.tree.fetch(self.likely_read(splits))
        return self.read_each(splits, read_episode)

    def _check_columns(self) -> None:
        keys = list(self.first)
        if STATE in keys and ACTION not in keys:
            keys.append(ACTION)
        for column in [*self.options.value_columns, self.options.caption_column]:
            if column and column not in keys:
                raise FormatError(f"the annotations have no key {column!r}: choose among {', '.join(keys)}")

    def _load(self, name: str) -> Annotation:
        annotation = parse_json(self.tree.read_text(name), name)
        if not isinstance(annotation, dict) or not _video_paths(annotation):
            raise FormatError(f"{name} has no `videos` with a video_path")
        return annotation

    def _camera_entry(self, name: str, annotation: Annotation, camera: str, split: str) -> SampleOrSkip:
        path = self.paths[name]
        episode = episode_name(_episode_index(path["episode"]))
        written = _video_paths(annotation).get(camera)
        video = written and self.tree.find(written, [posixpath.dirname(path["root"])])
        if not video:
            missing = written or f"camera {camera}"
            return Skip(f"{missing}#{episode}", f"{name}: the file is missing", split)
        return Sample(
            source=f"{video}#{episode}",
            cameras=(View(self.tree.path(video), name=camera),),
            captions=to_captions(annotation.get(self.options.caption_column or "texts"), name),
            split=split,
            episode=episode_of_path(video) or episode,
            values={column: _value(annotation, column, name) for column in self.options.value_columns},
        )


def relative_actions(states: np.ndarray, gripper: np.ndarray) -> np.ndarray:
    """[frames - 1, 7]: the move and the turn to the next frame, both as the hand sees them, and the gripper there."""
    rotations = _rotations(states[:, 3:6])
    inverses = rotations[:-1].transpose(0, 2, 1)
    moves = np.einsum("nij,nj->ni", inverses, np.diff(states[:, :3], axis=0))
    return np.column_stack([moves, _angles(inverses @ rotations[1:]), gripper[1:]])


def _episode_index(label: str) -> int:
    if re.fullmatch("[0-9]{1,6}", label):
        return int(label)
    return zlib.crc32(ascii(label).encode()) % 10**6


def _video_paths(annotation: Annotation) -> dict[str, str]:
    """By camera: its name, or its position in a list."""
    videos = annotation.get("videos")
    if isinstance(videos, list):
        videos = dict(enumerate(videos))
    if not isinstance(videos, dict):
        return {}
    paths = {str(camera): video.get("video_path") for camera, video in videos.items() if isinstance(video, dict)}
    return {camera: path for camera, path in paths.items() if isinstance(path, str)}


def _value(annotation: Annotation, column: str, place: str) -> Value:
    """As in NVIDIA's loader, the action is worked out from the states, and the file's own is not used."""
    if column != ACTION:
        return to_single_value(annotation.get(column), f"{place}: {column}")
    states = to_array(annotation.get(STATE), f"{place}, {STATE}", np.float64)
    gripper = to_array(annotation.get(GRIPPER), f"{place}, {GRIPPER}", np.float64)
    has_poses = states.ndim == 2 and states.shape[1] >= 6
    if not has_poses or not gripper.ndim or gripper.size != len(states):
        raise FormatError(f"{place}: each frame needs six numbers in `{STATE}` and one in `{GRIPPER}`")
    return relative_actions(states, gripper.reshape(-1)).astype(np.float32)


def _rotations(angles: np.ndarray) -> np.ndarray:
    """Rz(yaw) Ry(pitch) Rx(roll), for each row of roll, pitch and yaw."""
    rotations = np.eye(3)
    for axis in range(3):
        one = (axis + 1) % 3
        other = (axis + 2) % 3
        turn = np.tile(np.eye(3), (len(angles), 1, 1))
        turn[:, one, one] = turn[:, other, other] = np.cos(angles[:, axis])
        turn[:, other, one] = np.sin(angles[:, axis])
        turn[:, one, other] = -np.sin(angles[:, axis])
        rotations = turn @ rotations
    return rotations


def _angles(rotations: np.ndarray) -> np.ndarray:
    """The inverse of `_rotations`. At a pitch of 90 degrees roll and yaw are one turn, which goes to the roll."""
    level = np.hypot(rotations[:, 0, 0], rotations[:, 1, 0])
    is_locked = level < 1e-6
    usual_roll = np.arctan2(rotations[:, 2, 1], rotations[:, 2, 2])
    locked_roll = np.arctan2(-rotations[:, 1, 2], rotations[:, 1, 1])
    roll = np.where(is_locked, locked_roll, usual_roll)
    pitch = np.arctan2(-rotations[:, 2, 0], level)
    yaw = np.where(is_locked, 0, np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0]))
    return np.column_stack([roll, pitch, yaw])
