"""Open a run's folder, find the checkpoint to resume from, and take the folder over once every check has passed."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from accelerate import Accelerator
from filelock import BaseFileLock, FileLock
from safetensors import SafetensorError

from cosmos25 import migrations
from cosmos25.cli.argument_files import argument_file_text, flag_words, group_by_flag
from cosmos25.convert.locating import best_checkpoint
from cosmos25.convert.training_info import BEST_FILE, LORA_FILE, TrainingInfo, weight_entries
from cosmos25.errors import InputError
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE
from cosmos25.ranks import on_main
from cosmos25.records.checkpoint_info import CHECKPOINT_FILE, CheckpointInfo, DamagedCheckpointError, checkpoints_in
from cosmos25.records.run_info import METRICS_FILE, RUN_FILE, RunInfo
from cosmos25.storage import outputs
from cosmos25.training.checkpoints.integrity import load_verified
from cosmos25.training.flags import Args
from cosmos25.training.run import Kind, Run

logger = logging.getLogger(__name__)
RUN_ARGS = "run.args"
RESULTS = ("transformer", LORA_FILE, "README.md")
FLAGS_OF_ONE_START = ("--output_dir", "--resume_from_checkpoint", "--resume_with_changes", "--profile")
PATH_FLAGS = ("--dataset_name", "--pretrained_model_name_or_path", "--init_lora", "--validation_file")


def open_run(args: Args, accelerator: Accelerator, kind: Kind, script: str) -> Run:
    """Read the output folder, and refuse one in which the run would harm something. Nothing is written yet.

    `args.resume_from_checkpoint` becomes the checkpoint's folder, or None if there is none.
    """
    run = Run(args, accelerator, kind, Path(script).read_bytes())
    run.is_resuming = bool(args.resume_from_checkpoint)
    run.is_rollback = run.is_resuming and args.resume_from_checkpoint != "latest"
    run.previous = on_main(RunInfo.load, args.output_dir)
    candidates = on_main(checkpoints_to_try, run)
    on_main(check_output_dir, run)
    if candidates:
        run.checkpoint, run.checkpoint_info = on_main(newest_valid_checkpoint, candidates)
        run.metrics = on_main(run.checkpoint_info.read_metrics, run.checkpoint)
    if run.is_resuming:
        run.resumed_run = run.previous
    if run.checkpoint and not run.previous:
        run.resumed_run = on_main(RunInfo.load, run.checkpoint.resolve().parent)
    args.resume_from_checkpoint = str(run.checkpoint) if run.checkpoint else None
    return run


def checkpoints_to_try(run: Run) -> list[Path]:
    """Oldest first."""
    output = run.args.output_dir
    wanted = run.args.resume_from_checkpoint
    own = list(checkpoints_in(output).values())
    holds_a_run = bool(own) or has_taken_a_step(output)
    if not own and run.previous and run.previous.branched_from:  # until a branch has a checkpoint of its own
        own = [Path(run.previous.branched_from)]
    if not wanted:
        if holds_a_run:
            raise InputError(
                f"{output} already holds a run: pass another --output_dir, or --resume_from_checkpoint latest"
            )
        return []
    if wanted == "latest":
        return own
    named = find_named_checkpoint(Path(wanted), output)
    if holds_a_run and named.resolve() not in own and not named.absolute().parent.samefile(output):
        raise InputError(
            f"{output} holds a run, and {wanted} is not of it: pass another --output_dir, or resume from latest"
        )
    return [named]


def find_named_checkpoint(name: Path, output: Path) -> Path:
    if name.name == "best" and not name.exists():
        name = best_checkpoint(name.parent if name.parent.name else output)
    elif (output / name).is_dir():
        name = output / name
    if not (name / CHECKPOINT_FILE).is_file():
        raise InputError(f"no checkpoint at {name}: pass a checkpoint-N folder, or latest")
    return name


def newest_valid_checkpoint(checkpoints: list[Path]) -> tuple[Path, CheckpointInfo]:
    for checkpoint in reversed(checkpoints):
        try:
            return checkpoint, load_verified(checkpoint)
        except DamagedCheckpointError as error:
            logger.warning(error)
    raise InputError("no whole checkpoint is there: name another with --resume_from_checkpoint, or a new --output_dir")


def has_taken_a_step(output: Path) -> bool:
    metrics = output / METRICS_FILE
    return metrics.is_file() and b'"loss"' in metrics.read_bytes()


def check_output_dir(run: Run) -> None:
    args = run.args
    output = args.output_dir
    if (output / ".lock").exists():
        lock_output_dir(output).release()
    names = [METRICS_FILE, RUN_FILE, "report.html", EXTRA_FILE, INFO_FILE, CAPTION_FILE, BEST_FILE]
    names.append(run.weights_name.rstrip("/"))
    if run.uses_ema:
        names.append("ema")
    if args.profile:
        names.append("trace.json")
    if args.validation_prompt or args.validation_file or args.validation_episodes:
        names.append("validation")
    if not checkpoints_in(output):
        for name in RESULTS:  # Without checkpoints, even our own could not be made again.
            if (output / name).exists():
                raise InputError(
                    f"{output} already holds a {name}, which this run would overwrite: pass another --output_dir"
                )
        if not run.previous:
            names += ["Notice", RUN_ARGS]
    unmarked = unmarked_outputs(run)
    outputs.check_replaceable(output, [name for name in names if name not in unmarked])


def unmarked_outputs(run: Run) -> set[str]:
    entries = {path.name for path in run.args.output_dir.glob("*")}
    return migrations.unmarked_outputs(asdict(run.previous) if run.previous else None, entries)


def lock_output_dir(output: Path) -> BaseFileLock:
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output / ".lock", blocking=False, thread_local=False)
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"another run is using {output}, or it cannot be written to: pass another --output_dir. ({error})"
        ) from error
    return lock


@contextmanager
def start_run(run: Run) -> Iterator[None]:
    """Lock the output folder, and write the files that a run begins with. This is the first change to them."""
    with ExitStack() as on_exit:

        def take_over() -> None:
            on_exit.callback(lock_output_dir(run.args.output_dir).release)
            write_first_files(run)

        on_main(take_over)
        yield


def write_first_files(run: Run) -> None:
    args = run.args
    output = args.output_dir
    if not run.is_resuming and has_taken_a_step(output):
        raise InputError(f"another run has used {output} since this one started: pass another --output_dir")
    for name in unmarked_outputs(run):
        outputs.mark_as_made(output / name)
    set_aside_later_checkpoints(run)
    set_aside_later_weights(run)
    args_file = outputs.write_unless_edited(output / RUN_ARGS, run_args_text(args))
    with writing_to(output) as scratch:
        run.info.save(scratch)
        (scratch / METRICS_FILE).write_bytes(run.metrics)
        (scratch / run.script_name).write_bytes(run.source_code)

    earlier_script = run.checkpoint_info and run.checkpoint_info.script
    if earlier_script and earlier_script != run.script_name:
        logger.warning(f"The trainer has changed since the checkpoint: compare {earlier_script} and {run.script_name}")
    logger.info(f"A global batch of {args.global_batch_size}. To resume later, pass @{args_file}")
    logger.info(f"Training steps {run.first_step + 1} to {args.max_train_steps}")


@contextmanager
def writing_to(output: Path) -> Iterator[Path]:
    """A scratch folder whose entries move into the run's folder, where they replace only what a run made."""
    try:
        with outputs.atomic_entries(output) as scratch:
            yield scratch
            for entry in scratch.iterdir():
                # A checkpoint is told by its own record, and the trainer's copy is named by its content.
                if not entry.name.startswith(("checkpoint-", "trainer-")):
                    outputs.claim(output / entry.name)
    except (OSError, SafetensorError, RuntimeError) as error:  # torch reports a full disk as the last
        raise InputError(
            f"cannot write to {output}: {outputs.why_write_failed(error)}."
            " Earlier checkpoints are intact: make room, then resume"
        ) from error


