"""Make videos from text, an image or a video, with the base model, a LoRA or a full fine-tune.

    python generate.py --weights my_lora --prompt "A robot arm folds a towel." --seed 0 1 2 --side_by_side
    python generate.py --weights my_world_model --image first.png --actions plan.csv

docs/generate-and-export.md and docs/world-models.md have the details.
"""

import argparse
import itertools
import logging
from dataclasses import replace
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import torch

from cosmos25.cli.flag_types import Range, positive_int, timestep_or_sigma
from cosmos25.cli.log import start_log
from cosmos25.cli.parser import Parser
from cosmos25.convert.flags import add_weights_flags, finite_float, weights_from_flags
from cosmos25.convert.loading import load_weights
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError
from cosmos25.evaluation.scores import score_replay
from cosmos25.generation import flags
from cosmos25.generation.cameras import to_model_frame
from cosmos25.generation.flags import Files, NamedFiles, refuse_flags
from cosmos25.generation.loading import Runtime, load_guardrail, load_sampler
from cosmos25.generation.number_files import read_extras, read_plan
from cosmos25.generation.prompt_files import Entry
from cosmos25.generation.prompts import Request, read_entries
from cosmos25.generation.recordings import RawDataset, RawEpisode
from cosmos25.generation.rollout_files import save_each_camera, save_plan, save_replay
from cosmos25.generation.schedulers import DEFAULT_SAMPLING_STEPS, SAMPLER_HELP, SAMPLERS, best_sampler
from cosmos25.generation.texts import DEFAULT_NEGATIVE_PROMPT
from cosmos25.generation.video import encode_requests, in_blocks, sample_video
from cosmos25.generation.video_files import read_start
from cosmos25.generation.video_folder import VideoFolder, beside, save_video, write_side_by_side
from cosmos25.generation.world_model import WorldModel, check_world_model
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.model.distilled import DISTILLED_WEIGHTS
from cosmos25.model.encoders import release_memory

logger = logging.getLogger("cosmos25")
MAIN_FLAGS = """--weights --prompt --image --seed --side_by_side --lora_scale --total_frames --num_inference_steps
    --offload --output_dir"""


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__, MAIN_FLAGS)
    add_weights_flags(parser, required=False)

    group = parser.add_argument_group("what to make")
    flags.add_prompt_flags(group)
    add = group.add_argument
    add("--video", nargs="+", action=Files, help="Continue this video, or CAMERA=FILE for each camera.")
    add("--extra", nargs="+", action=NamedFiles, help="Give a --trainer its extras, as NAME=FILE.")
    add(
        "--as_trained",
        action="store_true",
        default=True,
        help="Take the shape, rate and trigger word of the --weights, as by default.",
    )
    add(
        "--no_as_trained",
        "--no-as_trained",
        dest="as_trained",
        action="store_false",
        help="Take the base model's instead.",
    )
    add("--height", type=int, help="The default is as trained, or else 704, or 32 for the miniature.")
    add("--width", type=int, help="The default is as trained, or else 1280, or 32 for the miniature.")
    add("--num_frames", type=int, help="The default is as trained, or else 93, or 9 for the miniature.")
    add("--total_frames", type=positive_int, help="Make a video of this length, in chunks of --num_frames.")
    add("--fps", type=Range(float, 0.01, 1000), help="Read --video and write at this rate: as trained, or else 16.")

    add = parser.add_argument_group("world models", "These keep their trained shape and frame rate.").add_argument
    add("--actions", type=Path, help="Predict what follows --image under the actions in this CSV, JSON or .npy file.")
    add("--state", nargs="+", type=finite_float, help="Give the state at --image, to predict states and rewards.")
    add("--dataset_name", help="Replay an episode of this dataset beside its truth, or give a --trainer its extras.")
    add("--episode", help="Name the episode by its number or its file. The default is the first.")
    add("--action_column", nargs="+", help="Read the actions from these columns. The default is as trained.")
    add("--camera", nargs="+", help="Name the cameras. The default is as trained.")
    add("--allow_other_units", action="store_true", help="Take numbers that seem to be in other units than training's.")
    add("--tile_cameras", action="store_true", help="Tile the cameras, for weights that do not record them.")

    add = parser.add_argument_group("sampling").add_argument
    add("--num_inference_steps", type=flags.step_count, help=f"The default is {DEFAULT_SAMPLING_STEPS}.")
    add("--sampler", choices=SAMPLERS, help=SAMPLER_HELP)
    add("--negative_prompt", help="The default is the stock pipeline's.")
    add("--conditional_frame_timestep", type=timestep_or_sigma, help="The default is as trained. Negative is sigma.")
    add(
        "--distilled",
        nargs="?",
        const=DISTILLED_WEIGHTS,
        help="Preview in 4 steps with NVIDIA's distilled 2B, or a local copy of it, under any LoRA in --weights.",
    )

    flags.add_runtime_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, default="outputs/videos", help="Add the videos to this folder.")
    add("--side_by_side", action="store_true", help="Also make the base model's video, and put it on the left.")
    add("--keep_original", action="store_true", help="Put the whole of --video in front of its continuation.")
    return parser.parse(argv)


