"""What a world model is to roll out: a picture with a file of actions, or a dataset's episode with its true frames."""

import dataclasses
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.held_out import group_of
from cosmos25.data.frames.video import read_last_frames
from cosmos25.data.samples import ClipError, DatasetOptions, Sample
from cosmos25.data.sources.arrays import read_array
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.windows import read_episode
from cosmos25.errors import fail
from cosmos25.model.actions import ActionSpec
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    source: str
    first_frame: np.ndarray
    actions: np.ndarray  # raw, a row for each frame that is to follow
    caption: str | None = None
    truth: np.ndarray | None = None


def plan_from_file(file: Path, start: Path, info: TrainingInfo, spec: ActionSpec) -> Plan:
    """`start` is a picture, or a video to go on from."""
    try:
        rows = read_array(file, str(file), key="actions")
        first_frame = read_last_frames(start, num_frames=1, **_framing(info))[0]
    except FormatError as error:
        fail(str(error))
    except ClipError as error:
        fail(f"cannot start a video from {start}: {error}")
    if rows.ndim == 1 and (spec.size == 1 or len(rows) == spec.size):  # one number a row, or a single action
        rows = rows.reshape(-1, spec.size)
    if rows.ndim != 2 or not rows.size:
        fail(f"{file} must hold a row of {spec.size} numbers for each action, and its shape is {list(rows.shape)}")
    actions = _by_frame(rows, spec, str(file))
    if len(actions) != len(rows):
        logger.info(f"The model takes {spec.frame_skip} actions a frame, so {len(rows)} give {len(actions)} new frames")
    return Plan(str(file), first_frame, actions)


def plans_from_dataset(
    options: DatasetOptions, episode: str | None, info: TrainingInfo, spec: ActionSpec
) -> list[Plan]:
    """One for each camera of the episode, which is named by its number or its file. By default it is the first."""
    plans = []
    for sample in _find_episode(options, episode):
        try:
            frames, actions = read_episode(sample, frame_skip=spec.frame_skip, **_framing(info))
            truth = np.stack(list(frames))
        except ClipError as error:
            fail(f"cannot replay {sample.source}: {error}")
        by_frame = _by_frame(actions.reshape(len(actions) * spec.frame_skip, -1), spec, sample.source)
        plans.append(Plan(sample.source, truth[0], by_frame, next(iter(sample.captions), None), truth))
    return plans


def _framing(info: TrainingInfo) -> dict[str, Any]:
    return {"height": info.height, "width": info.width, "stretch": info.framing == "resize"}


def _by_frame(rows: np.ndarray, spec: ActionSpec, place: str) -> np.ndarray:
    try:
        return spec.by_frame(rows.astype(np.float32)).numpy()
    except ValueError as error:
        fail(f"{place}: {error}")


def _find_episode(options: DatasetOptions, episode: str | None) -> list[Sample]:
    number = int(episode) if episode and episode.isdecimal() else None

    def is_wanted(source: str) -> bool:
        names = (source, PurePosixPath(source).name, PurePosixPath(source).stem, group_of(source))
        return any(name == episode or re.fullmatch(rf"(episode_)?0*{number}", name) for name in names)

    # Episodes are usually listed in order, and then a Hub dataset's later ones need not be downloaded.
    is_one_view = options.tile_cameras or (len(options.camera) < 2 and "all" not in options.camera)
    for limit in [(number or 0) + 1, None] if is_one_view else [None]:
        listing = read_dataset(dataclasses.replace(options, max_samples=limit))
        found = [sample for sample in listing.samples if is_wanted(sample.source)] if episode else listing.samples[:1]
        if found:
            return found
    for skip in listing.skipped:
        if not episode or is_wanted(skip.source):
            fail(f"cannot replay {skip.source}: {skip.cause}")
    examples = ", ".join(group_of(sample.source) for sample in listing.samples[:3])
    fail(f"{options.dataset_name} has no episode {episode}: its first are {examples}")
