"""--aligned_column. Every video shows its frames' numbers, and row i of every array holds i."""

import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from data.caches import index, manifest, preview, run
from data.media import encode, gradient, listing, mentions, notes_with, numbered, numbers, write_files, write_timed
from data.test_extras import npy, png
from data.test_robots import CAMERAS, LENGTHS, frames_of, write_lerobot
from safetensors.numpy import load_file

from cosmos25 import InputError
from cosmos25.data.frames import shots
from cosmos25.data.samples import ClipError
from cosmos25.data.windows import whole_clip
from cosmos25.storage.video_writer import write_mp4

MARK = 512  # Added to the numbers that a control video shows.
ALIGNED = ["--aligned_column", "depth", "pose"]


def read_aligned(sample, num_frames, **options):
    return whole_clip(sample, max_frames=num_frames, **options).read_extras()


def write_take(folder, name="a", count=60, depth="depth/{}.mp4", rate=30):
    """The control video is larger than the clip, and states another rate."""
    write_mp4(folder / f"{name}.mp4", numbered(count), rate)
    write_mp4(folder / depth.format(name), numbered(count, MARK).repeat(2, axis=1).repeat(2, axis=2), 7)
    return write_files(folder, {f"{name}.txt": "go", f"{name}.pose.npy": npy(np.arange(count)[:, None] * [1, -1])})


def planned(folder, columns=("depth", "pose"), num_frames=9, **flags):
    return preview(
        folder, folder / "cache", num_frames=num_frames, aligned_column=columns, **{"max_windows": 0} | flags
    )


def assert_in_step(plan, count):
    assert (len(plan.clips), plan.skipped) == (count, [])
    for clip in plan.clips:
        frames = numbers(clip.read())
        assert [number - MARK for number in numbers(clip.aligned["depth"].read())] == frames
        assert clip.read_extras()["pose"][:, 0].tolist() == frames


@pytest.mark.parametrize(
    ("flags", "count"),
    [({}, 3), ({"fps": 50}, 11), ({"fps": 12, "window_stride": 5}, 4), ({"action_column": ["pose"], "fps": 10}, 2)],
)
def test_rows_and_frames_follow_the_rate_the_windows_and_skipping(tmp_path, flags, count):
    assert_in_step(planned(write_take(tmp_path), **flags), count)


def test_they_follow_uneven_frames_and_shots(tmp_path, monkeypatch):
    monkeypatch.setattr(shots, "CUT_SCORE", 100)  # Only the jump in time is a cut, and not each new number.
    write_take(tmp_path, count=24)
    times = np.cumsum([0, *[40, 90, 55] * 4, 2000, *[70, 50] * 5])
    write_timed(tmp_path / "a.mp4", times.tolist())
    plan = planned(tmp_path, split_scenes=True, num_frames=5)
    assert max(clip.start_seconds for clip in plan.clips) > 2
    assert_in_step(plan, len(plan.clips))


def test_a_segment_takes_the_rows_of_its_file_or_its_own(tmp_path):
    write_take(tmp_path)
    row = {"file_name": "a.mp4", "text": "go", "depth": "depth/a.mp4", "start_seconds": 1, "end_seconds": 1.7}
    rows = [row | {"pose": pose} for pose in ("a.pose.npy", [[number] for number in range(30, 51)])]
    plan = planned(write_files(tmp_path, {"metadata.json": json.dumps(rows)}))
    assert numbers(plan.clips[0].read())[0] == 30
    assert_in_step(plan, 2)


@pytest.mark.parametrize("depth", ["{}.depth.mp4", "depths/{}.mp4"])
def test_a_side_video_is_no_clip(tmp_path, depth):
    plan = planned(write_take(tmp_path, depth=depth), default_caption="x")
    assert_in_step(plan, 3)
    assert plan.manifest.aligned == {"depth": "video", "pose": "array"}


def test_embedded_videos_and_arrays(tmp_path):
    files = write_take(tmp_path / "files")
    cells = {"video": "a.mp4", "depth": "depth/a.mp4", "pose": "a.pose.npy"}
    table = pd.DataFrame([{"text": "go"} | {column: (files / name).read_bytes() for column, name in cells.items()}])
    assert_in_step(planned(write_files(tmp_path / "in", {"t.parquet": table.to_parquet()})), 3)


def test_tables_of_rows_go_by_name(tmp_path):
    table = pd.DataFrame({"frame": range(60), "x": range(60), "y": 7})
    for name, columns in {"a": ["x", "frame", "y"], "b": ["y", "x"]}.items():
        (write_take(tmp_path, name) / f"{name}.pose.npy").unlink()
        table[columns].to_csv(tmp_path / f"{name}.pose.csv", index=False)
    assert_in_step(planned(tmp_path), 6)


