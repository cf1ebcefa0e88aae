import errno
import io
import json
import random
import re
import zipfile
from unittest.mock import Mock

import datasets
import pandas as pd
import pyarrow.parquet as pq
import pytest
from data.media import captions, listing, mentions, notes_with, write_files

from cosmos25 import InputError
from cosmos25.data.samples import Segment


def arrow_file(frame):
    frame.to_feather(file := io.BytesIO())
    return file.getvalue()


VIDEOS = {"videos/a.mp4": "A", "videos/b.mp4": "B"}
ROWS = {"videos/a.mp4": ["first"], "videos/b.mp4": ["second"]}
HIDDEN = {"videos/._a.mp4": "x", ".DS_Store": "x", "__MACOSX/videos/a.mp4": "x", "._metadata.csv": "x"}
ANNOTATION = json.dumps([{"path": "b.mp4", "cap": ["second"]}, {"path": "a.mp4", "cap": "first"}])
PAIRS = pd.DataFrame({"file_name": ["videos/b.mp4", "videos/a.mp4"], "caption": ["second", "first"]})
LAYOUTS = {
    "beside": {"videos/a.txt": "first\n", "videos/B.TXT": "second"},
    "whole_name": {"videos/a.mp4.txt": "first", "videos/b.mp4.txt": "second"},
    "nvidia_metas": {"metas/a.txt": "first", "metas/b.txt": "second"},
    "nvidia_json": {"captions/a.json": '{"m": {"long": "first"}}', "captions/b.json": '{"m": {"short": "second"}}'},
    "nvidia_bare_json": {"captions/a.json": '"m": {"long": "first"}', "captions/b.json": '"second"'},
    "nvidia_moved": {"metadata.csv": PAIRS.to_csv(index=False).replace("videos/", "gr1/")},
    "nvidia_metas_from_a_table": {
        "metadata.csv": "file_name,text\ngr1/a.mp4,raw, unquoted\n",
        "metas/a.txt": "first",
        "metas/b.txt": "second",
    },
    "videofolder_csv": {"metadata.csv": PAIRS.to_csv(index=False)},
    "videofolder_jsonl": {"metadata.jsonl": PAIRS.to_json(orient="records", lines=True)},
    "videofolder_parquet": {"metadata.parquet": PAIRS.to_parquet()},
    "arrow_file": {"labels.arrow": arrow_file(PAIRS)},
    "any_table": {"labels.tsv": PAIRS.to_csv(sep="\t"), "stats.json": '{"count": 2}'},
    "fastvideo": {"videos2caption.json": ANNOTATION, "validation.json": '{"data": [{"video_path": null}]}'},
    "fastvideo_merge": {"merge.txt": "data/set/videos,data/set/notes.json\n", "notes.json": ANNOTATION},
    "labels_folder": {"labels/a.txt": "first", "labels/b.json": '{"text": "second"}'},
    "webdataset_roles": {"videos/a.caption.txt": "first", "videos/b.txt": "second"},
    "names_alone": {"tables/t.csv": PAIRS.to_csv(index=False).replace("videos/", "").replace(".mp4", "")},
    "foreign_paths": {"t.csv": "video,text\n/mnt/set/videos/a.mp4,first\nD:\\set\\Videos\\b.mp4,second"},
    "table_and_annotations": {"t.csv": PAIRS.to_csv(), "boxes/a.json": '{"boxes": []}', "yolo/b.txt": "0 0.5"},
    "finetrainers": {"prompt.txt": "second\r\n\r\nfirst\r\n", "videos.txt": "videos\\b.mp4\nvideos/a.mp4\n\n"},
}


def noted_files(found):
    return sorted(note.rpartition(": ")[2] for note in found.notes)


