"""Which of the caches' clips a run trains on, and which it holds out."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cosmos25.data.cache.reader import Cache, Row
from cosmos25.errors import InputError
from cosmos25.evaluation.split import hold_out
from cosmos25.model.clip_shape import SHAPE_COLUMNS, count_tokens
from cosmos25.training.flags import Args
from cosmos25.training.run import Run

logger = logging.getLogger(__name__)
SUBSET_STREAM = 0  # of the run's seed


def select_clips(run: Run, caches: Sequence[Cache]) -> list[Cache]:
    """The caches, narrowed to the run's clips. It reads only their indexes."""
    args = run.args
    check_alike(args, caches)
    selected = []
    for number, cache in enumerate(caches):
        rows, held_out = cache.rows, None
        if args.eval_fraction != 0:
            by_episode = held_out_by(run) == "episode"
            rows, held_out = hold_out(cache.name, rows, cache.held_out, args.eval_fraction, by_episode)
        limits = args.max_train_samples or [len(rows)]
        limit = limits[number % len(limits)]
        if limit < len(rows):
            rng = np.random.default_rng([args.seed, SUBSET_STREAM, number])
            rows = rows.select(np.sort(rng.choice(len(rows), limit, replace=False)))
        logger.info(f"{cache.name}: {len(rows):,} clips to train on")
        selected.append(replace(cache, rows=rows, held_out=held_out))
    return selected


def check_alike(args: Args, caches: Sequence[Cache]) -> None:
    manifests = [cache.manifest for cache in caches]
    if len({manifest.text_features for manifest in manifests}) > 1:
        raise InputError("some caches hold raw text features and some projected ones: preprocess them the same way")
    if len({frozenset([*manifest.extras, *manifest.aligned]) for manifest in manifests}) > 1:
        raise InputError(
            "the caches hold different extra columns: give all the same --extra_column and --aligned_column"
        )
    for side in SHAPE_COLUMNS:
        typed = getattr(args, side)
        if typed and not any(typed in cache.rows.unique(side) for cache in caches):
            raise InputError(f"no clip in the cache has --{side} {typed}: drop the flag, or preprocess again")


def held_out_by(run: Run) -> str:
    """Whether episodes or single videos are held out. A resumed run keeps its split."""
    return str(run.checkpoint_info.settings["held_out_by"]) if run.checkpoint_info else "episode"


def largest_clip(caches: Sequence[Cache]) -> tuple[Cache, Row]:
    """The cache and the row of a clip with the most tokens."""
    largest = []
    for cache in caches:
        shapes = cache.rows.select_columns(SHAPE_COLUMNS).with_format("pandas")[:]
        largest.append((cache, cache.rows[int(np.argmax(count_tokens(shapes)))]))
    return max(largest, key=lambda clip: count_tokens(clip[1]))
