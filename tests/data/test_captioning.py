"""--caption_model. The quick tests use the miniature's text encoder, given a token for video: it writes nonsense."""

import csv
import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from data.caches import index, manifest, run
from data.media import numbered
from runs import LORA, train
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from cosmos25 import InputError
from cosmos25.data import captioner
from cosmos25.data.cache.caption_table import unapplied_corrections
from cosmos25.model import encoders
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.storage.video_writer import write_mp4

SMALL_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A pipeline whose text encoder takes video, as Cosmos-Reason1 does."""
    folder = shutil.copytree(MINIATURE_DIR, tmp_path_factory.mktemp("models") / "seeing")
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokens = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "video": "<|video_pad|>"}
    tokenizer.add_tokens([*tokens.values(), "<|image_pad|>"], special_tokens=True)
    tokenizer.save_pretrained(folder / "tokenizer")
    config = AutoConfig.from_pretrained(folder / "text_encoder")
    config.text_config.vocab_size = len(tokenizer)
    config.vision_config.hidden_size = 16
    for name, token in tokens.items():
        setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(token))
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder / "text_encoder")
    return folder


@pytest.fixture
def clips(tmp_path):
    write_mp4(tmp_path / "in/=long.mp4", numbered(27))
    write_mp4(tmp_path / "in/own.mp4", numbered(9, 100))
    (tmp_path / "in/own.txt").write_text("Its own.")
    return tmp_path / "in"


@pytest.fixture
def answers(monkeypatch):
    """What the real model has answered. Each answer is numbered, so that no two are alike."""
    said, describe = [], captioner.Captioner.describe
    monkeypatch.setattr(captioner, "MAX_NEW_TOKENS", 4)

    def watch(self, clip, fps, prompt):
        said.append(f"Answer {len(said)} to {prompt[:8]}: {len(describe(self, clip, fps, prompt))}")
        return said[-1]

    monkeypatch.setattr(captioner.Captioner, "describe", watch)
    return said


def read_rows(cache):
    with (cache / "captions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_captions_are_written_kept_and_corrected(seeing, clips, tmp_path, answers, encoded, capsys):
    cache, flags = tmp_path / "cache", ["--caption_model", seeing, "--max_windows", 0, "--trigger_word", "TOK"]
    run(clips, cache, *flags, "--dry_run")
    assert "Would encode 4 clips and 4 captions" in capsys.readouterr().out
    run(clips, cache, *flags)
    assert index(cache).caption.tolist() == [f"TOK {text}" for text in (*answers, "Its own.")]
    rows = read_rows(cache)
    assert [(row["source"], row["start_seconds"], row["written_by"]) for row in rows] == [
        (" =long.mp4", start, "model seeing") for start in ("0.000", "0.562", "1.125")
    ]
    assert manifest(cache)["caption_model"] == "seeing"

    rows[1] |= {"caption": 'Corrigé; "à la main".'}
    with (cache / "captions.csv").open("w", encoding="utf-16", newline="") as file:  # as a spreadsheet may save it
        writer = csv.DictWriter(file, [*rows[0], "my notes"], restval="seen", delimiter=";")
        writer.writeheader()
        writer.writerows(rows[::-1])
    encoded()
    run(clips, cache, *flags, "--prune")
    assert (encoded(), len(answers)) == (([], ['TOK Corrigé; "à la main".']), 3)

    run(clips, cache, *flags, "--prune", "--caption_prompt", "Briefly.", "--width", 48)
    assert index(cache).caption.tolist()[:3] == [f"TOK {text}" for text in (answers[3], rows[1]["caption"], answers[4])]
    assert "Briefly." in answers[4]
    assert [row["my notes"] for row in read_rows(cache)] == ["seen"] * 3 + [""] * 2


def test_a_correction_follows_its_footage_into_clips_of_another_length(seeing, clips, tmp_path, answers):
    cache, flags = tmp_path / "cache", ["--caption_model", seeing, "--max_windows", 0]
    run(clips, cache, *flags)
    table = pd.DataFrame(read_rows(cache))
    table.loc[1, "caption"] = "Fixed."  # frames 9 to 17
    table.to_csv(cache / "captions.csv", index=False)
    run(clips, cache, *flags, "--num_frames", 5)
    assert index(cache).caption.eq("Fixed.").tolist() == [False, False, True, True, False, False]
    write_mp4(clips / "=long.mp4", numbered(27, 30))
    run(clips, cache, *flags, "--num_frames", 5)
    assert "Fixed." not in index(cache).caption.tolist()


@pytest.mark.slow
def test_corrections_are_counted_until_they_are_taken_even_without_the_model(seeing, clips, tmp_path, answers, capsys):
    cache, flags = tmp_path / "cache", ["--max_windows", 0, "--trigger_word", "TOK"]

    def correct(position, caption):
        table = pd.DataFrame(read_rows(cache))
        table.loc[position, "caption"] = caption
        table.to_csv(cache / "captions.csv", index=False)

    run(clips, cache, *flags, "--caption_model", seeing)
    assert unapplied_corrections(cache) == unapplied_corrections(tmp_path) == 0
    correct(1, answers[0])
    assert unapplied_corrections(cache) == 1
    with pytest.raises(InputError, match="1 corrections in its captions.csv"):
        train(LORA, cache, tmp_path / "run")
    correct(1, "Fixed.")
    run(clips, cache, *flags, "--default_caption", "Any.")
    assert index(cache).caption.tolist() == ["TOK Any.", "TOK Fixed.", "TOK Any.", "TOK Its own."]
    assert "1 corrected captions in captions.csv come before the default" in capsys.readouterr().out
    assert unapplied_corrections(cache) == 0 and "caption_model" not in manifest(cache)

    released = {key: value for key, value in manifest(cache).items() if key != "corrections"}
    (cache / "manifest.json").write_text(json.dumps(released))
    assert unapplied_corrections(cache) == 0
    correct(2, "Of a clip that is not made.")
    assert unapplied_corrections(cache) == 1
    run(clips, cache, "--default_caption", "Any.")
    assert unapplied_corrections(cache) == 0


@pytest.mark.slow
def test_counting_corrections_imports_no_model_library():
    check = "import sys, cosmos25.data.cache.caption_table; assert not {'transformers', 'diffusers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[2], check=True)


def test_a_kill_loses_no_caption_and_the_captioner_is_alone(seeing, clips, tmp_path, answers, monkeypatch):
    flags = ["--pretrained_model_name_or_path", seeing, "--caption_model", "pipeline", "--max_windows", 0]
    describe, load_vae, alive = captioner.Captioner.describe, encoders.load_vae, []

    def die_at_the_third(*arguments):
        return sys.exit("killed") if len(answers) == 2 else describe(*arguments)

    def watch_vae(*args, **kwargs):
        alive.append(sum(type(thing) is encoders.Qwen2_5_VLForConditionalGeneration for thing in gc.get_objects()))
        return load_vae(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="killed"):
        patch.setattr(captioner.Captioner, "describe", die_at_the_third)
        run(clips, tmp_path / "cache", *flags)
    gc.collect()
    before = sum(type(thing) is encoders.Qwen2_5_VLForConditionalGeneration for thing in gc.get_objects())
    monkeypatch.setattr(encoders, "load_vae", watch_vae)
    run(clips, tmp_path / "cache", *flags)
    assert [row["caption"] for row in read_rows(tmp_path / "cache")] == answers
    assert (len(answers), alive) == (3, [before])


@pytest.mark.parametrize("lost", ["visual", "lm_head"])
def test_a_text_encoder_without_its_tower_or_head_is_refused(seeing, clips, tmp_path, lost):
    path = shutil.copytree(seeing, tmp_path / "blind") / "text_encoder/model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if lost not in key}, path, {"format": "pt"})
    with pytest.raises(InputError, match=f"--caption_model.*{lost}"):
        run(clips, tmp_path / "cache", "--caption_model", path.parent)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--caption_model", "pipeline"], "--caption_model pipeline"),
        (["--caption_model", "lab/typo", "--dry_run"], "--caption_model lab/typo"),
        (["--caption_model", MINIATURE_DIR / "tokenizer"], "--caption_model .*tokenizer"),
        (["--caption_prompt", "What?"], "--caption_prompt.*--caption_model"),
    ],
)
def test_what_cannot_caption_is_refused(clips, tmp_path, hub, flags, message):
    with pytest.raises(InputError, match=message):
        run(clips, tmp_path / "cache", *flags)
    assert not (tmp_path / "cache").exists()


def test_an_answer_becomes_one_paragraph():
    answer = "<think>Hm.\n</think>\n<answer>A dog\nruns. It stops. Then it"
    assert captioner.one_paragraph(answer, was_cut=True) == "A dog runs. It stops."


@pytest.mark.slow
def test_a_real_model_describes_real_footage(shared_clips, tmp_path, outer_environment):
    fetch = f"import huggingface_hub as hub; hub.snapshot_download({SMALL_MODEL!r}, ignore_patterns='onnx/*')"
    if subprocess.run([sys.executable, "-c", fetch], env=outer_environment, capture_output=True).returncode:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded")
    shutil.copytree(shared_clips / "real", tmp_path / "in", ignore=shutil.ignore_patterns("*.csv"))
    flags = ["--dataset_name", "in", "--output_dir", "cache", "--buckets", "9x32x48", "--caption_model", SMALL_MODEL]
    command = [sys.executable, Path(__file__).parents[2] / "preprocess.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, env=outer_environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    captions = {row["source"]: row["caption"].lower() for row in read_rows(tmp_path / "cache")}
    print(json.dumps(captions, indent=1))
    expected = {
        "freeway.mp4": ("road", "highway", "street"),
        "kitchen_robot.mp4": ("robot", "kitchen"),
        "telescope.mp4": (" man ", "person", "worker", "lift"),
    }
    assert all(any(word in captions[name] for word in words) for name, words in expected.items()), captions
