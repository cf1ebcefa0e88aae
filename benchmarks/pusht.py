"""Does a world model rank PushT policies as the true simulator does? It needs `pip install ".[pusht]"`.

    OMP_NUM_THREADS=1 python -m benchmarks.pusht --work_dir outputs/pusht

It records gym-pusht, fits the miniature's VAE, trains, and runs evaluate.py beside the true simulator from the same
starts. Each stage leaves its result in --work_dir, so a second variant repeats only what differs.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.pusht_parts import policies, world
from benchmarks.pusht_parts.vae import fit_vae
from cosmos25.cli.walkthrough import run
from cosmos25.model.files import MINIATURE_DIR
from tools.build_miniature import thin_text

POLICIES = ["expert", "noisy", "near_miss", "timid", "very_noisy", "idle", "jostle", "wrong_goal"]
RECORDERS = {
    "mixed": "expert jostle noisy very_noisy wrong_goal jostle timid near_miss very_noisy idle",
    "experts": "expert",
}
NUM_STEPS = 64
VAE_SEEDS = range(10**6, 10**6 + 150)  # of other episodes than the dataset's
HELD_OUT = 60
LEAST_CORRELATION_FOR_YES = 0.7
TRAINING: dict = {
    "learning_rate": 2e-3,
    "lr_scheduler": "linear",
    "lr_warmup_steps": 50,
    "adam_beta2": 0.99,
    "flow_shift": 10,
    "compile": "off",
    "max_eval_samples": 128,
    "resume_from_checkpoint": "latest",
}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--work_dir", type=Path, required=True)
    add("--data", choices=RECORDERS, default="mixed", help="Experts alone show no failure.")
    add("--recorded_episodes", type=int, default=1200)
    add("--vae_steps", type=int, default=700)
    add("--max_train_steps", type=int, default=6000)
    add("--train_batch_size", type=int, default=32)
    add("--episodes", type=int, default=HELD_OUT, help="Evaluate from so many starts.")
    add("--max_episode_steps", type=int, default=NUM_STEPS)
    add("--num_inference_steps", type=int, default=4)
    return parser.parse_args(argv)


def recorders_of(data: str) -> list[policies.Policy]:
    return [getattr(policies, name) for name in RECORDERS[data].split()]


def make_base_model(args: argparse.Namespace) -> Path:
    model = args.work_dir / "model"
    if not model.exists():
        recorders = recorders_of("mixed")
        videos = [world.play(recorders[seed % len(recorders)], seed, NUM_STEPS // 2).frames for seed in VAE_SEEDS]
        draft = shutil.copytree(MINIATURE_DIR, args.work_dir / "draft", dirs_exist_ok=True)
        fit_vae(np.stack(videos), draft / "vae", args.vae_steps)
        draft.rename(model)
    return model


def make_cache(args: argparse.Namespace, model: Path, episodes: Path) -> Path:
    if not (episodes / "metadata.jsonl").exists():
        world.record(episodes, recorders_of(args.data), args.recorded_episodes, NUM_STEPS)
    cache = episodes.with_name(f"{episodes.name}-cache")
    if not cache.exists():
        draft = episodes.with_name(f"{episodes.name}-encoded")
        columns: dict = {"action_column": "action", "state_column": "position", "reward_column": "reward"}
        shape: dict = {"height": world.SIDE, "width": world.SIDE, "num_frames": 1 + world.LOOK_EVERY}
        paths: dict = {"pretrained_model_name_or_path": model, "dataset_name": episodes, "output_dir": draft}
        run("preprocess.py", **paths, **columns, **shape)
        thin_text(draft, cache)
    return cache


def train(args: argparse.Namespace, cache: Path) -> Path:
    weights = cache.with_name(f"{cache.name}-{args.max_train_steps}x{args.train_batch_size}")
    if not (weights / "README.md").exists():
        run(
            "train_cosmos25_t2w.py",
            pretrained_model_name_or_path=args.work_dir / "model",
            dataset_name=cache,
            output_dir=weights,
            max_train_steps=args.max_train_steps,
            train_batch_size=args.train_batch_size,
            checkpointing_steps=max(1, args.max_train_steps // 4),
            eval_fraction=min(0.5, HELD_OUT / args.recorded_episodes),
            **TRAINING,
        )
    return weights


def evaluate(args: argparse.Namespace, weights: Path, episodes: Path) -> dict:
    output = weights / f"evaluation-{args.max_episode_steps}-{args.num_inference_steps}"
    run(
        "evaluate.py",
        weights=weights,
        dataset_name=episodes,
        policy=[f"{policies.__name__}:{name}" for name in POLICIES],
        predict_every=world.LOOK_EVERY,
        episodes=args.episodes,
        max_episode_steps=args.max_episode_steps,
        num_inference_steps=args.num_inference_steps,
        output_dir=output,
    )
    return json.loads((output / "results.json").read_bytes())


def true_returns(name: str, seeds: list[int], num_steps: int) -> list[float]:
    return [world.play(getattr(policies, name), seed, num_steps, every_frame=False).rewards.sum() for seed in seeds]


def mean_maximum_rank_violation(true: np.ndarray, predicted: np.ndarray) -> float:
    """For each policy, the largest true gap to one that it is ordered wrongly against."""
    gaps = true[:, None] - true
    is_misordered = (gaps < 0) != (predicted[:, None] < predicted)
    return float((np.abs(gaps) * is_misordered).max(axis=1).mean())


def main(args: argparse.Namespace) -> None:
    episodes = args.work_dir / f"{args.data}-{args.recorded_episodes}"
    weights = train(args, make_cache(args, make_base_model(args), episodes))
    results = evaluate(args, weights, episodes)

    seeds = [int(Path(start).stem) for start in results["starts"]]
    true = np.mean([true_returns(name, seeds, args.max_episode_steps) for name in POLICIES], axis=1)
    predicted = np.mean(list(results["returns"].values()), axis=1)
    print("\n| policy | true return | predicted |\n|---|---|---|")
    for row in zip(POLICIES, true, predicted, strict=True):
        print("| {} | {:.1f} | {:.1f} |".format(*row))
    correlation = np.corrcoef(true, predicted)[0, 1]
    violation = mean_maximum_rank_violation(true, predicted)
    print(f"\nOn {len(seeds)} starts, r is {correlation:.2f}, and the mean maximum rank violation {violation:.2f}.")
    print(f"can_rank is {results['can_rank']}: {results['verdict']}")
    if results["can_rank"] and not correlation >= LEAST_CORRELATION_FOR_YES:
        raise SystemExit("The verdict is wrong.")


if __name__ == "__main__":
    main(parse_args())
