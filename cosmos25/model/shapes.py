"""Draw the miniature's world, a coloured shape that moves, and read colour and motion back from pixels."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cosmos25.storage.video_writer import write_mp4

NUM_FRAMES = 9
SIDE = 32
BACKGROUND = np.array([24, 24, 32])
COLORS = {"red": (235, 30, 30), "green": (30, 225, 40), "blue": (35, 50, 240), "white": (235, 235, 235)}
UNSEEN_COLORS = {"yellow": (240, 225, 30)}  # kept from the transformer, for the quickstart to teach
PALETTE = COLORS | UNSEEN_COLORS
SHAPES = ("ball", "square")
MOTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
RADIUS = 6


def caption(color: str, shape: str, motion: str) -> str:
    return f"A {color} {shape} moves {motion}."


def draw_clip(
    rgb: Sequence[float], shape: str, motion: str, rng: np.random.Generator, varied: bool = False
) -> np.ndarray:
    """uint8 [frames, side, side, 3]. The lane is random; if `varied`, so are the size, the speed and the start."""
    direction = np.array(MOTIONS[motion])
    if varied:
        radius = rng.uniform(5.5, 6.5)
        travel = rng.uniform(10, 13)
        slack = SIDE / 2 - radius - np.abs(direction) * travel / 2
    else:
        radius = RADIUS
        travel = 13
        slack = np.where(direction == 0, 5, 0)
    middle = SIDE / 2 + rng.uniform(-slack, slack)
    centers = middle + np.linspace(-0.5, 0.5, NUM_FRAMES)[:, None] * travel * direction
    return draw_path(rgb, shape, centers, radius)


def draw_path(rgb: Sequence[float], shape: str, centers: np.ndarray, radius: float = RADIUS) -> np.ndarray:
    """A frame for each (x, y) in `centers`."""
    dx = np.abs(np.arange(SIDE)[None, None, :] + 0.5 - centers[:, 0, None, None])
    dy = np.abs(np.arange(SIDE)[None, :, None] + 0.5 - centers[:, 1, None, None])
    distance = np.hypot(dx, dy) if shape == "ball" else 1.1 * np.maximum(dx, dy)  # of about the same area
    coverage = np.clip(radius - distance + 0.5, 0, 1)[..., None]
    return (BACKGROUND + coverage * (np.array(rgb) - BACKGROUND)).round().astype(np.uint8)


def scenes(count: int, colors: Sequence[str] = tuple(COLORS)) -> list[tuple[str, str, str]]:
    """`count` (colour, shape, motion) triples that go round every combination in turn."""
    combinations = itertools.product(colors, SHAPES, MOTIONS)
    return list(itertools.islice(itertools.cycle(combinations), count))


def write_clips(folder: Path, count: int, seed: int, colors: Sequence[str] = tuple(COLORS)) -> None:
    """mp4 files with same-name captions, as a user would bring them."""
    rng = np.random.default_rng(seed)
    for number, (color, shape, motion) in enumerate(scenes(count, colors)):
        write_mp4(folder / f"{number:05}.mp4", draw_clip(PALETTE[color], shape, motion, rng))
        (folder / f"{number:05}.txt").write_text(caption(color, shape, motion))


def judge(clip: np.ndarray) -> tuple[str | None, str | None]:
    """The colour and the motion that a uint8 clip shows; None for either that is not clearly there."""
    is_lit = np.abs(clip - BACKGROUND).max(axis=-1) > 110
    area = is_lit.sum(axis=(1, 2))
    if area.min() < 30 or area.max() > 300:  # A drawn shape covers 95 to 140 pixels.
        return None, None
    return _color_of(clip[is_lit]), _motion_of(is_lit)


def _color_of(pixels: np.ndarray) -> str | None:
    median = np.median(pixels, axis=0)
    errors = {name: float(np.linalg.norm(median - rgb)) for name, rgb in PALETTE.items()}
    nearest = min(errors, key=lambda name: errors[name])
    return nearest if errors[nearest] < 70 else None


def _motion_of(is_lit: np.ndarray) -> str | None:
    down, right = np.argwhere(is_lit[-1]).mean(axis=0) - np.argwhere(is_lit[0]).mean(axis=0)
    shift = np.array([right, down])
    is_straight = np.abs(shift).max() > max(5, 2 * np.abs(shift).min())
    return max(MOTIONS, key=lambda name: shift @ MOTIONS[name]) if is_straight else None


def random_moves(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A start (x, y), and `count` moves (dx, dy) in pixels that keep a shape in view. They turn every 4 frames."""
    low = RADIUS + 1
    high = SIDE - low
    reach = 6  # pixels between two turns, along each axis
    corners = [rng.uniform(low, high, 2)]
    while 4 * (len(corners) - 1) < count:
        corners.append(rng.uniform(np.maximum(corners[-1] - reach, low), np.minimum(corners[-1] + reach, high)))
    return corners[0], np.diff(corners, axis=0).repeat(4, axis=0)[:count] / 4


def center_of(frames: np.ndarray) -> np.ndarray:
    """Where the shape is in each of uint8 [..., side, side, 3], as (x, y). In an empty frame, the middle."""
    weight = np.clip(np.abs(frames - BACKGROUND).max(axis=-1) - 60, 1e-6, None)
    profiles = np.stack([weight.sum(axis=-2), weight.sum(axis=-1)], axis=-2)
    return profiles @ (np.arange(SIDE) + 0.5) / profiles.sum(axis=-1)
