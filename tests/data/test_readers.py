"""Files as people save them give the same rows as clean ones."""

import csv
import io
import json
import math
import random
import unicodedata

import pandas as pd
import pytest
from data.media import captions, listing, mentions, notes_with, write_files

from cosmos25 import InputError
from cosmos25.data.sources.captions import MAX_CAPTION_CHARACTERS, load_caption_file, to_captions
from cosmos25.storage.text_files import FormatError, decode_text

CLEAN = 'file_name,caption\nclips/a.mp4,"Café, “slow”; pan"\nclips/é b.mp4,NA\nclips/c.mp4,007\n'
ROWS = {"clips/a.mp4": ["Café, “slow”; pan"], "clips/é b.mp4": ["NA"], "clips/c.mp4": ["007"]}
RECORDS = [{"video": video, "text": text} for video, (text,) in ROWS.items()]
LINES = "\n".join(map(json.dumps, RECORDS))
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, dict.fromkeys(ROWS, "video"))


def delimited(delimiter):
    return CLEAN.replace("name,", f"name{delimiter}").replace(".mp4,", f".mp4{delimiter}")


CSV_FORMS = {
    **{encoding: CLEAN.encode(encoding) for encoding in ENCODINGS},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": delimited(";"),
    "tabs": delimited("\t"),
    "spaces": delimited(" , "),
    "excel_hint": "sep=;\n" + delimited(";"),
    "header_case": CLEAN.replace("file_name,caption", " File Name ,CAPTION "),
    "usual_names": CLEAN.replace("file_name,caption", "video_path,prompt"),
    "blank_rows": CLEAN.replace("\n", "\n\n,\n"),
    "title": 'Video, as of "May,\n\n' + CLEAN,
    "padded": CLEAN.replace("\n", ",,\n"),
    "backslashes": CLEAN.replace("clips/", ".\\clips\\"),
    "path_case": CLEAN.replace("clips/a.mp4", "Clips/A.MP4"),
    "split_accents": unicodedata.normalize("NFD", CLEAN),
    "repeated_header": CLEAN.replace("clips/c", "\ufefffile_name,caption\nclips/c"),
    "no_break_spaces": CLEAN.replace(" ", "\xa0"),
    "colour_codes": CLEAN.replace("NA", "\x1b[1;32mNA\x1b[0m"),
    "no_header": CLEAN.partition("\n")[2],
}
JSON_FORMS = {
    "lines": LINES,
    "utf16_lines": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "list": json.dumps(RECORDS, indent=2),
    "wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "mapping": json.dumps(ROWS),
    "columns": json.dumps({"Video": list(ROWS), "Caption": list(ROWS.values())}),
    "pandas_default": pd.DataFrame(RECORDS).to_json(),
    "uneven_keys": LINES.replace('"text"', '"Text "', 1),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_csv(folder, form):
    assert captions(write_files(folder, {"Metadata.CSV": CSV_FORMS[form]})) == ROWS


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize("form", JSON_FORMS)
def test_json(folder, form, suffix):
    assert captions(write_files(folder, {f"table.{suffix}": JSON_FORMS[form]})) == ROWS


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [
        ("A piñata swings past a café’s façade.", "cp1252"),
        ("Żółta piłka toczy się w lewo.", "cp1250"),
        ("машина едет", "cp1251"),
        ("A red ball rolls left，then stops。", "gbk"),
        ("赤いボールが転がる", "shift_jis"),
        ("A red ball rolls left.", "utf-16-le"),
        ("A red ball rolls left.", "utf-16-be"),
        ("BMW passes a café", "utf-8"),
        ("x" * 300_000 + "é", "utf-8"),
    ],
    ids=range(9),
)
def test_text_in_any_usual_encoding(caption, encoding):
    assert decode_text(caption.encode(encoding), "a.txt") == caption


