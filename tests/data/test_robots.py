"""LeRobot's and Bridge's columns, actions and cameras."""

import json

import numpy as np
import pandas as pd
import pytest
from data.media import listing, write_files

LENGTHS = [4, 6, 5]
CAMERAS = ["observation.images.top", "observation.images.wrist"]
BY_VERSION = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def actions_of(episode):
    """Each number shows its episode, its frame and its place."""
    return (100 * episode + np.arange(LENGTHS[episode])[:, None] + np.array([0, 0.5])).astype(np.float32)


def frames_of(episode):
    count = LENGTHS[episode]
    columns = {"action": list(actions_of(episode)), "gripper": np.arange(count) % 2, "words": f"go {episode}"}
    return pd.DataFrame(columns | {"episode_index": episode, "frame_index": range(count), "task_index": episode})


def write_lerobot(folder, version, frames=frames_of, kind="video", tasks="task {}", **keys):
    """`keys` are further keys of the episodes, each a list."""
    features = {camera: {"dtype": kind} for camera in CAMERAS}
    features |= {"action": {"dtype": "float32"}, "gripper": {"dtype": "int64"}, "words": {"dtype": "string"}}
    info = {"codebase_version": version, "fps": 10, "features": features}
    episodes = pd.DataFrame({"episode_index": range(3), "length": LENGTHS, "tasks": [[f"task {n}"] for n in range(3)]})
    task_table = pd.DataFrame({"task_index": range(3)}, index=[tasks.format(n) for n in range(3)])
    if version == "v2.1":
        info |= {"data_path": "data/episode_{episode_index:06d}.parquet"}
        info |= {"video_path": "videos/{video_key}/episode_{episode_index:06d}.mp4"}
        files = {f"data/episode_{n:06}.parquet": frames(n).to_parquet() for n in range(3)}
        videos = [f"videos/{camera}/episode_{n:06}.mp4" for camera in CAMERAS for n in range(3)]
        files["meta/episodes.jsonl"] = episodes.assign(**keys).to_json(orient="records", lines=True)
        files["meta/tasks.jsonl"] = task_table.reset_index(names="task").to_json(orient="records", lines=True)
    else:
        info |= {"data_path": "data/{file_index:03d}.parquet", "video_path": "videos/{video_key}/{file_index:03d}.mp4"}
        files = {"data/000.parquet": pd.concat(map(frames, [0, 1])).to_parquet()}
        files |= {"data/001.parquet": frames(2).to_parquet(), "meta/tasks.parquet": task_table.to_parquet()}
        videos = [f"videos/{camera}/000.mp4" for camera in CAMERAS]
        places = {"data/chunk_index": 0, "data/file_index": [0, 0, 1]}
        for offset, camera in enumerate(CAMERAS):
            ends = offset + np.cumsum([0, *LENGTHS]) / 10
            where = {"chunk_index": 0, "file_index": 0, "from_timestamp": ends[:-1], "to_timestamp": ends[1:]}
            places |= {f"videos/{camera}/{key}": value for key, value in where.items()}
        files["meta/episodes/000.parquet"] = episodes.assign(**places | keys).to_parquet()
    files |= dict.fromkeys(videos if kind == "video" else [], "")
    return write_files(folder, files | {"meta/info.json": json.dumps(info)})


@BY_VERSION
def test_lerobot_columns_as_extras(tmp_path, version):
    write_lerobot(tmp_path, version, reward=[1, 0.5, 0])
    found = listing(tmp_path, extra_column=["action", "words", "reward"])
    assert found.per_frame_extras == {"action"}
    np.testing.assert_array_equal(found.samples[1].extras["action"], actions_of(1), strict=True)
    assert [(s.extras["words"], s.extras["reward"]) for s in found.samples] == [("go 0", 1), ("go 1", 0.5), ("go 2", 0)]
    with pytest.raises(SystemExit, match="no column 'pose': choose among action, gripper, words"):
        listing(tmp_path, extra_column=["pose"])
