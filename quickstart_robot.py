"""Teach the miniature to follow actions, with the real scripts, in a few minutes on any CPU.

The "robot" is a square. An action is two numbers: how many pixels it moves to the right, and how many down.
"""

import argparse
import json
import shlex
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import numpy as np
from PIL import Image, ImageDraw

from cosmos25 import WorldModel
from cosmos25.cli.help_text import complete_help
from cosmos25.cli.walkthrough import as_typed, check_flags, run, start_afresh
from cosmos25.errors import fail
from cosmos25.model import shapes
from cosmos25.storage.outputs import failing_to_write
from cosmos25.storage.video_writer import write_mp4

SHAPE = {"height": shapes.SIDE, "width": shapes.SIDE, "num_frames": shapes.NUM_FRAMES}
HORIZON = 3 * (shapes.NUM_FRAMES - 1)  # three chunks
TRAINING_EPISODES, NEW_EPISODES, SHOWN_EPISODES = 128, 32, 2
CELL, LABEL_WIDTH, HEADER_HEIGHT, GAP = 96, 90, 24, 4  # of the picture, in pixels
MADE = ("episodes", "cache", "world", "world-model.png", "first.png", "plan.csv")
NEXT_COMMANDS = """To try a plan of your own, edit plan.csv and run:

python {generate} --weights {folder}/world --image {folder}/first.png --actions {folder}/plan.csv

For the real 2B model, on a GPU, with your LeRobot dataset:

accelerate launch {train} \\
    --pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B \\
    --dataset_name user/my_robot --action_column action --height 256 --width 320 --num_frames 13 \\
    --max_train_steps 4000 --output_dir world"""


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default="outputs/quickstart-robot", help="Write everything here.")
    parser.add_argument("--max_train_steps", type=int, default=500, help="Train for this many steps.")
    parser.add_argument("--seed", type=int, default=0, help="Seed the episodes, the training and the rollouts.")
    return complete_help(parser).parse_args(argv)


def draw_episodes(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Videos [count, HORIZON + 1, side, side, 3], and the actions [count, HORIZON, 2] that lead from frame to frame."""
    videos, actions = [], []
    for _ in range(count):
        start, moves = shapes.random_moves(HORIZON, rng)
        videos.append(shapes.draw_path(shapes.COLOURS["red"], "square", np.cumsum([start, *moves], axis=0)))
        actions.append(moves)
    return np.stack(videos), np.stack(actions)


def write_dataset(folder: Path, videos: np.ndarray, actions: np.ndarray) -> None:
    rows = []
    for number, (video, moves) in enumerate(zip(videos, actions, strict=True)):
        write_mp4(folder / f"{number:03}.mp4", video)
        rows.append({"file_name": f"{number:03}.mp4", "text": "A red square.", "action": moves.tolist()})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def draw_picture(truth: np.ndarray, predicted: np.ndarray) -> Image.Image:
    """Every fourth frame of a few episodes, with the prediction under the truth."""
    frames = range(0, HORIZON + 1, 4)
    pitch = CELL + GAP
    size = LABEL_WIDTH + len(frames) * pitch, HEADER_HEIGHT + SHOWN_EPISODES * (2 * pitch + 2 * GAP)
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    for column, frame in enumerate(frames):
        middle = LABEL_WIDTH + column * pitch + CELL // 2, HEADER_HEIGHT // 2
        pen.text(middle, f"{frame} actions" if frame else "given", "black", anchor="mm", font_size=14)
    for episode in range(SHOWN_EPISODES):
        for row, (label, videos) in enumerate({"truth": truth, "prediction": predicted}.items()):
            top = HEADER_HEIGHT + episode * (2 * pitch + 2 * GAP) + row * pitch
            pen.text((LABEL_WIDTH - 2 * GAP, top + CELL // 2), label, "black", anchor="rm", font_size=14)
            for column, frame in enumerate(frames):
                cell = Image.fromarray(videos[episode, frame]).resize((CELL, CELL), Image.Resampling.NEAREST)
                picture.paste(cell, (LABEL_WIDTH + column * pitch, top))
    return picture


def check_rollouts(truth: np.ndarray, predicted: np.ndarray) -> bool:
    """Whether the square ends less than half as far from its true place as it would by standing still."""
    true_path = shapes.centre_of(truth)
    error = np.linalg.norm(shapes.centre_of(predicted) - true_path, axis=-1).mean(axis=0)
    still_error = np.linalg.norm(true_path[:, :1] - true_path, axis=-1).mean(axis=0)
    for frame in range(shapes.NUM_FRAMES - 1, HORIZON + 1, shapes.NUM_FRAMES - 1):
        print(
            f"after {frame:2} actions: {error[frame]:.1f} pixels off, where a still frame is {still_error[frame]:.1f}"
        )
    return error[-1] < still_error[-1] / 2


def main(args: argparse.Namespace) -> None:
    folder = args.output_dir
    episodes, cache, world = (folder / name for name in ("episodes", "cache", "world"))
    check_flags(args.max_train_steps, args.seed)
    start_afresh(folder, MADE)
    rng = np.random.default_rng(args.seed)
    print(f"Drawing {TRAINING_EPISODES} episodes of a square that follows its actions, in {episodes}")
    with failing_to_write(episodes):
        write_dataset(episodes, *draw_episodes(TRAINING_EPISODES, rng))
    run("preprocess.py", dataset_name=episodes, action_column="action", output_dir=cache, **SHAPE)
    training = {"max_train_steps": args.max_train_steps, "train_batch_size": 8, "rank": 16, "learning_rate": 2e-3}
    training |= {"lr_scheduler": "linear", "eval_fraction": 0.04, "eval_steps": 250, "seed": args.seed}
    run("train_cosmos25_t2w_lora.py", dataset_name=cache, output_dir=world, compile="off", **training)

    print(f"\nRolling out {NEW_EPISODES} episodes with new actions, from their first frames alone", flush=True)
    truth, actions = draw_episodes(NEW_EPISODES, rng)
    predicted = WorldModel.from_pretrained(world).rollout(truth[:, 0], actions, seed=args.seed, num_inference_steps=10)
    has_learnt = check_rollouts(truth, predicted)
    with failing_to_write(folder):
        draw_picture(truth, predicted).save(folder / "world-model.png")
        Image.fromarray(truth[0, 0]).save(folder / "first.png")
        np.savetxt(folder / "plan.csv", actions[0], fmt="%.3f", delimiter=",", header="right,down", comments="")
    print(f"The truth and the prediction are in {folder / 'world-model.png'}\n")
    if not has_learnt:
        fail("the model does not follow its actions yet: raise --max_train_steps")
    scripts = {"generate": as_typed("generate.py"), "train": as_typed("train_cosmos25_t2w_lora.py")}
    print(NEXT_COMMANDS.format(folder=shlex.quote(str(folder)), **scripts))


if __name__ == "__main__":
    main(parse_args())
