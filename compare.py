"""Compare runs, checkpoints, LoRA strengths or numbers of sampling steps, on one page.

    python compare.py --weights run_a run_b/best --base --prompt "A robot arm folds a towel." --seed 0 1
    python compare.py --weights world --num_inference_steps 1 2 4 8 36

docs/evaluation.md has the details.
"""

import argparse
import itertools
import logging
import math
import time
from dataclasses import replace
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import numpy as np
import pandas as pd
import torch

from cosmos25.cli.device import check_device, choose_device, choose_precision, describe_device
from cosmos25.cli.parser import Parser
from cosmos25.cli.walkthrough import start_afresh
from cosmos25.convert.weights import load_weights
from cosmos25.errors import InputError
from cosmos25.evaluation.comparison import TRUTH, Column, Model, Videos, comparison_page, judge
from cosmos25.evaluation.episodes import episode_name
from cosmos25.evaluation.replays import Replays
from cosmos25.evaluation.scores import score_frames, score_outcomes
from cosmos25.generation.guardrail import BlockedError, Guardrail, find_checker, load_safety_checker
from cosmos25.generation.pipeline import (
    DEFAULT_NEGATIVE_PROMPT,
    OFFLOADS,
    check_trainer,
    encode_texts,
    failing_to_sample,
    load_pipeline,
    render,
)
from cosmos25.generation.playback import Playback
from cosmos25.generation.prompts import MAX_STEPS, make_request, read_entries
from cosmos25.generation.rollout import round_trip
from cosmos25.generation.world_model import FEW_STEPS, SAMPLERS, WorldModel
from cosmos25.model.clip_shape import MINIATURE_SHAPE, TRAINED_SHAPE
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import add_model_flags, is_miniature
from cosmos25.storage.outputs import check_replaceable, failing_to_write, write_file
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger("cosmos25")
PAGE, VIDEOS, SCORES = OUTPUTS = "comparison.html", "videos", "scores.csv"
MOST_PROMPTS = 32  # The real encoder makes 103 MB of each.
SHOWN_EPISODES = 8


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add_model_flags(parser)
    parser.set_defaults(pretrained_model_name_or_path=None)
    add = parser.add_argument_group("what to compare").add_argument
    add("--weights", nargs="+", action="extend", required=True, help="Name runs, checkpoints, files or Hub ids.")
    add("--lora_scale", nargs="+", type=float, default=[1.0], help="Try each adapter at each of these strengths.")
    add("--num_inference_steps", nargs="+", type=int, default=[36], help="Try each model at each of these.")
    add("--base", action="store_true", help="Add the base model.")
    add("--use_ema", action="store_true", help="Take the moving averages.")
    add("--trainer", type=Path, help="Run this edited trainer's code, for the weights that need it.")
    add = parser.add_argument_group("videos from prompts", "They have the first --weights' trained shape.").add_argument
    add("--prompt", nargs="+", action="extend", help="Give one or more prompts, each in quotes.")
    add("--prompt_file", help="Read prompts from a file, which may also give each its shape and first frame.")
    add("--image", type=Path, help="Start from this picture.")
    add("--seed", nargs="+", type=int, default=[0], help="Make each video once for each seed.")
    add("--guidance_scale", type=float, help="The default is 7, and for world models 1, which means no guidance.")
    add = parser.add_argument_group("world models").add_argument
    add("--dataset_name", help="Replay episodes of this raw dataset or cache. The default is the first run's.")
    add("--episodes", default="8", help="Replay this many held-out episodes, or all.")
    add("--any_episode", action="store_true", help="Do not keep to held-out ones: for a dataset that no model saw.")
    add("--horizon", type=int, default=36, help="Predict this many frames of each episode.")
    add("--sampler", choices=SAMPLERS, help=f"The default is euler below {FEW_STEPS} steps, and otherwise stock.")
    add = parser.add_argument_group("running").add_argument
    add("--device", help="The default is cuda if there is a GPU.")
    add("--mixed_precision", choices=["no", "bf16"], help="The default is bf16 on a GPU that has it.")
    add("--offload", choices=OFFLOADS, default="none", help="Keep one model, or one block, on the GPU at a time.")
    add("--safety_checker", help="Use this module:Class in place of NVIDIA's guardrail.")
    add("--output_dir", type=Path, default="outputs/comparison", help="Write the page and its videos here.")
    return parser.parse(argv)


