"""Make a simulator of the miniature, with the real scripts, on any CPU.

The "robot" is a puck that slides in a bowl. An action pushes it to the right and down, its state is its position, and
its reward is minus its distance from a goal. One frame does not show where it is going.
"""

import argparse
import json
import pkgutil
import shlex
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import numpy as np
from accelerate.utils import patch_environment
from PIL import Image, ImageDraw

from cosmos25 import WorldModel
from cosmos25.cli.commands import script_path
from cosmos25.cli.flag_types import Range, positive_int
from cosmos25.cli.parser import Parser
from cosmos25.cli.walkthrough import as_typed, run, start_afresh
from cosmos25.errors import InputError
from cosmos25.model import shapes
from cosmos25.storage.outputs import failing_to_write
from cosmos25.storage.video_writer import write_mp4

MIDDLE = 16  # of the bowl, in pixels
GOAL = np.array([19, 13])
PUSH = 0.2  # the strongest, in pixels a frame
HISTORY = 4  # the frames before the given one
CHUNK = 8  # the new frames of one prediction
LENGTH = 36  # the actions of an episode
HOLD = 4  # Each push is held for this many frames.
TRAINING_EPISODES = 320
NEW_EPISODES = 16
SHAPE: dict = {"height": shapes.SIDE, "width": shapes.SIDE, "num_frames": 13}
COLUMNS: dict = {"action_column": "action", "state_column": "position", "reward_column": "reward"}
FEW_STEPS: dict = {"num_inference_steps": 4}
TRAINING: dict = {
    "train_batch_size": 8,
    "learning_rate": 2e-3,
    "lr_scheduler": "linear",
    "lr_warmup_steps": 30,
    "adam_beta2": 0.99,
    "flow_shift": 10,
    "eval_fraction": 0.18,  # enough episodes for a verdict
    "compile": "off",
    "checkpointing_steps": 600,
}
POLICIES = {  # by their names below
    "lean_to_the_goal": "brake, and lean to the goal",
    "lean_a_little": "brake, and lean a little",
    "brake": "brake",
    "do_nothing": "do nothing",
    "lean_away": "brake, and lean away",
}
FOLDERS = ("episodes", "cache", "world", "one-frame", "evaluation")
FILES = ("world-model.png", "returns.png", "first.png", "plan.csv")
NEXT_COMMANDS = """To try a plan of your own, edit plan.csv and run:

python {generate} --weights {folder}/world --image {folder}/first.png --actions {folder}/plan.csv

For the real 2B model, on a GPU, with your LeRobot dataset:

accelerate launch {train} \\
    --dataset_name user/my_robot --action_column action --state_column observation.state \\
    --reward_column next.reward --context_frames 5 \\
    --height 256 --width 320 --num_frames 13 --max_train_steps 4000 --output_dir world"""


class Returns(NamedTuple):
    predicted: float
    true: float


@dataclass
class Controller:
    """A policy for evaluate.py: an observation of several episodes in, their actions out."""

    lean: float  # towards the goal, as a share of the strongest push
    brakes: bool = True
    position: np.ndarray | None = None  # at which it last saw the puck
    moved: np.ndarray | float = 0.0

    def reset(self) -> None:
        self.position = None
        self.moved = 0.0

    def __call__(self, observation: Mapping) -> np.ndarray:
        position = observation["agent_pos"]
        if self.position is not None and not np.array_equal(position, self.position):  # It is a new look.
            self.moved = position - self.position
        self.position = position
        push = self.lean * np.array([1, -1]) - self.brakes * self.moved / 3
        return np.broadcast_to(PUSH * push, position.shape).clip(-PUSH, PUSH)


lean_to_the_goal = Controller(0.6)
lean_a_little = Controller(0.3)
brake = Controller(0)
do_nothing = Controller(0, brakes=False)
lean_away = Controller(-0.9)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--output_dir", type=Path, default="outputs/quickstart-robot", help="Write everything here.")
    add("--max_train_steps", type=positive_int, default=1200, help="Train each model for this many steps.")
    add("--seed", type=Range(int, 0, 2**32 - 1), default=0, help="Seed the episodes, the training and the rollouts.")
    return parser.parse(argv)


