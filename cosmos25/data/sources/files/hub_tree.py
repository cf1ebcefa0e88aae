"""A dataset on the Hub as a file tree. Files come down when they are asked for, so a cap or a camera saves traffic."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars
from tqdm import tqdm

from cosmos25.data.sources.file_tree import FileTree, is_litter
from cosmos25.storage.hub import failing_with

ADVICE = (
    "{} is not a folder or a file here, and cannot be had from the Hub. Check the spelling; if it is private or gated,"
    " get access and run `hf auth login`."
)
DOWNLOAD_THREADS = 8


def open_hub_tree(repo_id: str, revision: str | None, data_dir: str) -> FileTree:
    with failing_with(ADVICE.format(repo_id)):
        commit = hub.dataset_info(repo_id, revision=revision).sha or "main"
        return HubTree(repo_id, commit, data_dir, hub.list_repo_files(repo_id, repo_type="dataset", revision=commit))


class HubTree(FileTree):
    """Only the repository's own files exist here: no path in its tables can reach the rest of this machine."""

    def __init__(self, repo_id: str, commit: str, data_dir: str, repo_files: list[str]) -> None:
        folder = repo_folder_name(repo_id=repo_id, repo_type="dataset")
        super().__init__(Path(hub.constants.HF_HUB_CACHE, folder, "snapshots", commit, data_dir))
        self.repo_id, self.commit = repo_id, commit
        self.prefix = f"{data_dir}/" if data_dir else ""
        inside = (name.removeprefix(self.prefix) for name in repo_files if name.startswith(self.prefix))
        self.files = []
        self.add_files({name: self.root / name for name in inside if not any(map(is_litter, name.split("/")))})

    def fetch(self, names: Iterable[str]) -> None:
        missing = sorted({name for name in names if name in self._added and not self.path(name).exists()})
        if not missing:
            return
        # A few files may be large, and keep their own bars. Many get one bar between them.
        own_bars = nullcontext() if len(missing) <= DOWNLOAD_THREADS else disable_progress_bars()
        with failing_with(ADVICE.format(self.repo_id)), own_bars, ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            downloads = pool.map(self._download, missing)
            for _ in tqdm(downloads, "Downloading", len(missing), unit="file", disable=None, delay=1):
                pass

    def outside_folders(self) -> list[str]:
        return []

    def _is_on_disk(self, name: str) -> bool:
        return False

    def _children_on_disk(self, folder: str) -> list[str]:
        return []

    def _download(self, name: str) -> None:
        hub.hf_hub_download(self.repo_id, self.prefix + name, repo_type="dataset", revision=self.commit)
