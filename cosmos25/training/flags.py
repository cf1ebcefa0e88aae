"""The trainers' flags that only this package can serve, and the checks on all values that it knows."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace, _ArgumentGroup
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cosmos25.cli.argument_files import expand_argument_files
from cosmos25.convert.locating import best_checkpoint, locate_weights
from cosmos25.data.cache_marks import is_cache
from cosmos25.data.flags import add_encoding_flags, add_reading_flags, add_subset_flags, add_window_flags
from cosmos25.errors import InputError
from cosmos25.evaluation.monitor import check_flags as check_evaluation_flags
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.files import NEARLY_ZERO, SIGMA, default_revision
from cosmos25.trainer_types import FLAG_NAMES, Settings
from cosmos25.training import diffusers_flags
from cosmos25.training.clips.caches import may_have_actions
from cosmos25.training.ema import exponent_for
from cosmos25.training.opening import NO_ROOM
from cosmos25.training.schedules import check_schedule
from cosmos25.training.tuning import flag_that_needs_tuning

MAY_BE_ZERO = ("seed", "train_steps", "warmup_steps", "learning_rate", "decay", "grad_norm", "_scale", "_episodes")
LIMITS = {"seed": 2**64, "rank": 2**13, "train_batch_size": 2**16, "gradient_accumulation_steps": 2**16}
LIMIT_OF_TYPE = {int: 2**48, float: 1e38}  # what a step counter and fp32 hold with room to spare


def parse_flags(parser: ArgumentParser, argv: list[str] | None, proportions: Callable, schedule: Callable) -> Namespace:
    """Add the package's flags to the trainer's, read them all, and check the values of those that it knows."""
    args = read_flags(parser, argv, proportions)
    name = args.pretrained_model_name_or_path
    args.revision = default_revision(name, args.revision)
    if vars(args).get("conditional_frame_timestep") is None:
        takes_sigma = "pre-trained" in str(args.revision) or "predict2.5-14b" in name.lower()
        args.conditional_frame_timestep = SIGMA if takes_sigma else NEARLY_ZERO
    if (named := Path(args.resume_from_checkpoint or "")).name == "best" and not named.exists():
        args.resume_from_checkpoint = str(best_checkpoint(named.parent if named.parent.name else args.output_dir))
    settings = Settings(vars(args))
    check_ranges(settings)
    check_combinations(settings)
    # A typo should not wait for the data, which may decide the run's length.
    check_schedule(settings, settings.max_train_steps or 10**9, partial(schedule, args))
    if settings.ema_rate is not None:
        exponent_for(settings.ema_rate)
    if settings.init_lora and not settings.resume_from_checkpoint:
        locate_weights(settings.init_lora, use_ema=False)
    check_evaluation_flags(settings, may_have_actions(settings))
    return args


def read_flags(parser: ArgumentParser, argv: list[str] | None, proportions: Callable) -> Namespace:
    shadowed = add_flags(parser, proportions)
    words = read_words(parser, sys.argv[1:] if argv is None else argv)
    args = parser.parse(words)
    args.typed_words, args.shadowed_flags = words, shadowed
    args.use_8bit_adam |= args.use_paged_adam
    return args


def read_words(parser: ArgumentParser, argv: list[str]) -> list[str]:
    """The command in this project's own flags, with each @FILE read."""
    typed = expand_argument_files(argv)
    words = diffusers_flags.translate(typed, parser.flags)
    if diffusers_flags.is_examples_command(typed, parser.flags):
        diffusers_flags.name_other_defaults(words)
        if not all(is_cache(Path(name)) for name in parser.parse(words).dataset_name):
            words += diffusers_flags.missing_shape_flags(words)
    return words


