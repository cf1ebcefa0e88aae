"""Make videos from text, an image or a video, with the base model, a LoRA or a full fine-tune.

    python generate.py --weights my_lora --prompt "A robot arm folds a towel." --seed 0 1 2 --side_by_side
    python generate.py --weights my_world_model --image first.png --actions plan.csv

docs/generate-and-export.md and docs/world-models.md have the details.
"""

import argparse
import dataclasses
import functools
import itertools
import logging
import math
from pathlib import Path
from typing import Any

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import numpy as np
import pandas as pd
import torch

from cosmos25.cli.device import check_device, choose_device, choose_precision, describe_device
from cosmos25.cli.parser import Parser
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights, add_weights_flags, load_weights, open_weights
from cosmos25.data.migrations_to_merge import episode_id_from_source as episode_id
from cosmos25.data.samples import DatasetOptions
from cosmos25.errors import InputError
from cosmos25.generation.cameras import by_camera
from cosmos25.generation.extras import read_extras
from cosmos25.generation.fidelity import psnr, ssim
from cosmos25.generation.guardrail import BlockedError, Guardrail, find_checker, load_safety_checker
from cosmos25.generation.long_video import video_frames
from cosmos25.generation.pipeline import (
    COMPILES,
    DEFAULT_NEGATIVE_PROMPT,
    FORWARDS,
    OFFLOADS,
    check_trainer,
    draw,
    encode_texts,
    failing_to_sample,
    load_pipeline,
)
from cosmos25.generation.plans import (
    Plan,
    dataset_as_trained,
    describe_split,
    extras_of,
    find_episode,
    is_held_out,
    plan_from_file,
    plans_from_dataset,
)
from cosmos25.generation.playback import Playback
from cosmos25.generation.prompts import MAX_STEPS, Request, make_request, read_entries
from cosmos25.generation.video_folder import (
    check_video_folder,
    list_video,
    read_mp4,
    reserve_name,
    slug_of,
    write_side_by_side,
)
from cosmos25.generation.world_model import FEW_STEPS, SAMPLERS, WorldModel, check_world_model
from cosmos25.model.clip_shape import MINIATURE_SHAPE, TRAINED_SHAPE
from cosmos25.model.distilled import DISTILLED_WEIGHTS, SIGMAS
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import is_miniature
from cosmos25.storage.outputs import failing_to_write
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger("cosmos25")
PROMPTS_AT_A_TIME = 16  # the real encoder makes 103 MB of each
DATASET_FLAGS = ("action_column", "camera", "tile_cameras")
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16}


