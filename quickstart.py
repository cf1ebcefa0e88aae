"""Teach the miniature a colour that it never saw, with the real scripts, in a few minutes on any CPU."""

import argparse
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from cosmos25.cli.flag_types import Range, positive_int
from cosmos25.cli.parser import Parser
from cosmos25.cli.walkthrough import as_typed, run, start_afresh
from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model import shapes
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.storage.outputs import failing_to_write
from cosmos25.storage.video_writer import write_mp4

NEW_COLOR = "yellow"
SHAPE: dict = {"height": shapes.SIDE, "width": shapes.SIDE, "num_frames": shapes.NUM_FRAMES}
TRAINING: dict = {
    "train_batch_size": 8,
    "rank": 8,
    "learning_rate": 2e-3,
    "lr_scheduler": "cosine",
    "eval_fraction": 0.1,
    "eval_steps": 50,
    "compile": "off",
}
NUM_CLIPS = 64
VIDEOS_A_PROMPT = 4
ZOOM = 4
MADE = ("clips", "cache", "lora", "before.mp4", "before.gif", "after.mp4", "after.gif")
REAL_COMMAND = "accelerate launch {launch} --dataset_name my_clips --output_dir my_lora"


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--output_dir", type=Path, default="outputs/quickstart", help="Write everything here.")
    add("--max_train_steps", type=positive_int, default=200, help="Train for this many steps.")
    add("--seed", type=Range(int, 0, 2**32 - 1), default=0, help="Seed the clips, the training and the videos.")
    return parser.parse(argv)


def sample(pipeline: diffusers.DiffusionPipeline, seed: int) -> np.ndarray:
    """uint8 clips of the new colour in every shape and motion."""
    scenes = shapes.scenes(len(shapes.SHAPES) * len(shapes.MOTIONS), [NEW_COLOR])
    clips = pipeline(
        prompt=[shapes.caption(*scene) for scene in scenes for _ in range(VIDEOS_A_PROMPT)],
        generator=torch.Generator().manual_seed(seed),
        guidance_scale=1,  # none: so small a model overshoots at the 7 that suits the real one
        output_type="np",
        **SHAPE,
    ).frames
    return (clips * 255).round().astype(np.uint8)


def enlarge(clips: np.ndarray) -> np.ndarray:
    """One video that shows a clip of each prompt: a row a shape, a column a motion."""
    framed = np.pad(clips[::VIDEOS_A_PROMPT], [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=90)
    rows = [np.concatenate(row, axis=2) for row in np.split(framed, len(shapes.SHAPES))]
    return np.concatenate(rows, axis=1).repeat(ZOOM, axis=1).repeat(ZOOM, axis=2)


def show(name: str, clips: np.ndarray, folder: Path) -> None:
    video = enlarge(clips)
    first, *others = map(Image.fromarray, video)
    with failing_to_write(folder):
        write_mp4(folder / f"{name}.mp4", np.concatenate([video] * 6))  # one pass lasts only half a second
        first.save(folder / f"{name}.gif", save_all=True, append_images=others, duration=120, loop=0)
    count = sum(shapes.judge(clip)[0] == NEW_COLOR for clip in clips)
    print(f"{name:>6}: {NEW_COLOR} in {count} of {len(clips)} videos ({count / len(clips):.0%})  {folder / name}.mp4")


def main(args: argparse.Namespace) -> None:
    clips = args.output_dir / "clips"
    cache = args.output_dir / "cache"
    lora = args.output_dir / "lora"
    start_afresh(args.output_dir, MADE)
    print(f"The miniature knows {', '.join(shapes.COLORS)}. Drawing {NEW_COLOR} clips in {clips}")
    with failing_to_write(clips):
        shapes.write_clips(clips, NUM_CLIPS, args.seed, [NEW_COLOR])
    run("preprocess.py", dataset_name=clips, output_dir=cache, **SHAPE)
    training = TRAINING | {"max_train_steps": args.max_train_steps, "seed": args.seed}
    run("train_cosmos25_t2w_lora.py", dataset_name=cache, output_dir=lora, **training)

    print(f"\nAsking the stock pipeline for {NEW_COLOR} shapes, without and with the adapter", flush=True)
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()  # the miniature's checker is not of NVIDIA's class
        library.utils.logging.disable_progress_bar()
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline.from_pretrained(MINIATURE_DIR, safety_checker=MiniatureChecker())
    pipeline.set_progress_bar_config(disable=True)
    show("before", sample(pipeline, args.seed), args.output_dir)
    pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    show("after", sample(pipeline, args.seed), args.output_dir)

    print("\nFor the real 2B model, on a GPU, with your clips and their captions in my_clips:\n")
    print(REAL_COMMAND.format(launch=as_typed("train_cosmos25_t2w_lora.py")))


if __name__ == "__main__":
    main(parse_args())
