"""From --dataset_name to cache folders: found on disk, fetched from the Hub, or built from raw data."""

import glob
import json
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import datasets
import huggingface_hub as hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from cosmos25.cli.run_settings import Settings
from cosmos25.data.cache_marks import MANIFEST, is_cache, is_cache_manifest
from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.errors import fail
from cosmos25.model.clip_shape import SHAPE_COLUMNS, check_clip_shape
from cosmos25.storage.hub import failing_with

MISSING = "no dataset {!r}, on disk or on the Hub: check the spelling; for a private one run `hf auth login`."


class Source(NamedTuple):
    name: str
    folder: Path  # where its cache is, or will be. Of a cache on the Hub, only the index is there yet
    is_raw: bool
    is_local_cache: bool = False


def find_sources(settings: Settings) -> list[Source]:
    """Each of --dataset_name, with nothing large fetched and nothing encoded."""
    if not settings.dataset_name:
        fail("--dataset_name is missing: pass a cache, or raw data with --height, --width and --num_frames")
    sources = []
    for number, name in enumerate(settings.dataset_name):
        if os.path.exists(name) and is_cache(Path(name)):
            check_index_paths(Path(name))
            sources.append(Source(name, Path(name), is_raw=False, is_local_cache=True))
        elif folder := fetch_cache(name, settings, "index/*"):
            sources.append(Source(name, folder, is_raw=False))
        else:
            sources.append(Source(name, settings.output_dir / f"cache{number or ''}", is_raw=True))
    typed = set(raw_data_flags(settings))
    if not all(source.is_local_cache for source in sources):
        typed.discard("dataset_revision")
    if raw := [source.name for source in sources if source.is_raw]:
        shape = {side: getattr(settings, side) for side in SHAPE_COLUMNS}
        if None in shape.values():
            fail(f"{raw[0]} is raw data, not a cache: add --height, --width and --num_frames, or preprocess it")
        check_clip_shape(**shape)
    elif typed:
        fail(f"--{min(typed)} is for raw data, and a cache is already encoded: drop it, or pass it to preprocess.py")
    return sources


def fetch_cache(name: str, settings: Settings, files: str) -> Path | None:
    """These files of a cache on the Hub, named OWNER/REPO or OWNER/REPO@SUBFOLDER. None for raw data."""
    repo, _, subfolder = name.partition("@")
    if os.path.exists(name) or os.path.exists(repo):
        return None
    if repo.count("/") != 1 or ".." in Path(subfolder).parts:
        fail(MISSING.format(name))
    prefix = f"{subfolder.strip('/')}/".lstrip("/")
    options: dict[str, Any] = {"repo_type": "dataset", "revision": settings.flags.get("dataset_revision")}
    with failing_with(MISSING.format(name)), suppress(RemoteEntryNotFoundError):  # raw data needs no manifest
        if is_cache_manifest(Path(hub.hf_hub_download(repo, prefix + MANIFEST, **options)).read_bytes()):
            patterns = [glob.escape(prefix) + pattern for pattern in (MANIFEST, files)]
            folder = Path(hub.snapshot_download(repo, allow_patterns=patterns, **options), prefix)
            check_index_paths(folder)
            return folder
    return None


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if it cannot be read: opening the cache then says why."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    return {}


def check_index_paths(folder: Path) -> None:
    index = read_manifest(folder).get("index")
    for file in map(str, index.values() if isinstance(index, dict) else ()):
        if Path(file).anchor or ".." in Path(file).parts:
            fail(f"the cache {folder} names an index outside its folder, {file!r}: run preprocess.py on its data")


def may_have_actions(settings: Settings) -> bool:
    """As far as can be told without the network."""
    on_hub = any(name.count("/") == 1 and not os.path.exists(name) for name in settings.dataset_name)
    in_cache = any("actions" in read_manifest(Path(name)) for name in settings.dataset_name)
    return on_hub or in_cache or "action_column" in raw_data_flags(settings)


def raw_data_flags(settings: Settings) -> dict[str, Any]:
    """Those that are not at their defaults."""
    ours = {name: value for name, value in settings.flags.items() if name not in settings.shadowed_flags}
    return {name: ours[name] for name, default in RAW_DATA_DEFAULTS.items() if ours.get(name, default) != default}


def encoding_options(settings: Settings) -> dict[str, Any]:
    shape = {side: getattr(settings, side) for side in SHAPE_COLUMNS}
    model = {"model": settings.pretrained_model_name_or_path, "revision": settings.revision}
    return model | shape | raw_data_flags(settings)


def locate_caches(settings: Settings) -> list[Path]:
    """A whole cache for each of --dataset_name. Raw data is encoded into the output folder."""
    sources = find_sources(settings)
    for source in sources:
        if source.is_raw:
            from cosmos25.data.cache.build import cache_for_training  # slow to import, and caches do not need it

            cache_for_training(source.name, source.folder, **encoding_options(settings))
        elif not source.is_local_cache:
            fetch_cache(source.name, settings, "*")
    return [source.folder for source in sources]


def plan_cache(source: Source, settings: Settings) -> Any:
    """What raw data would become, in the form of a trainer's `Cache` but without its files."""
    from cosmos25.data.cache.build import plan_for_training

    summary = plan_for_training(source.name, source.folder, decode=settings.dry_run, **encoding_options(settings))
    rows: dict[str, list[dict[str, Any]]] = {}
    for clip in summary.clips:
        row = {"source": clip.sample.source, "start_seconds": clip.start_seconds, **clip.bucket._asdict()}
        rows.setdefault(clip.sample.split, []).append(row)
    splits = {split: datasets.Dataset.from_list(found) for split, found in rows.items()}
    manifest = {"text_features": "raw" if settings.flags.get("raw_text") else "projected", **summary.manifest}
    manifest["index"] = {"train": summary.train_index}
    held_out = splits.get("validation", splits.get("test"))
    return SimpleNamespace(
        name=source.name, manifest=manifest, rows=splits["train"], held_out=held_out, summary=summary
    )
