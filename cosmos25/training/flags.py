"""The trainers' parser, and the flags that the library adds to the method's."""

import json
import logging
import math
import os
import sys
from argparse import Action, Namespace
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path

from cosmos25.cli.argument_files import expand_argument_files, flag_words, group_by_flag, is_of_a_run
from cosmos25.cli.flag_types import (
    Range,
    below_one,
    non_negative_float,
    non_negative_int,
    positive_float,
    positive_int,
    proportions,
)
from cosmos25.cli.parser import Parser, flags_in
from cosmos25.data.cache_marks import is_cache
from cosmos25.data.flags import add_encoding_flags, add_reading_flags, add_shape_flags, add_window_flags, typed_buckets
from cosmos25.data.sources.selection import HELD_OUT_SPLITS
from cosmos25.errors import InputError
from cosmos25.evaluation.trackers import tracker_names
from cosmos25.generation.schedulers import SAMPLER_HELP, SAMPLERS
from cosmos25.model.actions import CHANGES, TARGETS
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.files import DEFAULT_MODEL, MODEL_HELP
from cosmos25.training import diffusers_flags
from cosmos25.training.schedules import check_schedule

logger = logging.getLogger(__name__)
HUB_FLAGS = ("--push_to_hub", "--hub_model_id", "--hub_public", "--hub_push_checkpoints")
MAIN_FLAGS = """--dataset_name --output_dir --pretrained_model_name_or_path --max_train_steps --learning_rate
    --trigger_word --validation_prompt --dry_run --resume_from_checkpoint --push_to_hub"""
AddFlag = Callable[..., Action]
batch_size = Range(int, 1, 2**16 - 1)


class OnResume(Enum):
    """What a change to a flag takes when a run resumes. A flag that declares nothing counts as NEW_BEST."""

    FREE = "Nothing: it gives the same weights, or counts through the data that it yields."
    CONFIRM = "--resume_with_changes."
    NEW_BEST = "--resume_with_changes. The held-out loss then measures something else, so a new best step is sought."
    FIXED = "A new run, since a checkpoint's tensors fit no other value."


FREE, CONFIRM, NEW_BEST, FIXED = OnResume


class Args(Namespace):
    """A trainer's flags. The slots say where they came from, and are not among its `vars`."""

    __slots__ = ("words", "typed_flags", "resume_rules")
    words: list[str]  # the command, with each @FILE read
    typed_flags: list[str]  # those in the command itself
    resume_rules: dict[str, OnResume]


class TrainerParser(Parser):
    """Add the method's flags to it. `parse` adds the library's."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description, MAIN_FLAGS, allow_abbrev=False)
        self.usage = "%(prog)s [@FILE] [flags]"
        self.epilog = "@FILE stands for the flags in that file, such as a recipe or RUN/run.args. Later flags win."
        self.resume_rules: dict[str, OnResume] = {}

    def add_group(self, title: str, description: str | None = None, on_resume: OnResume | None = None) -> AddFlag:
        """Returns the group's `add_argument`, which also takes `on_resume`."""
        group = self.add_argument_group(title, description)

        def add(*names: str, on_resume: OnResume | None = on_resume, **options: object) -> Action:
            action = group.add_argument(*names, **options)  # type: ignore[arg-type]
            if on_resume:
                self.resume_rules[action.dest] = on_resume
            return action

        return add

    def declare(self, flag: str, *, type: Range, on_resume: OnResume) -> None:
        """Give a flag that is already there its range and its rule."""
        action = self._option_string_actions[flag]
        action.type = type
        self.resume_rules[action.dest] = on_resume

    def parse(self, argv: Sequence[str] | None = None) -> Args:
        add_library_flags(self)
        argv = sys.argv[1:] if argv is None else argv
        words = self._read_words(argv)
        args = Args(**vars(super().parse(words)))
        args.words = words
        args.typed_flags = flags_in(argv)
        args.resume_rules = self.resume_rules
        args.use_8bit_adam |= args.use_paged_adam
        check_combinations(args)
        return args

    def _read_words(self, argv: Sequence[str]) -> list[str]:
        typed = expand_without_other_runs_push(argv)
        words = diffusers_flags.translate(typed, self.flags)
        if diffusers_flags.is_examples_command(typed, self.flags):
            diffusers_flags.name_other_defaults(words)
            datasets = super().parse(words).dataset_name
            if "--buckets" not in flags_in(words) and not all(is_cache(Path(name)) for name in datasets):
                words += diffusers_flags.missing_shape_flags(words)
        return words


