"""Set some source videos aside, never to be trained on."""

import itertools
import logging

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cosmos25.data.cache.index import episode_ids
from cosmos25.data.held_out import split_hash

logger = logging.getLogger(__name__)
DEFAULT_FRACTION = 0.03
MOST_NAMES = 8


def hold_out(
    name: str,
    rows: datasets.Dataset,
    own_split: datasets.Dataset | None,
    fraction: float | None,
    by_episode: bool = True,
) -> tuple[datasets.Dataset, datasets.Dataset | None]:
    """(rows to train on, held-out rows). A video's side follows from its name alone, not the seed or the others."""
    table = rows.with_format("arrow")[:]
    if own_split is not None and len(own_split):
        if fraction:
            logger.info(f"{name} has its own held-out split, which is used in place of --eval_fraction")
        in_both = pc.is_in(own_split.with_format("arrow")[:]["source"], table["source"].combine_chunks())
        if count := pc.sum(in_both).as_py():
            logger.warning(f"{count} held-out clips of {name} come from videos that it also trains on")
        return rows, own_split
    names = episode_ids(table) if by_episode else table["source"].to_pylist()
    places = np.fromiter(map(split_hash, names), np.float64, len(names))
    videos = np.unique(places)
    limit = DEFAULT_FRACTION if fraction is None else fraction
    spared = np.count_nonzero(videos < limit)
    if fraction and len(videos) > 1 and spared in (0, len(videos)):
        limit = videos[1 if spared == 0 else -1]
        logger.info(f"{name} is small for --eval_fraction {fraction:g}, so one video is moved to fill the empty side")
    elif spared in (0, len(videos)) or (fraction is None and len(videos) * limit < 1):
        advice = " A higher --eval_fraction spares some." if len(videos) > 1 else ""
        logger.info(f"{name} is too small to spare any of its {len(videos)} videos: no held-out loss on it.{advice}")
        return rows, None
    is_held = places < limit
    held = list(dict.fromkeys(itertools.compress(names, is_held)))
    listed = ", ".join(held[:MOST_NAMES]) + (" and others" if len(held) > MOST_NAMES else "")
    logger.info(f"Holding out {len(held)} of the {len(videos)} videos of {name}: {listed}")
    return _view(table, ~is_held), _view(table, is_held)


def _view(table: pa.Table, keep: np.ndarray) -> datasets.Dataset:
    """Slices of the table. `Dataset.filter` would copy the captions, and `select` makes reading a column slow."""
    edges = np.flatnonzero(np.diff(keep, prepend=False, append=False)).tolist()
    runs = (table.slice(start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True))
    batches = list(itertools.chain.from_iterable(run.to_batches() for run in runs))
    fingerprint = datasets.fingerprint.generate_random_fingerprint()  # or `datasets` would hash the whole table
    return datasets.Dataset(pa.Table.from_batches(batches, table.schema), fingerprint=fingerprint)
