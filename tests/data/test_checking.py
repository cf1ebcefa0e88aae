import logging
import os
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.media import write_files
from safetensors.torch import load_file, save_file

from cosmos25.data.cache.checking import damaged_files
from cosmos25.data.cache.index import episode_ids
from cosmos25.data.cache_marks import is_cache
from cosmos25.data.held_out import split_hash

RELEASED = Path(__file__).parents[1] / "release/b888e7b/cache"


@pytest.fixture
def cache(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "cache")


def test_what_is_a_cache(cache, tmp_path):
    assert not is_cache(write_files(tmp_path / "raw", {"manifest.json": '{"format_version": 1}', "latents/a": ""}))
    assert not is_cache(tmp_path / "absent")
    manifest = (cache / "manifest.json").read_bytes()
    assert is_cache(write_files(tmp_path / "downloaded", {"manifest.json": manifest}))
    assert is_cache(write_files(cache, {"manifest.json": manifest[:20]}))


def test_each_kind_of_damage_is_named(cache, caplog):
    rows = datasets.Dataset(pq.read_table(next(cache.glob("index/*"))))
    assert damaged_files(cache, rows) == []
    gone, cut, nan = rows["latent_file"][:3]
    zeroed = rows["text_files"][0][0]
    (cache / gone).unlink()
    os.truncate(cache / cut, 200)
    save_file({"latents": load_file(cache / nan)["latents"] * float("nan")}, cache / nan)
    (cache / zeroed).write_bytes((cache / zeroed).read_bytes()[:-4096] + bytes(4096))
    causes = dict(line.split(": ") for line in damaged_files(cache, rows))
    assert causes == {
        gone: "it is missing",
        cut: "it is cut short or damaged",
        nan: "it holds NaN or infinity",
        zeroed: "it has been overwritten with zeros",
    }
    with caplog.at_level(logging.INFO, "cosmos25"):
        assert damaged_files(cache, rows, seconds=-1) == []
    assert "10 files" in caplog.text


@pytest.mark.parametrize("name", ["/data/a.safetensors", "../a.safetensors", "text/../../a", "..\\a", "C:a"])
def test_a_path_that_leaves_the_folder_is_always_found(cache, name):
    rows = pa.table({"latent_file": ["latents/a..b"], "text_files": [["text/a", name]]})
    assert damaged_files(cache, rows, seconds=-1) == [f"{name}: the path leaves the cache's folder"]


def test_an_index_without_episodes_has_them_in_its_sources():
    cameras = ["videos/top/episode_000012.mp4", "videos/wrist/file-000.mp4#episode_000012"]
    others = ["a.mp4", "a.mp4#shot_2", "é/episode_12.mp4"]
    assert episode_ids(pa.table({"source": cameras + others})) == ["episode_000012"] * 2 + others


def test_the_order_of_holding_out_is_that_of_the_releases():
    assert [split_hash(name) for name in ("episode_000012", "a.mp4#shot_2", "é/episode_12.mp4")] == [
        0.08589595648610682,
        0.5817113059404357,
        0.12961944328381414,
    ]