def expand_without_other_runs_push(argv: Sequence[str]) -> list[str]:
    """A run's own run.args serves as a recipe in another folder, but its place on the Hub stays that run's."""
    groups = group_by_flag(expand_argument_files(list(argv)))
    output_dirs = [Path(group[-1]).resolve() for group in groups if group[0] == "--output_dir"]
    words = []
    for word in argv:
        expanded = expand_argument_files([word])
        file = Path(os.path.expanduser(word[1:]))
        if expanded != [word] and is_of_a_run(file) and file.parent.resolve() != output_dirs[-1]:
            kept = [group for group in group_by_flag(expanded) if group[0] not in HUB_FLAGS]
            if "--push_to_hub" in expanded:
                logger.warning(f"The Hub's flags in {file} are for that run alone, so this one leaves them out")
            expanded = [each for group in kept for each in flag_words(*group)]
        words += expanded
    return words


def add_library_flags(parser: TrainerParser) -> None:
    add_run_flags(parser)
    add_data_flags(parser)
    add_evaluation_flags(parser)
    add_memory_flags(parser)
    add_output_flags(parser)


def add_run_flags(parser: TrainerParser) -> None:
    add = parser.add_group("model", on_resume=FREE)
    add("--pretrained_model_name_or_path", on_resume=FIXED, help=f"{MODEL_HELP} Otherwise it is {DEFAULT_MODEL}.")
    add("--revision", help="The model's Hub revision. For NVIDIA's the default is diffusers/base/post-trained.")

    add = parser.add_group("length and batch size", on_resume=FREE)
    add("--max_train_steps", type=non_negative_int, help="The default is 2,000 steps, or one epoch if that is more.")
    add("--num_train_epochs", type=positive_int, help="Go through the clips this many times instead.")
    add("--train_batch_size", type=batch_size, default=1, help="Each GPU takes this many clips in a pass.")
    add("--gradient_accumulation_steps", type=batch_size, default=1, help="A step adds up this many passes.")

    add = parser.add_group("schedule", "docs/training.md lists the schedules, with their settings.", CONFIRM)
    add("--lr_scheduler", default="constant", help="Name one of Diffusers' or NVIDIA's.")
    add("--lr_warmup_steps", type=non_negative_int, default=0, help="Raise the learning rate over this many steps.")
    add("--lr_scheduler_kwargs", type=json.loads, default={}, help="Give the schedule's settings as a JSON object.")


def add_data_flags(parser: TrainerParser) -> None:
    add = parser.add_group("data", on_resume=FREE)
    add("--dataset_name", nargs="+", default=[], help="Raw data, or caches from preprocess.py: folders or Hub ids.")
    add("--max_train_samples", type=positive_int, nargs="+", help="Use so many clips: one number, or one a dataset.")
    add("--dataset_probs", type=proportions, on_resume=NEW_BEST, help="Each dataset's share, as in 0.7,0.3.")
    add(
        "--stopping_strategy",
        choices=["first_exhausted", "all_exhausted"],
        default="all_exhausted",
        help="An epoch of a blend ends here.",
    )

    add = parser.add_group("raw data", "These are as in preprocess.py.", FREE)
    add_shape_flags(add)
    add_reading_flags(add)
    add_window_flags(add)
    add_encoding_flags(add)

    add = parser.add_group("actions", on_resume=FREE)
    add("--context_frames", type=positive_int, help="Start from up to 1, 5, 9, ... clean frames, to see motion.")
    add(
        "--action_type",
        choices=[TARGETS, CHANGES],
        help="A blend of rates needs it, unless the states show it. Targets are repeated, and changes divided.",
    )
    add("--allow_other_units", action="store_true", help="Train although the numbers seem to be in other units.")
    add("--reset_action_embedder", action="store_true", help="Start new action MLPs, though the model brings its own.")


