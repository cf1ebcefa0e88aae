"""Set some source videos aside, never to be trained on."""

import itertools
import logging
from collections.abc import Collection, Sequence

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cosmos25.data.cache.index import episode_ids
from cosmos25.data.held_out import split_hash

logger = logging.getLogger(__name__)
DEFAULT_FRACTION = 0.03
# By default at least this many videos are held out, unless that is more than a fifth of them.
FEW_VIDEOS = 4
FEW_EPISODES = 20  # of a robot, whose verdicts and starts need more
MOST_SHARE = 0.2
MOST_NAMES = 8
# What stays on one side: a file, the files of an episode, or those and their copies. A resumed run keeps its rule.
BY_VIDEO, BY_EPISODE, BY_CONTENT = "video", "episode", "content"


def hold_out(
    name: str, rows: datasets.Dataset, fraction: float | None, rule: str = BY_CONTENT
) -> tuple[datasets.Dataset, datasets.Dataset | None]:
    """(rows to train on, held-out rows). Videos are held out in an order that follows from their names alone."""
    table = rows.with_format("arrow")[:]
    names = table["source"].to_pylist() if rule == BY_VIDEO else episode_ids(table)
    if rule == BY_CONTENT:
        names = names_of_originals(names, table["latent_file"].to_pylist())
    places = np.fromiter(map(split_hash, names), np.float64, len(names))
    videos, clip_counts = np.unique(places, return_counts=True)

    count = int(np.count_nonzero(videos < (DEFAULT_FRACTION if fraction is None else fraction)))
    if fraction:
        count = min(max(count, 1), len(videos) - 1)
    elif rule == BY_CONTENT:
        few = FEW_EPISODES if "episode_key" in table.column_names else FEW_VIDEOS
        count = max(count, min(few, int(MOST_SHARE * len(videos))))
        count = min(count, len(videos) - 1)
        videos = videos[np.argsort(clip_counts > 2 * MOST_SHARE * len(rows), kind="stable")]  # The main take stays.
    elif len(videos) * DEFAULT_FRACTION < 1:
        count = 0
    if not count:
        return rows, None

    is_held = np.isin(places, videos[:count])
    held = list(dict.fromkeys(itertools.compress(names, is_held)))
    listed = ", ".join(held[:MOST_NAMES]) + (" and others" if len(held) > MOST_NAMES else "")
    logger.info(f"Holding out {len(held)} of the {len(videos)} videos of {name}: {listed}")
    return _view(table, ~is_held), _view(table, is_held)


def names_of_originals(names: list[str], latent_files: list[str]) -> list[str]:
    """Videos that share a clip are copies, since its file is named by its content. They get the first's name."""
    clips = pd.DataFrame({"name": names, "file": latent_files})
    numbers, originals = pd.factorize(clips["name"], sort=True)
    clips["original"] = numbers
    while True:
        by_file = clips.groupby("file")["original"].transform("min")
        by_name = by_file.groupby(numbers).transform("min")
        if by_name.equals(clips["original"]):
            return originals[by_name].tolist()
        clips["original"] = by_name


def without_trained_footage(
    name: str,
    held_out: datasets.Dataset,
    own_rows: datasets.Dataset,
    all_rows: Sequence[datasets.Dataset],
    trained_before: Collection[str] = (),
) -> datasets.Dataset | None:
    """Leave out the videos that their own dataset trains on, that any has a copy of, or that the weights have seen."""
    table = held_out.with_format("arrow")[:]
    is_trained = pc.is_in(table["source"], _column(own_rows, "source"))
    for rows in all_rows:
        is_trained = pc.or_(is_trained, pc.is_in(table["latent_file"], _column(rows, "latent_file")))
    if trained_before and "episode_key" in table.column_names:
        is_trained = pc.or_(is_trained, pc.is_in(table["episode_key"], pa.array(list(trained_before))))
    sources = pc.unique(table["source"].filter(is_trained))
    if not len(sources):
        return held_out
    logger.info(
        f"{len(sources)} held-out videos of {name} are not measured, since they or their copies are or were trained on"
    )
    is_fair = ~pc.is_in(table["source"], sources).to_numpy()
    return _view(table, is_fair) if is_fair.any() else None


def _column(rows: datasets.Dataset, name: str) -> pa.Array:
    return rows.select_columns(name).with_format("arrow")[:][name].combine_chunks()


def _view(table: pa.Table, keep: np.ndarray) -> datasets.Dataset:
    """Slices of the table. `Dataset.filter` would copy the captions, and `select` makes reading a column slow."""
    edges = np.flatnonzero(np.diff(keep, prepend=False, append=False)).tolist()
    runs = (table.slice(start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True))
    batches = list(itertools.chain.from_iterable(run.to_batches() for run in runs))
    fingerprint = datasets.fingerprint.generate_random_fingerprint()  # or `datasets` would hash the whole table
    return datasets.Dataset(pa.Table.from_batches(batches, table.schema), fingerprint=fingerprint)
