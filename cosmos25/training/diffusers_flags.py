"""Let the command of Diffusers' Cosmos example run as it is typed."""

import logging
import os
from collections.abc import Collection, Sequence

from cosmos25.cli.parser import flags_in

logger = logging.getLogger(__name__)

RENAMED = {
    "--train_data_dir": "--dataset_name",
    "--lora_rank": "--rank",
    "--cfg_dropout_prob": "--cfg_dropout",
    "--weight_decay": "--adam_weight_decay",
}
NOT_NEEDED = {
    "--allow_tf32": "TF32 speeds up fp32, and on a GPU the step computes in bf16.",
    "--dataloader_num_workers": "Clips are encoded once, and read ahead of the step.",
    "--local_rank": "The launcher tells each process its rank.",
}
EXAMPLE_SHAPE = {"--height": "704", "--width": "1280", "--num_frames": "93"}
EXAMPLE_DEFAULTS = {
    "--conditional_frame_probs": "0,0.5,0.5",
    "--learning_rate": "4.316e-5",
    "--adam_weight_decay": "0.001",
    "--lr_scheduler": "lambda_linear --lr_scheduler_kwargs"
    """ '{"warm_up_steps": 1000, "cycle_lengths": 100000, "f_start": 0, "f_max": 0.5, "f_min": 0.2}'""",
}


def translate(words: Sequence[str], own_flags: Collection[str]) -> list[str]:
    """The command in this project's flags. One of the same name that the trainer has itself is left alone."""
    renamed = {theirs: ours for theirs, ours in RENAMED.items() if theirs not in own_flags and ours in own_flags}
    translated = []
    skips_value = False
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in NOT_NEEDED and flag not in own_flags:
            warn_once(f"{flag} is not needed. {NOT_NEEDED[flag]}")
            skips_value = not equals
            continue
        if flag in renamed:
            warn_once(f"{flag} is read as {renamed[flag]}.")
            translated.append(renamed[flag] + equals + value)
        elif word.startswith("--") or not skips_value:
            translated.append(word)
        skips_value = False
    return translated


def is_examples_command(words: Sequence[str], own_flags: Collection[str]) -> bool:
    return "--train_data_dir" in flags_in(words) and "--train_data_dir" not in own_flags


def name_other_defaults(words: Sequence[str]) -> None:
    typed = flags_in(words)
    theirs = [f"{flag} {value}" for flag, value in EXAMPLE_DEFAULTS.items() if flag not in typed]
    if theirs:
        warn_once(f"Diffusers' example has other defaults. To train with those, add {' '.join(theirs)}")


def missing_shape_flags(words: Sequence[str]) -> list[str]:
    """The example's commands rely on its default shape."""
    typed = flags_in(words)
    missing = []
    for flag, size in EXAMPLE_SHAPE.items():
        if flag not in typed:
            missing += [flag, size]
    if missing:
        warn_once(f"As in Diffusers' example, the clips have {' '.join(missing)}.")
    return missing


def warn_once(message: str) -> None:
    """Flags are parsed before the processes have joined, so only the launcher's variable tells the main one."""
    if os.getenv("RANK", "0") == "0":
        logger.warning(message)
