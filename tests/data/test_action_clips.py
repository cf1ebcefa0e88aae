"""Actions, tiles, extra data and true frames, from a dataset to a cache. Every video shows its frames' numbers."""

import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from data.caches import index, manifest, preview, run, summary_of
from data.media import difference, encode, gradient, listing, mentions, numbered, numbers, write_files, write_timed
from safetensors.numpy import load_file

from cosmos25 import InputError
from cosmos25.data.cache.ground_truth import read_truth, truth_file
from cosmos25.data.clip import tile_grid
from cosmos25.data.held_out import split_hash
from cosmos25.data.windows import whole_clip
from cosmos25.storage.video_writer import write_mp4

ENDS = np.array([0, 26, 45, 80])
WRIST_LEAD_IN, WRIST_MARK = 7, 512
ACTIONS = ["--action_column", "action"]


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """LeRobot v3.0 at 30 fps. Action i is (i, -i). The wrist's file has its frames later, marked, and in Matroska."""
    folder = tmp_path_factory.mktemp("robot")
    features = {"top": {"dtype": "video"}, "wrist": {"dtype": "video"}, "action": {"dtype": "float32"}}
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{video_key}/{file_index}.mp4"}
    episodes = {"episode_index": range(3), "length": np.diff(ENDS), "tasks": [["go"]] * 3}
    episodes |= {"data/chunk_index": 0, "data/file_index": 0}
    for camera, ends in {"top": ENDS, "wrist": ENDS + WRIST_LEAD_IN}.items():
        times = np.float32(ends / 30)
        where = {"chunk_index": 0, "file_index": 0, "from_timestamp": times[:-1], "to_timestamp": times[1:]}
        episodes |= {f"videos/{camera}/{key}": value for key, value in where.items()}
    episode_of = np.repeat(range(3), np.diff(ENDS))
    frames = {"episode_index": episode_of, "frame_index": np.arange(80) - ENDS[episode_of]}
    frames["action"] = list(np.float32(np.arange(80)[:, None] * [1, -1]))
    files = {
        "meta/info.json": json.dumps({"codebase_version": "v3.0", "fps": 30, "features": features, **paths}),
        "meta/episodes/0.parquet": pd.DataFrame(episodes).to_parquet(),
        "data/0.parquet": pd.DataFrame(frames).to_parquet(),
    }
    write_files(folder, files | {"videos/top/0.mp4": "", "videos/wrist/0.mp4": ""})
    encode(folder / "videos/top/0.mp4", numbered(80), rate=30)
    wrist = numbered(80 + WRIST_LEAD_IN, WRIST_MARK - WRIST_LEAD_IN)
    encode(folder / "videos/wrist/0.mp4", wrist, "-f", "matroska", "-pix_fmt", "yuv420p", rate=30)
    return folder


def planned(dataset, tmp_path, **flags):
    return preview(dataset, tmp_path / "cache", **flags)


def test_actions_line_up_with_pixels_and_windows_chain(robot, tmp_path, encoded):
    cache = tmp_path / "cache"
    run(robot, cache, *ACTIONS, "--extra_column", "action")
    shown = [numbers(clip) for clip in encoded()[0]]
    assert shown == [list(range(first, first + 9)) for first in (0, 8, 16, 26, 34, 45, 53, 61, 69)]
    assert manifest(cache)["fps"] == 30
    described = {"columns": ["action"], "size": 2, "names": None, "frame_skip": 1, "scale": None}
    assert manifest(cache)["actions"] == described
    true_rows = 0
    for frames, row in zip(shown, datasets.load_dataset(str(cache), split="train"), strict=True):
        extra = load_file(cache / row["extra_file"])
        assert extra["actions"].tolist() == [[frame, -frame] for frame in frames[:-1]]
        assert extra["action"][:, 0].tolist() == frames
        if (truth := read_truth(cache, row)) is not None:
            assert numbers(truth) == frames
            true_rows += 1
    assert true_rows == 3 + 2 + 3