class Files(argparse.Action):
    """One path, or a dict from words of the form NAME=FILE."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: Any, *_: object) -> None:  # type: ignore[override]
        earlier = getattr(args, self.dest)
        if all("=" in word and not Path(word).exists() for word in words):
            named = {name: Path(file) for name, file in (word.split("=", 1) for word in words)}
            setattr(args, self.dest, earlier | named if isinstance(earlier, dict) else named)
        elif len(words) == 1 and self.dest != "extra":
            setattr(args, self.dest, Path(words[0]))
        else:
            parser.error(f"give each of --{self.dest} a name, as in NAME=FILE")


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add_weights_flags(parser, required=False)
    add = parser.add_argument_group("what to make").add_argument
    add("--prompt", action="extend", nargs="+", help="Give one or more prompts, each in quotes.")
    add("--prompt_file", help="Read prompts from a text file with one a line, or from FastVideo's or NVIDIA's JSON.")
    add("--image", nargs="+", action=Files, help="Start from this picture, or from CAMERA=FILE for each camera.")
    add("--video", nargs="+", action=Files, help="Continue this video, or CAMERA=FILE for each camera.")
    add("--seed", type=int, action="extend", nargs="+", help="Make each video once for each seed. The default is 0.")
    add("--as_trained", action="store_true", help="Take the shape, frame rate and trigger word of the --weights.")
    add("--height", type=int, help="The default is 704, or 32 for the miniature.")
    add("--width", type=int, help="The default is 1280, or 32 for the miniature.")
    add("--num_frames", type=int, help="The default is 93, or 9 for the miniature.")
    add("--total_frames", type=int, help="Make a video of this length, in chunks of --num_frames.")
    add("--fps", type=float, help="Read --video and write the result at this frame rate. The default is 16.")
    add = parser.add_argument_group("world models", "These keep their trained shape and frame rate.").add_argument
    add("--actions", type=Path, help="Predict what follows --image under the actions in this CSV, JSON or .npy file.")
    add("--state", nargs="+", type=float, help="Give the robot's state at --image, to predict states and rewards.")
    add("--dataset_name", help="Replay the actions of an episode of this dataset, beside its true video.")
    add("--episode", help="Name the episode by its number or its file. The default is the first.")
    add("--action_column", nargs="+", help="Read the actions from these columns. The default is as trained.")
    add("--camera", nargs="+", help="Name the cameras. The default is as trained.")
    add("--tile_cameras", action="store_true", help="Tile the cameras, for weights that do not record them.")
    add = parser.add_argument_group("a conditioning of your own").add_argument
    add("--trainer", type=Path, help="Run this edited trainer's add_modules and predict_velocity.")
    add("--extra", nargs="+", action=Files, help="Give it extras as NAME=FILE. --dataset_name gives a clip's own.")
    add = parser.add_argument_group("sampling").add_argument
    add("--num_inference_steps", type=int, default=36)
    add("--sampler", choices=SAMPLERS, default="stock", help="For a world model in few steps, take euler.")
    add("--guidance_scale", type=float, help="The default is 7, and for a world model 1, which means no guidance.")
    add("--negative_prompt", default=DEFAULT_NEGATIVE_PROMPT, help="The default is the stock pipeline's.")
    add("--conditional_frame_timestep", type=float, help="The default is as trained. A negative value means sigma.")
    add(
        "--distilled",
        nargs="?",
        const=DISTILLED_WEIGHTS,
        help="Preview in 4 steps with NVIDIA's distilled 2B, or a local copy of it, under any LoRA in --weights.",
    )
    add("--safety_checker", help="Use this module:Class in place of NVIDIA's guardrail.")
    add = parser.add_argument_group("speed and memory").add_argument
    add("--device", help="The default is cuda if there is a GPU.")
    add("--mixed_precision", choices=["no", "bf16"], help="The default is bf16 on a GPU that has it.")
    add("--forward", choices=FORWARDS, default="auto", help="The tuned forward gives the same frames with less work.")
    add("--compile", choices=COMPILES, default="auto", help="By default, the tuned forward is compiled on a GPU.")
    add("--offload", choices=OFFLOADS, default="none", help="Keep one model, or one block, on the GPU at a time.")
    add("--vae_tiling", action="store_true", help="Decode in tiles, as validation and --offload do.")
    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, default="outputs/videos", help="Add the videos to this folder.")
    add("--side_by_side", action="store_true", help="Also make the base model's video, and put it on the left.")
    add("--keep_original", action="store_true", help="Put the whole of --video in front of its continuation.")
    return parser.parse(argv)


def check_args(args: argparse.Namespace) -> torch.device:
    if args.extra and (args.dataset_name or not args.trainer):
        raise InputError(
            "--extra is for the predict_velocity of a --trainer, in place of a dataset's: add that, and no dataset"
        )
    if args.actions or (args.dataset_name and not args.trainer):
        check_action_args(args)
    elif not (args.prompt or args.prompt_file or args.dataset_name):
        raise InputError("there is no prompt: pass --prompt or --prompt_file or, for a world model, --actions")
    if not args.dataset_name:
        for flag in given(args, "episode", *DATASET_FLAGS):
            raise InputError(f"--{flag} is for replaying an episode: add --dataset_name")
    if args.image and args.video:
        raise InputError("a video starts from --image or from --video: drop one")
    if (args.side_by_side or args.as_trained) and not args.weights:
        raise InputError("--side_by_side and --as_trained are about fine-tuned weights: add --weights")
    if not (args.total_frames is None or args.total_frames > 0) or not (args.fps is None or 0.01 <= args.fps <= 1000):
        raise InputError("--total_frames must be 1 or more, and --fps from 0.01 to 1000")
    if not 1 <= args.num_inference_steps <= MAX_STEPS or not 0 <= (args.guidance_scale or 0) < math.inf:
        raise InputError(
            f"--num_inference_steps must be from 1 to {MAX_STEPS}, and --guidance_scale a number from 0 up"
        )
    if not all(0 <= seed < 2**64 for seed in args.seed or ()):
        raise InputError("a --seed is a whole number from 0 to 2**64 - 1")
    if args.conditional_frame_timestep is not None and not math.isfinite(args.conditional_frame_timestep):
        raise InputError("--conditional_frame_timestep must be a number from 0 to 1, or a negative one for sigma")
    return choose_device(args.device)


def check_action_args(args: argparse.Namespace) -> None:
    for flag in given(args, "prompt_file", "total_frames", "side_by_side", "keep_original", "distilled"):
        raise InputError(f"--{flag} does not go with actions: drop it")
    if args.dataset_name:
        for flag in given(args, "actions", "image", "video", "state"):
            raise InputError(
                f"a dataset's episode brings its own first frame and actions: drop --{flag} or --dataset_name"
            )
    if args.actions and not (args.image or args.video):
        raise InputError("--actions needs a frame to start from: add --image or --video")


def given(args: argparse.Namespace, *flags: str) -> dict:
    """Those of these flags that have a value."""
    return {flag: value for flag in flags if (value := vars(args)[flag]) is not None and value is not False}


def list_requests(
    args: argparse.Namespace, entries: list[dict[str, Any]], shape: dict[str, Any], info: TrainingInfo | None = None
) -> list[Request]:
    """A file's own settings win over the flags."""
    flags = given(args, *shape, "total_frames", "fps", "num_inference_steps", "guidance_scale")
    defaults = shape | {"guidance_scale": 7.0} | flags
    requests = []
    typed = set(given(args, *shape, "total_frames", "guidance_scale", "seed"))
    typed |= {"image_path", "video_path"} if args.image or args.video else set()
    if overruled := sorted({key for entry in entries for key in entry.keys() & typed}):
        logger.warning(f"Where {args.prompt_file} gives {', '.join(overruled)}, that wins over the flag")
    for entry in entries:
        start = {"image_path": args.image, "video_path": args.video}
        request = make_request(entry, defaults if entry.keys() & start.keys() else defaults | start, info)
        seeds = [entry["seed"]] if "seed" in entry else dict.fromkeys(args.seed or [0])
        requests += [dataclasses.replace(request, seed=seed) for seed in seeds]
    if args.keep_original and not any(request.video_path for request in requests):
        raise InputError("--keep_original puts a video in front of its continuation: add --video")
    return requests


