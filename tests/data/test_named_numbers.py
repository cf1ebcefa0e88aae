"""Files of actions as people save them, and the names of their numbers."""

import json

import numpy as np
import pandas as pd
import pytest
from data.caches import manifest, run
from data.media import listing, mentions, numbered, write_files
from data.test_robots import BY_VERSION, write_lerobot
from PIL import Image

from cosmos25.data.sources.arrays import read_numbers
from cosmos25.storage.text_files import FormatError
from cosmos25.storage.video_writer import write_mp4

NAMES = ("x", "y", "grip")
TABLE = pd.DataFrame({"x": [0.5, 2.0, -1.25], "y": [1.0, 0.0, 3.5], "grip": [1, 0, 1]})
ROWS = TABLE.to_numpy().tolist()
NUMBERED = TABLE.set_axis(range(3), axis=1)
TIMED = TABLE.assign(timestamp=[0, 0.1, 0.2])[["timestamp", *NAMES]]
CSV = TABLE.to_csv(index=False)
NAMED_FILES = {
    "plain.csv": CSV,
    "indexed.csv": TABLE.to_csv(),
    "timed.csv": TIMED.to_csv(index=False),
    "dated.csv": TABLE.assign(Time="May 1, 10:00").to_csv(index=False),
    "booleans.csv": TABLE.astype({"grip": bool}).to_csv(index=False),
    "european.csv": TIMED.to_csv(index=False, sep=";", decimal=","),
    "savetxt.csv": "# " + CSV.replace(",", " ") + "# the end\n",
    "savetxt_commas.csv": "# timestamp x y grip\n" + TIMED.to_csv(index=False, header=False),
    "titled.csv": "Run of Monday,,\n,,\n" + CSV,
    "double_spaced.csv": CSV.replace("\n", "\n\n"),
    "padded.tsv": CSV.replace(",", "\t").replace("\n", "\t\t\n"),
    "records.json": TIMED.to_json(orient="records"),
    "columns.json": json.dumps(TIMED.to_dict("list")),
    "wrapped.json": json.dumps({"fps": 10, "action": TABLE.to_dict("records")}),
    "nested.json": json.dumps([{"reward": 0, "action": row} for row in TABLE.to_dict("records")]),
    "columns.parquet": TIMED.set_axis([7, 3, 5]).to_parquet(),
}
UNNAMED_FILES = {
    "bare.csv": TABLE.to_csv(index=False, header=False),
    "numbered.csv": NUMBERED.to_csv(index=False),
    "numbered_european.csv": NUMBERED.to_csv(index=False, sep=";", decimal=","),
    "numbered_indexed.csv": NUMBERED.to_csv(),
    "numbered_timed.csv": NUMBERED.assign(frame=range(3)).to_csv(index=False),
    "twice_named.csv": CSV.replace("y", "x"),
    "action.json": json.dumps({"fps": 10, "action": ROWS}),
    "actions.json": json.dumps({"fps": 10, "actions": ROWS}),
    "records.json": json.dumps([{"reward": 0, "action": row} for row in ROWS]),
    "lists.parquet": pd.DataFrame({"frame_index": range(3), "joints": ROWS}).to_parquet(),
    "episode.parquet": pd.DataFrame({"state": ROWS[::-1], "action": ROWS}).to_parquet(),
    "numbered.parquet": NUMBERED.to_parquet(),
}


def read(folder, name, content):
    rows, names = read_numbers(write_files(folder, {name: content}) / name, name)
    assert rows.dtype == np.float32
    return rows.tolist(), names


@pytest.mark.parametrize("name", NAMED_FILES)
def test_a_table_gives_its_rows_and_their_names(tmp_path, name):
    assert read(tmp_path, name, NAMED_FILES[name]) == (ROWS, NAMES)


@pytest.mark.parametrize("name", UNNAMED_FILES)
def test_a_table_without_names_gives_its_rows(tmp_path, name):
    assert read(tmp_path, name, UNNAMED_FILES[name]) == (ROWS, None)


