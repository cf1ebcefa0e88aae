"""Carry a clip's extra data, such as a mask or its actions, in a file of its own: changing it encodes no video."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

import numpy as np
from safetensors.numpy import load_file, save

from cosmos25.data.cache.file_names import FileNames
from cosmos25.data.cache.folder import CacheFolder
from cosmos25.data.clip import Clip
from cosmos25.data.samples import ClipError
from cosmos25.data.sources.arrays import read_values


def add_extras(clips: Iterable[Clip]) -> None:
    """Give each clip the key of its arrays, and its text values. A ClipError says why they cannot be used."""
    for clip, arrays, texts in _contents(clips):
        data = save(arrays)
        clip.extra_key = hashlib.sha256(data).hexdigest()[:32]
        clip.extra_bytes = len(data)
        clip.extra_text = json.dumps(texts, ensure_ascii=False)


def write_extra_files(by_file: Mapping[str, Clip], cache: CacheFolder, names: FileNames) -> None:
    """Call it when the aligned videos have been encoded: their latents are copied in."""

    def contents(files: list[str]) -> Iterator[bytes]:
        for clip, arrays, _ in _contents(by_file[file] for file in files):
            for column, video in clip.aligned.items():
                arrays[column] = load_file(cache.path / names.latent_file(video))["latents"]
            yield save(arrays)

    def is_valid(file: str) -> bool:
        return (cache.path / file).read_bytes() == next(contents([file]))

    missing = cache.missing_files(by_file, is_valid)
    for file, data in zip(missing, contents(missing), strict=True):
        cache.write(file, data)


def _contents(clips: Iterable[Clip]) -> Iterator[tuple[Clip, dict[str, np.ndarray], dict[str, str]]]:
    """Each clip with its arrays and its texts. The values are read once for a sample's windows."""
    for sample, windows in groupby(clips, key=lambda clip: clip.sample):
        values = read_values(sample)
        for clip in windows:
            arrays = {}
            texts = {}
            for name, value in (clip.cut_values(values) | clip.robot_arrays()).items():
                if isinstance(value, str):
                    texts[name] = value
                elif value.dtype.kind in "biuf" and np.isfinite(value).all():
                    arrays[name] = np.array(value, order="C")
                else:
                    raise ClipError(f"its {name} holds something other than finite numbers")
            yield clip, arrays, texts
