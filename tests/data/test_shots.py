"""--split_scenes and --drop_static, on recordings whose cuts and static segmentes are known."""

import json
import re

import numpy as np
import pytest
from data.caches import index, preview, run
from data.media import encode, ffmpeg, gradient, mentions, numbered, write_timed
from PIL import Image

from cosmos25.data.cache import inspection
from cosmos25.data.cache.summary import summarize
from cosmos25.data.frames.shots import find_shots
from cosmos25.storage.video_writer import write_mp4

CAPTION = ["--default_caption", "x"]


def shot(colour, count, speed=1, side=32):
    frames = np.full((count, side, side, 3), colour, np.uint8)
    for number, frame in enumerate(frames):
        left = int(number * speed) * side // 32
        frame[side // 3 : side // 2, left : left + side // 6] = 255
    return frames


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Frames 0-11 black; 12-31 red; 32-36 green; 37-46 blue, which then freezes until 66; 67-78 grey."""
    blue = shot((30, 30, 220), 11)
    parts = [np.zeros((12, 32, 32, 3), "u1"), shot((200, 30, 30), 20), shot((30, 160, 30), 5)]
    path = tmp_path_factory.mktemp("recording") / "a.mp4"
    write_mp4(path, np.concatenate([*parts, blue[:-1], blue[-1:].repeat(20, axis=0), shot(120, 12)]))
    return path


def planned(dataset, tmp_path, **flags):
    return preview(dataset, tmp_path / "cache", default_caption="x", **flags)


def first_frames(plan):
    return [round(clip.start_seconds * 16) for clip in plan.clips]


def test_without_the_flags_the_summary_says_what_is_wrong(recording, tmp_path, capsys):
    for _ in range(2):  # The second run decodes nothing, and still knows.
        run(recording, tmp_path / "cache", *CAPTION)
        said = capsys.readouterr().out
        assert mentions(said, "0.6 s", "4.9 s", "11%", "--max_windows 0", "--split_scenes")
        assert re.search("1 .*black.* 0 .*still.*--drop_static", said)
    plan = planned(recording, tmp_path, max_windows=0)
    assert sorted(filter(None, plan.static_kinds.values())) == ["black", "frozen"]
    assert summarize(plan).warnings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"split_scenes": True}, [0, 12, 37, 67]),
        ({"drop_static": True}, [12]),
        ({"split_scenes": True, "max_windows": 0}, [0, 12, 21, 37, 46, 55, 67]),
        ({"drop_static": True, "max_windows": 0}, [12, 21, 30, 67]),
    ],
)
def test_each_flag_alone(recording, tmp_path, flags, expected):
    assert first_frames(planned(recording, tmp_path, **flags)) == expected


def test_both_flags_leave_only_moving_clips_inside_shots(recording, tmp_path, encoded, monkeypatch, capsys):
    flags = [*CAPTION, "--split_scenes", "--drop_static", "--max_windows", 0, "--strict"]
    run(recording, tmp_path / "cache", *flags)
    rows = index(tmp_path / "cache")
    assert (rows.start_seconds * 16).tolist() == [12, 21, 37, 67]
    assert rows.source.tolist() == [f"a.mp4#shot_{number}" for number in (2, 2, 4, 5)]
    assert all(np.ptp(clip[:, 0, 0], axis=0).max() < 10 for clip in encoded()[0])
    page, said = (tmp_path / "cache/report.html").read_text(), capsys.readouterr().out
    for span, cause in {"0.00 to 0.75": "black", "2.00 to 2.31": "too short", "2.94 to 4.19": "frozen"}.items():
        assert f"a.mp4, {span} s: {cause}" in said
        assert f"{span} s</td><td>{cause}" in page

    monkeypatch.setattr(inspection, "find_shots", lambda _: pytest.fail("the shots were not remembered"))
    run(recording, tmp_path / "cache", *flags)
    assert index(tmp_path / "cache").equals(rows)


def test_a_video_with_nothing_to_drop_keeps_its_clips_and_a_static_one_is_named(tmp_path):
    write_mp4(tmp_path / "a.mp4", shot(90, 20))
    write_mp4(tmp_path / "b.mp4", gradient(12, 32, 32))
    plain, both = planned(tmp_path, tmp_path), planned(tmp_path, tmp_path, split_scenes=True, drop_static=True)
    assert both.index_tables()["train"] == plain.index_tables()["train"][:1]
    (skip,) = both.skipped
    assert skip.source == "b.mp4" and "frozen" in skip.cause


def test_a_small_slow_mover_is_not_frozen(tmp_path):
    frames = gradient(64, 144, 256)
    for number, frame in enumerate(frames):
        frame[60:70, 100 + number // 4 : 108 + number // 4] = 0
    write_mp4(tmp_path / "a.mp4", frames)
    assert np.abs(frames[16].astype(int) - frames[0]).mean() < 0.001 * 255 * 2  # About freezedetect's noise level.
    assert find_shots(tmp_path / "a.mp4") == ([], [])


def scene(seed, count=24, speed=1):
    """A camera that pans across coloured blobs, by `speed` of its 96 pixels a frame."""
    blobs = Image.fromarray(np.random.default_rng(seed).integers(256, size=(6, 60, 3), dtype="u1"))
    wide = np.asarray(blobs.resize((640, 64), Image.Resampling.BICUBIC), float)
    return np.stack([wide[:, number * speed :][:, :96] for number in range(count)])


def boxed(frames, rows, columns, level=0):
    return np.pad(frames, [(0, 0), (rows, rows), (columns, columns), (0, 0)], constant_values=level)


def cuts_in(frames, tmp_path):
    path = encode(tmp_path / "a.mp4", frames.clip(0, 255).round().astype("u1"))
    return [round(start * 16) for _, start in find_shots(path).cuts]


@pytest.mark.parametrize(
    ("gain", "lift", "bars"),
    [
        (0.25, 0, (0, 0)),
        (0.06, 0, (0, 0)),
        (0.1, 120, (0, 0)),
        (0.1, (0, 10, 60), (0, 0)),
        (0.3, 40, (48, 0)),
        (0.3, 40, (0, 96)),
        (0.3, 80, (32, 48, 16)),
    ],
)
def test_a_cut_is_found_in_any_light_and_between_bars(tmp_path, gain, lift, bars):
    frames = np.concatenate([scene(0), scene(1), scene(2)]) * gain + lift
    assert cuts_in(boxed(frames, *bars), tmp_path) == [24, 48]


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("light", [100, 255, -255])
def test_a_flash_is_no_cut_unless_another_picture_follows(tmp_path, length, light):
    frames = np.concatenate([scene(0), scene(1)])
    frames[10 : 10 + length] += light
    frames[24 : 24 + length] += light
    cuts = cuts_in(frames, tmp_path)
    assert cuts[0] == 24
    assert cuts[-1] <= 24 + length


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize("length", [2, 10, 48])
@pytest.mark.parametrize("rows", [0, 32])
def test_a_fade_is_cut_where_the_picture_is_gone(tmp_path, level, length, rows):
    frames = np.concatenate([scene(0, 56), scene(1, 56)])
    shown = np.minimum(abs(np.arange(112) - 55.5) / length, 1).reshape(-1, 1, 1, 1)
    cuts = cuts_in(boxed(level + (frames - level) * shown, rows, 0), tmp_path)
    assert 53 <= cuts[0] <= 56 <= cuts[-1] <= 59


@pytest.mark.parametrize(("speed", "repeats"), [(4, 1), (12, 1), (6, 3)])
def test_fast_motion_is_no_cut(tmp_path, speed, repeats):
    assert cuts_in(scene(0, speed=speed).repeat(repeats, axis=0), tmp_path) == []


def test_plain_colours_are_shots(tmp_path):
    colours = np.array([(200, 30, 30), (30, 30, 200), (128, 128, 128)]).repeat(12, axis=0)
    assert cuts_in(np.tile(colours[:, None, None], (1, 32, 32, 1)), tmp_path) == [12, 24]


def test_the_shots_of_an_earlier_detector_are_found_again_and_clips_are_kept(recording, tmp_path):
    run(recording, tmp_path / "cache", *CAPTION, "--split_scenes")
    rows = index(tmp_path / "cache")
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.safetensors")}
    (record,) = (tmp_path / "cache/.cosmos25").glob("shots-*.json")
    stale = {digest: [[], []] for digest in json.loads(record.read_text())}
    record.rename(record.with_name("shots-1.json")).write_text(json.dumps(stale))
    run(recording, tmp_path / "cache", *CAPTION, "--split_scenes")
    assert index(tmp_path / "cache").equals(rows)
    assert {path.stat().st_mtime_ns == written for path, written in files.items()} == {True}


def test_a_jump_in_timestamps_is_a_cut(tmp_path):
    times = [*range(0, 1000, 50), *range(4000, 5000, 50)]
    assert (1.0, 4.0) in find_shots(write_timed(tmp_path / "a.mkv", times)).cuts
    part = encode(tmp_path / "part.ts", gradient(16), "-c:v", "libx264", "-pix_fmt", "yuv420p").read_bytes()
    (tmp_path / "joined.ts").write_bytes(part + part)
    assert find_shots(tmp_path / "joined.ts").cuts == [pytest.approx((1, 1))]


def test_a_fast_decode_of_large_frames_still_keeps_shots_apart(tmp_path):
    frames = np.concatenate([shot(colour, 23, side=288) for colour in ((200, 30, 30), (30, 30, 220), 120)])
    path = encode(tmp_path / "a.mp4", frames, "-pix_fmt", "yuv420p", "-x264-params", "scenecut=0:b-adapt=0")
    clips = planned(path, tmp_path, split_scenes=True, max_windows=0, window_stride=1).clips
    assert len({clip.source for clip in clips}) == 3
    assert 3 * 15 - 4 <= len(clips) <= 3 * 15
    assert all(round(clip.start_seconds * 16) % 23 <= 23 - 9 for clip in clips)


def test_a_segment_past_the_end_of_its_file_is_named(tmp_path):
    write_mp4(tmp_path / "a.mp4", numbered(16))
    (tmp_path / "metadata.csv").write_text("file_name,text,start_seconds,end_seconds\na.mp4,x,0,3\na.mp4,y,1,2\n")
    plan = planned(tmp_path, tmp_path)
    (skip,) = plan.skipped
    assert mentions(skip.cause, "starts at 1 s") and any(mentions(each, "end", "a.mp4") for each in plan.warnings)


def test_a_real_robot_loses_nothing(shared_clips):
    videos = list((shared_clips / "robot").rglob("*.mp4"))
    assert [find_shots(path) for path in videos] == [([], [])] * 6


@pytest.mark.slow
def test_the_cuts_of_real_footage(shared_clips, tmp_path):
    inputs = [word for name in ("freeway", "kitchen_robot") for word in ("-i", shared_clips / f"real/{name}.mp4")]
    fit = "scale=640:360,setsar=1,fps=30,trim=0:2"
    graph = f"[0:v]{fit},tpad=start=15:color=black[a];[1:v]{fit},tpad=stop=45:stop_mode=clone[b];[a][b]concat"
    ffmpeg(*inputs, "-filter_complex", graph, "-preset", "veryfast", tmp_path / "a.mp4")
    cuts, static = find_shots(tmp_path / "a.mp4")
    assert [start for _, start in cuts] == pytest.approx([0.5, 2.5], abs=0.07)
    assert [(round(start, 0), cause) for start, _, cause in static] == [(0, "black"), (4, "frozen")]
