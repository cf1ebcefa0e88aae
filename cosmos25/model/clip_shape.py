"""The clip shapes that the model accepts."""

import math
from collections.abc import Mapping

from cosmos25.errors import InputError

# The VAE keeps the first frame and packs each further 4 into one; it shrinks a side by 8, and a patch by 2 more.
FRAMES_PER_LATENT = 4
PIXELS_PER_LATENT = 8
PIXELS_PER_TOKEN = 16
LATENT_CHANNELS = 16
MAX_TOKENS_AN_AXIS = 128  # the length of the transformer's rotary tables
TEXT_TOKENS = 512  # Every caption is padded or cut to this.
DEFAULT_FPS = 16  # the base model's
SHAPE_COLUMNS = ["num_frames", "height", "width"]
TRAINED_SHAPE = {"num_frames": 93, "height": 704, "width": 1280}
MINIATURE_SHAPE = {"num_frames": 9, "height": 32, "width": 32}
Shape = tuple[int, int, int]  # frames, height and width


def shape_name(shape: Shape) -> str:
    return "x".join(map(str, shape))


def count_latent_frames(num_frames: int) -> int:
    """As many as it takes to hold so many frames."""
    return 1 + math.ceil((num_frames - 1) / FRAMES_PER_LATENT)


def count_tokens(shape: Mapping) -> int:
    """For an index row, or for whole columns of them."""
    latent_frames = (shape["num_frames"] - 1) // FRAMES_PER_LATENT + 1
    rows = shape["height"] // PIXELS_PER_TOKEN
    columns = shape["width"] // PIXELS_PER_TOKEN
    return latent_frames * rows * columns


def check_clip_shape(height: int, width: int, num_frames: int) -> None:
    """Fail, naming the nearest valid values, unless the sides are multiples of 16 and there are 4k+1 frames."""
    problems = [
        _problem_with("height", height, PIXELS_PER_TOKEN, PIXELS_PER_TOKEN, "a positive multiple of 16"),
        _problem_with("width", width, PIXELS_PER_TOKEN, PIXELS_PER_TOKEN, "a positive multiple of 16"),
        _problem_with("num_frames", num_frames, 1, FRAMES_PER_LATENT, "of the form 4k+1"),
    ]
    if any(problems):
        raise InputError("; ".join(filter(None, problems)) + ".")


def _problem_with(name: str, value: int, smallest: int, step: int, rule: str) -> str | None:
    largest = smallest + (MAX_TOKENS_AN_AXIS - 1) * step
    below = value - (value - smallest) % step
    if value > largest:
        return f"{name} {value} is past the limit of the model's positions, {largest}"
    if value < smallest:
        return f"{name} {value} is not {rule}: the nearest valid value is {smallest}"
    if value != below:
        return f"{name} {value} is not {rule}: the nearest valid values are {below} and {below + step}"
    return None
