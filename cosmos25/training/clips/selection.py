"""Which of the caches' clips a run trains on: held-out clips, caps and blends."""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from cosmos25.errors import fail
from cosmos25.evaluation.split import hold_out
from cosmos25.model.clip_shape import SHAPE_COLUMNS, count_tokens
from cosmos25.training.clips.blend import epoch_size

logger = logging.getLogger(__name__)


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


def largest_clip(caches: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    """The cache and the row of a clip with the most tokens."""
    largest = []
    for cache in caches:
        shapes = cache.rows.select_columns(SHAPE_COLUMNS).with_format("pandas")[:]
        largest.append((cache, cache.rows[int(count_tokens(shapes).argmax())]))
    return max(largest, key=lambda clip: count_tokens(clip[1]))