def test_numbers_and_lists_stay_what_they_were(folder):
    write_files(folder, {"a.json": '[{"path": "clips/a.mp4", "cap": 1.50}, {"path": "clips/c.mp4", "cap": NaN}]'})
    assert captions(folder / "a.json") == {"clips/a.mp4": ["1.50"], "clips/c.mp4": [""]}
    pd.DataFrame({"video": list(ROWS)[::2], "caption": [["it's", 'a "b"'], "[a] sign"]}).to_csv(folder / "b.csv")
    assert captions(folder / "b.csv") == {"clips/a.mp4": ["it's", 'a "b"'], "clips/c.mp4": ["[a] sign"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN + "clips/a.mp4,one, two\n", "t.csv, line 5: 3 .* 2"),
        ("t.csv", CLEAN + 'clips/a.mp4,"open\nclips/c.mp4,x\n', "t.csv, line 5.*quote"),
        ("t.csv", "video,caption,text\n", "t.csv, line 1.*'caption' and 'text'.*--caption_column"),
        ("t.csv", "video,caption,Caption\n", "line 1.*'caption' and 'Caption'"),
        ("t.csv", "id,words\n1,a\n", "'id', 'words'.*--video_column"),
        ("t.csv", "video,words\na.mp4,a\n", "'video', 'words'.*--default_caption"),
        ("t.csv", CLEAN.encode() + "a.mp4,é".encode("cp1252"), "t.csv, line 5.*UTF-8"),
        ("t.csv", b"\x89PNG\r\n\x1a\n", "t.csv, line 1.*UTF-8"),
        ("t.csv", "", "t.csv.*empty"),
        ("t.csv", 'video,text,end_seconds\na,x,2.5\nb,y,"1,200"', "line 3: .*'1,200'.*line 2.*'2.5'"),
        ("t.jsonl", LINES + '\n{"video": \n', "t.jsonl, line 4, column 11"),
        ("t.jsonl", LINES + '\n{"text": "a", "text": "b"}', "line 4.*'text'"),
        ("t.json", "[" * 100_000, "t.json, line 1.* 64"),
        ("t.json", "[1]", "t.json, entry 1"),
        ("t.parquet", "PAR1", "t.parquet"),
    ],
    ids=range(15),
)
def test_what_is_ambiguous_names_the_file_the_line_and_the_cause(folder, name, content, message):
    with pytest.raises(InputError, match=message):
        listing(write_files(folder, {name: content}) / name)


def test_seconds_and_splits_as_people_type_them(folder):
    rows = ["video;text;start_seconds;end_seconds;split", "clips/a.mp4;x;NA;1,250;Train.", "clips/c.mp4;y;2;NaN;ｖａｌ"]
    found = listing(write_files(folder, {"t.csv": "\n".join(rows)})).samples
    assert [(s.segment, s.split) for s in found] == [((0, 1.25), "train"), ((2, math.inf), "validation")]


def test_an_overlong_or_broken_caption_costs_only_its_row(folder):
    texts = ["x" * (MAX_CAPTION_CHARACTERS + 1), "\ud83d", "x" * MAX_CAPTION_CHARACTERS]
    found = listing(write_files(folder, {"t.json": json.dumps(dict(zip(ROWS, texts, strict=True)))}))
    assert [sample.source for sample in found.samples] == ["clips/c.mp4"]
    assert "100,000" in found.skipped[0].cause
    assert "surrogate" in found.skipped[1].cause


def random_caption(rng):
    pieces = [*"ab ,;\t|\"'\n\\{}#=0", "é", "ñ ", "€", "NA", "caption", ", ", '" ', "b.mp4"]
    return "".join(rng.choices(pieces, k=rng.randint(1, 12))).strip() or "x"


