"""The flags that generate.py and compare.py share, and the one way from them to a `Runtime` and to requests."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from cosmos25.cli.device import describe_device
from cosmos25.cli.flag_types import Range, non_negative_float, random_seed
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Base
from cosmos25.errors import InputError
from cosmos25.generation.loading import COMPILES, FORWARDS, OFFLOADS, PRECISIONS, Runtime
from cosmos25.generation.prompt_files import Entry
from cosmos25.generation.prompts import Request, make_request, trained_settings
from cosmos25.generation.schedulers import DEFAULT_SAMPLING_STEPS, MAX_STEPS
from cosmos25.model.clip_shape import MINIATURE_SHAPE, TRAINED_SHAPE
from cosmos25.model.distilled import SIGMAS
from cosmos25.model.files import is_miniature

logger = logging.getLogger(__name__)
VIDEO_GUIDANCE = 7.0
WORLD_MODEL_GUIDANCE = 1.0  # which is none
step_count = Range(int, 1, MAX_STEPS)
# The flags that set what a prompt file may set too. A script need not have them all.
ENTRY_FLAGS = ("height", "width", "num_frames", "total_frames", "fps", "guidance_scale", "negative_prompt")


class Files(argparse.Action):
    """One path, or a dict from words of the form NAME=FILE."""

    needs_names = False

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: list[str], *_: object) -> None:  # type: ignore[override]
        if all("=" in word and not Path(word).exists() for word in words):
            earlier = getattr(args, self.dest)
            files = dict(earlier) if isinstance(earlier, dict) else {}
            for word in words:
                name, _separator, file = word.partition("=")
                files[name] = Path(file)
            setattr(args, self.dest, files)
        elif len(words) == 1 and not self.needs_names:
            setattr(args, self.dest, Path(words[0]))
        else:
            parser.error(f"give each of --{self.dest} a name, as in NAME=FILE")


class NamedFiles(Files):
    needs_names = True


def add_prompt_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--prompt", action="extend", nargs="+", help="Give one or more prompts, each in quotes.")
    add("--prompt_file", help="Read prompts from a text file with one a line, or from FastVideo's or NVIDIA's JSON.")
    add("--image", nargs="+", action=Files, help="Start from this picture, or from CAMERA=FILE for each camera.")
    add("--seed", type=random_seed, action="extend", nargs="+", help="Make a video for each seed. The default is 0.")
    add("--guidance_scale", type=non_negative_float, help="The default is 7, and for a world model 1, which is none.")


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--trainer", type=Path, help="Run this edited trainer's add_modules and predict_velocity.")
    add("--safety_checker", help="Use this module:Class in place of NVIDIA's guardrail.")
    add("--device", help="The default is cuda if there is a GPU.")
    add("--mixed_precision", choices=PRECISIONS, help="The default is bf16 on a GPU that has it.")
    add("--forward", choices=FORWARDS, default="auto", help="The tuned forward gives the same frames with less work.")
    add("--compile", choices=COMPILES, default="auto", help="By default, the tuned forward is compiled on a GPU.")
    add("--offload", choices=OFFLOADS, default="none", help="Keep one model, or one block, on the GPU at a time.")
    add("--vae_tiling", action="store_true", help="Decode in tiles, as validation and --offload do.")


def runtime_from_flags(args: argparse.Namespace) -> Runtime:
    runtime = Runtime.on(args.device, args.mixed_precision)
    logger.info(describe_device(runtime.device, runtime.mixed_precision))
    return replace(
        runtime,
        offload=args.offload,
        vae_tiling=args.vae_tiling,
        forward=args.forward,
        compile=args.compile,
        trainer=args.trainer,
        safety_checker=args.safety_checker,
    )


def refuse_flags(args: argparse.Namespace, flags: Sequence[str], reason: str) -> None:
    """Refuse the first of these that was given. `reason` continues a sentence that begins with its name."""
    for flag in flags:
        value = getattr(args, flag)
        if value is not None and value is not False:
            raise InputError(f"--{flag} {reason}")


def seeds_of(args: argparse.Namespace) -> list[int]:
    return list(dict.fromkeys(args.seed or [0]))


def world_model_guidance(args: argparse.Namespace) -> float:
    return WORLD_MODEL_GUIDANCE if args.guidance_scale is None else args.guidance_scale


def check_distilled(args: argparse.Namespace, infos: Sequence[TrainingInfo]) -> None:
    """Say what the distilled ones among these models will ignore, and refuse a guidance that none can use."""
    if all(info.distilled for info in infos) and (args.guidance_scale or 0) > 1:
        raise InputError("the distilled model has its guidance built in: drop --guidance_scale")
    if any(info.distilled for info in infos):
        logger.info(f"The distilled model takes at most {len(SIGMAS)} steps, with no guidance and no negative prompt")


def apply_flags(entries: list[Entry], args: argparse.Namespace) -> list[Entry]:
    """Each entry with what the flags set. They win over a file's own settings."""
    flags = vars(args)
    typed = Entry()
    for name in ENTRY_FLAGS:
        if flags.get(name) is not None:
            typed[name] = flags[name]  # type: ignore[literal-required]
    if flags.get("image") or flags.get("video"):
        typed |= Entry(image_path=flags.get("image"), video_path=flags.get("video"))
    return [entry | typed for entry in entries]


def make_requests(
    entries: list[Entry],
    args: argparse.Namespace,
    num_inference_steps: int | None,
    base: Base,
    info: TrainingInfo,
    as_trained: bool,
) -> list[Request]:
    """One for each entry and seed. `as_trained` takes the run's shape, rate and trigger word."""
    shape = MINIATURE_SHAPE if is_miniature(base.locate("vae")) else TRAINED_SHAPE
    defaults = Entry(height=shape["height"], width=shape["width"], num_frames=shape["num_frames"])
    defaults |= Entry(num_inference_steps=DEFAULT_SAMPLING_STEPS, guidance_scale=VIDEO_GUIDANCE)
    if as_trained:
        defaults |= trained_settings(info)
        entries = [entry | Entry(prompt=info.with_trigger_word(entry["prompt"])) for entry in entries]
    if num_inference_steps:
        entries = [entry | Entry(num_inference_steps=num_inference_steps) for entry in entries]

    requests = []
    for entry in entries:
        request = make_request(entry, defaults, info, args.sampler)
        has_own_seed = "seed" in entry and not args.seed
        requests += [request] if has_own_seed else [replace(request, seed=seed) for seed in seeds_of(args)]
    return requests


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turn the ways in which sampling fails into one line each, with the flag that helps."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("out of GPU memory: try --offload model, then --offload blocks, or a smaller video") from None
    except FloatingPointError as error:
        raise InputError(f"{error}: try an earlier checkpoint, or a lower --lora_scale") from error
    except OSError as error:
        raise InputError(str(error)) from error
