"""The shortest commands."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from results.runs import RECORDER, Recorder, decoded, export, gap
from runs import SHAPE, column, open_data, reset_accelerate, weights, with_other_weights, words
from safetensors.torch import load_file, save_file
from training.conftest import make_cache

import generate
import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError
from cosmos25.model import encoders
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.storage.video_writer import write_mp4

QUICK = "--max_train_steps 1 --rank 2"
MINIATURE = "--pretrained_model_name_or_path miniature"


def train(data, run, *flags):
    reset_accelerate()
    trainer.main(trainer.parse_args(words("--dataset_name", data, "--output_dir", run, *flags)))
    return run


def flags_of(run):
    return json.loads((run / "run.json").read_text())["flags"]


def videos_of(folder, *flags):
    Recorder.videos.clear()
    generate.main(generate.parse_args(words("--output_dir", folder, *flags, RECORDER)))
    lines = (folder / "videos.jsonl").read_text().splitlines()
    return json.loads(lines[-1]), Recorder.videos[-1]


def write_noise(folder, count, frames=9, fps=16, size=(32, 32), seed=0):
    for number in range(count):
        pixels = np.random.default_rng([seed, number]).integers(0, 256, (frames, *size, 3), np.uint8)
        write_mp4(folder / f"{number}.mp4", pixels, fps)
        (folder / f"{number}.txt").write_text(f"Noise {number}.")
    return folder


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    """Two upright clips at 10 fps, and nothing typed about them but a trigger word."""
    clips = write_noise(tmp_path_factory.mktemp("small") / "clips", 2, fps=10, size=(64, 36))
    return train(clips, clips.with_name("run"), MINIATURE, QUICK, "--trigger_word zq7")


@pytest.mark.slow
def test_real_footage_means_the_real_model(clips, tmp_path, hub, caplog, capsys):
    train(clips, tmp_path / "run", "--dry_run")
    assert "nvidia/Cosmos-Predict2.5-2B" in caplog.messages[0]
    assert "for 2,000 x" in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_that_is_not_named_is_that_of_the_cache_the_run_or_the_adapter(tmp_path, hub):
    hub.serve("lab/model", MINIATURE_DIR, revision="v2")
    clips = write_noise(tmp_path / "clips", 1)
    cache = make_cache(clips, "--pretrained_model_name_or_path lab/model --revision v2")
    quiet = QUICK, "--eval_fraction 0 --num_validation_videos 0"
    first = train(cache, tmp_path / "first", *quiet)
    second = train(clips, tmp_path / "second", *quiet, "--init_lora", first)
    third = train(
        clips, tmp_path / "third", *quiet, "--init_lora", first, "--resume_from_checkpoint", second / "checkpoint-1"
    )
    for flags in map(flags_of, (first, second, third)):
        assert (flags["pretrained_model_name_or_path"], flags["revision"]) == ("lab/model", "v2")


def test_a_cache_remembers_a_models_folder_without_publishing_it(tmp_path):
    model = shutil.copytree(MINIATURE_DIR, tmp_path / "mine")
    cache = make_cache(write_noise(tmp_path / "clips", 1), "--pretrained_model_name_or_path", model)
    args, _ = open_data(cache)
    assert args.pretrained_model_name_or_path == str(model)
    assert str(tmp_path) not in (cache / "manifest.json").read_text()


def test_a_download_of_nvidias_main_branch_is_refused_with_the_revision(clips, tmp_path):
    (tmp_path / "model/base/post-trained").mkdir(parents=True)
    (tmp_path / "model/base/post-trained/model_ema_bf16.pt").touch()
    with pytest.raises(InputError, match="diffusers/base/post-trained"):
        train(clips, tmp_path / "run", "--pretrained_model_name_or_path", tmp_path / "model")


def test_the_length_is_2000_steps_or_an_epoch_and_a_resumed_run_keeps_its_own(cache, small_run, monkeypatch):
    assert open_data(cache)[0].max_train_steps == 2000
    assert open_data(cache, "--num_train_epochs 2 --eval_fraction 0")[0].max_train_steps == 16
    resumed = small_run.with_name("clips"), "--rank 2 --trigger_word zq7 --resume_from_checkpoint latest"
    assert open_data(*resumed, "--output_dir", small_run)[0].max_train_steps == 1
    monkeypatch.setattr("cosmos25.training.defaults.DEFAULT_STEPS", 3)
    assert open_data(cache, "--eval_fraction 0")[0].max_train_steps == 8


def test_the_trainers_take_buckets_and_a_blend_gets_one_rate(tmp_path):
    fast = write_noise(tmp_path / "fast", 1, frames=30, fps=30)
    slow = write_noise(tmp_path / "slow", 1, frames=5, fps=10)
    _, data = open_data(fast, slow, "--buckets 9x32x32 5x32x32 --output_dir", tmp_path / "run")
    assert [(cache.manifest.fps, cache.rows["num_frames"][0]) for cache in data.caches] == [(10, 9), (10, 5)]
    with pytest.raises(InputError, match="--fps 10"):
        open_data(make_cache(fast, SHAPE), tmp_path / "run/cache1")


def test_with_too_few_videos_the_loss_is_on_training_clips_and_named_so(small_run):
    assert len(column(small_run, "train_eval_loss")) == 2 and not column(small_run, "eval_loss")
    for page in ("README.md", "report.html"):
        text = (small_run / page).read_text()
        assert "loss on training clips at step 1" in text and not re.search("held-out loss", text, re.IGNORECASE)
    assert not (small_run / "best.json").exists()


@pytest.mark.slow
def test_copies_of_a_video_are_on_one_side_also_across_datasets(tmp_path):
    clips = write_noise(tmp_path / "clips", 6)
    other = shutil.copytree(clips, tmp_path / "other")
    for file in list(other.iterdir()):
        for copy in ("a", "b"):
            shutil.copy(file, clips / f"{copy} copy of {file.name}")
    for datasets in ([clips], [clips, other]):
        _, data = open_data(*datasets, SHAPE, "--eval_fraction 0.5 --output_dir", tmp_path / "run")
        trained = {file for cache in data.caches for file in cache.rows["latent_file"]}
        held_out = {file for cache in data.caches if cache.held_out for file in cache.held_out["latent_file"]}
        assert held_out and not trained & held_out


def test_a_test_split_chooses_nothing_unless_asked(tmp_path):
    write_noise(tmp_path / "data/train", 5)
    write_noise(tmp_path / "data/test", 2, seed=1)
    cache = make_cache(tmp_path / "data", SHAPE)
    for flags, expected in [("", {"train"}), ("--eval_split test", {"test"})]:
        (opened,) = open_data(cache, flags)[1].caches
        assert {source.partition("/")[0] for source in opened.held_out["source"]} == expected


def test_videos_come_from_the_caches_captions_without_a_text_encoder_and_keep_them_private(
    cache, tmp_path, hub, monkeypatch
):
    monkeypatch.setattr(encoders, "_load_language_model", lambda *_, **__: pytest.fail("the text encoder was loaded"))
    run = train(cache, tmp_path / "run", QUICK, "--push_to_hub")
    (video,) = hub.repos["model", "tester/run"].folder.rglob("*.mp4")
    assert decoded(video).shape == (9, 32, 64, 3)
    assert "A yellow" in (run / "report.html").read_text() and "yellow" not in (run / "README.md").read_text()
    plain = train(cache, tmp_path / "plain", QUICK, "--num_validation_videos 0")
    torch.testing.assert_close(weights(run), weights(plain), rtol=0, atol=0)


@pytest.mark.parametrize("flags", ["", "--max_train_steps 400", "--max_train_steps 20000 --train_batch_size 4"])
def test_those_videos_cost_a_few_percent(cache, flags):
    args, _ = open_data(cache, flags)
    rounds = 1 + np.ceil(args.max_train_steps / args.validation_steps)
    passes = rounds * args.num_validation_videos * args.num_inference_steps * 2
    assert args.num_validation_videos in (1, 2) and passes <= 0.05 * 2 * args.max_train_steps * args.global_batch_size


@pytest.mark.slow
def test_without_the_guardrail_the_run_says_once_how_to_get_videos(clips, tmp_path, caplog):
    model = with_other_weights(shutil.copytree(MINIATURE_DIR, tmp_path / "model"), "vae", "transformer")
    run = train(clips, tmp_path / "run", QUICK, SHAPE, "--pretrained_model_name_or_path", model)
    assert caplog.text.count("pip install cosmos_guardrail") == 1 and not (run / "validation").exists()


def test_weights_run_as_trained_unless_told_otherwise(small_run, tmp_path):
    flags = "--prompt ball --num_inference_steps 1 --weights", small_run
    listed, video = videos_of(tmp_path, *flags)
    assert (listed["prompt"], listed["fps"], video.shape) == ("zq7 ball", 10, (9, 48, 32, 3))
    listed, video = videos_of(tmp_path, *flags, "--no_as_trained")
    assert (listed["prompt"], listed["fps"], video.shape) == ("ball", 16, (9, 32, 32, 3))


def test_a_typed_flag_wins_over_a_prompt_file(tmp_path):
    entry = {"prompt": "ball", "num_frames": 13, "height": 48, "seed": 3, "num_inference_steps": 3}
    (tmp_path / "prompts.json").write_text(json.dumps(entry))
    typed = "--num_frames 5 --seed 7 --num_inference_steps 1"
    listed, _ = videos_of(tmp_path, "--prompt_file", tmp_path / "prompts.json", typed)
    assert [listed[key] for key in ("num_frames", "height", "seed", "num_inference_steps")] == [5, 48, 7, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "suited", "other"), [(2, "euler", "stock"), (16, "stock", "euler")])
def test_the_sampler_suits_the_number_of_steps_in_generation_and_validation(cache, tmp_path, steps, suited, other):
    flags = "--guidance_scale 1 --num_inference_steps", steps
    chosen, same, different = (
        videos_of(tmp_path, "--prompt ball", *flags, each)[1]
        for each in ("", f"--sampler {suited}", f"--sampler {other}")
    )
    assert gap(chosen, same) == 0 < gap(chosen, different)
    Recorder.videos.clear()
    train(cache, tmp_path / "run", QUICK, "--eval_fraction 0 --validation_prompt ball", *flags, RECORDER)
    assert gap(Recorder.videos[0], chosen) <= 1


def test_an_alpha_that_is_a_guess_is_not_exported_and_a_wrapper_prefix_is_no_obstacle(small_run, tmp_path):
    tensors = load_file(small_run / "pytorch_lora_weights.safetensors")
    save_file(
        {key.replace("transformer.", "module._orig_mod.", 1): each for key, each in tensors.items()},
        bare := tmp_path / "bare.safetensors",
    )
    for kind in ("merged", "comfyui", "diffusers"):
        with pytest.raises(InputError, match="--lora_alpha"):
            export(bare, kind, tmp_path / "out")
    merged = export(bare, "merged", tmp_path / "out", "--lora_alpha", 2)
    torch.testing.assert_close(weights(merged), weights(export(small_run, "merged", tmp_path / "reference")))


def test_the_help_opens_with_ten_flags(capsys):
    with pytest.raises(SystemExit):
        trainer.parse_args(["--help"])
    first_section = re.split(r"\n\S.*:\n", capsys.readouterr().out)[1]
    flags = re.findall(r"^  (--\w+)", first_section, re.MULTILINE)
    assert len(flags) == 10 and flags[:2] == ["--dataset_name", "--output_dir"]
