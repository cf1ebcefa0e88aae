"""From --dataset_name to the clips that a run trains on: raw data, held-out clips, caps and blends."""

import argparse
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub.errors import RemoteEntryNotFoundError

from cosmos25.clip_shape import check_clip_shape
from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.errors import fail
from cosmos25.evaluation.split import hold_out
from cosmos25.hub_errors import failing_with
from cosmos25.training.blend import epoch_size

logger = logging.getLogger(__name__)
SHAPE_COLUMNS = ["num_frames", "height", "width"]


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
            from cosmos25.data.build import cache_for_training  # slow to import, and a run on caches never needs it

            folder = cache_for_training(name, args.output_dir / f"cache{number or ''}", **model, **shape, **typed)
        folders.append(folder)
    return folders


def select_clips(caches: Sequence[Any], args: argparse.Namespace) -> int:
    """Narrow each cache's `rows` to what is trained on, set its `held_out`, and return the samples in an epoch."""
    if len({cache.manifest["text_features"] for cache in caches}) > 1:
        fail("some caches hold raw text features and some projected ones: preprocess them all the same way")
    for flag in SHAPE_COLUMNS:
        if (asked := getattr(args, flag)) and not any(asked in cache.rows.unique(flag) for cache in caches):
            fail(f"no clip in the cache has --{flag} {asked}: drop the flag, or preprocess again")
    for number, cache in enumerate(caches):
        if args.eval_fraction == 0:
            cache.held_out = None
        else:
            cache.rows, cache.held_out = hold_out(cache.name, cache.rows, cache.held_out, args.eval_fraction)
        caps = args.max_train_samples or [len(cache.rows)]
        if (cap := caps[number % len(caps)]) < len(cache.rows):
            kept = np.random.default_rng([args.seed, 0, number]).choice(len(cache.rows), cap, replace=False)
            cache.rows = cache.rows.select(np.sort(kept))
        logger.info(f"{cache.name}: {len(cache.rows):,} clips to train on")
    return epoch_size([len(cache.rows) for cache in caches], args.dataset_probs, args.stopping_strategy)


def count_tokens(shape: Any) -> Any:
    """For an index row, or for whole columns of them."""
    return ((shape["num_frames"] - 1) // 4 + 1) * (shape["height"] // 16) * (shape["width"] // 16)


def largest_clip(caches: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    """The cache and the row of a clip with the most tokens."""
    largest = []
    for cache in caches:
        shapes = cache.rows.select_columns(SHAPE_COLUMNS).with_format("pandas")[:]
        largest.append((cache, cache.rows[int(count_tokens(shapes).argmax())]))
    return max(largest, key=lambda clip: count_tokens(clip[1]))