@pytest.mark.parametrize(("version", "kind"), [("v2.1", "video"), ("v3.0", "video"), ("v3.0", "image")])
def test_a_lerobot_camera_and_column(tmp_path, hub, version, kind):
    firsts = np.cumsum([0, *LENGTHS])

    def frames(episode):
        shown = {camera: numbered(LENGTHS[episode], firsts[episode] + MARK * n) for n, camera in enumerate(CAMERAS)}
        images = {camera: [{"bytes": png(frame), "path": ""} for frame in each] for camera, each in shown.items()}
        return frames_of(episode).assign(**images if kind == "image" else {})

    folder = write_lerobot(tmp_path / "arm", version, frames, kind)
    for path in folder.glob("videos/*/*.mp4"):
        camera, episode = CAMERAS.index(path.parent.name), int(path.stem[-1])
        count, first = (LENGTHS[episode], firsts[episode]) if version == "v2.1" else (15 + 10 * camera, -10 * camera)
        encode(path, numbered(count, first + MARK * camera), rate=10)
    hub.serve("lab/arm", folder, "dataset")
    for name in (folder, "lab/arm"):
        found = listing(name, aligned_column=["top", "action"], camera=["all"])
        assert [[tile.name for tile in sample.cameras] for sample in found.samples] == [CAMERAS[1:]] * 3
        sample = listing(name, aligned_column=["wrist", "action"]).samples[1]
        extras = read_aligned(sample, height=32, width=32, fps=10, frame_skip=2, resize=False, num_frames=None)
        assert numbers(extras["wrist"]) == [MARK + 4, MARK + 6, MARK + 8]
        assert extras["action"][:, 0].tolist() == [100, 102, 104]
    with pytest.raises(InputError, match="--aligned_column"):
        listing(folder, extra_column=CAMERAS[1:])


@pytest.mark.parametrize("is_listed", [False, True])
def test_what_does_not_fit_skips_its_clip_with_the_cause(tmp_path, is_listed):
    for name in "abcdef":
        write_take(tmp_path, name)
    write_mp4(tmp_path / "depth/b.mp4", numbered(59))
    (tmp_path / "depth/c.mp4").unlink()
    write_files(tmp_path, {"depth/d.mp4": "broken", "e.pose.npy": npy(np.zeros(61))})
    write_mp4(tmp_path / "depth/f.mp4", np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), "u1"))
    data = (tmp_path / "depth/f.mp4").read_bytes()
    (tmp_path / "depth/f.mp4").write_bytes(data[:8000] + bytes(20000) + data[28000:])
    if is_listed:
        rows = "".join(f"{name}.mp4,go,depth/{name}.mp4\n" for name in "abcdef")
        write_files(tmp_path, {"metadata.csv": "file_name,text,depth\n" + rows})
    plan = planned(tmp_path, max_windows=1)
    assert [clip.source for clip in plan.clips] == ["a.mp4"]
    causes = {skip.source[0]: skip.cause for skip in plan.skipped}
    assert mentions(causes["b"], "60", "depth", "59")
    assert ("depth/c.mp4" if is_listed else "depth") in causes["c"]
    assert mentions(causes["d"], "depth", "damaged") and mentions(causes["f"], "depth", "damaged")
    assert mentions(causes["e"], "60", "pose", "61")


@pytest.mark.parametrize("column", ["depth", "unused"])
def test_a_control_video_does_not_stand_in_for_its_missing_clip(tmp_path, column):
    write_take(write_take(tmp_path), "b")
    (tmp_path / "b.mp4").unlink()
    write_files(tmp_path, {"t.csv": f"video,text,{column}\na.mp4,go,depth/a.mp4\nb.mp4,go,depth/b.mp4"})
    found = listing(tmp_path / "t.csv", aligned_column=["depth"])
    assert ([sample.source for sample in found.samples], len(found.skipped)) == (["a.mp4"], 1)


