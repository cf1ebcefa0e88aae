"""LeRobot's and Bridge's columns, actions and cameras."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from data.media import listing, mentions, notes_with, write_files

from cosmos25 import InputError
from cosmos25.data.sources.arrays import read_values
from cosmos25.data.sources.bridge import relative_actions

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


def write_lerobot(folder, version, frames=frames_of, kind="video", reworded="task {}", **keys):
    """`keys` are further keys of the episodes, each a list."""
    features = {camera: {"dtype": kind} for camera in CAMERAS}
    features |= {"action": {"dtype": "float32"}, "gripper": {"dtype": "int64"}, "words": {"dtype": "string"}}
    info = {"codebase_version": version, "fps": 10, "features": features}
    episodes = pd.DataFrame({"episode_index": range(3), "length": LENGTHS, "tasks": [[f"task {n}"] for n in range(3)]})
    task_table = pd.DataFrame({"task_index": range(3)}, index=[reworded.format(n) for n in range(3)])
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
    assert list(found.samples[0].per_frame) == ["action"]
    np.testing.assert_array_equal(read_values(found.samples[1])["action"], actions_of(1), strict=True)
    assert [(values["words"], values["reward"]) for values in map(read_values, found.samples)] == [
        ("go 0", 1),
        ("go 1", 0.5),
        ("go 2", 0),
    ]
    with pytest.raises(InputError, match="'pose'.*action, gripper, words"):
        listing(tmp_path, extra_column=["pose"])


@BY_VERSION
def test_lerobot_actions_here_and_on_the_hub(tmp_path, hub, version):
    write_lerobot(tmp_path, version, lambda episode: frames_of(episode)[::-1])  # frame_index gives the order.
    hub.serve("lab/arm", tmp_path, "dataset")
    assert notes_with(listing("lab/arm"), "--action_column action")
    assert not [name for name in hub.downloads if name.startswith("data/")]
    listing("lab/arm", action_column=["action"], max_samples=1)
    assert len([name for name in hub.downloads if name.startswith("data/")]) == 1
    for name in (tmp_path, "lab/arm"):
        found = listing(name, action_column=["gripper", "action"], camera=["top"])
        assert (len(found.samples), found.notes, found.action_scale) == (3, [], None)
        for episode, sample in enumerate(found.samples):
            expected = np.column_stack([np.arange(LENGTHS[episode]) % 2, actions_of(episode)]).astype(np.float32)
            np.testing.assert_array_equal(sample.robot["actions"].rows, expected, strict=True)
            assert sample.fps == 10


def with_action(frames, value):
    return frames.assign(action=[value if row == 2 else action for row, action in enumerate(frames.action)])


@BY_VERSION
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda frames: with_action(frames, np.float32([0, np.inf])), "action.*frame 2"),
        (lambda frames: with_action(frames, np.float32([0, np.nan])), "action.*frame 2"),
        (lambda frames: with_action(frames, None), "action.* 1 "),
        (lambda frames: with_action(frames, np.float32([0])), "column action"),
        (lambda frames: frames.drop(3), "5 .*episode 1.* 6"),
        (lambda frames: frames.assign(frame_index=[0, 1, 2, 2, 4, 5]), "frame_index"),
        (lambda frames: frames.assign(action=list(np.ones((6, 3), "f"))), "actions.* 3 .* 2"),
    ],
    ids=range(7),
)
def test_an_episode_with_bad_actions_is_named_and_skipped(tmp_path, version, damage, cause):
    write_lerobot(tmp_path, version, lambda episode: damage(frames_of(1)) if episode == 1 else frames_of(episode))
    found = listing(tmp_path, action_column=["action"])
    assert [sample.robot["actions"].rows[0, 0] for sample in found.samples] == [0, 200]
    (skip,) = found.skipped
    assert "episode_000001" in skip.source and re.search(cause, skip.cause)


def test_tiles_keep_each_cameras_own_segment(tmp_path):
    found = listing(write_lerobot(tmp_path / "v3", "v3.0"), tile_cameras=True, camera=["wrist", "top"]).samples
    assert [(tile.media.parent.name, tile.segment) for tile in found[1].cameras] == [
        (CAMERAS[1], (1.4, 2)),
        (CAMERAS[0], (0.4, 1)),
    ]
    assert (len(found), found[1].segment) == (3, (1.4, 2))
    (write_lerobot(tmp_path / "v2", "v2.1") / f"videos/{CAMERAS[1]}/episode_000000.mp4").unlink()
    (tmp_path / "v2/data/episode_000001.parquet").unlink()
    found = listing(tmp_path / "v2", tile_cameras=True, action_column=["action"])
    assert [(sample.episode_id, len(sample.cameras)) for sample in found.samples] == [("episode_000002", 2)]
    assert ["is missing" in skip.cause for skip in found.skipped] == [True, True]


def test_bridge_actions_by_hand():
    """The hand faces along y, so a step along y is forward; then it rolls, and then it pitches straight up."""
    half = np.pi / 2
    states = np.array([[0, 0, 0, 0, 0, half], [0, 2, 1, 0.3, 0, half], [0, 2, 1, 0, 0, 0], [0, 2, 1, 0.2, half, 0]])
    actions = relative_actions(states, np.array([0, 0.5, 1, 0]))
    np.testing.assert_allclose(actions[0], [2, 0, 1, 0.3, 0, 0, 0.5], atol=1e-12)
    np.testing.assert_allclose(actions[1], [0, 0, 0, 0, -0.3, -half, 1], atol=1e-12)
    np.testing.assert_allclose(actions[2], [0, 0, 0, 0.2, half, 0, 0], atol=1e-12)


def rotation(angles):
    """Rz Ry Rx, each as the exponential of its cross-product matrix."""
    axes = torch.eye(3, dtype=torch.float64)
    x, y, z = (torch.matrix_exp(angles[n] * torch.linalg.cross(axes, axes[n][None])) for n in range(3))
    return (z @ y @ x).numpy()


def test_each_bridge_action_leads_to_the_next_pose():
    states = np.random.default_rng(0).uniform(-3, 3, (50, 6))
    for before, action, after in zip(states, relative_actions(states, np.zeros(50)), states[1:], strict=False):
        np.testing.assert_allclose(before[:3] + rotation(before[3:]) @ action[:3], after[:3], atol=1e-9)
        np.testing.assert_allclose(rotation(before[3:]) @ rotation(action[3:]), rotation(after[3:]), atol=1e-9)


def test_the_bridge_layout(tmp_path, hub):
    files = {"annotation/train/0.json": "{"}
    for split, label in [("train", "12"), ("val", "left_arm")]:
        videos = [f"videos/{split}/{label}/{camera}.mp4" for camera in ("rgb", "side")]
        episode = {"texts": [f"push {label}"], "videos": [{"video_path": video} for video in videos], "action": [[9]]}
        episode |= {"state": [[0.01 * n, 0, 0, 0, 0, 0, 1] for n in range(3)], "continuous_gripper_state": [0, 1, 0.5]}
        files |= {f"annotation/{split}/{label}.json": json.dumps(episode)} | dict.fromkeys(videos, "")
    hub.serve("lab/bridge", write_files(tmp_path, files), "dataset")
    for name in (tmp_path, "lab/bridge"):
        found = listing(name, action_column=["action"])
        assert [(s.split, s.captions) for s in found.samples] == [
            ("train", ("push 12",)),
            ("validation", ("push left_arm",)),
        ]
        np.testing.assert_allclose(
            found.samples[0].robot["actions"].rows, [[0.01, 0, 0, 0, 0, 0, 1], [0.01, 0, 0, 0, 0, 0, 0.5]]
        )
        assert found.action_scale == (20, 20, 20, 20, 20, 20, 1)
        assert found.skipped[0].source == "annotation/train/0.json"
    found = listing(tmp_path, camera=["all"])
    groups = [sample.episode_id for sample in found.samples]
    assert groups[0] == groups[1] == "episode_000012" != groups[2] == groups[3]
    assert notes_with(found, "--action_column action")
    assert [tile.media.stem for tile in listing(tmp_path, tile_cameras=True).samples[0].cameras] == ["rgb", "side"]
    found = listing(tmp_path, action_column=["state"])
    assert (found.samples[0].robot["actions"].rows.shape, found.action_scale) == ((3, 7), None)


def test_actions_in_a_table_or_beside_the_videos(tmp_path):
    rows = [
        {"video": "a.mp4", "text": "x", "action": "plans/1.csv", "grip": [1, 0]},
        {"video": "b.mp4", "text": "x", "action": [[5, 6]], "grip": [1, 0]},
        {"video": "b.mp4", "text": "x", "action": "jump", "grip": [1, 0]},
    ]
    write_files(tmp_path / "x", {"a.mp4": "", "b.mp4": "", "metadata.json": json.dumps(rows)})
    write_files(tmp_path / "x", {"plans/1.csv": "x,y\n1,2\n3,4"})
    found = listing(tmp_path / "x", action_column=["action", "grip"])
    assert [sample.robot["actions"].rows.tolist() for sample in found.samples] == [[[1, 2, 1], [3, 4, 0]]]
    assert re.search("action.* 1.*grip.* 2", found.skipped[0].cause)
    assert "'jump'" in found.skipped[1].cause
    write_files(tmp_path / "y", {"a.mp4": "", "a.txt": "x", "actions/a.csv": "1,2\n3,4"})
    assert listing(tmp_path / "y", action_column=["action"]).samples[0].robot["actions"].rows.tolist() == [
        [1, 2],
        [3, 4],
    ]
    for name in "xy":
        assert any("--action_column action" in note for note in listing(tmp_path / name).notes)
    with pytest.raises(InputError, match="--tile_cameras"):
        listing(tmp_path / "y", tile_cameras=True)


def test_the_real_robot(shared_clips):
    found = listing(shared_clips / "robot", action_column=["action"])
    assert (len(found.samples), found.skipped, found.samples[0].fps) == (6, [], 30)
    for sample in found.samples:
        table = pd.read_parquet(shared_clips / f"robot/data/chunk-000/{sample.episode_id}.parquet")
        np.testing.assert_array_equal(sample.robot["actions"].rows, np.stack(table["action"]))


@BY_VERSION
def test_lerobot_captions(tmp_path, version):
    def captions(folder, **options):
        found = listing(folder, **options)
        return [caption for sample in found.samples for caption in sample.captions], str(found.notes)

    write_lerobot(tmp_path / "a", version, remarks=["x", "y", "z"])
    assert captions(tmp_path / "a")[0] == ["task 0", "task 1", "task 2"]
    assert captions(tmp_path / "a", caption_column="remarks")[0] == ["x", "y", "z"]
    assert captions(tmp_path / "a", caption_column="words")[0] == ["go 0", "go 1", "go 2"]
    with pytest.raises(InputError, match="'notes'.*remarks"):
        listing(tmp_path / "a", caption_column="notes")

    write_lerobot(tmp_path / "b", version, reworded="new {}", tasks=[[2, 0], [2], [7]])
    assert captions(tmp_path / "b")[0] == ["new 0", "new 1"]  # The frames say which task is theirs.
    assert "task 7" in listing(tmp_path / "b").skipped[0].cause

    write_lerobot(tmp_path / "c", version, reworded="new {}")
    assert captions(tmp_path / "c")[0] == ["new 0", "new 1", "new 2"]
    max((tmp_path / "c/data").iterdir()).unlink()
    texts, notes = captions(tmp_path / "c")
    assert texts == ["new 0", "new 1", "task 2"] and "episode_000002" in notes


@BY_VERSION
def test_lerobot_with_frames_stored_as_images(tmp_path, version):
    def frames(episode):
        images = {
            camera: [{"bytes": f"{camera} {episode} {n}".encode(), "path": "x.png"} for n in range(LENGTHS[episode])]
            for camera in CAMERAS
        }
        return frames_of(episode).assign(**images)

    def contents(media):
        return [bytes(frame.data).decode() for frame in media.frames]

    write_lerobot(tmp_path, version, frames, kind="image")
    sample = listing(tmp_path, action_column=["action"]).samples[1]
    assert contents(sample.media) == [f"{CAMERAS[0]} 1 {n}" for n in range(6)]
    assert (sample.episode_id, sample.media.fps, len(sample.robot["actions"].rows)) == ("episode_000001", 10, 6)
    tiles = listing(tmp_path, tile_cameras=True).samples[2].cameras
    assert [contents(tile.media)[-1] for tile in tiles] == [f"{camera} 2 4" for camera in CAMERAS]


@pytest.mark.parametrize("column", ["file_index", "from_timestamp"])
def test_an_empty_cell_costs_only_its_episode(tmp_path, column):
    found = listing(write_lerobot(tmp_path, "v3.0", **{f"videos/{CAMERAS[0]}/{column}": [0, None, 0]}))
    assert len(found.samples) == 2
    assert mentions(found.skipped[0].cause, "meta/episodes/000.parquet, row 2", f"videos/{CAMERAS[0]}/{column}")


def test_a_folder_of_several_datasets_is_named(tmp_path):
    for name in ("ball", "cube"):
        write_lerobot(tmp_path / name, "v2.1")
    with pytest.raises(InputError, match="ball, cube.*--dataset_name .*@ball"):
        listing(tmp_path, default_caption="x")
    assert len(listing(f"{tmp_path}@ball").samples) == 3
