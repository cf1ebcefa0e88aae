"""What a push may replace in a model's repository."""

import json
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from cosmos25.convert.locating import COMFYUI_FILE, NVIDIA_FILE
from cosmos25.convert.training_info import LORA_FILE
from cosmos25.errors import InputError
from cosmos25.model.files import INFO_FILE
from cosmos25.publishing.model_card import CARD_FILE, NOTICE_FILE
from cosmos25.storage.hub import failing_with

ADVICE = "cannot push to {}: check --hub_model_id, and run `hf auth login` with a write token"
KINDS_OF_WEIGHTS = (LORA_FILE, "transformer/", NVIDIA_FILE, COMFYUI_FILE)  # A repository holds one.
UNKNOWN_RUN = "unknown"  # what filled a repository that does not say so


@dataclass(frozen=True)
class Destination:
    name: str
    is_public: bool
    is_typed: bool  # in this very command, and so not taken from a file or a folder's name
    replaceable_runs: tuple[str | None, ...] = ()  # the pushing run, and one that it was told to replace


@dataclass(frozen=True)
class Repository:
    id: str
    files: list[str]
    run_id: str | None = None  # of the run whose model it holds, and None if it is empty

    def read(self, name: str) -> bytes:
        return Path(hub.hf_hub_download(self.id, name)).read_bytes() if name in self.files else b""

    def written_card(self) -> bytes:
        """Empty also for the README.md of the Hub's own form, which holds nothing but the licence."""
        card = self.read(CARD_FILE)
        words = card.split()
        return b"" if not words or words[0] == words[-1] == b"---" else card


def check_repository(destination: Destination, weights_name: str) -> Repository:
    """Change nothing. Refuse to go public or to replace a model unasked, and ever to replace something else's card."""
    name = destination.name
    with failing_with(ADVICE.format(name)):
        user = hub.whoami()["name"]
        repo_id = name if "/" in name else f"{user}/{name}"
        if not hub.repo_exists(repo_id):
            return Repository(repo_id, [])
        hub.auth_check(repo_id, write=True)
        info = hub.model_info(repo_id)
        files = [file.rfilename for file in info.siblings or [] if file.rfilename != ".gitattributes"]
        repository = Repository(repo_id, files, _run_id_in(Repository(repo_id, files)))
        has_foreign_card = NOTICE_FILE not in files and repository.written_card()

    if info.private is False and not destination.is_public:
        raise InputError(f"{repo_id} is public: pass --hub_public to push there, or another --hub_model_id")
    weights = [file for file in files if file.startswith(KINDS_OF_WEIGHTS)]
    if other := [file for file in weights if not file.startswith(weights_name)]:
        raise InputError(
            f"{repo_id} holds another kind of weights ({other[0]}), which loaders could take: name another"
            " --hub_model_id"
        )
    if has_foreign_card:
        raise InputError(
            f"{repo_id} has a README.md that no trainer wrote, which a push would replace: name another --hub_model_id"
        )
    if files and not destination.is_typed and repository.run_id not in destination.replaceable_runs:
        contents = "a model of another run" if NOTICE_FILE in files else f"other files, such as {files[0]}"
        raise InputError(f"{repo_id} already holds {contents}: type --hub_model_id {repo_id} to push there, or another")
    return repository


def create_repository(repository: Repository, is_public: bool) -> None:
    with failing_with(ADVICE.format(repository.id)):
        hub.create_repo(repository.id, private=not is_public, exist_ok=True)


def _run_id_in(repository: Repository) -> str | None:
    """The model's own record says it or, until the run has ended, a checkpoint's."""
    if not repository.files:
        return None
    records = sorted((file for file in repository.files if file.endswith(INFO_FILE)), key=len)
    try:
        return json.loads(repository.read(records[0]))["run_id"] or UNKNOWN_RUN
    except (IndexError, KeyError, TypeError, json.JSONDecodeError):
        return UNKNOWN_RUN
