"""Rank policies in a world model, and say whether that ranking can be trusted.

    python evaluate.py --weights world --policy outputs/act/checkpoints/last my_policies:scripted

docs/world-models.md has the details.
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

from cosmos25.cli.flag_types import positive_int, random_seed
from cosmos25.cli.log import start_log
from cosmos25.cli.parser import Parser
from cosmos25.cli.walkthrough import start_afresh
from cosmos25.convert.loading import load_weights
from cosmos25.data.cache_marks import is_cache
from cosmos25.errors import InputError
from cosmos25.evaluation.compared_model import ComparedModel
from cosmos25.evaluation.verdicts import announce
from cosmos25.generation import flags
from cosmos25.generation.environment import WorldEnv
from cosmos25.generation.schedulers import WORLD_MODEL_STEPS
from cosmos25.generation.world_model import WorldModel, check_world_model
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import add_model_flags
from cosmos25.ranking.from_dataset import check_environment
from cosmos25.ranking.play import play
from cosmos25.ranking.policies import find_policy
from cosmos25.ranking.results import OUTPUTS, Results
from cosmos25.storage.outputs import check_replaceable

logger = logging.getLogger("cosmos25")
USUAL_EPISODES = 50


def json_object(text: str) -> dict[str, str]:
    return dict(json.loads(text))


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__, main_flags="--weights --policy --dataset_name --episodes --output_dir")
    add_model_flags(parser)

    add = parser.add_argument_group("the world").add_argument
    add("--weights", required=True, help="Name the world model: a run, a checkpoint or a Hub id.")
    add("--dataset_name", help="Start from this dataset's held-out episodes. The default is the run's first.")
    add("--any_episode", action="store_true", help="The model has not seen this dataset, so all of it is held out.")
    add("--episodes", type=positive_int, help=f"Play so many. The default is each start once, up to {USUAL_EPISODES}.")
    add("--max_episode_steps", type=positive_int, help="The default is as far as the model is checked.")
    add("--success_threshold", type=float, help="Count a step with this reward as a success.")
    add("--num_inference_steps", type=flags.step_count, default=WORLD_MODEL_STEPS, help="Sample in so many steps.")
    add("--seed", type=random_seed, default=0, help="It chooses the first start, and all the noise.")

    add = parser.add_argument_group("policies").add_argument
    add("--policy", nargs="+", action="extend", required=True, help="Name LeRobot checkpoints, or module:function.")
    add("--predict_every", type=positive_int, default=1, help="The functions look only every so many steps.")
    add("--rename_map", type=json_object, default={}, help="Map the world model's keys to LeRobot policies', as JSON.")
    add("--allow_other_units", action="store_true", help="Take actions that seem to be in other units than training's.")

    flags.add_runtime_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("--batch_size", type=positive_int, default=16, help="Predict so many episodes at a time.")
    add("--output_dir", type=Path, default="outputs/evaluation", help="Write the page and results.json here.")
    return parser.parse(argv)


def open_environment(args: argparse.Namespace) -> WorldEnv:
    runtime = replace(flags.runtime_from_flags(args), fast_vae=True)
    weights = load_weights(args.weights, args.pretrained_model_name_or_path, args.revision)
    check_world_model(weights.info)
    if not (weights.info.rewards or weights.info.successes):
        raise InputError(
            f"{args.weights} predicts nothing to rank by: train it with --reward_column or --success_column"
        )
    runtime.check_can_run(weights)
    args.dataset_name = args.dataset_name or ComparedModel(args.weights, weights).dataset(may_be_cache=False)
    if is_cache(Path(args.dataset_name)):
        raise InputError(
            f"{args.dataset_name} is a cache, and starts are raw frames: pass its source as --dataset_name"
        )
    return WorldEnv(
        WorldModel(weights, runtime, args.allow_other_units),
        args.dataset_name,
        num_inference_steps=args.num_inference_steps,
        max_episode_steps=args.max_episode_steps,
        success_threshold=args.success_threshold,
    )


def main(args: argparse.Namespace) -> None:
    start_log()
    check_replaceable(args.output_dir, OUTPUTS)
    loaders = {name: find_policy(name, args.predict_every, args.rename_map) for name in args.policy}
    env = open_environment(args)
    info = env.model.info
    count = args.episodes or min(env.starts.count, USUAL_EPISODES)

    with flags.explaining_failures():
        trust = check_environment(
            env, args.num_inference_steps, args.batch_size, args.any_episode, args.success_threshold
        )
        if trust.horizons and not args.max_episode_steps:
            env.max_episode_steps = trust.horizons[-1].steps
        played = {}
        for name, load in loaders.items():
            played[name] = list(play(name, load(env.model.device), env, count, args.batch_size, args.seed))
            release_memory()

    start_afresh(args.output_dir, OUTPUTS)
    settings = {name: getattr(args, name) for name in ("weights", "dataset_name", "num_inference_steps", "seed")}
    fps = info.fps or DEFAULT_FPS
    results = Results(
        args.output_dir, settings, trust, env.max_episode_steps, fps, bool(info.rewards), env.tells_success
    )
    for name, episodes in played.items():
        results.add(name, episodes)
    page = results.write()

    for name, figures in results.figures().items():
        logger.info("{}: a return of {:.3g} ({:.3g} to {:.3g})".format(name, *figures["return"]))
    announce(trust.verdict(env.max_episode_steps))
    logger.info(f"See {page}")


if __name__ == "__main__":
    main(parse_args())
