"""A row or a caption that is about a segment of a video gets that segment."""

import json
import math
import random

import pytest
from data.media import encode, listing, mentions, notes_with, numbered, numbers, write_files, write_timed
from PIL import Image

from cosmos25 import InputError
from cosmos25.data.frames.video import read_clip


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Of 80 and of 20 frames, at 16 a second."""
    folder = tmp_path_factory.mktemp("videos")
    return {name: encode(folder / name, numbered(count)).read_bytes() for name, count in [("a.mp4", 80), ("b.mp4", 20)]}


def read(folder, videos, table, **options):
    name = "t.csv" if isinstance(table, str) else "t.json"
    return listing(write_files(folder, videos | {name: table if name == "t.csv" else json.dumps(table)}), **options)


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("start_frame,end_frame", "20,40"),
        ("Frame Start,Frame End", "20.0,40.0"),
        ("cut", '"[20, 40]"'),
        ("start_time,end_time", "1.25,2.5"),
        ("start,end", "00:00:01.250,0:02.5"),
        ("start_time,end_time", '"00:00:01,250","00:00:02,500"'),
        ("start_seconds,end_seconds", "0:01.25,2.5s"),
        ("start_ms,end_ms", '"1,250",2500'),
        ("timestamp", "\"['0:00:01.250', '0:00:02.500']\""),
    ],
    ids=range(9),
)
def test_a_segment_however_it_is_written(tmp_path, videos, columns, cells):
    found = read(tmp_path, videos, f"video,text,{columns}\na.mp4,x,{cells}\n")
    assert [sample.segment for sample in found.samples] == [(1.25, 2.5)]
    assert "not used" not in str(found.notes)


def test_hours_and_minutes(tmp_path, videos):
    found = read(tmp_path, videos, "video,text,start_seconds,end_seconds\na.mp4,x,00:01:05,1:02:03.5\n")
    assert found.samples[0].segment == (65, 3723.5)


def test_frames_are_counted_not_timed(tmp_path):
    rng = random.Random(0)
    times = [0, *sorted(rng.sample(range(20, 3000, 20), 39))]
    write_timed(tmp_path / "a.mp4", times)
    starts = rng.sample(range(39), 8)
    rows = [{"video": "a.mp4", "text": "x", "cut": [start, start + 1]} for start in starts]
    for start, sample in zip(starts, read(tmp_path, {}, rows).samples, strict=True):
        where = {"start_seconds": sample.segment.start, "segment": sample.segment}
        assert numbers(read_clip(sample.media, height=32, width=32, num_frames=1, **where)) == [start]


@pytest.mark.parametrize(
    "cells",
    [
        {"start_frame": 400, "end_frame": 420},
        {"start_frame": 5, "end_frame": 25},
        {"start_frame": 10, "end_frame": 48},
        {"cut": [0, 20]},
        {"start_time": "00:01:05", "end_time": "00:01:08"},
        {"start_time": 0.5, "end_time": 1.75},
        {"start_time": "2024-05-01 10:00:00", "cut": True},
    ],
    ids=range(7),
)
def test_a_file_that_is_already_cut_is_taken_whole(tmp_path, videos, cells):
    found = read(tmp_path, videos, [{"video": "b.mp4", "text": "x", **cells}])
    assert [sample.segment for sample in found.samples] == [(0, math.inf)]
    assert cells == {"cut": [0, 20]} or "cut" in str(found.notes)


def test_a_still_image_has_no_segment(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert read(tmp_path, {}, "video,text,start_time,end_time\na.png,x,0,5").samples[0].segment == (0, math.inf)


def test_a_bad_segment_costs_its_row(tmp_path, videos):
    cells = ["60,90", "100,110", "30,20", "1.5,9", ","]
    found = read(tmp_path, videos, "video,text,start_frame,end_frame\n" + "\n".join(f"a.mp4,x,{c}" for c in cells))
    assert [sample.segment for sample in found.samples] == [(3.75, math.inf), (0, math.inf)]
    backwards, fractional, too_late = (skip.cause for skip in found.skipped)
    assert mentions(backwards, "t.csv, line 4", "'30'", "'20'")
    assert mentions(fractional, "t.csv, line 5", "'1.5'")
    assert mentions(too_late, "100", "80")


def test_a_comma_that_may_mark_thousands_is_asked_about(tmp_path, videos):
    rows = 'video,text,start_seconds,end_seconds\na.mp4,x,"1,200","1,210"\n'
    with pytest.raises(InputError, match="t.csv, line 2.*'1,200'.* 1200 .* 1.200"):
        read(tmp_path, videos, rows)
    assert read(tmp_path, videos, rows + 'a.mp4,y,"2,5",3').samples[0].segment == (1.2, 1.21)


WINDOWS = [
    {"start_frame": 0, "end_frame": 39, "qwen_caption": "one"},
    {"start_frame": 40, "end_frame": 79, "qwen_caption": "two", "qwen_lm_enhanced_caption": "more"},
]
CAPTIONED = [((0, 2.5), ("one",)), ((2.5, math.inf), ("two", "more"))]


def test_windows_in_a_table(tmp_path, videos):
    found = read(tmp_path, videos, [{"vision_path": "a.mp4", "t2w_windows": WINDOWS}])
    assert [(sample.segment, sample.captions) for sample in found.samples] == CAPTIONED


def test_cosmos_curate(tmp_path, videos):
    rejected = [{"start_frame": 0, "end_frame": 9, "qwen_rejection_reasons": "blur"}]
    meta = json.dumps({"duration_span": [60, 65], "filtered_windows": rejected, "windows": WINDOWS})
    files = {"clips/u1.mp4": videos["a.mp4"], "filtered_clips/u2.mp4": videos["a.mp4"], "previews/u1/0_39.webp": ""}
    files |= {"metas/v0/u1.json": meta, "metas/v0/u2.json": meta, "summary.json": "{}"}
    files |= {"clips/u3.mp4": videos["b.mp4"], "metas/v0/u3.json": '{"windows": []}'}
    found = listing(write_files(tmp_path, files))
    assert [(sample.segment, sample.captions) for sample in found.samples] == CAPTIONED
    assert (found.layout, found.skipped[0].source) == ("Cosmos-Curate", "clips/u3.mp4")
    assert notes_with(found, "filtered_clips, previews/u1")
    assert listing(tmp_path, caption_column="qwen_caption").samples[1].captions == ("two",)
    assert listing(tmp_path, default_caption="any").samples[2].captions == ("any",)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ({"caption_status": "error", "caption_failure_reason": "timeout"}, "'error'"),
        ({"caption_status": "blocked", "qwen_caption": "No."}, "'blocked'"),
        ({"caption_status": None}, "caption"),
    ],
    ids=range(3),
)
def test_a_failed_window_costs_only_itself(tmp_path, videos, failure, cause):
    windows = [{"start_frame": 0, "end_frame": 39} | failure, WINDOWS[1] | {"caption_status": "truncated"}]
    files = {"clips/u.mp4": videos["a.mp4"], "metas/v0/u.json": json.dumps({"windows": windows, "has_caption": True})}
    curated = listing(write_files(tmp_path / "x", files))
    for found in (curated, read(tmp_path / "y", videos, [{"video": "a.mp4", "windows": windows}])):
        assert [(sample.segment, sample.captions) for sample in found.samples] == CAPTIONED[1:]
        (skip,) = found.skipped
        assert mentions(skip.cause, "window 1", cause)
    filled = listing(tmp_path / "x", default_caption="any").samples
    assert [(sample.segment, sample.captions) for sample in filled] == [((0, 2.5), ("any",)), CAPTIONED[1]]


@pytest.mark.parametrize("windows", [[], [{"start_frame": 0, "end_frame": 79, "caption_status": "error"}]])
def test_has_caption_is_no_caption(tmp_path, videos, windows):
    meta = json.dumps({"windows": windows, "filtered_windows": [], "has_caption": False})
    write_files(tmp_path, {"clips/u.mp4": videos["a.mp4"], "metas/v0/u.json": meta})
    assert len(listing(tmp_path).skipped) == 1
    assert [sample.captions for sample in listing(tmp_path, default_caption="any").samples] == [("any",)]


def test_a_segment_of_a_folder_of_frames_and_of_a_caption_file(tmp_path, videos):
    frames = {f"a/{number}.png": "" for number in range(10)}
    (sample,) = read(tmp_path / "x", frames, "video,text,fps,cut\na,x,5,(2 5)").samples
    assert ([frame.stem for frame in sample.media.frames], sample.media.fps) == (["2", "3", "4"], 5)
    caption = json.dumps({"caption": "x", "start_frame": 20, "end_frame": 40})
    assert listing(write_files(tmp_path / "y", videos | {"a.json": caption})).samples[0].segment == (1.25, 2.5)
