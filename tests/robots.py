"""Drawn episodes with their actions: as a table, and as LeRobot stores them."""

import json

import numpy as np
import pandas as pd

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


JOINTS = ["lift", "pan", "roll"]
CAMERAS = {"observation.images.high": (48, 64), "observation.images.wrist": (24, 40)}


def arm_actions(episode, length=25):
    """In radians. The joints' means are 1, 0 and -2."""
    return np.random.default_rng(episode).uniform(-0.2, 0.2, (length, 3)).astype(np.float32) + np.float32([1, 0, -2])


def arm_frames(episode, camera, length=25):
    """The first camera is red and the second blue, and both grow brighter with each frame."""
    frames = np.zeros((length, *list(CAMERAS.values())[camera], 3), np.uint8)
    frames[..., 2 * camera] = (100 + 10 * episode + 4 * np.arange(length))[:, None, None]
    return frames


def write_arm(folder, fps=10, order=(0, 1, 2), units=(1, 1, 1, 1)):
    """A LeRobot v2.1 dataset, with an episode for each of `units`, the factors on its actions."""
    features = {camera: {"dtype": "video", "shape": [*size, 3]} for camera, size in CAMERAS.items()}
    numbers = {"dtype": "float32", "shape": [3], "names": [JOINTS[place] for place in order]}
    features |= {"action": numbers, "observation.state": numbers}
    features |= {"next.reward": {"dtype": "float32", "shape": [1]}, "next.success": {"dtype": "bool", "shape": [1]}}
    info = {"codebase_version": "v2.1", "fps": fps, "features": features}
    info["data_path"] = "data/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/{video_key}/episode_{episode_index:06d}.mp4"
    for name in ("meta", "data"):
        (folder / name).mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    episodes = [{"episode_index": number, "length": 25, "tasks": ["Reach."]} for number in range(len(units))]
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
    for episode, factor in enumerate(units):
        actions = factor * arm_actions(episode)[:, order]
        columns = {"action": list(actions), "observation.state": list(np.cumsum(actions, axis=0) - actions)}
        columns |= {"next.reward": np.arange(25, dtype=np.float32), "next.success": np.arange(25) > 20}
        table = pd.DataFrame(columns | {"episode_index": episode, "frame_index": range(25), "task_index": 0})
        table.to_parquet(folder / f"data/episode_{episode:06}.parquet")
        for number, camera in enumerate(CAMERAS):
            write_mp4(folder / f"videos/{camera}/episode_{episode:06}.mp4", arm_frames(episode, number), fps)
    return folder
