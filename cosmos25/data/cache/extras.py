"""Carry a clip's extra data, such as a mask or its actions, in a file of its own: changing it encodes no video."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from safetensors.numpy import save

from cosmos25.data.cache.folder import CacheFolder, tensor_file
from cosmos25.data.clip import Clip
from cosmos25.data.samples import ClipError, Skip

ACTIONS = "actions"


def with_extra_files(clips: Sequence[Clip], per_frame: set[str]) -> tuple[list[Clip], list[Skip]]:
    """The clips, each with its file's name and its text values; and the samples whose extras cannot be used."""
    named, skipped = [], []
    for windows in _by_sample(clips):
        try:
            named += [
                replace(clip, extra_file=_name_of(data), extra_text=text, extra_bytes=len(data))
                for clip, data, text in _contents(windows, per_frame)
            ]
        except ClipError as error:
            skipped.append(Skip(windows[0].sample.source, str(error)))
    return named, skipped


def write_extra_files(clips: Sequence[Clip], per_frame: set[str], cache: CacheFolder) -> None:
    def is_sound(name: str) -> bool:
        return cache.has_tensors(name) and name == _name_of((cache.folder / name).read_bytes())

    lacking = cache.lacking((str(clip.extra_file) for clip in clips), is_sound)
    for windows in _by_sample([clip for clip in clips if clip.extra_file in lacking]):
        for clip, data, _ in _contents(windows, per_frame):
            cache.write(str(clip.extra_file), data)


def _by_sample(clips: Sequence[Clip]) -> Iterator[list[Clip]]:
    return (list(windows) for _, windows in groupby(clips, key=lambda clip: id(clip.views)))


def _contents(windows: list[Clip], per_frame: set[str]) -> Iterator[tuple[Clip, bytes, str]]:
    """For each window of one sample, its tensors as a file and its text values as JSON. The values are read once."""
    values = dict(windows[0].sample.extras)
    text = {name: value for name, value in values.items() if isinstance(value, str)}
    arrays = {name: value for name, value in values.items() if not isinstance(value, str)}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ClipError(f"its {name} holds something other than finite numbers")
    for clip in windows:
        tensors = arrays | {name: _rows_of(clip, name, arrays[name]) for name in per_frame}
        if (actions := clip.actions()) is not None:
            tensors[ACTIONS] = actions
        tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
        yield clip, save(tensors), json.dumps(text, ensure_ascii=False)


def _rows_of(clip: Clip, name: str, array: np.ndarray) -> np.ndarray:
    times = clip.views[0].times
    if len(array) != len(times):
        raise ClipError(f"it has {len(times)} frames but {len(array)} rows of {name}")
    return array[clip.frame_numbers()]


def _name_of(data: bytes) -> str:
    return tensor_file("extra", hashlib.sha256(data).hexdigest()[:32])
