"""A small dataset, written by LeRobot. Pixels, actions, states and rewards all tell their episode and frame."""

import numpy as np
from data.media import numbered
from lerobot.datasets.lerobot_dataset import LeRobotDataset

REPO_ID, TASK, FPS = "user/recorded", "Count the frames.", 10
LENGTHS = (30, 33, 27)
JOINTS = ["lift", "pan", "roll"]
CAMERAS = {"observation.images.top": (64, 96), "observation.images.wrist": (32, 64)}
PER_EPISODE, PER_CAMERA = 100, 512
DATA = "--action_column action --reward_column next.reward --tile_cameras --height 32 --width 64 --num_frames 9"
RUN = "--context_frames 5 --max_train_steps 2 --rank 2"
TINT = np.array([1, 0.8, 0.6])


def frames_of(episode, camera, size):
    """Each shows `PER_CAMERA * camera + PER_EPISODE * episode + frame` in tinted stripes."""
    stripes = numbered(LENGTHS[episode], PER_CAMERA * camera + PER_EPISODE * episode)
    return (stripes.repeat(size[0] // 32, axis=1).repeat(size[1] // 32, axis=2) * TINT).astype(np.uint8)


def columns_of(episode):
    frame = np.arange(LENGTHS[episode])
    action = np.stack([np.full_like(frame, episode), frame, -frame / 4], axis=1).astype(np.float32)
    return {
        "action": action,
        "observation.state": action + 50,
        "next.reward": np.float32(episode + frame / 100)[:, None],
        "next.success": (frame >= LENGTHS[episode] - 3)[:, None],
    }


def record(folder, task_of=lambda frame: TASK):
    features = {
        name: {"dtype": "video", "shape": (*size, 3), "names": ["height", "width", "channels"]}
        for name, size in CAMERAS.items()
    }
    for name in ("action", "observation.state"):
        features[name] = {"dtype": "float32", "shape": (3,), "names": JOINTS}
    features["next.reward"] = {"dtype": "float32", "shape": (1,), "names": None}
    features["next.success"] = {"dtype": "bool", "shape": (1,), "names": None}
    dataset = LeRobotDataset.create(REPO_ID, FPS, features, root=folder)
    for episode, length in enumerate(LENGTHS):
        videos = {name: frames_of(episode, camera, size) for camera, (name, size) in enumerate(CAMERAS.items())}
        columns = columns_of(episode) | videos
        for frame in range(length):
            dataset.add_frame({name: values[frame] for name, values in columns.items()} | {"task": task_of(frame)})
        dataset.save_episode(parallel_encoding=False)  # Forking a process that has threads can hang.
    dataset.finalize()
    return folder
