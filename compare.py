"""Compare runs, checkpoints, LoRA strengths or numbers of sampling steps, on one page.

    python compare.py --weights run_a run_b/best --base --prompt "A robot arm folds a towel." --seed 0 1
    python compare.py --weights world --num_inference_steps 1 2 4 8 36

docs/evaluation.md has the details.
"""

import argparse
import itertools
import logging
import time
from dataclasses import replace
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

from cosmos25.cli.flag_types import positive_int
from cosmos25.cli.log import start_log
from cosmos25.cli.parser import Parser
from cosmos25.cli.walkthrough import start_afresh
from cosmos25.convert.flags import finite_float
from cosmos25.convert.loading import load_weights
from cosmos25.convert.weights import share_bases
from cosmos25.errors import InputError
from cosmos25.evaluation.compared_model import ComparedModel
from cosmos25.evaluation.comparison import OUTPUTS, Column, Comparison
from cosmos25.evaluation.comparison_page import write_page
from cosmos25.evaluation.comparison_verdicts import on_comparison
from cosmos25.evaluation.replays import ReplaySet
from cosmos25.evaluation.scores import score_replay, vae_ceiling
from cosmos25.evaluation.verdicts import FEW_EPISODES
from cosmos25.generation import flags
from cosmos25.generation.loading import Runtime, load_guardrail, load_sampler
from cosmos25.generation.prompt_files import Entry
from cosmos25.generation.prompts import Request, read_entries
from cosmos25.generation.schedulers import DEFAULT_SAMPLING_STEPS, SAMPLER_HELP, SAMPLERS, WORLD_MODEL_STEPS
from cosmos25.generation.video import encode_requests, sample_video
from cosmos25.generation.world_model import WorldModel
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import add_model_flags
from cosmos25.storage.outputs import check_replaceable

logger = logging.getLogger("cosmos25")
MAX_PROMPTS = 32  # All are encoded at once, and the real encoder makes 103 MB of each.
SHOWN_EPISODES = 8


def count_or_all(text: str) -> int | None:
    return None if text == "all" else int(positive_int(text))


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add_model_flags(parser)

    add = parser.add_argument_group("what to compare").add_argument
    add("--weights", nargs="+", action="extend", required=True, help="Name runs, checkpoints, files or Hub ids.")
    add("--lora_scale", nargs="+", type=finite_float, default=[1.0], help="Try each adapter at these strengths.")
    add(
        "--num_inference_steps",
        nargs="+",
        type=flags.step_count,
        help=f"Try each. The default is {DEFAULT_SAMPLING_STEPS}, and for world models {WORLD_MODEL_STEPS}.",
    )
    add("--sampler", choices=SAMPLERS, help=SAMPLER_HELP)
    add("--base", action="store_true", help="Add the base model.")
    add("--use_ema", action="store_true", help="Take the moving averages.")

    flags.add_prompt_flags(parser.add_argument_group("videos", "They have the first --weights' trained shape."))

    add = parser.add_argument_group("world models").add_argument
    add("--dataset_name", help="Replay episodes of this raw dataset or cache. The default is the first run's.")
    add("--episodes", type=count_or_all, default=FEW_EPISODES, help="Replay this many held-out episodes, or all.")
    add("--any_episode", action="store_true", help="Do not keep to held-out ones: for a dataset that no model saw.")
    add("--horizon", type=positive_int, help="Predict this many frames of each. The default is validation's.")

    flags.add_runtime_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, default="outputs/comparison", help="Write the page and its videos here.")
    return parser.parse(argv)


def main(args: argparse.Namespace) -> None:
    start_log()
    check_replaceable(args.output_dir, OUTPUTS)
    runtime = flags.runtime_from_flags(args)
    models = open_models(args)
    usual_steps = WORLD_MODEL_STEPS if models[0].weights.info.actions else DEFAULT_SAMPLING_STEPS
    comparison = Comparison(models, args.num_inference_steps or [usual_steps], args.output_dir)

    with flags.explaining_failures():
        if comparison.first_trained.weights.info.actions:
            compare_replays(comparison, args, runtime)
        else:
            compare_videos(comparison, args, runtime)

    verdicts = on_comparison(comparison)
    page = write_page(comparison, verdicts)
    for verdict in verdicts:
        logger.info(verdict.sentence)
    logger.info(f"See {page}")


def open_models(args: argparse.Namespace) -> list[ComparedModel]:
    """No tensor is read yet."""
    models = []
    for name, scale in dict.fromkeys(itertools.product(args.weights, args.lora_scale)):
        base_model = args.pretrained_model_name_or_path
        weights = load_weights(name, base_model, args.revision, use_ema=args.use_ema, lora_scale=scale)
        label = name if args.lora_scale == [1] else f"{name} × {scale:g}"
        models.append(ComparedModel(label, weights))
    if args.base:
        models.insert(0, ComparedModel.base_of(models[0].weights))
    if len({bool(model.weights.info.actions) for model in models}) > 1:
        raise InputError("some of these --weights are world models and some are not: compare one kind at a time")
    share_bases(model.weights for model in models)
    return models