def splits(name, **options):
    return {sample.source: sample.split for sample in listing(name, **options).samples}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_here_and_on_the_hub(tmp_path, hub, layout):
    tmp_path /= "clips [2024]"  # Not a pattern.
    write_files(tmp_path, VIDEOS | HIDDEN | LAYOUTS[layout])
    hub.serve("lab/clips", tmp_path, "dataset")
    for name in (tmp_path, "lab/clips"):
        assert captions(name) == ROWS
        assert {sample.source: sample.media.read_text() for sample in listing(name).samples} == VIDEOS


@pytest.mark.parametrize(
    ("layout", "file"),
    [("any_table", "labels.tsv"), ("fastvideo_merge", "merge.txt"), ("finetrainers", "videos.txt")],
)
def test_a_file_as_the_name(tmp_path, layout, file):
    assert captions(write_files(tmp_path, VIDEOS | LAYOUTS[layout]) / file) == ROWS


def test_one_video_as_the_name(tmp_path):
    assert captions(write_files(tmp_path, VIDEOS | LAYOUTS["beside"]) / "videos/b.mp4") == {"b.mp4": ["second"]}


def test_videofolder_agrees_with_datasets(tmp_path):
    files = {f"{split}/{name}": text for split in ("train", "test") for name, text in VIDEOS.items()}
    write_files(tmp_path, files | {f"{split}/metadata.csv": PAIRS.to_csv(index=False) for split in ("train", "test")})
    loaded = datasets.load_dataset("videofolder", data_dir=str(tmp_path)).cast_column(
        "video", datasets.Video(decode=False)
    )
    expected = [(split, row["video"]["path"], row["caption"]) for split, rows in loaded.items() for row in rows]
    found = listing(tmp_path, video_column="video").samples
    assert sorted((s.split, str(s.media), s.captions[0]) for s in found) == sorted(expected)


def embedded(*contents):
    rows = {
        "video": [{"bytes": c, "path": f"{c.decode()}.mp4"} for c in contents],
        "text": [c.decode() for c in contents],
    }
    features = datasets.Features({"video": datasets.Video(decode=False), "text": datasets.Value("string")})
    return datasets.Dataset.from_dict(rows, features)


def contents(name, **options):
    return [(s.split, s.source, bytes(s.media.data), s.captions) for s in listing(name, **options).samples]


def test_embedded_videos(tmp_path):
    (tmp_path := tmp_path / "clips [2024]").mkdir()
    datasets.DatasetDict(train=embedded(b"a", b"b"), test=embedded(b"c")).save_to_disk(tmp_path / "saved")
    train = [("train", "a.mp4", b"a", ("a",)), ("train", "b.mp4", b"b", ("b",))]
    assert contents(tmp_path / "saved") == [("test", "c.mp4", b"c", ("c",)), *train]
    assert contents(tmp_path / "saved/train") == train
    pd.DataFrame({"video": [b"a", None], "text": ["x", "y"]}).to_parquet(tmp_path / "bare [1].parquet")
    assert contents(tmp_path / "bare [1].parquet") == [("train", "bare [1].parquet#1", b"a", ("x",))]


def test_a_shard_may_be_empty(tmp_path):
    embedded(b"a").to_parquet(tmp_path / "train-0.parquet")
    pq.write_table(pq.read_table(tmp_path / "train-0.parquet")[:0], tmp_path / "train-1.parquet")
    assert contents(tmp_path) == [("train", "a.mp4", b"a", ("a",))]


