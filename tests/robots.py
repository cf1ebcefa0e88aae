"""A table of drawn episodes with their actions."""

import json

import numpy as np

from cosmos25.storage.video_writer import write_mp4


def write_robot(folder, size=3, episodes=5):
    """A square that moves by the first two numbers. The third never changes."""
    rng, rows = np.random.default_rng(size), []
    for number in range(episodes):
        actions = np.c_[rng.integers(-1, 2, (16, 2)), np.full((16, size - 2), 7)] * 100.0
        corners = 12 + np.r_[[[0, 0]], np.cumsum(actions[:, :2] / 100, axis=0)].astype(int)
        frames = np.zeros((17, 32, 32, 3), np.uint8)
        for frame, (x, y) in zip(frames, corners, strict=True):
            frame[y : y + 8, x : x + 8] = 230
        write_mp4(folder / f"{number}.mp4", frames)
        rows.append(json.dumps({"file_name": f"{number}.mp4", "caption": "A square.", "action": actions.tolist()}))
    (folder / "metadata.jsonl").write_text("\n".join(rows))
