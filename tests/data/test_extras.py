"""--extra_column, and the arrays that it and --action_column read."""

import io
import json
import random

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from data.media import listing, mentions, notes_with, write_files
from PIL import Image

from cosmos25 import InputError
from cosmos25.data.samples import ClipError
from cosmos25.data.sources.arrays import read_numbers, read_values
from cosmos25.storage.text_files import FormatError

CLIPS = {"videos/a.mp4": "", "videos/b.mp4": ""}
CAPTIONS = {"videos/a.txt": "first", "videos/b.txt": "second"}
POSE = np.array([[0.5, -1], [2, 3.25], [1e-3, 4]], np.float32)
MASK = np.arange(12, dtype=np.uint8).reshape(3, 4)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def npy(array):
    return saved(lambda file: np.save(file, array))


def png(array):
    return saved(lambda file: Image.fromarray(array).save(file, "png"))


def read_array(path, name, key=""):
    return read_numbers(path, name, key, by_frame=False).rows


def extras(name, *columns, **options):
    found = listing(name, extra_column=columns, **options)
    assert not found.skipped
    return list(map(read_values, found.samples))


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


FRAME = pd.DataFrame(POSE)
ARRAY_FILES = {
    "a.npy": npy(POSE.astype(np.float64)),
    "a.npz": saved(lambda file: np.savez(file, pose=POSE, other=MASK)),
    "a.safetensors": safetensors.numpy.save({"anything": POSE}),
    "a.json": json.dumps({"pose": POSE.tolist(), "fps": 5}),
    "bare.csv": FRAME.to_csv(index=False, header=False),
    "numbered.csv": FRAME.to_csv(index=False),
    "indexed.csv": FRAME.to_csv(),
    "named.csv": ("Run 3\r\n\r\n" + FRAME.to_csv(index=False, header=["x", "y"])).encode("utf-16"),
    "european.csv": FRAME.to_csv(index=False, header=["x", "y"], sep=";", decimal=","),
    "savetxt.csv": saved(lambda file: np.savetxt(file, POSE, header="x y")),
}


@pytest.mark.parametrize("name", ARRAY_FILES)
def test_an_array_reads_alike_however_it_was_saved(tmp_path, name):
    assert_same(read_array(write_files(tmp_path, {name: ARRAY_FILES[name]}) / name, name, "pose"), POSE)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y\n1,2\n3,oops\n", "a.csv, line 3: 'oops'"),
        ("a.csv", "1,2\n3\n5,6\n", "a.csv, line 2: 1 .* 2"),
        ("a.csv", "1,2\n#DIV/0!,4\n", "line 2: '#DIV/0!'"),
        ("a.csv", "1,2\n,\n5,6\n", "line 2: ''"),
        ("a.csv", '"1,200",2\n', "line 1: '1,200'"),
        ("a.json", "[[1, 2], [3]]", "a.json"),
        ("a.npy", npy(np.array([{}])), "a.npy"),
        ("a.npz", saved(lambda file: np.savez(file, x=POSE, y=POSE)), "a.npz.*x, y.*'pose'"),
    ],
    ids=range(8),
)
def test_a_bad_array_is_named(tmp_path, name, content, message):
    with pytest.raises(FormatError, match=message):
        read_array(write_files(tmp_path, {name: content}) / name, name, "pose")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_frame_numbers_are_not_taken_for_the_values_that_are_missing(tmp_path, delimiter):
    def read(text):
        path = write_files(tmp_path, {"a.csv": text.replace(",", delimiter)}) / "a.csv"
        return read_numbers(path, "a.csv", "success").rows.ravel().tolist()

    assert read("success,\n0,\n0,\n1,\n,\n") == read("frame,success,\n0,0,\n1,0,\n2,1,\n") == [0, 0, 1]
    with pytest.raises(FormatError, match="a.csv: 'frame.+success' above line 2"):
        read("frame,success\n0,\n1,\n2,\n")
    with pytest.raises(FormatError, match="a.csv only numbers its rows"):
        read("frame\n0\n1\n2\n")


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_damaged_array_gives_numbers_or_a_message(tmp_path):
    rng = random.Random(0)
    files = ARRAY_FILES | {"a.png": png(MASK)}
    outcomes = set()
    for name in rng.choices(list(files), k=500):
        data = bytearray(files[name].encode() if isinstance(files[name], str) else files[name])
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 4)] = rng.choice([b"", b'"', b"\n", b",", rng.randbytes(2)])
        try:
            assert read_array(write_files(tmp_path, {name: bytes(data)}) / name, name, "pose").dtype.kind in "buif"
            outcomes.add("numbers")
        except FormatError as error:
            assert name in str(error)
            outcomes.add("message")
    assert outcomes == {"numbers", "message"}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_tables_numbers_texts_arrays_and_files(tmp_path, hub, suffix):
    columns = {"weight": [1, 0.5], "label": [3, 4], "scene": ["007", "dusk"], "mask": ["m/1.png", "m/2.npy"]}
    poses = [POSE, POSE + 1] if suffix == "csv" else [POSE.tolist(), (POSE + 1).tolist()]
    table = pd.DataFrame({"video": list(CLIPS), "text": ["x", "y"], **columns, "pose": poses})
    writers = {"csv": table.to_csv, "jsonl": lambda: table.to_json(orient="records", lines=True)}
    files = {f"t.{suffix}": writers.get(suffix, table.to_parquet)(), "m/1.png": png(MASK), "m/2.npy": npy(MASK + 1)}
    hub.serve("lab/clips", write_files(tmp_path, CLIPS | files), "dataset")
    for name in (tmp_path, "lab/clips"):
        first, second = extras(name, *columns, "pose")
        assert_same(first["weight"], np.float32(1))
        assert_same(second["weight"], np.float32(0.5))
        assert_same(second["label"], np.int64(4))
        assert (first["scene"], second["scene"]) == ("007", "dusk")
        assert_same([first["mask"], second["mask"]], [MASK, MASK + 1])
        assert_same([first["pose"], second["pose"]], [POSE, POSE + 1])


