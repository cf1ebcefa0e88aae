"""A dataset on the Hub. Files come down when they are asked for, so a cap or a camera saves traffic."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars
from tqdm.contrib.concurrent import thread_map

from cosmos25.data.cache_marks import is_cache
from cosmos25.data.keys import content_key
from cosmos25.data.sources.file_tree import FileTree, is_hidden_file
from cosmos25.data.sources.lerobot_meta import INFO
from cosmos25.storage.hub import HUB_ERRORS, failing_with
from cosmos25.storage.outputs import size_text, write_file

logger = logging.getLogger(__name__)
ADVICE = (
    "{} is not a folder or a file here, and cannot be had from the Hub. Check the spelling; if it is private or gated,"
    " get access and run `hf auth login`. A recording that was never pushed is looked for under HF_LEROBOT_HOME."
)
LEROBOT_TAGS = ("v3.0", "v2.1", "v2.0")
DOWNLOAD_THREADS = 8
LARGE_DOWNLOAD_BYTES = 10**9


class HubTree(FileTree):
    """A commit's list of files is kept beside them, so a commit that has been read once needs no request."""

    is_local = False  # No path in its tables can reach the rest of this machine.

    def __init__(self, repo_id: str, revision: str | None, data_dir: str, metadata_only: bool = False) -> None:
        self.repo_id = repo_id
        self.metadata_only = metadata_only
        with failing_with(ADVICE.format(repo_id)):
            commit = revision if list_file_of(repo_id, revision).is_file() else _commit_of(repo_id, revision)
            list_file = list_file_of(repo_id, commit)
            if not list_file.is_file():
                entries = hub.list_repo_tree(repo_id, repo_type="dataset", revision=commit, recursive=True)
                sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
                write_file(list_file, json.dumps(sizes).encode(), durable=True)
        super().__init__(list_file.parents[1] / f"snapshots/{commit}/{data_dir}", commit=commit)
        self.prefix = f"{data_dir}/" if data_dir else ""
        self.sizes = {
            name.removeprefix(self.prefix): size
            for name, size in json.loads(list_file.read_bytes()).items()
            if name.startswith(self.prefix)
        }
        self.files = []
        visible = [name for name in self.sizes if not any(map(is_hidden_file, name.split("/")))]
        self.add_files({name: self.root / name for name in visible})

    def absent(self, names: Iterable[str]) -> dict[str, int]:
        listed = sorted(self.sizes.keys() & set(names))
        return {name: self.sizes[name] for name in listed if not self.path(name).exists()}

    def fetch(self, names: Iterable[str]) -> None:
        absent = self.absent(names)
        if not absent:
            return
        if sum(absent.values()) > LARGE_DOWNLOAD_BYTES:
            logger.warning(f"Downloading {describe_files(absent)} of {self.repo_id}; --max_samples takes less")
        # A few files may be large, and keep their own bars. Many get one bar between them.
        own_bars = nullcontext() if len(absent) <= DOWNLOAD_THREADS else disable_progress_bars()
        with failing_with(ADVICE.format(self.repo_id)), own_bars:
            thread_map(
                self._download,
                absent,
                max_workers=DOWNLOAD_THREADS,
                desc="Downloading",
                unit="file",
                disable=None,
                delay=1,
            )

    def _download(self, name: str) -> None:
        hub.hf_hub_download(self.repo_id, self.prefix + name, repo_type="dataset", revision=self.commit)


def _commit_of(repo_id: str, revision: str | None) -> str:
    """Offline, it is the one that was read last."""
    known = _ref_file(repo_id, revision)
    if hub.constants.HF_HUB_OFFLINE and known.is_file():
        return known.read_text()
    info = hub.dataset_info(repo_id, revision=revision)
    if revision is None and any(file.rfilename == INFO for file in info.siblings or ()):
        for tag in LEROBOT_TAGS:  # as LeRobot's own loader reads a dataset
            with suppress(RevisionNotFoundError):
                info = hub.dataset_info(repo_id, revision=tag)
                break
    write_file(known, str(info.sha).encode())
    return str(info.sha)


def _ref_file(repo_id: str, revision: str | None) -> Path:
    return list_file_of(repo_id, f"ref-{content_key(revision)}").with_suffix(".txt")


def copy_on_disk(repo_id: str, revision: str | None) -> Path | None:
    """For a dataset that the Hub does not give: LeRobot's own recording or download or, offline, the Hub client's."""
    home = os.getenv("HF_LEROBOT_HOME") or Path(hub.constants.HF_HOME, "lerobot")
    recording = Path(home, repo_id).expanduser()
    if (recording / INFO).is_file() and not revision:
        return recording
    if hub.constants.HF_HUB_OFFLINE:
        for each in [revision] if revision else [*LEROBOT_TAGS, None]:
            with suppress(*HUB_ERRORS):
                return Path(hub.snapshot_download(repo_id, repo_type="dataset", revision=each, local_files_only=True))
    return None


def is_raw_on_disk(repo_id: str, revision: str | None) -> bool:
    was_read = hub.constants.HF_HUB_OFFLINE and _ref_file(repo_id, revision).is_file()
    copy = copy_on_disk(repo_id, revision)
    return was_read or bool(copy and not is_cache(copy))


def list_file_of(repo_id: str, commit: str | None) -> Path:
    """It exists if that commit has been read as raw data."""
    folder = repo_folder_name(repo_id=repo_id, repo_type="dataset")
    return Path(hub.constants.HF_HUB_CACHE, folder, f"cosmos25/{commit}.json")


def describe_files(sizes: dict[str, int]) -> str:
    files = "1 file" if len(sizes) == 1 else f"{len(sizes):,} files"
    return f"{size_text(sum(sizes.values()))} in {files}"
