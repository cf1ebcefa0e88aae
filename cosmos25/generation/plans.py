"""What a world model is to roll out: a picture with a file of actions, or a dataset's episode with its true frames."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.clip import Clip
from cosmos25.data.held_out import split_hash
from cosmos25.data.migrations_to_merge import episode_id_from_source as episode_id
from cosmos25.data.samples import ClipError, DatasetOptions, Names, Sample
from cosmos25.data.sources.arrays import read_numbers
from cosmos25.data.sources.layouts import read_dataset
from cosmos25.data.windows import RATE_SPREAD, whole_clip
from cosmos25.errors import InputError
from cosmos25.generation.cameras import Views, read_views
from cosmos25.generation.extras import Extras
from cosmos25.model.actions import Normalizer, by_name
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    source: str
    first_frame: Views
    actions: np.ndarray  # raw, a row for each frame that is to follow
    caption: str | None = None
    truth: np.ndarray | None = None  # from the first frame on
    history: Views = None  # the frames before the first
    extras: Extras | None = None
    states: np.ndarray | None = None  # from the first frame on, as far as they are known
    rewards: np.ndarray | None = None  # the true ones, [frames that follow, 1]

    @property
    def start(self) -> dict:
        """For `WorldModel.start`."""
        return {"history": self.history, "extra": self.extras, "state": None if self.states is None else self.states[0]}


def plan_from_file(file: Path, start: Path | dict[str, Path], info: TrainingInfo, spec: Normalizer) -> Plan:
    """`start` is a picture or a video to continue, or one for each camera."""
    try:
        rows, names = read_numbers(file, str(file))
    except FormatError as error:
        raise InputError(str(error)) from error
    if rows.ndim == 1 and (spec.size == 1 or len(rows) == spec.size):  # one number a row, or a single action
        rows = rows.reshape(-1, spec.size)
    if rows.ndim != 2 or not rows.size:
        raise InputError(
            f"{file} must hold a row of {spec.size} numbers for each action, and its shape is {list(rows.shape)}"
        )
    actions = rows_by_frame(rows, names, spec, str(file))
    if len(actions) != len(rows):
        logger.info(f"The model takes {spec.frame_skip} actions a frame, so {len(rows)} give {len(actions)} new frames")
    *history, first_frame = read_views(start, max(info.contexts, default=1), info)
    return Plan(str(file), first_frame, actions, history=history)


def plans_from_dataset(
    options: DatasetOptions, episode: str | None, info: TrainingInfo, spec: Normalizer
) -> list[Plan]:
    """One for each view of the episode, which is named by its number or its file. By default it is the first."""
    return [plan_from_sample(sample, info) for sample in find_episode(options, episode, info)]


def plan_from_sample(sample: Sample, info: TrainingInfo, most_frames: int | None = None, given: int = 0) -> Plan:
    """It begins with the `given` frames, or with as few as the model can."""
    assert info.actions
    with reading(sample):
        clip = clip_of(sample, info, most_frames)
        truth, arrays = clip.read(), clip.robot_arrays()
    if info.context_frames and not math.isclose(clip.fps, info.fps or 0, rel_tol=RATE_SPREAD):
        rate, trained = (info.actions.frame_skip * fps for fps in (clip.fps, info.fps or 0))
        raise InputError(f"{sample.source} has {rate:g} actions a second, and the model was trained on {trained:g}")
    first = max(given, min(info.contexts, default=1)) - 1
    if len(truth) <= first + 1:
        raise InputError(f"{sample.source} has only the {len(truth)} frames that the model needs to start")
    for kind, (rows, names) in sample.robot.items():
        rows = arrays[kind].reshape(-1, rows.shape[1])
        arrays[kind] = rows_by_frame(rows, names, info.specs[kind], sample.source)[first:]
    return Plan(
        sample.source,
        first_frame=truth[first],
        caption=next(iter(sample.captions), None),
        truth=truth[first:],
        history=truth[:first],
        extras=extras_of(sample, info),
        **arrays,
    )


def clip_of(sample: Sample, info: TrainingInfo, most_frames: int | None) -> Clip:
    skip = info.actions.frame_skip if info.actions else None
    return whole_clip(sample, fps=info.fps or 16, frame_skip=skip, max_frames=most_frames, **info.framing_options)


@contextmanager
def reading(sample: Sample) -> Iterator[None]:
    try:
        yield
    except ClipError as error:
        raise InputError(f"cannot replay {sample.source}: {error}") from error


def extras_of(sample: Sample, info: TrainingInfo, frames: int | None = None) -> Extras:
    with reading(sample):
        values = clip_of(sample, info, frames).read_extras()
    for name, names in sample.extra_names.items():
        values[name] = by_name(np.asarray(values[name]), names, (info.extra_names or {}).get(name), sample.source)
    return Extras(values, info.extras or {})


def dataset_as_trained(name: str, info: TrainingInfo, *, with_extras: bool) -> DatasetOptions:
    kinds = info.extras or {} if with_extras else {}
    return DatasetOptions(
        name,
        default_caption="",
        action_column=info.action_columns or ["action"] if info.actions else (),
        state_column=info.state_columns or (),
        reward_column=info.reward_column,
        extra_column=[column for column, kind in kinds.items() if kind == "whole"],
        aligned_column=[column for column, kind in kinds.items() if kind != "whole"],
    )


def rows_by_frame(rows: np.ndarray, names: Names, spec: Normalizer, place: str) -> np.ndarray:
    rows = by_name(rows, names, spec.names, place)
    try:
        return spec.by_frame(rows.astype(np.float32)).numpy()
    except ValueError as error:
        raise InputError(f"{place}: {error}") from error


def with_cameras(options: DatasetOptions, info: TrainingInfo) -> DatasetOptions:
    """Those that the model was trained on. --camera gives this dataset's names for them."""
    trained = [camera.name for camera in info.cameras or () if camera.name]
    typed = {name.rpartition(".")[2] for name in options.camera}
    if trained and typed in (set(), {camera.short_name for camera in info.cameras or ()}):
        options = dataclasses.replace(options, camera=trained)
    if info.cameras:
        options = dataclasses.replace(options, tile_cameras=bool(info.tiles))
    if info.tiles and len(options.camera) != len(trained):
        raise InputError(
            f"this model sees the cameras {trained} together: drop --camera, or name as many, in that order"
        )
    return options


