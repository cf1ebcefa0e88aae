"""Which of the caches' clips a run trains on, and which it holds out."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cosmos25.data.cache.reader import Cache, Row
from cosmos25.errors import InputError
from cosmos25.evaluation.split import BY_CONTENT, hold_out, without_trained_footage
from cosmos25.model.clip_shape import SHAPE_COLUMNS, count_tokens
from cosmos25.training.data.lineage import trained_before
from cosmos25.training.flags import Args
from cosmos25.training.run import Run

logger = logging.getLogger(__name__)
SUBSET_STREAM = 0  # of the run's seed


def select_clips(run: Run, caches: Sequence[Cache]) -> list[Cache]:
    """The caches, narrowed to the run's clips. It reads only their indexes."""
    args = run.args
    check_alike(args, caches)
    selected = []
    for number, cache in enumerate(split_caches(run, caches)):
        rows = cache.rows
        limits = args.max_train_samples or [len(rows)]
        limit = limits[number % len(limits)]
        if limit < len(rows):
            rng = np.random.default_rng([args.seed, SUBSET_STREAM, number])
            rows = rows.select(np.sort(rng.choice(len(rows), limit, replace=False)))
        logger.info(f"{cache.name}: {len(rows):,} clips to train on")
        selected.append(replace(cache, rows=rows))
    return selected


def split_caches(run: Run, caches: Sequence[Cache]) -> list[Cache]:
    """A dataset's own held-out split comes before one that is cut from its training clips."""
    fraction = run.args.eval_fraction
    if fraction == 0:
        return [replace(cache, held_out=None) for cache in caches]
    rule = held_out_by(run)
    seen = trained_before(run) if caches[0].manifest.actions else set()

    def fair(cache: Cache, all_caches: Sequence[Cache]) -> Cache:
        if not cache.held_out or rule != BY_CONTENT:
            return cache
        trained = [each.rows for each in all_caches]
        return replace(cache, held_out=without_trained_footage(cache.name, cache.held_out, cache.rows, trained, seen))

    split = []
    for cache in (fair(cache, caches) for cache in caches):
        if not cache.held_out:
            rows, held_out = hold_out(cache.name, cache.rows, fraction, rule)
            cache = replace(cache, rows=rows, held_out=held_out, held_out_split="train")
        elif fraction:
            logger.info(f"{cache.name} has its own held-out split, which is used in place of --eval_fraction")
        split.append(cache)
    return [fair(cache, split) for cache in split] if len(split) > 1 or seen else split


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
    """A resumed run keeps its split."""
    record = run.checkpoint_info or run.resumed_run
    return str(record.settings["held_out_by"]) if record else BY_CONTENT


def largest_clip(caches: Sequence[Cache]) -> tuple[Cache, Row]:
    """The cache and the row of a clip with the most tokens."""
    largest = []
    for cache in caches:
        shapes = cache.rows.select_columns(SHAPE_COLUMNS).with_format("pandas")[:]
        largest.append((cache, cache.rows[int(np.argmax(count_tokens(shapes)))]))
    return max(largest, key=lambda clip: count_tokens(clip[1]))