def test_class_labels_are_read_as_their_names(tmp_path):
    action, split = datasets.ClassLabel(names=["run", "swim"]), datasets.ClassLabel(names=["test", "train"])
    table = embedded(b"a", b"b")
    table = table.add_column("action", [1, -1], feature=action).add_column("split", [1, 0], feature=split)
    table = table.add_column("tags", [[0, 1], []], feature=datasets.List(action))
    table.to_parquet(tmp_path / "t.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in (tmp_path / "t.parquet", tmp_path / "saved"):
        expected = [("train", "a.mp4", b"a", ("swim",)), ("test", "b.mp4", b"b", ("",))]
        assert contents(name, caption_column="action") == expected
        assert captions(name, caption_column="tags")["a.mp4"] == ["run", "swim"]


CARD = """---
configs:
- config_name: day
  data_files: [{split: train, path: day/part-*}, {split: validation, path: day/held.parquet}]
- config_name: night
  data_files: [{split: drive, path: night/*.parquet}]
---
"""


def test_configs_on_the_hub(tmp_path, hub):
    write_files(tmp_path, {"README.md": CARD})
    for name, content in {"day/part-0": b"a", "day/part-1": b"b", "day/held": b"c", "night/all": b"d"}.items():
        embedded(content).to_parquet(tmp_path / f"{name}.parquet")
    hub.serve("lab/roads", tmp_path, "dataset")
    found = contents("lab/roads", dataset_config_name="day")
    assert [(split, data) for split, _, data, _ in found] == [("train", b"a"), ("train", b"b"), ("validation", b"c")]
    assert "night/all.parquet" not in hub.downloads
    night = listing("lab/roads", dataset_config_name="night")
    assert [sample.split for sample in night.samples] == ["train"]
    assert notes_with(night, "'train'", "'drive'")
    for config in (None, "dusk"):
        with pytest.raises(InputError, match="--dataset_config_name.*day, night"):
            listing("lab/roads", dataset_config_name=config)


def test_a_data_dir_and_a_cap_download_no_more_than_is_used(tmp_path, hub):
    files = VIDEOS | LAYOUTS["videofolder_csv"]
    write_files(tmp_path, {f"{folder}/{name}": text for folder in ("one", "two") for name, text in files.items()})
    hub.serve("lab/clips", tmp_path, "dataset")
    for name in (tmp_path, "lab/clips"):
        assert captions(f"{name}@two", max_samples=1) == {"videos/b.mp4": ["second"]}
    assert hub.downloads == ["two/metadata.csv", "two/videos/b.mp4"]


def test_a_hub_table_reaches_no_local_file_and_no_url(tmp_path, hub):
    write_files(tmp_path, {"private.mp4": "x", "set/a.mp4": "x"})
    paths = ["a.mp4", tmp_path / "private.mp4", "../" * 20 + str(tmp_path / "private.mp4"), f"{hub.url}/a.mp4"]
    write_files(tmp_path, {"set/metadata.csv": "file_name,text\n" + "".join(f"{path},x\n" for path in paths)})
    hub.serve("lab/clips", tmp_path / "set", "dataset")
    found = listing("lab/clips")
    assert [sample.source for sample in found.samples] == ["a.mp4"]
    assert ["missing" in skip.cause for skip in found.skipped] == [True, True, False]
    assert "URL" in found.skipped[2].cause
    assert list(splits(tmp_path / "set")) == ["a.mp4", "../private.mp4"]


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("datasets.arrow_writer.ArrowWriter.finalize", OSError(errno.ENOSPC, "No space left on device")),
        ("datasets.builder.DatasetBuilder.download_and_prepare", OSError(errno.EROFS, "Read-only file system")),
    ],
    ids=["full", "read_only"],
)
def test_a_datasets_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, target, error):
    embedded(b"a").to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(target, Mock(side_effect=error))
    with pytest.raises(InputError, match=f"t.parquet.*{error.strerror}.*HF_DATASETS_CACHE"):
        listing(tmp_path)