def main(args: argparse.Namespace) -> None:
    start_log()
    check_flags(args)
    runtime = flags.runtime_from_flags(args)
    folder = VideoFolder(args.output_dir)
    entries = read_entries(args.prompt, args.prompt_file)

    weights = weights_from_flags(args, args.distilled)
    runtime.check_can_run(weights)
    if args.conditional_frame_timestep is not None:
        weights.base.conditional_frame_timestep = args.conditional_frame_timestep

    with flags.explaining_failures():
        if args.actions:
            follow_plan(args, entries, weights, runtime, folder)
        elif args.dataset_name and (weights.info.actions or not args.trainer):
            replay_episode(args, entries, weights, runtime, folder)
        else:
            make_videos(args, entries, weights, runtime, folder)
    if folder.num_blocked:
        raise InputError(f"the safety checker blocked {folder.num_blocked} of the videos")


def check_flags(args: argparse.Namespace) -> None:
    if not (args.prompt or args.prompt_file or args.actions or args.dataset_name):
        raise InputError("there is no prompt: pass --prompt or --prompt_file or, for a world model, --actions")
    if args.image:
        refuse_flags(args, ["video"], "and --image both give the start: drop one")
    if not args.weights:
        refuse_flags(args, ["side_by_side"], "is about fine-tuned weights: add --weights")
    if not args.trainer:
        refuse_flags(args, ["extra"], "is for the predict_velocity of a --trainer: add that")
    if args.dataset_name:
        refuse_flags(args, ["actions", "extra"], "is what a dataset's episode brings: drop it, or --dataset_name")
    else:
        dataset_flags = ["episode", "action_column", "camera", "tile_cameras"]
        refuse_flags(args, dataset_flags, "is for replaying an episode: add --dataset_name")
    if args.actions and not (args.image or args.video):
        raise InputError("--actions needs a frame to start from: add --image or --video")


def find_episode(args: argparse.Namespace, info: TrainingInfo) -> list[RawEpisode]:
    dataset = RawDataset(
        args.dataset_name,
        info,
        with_extras=bool(args.trainer),
        action_column=args.action_column,
        camera=args.camera,
        tile_cameras=args.tile_cameras,
    )
    return dataset.find(args.episode)


# ---- Videos from prompts


def make_videos(
    args: argparse.Namespace, entries: list[Entry], weights: Weights, runtime: Runtime, folder: VideoFolder
) -> None:
    if weights.info.actions:
        raise InputError("these weights are a world model's: pass --actions or --dataset_name")
    refuse_flags(args, ["state"], "is for a world model: drop it")
    flags.check_distilled(args, [weights.info])
    if weights.info.distilled and weights.adapter:
        logger.warning("Take this as a preview: the distilled model's quality under an adapter has not been measured")
    requests = list_requests(args, entries, weights)
    base_weights = open_base(args, weights) if args.side_by_side else None

    guardrail = load_guardrail(weights.base, runtime)
    guardrail.check_prompts(request.prompt for request in requests)
    paths = {request: folder.reserve(request.name or request.prompt, request.seed) for request in requests}

    def sample_and_save(weights: Weights, runtime: Runtime, paths: dict[Request, Path]) -> None:
        sampler = load_sampler(weights, runtime, progress_label="denoising")
        for request, path in paths.items():
            with folder.adding(path, request.settings, weights):
                frames = sample_video(sampler, request, texts, guardrail, keep_original=args.keep_original)
                save_video(path, frames, request.fps)

    for block in in_blocks(requests):
        texts = encode_requests(block, weights.base, runtime)
        sample_and_save(weights, runtime, {request: paths[request] for request in block})
        release_memory()
        if base_weights:
            base_paths = {request: beside(paths[request], "base") for request in block}
            sample_and_save(base_weights, replace(runtime, trainer=None), base_paths)
            release_memory()
            for request in block:
                put_side_by_side(base_paths[request], paths[request], request.fps)


def list_requests(args: argparse.Namespace, entries: list[Entry], weights: Weights) -> list[Request]:
    info = weights.info
    recording = find_episode(args, info)[0] if args.dataset_name else None
    if recording and not entries:
        entries = [Entry(prompt=recording.caption or "")]
    if args.weights and args.as_trained and not info.shape:
        logger.warning("These weights do not record the shape that they were trained on, so the defaults apply")
    entries = flags.apply_flags(entries, args)
    requests = flags.make_requests(entries, args, args.num_inference_steps, weights.base, info, args.as_trained)
    if args.keep_original and not any(request.video_path for request in requests):
        raise InputError("--keep_original puts a video in front of its continuation: add --video")

    def with_extras(request: Request) -> Request:
        if recording:
            extras = recording.extras(request.at_own_shape(info), request.length)
        else:
            extras = read_extras(args.extra or {}, request.at_own_shape(info), request.length)
        extras.check_length(request.length)
        return replace(request, extras=extras)

    return [with_extras(request) for request in requests]


