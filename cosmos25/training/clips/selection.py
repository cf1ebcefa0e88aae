"""Which of the caches' clips a run trains on: held-out clips, caps and blends."""

import bisect
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cosmos25.data.cache.checking import damaged_files
from cosmos25.errors import InputError
from cosmos25.evaluation.split import hold_out
from cosmos25.model.clip_shape import SHAPE_COLUMNS, check_clip_shape, count_tokens
from cosmos25.model.files import fingerprint, read_projection
from cosmos25.ranks import on_main
from cosmos25.trainer_types import Cache, Row, Settings
from cosmos25.training.checkpoints.run_record import held_out_by

logger = logging.getLogger(__name__)


def check_files(caches: Sequence[Cache]) -> None:
    for cache in caches:
        for rows in filter(None, (cache.rows, cache.held_out)):
            if damaged := on_main(damaged_files, cache.folder, rows):
                more = f" and {len(damaged) - 5} more" * (len(damaged) > 5)
                raise InputError(
                    f"the cache {cache.name} is damaged ({'; '.join(damaged[:5])}{more}): run preprocess.py on it again"
                )


def check_fingerprints(caches: Sequence[Cache], model_dir: Path) -> None:
    for cache in caches:
        for part, made_with in cache.manifest["fingerprints"].items():
            ours = fingerprint(model_dir, part)
            if ours is None:
                logger.info(f"This model's {part} is not on disk, so the cache is not compared with it")
            elif made_with not in (None, ours):
                raise InputError(
                    f"the cache {cache.name} was made for other weights (its {part} differs): preprocess it again"
                )


def match_caches(caches: Sequence[Cache], model_dir: Path) -> None:
    """Refuse a cache that was made for other weights, and give it this model's text for a dropped caption."""
    _, bias = read_projection(model_dir)
    check_fingerprints(caches, model_dir)
    for cache in caches:
        if cache.manifest["text_features"] != "raw":  # A dropped caption is zeros before the projection.
            cache.null_text = torch.nn.functional.gelu(bias.float())


def select_clips(caches: Sequence[Cache], settings: Settings) -> None:
    """Narrow each cache's `rows` to what is trained on, and set its `held_out`."""
    if len({cache.manifest["text_features"] for cache in caches}) > 1:
        raise InputError("some caches hold raw text features and some projected ones: preprocess them all the same way")
    if (
        len({frozenset([*cache.manifest.get("extras", ()), *cache.manifest.get("aligned", ())]) for cache in caches})
        > 1
    ):
        raise InputError(
            "the caches hold different extra columns: give them all the same --extra_column and --aligned_column"
        )
    by_episode = held_out_by(settings) == "episode"
    for flag in SHAPE_COLUMNS:
        if (asked := getattr(settings, flag)) and not any(asked in cache.rows.unique(flag) for cache in caches):
            raise InputError(f"no clip in the cache has --{flag} {asked}: drop the flag, or preprocess again")
    for number, cache in enumerate(caches):
        if settings.eval_fraction == 0:
            cache.held_out = None
        else:
            cache.rows, cache.held_out = hold_out(
                cache.name, cache.rows, cache.held_out, settings.eval_fraction, by_episode
            )
        caps = settings.max_train_samples or [len(cache.rows)]
        if (cap := caps[number % len(caps)]) < len(cache.rows):
            kept = np.random.default_rng([settings.seed, 0, number]).choice(len(cache.rows), cap, replace=False)
            cache.rows = cache.rows.select(np.sort(kept))
        logger.info(f"{cache.name}: {len(cache.rows):,} clips to train on")
    set_blend(caches, settings.dataset_probs)


def samples_in_epoch(caches: Sequence[Cache], settings: Settings) -> int:
    return epoch_size([len(cache.rows) for cache in caches], settings.dataset_probs, settings.stopping_strategy)


def set_blend(caches: Sequence[Cache], shares: Sequence[float] | None) -> None:
    weights = shares or [len(cache.rows) for cache in caches]
    caches[0].blend = partial(locate_in_blend, weights=weights) if len(caches) > 1 else None


def largest_clip(caches: Sequence[Cache]) -> tuple[Cache, Row]:
    """The cache and the row of a clip with the most tokens."""
    largest = []
    for cache in caches:
        shapes = cache.rows.select_columns(SHAPE_COLUMNS).with_format("pandas")[:]
        largest.append((cache, cache.rows[int(np.argmax(count_tokens(shapes)))]))
    return max(largest, key=lambda clip: count_tokens(clip[1]))


def largest_shape(caches: Sequence[Cache], settings: Settings) -> tuple[int, int, int]:
    """Without caches, the typed one."""
    row: Mapping = largest_clip(caches)[1] if caches else vars(settings)
    frames, height, width = (row[side] for side in SHAPE_COLUMNS)
    if None in (frames, height, width):
        raise InputError("--dry_run needs data or a shape: pass --dataset_name, or --height, --width and --num_frames")
    check_clip_shape(height, width, frames)
    return frames, height, width


def counts_among(samples: int, weights: Sequence[float]) -> list[int]:
    """How many of the run's first `samples` come from each dataset.

    The first dataset takes evenly spaced places, the second evenly spaced ones among the rest, and so on. So every
    stretch of the run has the asked shares, and nothing has to be replayed to resume.
    """
    shares = [Fraction(weight) for weight in weights]
    counts = []
    for dataset, weight in enumerate(shares):
        count = math.floor(samples * weight / sum(shares[dataset:]) + Fraction(1, 2)) if weight else 0
        counts.append(count)
        samples -= count
    return counts


def locate_in_blend(index: int, weights: Sequence[float]) -> tuple[int, int]:
    """(the dataset that sample `index` comes from, how many samples that dataset gave before it)."""
    before = counts_among(index, weights)
    dataset = int(np.subtract(counts_among(index + 1, weights), before).argmax())
    return dataset, before[dataset]


def epoch_size(sizes: Sequence[int], shares: Sequence[float] | None, strategy: str) -> int:
    """The samples until the first dataset, or every dataset, has given each of its clips."""
    weights = shares or sizes
    ends = [
        bisect.bisect_left(range(sys.maxsize), size, key=lambda samples: counts_among(samples, weights)[dataset])
        for dataset, size in enumerate(sizes)
        if weights[dataset]
    ]
    return min(ends) if strategy == "first_exhausted" else max(ends)
