import errno
import gzip
import io
import os
import tarfile
import zipfile
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
from data.media import captions, listing, notes_with, write_files

from cosmos25 import InputError

CLIPS = {"a.mp4": "A", "a.txt": "first", "b.mp4": "B", "b.json": '{"caption": "second"}'}


@pytest.fixture(autouse=True)
def unpacked(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    return datasets.config.HF_DATASETS_CACHE


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def tarred(files, mode="w"):
    """A Path stands for a link to it."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(text, Path):
                member.type, member.linkname, text = tarfile.SYMTYPE, str(text), ""
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("set.zip", zipped({f"set/{name}": text for name, text in CLIPS.items()} | {"__MACOSX/set/._a.mp4": ""})),
        ("set.ZIP", zipped({f"set\\{name}": text for name, text in CLIPS.items()})),
        ("set.tar.gz", tarred({f"./{name}": text for name, text in CLIPS.items()}, "w:gz")),
        ("set.tar", tarred({"a.mp4": Path(".store"), ".store": "A"} | dict(list(CLIPS.items())[1:]))),
    ],
    ids=range(4),
)
def test_an_archive_reads_as_its_folder(tmp_path, hub, name, content):
    hub.serve("lab/packed", write_files(tmp_path, {name: content}), "dataset")
    for dataset in (tmp_path / name, f"lab/packed@{name}"):
        assert captions(dataset) == {"a.mp4": ["first"], "b.mp4": ["second"]}
        assert [sample.media.read_text() for sample in listing(dataset).samples] == ["A", "B"]
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_webdataset_shards(tmp_path, hub):
    shards = {name: tarred(CLIPS) for name in ("train-0.tar", "train-1.tar", "val-0.tar")}
    hub.serve("lab/shards", write_files(tmp_path, shards | {"train-2.tar": tarred(CLIPS)[:2561]}), "dataset")
    assert [sample.source for sample in listing("lab/shards", max_samples=1).samples] == [
        "train-0.tar/a.mp4",
        "val-0.tar/a.mp4",
    ]
    assert hub.downloads == ["train-0.tar", "val-0.tar"]
    for name in (tmp_path, "lab/shards"):
        found = listing(name)
        assert [(s.split, s.media.read_text(), *s.captions) for s in found.samples] == [
            (split, *clip) for split in ("train", "train", "validation") for clip in [("A", "first"), ("B", "second")]
        ]
        assert found.skipped[0].source == "train-2.tar"


def test_a_table_beside_or_inside_an_archive(tmp_path, unpacked):
    table, videos = {"metadata.csv": "file_name,text\nvideos/a.mp4,first"}, {"videos/a.mp4": "A"}
    for name, files in {"x": table | {"v.zip": zipped(videos)}, "y": {"v.zip": zipped(table | videos)}}.items():
        assert captions(write_files(tmp_path / name, files)) == {"v.zip/videos/a.mp4": ["first"]}
    made = sorted(unpacked.rglob("*.mp4"))
    listing(tmp_path / "x")
    assert sorted(unpacked.rglob("*.mp4")) == made
    write_files(tmp_path / "x", {"v.zip": zipped({"videos/a.mp4": "changed"})})
    assert listing(tmp_path / "x").samples[0].media.read_text() == "changed"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped(CLIPS | {"../out.mp4": ""}), "a.zip.*../out.mp4"),
        ("a.tar", tarred(CLIPS | {"x\\..\\..\\out.mp4": ""}), "a.tar.*out.mp4"),
        ("a.tar", tarred(CLIPS | {"c.mp4": Path("../out.mp4")}), "a.tar.*c.mp4"),
        ("a.zip", zipped(CLIPS | {"c.mp4": "0" * 10**6}), "a.zip.* 100,000"),
        ("a.tgz", tarred(CLIPS | {"c.mp4": "0" * 10**6}, "w:gz"), "a.tgz.* 100,000"),
        ("a.zip", zipped(CLIPS)[:-30], "a.zip"),
    ],
    ids=range(6),
)
def test_a_refused_archive_leaves_no_file(tmp_path, unpacked, monkeypatch, name, content, message):
    monkeypatch.setattr("cosmos25.data.sources.archives.UNPACKED_BYTES_ALWAYS_ALLOWED", 100_000)
    monkeypatch.setattr("cosmos25.data.sources.archives.MAX_UNPACKED_RATIO", 10)
    with pytest.raises(InputError, match=message):
        listing(write_files(tmp_path, {name: content}))
    assert not list(unpacked.rglob("*.mp4"))


def test_an_absolute_name_stays_inside_and_a_full_disk_is_named(tmp_path, unpacked, monkeypatch):
    write_files(tmp_path, {"a.tar": tarred({f"{tmp_path}/{name}": text for name, text in CLIPS.items()})})
    assert listing(tmp_path / "a.tar").samples[0].media.is_relative_to(unpacked)
    assert not (tmp_path / "a.mp4").exists()
    monkeypatch.setattr("shutil.copyfileobj", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(InputError, match="b.tar.*HF_DATASETS_CACHE"):
        listing(write_files(tmp_path, {"b.tar": tarred(CLIPS)}) / "b.tar")


MORE = {"c.mp4": "C" * 30_000, "c.txt": "third"}
WHOLE = tarred(CLIPS | MORE)
THIRD = WHOLE.index(b"c.mp4")  # Where its header begins.


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_joined_tars_are_all_read(tmp_path, mode):
    found = listing(write_files(tmp_path, {"a.tar": tarred(CLIPS, mode) + tarred(MORE, mode)}))
    assert [sample.captions for sample in found.samples] == [("first",), ("second",), ("third",)]
    assert not found.notes


@pytest.mark.parametrize(
    "content",
    [
        WHOLE[: THIRD + 100],
        gzip.compress(WHOLE[: THIRD + 100]),
        WHOLE[: THIRD + 100] + tarred(MORE),
        WHOLE[: THIRD + 100].ljust(len(WHOLE), b"\0"),
        WHOLE.replace(b"c.txt", b"d.txt"),
        tarred(CLIPS, "w:gz") + tarred(MORE, "w:gz")[:60] + bytes(200),
    ],
    ids=range(6),
)
def test_a_damaged_header_is_not_the_end_of_a_tar(tmp_path, content):
    (skip,) = listing(write_files(tmp_path, {"good.tar": WHOLE, "bad.tar": content})).skipped
    assert skip.source == "bad.tar"


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.tar", WHOLE[:THIRD], "may have lost files"),
        ("a.tar", WHOLE[:THIRD].ljust(len(WHOLE), b"\0"), "may have lost files"),
        ("a.tar", WHOLE[:THIRD].ljust(len(WHOLE), b"\0") + tarred(MORE), "may have lost files"),
        ("a.tar", tarred(CLIPS)[:1536].ljust(tarfile.RECORDSIZE, b"\0"), "may have lost files"),
        ("a.tar", tarred(CLIPS) + tarred({"a.mp4": "other"}), "several files of one name"),
        ("a.zip", zipped(MORE) + zipped(CLIPS), "begin with other data"),
    ],
    ids=range(6),
)
def test_what_an_archive_may_have_lost_is_said_at_every_run(tmp_path, name, content, note):
    write_files(tmp_path, {name: content})
    for dataset in (tmp_path, tmp_path / name):
        (said,) = listing(dataset).notes
        assert note in said and said.endswith(name)


def test_parts_and_other_kinds_of_archive_are_named_and_not_fetched(tmp_path, hub):
    names = ["b.tar.gz.aa", "b.tar.gz.part.ab", "b.tgz.part1", "b.tar00", "b.zip.001", "b.z01", "b_part_aa"]
    names += ["b.7z", "b.tar.zst", "b.tar.gz.part-1-of-2"]
    others = dict.fromkeys([*names, "a.tar.md5", "a.target"], "x")
    hub.serve("lab/parts", write_files(tmp_path, {"a.tar": WHOLE} | others), "dataset")
    assert [skip.source for skip in listing("lab/parts").skipped] == sorted(names)
    assert hub.downloads == ["a.tar"]
    (tmp_path / "a.tar").unlink()
    for dataset in (tmp_path, tmp_path / "b.z01"):
        with pytest.raises(InputError, match="b\\..*join"):
            listing(dataset)
    assert notes_with(listing(write_files(tmp_path, CLIPS)), "--dataset_name", "b.7z")


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("utf-8", "Würfel"),
        ("cp437", "Würfel"),
        ("gbk", "蓝色方块"),
        ("cp932", "赤いボールの表"),
        ("cp866", "синий куб"),
    ],
)
def test_a_zips_names_may_lack_the_unicode_flag(tmp_path, encoding, name):
    raw = name.encode(encoding)
    placeholder = "x" * len(raw)  # `zipfile` sets the flag on any name that is not ASCII.
    files = {f"{placeholder}.mp4": "A", "é.mp4": "B", "metadata.csv": f"file_name,text\n{name}.mp4,one\né.mp4,two"}
    write_files(tmp_path, {"a.zip": zipped(files).replace(placeholder.encode(), raw)})
    assert captions(tmp_path / "a.zip") == {f"{name}.mp4": ["one"], "é.mp4": ["two"]}


def test_an_archive_is_unpacked_again_only_if_its_bytes_change(tmp_path, unpacked):
    archive = write_files(tmp_path, {"a.tar": tarred(CLIPS)}) / "a.tar"
    first = listing(archive).samples[0].media
    archive.chmod(0o600)
    archive = archive.rename(tmp_path / "b.tar")
    assert listing(archive).samples[0].media == first
    assert list(unpacked.rglob("a.mp4")) == [first]
    before = archive.stat()
    archive.write_bytes(tarred(CLIPS | {"a.mp4": "Z"}))
    os.utime(archive, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert listing(archive).samples[0].media.read_text() == "Z"


def test_parts_that_are_named_like_whole_tars(tmp_path):
    parts = {"a.0.tar": WHOLE[:10240], "a.1.tar": WHOLE[10240:-1024], "a.2.tar": WHOLE[-1024:]}
    with pytest.raises(InputError, match="a.0.tar.*join"):
        listing(write_files(tmp_path, parts))
