"""Which entries of an output folder are the run's, and taking the folder over once nothing can refuse the run."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock

from cosmos25.cli.argument_files import argument_file_text
from cosmos25.convert.locating import checkpoints_in
from cosmos25.convert.training_info import BEST_FILE, CAPTION_FILE, EXTRA_FILE, INFO_FILE, LORA_FILE
from cosmos25.errors import InputError
from cosmos25.storage import outputs
from cosmos25.trainer_types import Settings
from cosmos25.training.checkpoints.integrity import newest_whole, set_aside_later
from cosmos25.training.checkpoints.run_record import branched_from, has_taken_a_step, read_record

logger = logging.getLogger(__name__)
RESULTS = ("transformer", LORA_FILE, "README.md")
SINCE_THE_RELEASE = (INFO_FILE, CAPTION_FILE, BEST_FILE)
HELD_LOCKS: dict[Path, BaseFileLock] = {}


def find_checkpoint(settings: Settings, choose_checkpoints: Callable[..., list[Path]]) -> Path | None:
    """The newest whole one of those that the trainer chooses. Refuses a folder in which a run would harm something."""
    output = settings.output_dir
    own = [path for _, path in sorted(checkpoints_in(output).items())]
    chosen = choose_checkpoints(own or branched_from(output), settings.as_args())  # until a branch has its own
    check_output(settings)
    return newest_whole(chosen) if chosen else None


def check_output(settings: Settings) -> None:
    output = settings.output_dir
    if (output / ".lock").exists():
        lock_output(output).release()
    names = ["metrics.jsonl", "run.json", "report.html", settings.trained.rstrip("/"), EXTRA_FILE]
    names += SINCE_THE_RELEASE
    names += ["ema"] * settings.use_ema + ["trace.json"] * settings.profile
    names += ["validation"] * bool(
        settings.validation_prompt or settings.validation_file or settings.validation_episodes
    )
    if not checkpoints_in(output):  # Without checkpoints, even our own results could not be made again.
        if taken := [name for name in RESULTS if (output / name).exists()]:
            raise InputError(
                f"{output} already holds a {taken[0]}, which this run would overwrite: pass another --output_dir"
            )
        if not read_record(output):
            names += ["Notice", RUN_ARGS]
    outputs.check_replaceable(output, [name for name in names if name not in unmarked_entries(output)])


def unmarked_entries(output: Path) -> list[str]:
    """What a run made here without marking it: one of release b888e7b, a lone trainer's, or a copy's."""
    record = read_record(output)
    names = ["run.json", "metrics.jsonl"] if record else []
    if checkpoints_in(output):
        names += ["metrics.jsonl", LORA_FILE, "transformer", EXTRA_FILE]
    if "versions" in record and not ("script" in record and (output / outputs.MARKS).exists()):
        names += ["report.html", *SINCE_THE_RELEASE]
        names += ["ema"] * bool(record["flags"].get("use_ema")) + ["trace.json"] * bool(record["flags"].get("profile"))
        names += ["validation"] * (output / "validation" / "prompts").is_dir()
    return [name for name in names if (output / name).exists()]


def take_over(settings: Settings, step: int) -> None:
    """The first change to the folder. The lock is held until `release_output`."""
    output = settings.output_dir
    HELD_LOCKS[output] = lock_output(output)
    if not settings.resume_from_checkpoint and has_taken_a_step(output):
        raise InputError(f"another run has used {output} since this one started: pass another --output_dir")
    for name in unmarked_entries(output):
        outputs.mark_as_made(output / name)
    set_aside_later(output, step, "damaged" if settings.resume_from_checkpoint == "latest" else "abandoned")
    written = outputs.write_unless_edited(output / RUN_ARGS, run_args_text(settings))
    logger.info(f"A global batch of {settings.global_batch_size}. To resume later, pass @{written}")


def release_output(output: Path) -> None:
    if lock := HELD_LOCKS.pop(output, None):
        lock.release(force=True)


def lock_output(output: Path) -> BaseFileLock:
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output / ".lock", blocking=False, is_singleton=True)
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"another run is using {output}, or it cannot be written to: pass another --output_dir. ({error})"
        ) from error
    return lock


def claim(path: Path) -> None:
    """A checkpoint is told by its own record, and the trainer's copy is named by its content."""
    if not path.name.startswith(("checkpoint-", "trainer-")):
        outputs.claim(path)


RUN_ARGS = "run.args"
FOR_ONE_START = ("--output_dir", "--resume_from_checkpoint", "--resume_with_changes", "--profile")
PATHS = ("--dataset_name", "--pretrained_model_name_or_path", "--init_lora", "--validation_file")


def run_args_text(settings: Settings) -> str:
    """What was typed, with paths that hold from any folder."""
    flags: list[list[str]] = []
    for word in ["--mixed_precision", str(settings.mixed_precision), *settings.typed_words]:
        if word.startswith("--") and " " not in word.partition("=")[0]:
            flags.append(word.split("=", 1))
        else:
            flags[-1].append(word)
    words: list[str] = []
    for flag, *values in dict.fromkeys(map(tuple, reversed(flags))):  # A flag that stands twice counts the last time.
        if flag in PATHS:
            values = [
                os.path.abspath(each) if os.path.exists(each) and each != "miniature" else each for each in values
            ]
        if flag not in FOR_ONE_START:
            is_like_a_flag = len(values) == 1 and values[0].startswith("-")
            words[:0] = [f"{flag}={values[0]}"] if is_like_a_flag else [flag, *values]
    words += ["--output_dir", str(settings.output_dir.absolute()), "--resume_from_checkpoint", "latest"]
    return argument_file_text(words)
