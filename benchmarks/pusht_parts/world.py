"""The true simulator, gym-pusht, and recordings of it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pygame
from gym_pusht.envs import PushTEnv
from tqdm import tqdm

from benchmarks.pusht_parts.policies import Policy
from cosmos25.data.cache.ground_truth import lossless_video

SIDE = 64
FPS = 10
LOOK_EVERY = 4  # A policy's action is held for so many steps.


class Recording(NamedTuple):
    frames: np.ndarray
    positions: np.ndarray  # of the agent, at each frame
    actions: np.ndarray
    rewards: np.ndarray


def picture_of(env: PushTEnv) -> np.ndarray:
    """The environment's own pixels are not antialiased, which at this size hides a move of eight units."""
    small = pygame.transform.smoothscale(env._draw(), (SIDE, SIDE))
    return pygame.surfarray.array3d(small).swapaxes(0, 1)


def play(policy: Policy, seed: int, num_steps: int, *, every_frame: bool = True) -> Recording:
    """From the environment's own start of that seed. An episode goes on after a success."""
    env = PushTEnv()
    state, _ = env.reset(seed=seed)
    frames = [picture_of(env)]
    positions = [state[:2]]
    actions = []
    rewards = []
    for _ in range(num_steps // LOOK_EVERY):
        (action,) = policy({"pixels": {"image": frames[-1][None]}, "agent_pos": positions[-1][None]})
        for step in range(1, LOOK_EVERY + 1):
            state, reward, *_ = env.step(action)
            if every_frame or step == LOOK_EVERY:
                frames.append(picture_of(env))
            positions.append(state[:2])
            actions.append(action)
            rewards.append(reward)
    return Recording(np.stack(frames), np.stack(positions), np.stack(actions), np.array(rewards))


def record(folder: Path, policies: Sequence[Policy], count: int, num_steps: int) -> None:
    """The policies take turns. Each video is named for its seed."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for seed in tqdm(range(count), desc="recording", mininterval=30):
        recording = play(policies[seed % len(policies)], seed, num_steps)
        (folder / f"{seed}.mkv").write_bytes(lossless_video(recording.frames, FPS))
        row = {
            "file_name": f"{seed}.mkv",
            "text": "Push the block onto the goal.",
            "action": recording.actions.tolist(),
            "position": recording.positions.tolist(),
            "reward": recording.rewards.tolist(),
        }
        lines.append(json.dumps(row))
    (folder / "metadata.jsonl").write_text("\n".join(lines))