def test_captions_pair_by_name_or_row_after_a_skip(tmp_path):
    write_files(tmp_path / "x", {"1.mp4": "", "10.mp4": "", "2.MOV": "", "10.txt": "ten", "2.txt": "two", "3.txt": ""})
    found = listing(tmp_path / "x")
    assert [(s.source, s.captions) for s in found.samples] == [("10.mp4", ("ten",)), ("2.MOV", ("two",))]
    assert found.skipped[0].source == "1.mp4"
    assert mentions(found.skipped[0].cause, "1.txt", "--default_caption", "--caption_model")
    assert noted_files(found) == ["3.txt"]
    write_files(tmp_path / "y", VIDEOS | {"videos.txt": "gone.mp4\na.mp4\nb.mp4", "prompts.txt": "gone\n\nsecond"})
    found = listing(tmp_path / "y")
    assert [sample.captions for sample in found.samples] == [("",), ("second",)]
    assert found.skipped[0].source == "gone.mp4" and "videos.txt, line 1" in found.skipped[0].cause


def test_default_caption_trigger_word_and_columns(tmp_path):
    write_files(tmp_path, VIDEOS)
    assert captions(tmp_path, default_caption="a robot") == dict.fromkeys(VIDEOS, ["a robot"])
    write_files(tmp_path, {"t.csv": "left,words\nvideos/a.mp4,one\nvideos/b.mp4,\nvideos/a.mp4,two\n"})
    options = {"video_column": "left", "caption_column": "Words", "default_caption": "any", "trigger_word": "TOK"}
    assert captions(tmp_path, **options) == {"videos/a.mp4": ["TOK one", "TOK two"], "videos/b.mp4": ["TOK any"]}


def test_rows_may_name_segments_of_one_video(tmp_path):
    table = "video,text,start_seconds,end_seconds\nvideos/a.mp4,x,0,2.5\nvideos/a.mp4,y,2.5,\nvideos/a.mp4,z,3,1\n"
    found = listing(write_files(tmp_path, VIDEOS | {"t.csv": table}))
    assert [sample.segment for sample in found.samples] == [Segment(0, 2.5), Segment(2.5)]
    assert "t.csv, line 4" in found.skipped[0].cause
    assert noted_files(found) == ["videos/b.mp4"]


def test_splits(tmp_path):
    names = ["train/test_1.mp4", "test_drive/a.mp4", "Val/a.mp4", "test/a.mp4"]
    write_files(tmp_path, dict.fromkeys(names, ""))
    assert splits(tmp_path, default_caption="x") == dict(
        zip(names, ["train", "train", "validation", "test"], strict=True)
    )
    assert splits(tmp_path, default_caption="x", split="test") == {"Val/a.mp4": "validation", "test/a.mp4": "train"}
    with pytest.raises(InputError, match="'tarin'.*--split"):
        listing(tmp_path, default_caption="x", split="tarin")


def test_held_out_clips_never_stand_in_for_missing_training_clips(tmp_path):
    write_files(tmp_path, VIDEOS | {"t.csv": "video,text,split\ngone.mp4,x,train\nvideos/a.mp4,y,val\n"})
    assert splits(tmp_path) == {"videos/a.mp4": "validation"}


def lerobot_info(version, video_path):
    features = {f"observation.images.{camera}": {"dtype": "video"} for camera in ("top", "wrist")}
    info = {"codebase_version": version, "chunks_size": 2, "video_path": video_path, "features": features}
    return json.dumps(info | {"splits": {"train": "0:2", "val": "2:3"}})