def test_any_caption_survives_any_way_of_saving_it(folder):
    rng = random.Random(0)
    for _ in range(400):
        rows = {video: random_caption(rng) for video in ROWS}
        encoding, newline = rng.choice(ENCODINGS), rng.choice(["\n", "\r\n"])
        table = io.StringIO()
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(table, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
        writer.writerows([("video", "caption"), *rows.items()])
        lines = (json.dumps({"video": v, "caption": c}, ensure_ascii=rng.random() < 0.5) for v, c in rows.items())
        texts = {"t.csv": table.getvalue(), "t.jsonl": "\n".join(lines), "a.txt": rows["clips/a.mp4"] + "\n"}
        write_files(folder, {name: text.replace("\n", newline).encode(encoding) for name, text in texts.items()})
        expected = {video: [caption] for video, caption in rows.items()}
        for name in ("t.csv", "t.jsonl"):
            found = listing(folder / name)
            if {sample.source: list(sample.captions) for sample in found.samples} != expected:
                # A code page is guessed from the language, which random characters do not have. The guess is told.
                assert encoding == "cp1252" and notes_with(found, "UTF-8", name)
        if encoding not in ("cp1252", "utf-16-le", "utf-16-be"):  # A few characters are too few to guess from.
            assert to_captions(load_caption_file(folder / "a.txt", "a.txt"), "a.txt") == (rows["clips/a.mp4"],)


def test_damaged_files_give_rows_or_a_message_and_never_a_crash(folder):
    rng = random.Random(1)
    outcomes = set()
    for _ in range(600):
        name, text = rng.choice([("t.csv", CLEAN), ("t.jsonl", LINES), ("t.json", JSON_FORMS["wrapped"])])
        data = bytearray(text.encode(rng.choice(ENCODINGS)))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 6)] = rng.choice(
                [b"", b'"', b"\n", b"[", b"\0", b"\\u0000", rng.randbytes(2)]
            )
        try:
            listing(write_files(folder, {name: bytes(data)}) / name)
            outcomes.add("rows")
        except InputError as error:
            assert name in str(error)
            outcomes.add("message")
    assert outcomes == {"rows", "message"}


def test_caption_objects():
    nvidia = {"one": {"short": "s", "long": "l", "medium": "m"}, "two": {"long": "l2", "short": "s"}}
    assert to_captions(nvidia, "f") == ("l", "m", "s", "l2")
    assert to_captions(nvidia, "f", "short") == ("s",)
    assert to_captions({"id": "7", "Caption": ["a", "b"]}, "f") == ("a", "b")
    with pytest.raises(FormatError, match="f: .*caption"):
        to_captions({"id": "7", "fps": "30"}, "f")


def test_a_file_that_is_not_unicode_is_listed_with_its_encoding(tmp_path, caplog):
    texts = {"a.txt": "машина едет".encode("cp1251"), "b.txt": "café".encode("utf-16"), "c.txt": "plain"}
    found = listing(write_files(tmp_path, texts | dict.fromkeys(["a.mp4", "b.mp4", "c.mp4"], "")))
    (note,) = found.notes
    assert mentions(note, "Windows-1251", "a.txt") and "b.txt" not in note
    assert not caplog.text
    load_caption_file(tmp_path / "a.txt", "a.txt")
    assert caplog.messages == found.notes


def test_mixed_encodings_that_pass_for_one_are_listed(caplog):
    mixed = CLEAN.encode() + "clips/a.mp4,Un café très chaud\n".encode("cp1252")
    decode_text(mixed, "t.csv")
    (message,) = caplog.messages
    assert "t.csv" in message


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 321\n"


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", "t.arrow", "t.zip", "t.tar", "meta/info.json"])
def test_an_lfs_pointer_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"{name}.*git lfs pull"):
        listing(write_files(tmp_path, {name: LFS_POINTER}))


def test_a_caption_file_that_is_not_what_it_seems_costs_its_clip(tmp_path):
    files = {"a.txt": LFS_POINTER, "b.txt": r"{\rtf1\ansi A ball.}", "c.rtf": r"{\rtf1 A.}", "d.docx": b"PK\x03\x04"}
    found = listing(write_files(tmp_path, files | {f"{name}.mp4": "" for name in "abcd"}), default_caption="x")
    assert "git lfs pull" in found.skipped[0].cause
    assert ["plain text" in skip.cause for skip in found.skipped] == [False, True, True, True]


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_table_without_a_header_whose_captions_hold_commas(folder, delimiter):
    rows = f"clips/a.mp4{delimiter}A ball, red\nclips/c.mp4{delimiter}A sign, text"
    expected = {"clips/a.mp4": ["A ball, red"], "clips/c.mp4": ["A sign, text"]}
    assert captions(write_files(folder, {"t.csv": rows})) == expected
