"""What an edited `predict_velocity` finds in `batch["extra"]` when a video is sampled."""

import dataclasses
import logging
import math
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import send_to_device
from diffusers import AutoencoderKLWan
from torch.utils.data import default_collate

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.frames.video import probe, read_clip
from cosmos25.data.samples import ClipError
from cosmos25.data.sources.arrays import names_array_file, number_type, read_numbers, to_array, to_value
from cosmos25.errors import InputError
from cosmos25.generation.cameras import as_array, framed
from cosmos25.model.actions import by_name
from cosmos25.model.encoders import encode_clips
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)


class Given(UserDict):
    """None stands for an extra that training had and that was not given. A loss alone may have used it."""

    def __getitem__(self, name: str) -> object:
        if (value := super().__getitem__(name)) is None:
            raise InputError(
                f"predict_velocity reads {name!r}: pass --extra {name}=FILE or --dataset_name, or in Python `extra=`"
            )
        return value


@dataclasses.dataclass(frozen=True, eq=False)
class Extras:
    """Those of a whole video. An aligned one has a row, or a framed picture, for each of the model's frames."""

    values: Mapping[str, object] = dataclasses.field(default_factory=dict)
    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as in `TrainingInfo.extras`

    def aligned(self, needed: int = 0) -> dict[str, np.ndarray]:
        """Refuses any that end before the video does."""
        arrays = {
            name: np.asarray(self.values[name]) for name in self.values if self.kinds.get(name, "whole") != "whole"
        }
        for name, rows in arrays.items():
            if len(rows) < needed:
                raise InputError(f"{name} lasts {len(rows)} frames, and the video {needed}: make that shorter")
        return arrays

    def window(self, frames: np.ndarray, needed: int, vae: AutoencoderKLWan) -> dict[str, object]:
        """As a cache would hold them for a clip of these frames. Those from `needed` on are only padding."""
        values = dict(self.values)
        for name, whole in self.aligned(needed).items():
            rows = whole[frames.clip(0, len(whole) - 1)]
            values[name] = encode_clips(vae, rows[None])[0] if self.kinds[name] == "video" else rows
        return values


def collate_extras(windows: Sequence[dict[str, object]], kinds: Mapping[str, str], device: torch.device) -> dict:
    return dict.fromkeys(kinds) | send_to_device(default_collate(list(windows)), device)


def read_extras(given: Mapping[str, object], info: TrainingInfo, frames: int | None = None) -> Extras:
    """From arrays or files, framed as in training. `frames` is the length of the video, if that is known."""
    kinds = info.extras or {}
    values = {}
    for name, value in given.items():
        if kinds and name not in kinds:
            raise InputError(f"these weights were trained with the extras {list(kinds)}, and not {name!r}")
        try:
            values[name] = _read(value, name, kinds.get(name, "whole"), info, frames)
        except (ClipError, FormatError) as error:
            raise InputError(f"cannot read {name} from {value}: {error}") from error
    return Extras(values, kinds)


def _read(value: object, name: str, kind: str, info: TrainingInfo, frames: int | None) -> object:
    is_text = isinstance(value, str | Path)
    if is_text and kind == "video":
        path, fps = Path(str(value)), info.fps or 16
        count = min(probe(path).frames_at(fps), frames or math.inf)
        return read_clip(path, num_frames=int(count), fps=fps, **info.framing_options)
    if is_text and kind == "whole" and not names_array_file(str(value)):
        return to_value(str(value), number_type([str(value)]), name)
    if is_text:
        array, names = read_numbers(Path(str(value)), str(value), name, by_frame=kind == "array")
        array = by_name(array, names, (info.extra_names or {}).get(name), str(value))
    else:
        array = to_array(as_array(value), name)
    if kind == "whole":
        return array
    rows = array[:: info.actions.frame_skip if info.actions else 1]  # They come at the rate of the actions.
    if frames and len(rows) > frames:
        logger.warning(f"{name} is taken to have a row for each frame at {info.fps} fps, so {frames} rows are used")
    return np.stack([framed(picture, info) for picture in rows]) if kind == "video" else rows