def test_lerobot_v2(tmp_path, hub):
    template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    top, wrist = (
        [
            template.format(episode_chunk=n // 2, video_key=f"observation.images.{camera}", episode_index=n)
            for n in range(3)
        ]
        for camera in ("top", "wrist")
    )
    episodes = "\n".join(json.dumps({"episode_index": n, "tasks": [f"task {n}"]}) for n in range(3))
    meta = {"meta/info.json": lerobot_info("v2.1", template), "meta/episodes.jsonl": episodes}
    hub.serve("lab/arm", write_files(tmp_path, meta | dict.fromkeys(top + wrist, "x")), "dataset")
    assert captions("lab/arm", camera=["wrist"]) == {name: [f"task {n}"] for n, name in enumerate(wrist)}
    assert not set(top) & set(hub.downloads)
    assert splits(tmp_path) == dict(zip(top, ["train", "train", "validation"], strict=True))
    assert notes_with(listing(tmp_path), "camera observation.images.top", "--camera")
    assert len(captions(tmp_path, camera=["all"])) == 6
    with pytest.raises(InputError, match="--camera side.*observation.images.top, observation.images.wrist"):
        listing(tmp_path, camera=["side"])


@pytest.mark.parametrize(
    "mark",
    [
        {"info": {"is_depth_map": True}},
        {"info": {"video.is_depth_map": True}},
        {"info": None, "video_info": {"video.is_depth_map": True}},
    ],
)
def test_lerobot_depth_maps_absent_cameras_and_verdicts_are_not_trained_on(tmp_path, mark):
    features = {"depth": {"dtype": "video"} | mark, "absent": {"dtype": "video"}, "ego": {"dtype": "video"}}
    info = {"codebase_version": "v2.0", "video_path": "{video_key}/{episode_index}.mp4", "features": features}
    episode = {"episode_index": 0, "tasks": ["pick the plum", "valid"]}
    meta = {"meta/info.json": json.dumps(info), "meta/episodes.jsonl": json.dumps(episode)}
    write_files(tmp_path, meta | {"depth/0.mp4": "", "ego/0.mp4": ""})
    assert captions(tmp_path) == {"ego/0.mp4": ["pick the plum"]}
    assert list(splits(tmp_path, camera=["all"])) == ["ego/0.mp4"]
    assert list(splits(tmp_path, camera=["depth"])) == ["depth/0.mp4"]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"notes.md": ""}, {}, "holds no videos"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, {}, "metadata.csv and metadata.jsonl"),
        ({"new.csv": PAIRS.to_csv(), "old.csv": PAIRS.to_csv()}, {}, "new.csv, old.csv.*--dataset_name"),
        ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "one"}, {}, "videos.txt.* 2 .*prompts.txt 1"),
        ({"metadata.csv": PAIRS.to_csv()}, {"caption_column": "words"}, "'words'.*--caption_column"),
        ({"a.mp4": "", "a.txt": "x"}, {"caption_column": "words"}, "--caption_column words"),
        ({"a.parquet": pd.DataFrame({"vae_latent_bytes": [1]}).to_parquet()}, {}, "a.parquet.*FastVideo"),
        ({"meta/info.json": "{}"}, {}, "meta/info.json"),
        ({"a.mp4": "", "a.txt": "x"}, {"camera": ["top"]}, "--camera"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused(tmp_path, files, options, message):
    with pytest.raises(InputError, match=message):
        listing(write_files(tmp_path, files), **options)


@pytest.mark.parametrize(("name", "message"), [("./nowhere", "./nowhere"), ("lab/typo", "lab/typo")])
def test_a_missing_data_set(hub, name, message):
    with pytest.raises(InputError, match=message):
        listing(name)


def test_many_files_from_the_hub_and_a_hub_that_fails_midway(tmp_path, hub):
    files = {f"{number}.{suffix}": str(number) for number in range(10) for suffix in ("mp4", "txt")}
    hub.serve("lab/clips", write_files(tmp_path, files), "dataset")
    hub.faults["7.mp4"] = 403
    with pytest.raises(InputError, match="lab/clips"):
        listing("lab/clips")
    hub.faults.clear()
    assert [sample.media.read_text() for sample in listing("lab/clips").samples] == list("0123456789")
    assert sorted(hub.downloads) == sorted(files)


def test_a_failed_transfer_is_a_message(tmp_path, hub, monkeypatch):
    hub.serve("lab/clips", write_files(tmp_path, VIDEOS), "dataset")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=RuntimeError("CAS service error")))
    with pytest.raises(InputError, match="lab/clips.*CAS service error"):
        listing("lab/clips", default_caption="x")


