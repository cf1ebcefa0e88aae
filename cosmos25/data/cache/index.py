"""A cache's index: a Parquet file for each split, with a row for each clip. See docs/file-formats.md."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cosmos25.data.cache.file_names import FileNames
from cosmos25.data.clip import Clip
from cosmos25.data.held_out import episode_key
from cosmos25.migrations import episode_id_from_source

SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "caption": pa.string(),
        "captions": pa.list_(pa.string()),
        "start_seconds": pa.float64(),
        "num_frames": pa.int32(),
        "height": pa.int32(),
        "width": pa.int32(),
        "latent_file": pa.string(),
        "text_files": pa.list_(pa.string()),
        "extra_file": pa.string(),
        "extra_text": pa.string(),
        "episode": pa.string(),
        "episode_key": pa.string(),
    }
)


class IndexRow(TypedDict, total=False):
    """All rows of a cache have the same keys. It has the last four only with extra data, episodes or actions."""

    source: str
    caption: str
    captions: list[str]
    start_seconds: float
    num_frames: int
    height: int
    width: int
    latent_file: str
    text_files: list[str]
    extra_file: str
    extra_text: str
    episode: str | None
    episode_key: str | None


def episode_ids(index: pa.Table) -> list[str]:
    """For each row. Rows with the same one stay on one side of the held-out split."""
    if "episode" in index.column_names:
        return pc.coalesce(index["episode"], index["source"]).to_pylist()
    return list(map(episode_id_from_source, index["source"].to_pylist()))


def index_rows(clips: Sequence[Clip], names: FileNames) -> dict[str, list[IndexRow]]:
    """By split."""
    has_episodes = any(clip.sample.episode for clip in clips)
    keys = {sample: episode_key(sample) for sample in {clip.sample for clip in clips}}
    rows = defaultdict(list)
    for clip in clips:
        row = IndexRow(
            source=clip.source,
            caption=clip.captions[0] if clip.captions else "",  # In a preview, a model may have yet to write it.
            captions=list(clip.captions),
            start_seconds=clip.start_seconds,
            num_frames=clip.bucket.num_frames,
            height=clip.bucket.height,
            width=clip.bucket.width,
            latent_file=names.latent_file(clip),
            text_files=list(map(names.text_file, clip.captions)),
        )
        if clip.extra_key:
            row["extra_file"] = names.extra_file(clip)
            row["extra_text"] = clip.extra_text
        if has_episodes:
            row["episode"] = clip.sample.episode
        if keys[clip.sample]:
            row["episode_key"] = keys[clip.sample]
        rows[clip.sample.split].append(row)
    return dict(rows)


def index_table(rows: list[IndexRow]) -> pa.Table:
    schema = pa.schema(column for column in SCHEMA if column.name in rows[0])
    return pa.Table.from_pylist(rows, schema)


def index_names(rows_by_split: Mapping[str, list[IndexRow]]) -> dict[str, str]:
    return {split: f"index/{split}-{_rows_key(rows)}.parquet" for split, rows in rows_by_split.items()}


def index_files(rows_by_split: Mapping[str, list[IndexRow]], names: Mapping[str, str]) -> dict[str, bytes]:
    files = {}
    for split, rows in rows_by_split.items():
        sink = pa.BufferOutputStream()
        pq.write_table(index_table(rows), sink)
        files[names[split]] = sink.getvalue().to_pybytes()
    return files


def _rows_key(rows: list[IndexRow]) -> str:
    """As by `content_key(rows)`, without holding the text of millions of rows.

    Stored runs resume only on the index name that they recorded, so the two `episode` columns have no part in it.
    """
    digest = hashlib.sha256(b"[[")
    separator = b""
    for row in rows:
        hashed = row.copy()
        hashed.pop("episode", None)
        hashed.pop("episode_key", None)
        digest.update(separator + json.dumps(hashed, sort_keys=True).encode())
        separator = b", "
    digest.update(b"]]")
    return digest.hexdigest()[:16]