def add_evaluation_flags(parser: TrainerParser) -> None:
    add = parser.add_group("evaluation", on_resume=FREE)
    add(
        "--eval_fraction",
        type=below_one,
        help="Hold out this share of the videos: 0.03, but a few at least. 0 measures no loss.",
    )
    add(
        "--eval_split",
        nargs="+",
        choices=HELD_OUT_SPLITS,
        help="Hold out the first of these splits that a dataset has. The default is validation.",
    )
    add("--eval_steps", type=positive_int, help="Measure the held-out loss this often, by default at checkpoints.")
    add("--max_eval_samples", type=positive_int, help="Measure so many clips. The default costs 4%% of a long run.")
    add("--early_stopping_patience", type=positive_int, help="Stop after so many evaluations without a lower loss.")
    add("--validation_prompt", action="append", help="Make videos of this prompt. The flag may be repeated.")
    add("--validation_file", help="Make videos of the prompts in this file.")
    add(
        "--num_validation_videos",
        type=non_negative_int,
        help="Make videos of so many of the dataset's captions: 1 or 2, unless you give prompts.",
    )
    add("--validation_episodes", type=non_negative_int, help="Predict so many held-out videos: with actions 8, else 0.")
    add("--validation_steps", type=positive_int, help="Make videos every so many steps, by default at checkpoints.")
    add(
        "--num_inference_steps",
        type=positive_int,
        help="Sample validation videos in this many steps, by default up to 36, or with actions 4.",
    )
    add("--sampler", choices=SAMPLERS, help=SAMPLER_HELP)
    add("--guidance_scale", type=non_negative_float, help="Guide validation videos by this: 7, or with actions 1.")
    add("--report_to", default="none", help="Log to wandb, tensorboard, or both with a comma between.")
    add("--safety_checker", help="Use this module:Class in place of NVIDIA's guardrail.")


def add_memory_flags(parser: TrainerParser) -> None:
    add = parser.add_group("speed and memory", on_resume=FREE)
    add(
        "--mixed_precision",
        choices=["no", "bf16", "fp16"],
        on_resume=NEW_BEST,
        help="The default is bf16 on a GPU that has it.",
    )
    add("--forward", choices=["auto", "tuned", "stock"], default="auto", help="Tuned gives the same numbers faster.")
    add("--compile", choices=["auto", "on", "off"], default="auto", help="Auto compiles the tuned forward on a GPU.")
    add(
        "--gradient_checkpointing",
        choices=["auto", "none", "selective", "full"],
        nargs="?",
        default="auto",
        const="auto",
        help="Auto recomputes as little as fits the GPU.",
    )
    add("--context_parallel_size", type=positive_int, default=1, help="Share each clip among this many GPUs.")
    add("--gpu_memory_gib", type=positive_float, help="Plan for this much GPU memory instead of what is free.")
    add("--use_paged_adam", action="store_true", help="Use 8-bit AdamW whose state can spill to host memory.")
    add("--dry_run", action="store_true", help="Check the run and say what it would cost. Nothing is written.")
    add("--profile", action="store_true", help="Write a PyTorch trace of three steps to the output folder.")


