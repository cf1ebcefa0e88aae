"""From --dataset_name to cache folders: found on disk, fetched from the Hub, or built from raw data."""

import glob
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import datasets
import huggingface_hub as hub
import pyarrow.parquet
from huggingface_hub.errors import RemoteEntryNotFoundError

from cosmos25.data.cache.captioning import unapplied_corrections
from cosmos25.data.cache.checking import damaged_files
from cosmos25.data.cache.folder import LAST_RUN
from cosmos25.data.cache.summary import Summary
from cosmos25.data.cache_marks import MANIFEST, is_cache, is_cache_manifest
from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.data.sources.hub_tree import list_file_of
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import SHAPE_COLUMNS, check_clip_shape
from cosmos25.ranks import on_each_machine
from cosmos25.storage.hub import failing_with
from cosmos25.trainer_types import Cache, Record, Settings
from cosmos25.training.checkpoints.run_record import record_before_resuming

logger = logging.getLogger(__name__)
UNCOMPARED = {"model": None, "revision": None}  # The weights are compared by their fingerprints.
MISSING = "no dataset {!r}, on disk or on the Hub: check the spelling; for a private one run `hf auth login`."


@dataclass
class Source:
    """One of --dataset_name."""

    name: str
    folder: Path  # where its cache is, or will be. Of a cache on the Hub, only the index is there yet
    settings: Settings
    is_raw: bool = False
    is_local_cache: bool = False
    revision: str | None = None  # on the Hub: the commit, once that is known
    alarm: str | None = None  # of the summary of raw data

    def manifest(self) -> Record:
        return self.plan().manifest if self.is_raw else read_manifest(self.folder)

    def index_name(self) -> str | None:
        """It stands for the training clips and their captions. That of raw data may be unknown until it is encoded."""
        return self.plan().train_index if self.is_raw else self.manifest().get("index", {}).get("train")

    def plan(self, decode: bool = False) -> Summary:
        from cosmos25.data.cache.build import plan_for_training  # slow to import, and caches do not need it

        return plan_for_training(
            self.name, self.folder, decode=decode, fetch=not self.settings.dry_run, **self._options()
        )

    def encode(self) -> None:
        from cosmos25.data.cache.build import encode_for_training

        self.alarm = encode_for_training(self.name, self.folder, self.settings.samples_seen, **self._options()).alarm
        self.revision = read_manifest(self.folder).get("dataset_commit")

    def fetch_whole(self) -> None:
        if not self.is_raw and not self.is_local_cache:
            on_each_machine(fetch_cache, self.name, self.revision, "*")

    def open_index(self, read_cache: Callable[[str, Path], Cache]) -> Cache:
        """Raw data is encoded into the output folder or, in a dry run, only planned."""
        if self.is_raw and self.settings.dry_run:
            return cast(Cache, PlannedCache(self.name, self.plan(decode=True)))
        if self.is_raw:
            self.encode()
        elif count := unapplied_corrections(self.folder):
            logger.warning(f"{count} corrections in {self.name}'s captions.csv are not trained on: preprocess it again")
        return read_cache(self.name, self.folder)

    def _options(self) -> Record:
        return encoding_options(self.settings) | {"dataset_revision": self.revision}


def find_source(number: int, name: str, settings: Settings) -> Source:
    """A resumed run stays at the commit that it read, and needs no Hub while its own cache is whole."""
    if os.path.exists(name) and is_cache(Path(name)):
        check_index(Path(name))
        return Source(name, Path(name), settings, is_local_cache=True)
    own_cache = settings.output_dir / f"cache{number or ''}"
    revision = settings.flags.get("dataset_revision")
    repo = name.partition("@")[0]
    is_local = os.path.exists(name) or os.path.exists(repo)
    record = record_before_resuming(settings)
    before = Settings(record.get("flags", {}) | {"shadowed_flags": settings.shadowed_flags})
    if revision == before.flags.get("dataset_revision"):
        revision = record.get("dataset_commits", {}).get(name, revision)
    # Local data is read again, unless an earlier release made the cache: it may have read the same data otherwise.
    is_read_again = is_local and ((own_cache / LAST_RUN).exists() or settings.resume_with_changes)
    names_before = [os.path.abspath(each) for each in before.dataset_name or ()]
    may_reuse = not is_read_again and names_before[number : number + 1] == [os.path.abspath(name)]
    is_made_alike = encoding_options(before) | UNCOMPARED == encoding_options(settings) | UNCOMPARED
    if may_reuse and is_made_alike and is_whole(own_cache, record["settings"].get("dataset_name", [])):
        logger.info(f"Resuming on the run's own cache, without reading {name} again")
        return Source(name, own_cache, settings, is_local_cache=True, revision=revision)
    is_raw = is_local or (record and repo.count("/") == 1 and list_file_of(repo, revision).exists())
    if not is_raw and (found := fetch_cache(name, revision, "index/*")):
        return Source(name, found[0], settings, revision=found[1])
    return Source(name, own_cache, settings, is_raw=True, revision=revision)


