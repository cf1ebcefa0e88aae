import json
import random

import pytest
from results.runs import write_picture

from cosmos25.generation.prompts import make_request, read_entries

PROMPTS = ['A café, "at night"', "[Wide shot] NA", "1.50", "# 机器人"]
DEFAULTS = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 2, "guidance_scale": 7.0}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompts.txt", "\r\n\r\n".join(f" {prompt}\t".replace(" ", "\xa0") for prompt in PROMPTS)),
        ("validation.json", json.dumps({"data": [{"caption": prompt, "notes": 1} for prompt in PROMPTS]})),
        ("list.JSON", json.dumps(PROMPTS, ensure_ascii=False)),
        ("lines.jsonl", "\n".join(json.dumps({"Prompt": prompt}) for prompt in PROMPTS)),
    ],
)
def test_prompts_read_the_same_however_they_were_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_entries(["typed"], tmp_path / name) == [{"prompt": prompt} for prompt in ["typed", *PROMPTS]]


def test_an_entrys_settings_win_and_its_picture_is_found_beside_the_file(tmp_path):
    (tmp_path / "media").mkdir()
    write_picture(tmp_path / "media" / "a.png")
    entry = {"caption": "a", "image_path": "media\\a.png", "video_path": "truth.mp4", "height": "16", "width": 48.0}
    (tmp_path / "v.json").write_text(json.dumps({"data": [entry | {"num_frames": None}]}))
    request = make_request(*read_entries(None, tmp_path / "v.json"), DEFAULTS)
    assert (request.height, request.width, request.num_frames, request.first_frames.shape) == (
        16,
        48,
        9,
        (1, 16, 48, 3),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": []}', "holds no prompt"),
        ('{"data": [{"caption": "a"},]}', "line 1, column"),
        ('{"data": [{"caption": "a"}, {"height": 32}]}', 'entry 2: "caption" is missing'),
        ('{"data": [{"caption": "a", "heigth": 32}]}', "Did you mean 'height'"),
        ('{"data": [{"caption": "a", "height": 32.5}]}', "not a whole number"),
        ('{"data": [{"caption": "a", "num_frames": 8}]}', "5 and 9"),
        ('{"data": [{"caption": "a", "image_path": "absent.png"}]}', "'absent.png' is no file"),
        ('{"data": [{"caption": "a", "video_path": "v.json"}]}', "cannot start a video from"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "v.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        [make_request(entry, DEFAULTS) for entry in read_entries(None, tmp_path / "v.json")]


def test_any_json_gives_requests_or_one_message(tmp_path):
    rng, made = random.Random(0), 0
    values = [None, "", "a", "\0", "\ud800", "x" * 5000, True, -1, 0, 16, 1e400, 2.5, [], ["a"], {}, {"data": 1}]
    keys = ["caption", "image_path", "video_path", "height", "seed", "guidance_scale", "data", ""]
    for _ in range(500):
        entry = {"caption": "a"} | {rng.choice(keys): rng.choice(values) for _ in range(2)}
        (tmp_path / "v.json").write_text(
            json.dumps(rng.choice([entry, [entry], {"data": [entry]}, rng.choice(values)]))
        )
        try:
            made += len({make_request(each, DEFAULTS).digest for each in read_entries(None, tmp_path / "v.json")})
        except SystemExit as error:
            assert str(error).startswith("error: ")
    assert made > 20
