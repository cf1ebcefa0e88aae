"""The clip shapes that the model accepts."""

from typing import Any

from cosmos25.errors import InputError

# The VAE keeps the first frame and packs each further 4 into one; it shrinks a side by 8, and a patch by 2 more.
FRAMES_PER_LATENT = 4
PIXELS_PER_LATENT = 8
PIXELS_PER_TOKEN = 16
MAX_TOKENS_AN_AXIS = 128  # the length of the transformer's rotary tables
TEXT_TOKENS = 512  # every caption is padded or cut to this
SHAPE_COLUMNS = ["num_frames", "height", "width"]
TRAINED_SHAPE = {"num_frames": 93, "height": 704, "width": 1280}
MINIATURE_SHAPE = {"num_frames": 9, "height": 32, "width": 32}
Shape = tuple[int, int, int]  # frames, height and width


def shape_name(shape: Shape) -> str:
    return "x".join(map(str, shape))


def count_tokens(shape: Any) -> Any:
    """For an index row, or for whole columns of them."""
    latent_frames = (shape["num_frames"] - 1) // FRAMES_PER_LATENT + 1
    return latent_frames * (shape["height"] // PIXELS_PER_TOKEN) * (shape["width"] // PIXELS_PER_TOKEN)


def check_clip_shape(height: int, width: int, num_frames: int) -> None:
    """Fail, naming the nearest valid values, unless the sides are multiples of 16 and there are 4k+1 frames."""
    rules = (
        ("height", height, PIXELS_PER_TOKEN, PIXELS_PER_TOKEN, "a positive multiple of 16"),
        ("width", width, PIXELS_PER_TOKEN, PIXELS_PER_TOKEN, "a positive multiple of 16"),
        ("num_frames", num_frames, 1, FRAMES_PER_LATENT, "of the form 4k+1"),
    )
    problems = []
    for name, value, smallest, step, rule in rules:
        below = value - (value - smallest) % step
        if value > (largest := smallest + (MAX_TOKENS_AN_AXIS - 1) * step):
            problems.append(f"{name} {value} is past the limit of the model's positions, {largest}")
        elif value < smallest:
            problems.append(f"{name} {value} is not {rule}: the nearest valid value is {smallest}")
        elif value != below:
            problems.append(f"{name} {value} is not {rule}: the nearest valid values are {below} and {below + step}")
    if problems:
        raise InputError("; ".join(problems) + ".")
