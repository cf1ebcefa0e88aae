"""preprocess.py from end to end, on the miniature."""

import base64
import errno
import io
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from data.caches import content, index, manifest, run
from data.media import difference, encode, gradient, numbered, numbers, write_files
from PIL import Image
from safetensors.torch import load_file, save_file

from cosmos25 import InputError
from cosmos25.data.cache import hub_push, inspection, report
from cosmos25.data.cache.builder import CacheBuilder
from cosmos25.data.cache.folder import CacheFolder
from cosmos25.data.cache.index import episode_ids
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.clip import Bucket
from cosmos25.data.keys import content_key
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.shapes import write_clips
from cosmos25.storage.video_writer import write_mp4

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_clips(folder / "clips", 4, seed=0)
    run(folder / "clips", folder / "cache")
    return folder


@pytest.fixture
def clips(original, tmp_path):
    return shutil.copytree(original / "clips", tmp_path / "clips")


@pytest.fixture
def cache(original, tmp_path):
    return shutil.copytree(original / "cache", tmp_path / "cache")


def damage_the_middle(path):
    write_mp4(path, np.random.default_rng(0).integers(0, 255, (9, 64, 64, 3), np.uint8))
    data = bytearray(path.read_bytes())
    data[-len(data) // 4 : -len(data) // 8] = bytes(len(data) // 4 - len(data) // 8)
    path.write_bytes(data)


def test_the_format(original):
    expected = {"format_version": 1, "model": "miniature", "fps": 16, "text_features": "projected"}
    assert manifest(original / "cache").items() >= expected.items()
    row = datasets.load_dataset(str(original / "cache"), split="train")[1]
    assert load_file(original / "cache" / row.pop("latent_file"))["latents"].shape == (16, 3, 4, 4)
    assert len(load_file(original / "cache" / row.pop("text_files")[0])["text"]) == 512
    caption = (original / "clips/00001.txt").read_text()
    shape = {"num_frames": 9, "height": 32, "width": 32}
    assert row == {"source": "00001.mp4", "caption": caption, "captions": [caption], "start_seconds": 0, **shape}
    files = (path for path in (original / "cache").rglob("*") if path.is_file())
    assert not any(str(original).encode() in path.read_bytes() for path in files)


def test_a_second_run_loads_nothing_even_after_a_move(original, clips, cache, no_weights):
    run(clips, cache)
    assert content(cache) == content(original / "cache")


def test_only_what_changed_is_encoded(clips, cache, encoded, tmp_path):
    (clips / "00000.txt").write_text("new words")
    run(clips, cache)
    assert encoded() == ([], ["new words"])

    write_mp4(clips / "00001.mp4", numbered(9))
    run(clips, cache)
    new_clips, new_captions = encoded()
    assert (list(map(numbers, new_clips)), new_captions) == ([list(range(9))], [])

    (clips / "00002.mp4").unlink()
    run(clips, cache)
    assert encoded() == ([], [])
    assert datasets.load_dataset(str(cache), split="train")["source"] == ["00000.mp4", "00001.mp4", "00003.mp4"]
    assert len(list(cache.rglob("*.safetensors"))) == 10
    run(clips, cache, "--prune")
    assert len(list(cache.rglob("*.safetensors"))) == 6

    run(clips, tmp_path / "fresh", "--num_workers", 0)
    assert content(cache) == content(tmp_path / "fresh")


def test_a_replacement_of_the_same_size_and_date_is_noticed(tmp_path, encoded):
    for shade in (50, 200):
        Image.new("RGB", (32, 32), (shade,) * 3).save(tmp_path / "a.bmp")
        os.utime(tmp_path / "a.bmp", (1, 1))
        run(tmp_path, tmp_path / "cache inside", "--default_caption", "grey")
        assert [clip.mean() for clip in encoded()[0]] == [shade]


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        (["--width", 48], [4, 0]),
        (["--fps", 16.5], [4, 0]),
        (["--vae_dtype", "bf16"], [4, 0]),
        (["--raw_text"], [0, 4]),
        (["--trigger_word", "TOK"], [0, 4]),
    ],
)
def test_changed_settings_are_noticed(clips, cache, encoded, flags, counts):
    run(clips, cache, *flags)
    assert list(map(len, encoded())) == counts


