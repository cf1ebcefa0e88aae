"""Write the model card, and push to the Hub."""

import logging
import shlex
from pathlib import Path

import huggingface_hub as hub

from cosmos25.convert.training_info import LORA_FILE
from cosmos25.errors import InputError
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE
from cosmos25.storage import hub as hub_errors
from cosmos25.storage.outputs import MARKS, write_unless_edited
from cosmos25.training.flags import Args
from cosmos25.training.model_card import NOTICE, model_card
from cosmos25.training.run import Run, TrainState

logger = logging.getLogger(__name__)


ADVICE = "cannot push to {}: check --hub_model_id, and run `hf auth login` with a write token"


def check_login(run: Run) -> None:
    """What can be known without creating the repository."""
    args = run.args
    name = args.hub_model_id or args.output_dir.resolve().name
    with hub_errors.failing_with(ADVICE.format(name)):
        user = hub.whoami()["name"]
        repo = name if "/" in name else f"{user}/{name}"
        if hub.repo_exists(repo):
            hub.auth_check(repo, write=True)
            check_repository(repo, run)


def create_repository(args: Args) -> str:
    """Before step 1, so that a refusal costs no training. Call `check_login` first. Returns its full id."""
    name = args.hub_model_id or args.output_dir.resolve().name
    with hub_errors.failing_with(ADVICE.format(name)):
        return hub.create_repo(name, private=not args.hub_public, exist_ok=True).repo_id


def check_repository(repo: str, run: Run) -> None:
    """Neither go public, nor replace a model unasked, nor ever replace the card of something else."""
    args = run.args
    info = hub.model_info(repo)
    if info.private is False and not args.hub_public:
        raise InputError(f"{repo} is public: pass --hub_public to push there, or another --hub_model_id")
    files = [file.rfilename for file in info.siblings or [] if file.rfilename != ".gitattributes"]
    weights = [file for file in files if file.startswith((LORA_FILE, "transformer/"))]
    if other := [file for file in weights if not file.startswith(run.weights_name)]:
        raise InputError(
            f"{repo} holds another kind of weights ({other[0]}), which loaders could take: name another --hub_model_id"
        )
    is_own = run.is_resuming and run.previous and repo == run.previous.flags.get("hub_model_id")
    if is_own and "Notice" in files:
        return
    if "Notice" not in files and "README.md" in files and has_text(repo):
        raise InputError(
            f"{repo} has a README.md that no trainer wrote, which a push would replace: name another --hub_model_id"
        )
    if files and not args.hub_model_id and not is_own:
        contents = "a model" if "Notice" in files else f"other files, such as {files[0]}"
        raise InputError(f"{repo} already holds {contents}: name it with --hub_model_id to push there, or name another")


def has_text(repo: str) -> bool:
    """The Hub's own form makes a README.md that holds nothing but the licence."""
    lines = Path(hub.hf_hub_download(repo, "README.md")).read_bytes().split()
    return bool(lines) and not lines[0] == lines[-1] == b"---"


def is_edited_on_hub(repo: str, card: Path) -> bool:
    """Whether the repository's card is none that this run has written or pushed. Then it stays."""
    if not card.exists():
        return False
    with hub_errors.failing_with(f"cannot read {repo}. The weights are safe on disk: resume the run to push them."):
        if not hub.file_exists(repo, card.name):
            return False
        published = Path(hub.hf_hub_download(repo, card.name)).read_bytes()
    if any(path.exists() and path.read_bytes() == published for path in (card, card.parent / MARKS / card.name)):
        return False
    logger.warning(f"The model card of {repo} may have been edited on the Hub, so it is left as it is")
    return True


def weight_files(run: Run, folders: list[str]) -> list[str]:
    names = [f"{run.weights_name}*", EXTRA_FILE, INFO_FILE, CAPTION_FILE]
    return [folder + name for folder in folders for name in names]


def push_checkpoint(run: Run, step: int) -> None:
    """The weights, without the optimizer's state. A failure costs no training."""
    files = weight_files(run, [f"checkpoint-{step}/", f"checkpoint-{step}/ema/"])
    args = run.args
    repo = args.hub_model_id
    try:
        hub.upload_folder(repo_id=repo, folder_path=args.output_dir, allow_patterns=files, delete_patterns=files)
    except (*hub_errors.HUB_ERRORS, ValueError) as error:
        logger.warning(f"checkpoint-{step} is on disk, but could not be pushed ({error})")


def publish(run: Run, state: TrainState) -> None:
    """Write the model card and NVIDIA's notice beside the weights, and push if asked."""
    run.accelerator.end_training()
    if not run.accelerator.is_main_process:
        return
    args = run.args
    output = args.output_dir
    repo = args.hub_model_id
    texts = {"README.md": model_card(run, state), "Notice": NOTICE}
    files = list(texts)
    if args.push_to_hub and is_edited_on_hub(repo, output / "README.md"):
        files.remove("README.md")
    for name, text in texts.items():
        write_unless_edited(output / name, text)
    logger.info(f"Saved {output / run.weights_name}")
    if not args.push_to_hub:
        return
    stale = weight_files(run, ["", "ema/"])  # or an earlier push's shards and average would linger
    files += stale if run.uses_ema else weight_files(run, [""])
    files += [video.path.relative_to(output).as_posix() for video in state.videos.get(state.step, [])]
    try:
        hub.upload_folder(repo_id=repo, folder_path=output, allow_patterns=files, delete_patterns=stale)
    except (*hub_errors.HUB_ERRORS, ValueError) as error:
        retry = ["hf", "upload", repo, str(output), "."]
        retry += [f"--include={file}" for file in files]
        retry += [f"--delete={file}" for file in stale]
        raise InputError(
            f"the upload failed ({error}). The files are safe on disk. Retry with:\n{shlex.join(retry)}"
        ) from error
    logger.info(f"Pushed to {repo} on the Hub")