@pytest.mark.parametrize(("fps", "skip", "is_rounded"), [(10, 3, False), (16, 2, True)])
def test_skipped_frames_lose_no_action(robot, tmp_path, fps, skip, is_rounded):
    plan = planned(robot, tmp_path, action_column=["action"], fps=fps, window_stride=2)
    assert (plan.manifest.fps, plan.manifest.actions.frame_skip) == (30 / skip, skip)
    assert ("--fps 16" in summary_of(plan)) == is_rounded
    assert len(plan.clips) == {3: 3, 2: 9}[skip]
    for clip in plan.clips:
        frames = numbers(clip.read())
        assert np.diff(frames).tolist() == [skip] * 8
        assert clip.robot_arrays()["actions"][:, ::2].tolist() == [
            list(range(frame, frame + skip)) for frame in frames[:-1]
        ]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--fps", 60], "--fps 60.* 30"), (["--num_frames", 1], "--num_frames 5")]
)
def test_what_actions_cannot_go_with(robot, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run(robot, tmp_path / "cache", *ACTIONS, *flags)


@pytest.mark.parametrize("flags", [{"action_column": ["action"]}, {"max_windows": 0, "extra_column": ["action"]}])
def test_tiled_cameras_are_in_step(robot, tmp_path, flags):
    clips = planned(robot, tmp_path, width=64, tile_cameras=True, **flags).clips
    assert len(clips) >= 4
    for clip in clips:
        top, wrist = map(numbers, np.split(clip.read(), 2, axis=2))
        assert [number - WRIST_MARK for number in wrist] == top
        assert top == (clip.frame_numbers() + ENDS[int(clip.source[-1])]).tolist()


def test_the_manifest_names_the_cameras_at_their_own_sizes(robot, tmp_path):
    folder = shutil.copytree(robot, tmp_path / "robot")
    encode(folder / "videos/wrist/0.mp4", gradient(80 + WRIST_LEAD_IN, 48, 64), "-vf", "setsar=2", rate=30)
    top, wrist = {"name": "top", "height": 32, "width": 32}, {"name": "wrist", "height": 48, "width": 128}
    for flags, expected in [
        ({}, ([top], False)),
        ({"camera": ["all"]}, ([top, wrist], False)),
        ({"camera": ["wrist"], "tile_cameras": True}, ([wrist], False)),
        ({"camera": ["wrist", "top"], "tile_cameras": True}, ([wrist, top], True)),
    ]:
        said = json.loads(planned(folder, tmp_path, decode=False, **flags).manifest.to_json())
        assert (said["cameras"], said["tiled"]) == expected


def test_the_grid_of_tiles():
    assert [tile_grid(count, 4 / 3, 5 / 4) for count in (1, 3, 4)] == [(1, 1), (2, 2), (2, 2)]
    assert (tile_grid(2, 1, 2), tile_grid(2, 2, 1), tile_grid(3, 1, 3)) == ((1, 2), (2, 1), (1, 3))


def test_a_whole_episode_is_read_as_its_clips_are(robot):
    sample = listing(robot, action_column=["action"], tile_cameras=True).samples[1]
    clip = whole_clip(sample, 32, 64, fps=16, frame_skip=4, resize=False, max_frames=None)
    frames, actions = clip.read(), clip.robot_arrays()["actions"]
    assert numbers(np.stack(list(frames))[:, :, :32]) == [26, 30, 34, 38, 42]
    assert actions[:, ::2].flatten().tolist() == list(range(26, 42))


def test_uneven_frames_go_by_index_and_misfits_are_named(tmp_path):
    lengths = {"a.mkv": 9, "b.mp4": 10, "c.mp4": 9, "long.mp4": 14, "fast.mp4": 9}
    for name in ("b.mp4", "c.mp4", "long.mp4"):
        write_mp4(tmp_path / name, numbered(10), 10)
    write_mp4(tmp_path / "fast.mp4", numbered(10), 20)
    write_timed(tmp_path / "a.mkv", [0, 20, 60, 300, 340, 500, 600, 790, 800, 900])
    rows = [{"file_name": name, "text": "go", "action": [[n] for n in range(count)]} for name, count in lengths.items()]
    write_files(tmp_path, {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    plan = planned(tmp_path, tmp_path, action_column=["action"])
    assert [numbers(clip.read()) for clip in plan.clips] == [list(range(9))] * 3
    causes = {skip.source: skip.cause for skip in plan.skipped}
    assert mentions(causes["long.mp4"], "10", "14")
    assert mentions(causes["fast.mp4"], "20", "10")


def test_bridge_frames_are_resized_and_not_cropped(tmp_path, encoded):
    episode = {"texts": ["go"], "videos": [{"video_path": "0.mp4"}], "continuous_gripper_state": [0.5] * 9}
    folder = write_files(
        tmp_path / "bridge", {"annotation/train/0.json": json.dumps(episode | {"state": [[0] * 7] * 9})}
    )
    write_mp4(folder / "0.mp4", gradient(9, 48, 96), 3)
    run(folder, tmp_path / "cache", *ACTIONS)
    assert difference(encoded()[0][0], gradient(9, 32, 32)) < 3
    said = manifest(tmp_path / "cache")
    assert (said["fps"], said["framing"], said["actions"]["scale"]) == (3, "resize", [20] * 6 + [1])
    assert (said["cameras"], said["tiled"]) == ([{"name": "0", "height": 48, "width": 96}], False)


def test_a_changed_mask_encodes_no_video(tmp_path, encoded):
    folder = write_files(
        tmp_path / "in", {"metadata.csv": "file_name,text,mask,weight,place\na.mp4,go,a.npy,2,Orléans"}
    )
    write_mp4(folder / "a.mp4", numbered(9))
    cache, flags = tmp_path / "cache", ["--extra_column", "mask", "weight", "place", "--trigger_word", "TOK"]
    for mask, new_clips in ((np.eye(4, dtype=bool), 1), (np.zeros((4, 4), bool), 0)):
        np.save(folder / "a.npy", mask)
        run(folder, cache, *flags, "--prune")
        (row,) = datasets.load_dataset(str(cache), split="train")
        extra = load_file(cache / row["extra_file"])
        assert (extra["mask"].tolist(), extra["weight"].tolist()) == (mask.tolist(), 2)
        assert (json.loads(row["extra_text"]), len(encoded()[0])) == ({"place": "Orléans"}, new_clips)
    assert (manifest(cache)["extras"], manifest(cache)["trigger_word"]) == (flags[1:4], "TOK")
    (file,) = cache.glob("extra/*/*")
    sound = file.read_bytes()
    file.write_bytes(sound[:-1] + b"\1")
    run(folder, cache, *flags)
    assert file.read_bytes() == sound
    plan = planned(folder, tmp_path, extra_column=flags[1:4], trigger_word="TOK", decode=False)
    assert json.loads(plan.manifest.to_json()) == manifest(cache)


def test_true_frames_are_kept_exactly_for_the_groups_held_out_first(tmp_path, encoded):
    for number in range(6):
        write_mp4(tmp_path / f"in/{number}.mp4", np.random.default_rng(number).integers(0, 255, (9, 32, 32, 3), "u1"))
    cache = tmp_path / "cache"
    run(tmp_path / "in", cache, "--default_caption", "x")
    rows, pixels = index(cache), encoded()[0]
    first = sorted(range(6), key=lambda number: split_hash(rows.source[number]))[:4]
    cut = cache / truth_file(rows.latent_file[first[0]])
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    assert read_truth(cache, rows.iloc[first[0]]) is None
    run(tmp_path / "in", cache, "--default_caption", "x")
    assert encoded() == ([], [])
    for number, row in rows.iterrows():
        truth = read_truth(cache, row)
        assert np.array_equal(truth, pixels[number]) if number in first else truth is None