def add_output_flags(parser: TrainerParser) -> None:
    add = parser.add_group("checkpoints", on_resume=FREE)
    add("--output_dir", type=Path, default="outputs/run", help="The run's files go here.")
    add("--checkpointing_steps", type=positive_int, help="Save a checkpoint every so many steps, by default 500.")
    add("--checkpointing_epochs", type=positive_int, help="Save every so many epochs instead.")
    add(
        "--checkpointing_minutes",
        type=positive_float,
        help="Also keep a checkpoint this often. A temporary one is replaced every 15 minutes anyway.",
    )
    add("--checkpoints_total_limit", type=positive_int, help="Keep this many checkpoints, and the best.")
    add("--resume_from_checkpoint", help="Name a checkpoint, RUN/best, or latest, which starts afresh without one.")
    add("--resume_with_changes", action="store_true", help="Resume although the learning rate, data or such differ.")
    add("--max_nonfinite_steps", type=positive_int, default=5, help="Stop after so many skipped steps in a row.")

    add = parser.add_group("the Hub", on_resume=FREE)
    add("--push_to_hub", action="store_true", help="Upload the result. Log in first, with `hf auth login`.")
    add("--hub_model_id", help="Push to this repository. The default is the output folder's name.")
    add("--hub_public", action="store_true", help="Without this, the repository must be new or private.")
    add("--hub_push_checkpoints", action="store_true", help="Also push each checkpoint's weights.")


def check_combinations(args: Args) -> None:
    """What can be told from the flags alone."""
    typed_buckets(args)
    datasets = len(args.dataset_name)
    if args.dataset_probs and len(args.dataset_probs) != datasets:
        raise InputError(f"--dataset_probs takes one value for each dataset, and there are {datasets}")
    if args.max_train_samples and len(args.max_train_samples) not in (1, datasets):
        raise InputError(f"--max_train_samples takes one value, or one for each dataset, and there are {datasets}")
    if args.forward == "stock" and (flag := flag_that_needs_tuning(args)):
        raise InputError(f"{flag} needs the tuned forward: drop it, or --forward stock")
    if args.conditional_frame_probs and len(args.conditional_frame_probs) != 3:
        raise InputError("--conditional_frame_probs takes three shares, for 0, 1 and 2 clean latent frames")
    if args.context_frames:
        check_context_frames(args.context_frames, args.num_frames or math.inf)
        if args.conditional_frame_probs:
            raise InputError("--context_frames sets --conditional_frame_probs: drop one")
    if args.eval_fraction == 0 and args.early_stopping_patience:
        raise InputError("--early_stopping_patience needs the held-out loss, which --eval_fraction 0 switches off")
    if args.hub_push_checkpoints and not args.push_to_hub:
        raise InputError("--hub_push_checkpoints needs --push_to_hub")
    if args.resume_with_changes and not args.resume_from_checkpoint:
        raise InputError("--resume_with_changes needs a run to resume: add --resume_from_checkpoint latest")
    tracker_names(args.report_to)
    # A typo should not wait for the data, which may decide the run's length.
    check_schedule(args, args.max_train_steps or 10**9, global_batch_size=1)


def check_context_frames(context_frames: int, num_frames: float) -> None:
    if context_frames % FRAMES_PER_LATENT != 1:
        raise InputError(
            f"--context_frames is 1, 5, 9 and so on, since a latent frame holds four frames, and not {context_frames}"
        )
    if context_frames >= num_frames:
        raise InputError(
            f"--context_frames {context_frames} leaves nothing to predict in clips of {num_frames} frames:"
            " lower it, or raise --num_frames"
        )


def flag_that_needs_tuning(args: Args) -> str | None:
    is_set = {
        "--forward tuned": args.forward == "tuned",
        "--gradient_checkpointing selective": args.gradient_checkpointing == "selective",
        "--context_parallel_size": args.context_parallel_size > 1,
        "--gpu_memory_gib": args.gpu_memory_gib is not None,
    }
    return next((flag for flag in is_set if is_set[flag]), None)
