"""What preprocessing chooses where nothing is typed."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from data.caches import index, manifest, run, run_with_defaults
from data.media import gradient, write_files
from PIL import Image

from cosmos25 import InputError
from cosmos25.data.buckets import VideoShape, best_bucket, candidate_buckets, choose_buckets, picture_kept
from cosmos25.data.clip import Bucket
from cosmos25.data.trigger_words import with_trigger_word
from cosmos25.evaluation.held_out import usual_shape
from cosmos25.model.clip_shape import check_clip_shape, count_tokens
from cosmos25.storage.video_writer import write_mp4

MINIATURE = "--pretrained_model_name_or_path", "miniature"
CAPTION = "--default_caption", "Noise."


def noise(count, height=32, width=32, seed=0):
    return np.random.default_rng([seed, count]).integers(64, 256, (count, height, width, 3), np.uint8)


def shapes_in(cache):
    rows = index(cache)
    return dict(zip(rows.source, rows[list(Bucket._fields)].itertuples(index=False, name=None), strict=True))


def test_phone_and_camera_clips_get_nvidias_sizes():
    videos = [VideoShape(160, 1080, 1920)] * 5 + [VideoShape(80, 1920, 1080)] * 3 + [VideoShape(20, 2160, 3840)]
    chosen = choose_buckets([*videos, VideoShape(60, 480, 640)], candidate_buckets({}, is_miniature=False))
    assert set(chosen) == {(49, 480, 832), (49, 832, 480), (17, 480, 832), (49, 480, 640)}


@pytest.mark.parametrize("seed", range(30))
def test_every_video_that_is_long_enough_gets_one_of_a_few_shapes_that_suits_it(seed):
    rng = random.Random(seed)
    sizes = [(1080, 1920), (1920, 1080), (720, 1280), (480, 640), (270, 480), (1080, 1080), (375, 1242), (144, 176)]
    sizes = rng.sample(sizes, rng.randint(1, 4))
    videos = [VideoShape(rng.choice([5, 12, 40, 49, 300, 300]), *rng.choice(sizes)) for _ in range(rng.randint(1, 60))]
    buckets = choose_buckets(videos, candidate_buckets({}, is_miniature=False))
    assert len(buckets) <= len(sizes) + 4
    for video in videos:
        bucket = best_bucket(buckets, video)
        check_clip_shape(**bucket._asdict())
        assert bucket.num_frames <= video.num_frames and count_tokens(bucket._asdict()) <= 1.05 * 20_280
        assert picture_kept(bucket, video.width / video.height) >= 0.75
        assert max(bucket.height / video.height, bucket.width / video.width) <= 1.5


def test_a_side_that_is_typed_stands_and_the_others_follow_the_footage():
    for typed, expected in [({"num_frames": 17}, (17, 832, 480)), ({"width": 240}, (49, 416, 240))]:
        assert choose_buckets([VideoShape(99, 1920, 1080)], candidate_buckets(typed, False)) == [expected]


@pytest.mark.parametrize(
    ("flags", "model"), [([], "nvidia/"), (["--height", 144, "--width", 128], "nvidia/"), (["--width", 128], "the min")]
)
def test_only_a_tiny_typed_shape_means_the_miniature(tmp_path, hub, caplog, flags, model):
    write_mp4(tmp_path / "in/a.mp4", noise(9))
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, "--dry_run", *flags)
    assert caplog.messages[0].startswith(f"Model: {model}")


def test_a_stored_cache_keeps_its_model_and_shapes_and_gains_one_for_footage_that_needs_it(tmp_path, encoded):
    write_mp4(tmp_path / "in/wide.mp4", noise(9, 36, 64))
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, *MINIATURE)
    encoded()
    write_mp4(tmp_path / "in/upright.mp4", noise(6, 64, 36))
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION)
    assert shapes_in(tmp_path / "cache") == {"wide.mp4": (9, 32, 48), "upright.mp4": (5, 48, 32)}
    assert len(encoded()[0]) == 1


def test_a_cache_of_an_earlier_release_keeps_its_first_windows(tmp_path):
    write_mp4(tmp_path / "in/long.mp4", noise(40), fps=10)
    run(tmp_path / "in", cache := tmp_path / "cache", *CAPTION, "--fps", 16, "--width", 48)
    later_keys = ("defaults_version", "buckets", "reading", "default_caption")
    released = {key: value for key, value in manifest(cache).items() if key not in later_keys}
    (cache / "manifest.json").write_text(json.dumps(released))
    run_with_defaults(tmp_path / "in", cache, *CAPTION)
    assert manifest(cache) == released


def test_windows_span_a_long_take_without_its_black_start_and_do_not_swamp_the_rest(tmp_path, encoded):
    write_mp4(tmp_path / "in/take.mp4", np.concatenate([0 * noise(32), noise(400)]))
    for number in range(6):
        write_mp4(tmp_path / f"in/{number}.mp4", noise(9, seed=number))
    write_mp4(tmp_path / "in/cap.mp4", 0 * noise(20))
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, *MINIATURE)
    rows = index(tmp_path / "cache")
    starts = rows[rows.source == "take.mp4"].start_seconds
    assert len(rows) == 12 and (len(starts), starts.min(), starts.max()) == (6, 2, pytest.approx(423 / 16))
    assert all(frame.mean() > 64 for clip in encoded()[0] for frame in clip)


def test_photos_neither_cut_a_video_short_nor_set_the_usual_shape(tmp_path):
    write_mp4(tmp_path / "in/take.mp4", noise(54))
    for number, frame in enumerate(noise(7)):
        Image.fromarray(frame).save(tmp_path / f"in/photo{number}.png")
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, *MINIATURE)
    rows = index(tmp_path / "cache")
    assert sorted(rows.num_frames) == [1] * 7 + [9] * 6
    assert usual_shape(SimpleNamespace(rows=rows.to_dict("records")))[0] == 9


def test_footage_that_is_all_dark_is_kept(tmp_path):
    write_mp4(tmp_path / "in/night.mp4", noise(9) // 16)
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, *MINIATURE)
    assert len(index(tmp_path / "cache")) == 1


def test_slow_footage_repeats_no_frame(tmp_path, encoded, capsys):
    for name, fps in {"slow": 10, "fast": 30, "faster": 60, "timelapse": 1}.items():
        write_mp4(tmp_path / f"in/{name}.mp4", noise(fps if fps > 1 else 9), fps=fps)
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, *MINIATURE)
    assert manifest(tmp_path / "cache")["fps"] == 10
    assert [len({frame.tobytes() for frame in clip}) for clip in encoded()[0]] == [9, 9, 9]
    assert "timelapse.mp4: it has 1 frames a second" in capsys.readouterr().out
    run_with_defaults(tmp_path / "in", tmp_path / "typed", *CAPTION, *MINIATURE, "--fps", 16)
    assert "2 videos are slower than --fps 16" in capsys.readouterr().out


@pytest.mark.parametrize(("height", "width", "is_named"), [(128, 72, True), (72, 108, False)])
def test_a_typed_shape_that_crops_most_of_the_picture_says_so(tmp_path, capsys, height, width, is_named):
    write_mp4(tmp_path / "in/phone.mp4", gradient(9, height, width))
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *CAPTION, "--buckets", "9x32x48", "--dry_run")
    assert ("crop keeps as little as 38%" in capsys.readouterr().out) == is_named


def test_it_stops_where_most_videos_are_skipped_for_whatever_causes(tmp_path):
    write_files(tmp_path / "in", {"broken.mp4": "no video", "broken.txt": "A.", "short.txt": "B.", "good.txt": "C."})
    for name, count in {"short": 2, "good": 9, "uncaptioned": 9}.items():
        write_mp4(tmp_path / f"in/{name}.mp4", noise(count))
    with pytest.raises(InputError, match="3 of 4 videos.*--allow_skipped"):
        run_with_defaults(tmp_path / "in", tmp_path / "cache", *MINIATURE)
    assert not (tmp_path / "cache").exists()
    run_with_defaults(tmp_path / "in", tmp_path / "cache", *MINIATURE, "--allow_skipped")
    assert index(tmp_path / "cache").source.tolist() == ["good.mp4"]


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("[trigger] rolls.", "zq7", "zq7 rolls."),
        ("A [Trigger] on a table.", "zq7", "A zq7 on a table."),
        ("zq7, [trigger] stands.", "zq7", "zq7, stands."),
        ("Zq7 stands.", "zq7", "Zq7 stands."),
        ("A video of zq7.", "zq7", "A video of zq7."),
        ("zq77 stands.", "zq7", "zq7 zq77 stands."),
        ("[trigger] rolls.", r"<a\1>", r"<a\1> rolls."),
        ("[trigger], a ball.", "", "a ball."),
    ],
)
def test_a_text_gets_its_trigger_word_once(text, word, expected):
    assert with_trigger_word(text, word) == expected == with_trigger_word(expected, word)


@pytest.mark.parametrize(
    ("file", "kind"), [("episode_0.hdf5", "HDF5"), ("a/demo.H5", "HDF5"), ("train.tfrecord-00000-of-00001", "RLDS")]
)
def test_robot_data_in_another_format_is_named_with_the_way_to_convert_it(tmp_path, file, kind):
    write_files(tmp_path / "in", {file: "numbers", "README.md": "Episodes."})
    for dataset in (tmp_path / "in", tmp_path / "in" / file):
        with pytest.raises(InputError, match=f"{kind}.*LeRobot"):
            run(dataset, tmp_path / "cache", "--action_column", "action")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["real", "formats"])
def test_every_sample_clip_is_used(shared_clips, tmp_path, folder):
    clips = shutil.copytree(shared_clips / folder, tmp_path / "in")
    run_with_defaults(clips, tmp_path / "cache", *CAPTION, *MINIATURE)
    assert set(index(tmp_path / "cache").source) == {path.name for path in clips.glob("*.m[pk]*")}