@pytest.mark.parametrize(("part", "counts"), [("vae", [4, 0]), ("text_encoder", [0, 4]), ("transformer", [0, 4])])
def test_changed_weights_are_noticed(clips, cache, encoded, tmp_path, part, counts):
    (path,) = (shutil.copytree(MINIATURE_DIR, tmp_path / "other") / part).glob("*.safetensors")
    save_file({key: tensor * 1.1 for key, tensor in load_file(path).items()}, path, {"format": "pt"})
    run(clips, cache, "--pretrained_model_name_or_path", tmp_path / "other", "--buckets", "9x32x32")
    assert list(map(len, encoded())) == counts
    assert json.loads((cache / "manifest.json").read_text())["model"] == "other"


def test_lost_and_truncated_entries_are_made_again(original, clips, cache):
    rows = index(cache)
    os.truncate(cache / rows.latent_file[0], 200)
    os.truncate(cache / rows.text_files[1][0], 0)
    (cache / rows.latent_file[2]).unlink()
    run(clips, cache)
    assert content(cache) == content(original / "cache")


def test_zeroed_and_nan_entries_are_made_again(original, clips, cache):
    run(clips, cache)  # This run finds every file sound, and remembers it.
    rows = index(cache)
    latents = load_file(cache / rows.latent_file[0])["latents"].clone()
    latents[5, 1, 2, 3] = float("nan")
    save_file({"latents": latents}, cache / rows.latent_file[0])
    with (cache / rows.text_files[1][0]).open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    (cache / rows.latent_file[2]).write_bytes(bytes(3000))
    run(clips, cache)
    assert content(cache) == content(original / "cache")


def test_what_its_user_put_in_a_cache_stays(clips, cache):
    card = (cache / "README.md").read_text().replace("tags:", "license: mit\ntags:") + "\nShot in Lyon.\n"
    write_files(cache, {"README.md": card, "latents/notes.txt": "mine", "index/mine.parquet": "mine"})
    run(clips, cache, "--prune")
    assert (cache / "README.md").read_text() == card
    run(clips, cache, "--prune", "--max_samples", 3)
    assert all(text in (cache / "README.md").read_text() for text in ("license: mit", "Shot in Lyon."))
    assert len(datasets.load_dataset(str(cache), split="train")) == 3
    assert (cache / "latents/notes.txt").read_text() == (cache / "index/mine.parquet").read_text() == "mine"