def main(args: argparse.Namespace) -> None:
    folder = args.output_dir
    start_afresh(folder, FOLDERS + FILES)
    rng = np.random.default_rng(args.seed)
    print(f"Drawing {TRAINING_EPISODES} episodes of a puck in a bowl, in {folder / 'episodes'}")
    recorded_paths, recorded_actions = mixed_episodes(TRAINING_EPISODES, rng)
    write_dataset(folder / "episodes", recorded_paths, recorded_actions)
    run("preprocess.py", dataset_name=folder / "episodes", output_dir=folder / "cache", **COLUMNS, **SHAPE)
    train_both_models(args)

    print(f"\nTrying {NEW_EPISODES} new episodes against the true simulator", flush=True)
    paths, actions = random_episodes(NEW_EPISODES, rng)
    past = paths[:, : HISTORY + 1]
    next_actions = actions[:, HISTORY : HISTORY + CHUNK]
    model = WorldModel.from_pretrained(folder / "world")
    predicted, errors = prediction_errors(model, past, next_actions)
    _, errors_of_one_frame = prediction_errors(WorldModel.from_pretrained(folder / "one-frame"), past, next_actions)
    needs_history = errors.max() < 0.5 < errors_of_one_frame.min()

    returns = rank_policies(folder, recorded_paths[:, 0])
    for name, result in returns.items():
        print(f"{name.capitalize()}: a return of {result.predicted:.0f} in the model, and truly {result.true:.0f}")
    correlation = np.corrcoef(list(returns.values()), rowvar=False)[0, 1]
    print(f"The returns correlate at {correlation:.2f}")

    distances = distance(np.stack([plan_to_the_goal(model, path[None], rng) for path in past[:4]]))
    at_first = distances[:, 0].mean()
    at_last = distances[:, -CHUNK:].mean()
    print(f"The planner brings the puck from {at_first:.1f} to {at_last:.1f} pixels from the goal")

    (truth,) = film(paths[:1, HISTORY : HISTORY + CHUNK + 1])
    with failing_to_write(folder):
        film_strip(truth, predicted[0]).save(folder / "world-model.png")
        plot_returns(returns).save(folder / "returns.png")
        Image.fromarray(truth[0]).save(folder / "first.png")
        np.savetxt(folder / "plan.csv", actions[0], fmt="%.3f", delimiter=",", header="right,down", comments="")
    print(f"The truth lies above the prediction in {folder / 'world-model.png'}. See also {folder / 'returns.png'}\n")
    if not (needs_history and correlation >= 0.9 and at_last < 3):
        raise InputError("the model is not a good simulator yet: raise --max_train_steps")
    scripts = {"generate": as_typed("generate.py"), "train": as_typed("train_cosmos25_t2w_lora.py")}
    print(NEXT_COMMANDS.format(folder=shlex.quote(str(folder)), **scripts))


def train_both_models(args: argparse.Namespace) -> None:
    """One that sees motion and, for comparison, one that sees a single frame."""
    folder = args.output_dir
    flags = TRAINING | {"dataset_name": folder / "cache", "max_train_steps": args.max_train_steps, "seed": args.seed}
    train = partial(run, "train_cosmos25_t2w.py", **flags)
    with patch_environment(OMP_NUM_THREADS=1), ThreadPoolExecutor() as pool:  # a core each
        one_frame = pool.submit(
            train, output_dir=folder / "one-frame", context_frames=1, validation_episodes=0, quietly=True
        )
        train(output_dir=folder / "world", context_frames=HISTORY + 1)
        one_frame.result()


# ---- The true simulator


