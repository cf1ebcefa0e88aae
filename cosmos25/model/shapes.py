"""Draw the miniature's world, a coloured shape that moves, and read colour and motion back from pixels."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cosmos25.storage.video_writer import write_mp4

NUM_FRAMES, SIDE = 9, 32
BACKGROUND = np.array([24, 24, 32])
COLOURS = {"red": (235, 30, 30), "green": (30, 225, 40), "blue": (35, 50, 240), "white": (235, 235, 235)}
UNSEEN_COLOURS = {"yellow": (240, 225, 30)}  # kept from the transformer, for the quickstart to teach
SHAPES = ("ball", "square")
MOTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def caption(colour: str, shape: str, motion: str) -> str:
    return f"A {colour} {shape} moves {motion}."


def draw_clip(
    rgb: Sequence[float], shape: str, motion: str, rng: np.random.Generator, varied: bool = False
) -> np.ndarray:
    """uint8 [frames, side, side, 3]. The lane is random; if `varied`, so are the size, the speed and the start."""
    radius, travel = (rng.uniform(5.5, 6.5), rng.uniform(10, 13)) if varied else (6, 13)
    direction = np.array(MOTIONS[motion])
    slack = SIDE / 2 - radius - np.abs(direction) * travel / 2
    slack = slack if varied else 5 * (direction == 0)
    centres = SIDE / 2 + rng.uniform(-slack, slack) + np.linspace(-0.5, 0.5, NUM_FRAMES)[:, None] * travel * direction
    return draw_path(rgb, shape, centres, radius)


def draw_path(rgb: Sequence[float], shape: str, centres: np.ndarray, radius: float = 6) -> np.ndarray:
    """A frame for each (x, y) in `centres`."""
    dx = np.abs(np.arange(SIDE)[None, None, :] + 0.5 - centres[:, 0, None, None])
    dy = np.abs(np.arange(SIDE)[None, :, None] + 0.5 - centres[:, 1, None, None])
    distance = np.hypot(dx, dy) if shape == "ball" else 1.1 * np.maximum(dx, dy)  # of about the same area
    coverage = np.clip(radius - distance + 0.5, 0, 1)[..., None]
    return (BACKGROUND + coverage * (np.array(rgb) - BACKGROUND)).round().astype(np.uint8)


def scenes(count: int, colours: Sequence[str] = tuple(COLOURS)) -> list[tuple[str, str, str]]:
    """`count` (colour, shape, motion) triples that go round every combination in turn."""
    return list(itertools.islice(itertools.cycle(itertools.product(colours, SHAPES, MOTIONS)), count))


def write_clips(folder: Path, count: int, seed: int, colours: Sequence[str] = tuple(COLOURS)) -> None:
    """mp4 files with same-name captions, as a user would bring them."""
    rng = np.random.default_rng(seed)
    for number, (colour, shape, motion) in enumerate(scenes(count, colours)):
        write_mp4(folder / f"{number:05}.mp4", draw_clip((COLOURS | UNSEEN_COLOURS)[colour], shape, motion, rng))
        (folder / f"{number:05}.txt").write_text(caption(colour, shape, motion))


def judge(clip: np.ndarray) -> tuple[str | None, str | None]:
    """The colour and the motion that a uint8 clip shows; None for either that is not clearly there."""
    lit = np.abs(clip - BACKGROUND).max(axis=-1) > 110
    area = lit.sum(axis=(1, 2))
    if area.min() < 30 or area.max() > 300:  # a drawn shape covers 95 to 140 pixels
        return None, None
    palette = COLOURS | UNSEEN_COLOURS
    errors = {name: np.linalg.norm(np.median(clip[lit], axis=0) - rgb) for name, rgb in palette.items()}
    colour = min(errors, key=lambda name: float(errors[name]))
    first, last = (np.argwhere(frame).mean(axis=0)[::-1] for frame in (lit[0], lit[-1]))
    shift = last - first
    motion = max(MOTIONS, key=lambda name: shift @ MOTIONS[name])
    is_straight = np.abs(shift).max() > max(5, 2 * np.abs(shift).min())
    return colour if errors[colour] < 70 else None, motion if is_straight else None


def random_moves(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A start (x, y), and `count` moves (dx, dy) in pixels that keep a shape in view. They turn every 4 frames."""
    low, high, reach = 7, SIDE - 7, 6
    corners = [rng.uniform(low, high, 2)]
    while 4 * (len(corners) - 1) < count:
        corners.append(rng.uniform(np.maximum(corners[-1] - reach, low), np.minimum(corners[-1] + reach, high)))
    return corners[0], np.diff(corners, axis=0).repeat(4, axis=0)[:count] / 4


def centre_of(frames: np.ndarray) -> np.ndarray:
    """Where the shape is in each of uint8 [..., side, side, 3], as (x, y). In an empty frame, the middle."""
    weight = np.clip(np.abs(frames - BACKGROUND).max(axis=-1) - 60, 1e-6, None)
    profiles = np.stack([weight.sum(axis=-2), weight.sum(axis=-1)], axis=-2)
    return profiles @ (np.arange(SIDE) + 0.5) / profiles.sum(axis=-1)
