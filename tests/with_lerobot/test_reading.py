"""Our frames, actions and tasks against those of LeRobot's loader, on datasets that it wrote, merged and edited."""

import shutil

import numpy as np
import pandas as pd
import pytest
from data.media import difference, numbers
from lerobot.datasets import dataset_tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from with_lerobot.recording import CAMERAS, REPO_ID, TASK, record

from cosmos25.data.cache.builder import CacheBuilder
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.clip import Bucket

CAMERA, (HEIGHT, WIDTH) = next(iter(CAMERAS.items()))


def load(folder, **options):
    return LeRobotDataset(REPO_ID, root=folder, video_backend="pyav", **options)


def edit_episodes(recorded, folder, change):
    shutil.copytree(recorded, folder)
    for file in folder.glob("meta/episodes/*/*.parquet"):
        change(pd.read_parquet(file)).to_parquet(file)


def merged(recorded, folder, **options):
    other = record(folder.with_name("other"), task_of=lambda frame: "Stop." if frame > 13 else TASK)
    dataset_tools.merge_datasets([load(recorded), load(other)], REPO_ID, folder, **options)


def merged_with_a_stale_index(recorded, folder):
    merged(recorded, folder.with_name("sound"), concatenate_data=False, concatenate_videos=False)
    assert len(list(folder.with_name("sound").glob("data/*/*.parquet"))) == 2
    edit_episodes(folder.with_name("sound"), folder, lambda episodes: episodes.assign(**{"data/file_index": 0}))


def late(recorded, folder):
    ends = [f"videos/{camera}/{end}_timestamp" for camera in CAMERAS for end in ("from", "to")]
    edit_episodes(recorded, folder, lambda episodes: episodes.assign(**{end: episodes[end] + 0.003 for end in ends}))


def reworded(recorded, folder):
    dataset_tools.modify_tasks(load(shutil.copytree(recorded, folder)), episode_tasks={1: "Count again."})


def shortened(recorded, folder):
    dataset_tools.delete_episodes(load(recorded), [1], folder, REPO_ID)


@pytest.mark.parametrize("make", [shutil.copytree, merged, merged_with_a_stale_index, late, reworded, shortened])
def test_clips_hold_what_lerobots_loader_gives(recorded, tmp_path, make):
    make(recorded, tmp_path / "data")
    theirs = load(tmp_path / "data", tolerance_s=0.01)
    flags = {"buckets": [Bucket(9, HEIGHT, WIDTH)], "action_column": ["action"], "camera": [CAMERA]}
    ours = CacheBuilder(CacheOptions(str(tmp_path / "data"), output_dir=tmp_path / "cache", **flags)).preview()
    starts = []
    for each in theirs.meta.episodes:
        last = each["dataset_to_index"] - 9  # With next.success, a clip ends where the episode does.
        starts += [*range(each["dataset_from_index"], last, 8), last]
    assert not ours.skipped
    for clip, first in zip(ours.clips, starts, strict=True):
        rows = [theirs[index] for index in range(first, first + 9)]
        frames = np.stack([row[CAMERA].permute(1, 2, 0).numpy() * 255 for row in rows])
        pixels = clip.read()
        assert numbers(pixels[:, :, ::3]) == numbers(frames[:, :, ::3]) and difference(pixels, frames) < 1
        assert np.array_equal(clip.robot_arrays()["actions"], np.stack([row["action"] for row in rows[:-1]]))
        assert set(clip.captions) == {row["task"] for row in rows}
