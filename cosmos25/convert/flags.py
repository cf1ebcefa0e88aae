"""The flags that name weights."""

import argparse

from cosmos25.cli.flag_types import LARGEST_FLOAT, Range, positive_float
from cosmos25.convert.stacking import load_stacked
from cosmos25.convert.weights import Weights
from cosmos25.model.files import add_model_flags

finite_float = Range(float, -LARGEST_FLOAT, LARGEST_FLOAT, "a finite number")


def add_weights_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_model_flags(parser)
    add = parser.add_argument_group("fine-tuned weights", "A run knows its base, so needs no model flags.").add_argument
    add(
        "--weights",
        nargs="+",
        action="extend",
        required=required,
        help="Name a run, RUN/best, a checkpoint, a file, or a Hub id with or without a /path. Several are stacked.",
    )
    add("--use_ema", action="store_true", help="Take the moving average of the first --weights.")
    add(
        "--lora_scale",
        nargs="+",
        action="extend",
        type=finite_float,
        help="Give each adapter's strength, as a factor on the trained one. The default is 1.",
    )
    add("--lora_alpha", type=positive_float, help="Give the alpha of a LoRA whose file lacks it, such as NVIDIA's.")


def weights_from_flags(args: argparse.Namespace, distilled: str | None = None) -> Weights:
    return load_stacked(
        args.weights or [None],
        args.pretrained_model_name_or_path,
        args.revision,
        use_ema=args.use_ema,
        lora_scales=args.lora_scale or [1],
        lora_alpha=args.lora_alpha,
        distilled=distilled,
    )