def test_a_full_disk_leaves_the_cache_valid(original, clips, cache, encoded):
    write_clips(clips / "more", 5, seed=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))  # Latents still fit; text features do not.
    try:
        with pytest.raises(InputError, match="cannot write to .* is intact"):
            run(clips, cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert content(cache) == content(original / "cache")
    assert all(load_file(path) for path in cache.rglob("*.safetensors"))
    encoded()
    run(clips, cache)
    assert list(map(len, encoded())) == [0, 1]
    assert len(index(cache)) == 9


@pytest.mark.slow
def test_a_killed_run_carries_on_and_two_processes_give_the_same_bytes(clips, tmp_path, encoded):
    write_clips(clips / "more", 60, seed=1)
    damage_the_middle(clips / "00003.mp4")
    shape = ["--buckets", "9x32x32", "--max_windows", "1"]
    script = [ROOT / "preprocess.py", *shape, "--dataset_name", clips, "--output_dir"]
    killed = subprocess.Popen([sys.executable, *script, tmp_path / "killed"], stderr=subprocess.DEVNULL)
    while not list((tmp_path / "killed").glob("latents/*/*.safetensors")):
        with pytest.raises(subprocess.TimeoutExpired):
            killed.wait(0.01)
    killed.kill()
    assert killed.wait() == -signal.SIGKILL
    kept = len(list((tmp_path / "killed").glob("latents/*/*.safetensors")))
    assert not (tmp_path / "killed/manifest.json").exists()
    run(clips, tmp_path / "killed")
    assert len(encoded()[0]) == 63 - kept

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    on_cpu = {"ACCELERATE_USE_CPU": "true"} if torch.cuda.device_count() < 2 else {}
    command = [sys.executable, *launch, *script, tmp_path / "shared"]
    done = subprocess.run(command, env=os.environ | on_cpu, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Clips: 100%.* 32/32", done.stderr)  # The main process decoded its half.
    assert done.stdout.count("00003.mp4: it is damaged") == 1
    if not (on_cpu and torch.cuda.is_available()):  # The same bytes on the same kind of device.
        assert content(tmp_path / "shared") == content(tmp_path / "killed")


@pytest.mark.slow
def test_two_processes_give_the_same_aligned_videos(tmp_path):
    for number in range(3):
        write_mp4(tmp_path / f"in/{number}.mp4", numbered(9, 10 * number))
        write_mp4(tmp_path / f"in/depth/{number}.mp4", numbered(9, 100 + 10 * number))
    flags = ["--default_caption", "x", "--aligned_column", "depth", "--buckets", "9x32x32"]
    run(tmp_path / "in", tmp_path / "alone", *flags)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    script = [ROOT / "preprocess.py", "--dataset_name", tmp_path / "in", "--output_dir", tmp_path / "shared", *flags]
    subprocess.run([sys.executable, *launch, *script], env=os.environ | {"ACCELERATE_USE_CPU": "true"}, check=True)
    for name in index(tmp_path / "alone").extra_file:
        torch.testing.assert_close(
            *(load_file(tmp_path / cache / name) for cache in ("alone", "shared")), atol=1e-2, rtol=0
        )


def test_buckets_windows_stills_splits_and_several_captions(tmp_path, encoded):
    folder = write_files(tmp_path / "in", {"val/long.json": '["one", "two"]'})
    write_mp4(folder / "val/long.mp4", numbered(28))
    write_mp4(folder / "short.mp4", numbered(7))
    write_mp4(folder / "wide.mp4", gradient(9, 32, 64))
    Image.fromarray(gradient(1, 40, 90)[0]).save(folder / "still.png")
    buckets = ["--buckets", "9x32x32", "5x32x32,9x16x32"]
    run(folder, tmp_path / "cache", *buckets, "--max_windows", 0, "--default_caption", "any")
    train, validation = index(tmp_path / "cache"), index(tmp_path / "cache", "validation")
    shapes = train[["source", "num_frames", "height", "width"]].values.tolist()
    assert shapes == [["short.mp4", 5, 32, 32], ["still.png", 1, 16, 32], ["wide.mp4", 9, 16, 32]]
    latent_shapes = [load_file(tmp_path / "cache" / name)["latents"].shape for name in train.latent_file]
    assert latent_shapes == [(16, 2, 4, 4), (16, 1, 2, 4), (16, 3, 2, 4)]
    assert validation.start_seconds.tolist() == [0, 9 / 16, 18 / 16]
    assert (list(validation.captions[2]), len(set(validation.text_files[2]))) == (["one", "two"], 2)
    assert [n for clip in encoded()[0] if clip.shape == (9, 32, 32, 3) for n in numbers(clip)] == list(range(27))
    assert list(datasets.load_dataset(str(tmp_path / "cache"))) == ["train", "validation"]


def test_lerobot_v3_episodes_are_cut_from_one_file(tmp_path, encoded):
    camera, ends = "observation.images.top", [0, 20, 25, 60]
    info = {
        "codebase_version": "v3.0",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": {camera: {"dtype": "video"}, "action": {"dtype": "float32"}},
    }
    place = {
        "chunk_index": 0,
        "file_index": 2,
        "from_timestamp": np.divide(ends[:-1], 30),
        "to_timestamp": np.divide(ends[1:], 30),
    }
    episodes = {"episode_index": range(3), "tasks": [["pick"], ["drop"], ["push", "slide"]]}
    table = pd.DataFrame(episodes | {f"videos/{camera}/{key}": value for key, value in place.items()}).to_parquet()
    video = f"videos/{camera}/chunk-000/file-002.mp4"
    files = {"meta/info.json": json.dumps(info), "meta/episodes/chunk-000/file-000.parquet": table, video: ""}
    folder = write_files(tmp_path / "robot", files)
    encode(
        folder / video,
        numbered(60),
        "-c:v",
        "libaom-av1",
        "-usage",
        "realtime",
        "-g",
        2,
        "-pix_fmt",
        "yuv420p",
        rate=30,
    )
    run(folder, tmp_path / "cache")
    steps = np.array([0, 2, 4, 6, 7, 9, 11, 13, 15])
    new_clips, new_captions = encoded()
    assert list(map(numbers, new_clips)) == [steps.tolist(), (25 + steps).tolist()]
    assert new_captions == ["pick", "push", "slide"]
    assert index(tmp_path / "cache").source.tolist() == [f"{video}#episode_000000", f"{video}#episode_000002"]


def test_embedded_videos_give_the_same_cache(original, clips, cache, no_weights):
    videos = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(clips.glob("*.mp4"))]
    pd.DataFrame({"video": videos, "text": index(cache).caption}).to_parquet(clips / "all.parquet")
    shutil.rmtree(cache / ".cosmos25")
    run(clips / "all.parquet", cache)
    assert content(cache) == content(original / "cache")


def test_tiling_encodes_in_tiles(tmp_path):
    Image.fromarray(gradient(1, 32, 320)[0]).save(tmp_path / "a.png")
    found = []
    for flags in ([], ["--vae_tiling"]):
        run(tmp_path, tmp_path / "cache", "--buckets", "1x32x320", "--default_caption", "x", *flags)
        found.append(load_file(tmp_path / "cache" / index(tmp_path / "cache").latent_file[0])["latents"])
    assert found[0].shape == found[1].shape == (16, 1, 4, 40)
    assert not torch.equal(*found)


@pytest.fixture
def troubled(clips):
    write_mp4(clips / "short.mp4", numbered(8))
    damage_the_middle(clips / "damaged.mp4")
    files = {"empty.mp4": "", "junk.mp4": "junk" * 99, "00000.txt": " ", "00001.txt": "7" * 600}
    files |= dict.fromkeys(["00002.txt", "00003.txt", "short.txt", "damaged.txt", "empty.txt", "junk.txt"], "same\x1b")
    return write_files(clips, files)


def test_a_dry_run_says_what_the_real_run_does(troubled, tmp_path, hub, capsys):
    hub.serve("lab/model", MINIATURE_DIR)
    flags = ["--pretrained_model_name_or_path", "lab/model", "--buckets", "9x32x32", "--raw_text"]
    run(troubled, tmp_path / "cache", *flags, "--dry_run")
    said = capsys.readouterr().out
    assert not (tmp_path / "cache").exists()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    for expected in [
        "train 9x32x32 4",
        "Skipped: 4 empty.mp4: the file is empty junk.mp4: it is damaged",
        "short.mp4: too short: it gives 8 of the 9 frames needed at 16 fps damaged.mp4: it is damaged",
        "empty caption: 1 00000.mp4",
        "Repeated captions: 1 2 videos: same\\x1b",
        "cut at 512 tokens: 1 00001.mp4",
        "Would encode 4 clips and 3 captions",
    ]:
        assert expected in " ".join(said.split())

    run(troubled, tmp_path / "cache", *flags)
    assert capsys.readouterr().out.startswith(said[: said.index("; ", said.index("Disk"))])
    assert index(tmp_path / "cache").source.tolist() == [f"0000{n}.mp4" for n in range(4)]
    size, unit = said[said.index("Disk") :].split()[1:3]
    on_disk = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.safetensors"))
    assert float(size) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(on_disk, rel=0.05)
    assert not [name for name in hub.downloads if name.startswith("transformer/diffusion")]  # Raw text needs none.

    run(troubled, tmp_path / "cache", *flags, "--dry_run")
    assert "Would encode 0 clips and 0 captions" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--strict"], "(?s)--strict.*empty.mp4"),
        (["--strict", "--dry_run"], "(?s)--strict.*damaged.mp4"),
        (["--num_frames", 13], "(?s)no usable clip.*9 of the 13 frames"),
        (["--num_frames", 13, "--dry_run"], "no usable clip"),
        (["--num_frames", 10], "9 and 13"),
        (["--height", 40], "32 and 48"),
        (["--buckets", "32x32"], "--buckets"),
        (["--buckets", "9x32x32", "--width", 32], "--buckets.*--width"),
        (["--buckets", "9x32x160000"], "width 160000"),
        (["--fps", "nan"], "--fps"),
        (["--fps", "1e-320"], "--fps"),
        (["--buckets", ","], "--buckets"),
        (["--buckets", "9x32x" + "1" * 5000], "--buckets"),
        (["--num_workers", 2**64], "--num_workers.* 256"),
        (["--push_to_hub", "--num_frames", 13], "no usable clip"),
        (["--max_samples", 0], "--max_samples"),
        (["--window_stride", 4, "--max_windows", 1], "--max_windows"),
        (["--pretrained_model_name_or_path", "lab/typo"], "lab/typo"),
        (["--push_to_hub", "--hub_dataset_id", "a/b/c"], "a/b/c"),
    ],
)
def test_bad_input_fails_before_any_model_loads(troubled, tmp_path, hub, no_weights, flags, message):
    with pytest.raises(InputError, match=message):
        run(troubled, tmp_path / "cache", *flags)
    assert not (tmp_path / "cache").exists()
    assert not hub.repos