@pytest.mark.parametrize("pattern", ["mask/{}.png", "masks/{}.png", "videos/{}.mask.png", "videos/mask/{}.png"])
@pytest.mark.parametrize("captions", [CAPTIONS, {"t.csv": "video,text\nvideos/a.mp4,x\nvideos/b.mp4,y"}], ids="ab")
def test_a_file_of_the_same_name_is_a_value_and_no_clip(tmp_path, pattern, captions):
    write_files(tmp_path, CLIPS | captions | {pattern.format("b"): png(MASK + 1), pattern.format("a"): png(MASK)})
    assert_same([found["mask"] for found in extras(tmp_path, "mask")], [MASK, MASK + 1])
    assert not listing(tmp_path, extra_column=["mask"]).notes


def test_a_missing_value_is_named(tmp_path):
    write_files(tmp_path, CLIPS | CAPTIONS | {"weight/a.txt": "0.5\n", "videos/a.pose.npy": "damaged"})
    found = listing(tmp_path, extra_column=["weight", "pose"])
    (skip,) = found.skipped
    assert skip.source == "videos/b.mp4" and "weight" in skip.cause
    with pytest.raises(ClipError, match="videos/a.pose.npy"):
        read_values(found.samples[0])
    assert_same(read_values(listing(tmp_path, extra_column=["weight"]).samples[0])["weight"], np.float32(0.5))
    with pytest.raises(InputError, match="'mask'.*mask/clip.npy"):
        listing(tmp_path, extra_column=["mask"])

    rows = "video,text,w,m\nvideos/a.mp4,x,,1\nvideos/a.mp4,y,1,gone.npy\nvideos/b.mp4,y,1,2\nvideos/b.mp4,z,1,3"
    table = write_files(tmp_path, {"t.csv": rows}) / "t.csv"
    found = listing(table, extra_column=["w", "m"])
    empty, gone = found.skipped
    assert mentions(empty.cause, "t.csv, line 2: w") and mentions(gone.cause, "t.csv, line 3", "gone.npy")
    assert [read_values(sample)["m"] for sample in found.samples] == ["2", "3"]
    (note,) = found.notes
    assert mentions(note, " m ", "t.csv, line 3")
    assert notes_with(listing(table, extra_column=["video"]), ".npy", "videos/a.mp4")
    with pytest.raises(InputError, match="'mask'.*'video', 'text', 'w', 'm'"):
        listing(table, extra_column=["mask"])


def test_numbers_as_people_type_them(tmp_path):
    def weights(delimiter, *cells):
        rows = [("video", "text", "w"), *(("videos/a.mp4", "x", cell) for cell in cells)]
        write_files(tmp_path, CLIPS | {"t.csv": "\n".join(map(delimiter.join, rows))})
        return [float(read_values(sample)["w"]) for sample in listing(tmp_path, extra_column=["w"]).samples]

    assert weights(";", "1,250", "n/a", "2") == [1.25, 2]
    for cells in (['"1,200"', "3"], ['"1,200.5"', "3"]):
        with pytest.raises(InputError, match="t.csv, line 2: .*'1,200"):
            weights(",", *cells)
    write_files(tmp_path, {"plan.csv": "0,1\n0.5,-1\n"})
    assert read_array(tmp_path / "plan.csv", "plan.csv").tolist() == [[0, 1], [0.5, -1]]
