"""Push saved weights to the Hub, in one commit of files that are named one by one."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub

from cosmos25.convert.export import NOTICE
from cosmos25.convert.training_info import LORA_FILE
from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE
from cosmos25.publishing.model_card import CARD_FILE, NOTICE_FILE, is_as_written, model_card
from cosmos25.publishing.repository import (
    KINDS_OF_WEIGHTS,
    UNKNOWN_RUN,
    Destination,
    Repository,
    check_repository,
    create_repository,
)
from cosmos25.publishing.saved_step import SavedStep
from cosmos25.records.public import UPLOADS
from cosmos25.records.run_info import RunInfo
from cosmos25.storage.hub import failing_with
from cosmos25.storage.outputs import is_replaceable, mark_path, new_text_path

logger = logging.getLogger(__name__)
NEW_CARD_FILE = new_text_path(Path(CARD_FILE)).name
TRAINED_FILES = (LORA_FILE, "transformer/config.json", "transformer/diffusion_pytorch_model*", EXTRA_FILE, CAPTION_FILE)
WEIGHT_FILES = (*TRAINED_FILES, *(f"ema/{pattern}" for pattern in TRAINED_FILES))
REPLACED_FILES = (*WEIGHT_FILES, f"ema/{INFO_FILE}", "validation/step-*.mp4")
Uploads = dict[str, Path | bytes]  # by their paths in the repository


def replaceable_runs(run_info: RunInfo | None, name: str) -> tuple[str | None, ...]:
    """Whose model a run may replace without being told again."""
    if not run_info:
        return ()
    if run_info.run_id is None and run_info.flags.get("hub_model_id") == name:
        return (UNKNOWN_RUN,)
    return run_info.run_id, run_info.replaces_run


def saved_step_to_push(weights: Weights) -> SavedStep:
    """Weights that are clearly worse than their base, or may be, go only by their own name, and not by their run's."""
    steps = []
    for source in weights.sources:
        folder = source.path.absolute().parent
        is_average_of_named = folder.name == "ema" and Path(source.name).absolute() not in (
            folder,
            source.path.absolute(),
        )
        saved = SavedStep.read(folder.parent if is_average_of_named else folder)
        is_doubtful = saved.is_clearly_worse or saved.history.is_unmeasured(saved.step)
        if is_doubtful and saved.run_folder == Path(source.name).absolute():
            doubt = "are clearly worse than" if saved.is_clearly_worse else "have not been compared with"
            raise InputError(
                f"the weights of {source.name} {doubt} the {saved.start_name}: to push them anyway, name"
                f" {Path(source.name, f'checkpoint-{saved.step}')}"
            )
        steps.append(saved)
    is_as_trained = [source.lora_scale for source in weights.sources] == [1]
    return steps[0] if is_as_trained else SavedStep(steps[0].folder, weights.info)  # No run measured any other.


def choose_destination(saved: SavedStep, name: str | None, is_public: bool, output_dir: Path | None) -> Destination:
    """Without a name: the export's folder's, or the run's own repository, or the run's folder's."""
    own = saved.run_info.flags.get("hub_model_id") if saved.run_info and not output_dir else None
    chosen = name or str(own or (output_dir or saved.run_folder or saved.folder).resolve().name)
    destination = Destination(chosen, is_public, bool(name), replaceable_runs(saved.run_info, chosen))
    announce_push(check_repository(destination, weights_name=""), is_public)
    return destination


def announce_push(repository: Repository, is_public: bool) -> None:
    access = "public" if is_public else "private"
    logger.info(f"The {access} repository {repository.id} will get {UPLOADS['model']}")