def test_a_dry_run_needs_no_login_for_nvidias_model(clips, tmp_path, hub, capsys):
    hub.serve("nvidia/Cosmos-Predict2.5-2B", MINIATURE_DIR, revision="diffusers/base/post-trained", gated=True)
    flags = ["--pretrained_model_name_or_path", "nvidia/Cosmos-Predict2.5-2B", "--num_frames", 1]
    run(clips, tmp_path / "cache", *flags, "--dry_run")
    said = capsys.readouterr().out
    assert all(text in said for text in ("1x32x32", "4.2 MB of text", "hf auth login", "Would encode 4 clips"))


def test_a_real_model_on_the_cpu_is_refused(clips, tmp_path, monkeypatch, device):
    if device.type != "cpu":
        pytest.skip("there is a GPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("cosmos25.cli.device.has_nvidia_gpu", lambda: True)
    with pytest.raises(InputError, match="would run on the CPU"):
        run(clips, tmp_path / "cache", "--pretrained_model_name_or_path", "nvidia/Cosmos-Predict2.5-2B")


def test_the_summary_prints_on_an_ascii_terminal(clips, cache, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    run(write_files(clips, {"é.mp4": ""}), cache)
    assert b"\\xe9.mp4: it has no caption" in sys.stdout.buffer.getvalue()


def test_strict_also_stops_at_damage_that_only_decoding_finds(original, clips, cache):
    damage_the_middle(clips / "00001.mp4")
    with pytest.raises(InputError, match="(?s)--strict.*00001.mp4"):
        run(clips, cache, "--strict")
    assert content(cache) == content(original / "cache")


def test_folders_that_are_not_to_be_written(clips, cache, tmp_path, no_weights):
    with pytest.raises(InputError, match="--output_dir"):
        run(clips, clips)
    with pytest.raises(InputError, match="cache.*--dataset_name"):
        run(cache, tmp_path / "again")
    with CacheFolder(cache).locked(), pytest.raises(InputError, match="another run.*--output_dir"):
        run(clips, cache)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        if tag == "img":
            self.pictures.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(dict(attributes)["src"][23:])))))

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_what_the_model_sees_and_text_stays_text(tmp_path):
    name, caption = '"onload="x"><u>', "<script>alert(1)</script> & {{ 7 * 7 }}"
    folder = write_files(tmp_path / "<i>", {f"{name}.txt": caption, "<s>.mp4": ""})
    write_mp4(folder / f"{name}.mp4", gradient(9, 32, 96))
    run(folder, tmp_path / "cache")
    page = Page(tmp_path / "cache/report.html")
    assert not page.tags & {"script", "onload", "u", "i", "s"}
    assert all(text in page.text for text in (name, caption, "<i>", "<s>.mp4"))
    assert difference(page.pictures[0][3::6, 3:192:6], gradient(1, 32, 96)[0, :, 32:64]) < 4