def plan_videos(args: argparse.Namespace, entries: list[dict[str, Any]], weights: Weights) -> list[Request]:
    """The requests, with the run's own settings under --as_trained. Without it, a difference is pointed out."""
    info = weights.info
    usual = MINIATURE_SHAPE if is_miniature(weights.base.locate("vae")) else TRAINED_SHAPE
    trained = info.shape | ({"fps": info.fps} if info.fps else {})
    if args.as_trained or info.trainer_flags:
        if not info.shape:
            logger.warning("These weights do not record the shape that they were trained on, so the defaults apply")
        entries = [entry | {"prompt": info.with_trigger_word(entry["prompt"])} for entry in entries]
        return list_requests(args, entries, usual | trained, info)
    requests = list_requests(args, entries, usual, info)
    others = [
        f"{key} {value:g}" for key, value in trained.items() if any(vars(each)[key] != value for each in requests)
    ]
    if any(info.with_trigger_word(each.prompt) != each.prompt for each in requests):
        others.append(f"the trigger word {info.trigger_word!r}")
    if others:
        logger.warning(f"These weights were trained with {', '.join(others)}: --as_trained would use that")
    return requests


def for_distilled_model(requests: list[Request], args: argparse.Namespace, weights: Weights) -> list[Request]:
    if (args.guidance_scale or 0) > 1:
        raise InputError("the distilled model has its guidance built in: drop --guidance_scale")
    logger.info(f"The distilled model takes at most {len(SIGMAS)} steps, with no guidance and no negative prompt")
    if weights.adapter:
        logger.warning("Take this as a preview: the distilled model's quality under an adapter has not been measured")
    return [
        dataclasses.replace(each, num_inference_steps=min(each.num_inference_steps, len(SIGMAS)), guidance_scale=1.0)
        for each in requests
    ]