def check_args(args: argparse.Namespace) -> None:
    if not all(1 <= steps <= MAX_STEPS for steps in args.num_inference_steps) or args.horizon < 1:
        raise InputError(f"--num_inference_steps must be from 1 to {MAX_STEPS}, and --horizon 1 or more")
    if not all(0 <= seed < 2**64 for seed in args.seed) or not 0 <= (args.guidance_scale or 0) < math.inf:
        raise InputError("a --seed is a whole number from 0 to 2**64 - 1, and --guidance_scale a number from 0 up")
    if args.episodes != "all" and not (args.episodes.isdecimal() and int(args.episodes)):
        raise InputError(f"--episodes takes a count from 1 up, or all, and not {args.episodes!r}")
    check_replaceable(args.output_dir, OUTPUTS)


def open_models(args: argparse.Namespace) -> list[Model]:
    """No tensor is read yet. The models on one base will share one copy of it."""
    models = []
    for name, scale in dict.fromkeys(itertools.product(args.weights, args.lora_scale)):
        base = args.pretrained_model_name_or_path, args.revision
        weights = load_weights(name, *base, use_ema=args.use_ema, lora_scale=scale)
        check_trainer(weights.info, args.trainer)
        models.append(Model(name if args.lora_scale == [1] else f"{name} × {scale:g}", weights))
    first = models[0].weights
    if args.base:
        weights = load_weights(None, first.base.name, first.base.revision)
        if first.info.actions and not weights.info.actions:  # With these at zero, it is what training began with.
            weights.embedders = {key: torch.zeros_like(tensor) for key, tensor in first.embedders.items()}
            weights.info, weights.caption_features = replace(first.info, trainer_flags=None), None
        models.insert(0, Model("the base model", weights))
    if len({bool(model.weights.info.actions) for model in models}) > 1:
        raise InputError("some of these --weights are world models and some are not: compare one kind at a time")
    shared: dict = {}
    for each in (model.weights.base for model in models):
        each.shared = shared.setdefault((each.name, each.revision), {})
    return models