def test_a_missing_video_is_not_swapped_for_another_of_its_name(tmp_path):
    table = "file_name,text\na.mp4,first\nb.mp4,second\n"
    found = listing(write_files(tmp_path, {"day/metadata.csv": table, "day/a.mp4": "", "b.mp4": ""}))
    assert [sample.source for sample in found.samples] == ["day/a.mp4"]
    assert [skip.source for skip in found.skipped] == ["b.mp4"]
    table = "file_name,text\ndawn/a.mp4,first\ndusk/a.mp4,second\n"
    assert not listing(write_files(tmp_path / "moved", VIDEOS | {"metadata.csv": table})).samples


def test_a_caption_file_may_have_a_layouts_name(tmp_path):
    files = {"merge.mp4": "", "merge.txt": "A car merges, slowly.", "metadata.json": '{"city": "Oslo"}'}
    assert captions(write_files(tmp_path, files)) == {"merge.mp4": ["A car merges, slowly."]}


def test_only_a_cache_is_taken_for_a_cache(tmp_path, hub):
    own = {"manifest.json": PAIRS.to_json(orient="records"), "latents/notes.md": ""}
    hub.serve("lab/raw", write_files(tmp_path / "raw", VIDEOS | own), "dataset")
    assert captions(tmp_path / "raw") == captions("lab/raw") == ROWS
    manifest = json.dumps({"format_version": 1, "fingerprints": {}})
    hub.serve("lab/cache", write_files(tmp_path / "raw/cache", {"manifest.json": manifest, "c.mp4": ""}), "dataset")
    assert not listing(tmp_path / "raw").notes
    for name in (tmp_path / "raw/cache", "lab/cache"):
        with pytest.raises(InputError, match="cache.*--dataset_name"):
            listing(name)


def found_files(folder, files, *paths, table="t.csv"):
    """For each row, its file or the cause of its skip."""
    rows = "video,text\n" + "".join(f"{path},{number}\n" for number, path in enumerate(paths))
    found = listing(write_files(folder, dict.fromkeys(files, "") | {table: rows}))
    results = {int(sample.captions[0]): sample.source for sample in found.samples}
    causes = (skip.cause.split(": ")[1] for skip in found.skipped)
    return [results.get(number) or next(causes) for number in range(len(paths))]


MISSING = "the file is missing"


@pytest.mark.parametrize(
    ("files", "paths", "expected"),
    [
        (["x/day/1.mp4", "x/night/1.mp4"], ["/mnt/night/1.mp4", "day/1"], ["x/night/1.mp4", "x/day/1.mp4"]),
        (["a.mp4", "more/b.mp4"], ["a.mp4", "b.mp4"], ["a.mp4", "more/b.mp4"]),
        (["videos/a.mp4", "depth/a.mp4"], ["a.mp4"], ["videos/a.mp4"]),
        (["7/7.mp4", "7/7.jpg", "p/8.webm", "q/8.png"], [7, 8], ["7/7.mp4", "p/8.webm"]),
        (["x/a.mp4", "y/a.mp4"], ["a.mp4"], ["x/a.mp4 and y/a.mp4 could each be meant; write more of the path"]),
        (["day/1.mp4", "night/2.mp4"], ["day/2.mp4"], [MISSING]),
        (["ep1/rgb.mp4"], ["/old/ep1/rgb.mp4", "/old/ep2/rgb.mp4"], ["ep1/rgb.mp4", MISSING]),
        (["ep1/rgb.mp4"], ["ep1/rgb.mp4", "ep2/rgb.mp4"], ["ep1/rgb.mp4", MISSING]),
    ],
    ids=range(8),
)
def test_a_tables_videos_are_found_by_the_longest_unique_end(tmp_path, files, paths, expected):
    assert found_files(tmp_path, files, *paths) == expected


def test_a_table_in_a_subfolder_may_give_paths_from_the_top(tmp_path):
    files = ["train/1.mp4", "more/1.mp4", "x/more/2.mp4"]
    assert found_files(tmp_path, files, "train/1", "more/1", "more/2", table="train/t.csv") == files


