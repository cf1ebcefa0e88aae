"""What LeRobot's loader gets right on imperfect datasets, and what a large one on the Hub costs."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from data.caches import preview, summary_of
from data.media import encode, listing, mentions, notes_with, numbered, numbers, write_files
from PIL import Image
from runs import reset_accelerate, snapshot, words

import preprocess
from cosmos25 import InputError
from cosmos25.data.cache import builder, hub_push
from cosmos25.data.cache.index import index_names
from cosmos25.data.keys import content_key

CAMERA, LENGTH, TASKS = "observation.images.top", 13, ["Open.", "Lift.", "Drop."]
FLAGS = "--action_column action --num_frames 5 --height 32 --width 32"


def write_v3(folder, count=4, task_of=lambda frame: 0 * frame, drift=0.0, info=None, **keys):
    """Two episodes a table, and one video. A frame's picture and its action both tell its place in the video."""
    episode = np.arange(count)
    frames = pd.DataFrame({"episode_index": episode.repeat(LENGTH), "frame_index": np.tile(range(LENGTH), count)})
    frames = frames.assign(action=[[place, 1.0] for place in frames.index], task_index=task_of(frames.frame_index))
    files = {f"data/{n}.parquet": rows.to_parquet() for n, rows in frames.groupby(frames.episode_index // 2)}
    video = {"chunk_index": 0, "file_index": 0, "from_timestamp": episode * LENGTH / 10 + drift}
    video["to_timestamp"] = video["from_timestamp"] + LENGTH / 10
    columns = {"episode_index": episode, "length": LENGTH, "data/chunk_index": 0, "data/file_index": episode // 2}
    columns |= {"tasks": [[TASKS[task] for task in frames.task_index.unique()]] * count}
    columns |= {f"videos/{CAMERA}/{key}": value for key, value in video.items()}
    files["meta/episodes/0.parquet"] = pd.DataFrame(columns | keys).to_parquet()
    files["meta/tasks.parquet"] = pd.DataFrame({"task_index": range(3)}, index=TASKS).to_parquet()
    features = {CAMERA: {"dtype": "video"}, "action": {"dtype": "float32", "shape": [2], "names": ["x", "y"]}}
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{video_key}/{file_index}.mp4"}
    files["meta/info.json"] = json.dumps(
        {"codebase_version": "v3.0", "fps": 10, "features": features, **paths} | (info or {})
    )
    write_files(folder, files | {f"videos/{CAMERA}/0.mp4": ""})
    encode(folder / f"videos/{CAMERA}/0.mp4", numbered(count * LENGTH), rate=10)
    return folder


def plan(dataset, tmp_path, **flags):
    return preview(dataset, tmp_path / "cache", **{"num_frames": 5, "action_column": ["action"]} | flags)


def episodes(found):
    return [sample.episode_index for sample in found.samples]


def run(capsys, *flags):
    reset_accelerate()
    preprocess.main(preprocess.parse_args(words(FLAGS, "--dataset_name", *flags)))
    return capsys.readouterr().out


@pytest.mark.parametrize("stated", [[0, 0, 0, 0], [1, 1, 0, 0], [7, 8, 9, 9]])
def test_rows_are_found_by_their_episode(tmp_path, hub, stated):
    hub.serve("lab/arm", write_v3(tmp_path, **{"data/file_index": stated}), "dataset")
    for name in (tmp_path, "lab/arm"):
        found = listing(name, action_column=["action"])
        assert [sample.robot["actions"].rows[0, 0] for sample in found.samples] == [0, 13, 26, 39] and not found.skipped


@pytest.mark.parametrize("drift", [0, 0.003, -0.003, 0.045, -0.045])
def test_an_episode_starts_on_its_nearest_frame(tmp_path, drift):
    data = write_v3(tmp_path / "data", drift=drift)
    clips = plan(data, tmp_path).clips
    assert len(clips) == 12
    for clip in clips:
        first = int(clip.robot_arrays()["actions"][0, 0])
        assert numbers(clip.read()) == list(range(first, first + 5))
    by_time = plan(data, tmp_path, action_column=[], fps=10, num_frames=13).clips
    assert [numbers(clip.read()) for clip in by_time] == np.arange(4 * LENGTH).reshape(4, -1).tolist()


def test_a_clip_has_the_tasks_of_its_own_frames(tmp_path):
    data = write_v3(tmp_path / "a", count=1, task_of=lambda frame: frame // 7)
    captions = [clip.captions for clip in plan(data, tmp_path, trigger_word="W").clips]
    assert captions == [("W Open.",), ("W Open.", "W Lift."), ("W Lift.",)]
    by_time = plan(data, tmp_path, action_column=[], fps=10, max_windows=0, window_stride=8).clips
    assert [clip.captions for clip in by_time] == [("Open.",), ("Lift.",)]
    unlisted = write_v3(tmp_path / "c", count=1, task_of=lambda frame: frame // 7, tasks=[["Open."]])
    assert listing(unlisted).samples[0].captions == ("Open.", "Lift.")
    listed_in_vain = write_v3(tmp_path / "b", count=1, tasks=[TASKS])
    assert listing(listed_in_vain).samples[0].captions == ("Open.",)


def test_discarded_episodes_are_left_out(tmp_path):
    found = listing(write_v3(tmp_path, info={"discarded_episode_indices": [0]}, discarded=[False, False, True, False]))
    assert episodes(found) == [1, 3] and notes_with(found, "discarded", "0, 2")


@pytest.mark.parametrize("stated_shape", [[32, 32, 1], [32, 32, 3]])
def test_depth_is_known_by_its_pixels(tmp_path, stated_shape):
    def pictures(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return [{"bytes": file.getvalue(), "path": None}] * 2

    cameras = {"far": pictures(np.full((32, 32), 900, np.uint16)), "front": pictures(numbered(1)[0])}
    features = {"far": {"dtype": "image", "shape": stated_shape}, "front": {"dtype": "image", "shape": [32, 32, 3]}}
    info = {"codebase_version": "v2.1", "fps": 10, "features": features, "data_path": "data/{episode_index}.parquet"}
    files = {"meta/info.json": json.dumps(info), "meta/episodes.jsonl": '{"episode_index": 0, "tasks": ["Go."]}'}
    write_files(tmp_path, files | {"data/0.parquet": pd.DataFrame(cameras).to_parquet()})
    assert [tile.name for tile in listing(tmp_path, tile_cameras=True).samples[0].cameras] == ["front"]
    assert listing(tmp_path, camera=["far"]).samples[0].cameras[0].name == "far"


def test_a_depth_video_is_known_by_its_pixels(tmp_path):
    write_v3(tmp_path, count=1)
    info = json.loads((tmp_path / "meta/info.json").read_text())
    info |= {"features": {"far": {"dtype": "video"}} | info["features"], "video_path": "videos/{video_key}/0.mp4"}
    write_files(tmp_path, {"meta/info.json": json.dumps(info), "videos/far/0.mp4": ""})
    encode(tmp_path / "videos/far/0.mp4", numbered(LENGTH), "-c:v", "ffv1", "-pix_fmt", "gray16le", "-f", "matroska")
    assert [sample.cameras[0].name for sample in listing(tmp_path, camera=["all"]).samples] == [CAMERA]


@pytest.mark.parametrize(("lengths", "is_most"), [([13, 12, 11, 10], True), ([13, 13, 11, 10], False)])
def test_skipping_most_of_the_data_is_the_first_warning(tmp_path, lengths, is_most):
    warnings = summary_of(plan(write_v3(tmp_path / "data", length=lengths), tmp_path)).split("WARNING:")[1:]
    assert ("3 of 4" in warnings[0]) == is_most
    assert mentions(warnings[-1], "episode_000002", "13", "11")


def test_a_dry_run_downloads_only_metadata_and_counts_right(tmp_path, hub):
    data = write_v3(tmp_path / "data")
    hub.serve("lab/arm", data, "dataset")
    summary, real = plan("lab/arm", tmp_path), plan(data, tmp_path)
    assert all(name.startswith("meta/") for name in hub.downloads)
    size = sum(path.stat().st_size for path in [*data.glob("data/*"), *data.glob("videos/*/*")])
    assert f"{size / 1000:.1f} kB in 3 files" in summary_of(summary)
    assert len(summary.clips) == len(real.clips)
    assert (summary.manifest.fps, summary.manifest.actions) == (real.manifest.fps, real.manifest.actions)


@pytest.mark.parametrize(
    ("files", "fetched"),
    [
        ({"a.mp4": "12345", "a.txt": "A."}, ["a.txt"]),
        ({"a.mp4": "12345", "metadata.csv": "file_name,text\na.mp4,A."}, ["metadata.csv"]),
        ({"train-0.tar": "12345", "assets/teaser.png": "1"}, []),
        ({"data/train-0.parquet": "12345"}, []),
    ],
)
def test_no_layout_has_its_footage_downloaded_by_a_dry_run(tmp_path, hub, files, fetched):
    hub.serve("lab/clips", write_files(tmp_path / "data", files), "dataset")
    assert "5 B in 1 file." in summary_of(plan("lab/clips", tmp_path, action_column=[]))
    assert hub.downloads == fetched


def test_a_random_subset_follows_from_its_seed_and_grows_by_adding(tmp_path, hub):
    data = write_v3(tmp_path, count=20)
    subsets = [episodes(listing(data, max_samples=4, shuffle_seed=seed)) for seed in range(30)]
    assert all(len(subset) == 4 and subset == sorted(subset) for subset in subsets)
    assert set().union(*subsets) == set(range(20))
    assert set(subsets[0]) < set(episodes(listing(data, max_samples=9, shuffle_seed=0)))
    hub.serve("lab/arm", data, "dataset")
    assert episodes(listing("lab/arm", max_samples=4, shuffle_seed=0, action_column=["action"])) == subsets[0]
    tables = {name for name in hub.downloads if name.startswith("data/")}
    assert tables == {f"data/{episode // 2}.parquet" for episode in subsets[0]}


def test_a_cap_comes_before_the_caption_files_are_fetched(tmp_path, hub):
    files = {f"{number}.{suffix}": "x" for number in range(9) for suffix in ("mp4", "txt")}
    hub.serve("lab/clips", write_files(tmp_path, files), "dataset")
    found = listing("lab/clips", max_samples=2, shuffle_seed=1)
    stems = [sample.source[0] for sample in found.samples]
    assert stems != ["0", "1"] and sorted(hub.downloads) == [f"{n}.{kind}" for n in stems for kind in ("mp4", "txt")]


def test_a_cap_on_the_hub_keeps_what_it_keeps_on_disk(tmp_path, hub):
    files = {f"{split}/{n}.{suffix}": "x" for split in ("test", "train") for n in range(4) for suffix in ("mp4", "txt")}
    del files["train/0.txt"]
    hub.serve("lab/clips", write_files(tmp_path, files), "dataset")
    for found in (listing(name, max_samples=2) for name in (tmp_path, "lab/clips")):
        assert [sample.source for sample in found.samples] == ["test/0.mp4", "test/1.mp4", "train/1.mp4", "train/2.mp4"]
        assert [skip.source for skip in found.skipped] == ["train/0.mp4"]


def test_a_cap_comes_before_further_shards_are_fetched(tmp_path, hub):
    shard = pd.DataFrame({"video": [{"bytes": b"x", "path": None}] * 2, "text": "A."}).to_parquet()
    hub.serve("lab/shards", write_files(tmp_path, {f"data/train-{n}.parquet": shard for n in range(4)}), "dataset")
    assert len(listing("lab/shards", max_samples=3).samples) == 3
    assert hub.downloads == ["data/train-0.parquet", "data/train-1.parquet"]


def test_an_unchanged_run_plans_nothing_and_any_change_is_seen(tmp_path, capsys, monkeypatch):
    data, cache, plans, plan_clips = write_v3(tmp_path / "data"), tmp_path / "cache", [], builder.plan_clips
    monkeypatch.setattr(builder, "plan_clips", lambda *given: plans.append(1) or plan_clips(*given))
    first = run(capsys, data, "--output_dir", cache)
    files = snapshot(cache)
    assert run(capsys, data, "--output_dir", cache) == first.replace("12 clips and 1 cap", "0 clips and 0 cap") != first
    assert len(plans) == 1 and snapshot(cache) == files
    next(cache.glob("latents/*/*")).write_bytes(b"cut")
    assert "Encoded 1 clips" in run(capsys, data, "--output_dir", cache)
    table = pd.read_parquet(data / "data/1.parquet")
    table.assign(action=table.action + 1).to_parquet(data / "data/1.parquet")
    assert "6 files that no clip uses" in run(capsys, data, "--output_dir", cache)
    encode(data / f"videos/{CAMERA}/0.mp4", numbered(4 * LENGTH, first=1), rate=10)
    assert "Encoded 12 clips" in run(capsys, data, "--output_dir", cache)


@pytest.mark.parametrize("rows", [[], [{"b": 1, "a": ["é"]}], [{"a": 0.5}, {"a": None}]])
def test_an_index_keeps_its_released_name(rows):
    assert index_names({"train": rows}) == {"train": f"index/train-{content_key(rows)[:16]}.parquet"}


def test_too_many_files_for_the_hub_are_refused_before_encoding(tmp_path, hub, capsys, monkeypatch):
    monkeypatch.setattr(hub_push, "FILES_PER_REPOSITORY", 20)
    with pytest.raises(InputError, match="25 .* 20.*--max_samples"):
        run(capsys, write_v3(tmp_path / "data"), "--output_dir", tmp_path / "cache", "--push_to_hub")
    assert not hub.repos and not (tmp_path / "cache").exists()