def test_a_large_set_is_sampled_from_every_bucket(clips, cache, monkeypatch):
    monkeypatch.setattr(report, "CLIPS_SHOWN", 2)
    Image.fromarray(gradient()[0]).save(clips / "rare.png")
    run(clips, cache, "--default_caption", "x")
    page = Page(cache / "report.html")
    assert "A sample of 2 among 5 clips" in page.text
    assert [picture.shape[1] for picture in page.pictures] == [4 * 192, 192]


def test_a_cache_goes_public_only_when_asked(clips, cache, hub, tmp_path):
    (tmp_path / "empty").mkdir()
    hub.serve("tester/cache", tmp_path / "empty", "dataset")
    with pytest.raises(InputError, match="tester/cache.*--hub_public"):
        run(clips, cache, "--push_to_hub")
    assert not list((tmp_path / "empty").iterdir())
    run(clips, cache, "--push_to_hub", "--hub_public")
    assert content(tmp_path / "empty") == content(cache)


def test_a_push_sends_what_trainers_read_and_then_only_changes(clips, cache, hub):
    run(clips, cache, "--push_to_hub")
    repo = hub.repos["dataset", "tester/cache"]
    assert repo.private
    assert content(repo.folder) == content(cache)
    untouched = repo.oid(index(cache).latent_file[0])
    (clips / "00000.txt").write_text("new words")
    run(clips, cache, "--push_to_hub", "--hub_dataset_id", "tester/cache")
    assert repo.oid(index(cache).latent_file[0]) == untouched
    truths = [f"truth/{path.name}" for path in cache.glob("truth/*")]
    assert len(truths) == 4
    assert set(repo.files()) == {*content(cache), *truths, "README.md", f"index/{next(cache.glob('index/*')).name}"}
    assert datasets.load_dataset("tester/cache", split="train")[0]["caption"] == "new words"

    hub.faults["/commit/"] = 403
    (clips / "00000.txt").write_text("newer words")
    with pytest.raises(InputError, match="tester/cache"):
        run(clips, cache, "--push_to_hub")
    hub.serve("tester/videos", clips, "dataset")
    with pytest.raises(InputError, match="--hub_dataset_id"):
        run(clips, cache, "--push_to_hub", "--hub_dataset_id", "tester/videos")


