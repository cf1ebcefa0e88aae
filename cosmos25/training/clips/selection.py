"""Which of the caches' clips a run trains on: held-out clips, caps and blends."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cosmos25.cli.run_settings import Settings
from cosmos25.data.cache.checking import damaged_files
from cosmos25.errors import fail
from cosmos25.evaluation.split import hold_out
from cosmos25.model.clip_shape import SHAPE_COLUMNS, count_tokens
from cosmos25.model.files import fingerprint, locate_model
from cosmos25.ranks import on_main
from cosmos25.training.checkpoints.run_record import held_out_by
from cosmos25.training.clips.blend import epoch_size

logger = logging.getLogger(__name__)


def check_files(caches: Sequence[Any]) -> None:
    for cache in caches:
        for rows in filter(None, (cache.rows, cache.held_out)):
            if damaged := on_main(damaged_files, cache.folder, rows):
                more = f" and {len(damaged) - 5} more" * (len(damaged) > 5)
                fail(
                    f"the cache {cache.name} is damaged ({'; '.join(damaged[:5])}{more}): run preprocess.py on it again"
                )


def check_fingerprints(caches: Sequence[Any], settings: Settings) -> None:
    """For a dry run, which compares only with weights that are already here. A real run's trainer does it itself."""
    name = settings.pretrained_model_name_or_path
    for cache in caches if name == "miniature" or Path(name).is_dir() else ():
        for part, made_with in cache.manifest["fingerprints"].items():
            if made_with and fingerprint(locate_model(name, None, ()), part) not in (None, made_with):
                fail(f"the cache {cache.name} was made for other weights (its {part} differs): preprocess it again")


def select_clips(caches: Sequence[Any], settings: Settings) -> int:
    """Narrow each cache's `rows` to what is trained on, set its `held_out`, and return the samples in an epoch."""
    if len({cache.manifest["text_features"] for cache in caches}) > 1:
        fail("some caches hold raw text features and some projected ones: preprocess them all the same way")
    if len({tuple(sorted(cache.manifest.get("extras", ()))) for cache in caches}) > 1:
        fail("the caches hold different extra columns: preprocess them all with the same --extra_column")
    by_episode = held_out_by(settings) == "episode"
    for flag in SHAPE_COLUMNS:
        if (asked := getattr(settings, flag)) and not any(asked in cache.rows.unique(flag) for cache in caches):
            fail(f"no clip in the cache has --{flag} {asked}: drop the flag, or preprocess again")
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
    return epoch_size([len(cache.rows) for cache in caches], settings.dataset_probs, settings.stopping_strategy)


def largest_clip(caches: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    """The cache and the row of a clip with the most tokens."""
    largest = []
    for cache in caches:
        shapes = cache.rows.select_columns(SHAPE_COLUMNS).with_format("pandas")[:]
        largest.append((cache, cache.rows[int(count_tokens(shapes).argmax())]))
    return max(largest, key=lambda clip: count_tokens(clip[1]))