@pytest.mark.parametrize("label", ["timestamp", "Time (s)", "t", "frame", "frame_index", "index", "Step", "Unnamed: 0"])
def test_an_index_column_is_left_out_with_a_warning_but_only_of_rows_for_frames(tmp_path, caplog, label):
    assert read(tmp_path, "a.csv", TABLE.to_csv(index_label=label)) == (ROWS, NAMES)
    (message,) = caplog.messages
    assert f"{label!r}" in message and "a.csv" in message
    assert read_numbers(tmp_path / "a.csv", "a.csv", by_frame=False).rows[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        ("0,1\n0.5,1\n0.25,0\n", [[0.5, 1], [0.25, 0]], "Line 1"),
        ("0\n0.5\n0.25\n", [[0.5], [0.25]], "Line 1"),
        (",0,1\n0,3,4\n1,5,6\n", [[3, 4], [5, 6]], "Line 1"),
        ("0\n1\n0\n", [[0], [1], [0]], "'0' in line 1"),
        ("x,y,z\n0,1,2\n0.5,0.5,0.5\n", [[0, 1, 2], [0.5] * 3], ""),
        ("0.0,1.0,2.0\n0.5,0.5,0.5\n", [[0, 1, 2], [0.5] * 3], ""),
        ("Monday\nx,y\n1,2\n", [[1, 2]], "line 3"),
    ],
    ids=range(7),
)
def test_a_first_row_that_may_be_a_header(tmp_path, caplog, content, rows, warning):
    assert read(tmp_path, "a.csv", content)[0] == rows
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "0,1,2\n3,4,5\n6,7,8\n", "'0,1,2' in line 1"),
        ("a.csv", "#N/A,#N/A\n1,2\n", "'#N/A,#N/A' above line 2"),
        ("a.csv", "x,y\n#N/A,#DIV/0!\n1,2\n", "above line 3"),
        ("a.csv", "x,y\n,\n1,2\n", "',' above line 3"),
        ("a.csv", "#N/A,0\n1,2\n", "line 1: '#N/A'"),
        ("a.csv", "t,x\n0,#N/A\n1,2\n", "line 2: '#N/A'"),
        ("a.csv", "x,y\n1,2\n\n5,6\n", "line 3: ''"),
        ("a.csv", "1\n\n5\n", "line 2: ''"),
        ("a.csv", "Title\nx,y\n1,2\n3,4,5\n", "line 4"),
        ("a.csv", "t,x,y\n0,1,\n1,2,\n", "'t,x,y' above line 2"),
        ("a.csv", "0,1\n1,0\n0,1\n", "'0,1' in line 1"),
        ("a.csv", "x,y\nlost,lost\n1,2\n", "'lost,lost' above line 3"),
        ("a.csv", "x,y\n\n1,2\n3,4\n", "above line 3"),
        ("a.csv", "x,y\n<NA>,<NA>\n1,2\n", "above line 3"),
        ("a.csv", '"x" "y"\n"1" 5 6\n', "above line 2"),
        ("a.csv", "x,y\n", "a.csv"),
        ("a.json", '{"state": [[1, 2]], "next": [[3, 4]]}', "state, next"),
        ("a.json", '[{"x": 1, "remark": "go"}]', "a.json"),
        ("a.json", TABLE.to_json(orient="index"), "x, y, grip"),
        ("a.parquet", "PAR1", "a.parquet"),
    ],
    ids=range(20),
)
def test_a_file_that_could_shift_or_mix_the_rows_is_refused(tmp_path, name, content, message):
    with pytest.raises(FormatError, match=message) as raised:
        read(tmp_path, name, content)
    assert name in str(raised.value)


