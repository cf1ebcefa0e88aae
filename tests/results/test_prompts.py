import json
import random

import numpy as np
import pytest
import yaml
from results.runs import generate, write_picture

from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.prompts import make_request, read_entries
from cosmos25.storage.video_writer import write_mp4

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
    request = make_request(*read_entries(None, tmp_path / "v.json"), DEFAULTS, TrainingInfo())
    assert (request.height, request.width, request.num_frames, request.first_frames.shape) == (
        16,
        48,
        9,
        (1, 16, 48, 3),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a", "resolution": "720p"}', "v.json.*resolution"),
        ('{"prompt": "a", "inference_type": "video2world"}', "v.json.*input_path"),
        ('{"data": []}', "v.json"),
        ('{"data": [{"caption": "a"},]}', "v.json.*line 1"),
        ('{"data": [{"caption": "a"}, {"height": 32}]}', "entry 2.*caption"),
        ('{"data": [{"caption": "a", "heigth": 32}]}', "'heigth'.*'height'"),
        ('{"data": [{"caption": "a", "height": 32.5}]}', "entry 1.*height"),
        ('{"data": [{"caption": "a", "num_frames": 8}]}', "num_frames.*5.*9"),
        ('{"data": [{"caption": "a", "image_path": "absent.png"}]}', "image_path.*absent.png"),
        ('{"data": [{"caption": "a", "video_path": "v.json"}]}', "v.json"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "v.json").write_text(text)
    with pytest.raises(InputError, match=message):
        generate(tmp_path / "out", "--prompt_file", tmp_path / "v.json")


def test_a_yaml_file_of_the_wrong_form_is_not_called_invalid(tmp_path):
    (tmp_path / "v.yaml").write_text("data: [{caption: a, resolution: 720p}]")
    with pytest.raises(InputError, match="entry 1: resolution") as refusal:
        generate(tmp_path / "out", "--prompt_file", tmp_path / "v.yaml")
    assert "YAML" not in str(refusal.value)


def test_any_json_gives_requests_or_one_message(tmp_path):
    rng, made = random.Random(0), 0
    values = [None, "", "a", "\0", "\ud800", "x" * 5000, True, -1, 0, 16, 1e400, 2.5, [], ["a"], {}, {"data": 1}]
    keys = ["caption", "image_path", "video_path", "height", "seed", "guidance_scale", "data", "", "samples", "name"]
    keys += ["resolution", "inference_type", "input_path", "prompt_path", "negative_prompt"]
    for _ in range(500):
        entry = {"caption": "a"} | {rng.choice(keys): rng.choice(values) for _ in range(2)}
        (tmp_path / "v.json").write_text(
            json.dumps(rng.choice([entry, [entry], {"data": [entry]}, rng.choice(values)]))
        )
        try:
            made += len(
                {
                    make_request(each, DEFAULTS, TrainingInfo()).digest
                    for each in read_entries(None, tmp_path / "v.json")
                }
            )
        except InputError as error:
            assert str(error)
    assert made > 20


@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.jsonl", json.dumps), ("a.yaml", yaml.dump)])
def test_nvidias_keys_are_all_read(tmp_path, caplog, name, dump):
    write_picture(tmp_path / "a.png")
    entry = {"inference_type": "image2world", "name": "one", "prompt": "a", "input_path": "a.png", "seed": 3}
    entry |= {"num_output_frames": 13, "resolution": "16,48", "guidance": 1, "num_steps": 5, "negative_prompt": "blur"}
    (tmp_path / name).write_text(dump(entry))
    request = make_request(*read_entries(None, tmp_path / name), DEFAULTS, TrainingInfo())
    assert (request.name, request.seed, request.num_frames, request.options.guidance_scale) == ("one", 3, 13, 1)
    assert (request.options.num_inference_steps, request.negative_prompt) == (5, "blur")
    assert request.first_frames.shape == (1, 16, 48, 3) and not caplog.text


@pytest.mark.parametrize(("kind", "levels"), [("image2world", [160]), ("video2world", [80, 100, 120, 140, 160])])
def test_nvidias_samples_share_the_keys_beside_them(tmp_path, kind, levels):
    write_mp4(tmp_path / "a.mp4", np.arange(0, 180, 20, np.uint8).repeat(32 * 32 * 3).reshape(9, 32, 32, 3))
    (tmp_path / "a.txt").write_text("A ball\nrolls.\n")
    samples = {"one": {"prompt_path": "a.txt", "input_path": "a.mp4"}}
    (tmp_path / "v.json").write_text(json.dumps({"inference_type": kind, "samples": samples}))
    request = make_request(*read_entries(None, tmp_path / "v.json"), DEFAULTS, TrainingInfo())
    assert (request.name, request.prompt.split()) == ("one", ["A", "ball", "rolls."])
    assert request.first_frames.mean(axis=(1, 2, 3)) == pytest.approx(levels, abs=3)


def test_a_key_that_is_not_used_is_named(tmp_path, caplog):
    entry = {"inference_type": "text2world", "caption": "a", "prompt": "b", "input_path": "a.png", "fps": 24}
    (tmp_path / "v.json").write_text(json.dumps({"notes": "mine", "data": [entry]}))
    assert not len(make_request(*read_entries(None, tmp_path / "v.json"), DEFAULTS, TrainingInfo()).first_frames)
    assert "'fps', 'input_path', 'notes', 'prompt'" in caplog.text


def test_musubis_comments_and_options_are_not_prompt_text(tmp_path, caplog):
    (tmp_path / "p.txt").write_text("# first\nA ball -- red. --w 48 --d 1 --n blur, noise --fs 3\nA car.\n")
    first = {"prompt": "A ball -- red.", "width": 48, "seed": 1, "negative_prompt": "blur, noise"}
    assert read_entries(None, tmp_path / "p.txt") == [first, {"prompt": "A car."}] and "'--fs'" in caplog.text


def test_nvidias_autoregressive_keys_ask_for_a_long_video(tmp_path):
    entry = {"prompt": "a", "enable_autoregressive": True, "num_output_frames": 30, "chunk_size": 13}
    (tmp_path / "v.json").write_text(json.dumps(entry))
    assert read_entries(None, tmp_path / "v.json") == [{"prompt": "a", "total_frames": 30, "num_frames": 13}]
