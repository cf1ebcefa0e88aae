"""run.args: the flags that go on with a run, as in `@my_run/run.args --max_train_steps 4000`."""

import os
from pathlib import Path

from cosmos25.cli.argument_files import argument_file_text
from cosmos25.cli.run_settings import Settings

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


def with_run_folders(words: list[str]) -> list[str]:
    """A run that was moved or copied goes on where its run.args now lies."""
    completed = []
    for word in words:
        completed.append(word)
        file = Path(os.path.expanduser(word[1:]))
        if word.startswith("@") and file.name == RUN_ARGS and os.path.isfile(file.with_name("run.json")):
            completed.append(f"--output_dir={file.parent}")
    return completed
