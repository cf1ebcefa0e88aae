"""Read what the user gives beside frames and prompts: a plan of actions, and an edited trainer's extras."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.sources.arrays import names_array_file, number_type, read_numbers, to_array, to_value
from cosmos25.errors import InputError
from cosmos25.generation.cameras import as_array, to_model_frame
from cosmos25.generation.extras import Extras
from cosmos25.generation.video_files import read_aligned_video
from cosmos25.model.actions import Normalizer, by_name
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)


def read_plan(path: Path, spec: Normalizer) -> np.ndarray:
    """Raw actions, with a row for each frame that they lead to."""
    try:
        rows, names = read_numbers(path, str(path))
    except FormatError as error:
        raise InputError(str(error)) from error
    if rows.ndim == 1 and spec.size in (1, len(rows)):  # one number a row, or a single action
        rows = rows.reshape(-1, spec.size)
    if rows.ndim != 2 or not rows.size:
        raise InputError(
            f"{path} must hold a row of {spec.size} numbers for each action, and its shape is {list(rows.shape)}"
        )
    actions = spec.from_table(rows, names, str(path))
    if len(actions) != len(rows):
        logger.info(f"The model takes {spec.frame_skip} actions a frame, so {len(rows)} give {len(actions)} new frames")
    return actions


def read_extras(given: Mapping[str, object], info: TrainingInfo, num_frames: int | None = None) -> Extras:
    """From arrays or files, framed as in training. `num_frames` is the length of the video, if that is known."""
    kinds = info.extras or {}
    values = {}
    for name, value in given.items():
        if kinds and name not in kinds:
            raise InputError(f"these weights were trained with the extras {list(kinds)}, and not {name!r}")
        try:
            values[name] = _read_extra(value, name, kinds.get(name, "whole"), info, num_frames)
        except FormatError as error:
            raise InputError(f"cannot read {name} from {value}: {error}") from error
    return Extras(values, kinds)


def _read_extra(value: object, name: str, kind: str, info: TrainingInfo, num_frames: int | None) -> object:
    if not isinstance(value, str | Path):
        array = to_array(as_array(value, name), name)
    elif kind == "video":
        return read_aligned_video(Path(value), name, num_frames, info)
    elif kind == "whole" and not names_array_file(str(value)):
        return to_value(str(value), number_type([str(value)]), name)
    else:
        array, names = read_numbers(Path(value), str(value), name, by_frame=kind == "array")
        trained_names = (info.extra_names or {}).get(name)
        array = by_name(array, names, trained_names, str(value))
    if kind == "whole":
        return array

    frame_skip = info.actions.frame_skip if info.actions else 1
    rows = array[::frame_skip]  # They come at the rate of the actions.
    if num_frames and len(rows) > num_frames:
        logger.warning(f"{name} is taken to have a row for each frame at {info.fps} fps, so {num_frames} rows are used")
    if kind == "video":
        return np.stack([to_model_frame(picture, info) for picture in rows])
    return rows