def add_flags(parser: ArgumentParser, proportions: Callable) -> dict[str, object]:
    """Returns the defaults of those whose names the trainer has taken."""
    shadowed = {}

    def add_unless_taken(group: _ArgumentGroup, flag: str, **options: Any) -> None:
        """An edited trainer may have had a flag of this name before the package did."""
        if flag in parser._option_string_actions:
            shadowed[flag.removeprefix("--")] = options.get("default")
        else:
            group.add_argument(flag, **options)

    def group(*description: str) -> Callable:
        return partial(add_unless_taken, parser.add_argument_group(*description))

    parser.epilog = "@FILE stands for the flags in that file, such as a recipe or RUN/run.args. Later flags win."
    add = group("raw data", "These are as in preprocess.py, which also has buckets.")
    add("--height", type=int, help="Make clips this high, a multiple of 16.")
    add("--width", type=int, help="Make clips this wide, a multiple of 16.")
    add("--num_frames", type=int, help="Make clips of this many frames, one more than a multiple of 4.")
    add_reading_flags(add)
    add_subset_flags(add)
    add_window_flags(add)
    add_encoding_flags(add)
    add = group("schedules", "docs/training.md lists them, with their settings.")
    add("--lr_scheduler_kwargs", type=json.loads, default={}, help="Give the schedule's settings as a JSON object.")
    add = group("blends")
    add("--dataset_probs", type=proportions, help="Give each dataset's share, as in 0.7,0.3. The default is by size.")
    add("--max_train_samples", type=int, nargs="+", help="Use at most this many clips: one number, or one a dataset.")
    strategies = ["first_exhausted", "all_exhausted"]
    add("--stopping_strategy", choices=strategies, default="all_exhausted", help="An epoch of a blend ends here.")
    add = group("actions")
    add("--context_frames", type=int, help="Start from up to this many clean frames (1, 5, 9, ...), to see motion.")
    add("--reset_action_embedder", action="store_true", help="Start new action MLPs, though the model brings its own.")
    add = group("evaluation")
    add("--eval_steps", type=int, help="Measure the held-out loss every so many steps, by default at checkpoints.")
    add("--max_eval_samples", type=int, help="Measure this many clips. The default costs up to 4%% of a long run.")
    add("--early_stopping_patience", type=int, help="Stop after so many evaluations without a lower loss.")
    add("--validation_prompt", action="append", help="Make videos of this prompt. The flag may be repeated.")
    add("--validation_file", help="Make videos of the prompts in this file.")
    add("--validation_episodes", type=int, help="Predict this many held-out videos' future: with actions 2, else 0.")
    add("--validation_steps", type=int, help="Make videos every so many steps, by default at checkpoints.")
    add("--num_inference_steps", type=int, default=36, help="Sample validation videos in this many steps.")
    add("--guidance_scale", type=float, default=7.0, help="Guide validation videos this strongly; 1 with actions.")
    add("--report_to", default="none", help="Log to wandb, tensorboard, or both with a comma between.")
    add("--safety_checker", help="Use this module:Class in place of NVIDIA's guardrail.")
    add = group("fitting a GPU")
    add("--context_parallel_size", type=int, default=1, help="Share each clip among this many GPUs.")
    add("--dry_run", action="store_true", help="Check the run and say what it would cost. Nothing is written.")
    add("--gpu_memory_gib", type=float, help="Plan for this much GPU memory instead of what is free.")
    add("--use_paged_adam", action="store_true", help="Use 8-bit AdamW whose state can spill to host memory.")
    add = group("long runs")
    add("--resume_with_changes", action="store_true", help="Resume although the learning rate, data or such differ.")
    add("--max_nonfinite_steps", type=int, default=5, help="Stop after so many skipped steps in a row.")
    add("--hub_push_checkpoints", action="store_true", help="Also push each checkpoint's weights.")
    add("--checkpointing_epochs", type=int, help="Save every so many epochs, unless --checkpointing_steps is given.")
    add("--checkpointing_minutes", type=float, help="Also save a checkpoint after this much time.")
    add("--profile", action="store_true", help="Write a PyTorch trace of three steps to the output folder.")
    return shadowed


def check_combinations(settings: Settings) -> None:
    count, caps = len(settings.dataset_name), settings.max_train_samples or [1]
    if len(settings.dataset_probs or settings.dataset_name) != count or len(caps) not in (1, count):
        raise InputError(
            f"--dataset_probs and --max_train_samples take one value for each dataset, and there are {count}"
        )
    if min(caps) < 1:
        raise InputError(f"--max_train_samples must be a positive number, not {min(caps)}")
    if settings.forward == "stock" and (flag := flag_that_needs_tuning(settings)):
        raise InputError(f"{flag} needs the tuned forward: drop it, or --forward stock")
    if settings.conditional_frame_probs and len(settings.conditional_frame_probs) != 3:
        raise InputError(
            "--conditional_frame_probs takes three shares, for 0, 1 and 2 clean latent frames, such as 0.5,0.25,0.25"
        )
    if (context := settings.context_frames) and context % FRAMES_PER_LATENT != 1:
        raise InputError(
            f"--context_frames is 1, 5, 9 and so on, since a latent frame holds four frames, and not {context}"
        )
    if context and settings.was_typed("conditional_frame_probs"):
        raise InputError("--context_frames sets --conditional_frame_probs: drop one")
    if context and context >= (settings.num_frames or math.inf):
        raise InputError(NO_ROOM.format(context, settings.num_frames))
    if settings.hub_push_checkpoints and not settings.push_to_hub:
        raise InputError("--hub_push_checkpoints needs --push_to_hub")
    if settings.resume_with_changes and not settings.resume_from_checkpoint:
        raise InputError("--resume_with_changes needs a run to resume: add --resume_from_checkpoint latest")


def check_ranges(settings: Settings) -> None:
    """A flag that an edit added may have any value."""
    for name, value in settings.flags.items():
        if type(value) not in (int, float) or name not in FLAG_NAMES or name in settings.shadowed_flags:
            continue
        if name == "conditional_frame_timestep":
            if not -math.inf < value <= 1000:
                raise InputError(f"--{name} must be a timestep, such as 0.0001, or negative for sigma, not {value}")
        elif name.endswith(("_prob", "_dropout", "_fraction", "_beta1", "_beta2")):
            if not 0 <= value <= 1 or (value == 1 and "beta" in name):
                raise InputError(f"--{name} must be from 0 to {'below ' * ('beta' in name)}1, not {value}")
        elif not (value > 0 or (value == 0 and name.endswith(MAY_BE_ZERO))):
            raise InputError(f"--{name} must be a positive number, not {value}")
        elif value >= (limit := LIMITS.get(name, LIMIT_OF_TYPE[type(value)])):
            raise InputError(f"--{name} must be below {limit:,}, not {value}")
