"""Carry a clip's extra data, such as a mask or its actions, in a file of its own: changing it encodes no video."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np
from safetensors.numpy import load_file, save

from cosmos25.data.cache.folder import CacheFolder, tensor_file
from cosmos25.data.clip import Clip
from cosmos25.data.samples import ClipError


def with_extra_files(clips: Iterable[Clip]) -> Iterator[Clip]:
    """Each clip with its file's name and its text values. A ClipError says why its extras cannot be used."""
    for clip, arrays, text in _contents(clips):
        data = save(arrays)
        name = tensor_file("extra", hashlib.sha256(data).hexdigest()[:32])
        yield replace(clip, extra_file=name, extra_text=text, extra_bytes=len(data))


def write_extra_files(by_file: Mapping[str, Clip], cache: CacheFolder, latent_file: Callable[[Clip], str]) -> None:
    """Call it when the aligned videos have been encoded: their latents are copied in."""

    def contents(names: list[str]) -> Iterator[bytes]:
        for clip, arrays, _ in _contents(by_file[name] for name in names):
            for name, video in clip.aligned.items():
                arrays[name] = load_file(cache.folder / latent_file(video))["latents"]
            yield save(arrays)

    lacking = cache.lacking(by_file, lambda name: (cache.folder / name).read_bytes() in contents([name]))
    for name, data in zip(lacking, contents(lacking), strict=True):
        cache.write(name, data)


def _contents(clips: Iterable[Clip]) -> Iterator[tuple[Clip, dict[str, np.ndarray], str]]:
    """Each clip with its arrays, and its text values as JSON. The values are read once for a sample's windows."""
    for _, group in groupby(clips, key=lambda clip: id(clip.sample.extras)):
        windows = list(group)
        values = dict(windows[0].sample.extras)
        for clip in windows:
            own = clip.extras(values) | clip.robot_arrays()
            text = {name: value for name, value in own.items() if isinstance(value, str)}
            arrays = {name: np.array(value, order="C") for name, value in own.items() if name not in text}
            for name, array in arrays.items():
                if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
                    raise ClipError(f"its {name} holds something other than finite numbers")
            yield clip, arrays, json.dumps(text, ensure_ascii=False)