def is_whole(cache: Path, trained_on: list[str]) -> bool:
    """Whether the run's own cache is as the run left it."""
    index = read_manifest(cache).get("index", {})
    if not any(each.endswith(f" {index.get('train')}") for each in trained_on) or unapplied_corrections(cache):
        return False
    with suppress(OSError, ValueError):
        return not any(
            damaged_files(cache, pyarrow.parquet.ParquetFile(cache / file).read()) for file in index.values()
        )
    return False


def find_sources(settings: Settings) -> list[Source]:
    """Each of --dataset_name, with nothing large fetched and nothing encoded."""
    if not settings.dataset_name:
        raise InputError("--dataset_name is missing: pass a cache, or raw data with --height, --width and --num_frames")
    sources = [find_source(number, name, settings) for number, name in enumerate(settings.dataset_name)]
    typed = set(raw_data_flags(settings))
    if not all(source.is_local_cache for source in sources):
        typed.discard("dataset_revision")
    if raw := [source.name for source in sources if source.is_raw]:
        shape = {side: getattr(settings, side) for side in SHAPE_COLUMNS}
        if None in shape.values():
            raise InputError(
                f"{raw[0]} is raw data, not a cache: add --height, --width and --num_frames, or preprocess it"
            )
        check_clip_shape(**shape)
    elif typed and not any(source.is_local_cache and Path(source.name) != source.folder for source in sources):
        raise InputError(
            f"--{min(typed)} is for raw data, and a cache is already encoded: drop it, or pass it to preprocess.py"
        )
    return sources


def fetch_cache(name: str, revision: str | None, files: str) -> tuple[Path, str] | None:
    """The folder and the commit of these files of a cache on the Hub, OWNER/REPO[@SUBFOLDER]. None for raw data."""
    repo, _, subfolder = name.partition("@")
    if repo.count("/") != 1 or ".." in Path(subfolder).parts:
        raise InputError(MISSING.format(name))
    prefix = f"{subfolder.strip('/')}/".lstrip("/")
    options: Record = {"repo_type": "dataset", "revision": revision}
    with failing_with(MISSING.format(name)), suppress(RemoteEntryNotFoundError):  # raw data needs no manifest
        if is_cache_manifest(Path(hub.hf_hub_download(repo, prefix + MANIFEST, **options)).read_bytes()):
            patterns = [glob.escape(prefix) + pattern for pattern in (MANIFEST, files)]
            snapshot = Path(hub.snapshot_download(repo, allow_patterns=patterns, **options))
            check_index(snapshot / prefix)
            return snapshot / prefix, snapshot.name
    return None


def read_manifest(folder: Path) -> Record:
    """Empty if it cannot be read: opening the cache then says why."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    return {}


def check_index(folder: Path) -> None:
    if not (manifest := read_manifest(folder)):
        raise InputError(f"the cache {folder} is damaged, or unfinished: run preprocess.py on it again")
    index = manifest.get("index")
    for file in map(str, index.values() if isinstance(index, dict) else ()):
        if Path(file).anchor or ".." in Path(file).parts:
            raise InputError(
                f"the cache {folder} names an index outside its folder, {file!r}: run preprocess.py on its data"
            )
        try:
            pyarrow.parquet.read_metadata(folder / file)
        except (OSError, ValueError) as error:
            raise InputError(f"the cache {folder} is damaged: run preprocess.py on it again ({error})") from error


def may_have_actions(settings: Settings) -> bool:
    """As far as can be told without the network."""
    on_hub = any(name.count("/") == 1 and not os.path.exists(name) for name in settings.dataset_name)
    in_cache = any("actions" in read_manifest(Path(name)) for name in settings.dataset_name)
    return on_hub or in_cache or "action_column" in raw_data_flags(settings)


def raw_data_flags(settings: Settings) -> Record:
    """Those that are not at their defaults."""
    ours = {name: value for name, value in settings.flags.items() if name not in settings.shadowed_flags}
    return {name: ours[name] for name, default in RAW_DATA_DEFAULTS.items() if ours.get(name, default) != default}


def encoding_options(settings: Settings) -> Record:
    shape = {side: getattr(settings, side) for side in SHAPE_COLUMNS}
    model = {"model": settings.pretrained_model_name_or_path, "revision": settings.revision}
    return model | shape | raw_data_flags(settings)


class PlannedCache:
    """What raw data would become, in the form of a trainer's `Cache` but without its files."""

    def __init__(self, name: str, summary: Summary) -> None:
        self.name, self.summary, self.manifest = name, summary, summary.manifest
        rows = defaultdict(list)
        for clip in summary.clips:
            row = {"source": clip.sample.source, "start_seconds": clip.start_seconds, **clip.bucket._asdict()}
            rows[clip.sample.split].append(row)
        splits = {split: datasets.Dataset.from_list(found) for split, found in rows.items()}
        self.rows = splits["train"]
        self.held_out = splits.get("validation", splits.get("test"))