def test_clips_are_put_in_one_order_and_other_names_are_skipped(tmp_path, capsys):
    table = pd.concat([TIMED] * 3)
    files = {
        "a.action.csv": table.rename(columns={"y": "z"}).to_csv(index=False),
        "b.action.json": table[["grip", "x", "y"]].to_json(orient="records"),
        "c.action.csv": table.to_csv(index=False),
        "d.action.parquet": table.to_parquet(),
        "e.action.json": json.dumps(ROWS * 3),
    }
    folder = write_files(tmp_path / "in", files)
    for name in "abcde":
        write_mp4(folder / f"{name}.mp4", numbered(9))
    found = listing(folder, action_column=["action"], default_caption="")
    assert [sample.robot["actions"].rows.tolist() for sample in found.samples] == [ROWS * 3] * 4
    assert [sample.robot["actions"].names for sample in found.samples] == [NAMES] * 3 + [None]
    (skip,) = found.skipped
    assert skip.source == "a.mp4" and mentions(skip.cause, "x, z, grip", "x, y, grip")
    (note,) = found.notes
    assert "'timestamp'" in note and note.endswith("a.action.csv, c.action.csv, d.action.parquet")
    run(folder, tmp_path / "cache", "--action_column", "action", "--default_caption", "")
    assert manifest(tmp_path / "cache")["actions"]["names"] == list(NAMES)
    assert "x, y, grip\n" in capsys.readouterr().out.partition("Actions:")[2]


def test_joined_columns_qualify_only_the_names_that_clash(tmp_path):
    write_files(tmp_path, {"a.mp4": "", "a.txt": "go", "a.left.csv": "x,grip\n1,2", "a.right.csv": "x,y\n3,4"})
    write_files(tmp_path, {"a.bare.csv": "5"})
    (sample,) = listing(tmp_path, action_column=["right", "left"]).samples
    assert (sample.robot["actions"].rows.tolist(), sample.robot["actions"].names) == (
        [[3, 4, 1, 2]],
        ("right.x", "y", "left.x", "grip"),
    )
    assert listing(tmp_path, action_column=["left", "bare"]).samples[0].robot["actions"].names is None


@BY_VERSION
@pytest.mark.parametrize(
    ("written", "names"),
    [
        *((form, ("a", "b", "grip")) for form in (["a", "b"], [["a", "b"]], {"motors": ["a", "b"]}, {"a": 0, "b": 1})),
        ({"left": ["a"], "right": ["grip"]}, ("a", "action.grip", "gripper.grip")),
        *((form, None) for form in (None, ["motors"], ["a", "b", "c"], ["a", "a"], {"motors": None})),
    ],
)
def test_lerobots_names(tmp_path, version, written, names):
    path = write_lerobot(tmp_path, version) / "meta/info.json"
    info = json.loads(path.read_text())
    info["features"]["action"]["names"], info["features"]["gripper"]["names"] = written, ["grip"]
    path.write_text(json.dumps(info))
    assert listing(tmp_path, action_column=["action", "gripper"]).samples[0].robot["actions"].names == names


@pytest.mark.parametrize("place", ["take.action.npy", "action/take.npy", "take/take.action.npy"])
@pytest.mark.parametrize("captions", [{"take.txt": "go"}, {"t.csv": "video,text\ntake,go"}, {}], ids="abc")
def test_a_folder_of_frames_finds_its_actions(tmp_path, place, captions):
    write_files(tmp_path, captions | {place: "", "take/0.png": ""})
    np.save(tmp_path / place, TABLE.to_numpy())
    for number, frame in enumerate(numbered(3)):
        Image.fromarray(frame).save(tmp_path / f"take/{number}.png")
    (sample,) = listing(tmp_path, action_column=["action"], default_caption="go").samples
    assert (len(sample.media.frames), sample.robot["actions"].rows.tolist()) == (3, ROWS)


@pytest.mark.parametrize(
    "text", ["success\nFalse\nFalse\nTrue", "FALSE\r\nFALSE\r\nTRUE\r\n", ",success\n0,False\n1,False\n2,True"]
)
def test_flags_of_success_may_be_words(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_numbers(tmp_path / "a.csv", "a.csv", "success").rows.flatten().tolist() == [0, 0, 1]
