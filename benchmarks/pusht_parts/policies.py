"""Scripted PushT policies of graded skill. They read the block's pose from the pixels, and keep no state.

A point is a complex number, x + iy, in the simulator's units. An action is the point that the agent moves to.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.sparse.csgraph import shortest_path

ARENA = 512
AGENT_RADIUS = 15
BLOCK_COLOR = np.array([143, 163, 184])
BLOCK_INERTIA = 3000  # for a mass of 1
CENTER_OF_MASS = 45j  # These are in the block's own frame.
CENTROID = 40.7j
CORNERS = np.array([-60, 60, 60 + 30j, 15 + 30j, 15 + 120j, -15 + 120j, -15 + 30j, -60 + 30j])
WAYPOINTS = np.array([-92 - 32j, -32j, 92 - 32j, 95 + 60j, 50 + 152j, -50 + 152j, -95 + 60j, 55 + 70j, -55 + 70j])
STAND_OFF = AGENT_RADIUS + 14  # from the edge, before a push
PUSH_LENGTHS = np.array([8, 20, 40, 65])
ANGLES = np.linspace(-np.pi, np.pi, 180, endpoint=False)
Policy = Callable[[Mapping], np.ndarray]


class Pose(NamedTuple):
    origin: complex
    angle: float

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return self.origin + np.exp(1j * self.angle) * points

    def to_own(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) * np.exp(-1j * self.angle)


GOAL = Pose(256 + 256j, np.pi / 4)


def distance_to_block(points: np.ndarray) -> np.ndarray:
    across = np.abs(points.real)
    to_bar = np.hypot((across - 60).clip(0), (np.abs(points.imag - 15) - 15).clip(0))
    to_stem = np.hypot((across - 15).clip(0), (np.abs(points.imag - 75) - 45).clip(0))
    return np.minimum(to_bar, to_stem)


def _contacts() -> tuple[np.ndarray, np.ndarray]:
    """Points on the outline that the agent can reach, and the direction of a push on each."""
    edges = np.roll(CORNERS, -1) - CORNERS
    points = (CORNERS[:, None] + edges[:, None] * np.array([0.1, 0.3, 0.5, 0.7, 0.9])).flatten()
    directions = (1j * edges / np.abs(edges)).repeat(5)
    is_reachable = distance_to_block(points - STAND_OFF * directions) > AGENT_RADIUS + 6
    return points[is_reachable], directions[is_reachable]


CONTACTS, DIRECTIONS = _contacts()
GRID = (np.arange(-55, 60, 10) + 1j * np.arange(5, 120, 10)[:, None]).flatten()
INSIDE = GRID[distance_to_block(GRID) == 0]
STOPS = np.concatenate([CONTACTS - STAND_OFF * DIRECTIONS, WAYPOINTS])


def is_clear(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    on_the_way = start[..., None] + (end - start)[..., None] * np.linspace(0.15, 1, 12)
    return distance_to_block(on_the_way).min(axis=-1) > AGENT_RADIUS + 2


MOVES_BETWEEN_STOPS = shortest_path(is_clear(STOPS[:, None], STOPS[None]), unweighted=True)


def _corners_after_pushes() -> np.ndarray:
    """[contacts, lengths, corners]. The block has no momentum, and the agent no friction."""
    lever = (np.conj(CONTACTS - CENTER_OF_MASS) * DIRECTIONS).imag[:, None]
    impulse = PUSH_LENGTHS / (1 + lever**2 / BLOCK_INERTIA)
    turn = np.exp(1j * impulse * lever / BLOCK_INERTIA)
    center = CENTER_OF_MASS + impulse * DIRECTIONS[:, None]
    return center[..., None] + turn[..., None] * (CORNERS - CENTER_OF_MASS)


CORNERS_AFTER_PUSHES = _corners_after_pushes()


def read_pose(picture: np.ndarray) -> Pose:
    pixel = ARENA / len(picture)
    likeness = np.exp(-np.square(picture - BLOCK_COLOR).sum(axis=-1) / 50**2)
    weights = likeness * (likeness > 0.3) + 1e-9
    rows, columns = np.indices(likeness.shape) + 0.5
    centroid = pixel * np.average(columns + 1j * rows, weights=weights)
    points = (centroid + np.exp(1j * ANGLES)[:, None] * (INSIDE - CENTROID)) / pixel
    fits = map_coordinates(likeness, [points.imag - 0.5, points.real - 0.5], order=1).sum(axis=1)
    angle = ANGLES[fits.argmax()]
    return Pose(centroid - np.exp(1j * angle) * CENTROID, angle)


def push_towards(goal: Pose, block: Pose, agent: complex, longest: float = np.inf) -> complex:
    """Take the push that gains most for the moves that it needs, and walk round the block to it."""
    own_agent = block.to_own(np.array(agent))
    wanted = block.to_own(goal.to_world(CORNERS))
    gains = np.abs(CORNERS - wanted).mean() - np.abs(CORNERS_AFTER_PUSHES - wanted).mean(axis=-1)
    gains[:, longest < PUSH_LENGTHS] = -np.inf

    offset = (own_agent - CONTACTS) / DIRECTIONS
    is_in_place = (np.abs(offset.imag) < 10) & (offset.real < 0) & (offset.real > -2 * STAND_OFF)
    world_stops = block.to_world(STOPS)
    is_in_arena = np.maximum(np.abs(world_stops.real - 256), np.abs(world_stops.imag - 256)) < 250
    first_moves = np.where(is_clear(own_agent, STOPS) & is_in_arena, 1 + np.abs(STOPS - own_agent) / 2000, 9)
    routes = first_moves[:, None] + MOVES_BETWEEN_STOPS[:, : len(CONTACTS)]
    moves = np.where(is_in_place, 0, routes.min(axis=0))
    contact = (is_in_arena[: len(CONTACTS)] * gains.max(axis=1) / (1 + moves)).argmax()

    if gains[contact].max() < 1:
        return agent
    if not is_in_place[contact]:
        return world_stops[routes[:, contact].argmin()]
    length = PUSH_LENGTHS[gains[contact].argmax()]
    return complex(block.to_world(CONTACTS[contact] + (length - AGENT_RADIUS) * DIRECTIONS[contact]))


def _scatter(agent: complex) -> complex:
    """Standard normal noise that follows from the agent's place, so that a policy needs no state."""
    rng = np.random.default_rng([round(abs(agent.real) * 10), round(abs(agent.imag) * 10)])
    return complex(*rng.standard_normal(2))


def _noisy(spread: float, block: Pose, agent: complex) -> complex:
    return push_towards(GOAL, block, agent) + spread * _scatter(agent)


def _jostle(block: Pose, agent: complex) -> complex:
    return complex(block.to_world(np.array(CENTROID + 70 * _scatter(agent))))


def _as_policy(choose: Callable[[Pose, complex], complex]) -> Policy:
    def policy(observation: Mapping) -> np.ndarray:
        (pictures,) = observation["pixels"].values()
        agents = [complex(*position) for position in observation["agent_pos"]]
        targets = np.array(list(map(choose, map(read_pose, pictures), agents)))
        return np.stack([targets.real, targets.imag], axis=1).clip(5, ARENA - 5)

    return policy


expert = _as_policy(partial(push_towards, GOAL))
noisy = _as_policy(partial(_noisy, 15))
very_noisy = _as_policy(partial(_noisy, 40))
timid = _as_policy(partial(push_towards, GOAL, longest=20))
near_miss = _as_policy(partial(push_towards, Pose(286 + 266j, np.pi / 2)))
wrong_goal = _as_policy(partial(push_towards, Pose(380 + 330j, -np.pi / 2)))
jostle = _as_policy(_jostle)
idle = _as_policy(lambda block, agent: agent)
