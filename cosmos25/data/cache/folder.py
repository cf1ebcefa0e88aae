"""The cache folder: where things go, and how they get there whole or not at all. See docs/cache-format.md."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from filelock import FileLock, Timeout
from huggingface_hub import DatasetCard

from cosmos25.data.cache.checking import damage_of
from cosmos25.data.cache_marks import MANIFEST, STATE_FOLDER, is_cache
from cosmos25.data.keys import RECIPE_VERSION
from cosmos25.data.sources.file_tree import is_litter
from cosmos25.errors import InputError
from cosmos25.storage.outputs import check_replaceable, failing_to_write, write_file

FORMAT_VERSION = 1
CARD, REPORT = "README.md", "report.html"
THUMBNAILS = f"{STATE_FOLDER}/thumbnails"
INSPECTIONS = f"{STATE_FOLDER}/files-{RECIPE_VERSION}.json"
SHOTS = f"{STATE_FOLDER}/shots-{RECIPE_VERSION}.2.json"  # The last number rises when the detector changes.
LOOKS = f"{STATE_FOLDER}/looks.json"
TRUNCATIONS = f"{STATE_FOLDER}/truncated.json"
LAST_RUN = f"{STATE_FOLDER}/last-run.json"
CHECKED = f"{STATE_FOLDER}/checked.json"
# What a cache names by content, and what a kill leaves half written. No other file in a cache is ever deleted.
OWN_FILE = re.compile(r"(.*/)?([0-9a-f]{32}\.\w+|\.[0-9a-f]{32}\.draft|\w+-[0-9a-f]{16}\.parquet)")
INDEX_SCHEMA = pa.schema(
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
    }
)
EXTRA_SCHEMA = pa.schema({"extra_file": pa.string(), "extra_text": pa.string()})
IndexRow = dict[str, Any]  # By the columns of these two.
CARD_TEXT = """
# Cosmos-Predict2.5 training cache

Video latents and text features, with an index of one row a clip. Pass this folder, or its Hub id, to a cosmos25
trainer as `--dataset_name`. `manifest.json` names the weights that it was made with.
"""


def tensor_file(folder: str, key: str) -> str:
    # 256 subfolders: the Hub allows 10,000 files in one.
    return f"{folder}/{key[:2]}/{key}.safetensors"


def file_stamp(path: Path | str) -> list[int]:
    """What changes with a file, or nothing if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    # The change time, because `cp -p` and `rsync -t` can replace a file and keep its size and modification time.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def index_file(split: str, rows: list[IndexRow]) -> str:
    """Named as by `content_key(rows)`, without holding the text of millions of rows."""
    digest = hashlib.sha256(b"[[")
    for number, row in enumerate(rows):
        digest.update(b", " * bool(number) + json.dumps(row, sort_keys=True).encode())
    digest.update(b"]]")
    return f"index/{split}-{digest.hexdigest()[:16]}.parquet"


def index_files(
    rows_by_split: dict[str, list[IndexRow]], description: dict[str, object]
) -> tuple[dict[str, str], dict[str, bytes]]:
    """The index's file for each split; and the bytes of those files and, last, of the manifest that names them."""
    index, files = {}, {}
    for split, rows in rows_by_split.items():
        sink = pa.BufferOutputStream()
        schema = pa.unify_schemas([INDEX_SCHEMA, EXTRA_SCHEMA]) if rows and "extra_file" in rows[0] else INDEX_SCHEMA
        pq.write_table(pa.Table.from_pylist(rows, schema), sink)
        index[split] = index_file(split, rows)
        files[index[split]] = sink.getvalue().to_pybytes()
    manifest = {"format_version": FORMAT_VERSION, **description, "index": index}
    files[MANIFEST] = json.dumps(manifest, indent=2).encode() + b"\n"
    return index, files