class Comparison:
    def __init__(self, args: argparse.Namespace, models: list[Model], device: torch.device) -> None:
        self.args, self.models, self.device = args, models, device
        precision = choose_precision(device, args.mixed_precision)
        logger.info(describe_device(device, precision))
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.first = next(model for model in models if model.weights.sources)
        self.videos: Videos = {}
        self.columns = []
        counts = sorted(set(args.num_inference_steps))
        for model, steps in itertools.product(models, counts):
            label = f"{model.label}, {steps} step{'s' * (steps > 1)}" if len(counts) > 1 else model.label
            self.columns.append(Column(label, model, steps))

    def from_prompts(self) -> None:
        args, base = self.args, self.first.weights.base
        entries = read_entries(args.prompt, args.prompt_file)
        if len(entries) > MOST_PROMPTS or args.dataset_name or args.sampler:
            raise InputError(
                f"models without actions are compared on up to {MOST_PROMPTS} prompts, with no dataset or sampler"
            )
        if not entries:
            return start_afresh(args.output_dir, OUTPUTS)
        info = self.first.weights.info
        defaults: dict = (MINIATURE_SHAPE if is_miniature(base.locate("vae")) else TRAINED_SHAPE) | info.shape
        defaults |= {"fps": info.fps or 16, "image_path": args.image, "num_inference_steps": 1}
        defaults["guidance_scale"] = 7.0 if args.guidance_scale is None else args.guidance_scale
        requests = [make_request({"seed": seed} | entry, defaults, info) for entry in entries for seed in args.seed]
        prompts = {model.weights.info.with_trigger_word(each.prompt) for model in self.models for each in requests}
        guardrail = Guardrail(load_safety_checker(base.locate(), args.safety_checker), self.device)
        guardrail.check_prompts(sorted(prompts))
        prompts |= {each.negative_prompt or DEFAULT_NEGATIVE_PROMPT for each in requests}
        texts = dict(encode_texts(base.locate("tokenizer", "text_encoder"), list(prompts), self.device, project=False))
        start_afresh(args.output_dir, OUTPUTS)
        for model in self.models:
            weights, timestep = model.weights, model.weights.base.timestep_of_clean_frames()
            options = self.loading(model) | {"tiling": False, "forward": "auto"}
            pipeline = load_pipeline(weights, guardrail, self.device, self.dtype, **options)
            pipeline.set_progress_bar_config(leave=False, disable=None)
            for (number, request), column in itertools.product(enumerate(requests, start=1), self.columns_of(model)):
                text = texts[weights.info.with_trigger_word(request.prompt)]
                negative = texts[request.negative_prompt or DEFAULT_NEGATIVE_PROMPT]
                started = time.perf_counter()
                frames = render(pipeline, replace(request, num_inference_steps=column.steps), text, negative, timestep)
                column.seconds.append(time.perf_counter() - started)
                self.show(f"{number}. {request.prompt} (seed {request.seed})", column.label, frames, request.fps)
            del pipeline
            release_memory()

    def from_episodes(self) -> None:
        args = self.args
        if args.prompt or args.prompt_file or args.image or len(args.seed) > 1:
            raise InputError(
                "world models are compared on held-out episodes, with one --seed: drop the prompts and the image"
            )
        count = None if args.episodes == "all" else int(args.episodes)
        infos = [model.weights.info for model in self.models]
        replays = Replays(args.dataset_name or self.first.dataset, infos, count, args.horizon, args.any_episode)
        start_afresh(args.output_dir, OUTPUTS)
        for model in self.models:
            options = self.loading(model) | {"safety_checker": args.safety_checker}
            self.replay(WorldModel(model.weights, self.device, self.dtype, **options), replays, self.columns_of(model))
            release_memory()
        scores = {(column.label, source): table for column in self.columns for source, table in column.scores.items()}
        if not scores:
            raise InputError("the safety checker blocked every prediction")
        write_file(args.output_dir / SCORES, pd.concat(scores, names=["model", "episode", "frame"]).to_csv().encode())

    def replay(self, world: WorldModel, replays: Replays, columns: list[Column]) -> None:
        args, info = self.args, world.info
        if info.caption is None:
            world.prepare(replays.captions)
        for number, (plan, is_exact) in enumerate(replays.plans(info, world.vae)):
            assert plan.truth is not None
            row = f"{number + 1}. Episode {episode_name(plan.source)}: {plan.caption}"
            ceiling = round_trip(world.vae, plan.truth[None], world.num_frames)[0] if is_exact else None
            for column in columns:
                options = {
                    "prompt": plan.caption if info.caption is None else None,
                    "seed": args.seed[0],
                    "num_inference_steps": column.steps,
                    "sampler": args.sampler or ("euler" if column.steps < FEW_STEPS else "stock"),
                    "guidance_scale": args.guidance_scale or 1.0,
                }
                playback = Playback(world, plan, options)
                started = time.perf_counter()
                try:
                    frames = np.stack(list(playback))
                except BlockedError:
                    logger.error(f"The safety checker blocked {column.label} on {plan.source}, so that has no score")
                    continue
                chunks = math.ceil(len(plan.actions) / playback.episode.rollout.chunk_frames)
                column.seconds.append((time.perf_counter() - started) / chunks)
                outcomes = np.concatenate(playback.tables) if playback.tables else np.zeros(0)
                true = {"states": plan.states, "rewards": plan.rewards}
                of_frames = score_frames(frames, plan.truth, info, plan.source, ceiling)
                column.scores[plan.source] = of_frames.join(score_outcomes(outcomes, true, info))
                if number < SHOWN_EPISODES:
                    self.show(row, column.label, frames, info.fps or 16)
            if number < SHOWN_EPISODES and TRUTH not in self.videos.get(row, ()):
                self.show(row, TRUTH, world.guardrail.check_video(plan.truth), info.fps or 16)

    def loading(self, model: Model) -> dict:
        trainer = self.args.trainer if model.weights.info.trainer_flags else None
        return {"offload": self.args.offload, "trainer": trainer}

    def columns_of(self, model: Model) -> list[Column]:
        logger.info(f"Running {model.label}")
        return [column for column in self.columns if column.model is model]

    def show(self, row: str, label: str, frames: np.ndarray | None, fps: float) -> None:
        """Add a video to the grid, unless the guardrail has blocked it."""
        files = self.videos.setdefault(row, {})
        if frames is None:
            return logger.error(f"The safety checker blocked the video of {label} for {row}")
        column = [TRUTH, *(each.label for each in self.columns)].index(label)
        files[label] = f"{VIDEOS}/row{row.partition('.')[0]}-column{column}.mp4"
        with failing_to_write(self.args.output_dir):
            write_mp4(self.args.output_dir / files[label], frames, fps)


def main(args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    check_args(args)
    device = choose_device(args.device)
    models = open_models(args)
    comparison = Comparison(args, models, device)
    weights = models[0].weights
    if weights.info.actions or args.prompt or args.prompt_file:
        check_device(device, weights.base.name, asked_for_cpu=args.device is not None)
        find_checker(weights.base.name, args.safety_checker)  # before anything large is downloaded
    with failing_to_sample():
        (comparison.from_episodes if weights.info.actions else comparison.from_prompts)()
    verdicts = judge(comparison.columns)
    page = comparison_page(comparison.columns, comparison.videos, verdicts)
    write_file(args.output_dir / PAGE, page.encode(errors="replace"))
    for verdict in verdicts:
        logger.info(verdict.sentence)
    logger.info(f"See {args.output_dir / PAGE}")


if __name__ == "__main__":
    main(parse_args())