def test_a_found_video_is_in_the_split_of_its_folder_or_its_table(tmp_path):
    assert found_files(tmp_path / "a", ["train/1.mp4", "val/1.mp4"], "1.mp4", table="val.csv") == ["val/1.mp4"]
    found_files(tmp_path / "b", ["train/1.mp4", "val/2.mp4"], "1.mp4", "2.mp4")
    assert splits(tmp_path / "b") == {"train/1.mp4": "train", "val/2.mp4": "validation"}


def test_no_row_or_caption_ever_gets_another_video(tmp_path):
    """Few names in many folders, with the dataset moved and some videos lost."""
    rng = random.Random(0)
    for attempt in range(40):
        clips = sorted({"/".join(rng.choices("pqr", k=2) + rng.choices("12")) for _ in range(8)})
        kept = rng.sample(clips, len(clips) - 1)
        videos = [f"footage/{clip}.mp4" for clip in kept]
        found = found_files(tmp_path / f"t{attempt}", videos, *(f"/old/{clip}.mp4" for clip in clips))
        assert [name for name in found if name.startswith("footage") and " " not in name] == sorted(videos)
        assert all(found[clips.index(clip)] == f"footage/{clip}.mp4" for clip in kept)
        texts = {f"words/{clip}.txt": clip for clip in clips}
        folder = write_files(tmp_path / f"c{attempt}", dict.fromkeys(videos, "") | texts)
        assert captions(folder) == {f"footage/{clip}.mp4": [clip] for clip in kept}


def test_a_caption_file_goes_to_the_nearest_video_of_its_name(tmp_path):
    files = {f"{split}/{name}": split for split in ("day", "night") for name in ("footage/1.mp4", "labels/1.txt")}
    files |= {"videos/2.mp4": "", "depth/2.mp4": "", "labels/2.txt": "far", "3.mp4": "", "3.json": '"near"'}
    files |= {"labels/3.txt": "far", "one/4.mp4": "", "two/5.mp4": "", "two/4.txt": "lost its video"}
    found = listing(write_files(tmp_path, files))
    expected = {"3.mp4": "near", "day/footage/1.mp4": "day", "night/footage/1.mp4": "night", "videos/2.mp4": "far"}
    assert {sample.source: sample.captions[0] for sample in found.samples} == expected
    assert noted_files(found) == ["day/labels/1.txt, night/labels/1.txt, labels/2.txt", "labels/3.txt, two/4.txt"]


@pytest.mark.parametrize(
    ("files", "options", "note"),
    [
        (LAYOUTS["beside"] | {"new.json": json.dumps(ROWS)}, {}, "--dataset_name.*new.json"),
        (LAYOUTS["beside"] | LAYOUTS["videofolder_csv"], {}, "videos/B.TXT, videos/a.txt"),
        (LAYOUTS["videofolder_csv"] | {"new.csv": PAIRS.to_csv()}, {}, "--dataset_name.*new.csv"),
        ({"new.xlsx": ""}, {"default_caption": "x"}, "CSV.*new.xlsx"),
        ({"videos/a.json": '{"words": "x"}'}, {"default_caption": "x"}, "--dataset_name.*videos/a.json"),
        ({"t.csv": PAIRS.assign(score=1, city="x").to_csv()}, {}, "score, city"),
        (LAYOUTS["finetrainers"], {"caption_column": "short"}, "--caption_column"),
        (LAYOUTS["beside"], {"dataset_revision": "v1"}, "--dataset_revision"),
        (LAYOUTS["beside"] | {"old.zip": ""}, {}, "--dataset_name.*old.zip"),
        (LAYOUTS["beside"] | {"arm/meta/info.json": "{}", "arm/videos/0.mp4": ""}, {}, "--dataset_name.*arm"),
    ],
    ids=range(10),
)
def test_what_is_not_used_is_named(tmp_path, files, options, note):
    found = listing(write_files(tmp_path, VIDEOS | files), **options)
    assert len(found.samples) == 2
    assert re.search(note, "\n".join(found.notes))


