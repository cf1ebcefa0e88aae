"""Whether actions are targets or changes, which decides how one of them is spread over several steps."""

from dataclasses import replace

import numpy as np
import torch

from cosmos25.data.cache.reader import Cache
from cosmos25.errors import InputError
from cosmos25.model.actions import CHANGES, TARGETS, Normalizer, find_grippers

MOST_CLIPS = 256
CLOSE = 0.5  # An action explains the next state if it leaves less than this share of the spread.


def infer_action_type(cache: Cache) -> str | None:
    """From the states, where each number has one of its own. Velocities and forces are neither kind."""
    actions, states = cache.manifest.actions, cache.manifest.states
    if actions and actions.scale:  # Bridge's are worked out as moves.
        return CHANGES
    if not (actions and states and actions.size == states.size):
        return None
    clips = sample_clips(cache)
    by_frame = torch.cat([clip["actions"] for clip in clips]).unflatten(1, (-1, actions.size))
    before = torch.cat([clip["states"][:-1] for clip in clips])
    after = torch.cat([clip["states"][1:] for clip in clips])
    moves = after - before
    has_moved = moves.abs().amax(0) > 0

    def explains_most(error: torch.Tensor, spread: torch.Tensor) -> bool:
        return bool((error.abs().mean(0) < CLOSE * spread)[has_moved].float().mean() > 0.5)

    if explains_most(by_frame.sum(dim=1) - moves, moves.abs().mean(0)):
        return CHANGES
    return TARGETS if explains_most(by_frame[:, -1] - after, after.std(0)) else None


def sample_clips(cache: Cache) -> list[dict[str, torch.Tensor]]:
    positions = np.linspace(0, len(cache.rows) - 1, min(MOST_CLIPS, len(cache.rows))).round()
    return [cache.read(cache.rows[int(position)]["extra_file"]) for position in positions]


def with_spread_actions(cache: Cache, action_type: str | None, wanted: Normalizer) -> Cache:
    """For a dataset with fewer actions a frame than the model: each is repeated, and a change is then divided."""
    stored = cache.manifest.robot_columns["actions"]
    frame_skip = wanted.frame_skip
    if stored.frame_skip == frame_skip or action_type == TARGETS:
        return cache
    if action_type is None:
        raise InputError(
            f"{cache.name} has {stored.frame_skip} actions a frame, and the model takes {frame_skip}. Say how to fill"
            " the rest: --action_type targets repeats each action, as suits velocities too, and changes divides it"
        )
    rows = torch.cat([clip["actions"] for clip in sample_clips(cache)])  # already repeated, and in the model's order
    is_gripper = find_grippers(rows.view(-1, stored.size).numpy(), wanted.names)
    repeated = np.arange(frame_skip) * stored.frame_skip // frame_skip
    shares = 1 / np.bincount(repeated)[repeated]
    gain = np.where(is_gripper, 1.0, shares[:, None]).flatten()
    return replace(cache, action_gain=torch.from_numpy(gain).float())