def make_videos(
    paths: dict[Request, Path], weights: Weights, texts: dict[str, Any], guardrail: Guardrail, args: argparse.Namespace
) -> None:
    options = given(args, "offload", "forward", "compile") | {"tiling": args.vae_tiling}
    if weights.sources or not args.weights:  # The base of --side_by_side has no edits.
        options["trainer"] = args.trainer
    pipeline = load_pipeline(weights, guardrail, args.device, DTYPES[args.mixed_precision], **options)
    pipeline.set_progress_bar_config(leave=False, disable=None)
    for request, path in paths.items():
        negative = texts[request.negative_prompt or args.negative_prompt]
        draw_chunk = functools.partial(
            draw,
            pipeline,
            text=texts[request.prompt],
            negative_text=negative,
            conditional_frame_timestep=args.conditional_frame_timestep,
        )
        frames = video_frames(request, draw_chunk, guardrail, keep_original=args.keep_original)
        try:
            with failing_to_write(path):
                write_mp4(path, frames, request.fps)
        except BlockedError:
            logger.error(f"The safety checker blocked {path.name}")
            continue
        list_video(path, request.settings, weights)
        logger.info(f"Saved {path}")


def dataset_of(args: argparse.Namespace, info: TrainingInfo) -> DatasetOptions:
    options = dataset_as_trained(args.dataset_name, info, with_extras=bool(args.trainer))
    return dataclasses.replace(options, **given(args, *DATASET_FLAGS))


def generate_from_prompts(args: argparse.Namespace, entries: list[dict[str, Any]], weights: Weights) -> int:
    """Returns how many videos the safety checker blocked."""
    if weights.info.actions:
        raise InputError(
            "these weights are a world model's, which predicts from actions: pass --actions or --dataset_name"
        )
    if args.state or args.sampler != "stock":
        raise InputError("--state and --sampler are for a world model: drop them")
    base = weights.base
    sample = find_episode(dataset_of(args, weights.info), args.episode, weights.info)[0] if args.dataset_name else None
    if sample and not entries:
        entries = [{"prompt": sample.captions[0]}]
    requests = []
    for request in plan_videos(args, entries, weights):
        info = dataclasses.replace(weights.info, height=request.height, width=request.width, fps=request.fps)
        length = request.total_frames or request.num_frames
        extras = extras_of(sample, info, length) if sample else read_extras(args.extra or {}, info, length)
        extras.aligned(needed=length)
        requests.append(dataclasses.replace(request, extras=extras))
    if weights.info.distilled:
        requests = for_distilled_model(requests, args, weights)
    models = {"": weights}
    if args.side_by_side:
        models["-base"] = load_weights(args.distilled, base.name, base.revision, distilled=bool(args.distilled))
        if models["-base"].info.distilled != weights.info.distilled or models["-base"].info.actions:
            raise InputError("these weights and their base need different samplers: drop --side_by_side")
    prompts = list(dict.fromkeys(request.prompt for request in requests))
    guardrail = Guardrail(load_safety_checker(base.locate(), args.safety_checker), args.device)
    guardrail.check_prompts(prompts)
    names = {each: reserve_name(args.output_dir, each.name or each.prompt, each.seed) for each in requests}
    encoder_device = torch.device("cpu") if args.offload == "blocks" else args.device
    for first in range(0, len(prompts), PROMPTS_AT_A_TIME):
        some = prompts[first : first + PROMPTS_AT_A_TIME]
        encoder_dir = base.locate("tokenizer", "text_encoder")
        negatives = {each.negative_prompt or args.negative_prompt for each in requests if each.prompt in some}
        texts = dict(encode_texts(encoder_dir, [*some, *negatives], encoder_device, project=False))
        for suffix, model in models.items():
            paths = {each: args.output_dir / f"{names[each]}{suffix}.mp4" for each in names if each.prompt in some}
            make_videos(paths, model, texts, guardrail, args)
            release_memory()
    return finish(names, list(models), args.output_dir)


def finish(names: dict[Request, str], suffixes: list[str], folder: Path) -> int:
    """Put each pair side by side, and count the videos that are missing."""
    missing = 0
    for request, name in names.items():
        made = [path for suffix in suffixes if (path := folder / f"{name}{suffix}.mp4").exists()]
        missing += len(suffixes) - len(made)
        if len(made) == 2:
            with failing_to_write(folder):
                write_side_by_side(folder / f"{name}-compared.mp4", made[1], made[0], request)
            logger.info(f"Saved {folder / name}-compared.mp4, with the base model on the left")
    return missing