def is_named(source: str, episode: str | int) -> bool:
    """An episode is named by its number or its file."""
    names = (source, PurePosixPath(source).name, PurePosixPath(source).stem, episode_id(source))
    pattern = rf"(episode_)?0*{int(episode)}" if str(episode).isdecimal() else re.escape(str(episode))
    return any(re.fullmatch(pattern, name) for name in names)


def find_episode(options: DatasetOptions, episode: str | None, info: TrainingInfo) -> list[Sample]:
    options = with_cameras(options, info)
    number = int(episode) if episode and episode.isdecimal() else None
    # Episodes are usually listed in order, and then a Hub dataset's later ones need not be downloaded.
    is_one_view = options.tile_cameras or (len(options.camera) < 2 and "all" not in options.camera)
    for limit in [(number or 0) + 1, None] if is_one_view else [None]:
        listing = read_dataset(dataclasses.replace(options, max_samples=limit))
        found = (
            [sample for sample in listing.samples if is_named(sample.source, episode)]
            if episode
            else listing.samples[:1]
        )
        if found:
            return found
    for skip in listing.skipped:
        if not episode or is_named(skip.source, episode):
            raise InputError(f"cannot replay {skip.source}: {skip.cause}")
    examples = ", ".join(episode_id(sample.source) for sample in listing.samples[:3])
    raise InputError(f"{options.dataset_name} has no episode {episode}: its first are {examples}")


def is_held_out(source: str, info: TrainingInfo) -> bool:
    return split_hash(episode_id(source)) in (info.held_out or ())


def describe_split(source: str, info: TrainingInfo) -> str:
    """Whether a replay of this episode is a fair test."""
    if info.held_out is None:
        return f"These weights do not record whether they were trained on {episode_id(source)}"
    if is_held_out(source, info):
        return f"{episode_id(source)} was held out: the model was not trained on it"
    return f"{episode_id(source)} was not held out: if this is its dataset, the model was trained on it"
