"""The flags that name weights, and what they name."""

import argparse
import logging
from typing import Any

from cosmos25.convert.loading import Weights, base_tensors, empty_transformer, load_weights, shapes_of
from cosmos25.convert.stacking import stack
from cosmos25.errors import fail
from cosmos25.model.files import add_model_flags

__all__ = ["Weights", "add_weights_flags", "base_tensors", "empty_transformer", "open_weights", "shapes_of"]
logger = logging.getLogger(__name__)


class _OneOrMore(argparse.Action):
    """Collects the values of a flag that may be repeated. A single value stays one, and is no list."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, *_: Any) -> None:  # type: ignore[override]
        earlier = getattr(args, self.dest)
        values = values if earlier is self.default else [*_as_list(earlier), *values]
        setattr(args, self.dest, values[0] if len(values) == 1 else values)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def add_weights_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_model_flags(parser)
    parser.set_defaults(pretrained_model_name_or_path=None)
    add = parser.add_argument_group("fine-tuned weights", "A run knows its base, so needs no model flags.").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": _OneOrMore}
    add(
        "--weights",
        required=required,
        help="Name a run, RUN/best, a checkpoint, a file, or a Hub id with or without a /path. Several are stacked.",
        **several,
    )
    add("--use_ema", action="store_true", help="Take the moving average of the first --weights.")
    add(
        "--lora_scale",
        type=float,
        default=1.0,
        help="Give each adapter's strength, as a factor on the trained one.",
        **several,
    )
    add("--lora_alpha", type=float, help="Give the alpha of a LoRA whose file does not say it, such as NVIDIA's.")


def open_weights(args: argparse.Namespace) -> Weights:
    """What the flags name. The first of several --weights decides the base."""
    names, scales = _as_list(args.weights), _as_list(args.lora_scale)
    if scales == [1]:
        scales = scales * len(names)
    if len(scales) != len(names):
        fail(f"there are {len(scales)} values of --lora_scale for {len(names)} --weights: give one for each")
    parts: list[Weights] = []
    model, revision = args.pretrained_model_name_or_path, args.revision
    for name, scale in zip(names, scales, strict=True):
        use_ema = args.use_ema and not parts
        parts.append(load_weights(name, model, revision, use_ema=use_ema, lora_scale=scale, lora_alpha=args.lora_alpha))
        model, revision = parts[0].base.name, parts[0].base.revision
    if distilled := getattr(args, "distilled", None):  # only generate.py has this flag
        if not args.weights:
            parts, model, revision = [], args.pretrained_model_name_or_path, args.revision
        parts.append(load_weights(distilled, model, revision, distilled=True))
        if not parts[-1].own:
            fail(f"--distilled takes a whole model, and {distilled} is an adapter: pass that as --weights")
    model, revision = parts[0].base.name, parts[0].base.revision
    logger.info(f"Base model: {model}" + (f" at {revision}" if revision else ""))
    return stack(parts)