def card_for(index: dict[str, str], existing: bytes, name: str = CARD) -> bytes:
    """The existing card, or a new one, pointing `datasets` at the index. All else that its user wrote stays."""
    try:
        card = DatasetCard(existing.decode("utf-8-sig") or f"---\ntags: [cosmos25]\n---\n{CARD_TEXT}")
        configs = card.data.get("configs") or []
        others = [config for config in configs if config["config_name"] != "default"]
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise InputError(
            f"{name} is no dataset card in UTF-8 ({' '.join(str(error).split())}): mend it, or move it away"
        ) from error
    ours = {"config_name": "default", "data_files": [{"split": split, "path": path} for split, path in index.items()]}
    if ours in configs:
        return existing
    card.data["configs"] = [ours, *others]
    return str(card).encode()


class CacheFolder:
    def __init__(self, folder: Path, *, dry_run: bool = False) -> None:
        self.folder, self.dry_run = folder, dry_run
        self._waiting: dict[str, object] = {}

    def manifest(self) -> dict[str, Any]:
        """The manifest of the last finished run; empty if there is none."""
        return self.read_json(MANIFEST)

    def card(self) -> bytes:
        return (self.folder / CARD).read_bytes() if (self.folder / CARD).is_file() else b""

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the cache's own records. A lost or damaged one is made anew, so it reads as empty."""
        try:
            record = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) else {}

    def remember(self, name: str, record: object) -> None:
        """Write what `read_json` reads, unless this is a dry run."""
        if not self.dry_run:
            self.write(name, json.dumps(record).encode())

    def remember_when_locked(self, name: str, record: object) -> None:
        """For what is learnt while the command may yet be refused, and so must change nothing."""
        self._waiting[name] = record

    def check_usable(self) -> None:
        """Refuse a folder that holds somebody's files: the cache would overwrite its README.md."""
        with failing_to_write(self.folder):
            check_replaceable(self.folder, [])
        manifest = self.manifest()
        if not is_cache(self.folder) and any(not is_litter(path.name) for path in self.folder.glob("*")):
            raise InputError(
                f"{self.folder} holds other files and is not a cache: pass a new or empty folder as --output_dir"
            )
        if manifest.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(
                f"{self.folder} is a cache of format {manifest['format_version']}: pass another --output_dir"
            )
        card_for({}, self.card(), str(self.folder / CARD))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out."""
        lock = FileLock(self.folder / STATE_FOLDER / "lock", blocking=False)
        with failing_to_write(self.folder):
            (self.folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(
                    f"another run is writing to {self.folder}: wait for it, or pass another --output_dir"
                ) from None
        try:
            for name, record in self._waiting.items():
                self.remember(name, record)
            yield
        finally:
            lock.release()

    def has_tensors(self, name: str) -> bool:
        return damage_of(self.folder / name, None, whole=False) is None

    def lacking(self, names: Iterable[str], is_sound: Callable[[str], bool]) -> list[str]:
        """The files that are missing or damaged. Each is read whole once, and again whenever it has changed."""
        checked, lacking = self.read_json(CHECKED), []
        known = checked.copy()
        for name in names:
            stamp = file_stamp(f"{self.folder}/{name}")
            if stamp and (known.get(name) == stamp or is_sound(name)):
                checked[name] = stamp
            else:
                lacking.append(name)
        if checked != known:
            self.remember(CHECKED, checked)
        return lacking

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        write_file(self.folder / name, data, durable=durable)

    def publish(self, rows_by_split: dict[str, list[IndexRow]], description: dict[str, object]) -> None:
        """Write the index, then the manifest that points to it. Until then, readers see the previous run."""
        index, files = index_files(rows_by_split, description)
        manifest = files.pop(MANIFEST)
        for name, data in (files | {CARD: card_for(index, self.card()), MANIFEST: manifest}).items():
            self.write(name, data, durable=True)
        self.remove(self.files_other_than(index.values(), "index"))

    def files_other_than(self, names: Iterable[str], *folders: str) -> list[Path]:
        kept = {name.rpartition("/")[2] for name in names}
        walks = (step for folder in folders for step in os.walk(self.folder / folder))
        others = [Path(parent, file) for parent, _, files in walks for file in files if file not in kept]
        return [path for path in others if OWN_FILE.fullmatch(path.name)]

    def remove(self, paths: Iterable[Path]) -> None:
        with failing_to_write(self.folder):
            for path in paths:
                path.unlink(missing_ok=True)
