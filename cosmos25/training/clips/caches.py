"""From --dataset_name to cache folders: found on disk, fetched from the Hub, or built from raw data."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.errors import fail
from cosmos25.model.clip_shape import SHAPE_COLUMNS, check_clip_shape
from cosmos25.storage.hub import failing_with


def locate_cache(name: str) -> Path | None:
    """A cache's folder, fetched from the Hub if need be. None for raw data."""
    source = name if os.path.exists(name) else name.split("@")[0]
    if os.path.exists(source):
        return Path(name) if Path(name, "manifest.json").is_file() else None
    missing = f"no dataset {name!r}, on disk or on the Hub: check the spelling; for a private one run `hf auth login`."
    if source.count("/") != 1:
        fail(missing)
    with failing_with(missing), suppress(RemoteEntryNotFoundError):  # raw data has no manifest
        hub.hf_hub_download(source, "manifest.json", repo_type="dataset")
        return Path(hub.snapshot_download(source, repo_type="dataset"))
    return None


def locate_caches(args: argparse.Namespace) -> list[Path]:
    """A cache folder for each of --dataset_name. Raw data is encoded into the output folder."""
    if not (located := [locate_cache(name) for name in args.dataset_name]):
        fail("--dataset_name is missing: pass a cache, or raw data with --height, --width and --num_frames")
    shape = {flag: getattr(args, flag) for flag in SHAPE_COLUMNS}
    model = {"model": args.pretrained_model_name_or_path, "revision": args.revision}
    typed = {flag: vars(args)[flag] for flag, default in RAW_DATA_DEFAULTS.items() if vars(args)[flag] != default}
    if typed and all(located):
        fail(f"--{min(typed)} is for raw data, and a cache is already encoded: drop it, or pass it to preprocess.py")
    folders = []
    for number, (name, folder) in enumerate(zip(args.dataset_name, located, strict=True)):
        if folder is None:
            if None in shape.values():
                fail(f"{name} is raw data (no manifest.json): add --height, --width and --num_frames, or preprocess it")
            check_clip_shape(**shape)
            from cosmos25.data.cache.build import (
                cache_for_training,  # slow to import, and a run on caches never needs it
            )

            folder = cache_for_training(name, args.output_dir / f"cache{number or ''}", **model, **shape, **typed)
        folders.append(folder)
    return folders
