"""Tell, without planning a clip, that a run would change nothing."""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import av
import xxhash

from cosmos25.data.cache.folder import LAST_RUN, CacheFolder, file_stamp


class Outcome(NamedTuple):
    """What a summary has to say."""

    text: str
    alarm: str | None
    needs_attention: bool


class StampingPickler(pickle.Pickler):
    """It is used only for a hash, in which a file stands for its path, size and times."""

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Path):
            return ascii([str(value), value.is_file() and file_stamp(value)])
        return ascii(sorted(value)) if isinstance(value, set) else None


def request_key(*request: object) -> str:
    digest = xxhash.xxh3_128()
    pickler = StampingPickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True  # Otherwise the bytes would depend on which objects are shared.
    pickler.dump(request)
    return digest.hexdigest()


def recall(cache: CacheFolder, request: str, model_dir: Path) -> Outcome | None:
    last = cache.read_json(LAST_RUN)
    is_same = last.get("request") == request and last.get("files") == _files_key(cache, model_dir)
    return Outcome(*last["outcome"]) if is_same else None


def remember(cache: CacheFolder, request: str, model_dir: Path, outcome: Outcome) -> None:
    cache.remember(LAST_RUN, {"request": request, "files": _files_key(cache, model_dir), "outcome": outcome})


def _files_key(cache: CacheFolder, model_dir: Path) -> str:
    """It changes with any file of the cache, of the model, or of the code that reads footage."""
    digest = xxhash.xxh3_128(ascii([av.__version__, model_dir]).encode())
    parts = [model_dir / part for part in ("vae", "tokenizer", "text_encoder", "transformer")]
    for top in (cache.folder, *parts, Path(__file__).parents[1]):
        for folder, _, files in os.walk(top, followlinks=True):
            if not folder.endswith("__pycache__"):
                stamps = [file_stamp(f"{folder}/{file}") for file in files if file not in ("lock", "last-run.json")]
                digest.update(str(stamps).encode())
    return digest.hexdigest()
