"""Which episodes the weights have been trained on: in this run, before it was resumed, and before it began."""

from collections.abc import Sequence

from datasets import Dataset

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.cache.reader import Cache
from cosmos25.records.dataset_record import DatasetRecord, merged
from cosmos25.training.base_model import starting_folders
from cosmos25.training.run import Run

MOST_CAPTIONS = 1000


def ancestors(run: Run) -> list[TrainingInfo]:
    """The world models that the run continues."""
    if run.args.dry_run and not (run.checkpoint or run.init_lora):  # It needs no login.
        return []
    folders = [run.checkpoint] if run.checkpoint else starting_folders(run)
    return [info for info in map(TrainingInfo.read, folders) if info.actions]


def trained_before(run: Run) -> set[str]:
    return {episode for info in ancestors(run) for record in info.datasets or () for episode in record.trained}


def describe_datasets(run: Run, caches: Sequence[Cache]) -> tuple[DatasetRecord, ...]:
    """Nothing counts as held out if an ancestor does not say what it saw."""
    earlier = ancestors(run)
    is_known = all(info.knows_its_episodes for info in earlier)
    records = []
    for cache in caches:
        manifest = cache.manifest
        held_out = first_captions(cache.held_out)
        trained = first_captions(cache.rows)
        is_captioned = bool(manifest.caption_model or manifest.corrections)
        captions = dict([*held_out.items(), *trained.items()][:MOST_CAPTIONS]) if is_captioned else {}
        records.append(
            DatasetRecord(
                key=manifest.dataset_key,
                reading=manifest.reading,
                held_out=list(held_out) if is_known else [],
                trained=list(trained),
                has_added_captions=is_captioned or manifest.default_caption is not None,
                default_caption=manifest.default_caption,
                captions=captions,
            )
        )
    return merged([*records, *(record for info in earlier for record in info.datasets or ())])


def knows_its_episodes(run: Run, caches: Sequence[Cache]) -> bool:
    has_keys = all("episode_key" in cache.rows.column_names for cache in caches)
    return has_keys and all(info.knows_its_episodes for info in ancestors(run))


def first_captions(rows: Dataset | None) -> dict[str, str]:
    """By episode. Only a robot's have a key."""
    if not rows or "episode_key" not in rows.column_names:
        return {}
    table = rows.select_columns(["episode_key", "caption"]).to_pandas().drop_duplicates("episode_key")
    return dict(zip(table["episode_key"], table["caption"], strict=True))
