"""What a world model is to roll out: a picture with a file of actions, or a dataset's episode with its true frames."""

import dataclasses
import logging
import math
import re
from pathlib import Path, PurePosixPath

import numpy as np

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.held_out import group_of
from cosmos25.data.frames.video import probe
from cosmos25.data.samples import ClipError, DatasetOptions, Sample
from cosmos25.data.sources.arrays import read_numbers
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.windows import RATE_SPREAD, own_rate, read_aligned, read_episode
from cosmos25.errors import fail
from cosmos25.generation.cameras import View, Views, read_views
from cosmos25.generation.extras import Extras
from cosmos25.model.actions import ActionSpec
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    source: str
    first_frame: View
    actions: np.ndarray  # raw, a row for each frame that is to follow
    caption: str | None = None
    truth: np.ndarray | None = None  # from the first frame on
    history: Views = None  # the frames before the first
    extras: Extras | None = None


def plan_from_file(file: Path, start: Path | dict[str, Path], info: TrainingInfo, spec: ActionSpec) -> Plan:
    """`start` is a picture or a video to continue, or one for each camera."""
    try:
        rows, names = read_numbers(file, str(file))
    except FormatError as error:
        fail(str(error))
    if rows.ndim == 1 and (spec.size == 1 or len(rows) == spec.size):  # one number a row, or a single action
        rows = rows.reshape(-1, spec.size)
    if rows.ndim != 2 or not rows.size:
        fail(f"{file} must hold a row of {spec.size} numbers for each action, and its shape is {list(rows.shape)}")
    if names and spec.names:
        rows = rows[:, spec.columns_in(names, str(file))]
    actions = _by_frame(rows, spec, str(file))
    if len(actions) != len(rows):
        logger.info(f"The model takes {spec.frame_skip} actions a frame, so {len(rows)} give {len(actions)} new frames")
    *history, first_frame = read_views(start, max(info.contexts, default=1), info)
    return Plan(str(file), first_frame, actions, history=history)


def plans_from_dataset(
    options: DatasetOptions, episode: str | None, info: TrainingInfo, spec: ActionSpec
) -> list[Plan]:
    """One for each view of the episode, which is named by its number or its file. By default it is the first."""
    plans = []
    for sample in find_episode(options, episode, info):
        try:
            frames, actions = read_episode(sample, frame_skip=spec.frame_skip, **info.framing_options)
            truth = np.stack(list(frames))
            rate = own_rate(sample, probe(sample.media))
        except ClipError as error:
            fail(f"cannot replay {sample.source}: {error}")
        trained = (info.fps or 0) * spec.frame_skip
        if info.context_frames and not math.isclose(rate, trained, rel_tol=RATE_SPREAD):
            fail(f"{sample.source} has {rate:g} actions a second, and the model was trained on {trained:g}")
        rows = actions.reshape(len(actions) * spec.frame_skip, -1)
        if sample.action_names and spec.names:
            rows = rows[:, spec.columns_in(sample.action_names, sample.source)]
        first = min(info.contexts, default=1) - 1
        if len(actions) <= first:
            fail(f"{sample.source} has only the {len(truth)} frames that the model needs to start")
        by_frame = _by_frame(rows, spec, sample.source)[first:]
        caption, extras = next(iter(sample.captions), None), extras_of(sample, info)
        plans.append(Plan(sample.source, truth[first], by_frame, caption, truth[first:], truth[:first], extras))
    return plans


def extras_of(sample: Sample, info: TrainingInfo, frames: int | None = None) -> Extras:
    skip = info.actions.frame_skip if info.actions else None
    try:
        values = read_aligned(sample, fps=info.fps or 16, frame_skip=skip, num_frames=frames, **info.framing_options)
        return Extras(values, info.extras or {})
    except ClipError as error:
        fail(f"cannot read the extras of {sample.source}: {error}")


def dataset_as_trained(name: str, info: TrainingInfo, *, with_extras: bool) -> DatasetOptions:
    kinds = info.extras or {} if with_extras else {}
    return DatasetOptions(
        name,
        default_caption="",
        action_column=info.action_columns or ["action"] if info.actions else (),
        extra_column=[column for column, kind in kinds.items() if kind == "whole"],
        aligned_column=[column for column, kind in kinds.items() if kind != "whole"],
    )


def _by_frame(rows: np.ndarray, spec: ActionSpec, place: str) -> np.ndarray:
    try:
        return spec.by_frame(rows.astype(np.float32)).numpy()
    except ValueError as error:
        fail(f"{place}: {error}")


def find_episode(options: DatasetOptions, episode: str | None, info: TrainingInfo) -> list[Sample]:
    """With the cameras that the model was trained on. --camera gives this dataset's names for them."""
    trained = [camera.name for camera in info.cameras or () if camera.name]
    if trained and not options.camera:
        options = dataclasses.replace(options, camera=trained)
    if info.cameras:
        options = dataclasses.replace(options, tile_cameras=bool(info.tiles))
    if info.tiles and len(options.camera) != len(trained):
        fail(f"this model sees the cameras {trained} together: drop --camera, or name as many, in that order")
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