def generate_from_actions(args: argparse.Namespace, entries: list[dict[str, Any]], weights: Weights) -> int:
    """Returns how many videos the safety checker blocked."""
    weights.info = info = dataclasses.replace(weights.info, **given(args, "height", "width", "num_frames", "fps"))
    weights.base.conditional_frame_timestep = args.conditional_frame_timestep
    spec = check_world_model(info)
    check_action_args(args)
    if args.actions:
        if info.caption is None and not entries:
            raise InputError("this world model was trained on several captions, so it needs a --prompt")
        plan = plan_from_file(args.actions, args.image or args.video, info, spec)
        states = np.array([args.state]) if args.state else None
        plans = [dataclasses.replace(plan, extras=read_extras(args.extra or {}, info), states=states)]
    else:
        plans = plans_from_dataset(dataset_of(args, info), args.episode, info, spec)
    options = given(args, "safety_checker", "offload", "vae_tiling", "forward", "compile", "trainer")
    model = WorldModel(weights, args.device, DTYPES[args.mixed_precision], **options)
    sampling = given(args, "num_inference_steps", "guidance_scale", "negative_prompt", "sampler")
    sampling.setdefault("guidance_scale", 1.0)
    if args.sampler == "stock" and args.num_inference_steps < FEW_STEPS:
        logger.warning("The stock sampler wastes its last step, which matters when there are few: try --sampler euler")
    blocked = 0
    for plan in plans:
        usual_prompt = plan.caption if info.caption is None else None
        prompts = [entry["prompt"] for entry in entries] or [usual_prompt]
        for prompt, seed in itertools.product(prompts, dict.fromkeys(args.seed or [0])):
            try:
                save_rollout(model, plan, {"prompt": prompt, "seed": seed} | sampling, weights, args.output_dir)
            except BlockedError:
                blocked += 1
    return blocked


def save_rollout(model: WorldModel, plan: Plan, settings: dict[str, Any], weights: Weights, folder: Path) -> None:
    info, fps = weights.info, weights.info.fps or 16
    playback = Playback(model, plan, settings)
    path = folder / f"{reserve_name(folder, Path(episode_id(plan.source)).stem, settings['seed'])}.mp4"
    settings = settings | {"prompt": settings["prompt"] or info.caption}
    with failing_to_write(folder):
        video = playback if plan.truth is None else np.stack(list(playback))
        write_mp4(path, video, fps)
        logger.info(f"Saved {path}")
        if playback.tables:
            pd.concat(playback.tables).to_csv(path.with_suffix(".csv"), index_label="frame")
        for camera in plan.first_frame if isinstance(plan.first_frame, dict) else ():
            pictures = (by_camera(frame[None], plan.first_frame, info)[camera][0] for frame in read_mp4(path))
            write_mp4(path.with_stem(f"{path.stem}-{slug_of(camera)}"), pictures, fps)
        if plan.truth is not None:
            compared = path.with_stem(f"{path.stem}-compared")
            write_mp4(compared, map(np.hstack, zip(plan.truth, video, strict=True)), fps)
            predicted, future = np.asarray(video)[1:], plan.truth[1:]
            logger.warning(describe_split(plan.source, info))
            settings |= {"is_held_out": None if info.held_out is None else is_held_out(plan.source, info)}
            settings |= {"psnr": psnr(predicted, future).mean(), "ssim": ssim(predicted, future).mean()}
            logger.info(
                f"Saved {compared}, with the truth on the left. Its PSNR is {settings['psnr']:.1f} dB, where the first"
                f" frame repeated has {psnr(plan.truth[0], future).mean():.1f} dB"
            )
    shape = info.shape | {"total_frames": len(plan.actions) + 1, "fps": fps}
    list_video(path, settings | shape | {"actions": plan.source}, weights)


def main(args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    is_device_chosen = args.device is not None
    args.device = check_args(args)
    args.mixed_precision = choose_precision(args.device, args.mixed_precision)
    logger.info(describe_device(args.device, args.mixed_precision))
    check_video_folder(args.output_dir)
    entries = read_entries(args.prompt, args.prompt_file)
    weights = open_weights(args)
    check_device(args.device, weights.base.name, asked_for_cpu=is_device_chosen)
    if args.conditional_frame_timestep is None:
        args.conditional_frame_timestep = weights.base.timestep_of_clean_frames()
    find_checker(weights.base.name, args.safety_checker)  # before anything large is downloaded
    check_trainer(weights.info, args.trainer)
    is_replay = args.dataset_name and (weights.info.actions or not args.trainer)
    generate = generate_from_actions if args.actions or is_replay else generate_from_prompts
    with failing_to_sample():
        blocked = generate(args, entries, weights)
    if blocked:
        raise InputError(f"the safety checker blocked {blocked} of the videos")


if __name__ == "__main__":
    main(parse_args())