def test_latents_are_those_of_the_video_as_a_clip_and_only_what_changed_is_encoded(tmp_path, encoded, hub, capsys):
    folder, cache = write_take(tmp_path / "in", count=18, rate=16), tmp_path / "cache"
    flags = [*ALIGNED, "--max_windows", 0, "--prune"]
    run(folder, cache, *flags, "--dry_run")
    assert not cache.exists() and "aligned videos: 2" in capsys.readouterr().out
    run(folder, cache, *flags)
    assert sorted(numbers(clip)[0] for clip in encoded()[0]) == [0, 9, MARK, MARK + 9]
    assert (manifest(cache)["aligned"], manifest(cache)["format_version"]) == ({"depth": "video", "pose": "array"}, 1)
    run(folder / "depth", tmp_path / "plain", "--default_caption", "go", "--fps", 7, "--max_windows", 0)
    rows = datasets.load_dataset(str(cache), split="train")
    for first, row, plain in zip((0, 9), rows, index(tmp_path / "plain").latent_file, strict=True):
        extra = load_file(cache / row["extra_file"])
        assert extra["pose"][:, 0].tolist() == list(range(first, first + 9))
        assert extra["depth"].shape == load_file(cache / row["latent_file"])["latents"].shape
        np.testing.assert_array_equal(extra["depth"], load_file(tmp_path / "plain" / plain)["latents"], strict=True)

    encoded()
    files = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in cache.glob("extra/*/*")}
    damaged, sound = files
    damaged.write_bytes(files[damaged][0][:-1] + b"\1")
    run(folder, cache, *flags)
    assert (damaged.read_bytes(), sound.stat().st_mtime_ns) == (files[damaged][0], files[sound][1])
    assert preview(folder, cache, max_windows=0, aligned_column=ALIGNED[1:]).manifest.index == manifest(cache)["index"]
    np.save(folder / "a.pose.npy", np.ones(18))
    run(folder, cache, *flags)
    assert encoded() == ([], [])

    write_mp4(folder / "depth/a.mp4", numbered(18, 100))
    run(folder, cache, *flags, "--push_to_hub")
    assert [numbers(clip)[0] for clip in encoded()[0]] == [100, 109]
    assert index(cache).latent_file.tolist() == rows["latent_file"]
    pushed = [name for name in hub.repos["dataset", "tester/cache"].files() if name.startswith(("extra", "latents"))]
    assert sorted(pushed) == sorted([*index(cache).extra_file, *index(cache).latent_file])
    assert (len(list(cache.glob("extra/*/*"))), len(list(cache.glob("latents/*/*")))) == (2, 4)


def test_a_control_video_is_cropped_like_its_clip(tmp_path):
    write_mp4(write_files(tmp_path, {"a.txt": "go"}) / "a.mp4", gradient(9, 48, 96))
    shutil.copy(tmp_path / "a.mp4", tmp_path / "a.depth.mp4")
    (clip,) = planned(tmp_path, ["depth"]).clips
    np.testing.assert_array_equal(clip.aligned["depth"].read(), clip.read())


def test_inference_reads_what_training_saw(tmp_path):
    write_files(write_take(tmp_path), {"a.place.txt": "dusk", "a.mask.npy": npy(np.eye(60))})
    (sample,) = listing(tmp_path, aligned_column=ALIGNED[1:], extra_column=["place", "mask"]).samples
    framing = {"height": 32, "width": 32, "resize": False}
    extras = read_aligned(sample, fps=16, frame_skip=None, num_frames=9, **framing)
    clip = planned(tmp_path).clips[0]
    np.testing.assert_array_equal(extras["depth"], clip.aligned["depth"].read(), strict=True)
    assert extras["pose"][:, 0].tolist() == numbers(clip.read())
    assert (extras["place"], extras["mask"].shape) == ("dusk", (60, 60))
    for fps, skip, most, frames in [(15, None, None, range(0, 60, 2)), (10, 3, 99, range(0, 60, 3)), (10, 3, 1, [0])]:
        extras = read_aligned(sample, fps=fps, frame_skip=skip, num_frames=most, **framing)
        assert extras["pose"][:, 0].tolist() == [number - MARK for number in numbers(extras["depth"])] == list(frames)
    np.save(tmp_path / "a.pose.npy", np.zeros(3))
    with pytest.raises(ClipError, match="60.*pose.* 3"):
        read_aligned(sample, fps=16, frame_skip=None, num_frames=9, **framing)


def test_inference_takes_each_image_of_a_folder_at_any_rate(tmp_path):
    files = {f"take/{number}.png": png(frame) for number, frame in enumerate(numbered(6))}
    write_files(tmp_path, files | {"take.txt": "go", "take.pose.npy": npy(np.arange(6))})
    (sample,) = listing(tmp_path, aligned_column=["pose"]).samples
    extras = read_aligned(sample, height=32, width=32, fps=5, frame_skip=None, resize=False, num_frames=None)
    assert extras["pose"].tolist() == list(range(6))


def test_extra_column_points_a_video_to_aligned_column(tmp_path):
    write_take(tmp_path)
    with pytest.raises(InputError, match="--aligned_column"):
        listing(tmp_path, extra_column=["depth"])
    write_files(tmp_path, {"metadata.csv": "file_name,text,depth\na.mp4,go,depth/a.mp4"})
    assert notes_with(listing(tmp_path, extra_column=["depth"]), "--aligned_column", "depth/a.mp4")