def open_base(args: argparse.Namespace, weights: Weights) -> Weights:
    """The model without the --weights, which is sampled just as they are."""
    base = load_weights(args.distilled, weights.base.name, weights.base.revision, distilled=bool(args.distilled))
    if base.info.distilled != weights.info.distilled or base.info.actions:
        raise InputError("these weights and their base need different samplers: drop --side_by_side")
    base.base.conditional_frame_timestep = weights.base.timestep_of_clean_frames()
    return base


def put_side_by_side(base_video: Path, video: Path, fps: float) -> None:
    if base_video.exists() and video.exists():  # The guardrail may have blocked either.
        path = beside(video, "compared")
        write_side_by_side(path, base_video, video, fps)
        logger.info(f"Saved {path}, with the base model on the left")


# ---- World models


def follow_plan(
    args: argparse.Namespace, entries: list[Entry], weights: Weights, runtime: Runtime, folder: VideoFolder
) -> None:
    info = prepare_world_model(args, weights)
    if info.caption is None and not entries:
        raise InputError("this world model was trained on several captions, so it needs a --prompt")
    actions = read_plan(args.actions, check_world_model(info))
    if not args.allow_other_units:
        check_world_model(info).check_units(torch.from_numpy(actions), str(args.actions), is_whole=True)
    *history, first = read_start(args.image or args.video, max(info.contexts, default=1), info)
    extras = read_extras(args.extra or {}, info)

    model = WorldModel(weights, runtime, args.allow_other_units)
    sampling = sampling_flags(args)
    for prompt, seed in prompts_and_seeds(args, entries):
        frame = to_model_frame(first, info)
        episode = model.start(
            frame, history=history, state=args.state, extra=extras, prompt=prompt, seed=seed, **sampling
        )
        path = folder.reserve(args.actions.stem, seed)
        settings = {"prompt": prompt or info.caption, "seed": seed, **sampling}
        with folder.adding(path, settings | describe_rollout(info, len(actions), args.actions), weights):
            save_plan(path, model, episode, actions, has_state=bool(args.state))
            if isinstance(first, dict):
                save_each_camera(path, first, info)


def replay_episode(
    args: argparse.Namespace, entries: list[Entry], weights: Weights, runtime: Runtime, folder: VideoFolder
) -> None:
    refuse_flags(args, ["image", "video", "state"], "is what a dataset's episode brings: drop it, or --dataset_name")
    info = prepare_world_model(args, weights)
    trajectories = [recording.trajectory(info) for recording in find_episode(args, info)]

    model = WorldModel(weights, runtime, args.allow_other_units)
    sampling = sampling_flags(args)
    for trajectory, (prompt, seed) in itertools.product(trajectories, prompts_and_seeds(args, entries)):
        replay = model.replay(trajectory, prompt=prompt, seed=seed, **sampling)
        scores = score_replay(replay, info).mean()
        level = logging.INFO if trajectory.id.is_held_out(info) else logging.WARNING
        logger.log(level, trajectory.id.describe_split(info))
        logger.info(f"The PSNR is {scores['psnr']:.1f} dB, where a still frame has {scores['psnr_floor']:.1f} dB")

        path = folder.reserve(trajectory.id.stem, seed)
        caption = trajectory.caption if info.caption is None else info.caption
        settings = {"prompt": prompt or caption, "seed": seed, **sampling}
        settings |= {"is_held_out": trajectory.id.is_held_out(info), "psnr": scores["psnr"], "ssim": scores["ssim"]}
        settings |= describe_rollout(info, trajectory.num_predicted, trajectory.source)
        with folder.adding(path, settings, weights):
            save_replay(path, replay, model.guardrail, info)


def prepare_world_model(args: argparse.Namespace, weights: Weights) -> TrainingInfo:
    """Give the weights any shape and rate that were typed, and refuse the flags that cannot apply."""
    video_flags = ["prompt_file", "total_frames", "side_by_side", "keep_original", "distilled"]
    refuse_flags(args, video_flags, "does not go with actions: drop it")
    typed = {name: getattr(args, name) for name in ("height", "width", "num_frames", "fps")}
    weights.info = replace(weights.info, **{name: value for name, value in typed.items() if value is not None})
    check_world_model(weights.info)
    return weights.info


def sampling_flags(args: argparse.Namespace) -> dict:
    steps = args.num_inference_steps or DEFAULT_SAMPLING_STEPS
    return {
        "num_inference_steps": steps,
        "guidance_scale": flags.world_model_guidance(args),
        "negative_prompt": DEFAULT_NEGATIVE_PROMPT if args.negative_prompt is None else args.negative_prompt,
        "sampler": args.sampler or best_sampler(steps),
    }


def prompts_and_seeds(args: argparse.Namespace, entries: list[Entry]) -> list[tuple[str | None, int]]:
    """No prompt means the model's own caption, or the episode's."""
    prompts: list[str | None] = [entry["prompt"] for entry in entries]
    return list(itertools.product(prompts or [None], flags.seeds_of(args)))


def describe_rollout(info: TrainingInfo, num_predicted: int, source: Path | str) -> dict[str, object]:
    """For videos.jsonl."""
    return {**info.shape, "total_frames": num_predicted + 1, "fps": info.fps or DEFAULT_FPS, "actions": str(source)}


if __name__ == "__main__":
    main(parse_args())