def test_a_push_replaces_nothing_of_anothers(clips, cache, hub, tmp_path):
    notes = hub.serve("tester/cache", write_files(tmp_path / "notes", {"README.md": "Mine."}), "dataset", private=True)
    with pytest.raises(InputError, match="--hub_dataset_id"):
        run(clips, cache, "--push_to_hub")
    assert notes.files() == ["README.md"]

    (notes.folder / "README.md").unlink()
    run(clips, cache, "--push_to_hub")
    with (notes.folder / "README.md").open("a") as card:
        card.write("Written on the Hub.")
    run(clips, cache, "--push_to_hub", "--max_samples", 3)
    card = (notes.folder / "README.md").read_text()
    assert "Written on the Hub." in card
    assert next(cache.glob("index/*")).name in card
    with pytest.raises(InputError, match="tester/cache.*--hub_dataset_id"):
        run(clips, tmp_path / "other/cache", "--push_to_hub")


def test_a_push_shows_no_outside_path_and_keeps_to_the_hubs_limits(cache, hub, monkeypatch):
    rows = index(cache)
    rows["source"] = ["../home/ann/a.mp4", "/home/bob/a.mp4", "C:\\home\\a.mp4", "kept/a.mp4"]
    rows.to_parquet(cache / manifest(cache)["index"]["train"])
    waits = []
    monkeypatch.setattr(hub_push, "FILES_PER_COMMIT", 3)
    monkeypatch.setattr(hub_push, "COMMITS_PER_HOUR", 2)
    monkeypatch.setattr(hub_push.time, "sleep", waits.append)
    hub_push.push_cache(cache, hub_push.create_cache_repo("cache", private=True))
    sources = index(hub.repos["dataset", "tester/cache"].folder).source
    assert [re.sub("outside-[0-9a-f]{8}", "*", source) for source in sources] == ["*/a.mp4"] * 3 + ["kept/a.mp4"]
    assert sources.is_unique
    assert max(hub.commits) == 3
    assert len([wait for wait in waits if wait > 3500]) == len(hub.commits) - 2

    rows["latent_file"] = "../clips/00000.txt"
    rows.to_parquet(cache / manifest(cache)["index"]["train"])
    with pytest.raises(InputError, match="../clips/00000.txt"):
        hub_push.push_cache(cache, "tester/cache")