def runtime_for(model: ComparedModel, runtime: Runtime) -> Runtime:
    """--trainer is only for the weights that need it."""
    return runtime if model.weights.info.trainer_flags else replace(runtime, trainer=None)


# ---- Videos from prompts


def compare_videos(comparison: Comparison, args: argparse.Namespace, runtime: Runtime) -> None:
    flags.refuse_flags(args, ["dataset_name"], "is for world models, and these are none: drop it")
    entries = flags.apply_flags(read_entries(args.prompt, args.prompt_file), args)
    if len(entries) > MAX_PROMPTS:
        raise InputError(f"--prompt and --prompt_file may give {MAX_PROMPTS} prompts, and these are {len(entries)}")
    if not entries:  # Only the curves and the settings are compared.
        start_afresh(comparison.folder, OUTPUTS)
        return
    runtime.check_can_run(*(model.weights for model in comparison.models))
    flags.check_distilled(args, [model.weights.info for model in comparison.models])
    requests = {column: list_requests(comparison, column, entries, args) for column in comparison.columns}

    base = comparison.first_trained.weights.base
    all_requests = list(itertools.chain(*requests.values()))
    guardrail = load_guardrail(base, runtime)
    guardrail.check_prompts(request.prompt for request in all_requests)
    texts = encode_requests(all_requests, base, runtime)

    start_afresh(comparison.folder, OUTPUTS)
    for model in comparison.models:
        logger.info(f"Running {model.label}")
        sampler = load_sampler(model.weights, runtime_for(model, runtime), progress_label="denoising")
        for column in comparison.columns_of(model):
            for row, request in enumerate(requests[column]):
                started = time.perf_counter()
                frames = sample_video(sampler, request, texts, guardrail)
                comparison.add_video(row, f"{request.prompt} (seed {request.seed})", column, frames, request.fps)
                column.seconds.append(time.perf_counter() - started)
        del sampler
        release_memory()


def list_requests(
    comparison: Comparison, column: Column, entries: list[Entry], args: argparse.Namespace
) -> list[Request]:
    """All columns' have the same shape and first frames. Each model gets its own trigger word and sampling."""
    typed_steps = column.steps if args.num_inference_steps else None
    first = comparison.first_trained.weights
    own = column.model.weights.info
    info = replace(first.info, distilled=own.distilled).with_trigger_words(own.each_trigger_word)
    return flags.make_requests(entries, args, typed_steps, first.base, info, as_trained=True)


# ---- World models


def compare_replays(comparison: Comparison, args: argparse.Namespace, runtime: Runtime) -> None:
    flags.refuse_flags(args, ["prompt", "prompt_file", "image"], "does not apply to held-out episodes: drop it")
    if len(flags.seeds_of(args)) > 1:
        raise InputError("world models are compared on held-out episodes, with one --seed: drop the others")
    runtime.check_can_run(*(model.weights for model in comparison.models))
    dataset = args.dataset_name or comparison.first_trained.dataset()
    infos = [model.weights.info for model in comparison.models]
    episodes = ReplaySet(dataset, infos, args.episodes, args.horizon, args.any_episode)

    start_afresh(comparison.folder, OUTPUTS)
    for model in comparison.models:
        logger.info(f"Running {model.label}")
        world = WorldModel(model.weights, runtime_for(model, runtime))
        replay_all(world, episodes, comparison, comparison.columns_of(model), args)
        del world
        release_memory()
    comparison.write_scores()


def replay_all(
    world: WorldModel, episodes: ReplaySet, comparison: Comparison, columns: list[Column], args: argparse.Namespace
) -> None:
    info = world.info
    fps = info.fps or DEFAULT_FPS
    (seed,) = flags.seeds_of(args)
    if info.caption is None:
        world.prepare(episodes.captions)

    for row, trajectory in enumerate(episodes.trajectories(info, world.sampler.autoencoder)):
        title = f"Episode {trajectory.id.number}: {trajectory.caption}"
        ceiling = vae_ceiling(trajectory, world.sampler.autoencoder, world.num_frames)
        if row < SHOWN_EPISODES and row not in comparison.rows:
            comparison.add_video(row, title, None, world.guardrail.checked_frames(trajectory.truth), fps)
        for column in columns:
            replay = world.replay(
                trajectory,
                seed=seed,
                num_inference_steps=column.steps,
                guidance_scale=flags.world_model_guidance(args),
                sampler=args.sampler,
            )
            column.seconds.append(replay.seconds_a_chunk)
            column.scores[trajectory.source] = score_replay(replay, info, ceiling)
            if row < SHOWN_EPISODES:
                comparison.add_video(row, title, column, world.guardrail.checked_frames(replay.video), fps)


if __name__ == "__main__":
    main(parse_args())