def slide(path: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Lengthen paths [count, frames, 2] by a frame for each of actions [count, n, 2]."""
    for push in actions.swapaxes(0, 1):
        position = path[:, -1]
        last_move = position - path[:, -2]
        move = 0.99 * last_move + push - 0.04 * (position - MIDDLE)
        path = np.hstack([path, (position + move)[:, None]])
    return path


def random_actions(count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(-PUSH, PUSH, (count, length // HOLD, 2)).repeat(HOLD, axis=1)


def random_episodes(count: int, rng: np.random.Generator, length: int = LENGTH) -> tuple[np.ndarray, np.ndarray]:
    """Paths that stay in view, and the actions that lead from frame to frame."""
    tries = 200 * count
    start = rng.uniform(8, 24, (tries, 1, 2))
    actions = random_actions(tries, length, rng)
    before_start = start - rng.uniform(-1.5, 1.5, start.shape)
    paths = slide(np.hstack([before_start, start]), actions)[:, 1:]
    in_view = np.abs(paths - MIDDLE).max(axis=(1, 2)) < 10
    return paths[in_view][:count], actions[in_view][:count]


def control(policy: Controller, starts: np.ndarray, noise: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Paths from rest, and their actions."""
    policy.reset()
    path = np.stack([starts, starts], axis=1)
    actions = np.zeros((len(starts), LENGTH, 2)) + noise
    for step in range(0, LENGTH, HOLD):
        pushes = actions[:, step : step + HOLD]
        pushes[:] = (pushes + policy({"agent_pos": path[:, -1]})[:, None]).clip(-PUSH, PUSH)
        path = slide(path, pushes)
    return path[:, 1:], actions


def mixed_episodes(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Of clumsy controllers, good and bad, since a model must have seen failures to predict them."""
    episodes: list[tuple[np.ndarray, np.ndarray]] = []
    while len(episodes) < count:
        policy = Controller(lean=rng.uniform(-1, 1), brakes=rng.random() < 0.4)
        (path,), (actions,) = control(policy, rng.uniform(8, 24, (1, 2)), random_actions(1, LENGTH, rng))
        if np.abs(path - MIDDLE).max() < 10:
            episodes.append((path, actions))
    paths, all_actions = zip(*episodes, strict=True)
    return np.stack(paths), np.stack(all_actions)


def film(paths: np.ndarray) -> np.ndarray:
    return np.stack([shapes.draw_path(shapes.COLORS["red"], "square", path) for path in paths])


def distance(points: np.ndarray, others: np.ndarray = GOAL) -> np.ndarray:
    return np.linalg.norm(points - others, axis=-1)


def write_dataset(folder: Path, paths: np.ndarray, actions: np.ndarray) -> None:
    lines = []
    with failing_to_write(folder):
        for number, (video, path, pushes) in enumerate(zip(film(paths), paths, actions, strict=True)):
            file_name = f"{number:03}.mp4"
            write_mp4(folder / file_name, video)
            row = {
                "file_name": file_name,
                "text": "A red square.",
                "action": pushes.tolist(),
                "position": path.tolist(),
                "reward": (-distance(path[1:])).tolist(),
            }
            lines.append(json.dumps(row))
        (folder / "metadata.jsonl").write_text("\n".join(lines))


# ---- The world model as a simulator


def beginning(paths: np.ndarray) -> dict:
    """What `WorldModel.start` needs to continue these paths."""
    frames = film(paths[:, -HISTORY - 1 :])
    return {"frames": frames[:, -1], "history": frames[:, :-1], "state": paths[:, -1], **FEW_STEPS}


def prediction_errors(model: WorldModel, past: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The frames, and the last one's errors in picture and state, as shares of a still frame's."""
    episode = model.start(**beginning(past))
    frames = np.asarray(episode.play(actions))
    truth = slide(past, actions)[:, -1]
    picture = distance(shapes.center_of(frames[:, -1]), truth).mean()
    state = distance(np.asarray(episode.states)[:, -1], truth).mean()
    still = distance(past[:, -1], truth).mean()
    print(
        f"With --context_frames {model.info.contexts[-1]}, after {CHUNK} actions: the picture is {picture:.1f}"
        f" pixels off and the state {state:.1f}, where a still frame is {still:.1f}"
    )
    return frames, np.array([picture, state]) / still


def rank_policies(folder: Path, recorded_starts: np.ndarray) -> dict[str, Returns]:
    """With evaluate.py, and then in the true simulator from the same starts."""
    names = [f"{script_path('quickstart_robot.py').stem}:{name}" for name in POLICIES]
    output = folder / "evaluation"
    world: dict = {"weights": folder / "world", "dataset_name": folder / "episodes"}
    run("evaluate.py", **world, policy=names, predict_every=HOLD, output_dir=output)
    results = json.loads((output / "results.json").read_bytes())

    starts = recorded_starts[[int(Path(file).stem) for file in results["starts"]]]
    returns = {}
    for name, label in zip(names, POLICIES.values(), strict=True):
        paths, _ = control(pkgutil.resolve_name(name), starts)
        returns[label] = Returns(np.mean(results["returns"][name]), -distance(paths[:, 1:]).sum(axis=1).mean())
    return returns


def plan_to_the_goal(model: WorldModel, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Try random plans in the model, take the start of the best in the true simulator, and look again."""
    for _ in range(16):
        plans = random_actions(48, CHUNK, rng)
        episode = model.start(**beginning(path))
        returns = np.asarray(episode.score(plans).rewards).sum(axis=1)
        best = plans[np.argsort(returns)[-4:]].mean(axis=0)
        path = slide(path, best[None, :HOLD])
    return path[0]


# ---- Pictures


def film_strip(above: np.ndarray, below: np.ndarray) -> Image.Image:
    strip = np.vstack([np.hstack(list(above)), np.hstack(list(below))])
    return Image.fromarray(strip.repeat(3, axis=0).repeat(3, axis=1))


def plot_returns(returns: dict[str, Returns]) -> Image.Image:
    lowest = np.min(list(returns.values())) - 10
    highest = np.max(list(returns.values())) + 10
    picture = Image.new("RGB", (620, 420), "white")
    pen = ImageDraw.Draw(picture)
    pen.line([(50, 10), (50, 370), (410, 370)], "black")
    pen.line([(50, 370), (410, 10)], "lightgrey")
    pen.text((230, 400), f"true return, from {lowest:.0f} to {highest:.0f}", "black", anchor="mm", font_size=15)
    pen.text((60, 10), "predicted return, on the same scale", "black", font_size=15)
    for name, result in returns.items():
        x = np.interp(result.true, (lowest, highest), (50, 410))
        y = np.interp(result.predicted, (lowest, highest), (370, 10))
        pen.circle((x, y), 5, "crimson")
        pen.text((x + 10, y), name, "black", anchor="lm", font_size=14)
    return picture


if __name__ == "__main__":
    main(parse_args())
