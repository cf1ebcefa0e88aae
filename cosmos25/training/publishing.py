"""A run's model card, and its pushes to the Hub."""

import logging
import shlex

from cosmos25.cli.walkthrough import as_typed
from cosmos25.convert.export import NOTICE
from cosmos25.errors import InputError
from cosmos25.publishing import push
from cosmos25.publishing.model_card import CARD_FILE, NOTICE_FILE, model_card
from cosmos25.publishing.repository import Destination, Repository, check_repository
from cosmos25.publishing.saved_step import SavedStep
from cosmos25.storage.outputs import mark_path, write_unless_edited
from cosmos25.training.run import Run, TrainState

logger = logging.getLogger(__name__)


def check_push(run: Run) -> Repository:
    """It changes nothing. A name that is typed allows this run to replace the model that is there now."""
    args = run.args
    name = args.hub_model_id or args.output_dir.resolve().name
    earlier = run.previous if run.is_resuming else None
    recorded_name = str(earlier.flags.get("hub_model_id")) if earlier else ""
    is_same = name in (recorded_name, recorded_name.partition("/")[2])
    replaceable = push.replaceable_runs(earlier, recorded_name if is_same else name)
    destination = Destination(name, args.hub_public, "--hub_model_id" in args.typed_flags, replaceable)
    repository = check_repository(destination, run.weights_name)
    push.announce_push(repository, args.hub_public)
    return repository


def destination_of(run: Run) -> Destination:
    name = run.args.hub_model_id
    return Destination(name, run.args.hub_public, False, push.replaceable_runs(run.info, name))


def push_checkpoint(run: Run, step: int) -> None:
    """A failure costs no training."""
    saved = SavedStep.read(run.args.output_dir / f"checkpoint-{step}")
    if saved.is_clearly_worse:
        logger.warning(f"checkpoint-{step} is clearly worse than the {saved.start_name}, so it is not pushed")
        return
    try:
        push.push_checkpoint(saved, destination_of(run))
    except InputError as error:
        logger.warning(f"checkpoint-{step} is on disk, but could not be pushed: {error}")


def publish(run: Run, state: TrainState) -> None:
    """Write the model card and NVIDIA's notice beside the weights, and push if asked."""
    run.accelerator.end_training()
    if not run.accelerator.is_main_process:
        return
    args = run.args
    output = args.output_dir
    saved = SavedStep.read(output)
    mark = mark_path(output / CARD_FILE)
    earlier_card = mark.read_bytes() if mark.exists() else None
    write_unless_edited(output / CARD_FILE, model_card(saved, args.hub_model_id if args.push_to_hub else "."))
    write_unless_edited(output / NOTICE_FILE, NOTICE)
    of_step = "" if saved.step == state.step else f", with the weights of step {saved.step}"
    logger.info(f"Saved {output / run.weights_name}{of_step}")
    if not args.push_to_hub:
        return

    if saved.is_clearly_worse:
        command = push_command(run, str(output / f"checkpoint-{saved.step}"))
        raise InputError(
            f"nothing is pushed, since the weights are clearly worse than the {saved.start_name}. Train with a lower"
            f" --learning_rate, or push them anyway with:\n{command}"
        )
    try:
        push.push_model(saved, destination_of(run), earlier_card=earlier_card)
    except InputError as error:
        raise InputError(
            f"{error}\nThe files are safe on disk. Retry with:\n{push_command(run, str(output))}"
        ) from error


def push_command(run: Run, weights: str) -> str:
    words = ["--weights", weights, "--push_to_hub", "--hub_model_id", run.args.hub_model_id]
    if run.args.hub_public:
        words.append("--hub_public")
    return f"python {as_typed('export.py')} {shlex.join(words)}"