def test_a_table_on_the_hub_can_be_chosen(tmp_path, hub):
    files = VIDEOS | {"videos/a.txt": "old", "tables/new.json": json.dumps(ROWS)}
    hub.serve("lab/clips", write_files(tmp_path, files), "dataset")
    assert captions("lab/clips@tables/new.json") == ROWS


def test_a_caption_model_gets_the_clips_without_a_caption(tmp_path):
    options = {"caption_model": "any", "trigger_word": "TOK"}
    write_files(tmp_path, VIDEOS | {"videos/a.txt": "first"})
    assert captions(tmp_path, **options) == {"videos/a.mp4": ["TOK first"], "videos/b.mp4": []}
    assert captions(write_files(tmp_path, {"t.csv": "video\nvideos/a.mp4"}) / "t.csv", **options) == {
        "videos/a.mp4": []
    }


def frame_files(folder, numbers=(8, 9, 10)):
    return {f"{folder}/frame_{number}.png": "" for number in numbers}


@pytest.mark.parametrize(
    "files",
    [
        {"frames/a.txt": "first"},
        {"frames/a/caption.txt": "first"},
        {"labels/a.txt": "first"},
        {"t.csv": "video,text\nframes/a,first"},
        {"t.csv": "video,text\n/old/a/,first"},
        {"videos.txt": "frames/a", "prompts.txt": "first"},
    ],
    ids=range(6),
)
def test_a_folder_of_numbered_frames_is_one_clip(tmp_path, hub, files):
    hub.serve("lab/frames", write_files(tmp_path, frame_files("frames/a") | files), "dataset")
    for name in (tmp_path, "lab/frames"):
        found = listing(name)
        (sample,) = found.samples
        assert (sample.source, sample.captions, sample.media.fps, found.skipped) == ("frames/a", ("first",), None, [])
        assert [frame.name for frame in sample.media.frames if frame.exists()] == [f"frame_{n}.png" for n in (8, 9, 10)]
        assert "no row lists" not in str(found.notes)


def test_numbered_photographs_stay_stills(tmp_path):
    photos = frame_files("photos")
    assert list(captions(write_files(tmp_path, photos), caption_model="any")) == ["photos"]
    found = listing(tmp_path, default_caption="x")
    assert len(found.samples) == 3 and notes_with(found, "FOLDER.txt", "photos")
    write_files(tmp_path, {"photos.txt": "all", "photos/frame_8.txt": "one"})
    assert [sample.source for sample in listing(tmp_path).samples] == ["photos/frame_8.png"]
    write_files(tmp_path / "gaps", frame_files("a", (1, 2, 4)) | {"a.txt": "x"})
    assert noted_files(listing(tmp_path / "gaps")) == ["a"]


@pytest.mark.parametrize(
    "loose",
    [{"teaser.png": ""}, {"classes.json": '["run", "swim"]'}, {"metadata.json": '{"city": "Oslo"}'}, VIDEOS],
    ids=range(4),
)
def test_files_that_give_no_clip_do_not_hide_an_archive(tmp_path, loose):
    with zipfile.ZipFile(write_files(tmp_path, loose) / "set.zip", "w") as archive:
        archive.writestr("c.mp4", "C")
        archive.writestr("c.txt", "third")
    assert [(sample.source, sample.captions) for sample in listing(tmp_path).samples] == [("set.zip/c.mp4", ("third",))]


def test_cosmos_curates_side_videos_are_no_clips(tmp_path):
    write_files(tmp_path, {"clips/u.mp4": "", "clips/u.depth.mp4": "", "metas/v0/u.json": '{"caption": "x"}'})
    assert captions(tmp_path, aligned_column=["depth"]) == {"clips/u.mp4": ["x"]}
