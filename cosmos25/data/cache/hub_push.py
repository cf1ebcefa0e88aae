"""Publish a cache as a dataset on the Hub."""

from pathlib import Path

import huggingface_hub as hub
import pyarrow.parquet as pq

from cosmos25.data.cache.folder import CARD, MANIFEST, Cache
from cosmos25.errors import fail
from cosmos25.storage.hub import failing_with

FILES_PER_COMMIT = 500
ADVICE = "cannot push to {}. Check the name, run `hf auth login` with a token that may write, and run this again."


def create_cache_repo(repo_id: str, *, private: bool) -> str:
    """Return the repository's full id. Called before encoding, so that a missing login costs no hours."""
    with failing_with(ADVICE.format(repo_id)):
        full_id: str = hub.create_repo(repo_id, repo_type="dataset", private=private, exist_ok=True).repo_id
        present = hub.list_repo_files(full_id, repo_type="dataset")
        is_public = hub.dataset_info(full_id).private is False
    own = (MANIFEST, CARD, ".git", "index/", "latents/", "text/")
    if others := [name for name in present if not name.startswith(own)]:
        fail(f"{full_id} holds other data ({others[0]}), whose card a cache would replace: pass a new --hub_dataset_id")
    if is_public and private:
        fail(f"{full_id} is public: pass --hub_public to push there, or another --hub_dataset_id")
    return full_id


def push_cache(folder: Path, repo_id: str) -> None:
    """Upload the tensors that the repository lacks, then the index and the manifest: it is never seen half updated."""
    index = list(Cache(folder).manifest()["index"].values())
    tensors: set[str] = set()
    for name in index:
        table = pq.ParquetFile(folder / name).read(["latent_file", "text_files"])
        tensors.update(table["latent_file"].to_pylist(), *table["text_files"].to_pylist())

    def commit(message: str, added: list[str], removed: list[str]) -> None:
        operations: list[hub.CommitOperation] = [hub.CommitOperationAdd(name, folder / name) for name in added]
        operations += [hub.CommitOperationDelete(name) for name in removed]
        hub.create_commit(repo_id, operations, commit_message=message, repo_type="dataset")

    with failing_with(ADVICE.format(repo_id)):
        present = set(hub.list_repo_files(repo_id, repo_type="dataset"))
        missing = sorted(tensors - present)  # A name stands for its content.
        for start in range(0, len(missing), FILES_PER_COMMIT):
            commit("Add latents and text features", missing[start : start + FILES_PER_COMMIT], [])
        stale = [name for name in present - tensors - set(index) if name.startswith(("index/", "latents/", "text/"))]
        commit("Update the index", [*index, CARD, MANIFEST], sorted(stale))
