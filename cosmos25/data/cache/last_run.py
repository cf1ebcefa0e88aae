"""Tell, without planning a clip, that a run would change nothing."""

import os
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import xxhash

from cosmos25.data.cache.folder import CAPTION_TABLE, LAST_RUN, LOCK, CacheFolder
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.summary import Summary
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.keys import file_stamp
from cosmos25.data.samples import Listing

MODEL_PARTS = ("vae", "tokenizer", "text_encoder", "transformer")
DATA_PACKAGE = Path(__file__).parents[1]


class LastRun:
    def __init__(self, cache: CacheFolder, model_dir: Path) -> None:
        self.cache = cache
        self.model_dir = model_dir

    def summary_for(self, request: str) -> Summary | None:
        """If it had the same request, and no file has changed since."""
        record = self.cache.read_record(LAST_RUN)
        if record.get("request") != request or record.get("files") != self._files_key():
            return None
        return Summary(*record["outcome"])

    def save(self, request: str, summary: Summary) -> None:
        self.cache.update_record(LAST_RUN, {"request": request, "files": self._files_key(), "outcome": summary})

    def _files_key(self) -> str:
        """It changes with any file of the cache, of the model, or of the code that reads footage."""
        digest = xxhash.xxh3_128(ascii([av.__version__, self.model_dir]).encode())
        ignored = {Path(LOCK).name, Path(LAST_RUN).name}
        model_folders = [self.model_dir / part for part in MODEL_PARTS]
        for top in (self.cache.path, *model_folders, DATA_PACKAGE):
            for folder, _, files in os.walk(top, followlinks=True):
                if not folder.endswith("__pycache__"):
                    stamps = [file_stamp(f"{folder}/{file}") for file in files if file not in ignored]
                    digest.update(str(stamps).encode())
        return digest.hexdigest()


def request_key(listing: Listing, options: CacheOptions) -> str:
    digest = xxhash.xxh3_128()
    pickler = _StampingPickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True  # Otherwise the bytes would depend on which objects are shared.
    typed = replace(options, default_fps=None, earlier_buckets=())  # The cache's own files stand for those.
    pickler.dump((listing, typed, options.default_fps or TRAINED_FPS, options.output_dir / CAPTION_TABLE))
    return digest.hexdigest()


class _StampingPickler(pickle.Pickler):
    """It is used only for a hash, in which a file stands for its path, size and times."""

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Path):
            return None
        stamp = file_stamp(value) if value.is_file() else None
        return ascii([str(value), stamp])