def test_the_index_names_episodes_and_keeps_its_name(tmp_path):
    names = ["a.mp4", "top/episode_000003.mp4", "val/b.mp4", "wrist/episode_000003.mp4"]
    for number, name in enumerate(names):
        write_mp4(tmp_path / "in" / name, numbered(9, 10 * number))
    run(tmp_path / "in", tmp_path / "cache", "--default_caption", "x")
    splits = datasets.load_dataset(str(tmp_path / "cache"))
    assert list(splits["train"]["episode"]) == [None, "episode_000003", "episode_000003"]
    assert episode_ids(splits["train"].data.table) == ["a.mp4", "episode_000003", "episode_000003"]
    assert episode_ids(splits["validation"].data.table) == ["val/b.mp4"]
    released_rows = splits["train"].remove_columns("episode").to_list()
    assert manifest(tmp_path / "cache")["index"]["train"] == f"index/train-{content_key(released_rows)[:16]}.parquet"


def test_a_file_that_the_system_failed_to_read_is_tried_again(clips, tmp_path, monkeypatch):
    open_file = Path.open

    def fail_for_one(path, *args, **kwargs):
        if path.name == "00001.mp4":
            raise OSError(errno.EIO, "Input/output error")
        return open_file(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fail_for_one)
        run(clips, tmp_path / "cache")
    assert len(index(tmp_path / "cache")) == 3
    run(clips, tmp_path / "cache")
    assert len(index(tmp_path / "cache")) == 4


def test_most_videos_skipped_for_several_causes_is_the_first_warning(troubled, tmp_path, capsys):
    (troubled / "00003.txt").unlink()
    run(troubled, tmp_path / "cache", "--dry_run")
    assert "5 of 8" in capsys.readouterr().out.split("WARNING:")[1]


def test_a_preview_writes_nothing_and_spares_the_build_its_hashing(original, clips, tmp_path, monkeypatch):
    builder = CacheBuilder(CacheOptions(str(clips), output_dir=tmp_path / "cache", buckets=[Bucket(9, 32, 32)]))
    plan = builder.preview()
    assert not (tmp_path / "cache").exists()
    assert (plan.manifest.fps, plan.manifest.index, len(plan.index_tables()["train"])) == (16, {}, 4)
    monkeypatch.setattr(inspection, "probe", lambda _: pytest.fail("a file was inspected again"))
    builder.build()
    assert content(tmp_path / "cache") == content(original / "cache")
    assert builder.preview().manifest == Manifest.load(original / "cache")


@pytest.mark.parametrize("release", ["b888e7b", "8cb0f3b"])
def test_a_released_manifest_is_written_again_as_it_was(release):
    folder = ROOT / "tests/release" / release / "cache"
    assert json.loads(Manifest.load(folder).to_json()) == manifest(folder)


def test_a_table_with_other_videos_and_the_same_time_is_read_anew(tmp_path, encoded):
    table = tmp_path / "in/train.parquet"
    table.parent.mkdir()
    for first in (0, 50):
        write_mp4(tmp_path / "video.mp4", numbered(9, first))
        pd.DataFrame({"video": [(tmp_path / "video.mp4").read_bytes()], "caption": "A count."}).to_parquet(table)
        os.utime(table, (10**9, 10**9))
        run(table.parent, tmp_path / f"cache{first}")
    assert set(index(tmp_path / "cache0").latent_file) != set(index(tmp_path / "cache50").latent_file)


def test_videos_that_trade_names_meanwhile_never_keep_each_others_pixels(original, tmp_path, monkeypatch):
    clips = shutil.copytree(original / "clips", tmp_path / "clips")
    one, other, *_ = sorted(clips.glob("*.mp4"))
    locate = CacheBuilder._locate_weights

    def trade(*arguments):
        one.rename(tmp_path / "spare")
        other.rename(one)
        (tmp_path / "spare").rename(other)
        return locate(*arguments) if arguments else None

    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed during preprocessing"):
        patch.setattr(CacheBuilder, "_locate_weights", trade)
        run(clips, tmp_path / "cache")
    trade()
    run(clips, tmp_path / "cache")
    assert content(tmp_path / "cache") == content(original / "cache")


def test_a_cache_that_cannot_fit_the_disk_is_refused_before_encoding(original, tmp_path, monkeypatch, no_weights):
    monkeypatch.setattr("cosmos25.data.cache.builder.free_bytes", lambda folder: 1000)
    with pytest.raises(InputError, match="1.0 kB is free"):
        run(original / "clips", tmp_path / "cache")
