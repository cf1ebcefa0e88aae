"""The trainers' flags that only this package can serve, and argument files."""

import argparse
import json
import math
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from cosmos25.cli.help_text import complete_help
from cosmos25.convert.locating import locate_weights
from cosmos25.data.flags import add_encoding_flags, add_reading_flags
from cosmos25.errors import fail
from cosmos25.evaluation.monitor import check_flags as check_evaluation_flags
from cosmos25.storage.text_files import FormatError, read_text
from cosmos25.training.ema import exponent_for
from cosmos25.training.schedules import Schedule, check_schedule
from cosmos25.training.tuning import flag_that_needs_tuning


def parse_flags(
    parser: argparse.ArgumentParser,
    argv: list[str] | None,
    proportions: Callable[[str], list[float]],
    make_schedule: Callable[..., Schedule],
) -> argparse.Namespace:
    add_flags(parser, proportions)
    args = complete_help(parser).parse_args(expand_argument_files(sys.argv[1:] if argv is None else argv))
    args.use_8bit_adam |= args.use_paged_adam
    check_ranges(args)
    check_combinations(args)
    check_schedule(args, args.max_train_steps or 10**9, make_schedule)  # so that a typo does not wait for the data
    if "ema_rate" in args:
        exponent_for(args.ema_rate)
    if getattr(args, "init_lora", None) and not args.resume_from_checkpoint:
        locate_weights(args.init_lora, use_ema=False)
    if not args.dry_run:
        check_evaluation_flags(args)
    return args


def add_flags(parser: argparse.ArgumentParser, proportions: Callable[[str], list[float]]) -> None:
    parser.epilog = "@FILE stands for the flags in that file (see recipes/). Flags typed after it win."
    add = parser.add_argument_group("raw data", "preprocess.py has more: buckets, windows, --fps.").add_argument
    add("--height", type=int, help="a multiple of 16")
    add("--width", type=int, help="a multiple of 16")
    add("--num_frames", type=int, help="4k+1")
    add_reading_flags(add)
    add_encoding_flags(add)
    add = parser.add_argument_group("schedules", "docs/training.md lists them, with their settings.").add_argument
    add("--lr_scheduler_kwargs", type=json.loads, default={}, help="the schedule's other settings, as a JSON object")
    add = parser.add_argument_group("blends").add_argument
    add("--dataset_probs", type=proportions, help="each dataset's share, such as 0.7,0.3; by default its size")
    add("--max_train_samples", type=int, nargs="+", help="a cap on clips: one for all datasets, or one each")
    strategies = ["first_exhausted", "all_exhausted"]
    add("--stopping_strategy", choices=strategies, default="all_exhausted", help="where an epoch ends")
    add = parser.add_argument_group("evaluation").add_argument
    add("--eval_steps", type=int, help="steps between held-out losses; by default --checkpointing_steps")
    add("--max_eval_samples", type=int, help="held-out clips used; by default at most 4%% of a long run's work")
    add(
        "--early_stopping_patience",
        type=int,
        help="stop after so many evaluations without a lower loss, step 0's included",
    )
    add("--validation_prompt", action="append", help="make videos of this prompt; may be repeated")
    add("--validation_file", help="prompts as a text file, one a line, or FastVideo's validation.json")
    add("--validation_steps", type=int, help="steps between videos; by default --checkpointing_steps")
    add("--num_inference_steps", type=int, default=36)
    add("--guidance_scale", type=float, default=7.0)
    add("--report_to", default="none", help="wandb, tensorboard, or both with a comma between")
    add("--safety_checker", help="module:Class, in place of NVIDIA's guardrail")
    add = parser.add_argument_group("fitting a card").add_argument
    add("--context_parallel_size", type=int, default=1, help="GPUs that share each clip")
    add("--dry_run", action="store_true", help="count memory and FLOPs for --height, --width, --num_frames, and stop")
    add("--gpu_memory_gib", type=float, help="plan for this much memory instead of what is free")
    add("--use_paged_adam", action="store_true", help="8-bit AdamW whose state can spill to the host")
    add = parser.add_argument_group("long runs").add_argument
    add("--max_nonfinite_steps", type=int, default=5, help="stop after so many skipped steps in a row")
    add("--hub_push_checkpoints", action="store_true", help="also push each checkpoint's weights")
    add("--checkpointing_minutes", type=float, help="also save after this much time")
    add("--profile", action="store_true", help="write a PyTorch trace of three steps to the output folder")


def check_combinations(args: argparse.Namespace) -> None:
    count, caps = len(args.dataset_name), args.max_train_samples or [1]
    if len(args.dataset_probs or args.dataset_name) != count or len(caps) not in (1, count):
        fail(f"--dataset_probs and --max_train_samples take one value for each dataset, and there are {count}")
    if min(caps) < 1:
        fail(f"--max_train_samples must be a positive number, not {min(caps)}")
    if args.forward == "stock" and (flag := flag_that_needs_tuning(args)):
        fail(f"{flag} needs the tuned forward: drop it, or --forward stock")
    if len(args.conditional_frame_probs) != 3:
        fail("--conditional_frame_probs takes three shares, for 0, 1 and 2 clean latent frames, such as 0.5,0.25,0.25")
    if args.hub_push_checkpoints and not args.push_to_hub:
        fail("--hub_push_checkpoints needs --push_to_hub")


def check_ranges(args: argparse.Namespace) -> None:
    may_be_zero = ("seed", "train_steps", "warmup_steps", "learning_rate", "decay", "grad_norm", "guidance_scale")
    for name, value in vars(args).items():
        if type(value) not in (int, float) or name == "conditional_frame_timestep":
            continue
        if name.endswith(("_prob", "_dropout", "_fraction", "_beta1", "_beta2")):
            if not 0 <= value <= 1 or (value == 1 and "beta" in name):
                fail(f"--{name} must be from 0 to {'below ' * ('beta' in name)}1, not {value}")
        elif not (0 < value < math.inf or (value == 0 and name.endswith(may_be_zero))):
            fail(f"--{name} must be a positive number, not {value}")


def expand_argument_files(words: list[str]) -> list[str]:
    """Put each @FILE's flags in its place. Other words that start with @, such as prompts, stay as they are."""
    expanded = []
    for word in words:
        expanded += read_argument_file(Path(word[1:])) if word[:1] == "@" and os.path.isfile(word[1:]) else [word]
    return expanded


def read_argument_file(path: Path) -> list[str]:
    """Flags as one would type them in a shell, over any number of lines, with # comments."""
    try:
        text = read_text(path, str(path))
        flags = shlex.split("\n".join(line.rstrip(" \t\\") for line in text.splitlines()), comments=True)
    except (FormatError, ValueError) as error:
        fail(f"cannot read the flags in {path}: {error}")
    if not flags:
        fail(f"{path} holds no flags: fill it in, or leave it out")
    return flags