def set_aside_later_checkpoints(run: Run) -> None:
    """They get names that neither resuming nor pruning looks at."""
    reason = "abandoned" if run.is_rollback else "damaged"
    for step, later in checkpoints_in(run.args.output_dir).items():
        if step <= run.first_step:
            continue
        if run.is_rollback:  # The run's own metrics are about to be replaced.
            with suppress(OSError, InputError):
                outputs.write_file(later / METRICS_FILE, CheckpointInfo.load(later).read_metrics(later))
        kept = later.rename(later.with_name(f"{reason}-{time.time_ns()}-{later.name}"))
        logger.warning(f"The run resumes from step {run.first_step}, so {later.name} is now {kept}")


def set_aside_later_weights(run: Run) -> None:
    """After a rollback, the weights at the top of the folder are of a step that the run no longer has."""
    output = run.args.output_dir
    step = TrainingInfo.read(output).step
    if not run.is_resuming or not step or step <= run.first_step or not weight_entries(output):
        return
    kept = output / f"abandoned-{time.time_ns()}-weights-{step}"
    kept.mkdir()
    for entry in weight_entries(output):
        entry.rename(kept / entry.name)
    logger.warning(f"The weights of step {step} are now in {kept}")


def run_args_text(args: Args) -> str:
    """What was typed, with paths that hold from any folder."""
    values_by_flag = group_by_flag(["--mixed_precision", args.mixed_precision, *args.words])
    last_to_first = dict.fromkeys(map(tuple, reversed(values_by_flag)))  # Of two that are alike, the last counts.
    words: list[str] = []
    for flag, *values in reversed(last_to_first):
        if flag in FLAGS_OF_ONE_START:
            continue
        if flag in PATH_FLAGS:
            values = [absolute_if_local(value) for value in values]
        words += flag_words(flag, *values)
    words += ["--output_dir", str(args.output_dir.absolute()), "--resume_from_checkpoint", "latest"]
    return argument_file_text(words)


def absolute_if_local(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) and name != "miniature" else name
