"""The clip shapes that the model accepts."""

from cosmos25.errors import fail

# The VAE keeps the first frame and packs each further 4 into one; it shrinks a side by 8, and a patch by 2 more.
FRAMES_PER_LATENT = 4
PIXELS_PER_TOKEN = 16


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
        if value < smallest:
            problems.append(f"{name} {value} is not {rule}: the nearest valid value is {smallest}")
        elif value != below:
            problems.append(f"{name} {value} is not {rule}: the nearest valid values are {below} and {below + step}")
    if problems:
        fail("; ".join(problems) + ".")