def push_model(
    saved: SavedStep, destination: Destination, exported: Collection[str] = (), earlier_card: bytes | None = None
) -> None:
    """`exported` names what an export wrote. `earlier_card` is the run's README.md before this start replaced it."""
    patterns = [*exported, *(f"{name}/*" for name in exported), EXTRA_FILE, CAPTION_FILE] if exported else WEIGHT_FILES
    uploads = weight_uploads(saved, patterns)
    repository = check_repository(destination, weights_name(uploads))
    uploads |= {name: video.path for name, video in saved.videos().items()}
    uploads[NOTICE_FILE] = NOTICE.encode()

    edited = edited_card(saved.folder) if saved.run_info and not exported else None
    card = edited or model_card(saved, repository.id).encode()
    create_repository(repository, destination.is_public)
    with failing_with("the upload failed."):
        published = repository.written_card()
        if not published or is_as_written(published) or published in (card, earlier_card):
            uploads[CARD_FILE] = card
        else:
            logger.warning(f"The card of {repository.id} was edited, so it stays. The new one is {NEW_CARD_FILE} there")
            uploads[NEW_CARD_FILE] = card
        logger.info(f"Uploading {', '.join(sorted(uploads))}")
        commit(repository, uploads, REPLACED_FILES, f"Add the weights of step {saved.step}")
    logger.info(f"Pushed to {repository.id} on the Hub")


def edited_card(folder: Path) -> bytes | None:
    """The user's own edit of the card of these weights. An older card has other verdicts, and may be private."""
    card = folder / CARD_FILE
    if is_replaceable(card):
        return None
    if new_text_path(card).exists():
        logger.warning(
            f"{card} is not pushed, since a trainer has written a newer one. To push yours, take the results from"
            f" {NEW_CARD_FILE}, delete that, and run export.py --push_to_hub"
        )
        return None
    if not mark_path(card).exists():
        logger.warning(f"{card} is not pushed, since nothing shows who wrote it. Edit the new card on the Hub")
        return None
    return card.read_bytes()


def push_checkpoint(saved: SavedStep, destination: Destination) -> None:
    """Its weights go into a folder of the repository, without the optimizer's state."""
    prefix = f"{saved.folder.name}/"
    uploads = weight_uploads(saved, WEIGHT_FILES)
    repository = check_repository(destination, weights_name(uploads))
    with failing_with("the upload failed."):
        in_folder = {prefix + name: content for name, content in uploads.items()}
        commit(repository, in_folder, [prefix + pattern for pattern in REPLACED_FILES], f"Add {saved.folder.name}")


def weights_name(uploads: Uploads) -> str:
    return next((kind for kind in KINDS_OF_WEIGHTS if kind in uploads), "transformer/")


def weight_uploads(saved: SavedStep, patterns: Collection[str]) -> Uploads:
    paths = [path for pattern in patterns for path in saved.folder.glob(pattern) if path.is_file()]
    if not any(path.name != EXTRA_FILE for path in paths):
        raise InputError(f"{saved.folder} holds no weights as a trainer saves them: add --format to convert them")
    uploads: Uploads = {path.relative_to(saved.folder).as_posix(): path for path in paths}
    run_id = saved.run_info.run_id if saved.run_info else None
    uploads[INFO_FILE] = replace(saved.info.public(), run_id=run_id).to_json()
    if any(name.startswith("ema/") for name in uploads):
        uploads[f"ema/{INFO_FILE}"] = uploads[INFO_FILE]
    return uploads


def commit(
    repository: Repository, uploads: Mapping[str, Path | bytes], replaced: Collection[str], message: str
) -> None:
    """What an earlier push left under the `replaced` patterns goes: its shards, its average and its videos."""
    stale = [file for file in repository.files if any(fnmatch(file, pattern) for pattern in replaced)]
    operations: list[hub.CommitOperation] = [hub.CommitOperationDelete(file) for file in stale if file not in uploads]
    operations += [hub.CommitOperationAdd(name, content) for name, content in uploads.items()]
    try:
        hub.create_commit(repository.id, operations, commit_message=message)
    except ValueError as error:  # how the client refuses a card's header
        raise InputError(f"the upload failed: {error}") from error
