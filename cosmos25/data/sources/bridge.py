"""NVIDIA's Bridge layout: annotation/SPLIT/EPISODE.json lists an episode's texts, videos and arm states."""

import posixpath
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from cosmos25.data.samples import Skip, Tile
from cosmos25.data.sources.arrays import Value, lone_value, to_array
from cosmos25.data.sources.cameras import add_episode, choose_cameras
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.splits import split_name
from cosmos25.storage.text_files import Cell, FormatError, parse_json

ANNOTATION = re.compile(r"(?P<root>(?:.*/)?)annotations?/(?P<split>[^/]+)/(?P<episode>[^/]+)\.json")
ACTION, STATE, GRIPPER = "action", "state", "continuous_gripper_state"
# Enough to get past a few damaged files, when telling whether this is the layout.
FILES_TRIED = 5
Episode = dict[str, Cell]


def add_bridge(reader: Reader, files: Sequence[str]) -> bool:
    """False if the files are not of this layout."""
    tree, options = reader.tree, reader.options
    annotations = {name: found for name in files if (found := ANNOTATION.fullmatch(name))}
    first = _first_episode(tree, list(annotations)[:FILES_TRIED])
    if first is None:
        return False
    reader.layout = "Bridge"
    listed = list(_video_paths(first))
    cameras = choose_cameras(reader, listed, listed, listed[0])
    keys = [*first, *([ACTION] if STATE in first and ACTION not in first else [])]
    for column in filter(None, [*options.value_columns, options.caption_column]):
        if column not in keys:
            raise FormatError(f"the annotations have no key {column!r}: choose among {', '.join(keys)}")
    if list(options.action_column) == [ACTION]:
        from cosmos25.model.actions import BRIDGE_SCALE  # It imports torch, which listing otherwise does without.

        reader.action_scale = BRIDGE_SCALE
    if not options.action_column and STATE in first:
        reader.note_unread_actions([ACTION])

    tree.used.update(annotations)
    splits = {name: split_name(annotation["split"]) for name, annotation in annotations.items()}
    tree.fetch(reader.likely_taken(splits))
    for name in reader.until_full(splits):
        with reader.skipping(Row(name, split=splits[name])):
            episode = _read_episode(tree, name)
            add_episode(reader, [_camera_row(reader, annotations[name], episode, camera) for camera in cameras])
    return True


def relative_actions(states: np.ndarray, gripper: np.ndarray) -> np.ndarray:
    """[frames - 1, 7]: the move and the turn to the next frame, both as the hand sees them, and the gripper there."""
    rotations = _rotations(states[:, 3:6])
    inverses = rotations[:-1].transpose(0, 2, 1)
    moves = np.einsum("nij,nj->ni", inverses, np.diff(states[:, :3], axis=0))
    return np.column_stack([moves, _angles(inverses @ rotations[1:]), gripper[1:]])


def _first_episode(tree: FileTree, names: list[str]) -> Episode | None:
    for name in names:
        with suppress(FormatError):
            return _read_episode(tree, name)
    return None


def _read_episode(tree: FileTree, name: str) -> Episode:
    episode = parse_json(tree.read_text(name), name)
    if not isinstance(episode, dict) or not _video_paths(episode):
        raise FormatError(f"{name} has no `videos` with a video_path")
    return episode


def _video_paths(episode: Episode) -> dict[str, str]:
    """By camera: its name, or its position in a list."""
    videos = episode.get("videos")
    cameras = enumerate(videos) if isinstance(videos, list) else videos.items() if isinstance(videos, dict) else ()
    paths = {str(camera): video.get("video_path") for camera, video in cameras if isinstance(video, dict)}
    return {camera: path for camera, path in paths.items() if isinstance(path, str)}


def _camera_row(reader: Reader, annotation: re.Match[str], episode: Episode, camera: str) -> Row | Skip:
    place, split, label = annotation[0], split_name(annotation["split"]), annotation["episode"]
    number = int(label) if re.fullmatch("[0-9]{1,6}", label) else zlib.crc32(ascii(label).encode()) % 10**6
    tag = f"#episode_{number:06}"  # It keeps an episode's cameras on one side of the held-out split.
    written = _video_paths(episode).get(camera)
    name = written and reader.tree.find(written, [posixpath.dirname(annotation["root"])])
    if not name:
        return Skip((written or f"camera {camera}") + tag, f"{place}: the file is missing", split)
    captions = to_captions(episode.get(reader.options.caption_column or "texts"), place)
    values = {column: _value(episode, column, place) for column in reader.options.value_columns}
    path = reader.tree.path(name)
    return Row(name + tag, path, captions, split, tiles=(Tile(path, name=camera),), values=values)


def _value(episode: Episode, column: str, place: str) -> Value:
    """As in NVIDIA's loader, the action is worked out from the states, and the file's own is not used."""
    if column != ACTION:
        return lone_value(episode.get(column), f"{place}: {column}")
    states, gripper = (to_array(episode.get(key), f"{place}, {key}", np.float64) for key in (STATE, GRIPPER))
    if states.ndim != 2 or states.shape[1] < 6 or not gripper.ndim or gripper.size != len(states):
        raise FormatError(f"{place}: each frame needs six numbers in `{STATE}` and one in `{GRIPPER}`")
    return relative_actions(states, gripper.reshape(-1)).astype(np.float32)


def _rotations(angles: np.ndarray) -> np.ndarray:
    """Rz(yaw) Ry(pitch) Rx(roll), for each row of roll, pitch and yaw."""
    rotations = np.eye(3)
    for axis in range(3):
        one, other = (axis + 1) % 3, (axis + 2) % 3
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
    roll = np.where(is_locked, np.arctan2(-rotations[:, 1, 2], rotations[:, 1, 1]), usual_roll)
    yaw = np.where(is_locked, 0, np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0]))
    return np.column_stack([roll, np.arctan2(-rotations[:, 2, 0], level), yaw])
