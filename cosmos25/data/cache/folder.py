"""The cache's folder: where things go, and how they get there whole or not at all. See docs/file-formats.md."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout
from huggingface_hub import DatasetCard

from cosmos25.data.cache.manifest import CACHE_FORMAT, Manifest
from cosmos25.data.cache_marks import MANIFEST, STATE_FOLDER, is_cache
from cosmos25.data.keys import RECIPE_VERSION, file_stamp
from cosmos25.data.sources.file_tree import is_hidden_file
from cosmos25.errors import InputError
from cosmos25.storage.outputs import check_replaceable, failing_to_write, write_file

CARD = "README.md"
REPORT = "report.html"
CAPTION_TABLE = "captions.csv"
THUMBNAILS = f"{STATE_FOLDER}/thumbnails"
LOCK = f"{STATE_FOLDER}/lock"
# Records, which only save time.
VIDEO_INFOS = f"{STATE_FOLDER}/files-{RECIPE_VERSION}.json"
SHOTS = f"{STATE_FOLDER}/shots-{RECIPE_VERSION}.2.json"  # The last number rises when the detector changes.
STATIC_KINDS = f"{STATE_FOLDER}/looks.json"
TRUNCATIONS = f"{STATE_FOLDER}/truncated.json"
CHECKED = f"{STATE_FOLDER}/checked.json"
MODEL_FOLDER = f"{STATE_FOLDER}/model.json"
LAST_RUN = f"{STATE_FOLDER}/last-run.json"
# What a cache names by content, and what a kill leaves half written. No other file in a cache is ever deleted.
OWN_FILE = re.compile(r"(.*/)?([0-9a-f]{32}\.\w+|\.[0-9a-f]{32}\.draft|\w+-[0-9a-f]{16}\.parquet)")
NEW_CARD = """---
tags: [cosmos25]
---

# Cosmos-Predict2.5 training cache

Video latents and text features, with an index of one row a clip. Pass this folder, or its Hub id, to a cosmos25
trainer as `--dataset_name`. `manifest.json` names the weights that it was made with.
"""


class CacheFolder:
    """Its records stay in memory until the folder is locked, so a preview or a refused command changes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsaved: dict[str, dict] = {}
        self._is_locked = False

    def last_manifest(self) -> Manifest | None:
        try:
            return Manifest.load(self.path)
        except InputError:  # The cache is new, unfinished or damaged.
            return None

    def card(self) -> bytes:
        path = self.path / CARD
        return path.read_bytes() if path.is_file() else b""

    def check_usable(self) -> None:
        """Refuse a folder that holds somebody's files: the cache would overwrite its README.md."""
        with failing_to_write(self.path):
            check_replaceable(self.path, [])
        is_empty = all(is_hidden_file(path.name) for path in self.path.glob("*"))
        if not is_empty and not is_cache(self.path):
            raise InputError(
                f"{self.path} holds other files and is not a cache: pass a new or empty folder as --output_dir"
            )
        version = self.read_record(MANIFEST).get("format_version", CACHE_FORMAT)
        if version != CACHE_FORMAT:
            raise InputError(f"{self.path} is a cache of format {version}: pass another --output_dir")
        card_for({}, self.card(), str(self.path / CARD))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out."""
        lock = FileLock(self.path / LOCK, blocking=False)
        with failing_to_write(self.path):
            (self.path / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(
                    f"another run is writing to {self.path}: wait for it, or pass another --output_dir"
                ) from None
        try:
            self._is_locked = True
            self.save_records()
            yield
        finally:
            self._is_locked = False
            lock.release()

    def read_record(self, name: str) -> dict:
        """A lost or damaged one is made anew, so it reads as empty."""
        if name in self._unsaved:
            return self._unsaved[name]
        try:
            record = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) else {}

    def update_record(self, name: str, entries: Mapping[str, object]) -> None:
        if entries:
            self._unsaved[name] = {**self.read_record(name), **entries}
        if self._is_locked:
            self.save_records()

    def save_records(self) -> None:
        while self._unsaved:
            name, record = self._unsaved.popitem()
            self.write(name, json.dumps(record).encode())

    def missing_files(self, names: Iterable[str], is_valid: Callable[[str], bool]) -> list[str]:
        """Damaged ones count too. Each is checked once, and again whenever it has changed."""
        checked = self.read_record(CHECKED)
        newly_checked = {}
        missing = []
        for name in names:
            stamp = file_stamp(f"{self.path}/{name}")
            if checked.get(name) == stamp:
                continue
            if stamp and is_valid(name):
                newly_checked[name] = stamp
            else:
                missing.append(name)
        self.update_record(CHECKED, newly_checked)
        return missing

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        write_file(self.path / name, data, durable=durable)

    def files_other_than(self, names: Iterable[str], *folders: str) -> list[Path]:
        """Of those that the cache itself has made in these folders."""
        kept = {name.rpartition("/")[2] for name in names}
        others = []
        for folder in folders:
            for parent, _, files in os.walk(self.path / folder):
                others += [Path(parent, file) for file in files if file not in kept and OWN_FILE.fullmatch(file)]
        return others

    def remove(self, paths: Iterable[Path]) -> None:
        with failing_to_write(self.path):
            for path in paths:
                path.unlink(missing_ok=True)


def card_for(index: Mapping[str, str], existing: bytes, name: str = CARD) -> bytes:
    """The existing card, or a new one, pointing `datasets` at the index. All else that its user wrote stays."""
    try:
        card = DatasetCard(existing.decode("utf-8-sig") or NEW_CARD)
        configs = card.data.get("configs") or []
        others = [config for config in configs if config["config_name"] != "default"]
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is no dataset card in UTF-8 ({cause}): fix it, or move it away") from error
    data_files = [{"split": split, "path": path} for split, path in index.items()]
    ours = {"config_name": "default", "data_files": data_files}
    if ours in configs:
        return existing
    card.data["configs"] = [ours, *others]
    return str(card).encode()
