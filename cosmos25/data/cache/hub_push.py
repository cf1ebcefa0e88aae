"""Publish a cache as a dataset on the Hub."""

import json
import logging
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
import pyarrow.parquet as pq
from huggingface_hub.utils import validate_repo_id

from cosmos25.data.cache.checking import LEAVES_FOLDER, OUTSIDE, files_by_column
from cosmos25.data.cache.folder import CARD, OWN_FILE, CacheFolder, card_for
from cosmos25.data.cache.ground_truth import truth_file
from cosmos25.data.cache.index import IndexRow, index_files, index_names
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache_marks import MANIFEST, is_cache_manifest
from cosmos25.data.keys import content_key
from cosmos25.errors import InputError
from cosmos25.storage.hub import failing_with

logger = logging.getLogger(__name__)

# The Hub advises under 100 files a commit and 100,000 a repository, and allows 128 commits an hour.
FILES_PER_COMMIT = 99
FILES_PER_REPOSITORY = 100_000
COMMITS_PER_HOUR = 120
TRUE_FRAMES = b"\n`truth/` holds true frames of some clips as lossless videos, to score predictions against.\n"
ADVICE = "cannot push to {}. Check the name, run `hf auth login` with a token that may write, and run this again."


def check_cache_repo(repo_id: str, *, private: bool, only_from: Path | None = None) -> str:
    """Return the repository's full id, and change nothing. Called before encoding, so that an error costs no hours.

    With `only_from`, a cache that is already there must have been pushed from that folder.
    """
    with failing_with(ADVICE.format(repo_id)):
        validate_repo_id(repo_id)
        user = hub.whoami()
        full_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
        token = user.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise InputError(ADVICE.format(full_id))
        if not hub.repo_exists(full_id, repo_type="dataset"):
            return full_id
        present = hub.list_repo_files(full_id, repo_type="dataset")
        is_cache = MANIFEST in present and is_cache_manifest(_download(full_id, MANIFEST))
        is_public = hub.dataset_info(full_id).private is False
    others = [name for name in present if name != ".gitattributes" and not OWN_FILE.fullmatch(name)]
    if others and not is_cache:
        raise InputError(
            f"{full_id} holds other data ({others[0]}), whose card a cache would replace: pass a new --hub_dataset_id"
        )
    latents = (name for name in present if name.startswith("latents/"))
    if is_cache and only_from and not any((only_from / name).exists() for name in latents):
        raise InputError(f"{full_id} holds another cache: pass a new --hub_dataset_id, or that one to replace it")
    if is_public and private:
        raise InputError(f"{full_id} is public: pass --hub_public to push there, or another --hub_dataset_id")
    return full_id


def check_file_count(count: int) -> None:
    if count > FILES_PER_REPOSITORY:
        raise InputError(
            f"the cache has {count:,} files, and a repository on the Hub takes {FILES_PER_REPOSITORY:,}:"
            " drop --push_to_hub, or make fewer clips with --max_samples or --max_windows"
        )


def create_cache_repo(repo_id: str, *, private: bool) -> str:
    """Return the repository's full id."""
    full_id = check_cache_repo(repo_id, private=private)
    with failing_with(ADVICE.format(full_id)):
        hub.create_repo(full_id, repo_type="dataset", private=private, exist_ok=True)
    return full_id


def push_cache(folder: Path, repo_id: str) -> None:
    """Upload the tensors that the repository lacks, then the index and the manifest: it is never seen half updated."""
    manifest = Manifest.load(folder)
    _check_inside(folder, manifest.index.values())
    rows = {}
    tensors: set[str] = set()
    for split, name in manifest.index.items():
        table = pq.ParquetFile(folder / name).read()
        rows[split] = [_without_outside_path(row) for row in table.to_pylist()]
        for names in files_by_column(table).values():
            tensors.update(names.tolist())
        truths = map(truth_file, table["latent_file"].to_pylist())
        tensors.update(name for name in truths if (folder / name).is_file())
    _check_inside(folder, tensors)
    check_file_count(len(tensors))
    manifest = replace(manifest, index=index_names(rows))
    records = index_files(rows, manifest.index) | {MANIFEST: manifest.to_json()}

    with failing_with(ADVICE.format(repo_id)):
        present = set(hub.list_repo_files(repo_id, repo_type="dataset"))
        card = _edited_card(repo_id, present) or CacheFolder(folder).card()
        records[CARD] = card_for(manifest.index, card, f"{repo_id}/{CARD}")
        if any(name.startswith("truth/") for name in tensors) and TRUE_FRAMES not in records[CARD]:
            records[CARD] += TRUE_FRAMES
        # A name stands for its content, so a file that is there is not sent again.
        additions = [hub.CommitOperationAdd(name, folder / name) for name in sorted(tensors - present)]
        stale = sorted(filter(OWN_FILE.fullmatch, present - tensors - set(records)))
        _commit_in_order(
            repo_id,
            ("Add latents and text features", additions),
            ("Update the index", [hub.CommitOperationAdd(name, data) for name, data in records.items()]),
            ("Remove unused files", [hub.CommitOperationDelete(name) for name in stale]),
        )


def _edited_card(repo_id: str, present: set[str]) -> bytes | None:
    """The repository's card, if it is not just what the last push wrote."""
    if CARD not in present:
        return None
    card = _download(repo_id, CARD)
    manifest = json.loads(_download(repo_id, MANIFEST)) if MANIFEST in present else {}
    return None if card.removesuffix(TRUE_FRAMES) == card_for(manifest.get("index", {}), b"") else card


def _commit_in_order(repo_id: str, *stages: tuple[str, Sequence[hub.CommitOperation]]) -> None:
    times: list[float] = []
    for message, operations in stages:
        for start in range(0, len(operations), FILES_PER_COMMIT):
            wait = 0.0
            if len(times) >= COMMITS_PER_HOUR:
                wait = times[-COMMITS_PER_HOUR] + 3600 - time.monotonic()
            if wait > 0:
                logger.warning(f"Waiting {wait:.0f} s, to stay within the Hub's limit on commits in an hour")
                time.sleep(wait)
            batch = operations[start : start + FILES_PER_COMMIT]
            hub.create_commit(repo_id, batch, commit_message=message, repo_type="dataset")
            times.append(time.monotonic())


def _check_inside(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if re.search(LEAVES_FOLDER, name):
            raise InputError(f"{folder} is not pushed, as it names {name}: {OUTSIDE}. Run preprocess.py on it again")


def _without_outside_path(row: IndexRow) -> IndexRow:
    """A video from outside the dataset keeps its name. A hash, which still tells it apart, replaces its folder."""
    if not re.search(LEAVES_FOLDER, row["source"]):
        return row
    folder, _, name = row["source"].replace("\\", "/").rpartition("/")
    return {**row, "source": f"outside-{content_key(folder)[:8]}/{name}"}


def _download(repo_id: str, name: str) -> bytes:
    return Path(hub.hf_hub_download(repo_id, name, repo_type="dataset")).read_bytes()
