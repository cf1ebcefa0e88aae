import argparse
import json
import math
import shutil
from types import SimpleNamespace

import datasets
import pytest
import torch
from results.runs import LORA, PROMPT, RECORDER, evaluations, train
from safetensors.torch import load_file, save_file

import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError
from cosmos25.evaluation.held_out import SIGMAS, choose_clips
from cosmos25.records.history import History

HELD_OUT = ["--eval_fraction", 0.25]


def edit_loss(monkeypatch, held_out_loss):
    """Training keeps its loss; evaluation gets `held_out_loss(batch)`."""
    real = trainer.flow_matching_loss

    def edited(model, batch, args):
        return real(model, batch, args) if torch.is_grad_enabled() else held_out_loss(batch)

    monkeypatch.setattr(trainer, "flow_matching_loss", edited)


def test_step_0_is_the_base_model_whatever_the_trainer_seed_and_batch(lora_run, full_run):
    assert [line["step"] for line in evaluations(lora_run)] == [0, 1, 2]
    assert evaluations(lora_run)[0] == pytest.approx(evaluations(full_run)[0], rel=1e-4)
    assert evaluations(lora_run)[0]["eval_loss"] != evaluations(lora_run)[2]["eval_loss"]


def test_the_noise_is_fixed_and_no_held_out_clip_is_trained_on(yellow_cache, tmp_path, monkeypatch):
    seen, real = {True: set(), False: set()}, trainer.flow_matching_loss

    def watched(model, batch, args):
        seen[torch.is_grad_enabled()].update(batch["source"])
        return real(model, batch, args)

    monkeypatch.setattr(trainer, "flow_matching_loss", watched)
    train(yellow_cache, tmp_path, *HELD_OUT, "--eval_steps", 2, "--learning_rate", 0, "--train_batch_size", 6)
    first, last = evaluations(tmp_path)
    assert first | {"step": 2} == last
    assert len(seen[False]) == first["eval_clips"] == 12 - len(seen[True])
    assert not seen[True] & seen[False]


def test_an_edited_loss_is_logged_by_noise_level_and_by_dataset(yellow_cache, tmp_path, monkeypatch):
    other = shutil.copytree(yellow_cache, tmp_path / "<b>other")
    for path in other.rglob("*.safetensors"):
        if "latents" in (tensors := load_file(path)):
            shape = tensors["latents"].shape
            path.unlink()
            save_file({"latents": torch.ones(shape)}, path)
    edit_loss(monkeypatch, lambda batch: batch["sigma"] + (batch["latents"] == 1).flatten(1).all(dim=1))
    run = train(
        yellow_cache, tmp_path / "run", "--dataset_name", yellow_cache, other, "--dataset_probs", "3,1", *HELD_OUT
    )
    mean = sum(SIGMAS) / len(SIGMAS)
    expected = {"step": 2, "eval_clips": 8, "eval_loss": mean + 0.25}
    expected |= {"eval_loss_by_dataset/cache": mean, "eval_loss_by_dataset/<b>other": mean + 1}
    expected |= {f"eval_loss_by_sigma/{sigma}": sigma + 0.25 for sigma in SIGMAS}
    assert evaluations(run)[-1] == pytest.approx(expected)
    section = (run / "README.md").read_text().partition("## Held-out loss")[2].partition("## ")[0]
    assert f"{mean + 0.25:.4f}" in section and "other" in section
    assert "<b>other" not in section + (run / "report.html").read_text() and str(tmp_path) not in section


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_evaluation_changes_the_run_by_no_bit(yellow_cache, tmp_path, precision, repeatable):
    common = [*HELD_OUT, "--lora_dropout", 0.3, "--mixed_precision", precision]
    often = ["--eval_steps", 1, "--max_eval_samples", 1, "--validation_prompt", PROMPT, "--validation_steps", 1]
    watched = train(yellow_cache, tmp_path / "watched", *common, *often, *RECORDER, "--num_inference_steps", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cosmos25.training.Validator.evaluate", lambda *_: None)
        alone = train(yellow_cache, tmp_path / "alone", *common)
    assert (len(evaluations(watched)), len(evaluations(alone))) == (3, 0)
    torch.testing.assert_close(load_file(watched / LORA), load_file(alone / LORA), rtol=0, atol=0)


def test_the_best_checkpoint_is_kept_and_patience_counts_across_a_resume(yellow_cache, tmp_path, monkeypatch):
    losses = iter([0.9, 0.8, 0.5, 0.6, math.nan, 0.5, 0.1])
    edit_loss(monkeypatch, lambda batch: torch.full_like(batch["sigma"], next(losses)))
    flags = [*HELD_OUT, "--eval_steps", 1, "--max_eval_samples", 1, "--train_batch_size", len(SIGMAS)]
    flags += ["--checkpointing_steps", 1, "--checkpoints_total_limit", 1, "--early_stopping_patience", 3]
    for steps in (4, 50, 50):
        train(yellow_cache, tmp_path, *flags, "--max_train_steps", steps, "--resume_from_checkpoint", "latest")
    assert [line["step"] for line in evaluations(tmp_path)] == [0, 1, 2, 3, 4, 5]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    card = (tmp_path / "README.md").read_text()
    assert "step 5 is 0.5000: 44.4% below the 0.9000 of the base model" in card and "0.5000, at step 2" in card


def test_a_run_that_learnt_nothing_says_so(tmp_path):
    lines = [{"step": 0, "eval_loss": 0.5}, {"step": 1, "eval_loss": None}, {"step": 2, "eval_loss": 0.7}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 3, "eval_lo')
    assert "worse than the 0.5000" in History.read(tmp_path / "metrics.jsonl").verdict("base model", 2)


def choose(steps, batch, count_so_far=None, asked=None):
    windows = [(f"{video}.mp4", float(start)) for video in range(300) for start in range(3)]
    held_out = datasets.Dataset.from_list([{"source": source, "start_seconds": start} for source, start in windows])
    flags = {"eval_steps": 500, "resume_with_changes": False, "max_eval_samples": asked}
    args = argparse.Namespace(**flags, max_train_steps=steps, global_batch_size=batch)
    return choose_clips([SimpleNamespace(held_out=held_out)], args, count_so_far)


@pytest.mark.parametrize(("steps", "batch"), [(100, 1), (501, 1), (2000, 1), (2000, 8), (50_000, 256)])
def test_by_default_it_costs_under_a_twentieth_of_the_run_or_measures_eight_clips(steps, batch):
    clips = choose(steps, batch)
    evaluated_steps = {0, steps, *range(500, steps, 500)}
    if (steps, batch) in [(100, 1), (501, 1)]:
        assert len(clips) == 8
    else:
        assert 0 < len(evaluated_steps) * len(clips) * len(SIGMAS) < 0.05 * 2 * steps * batch and len(clips) >= 8
    assert len({clip.row["source"] for clip in clips}) == len(clips)


def test_a_run_that_is_made_longer_keeps_its_clips():
    first = choose(500, 1)
    assert choose(50_000, 1, count_so_far=len(first)) == first != choose(50_000, 1)
    with pytest.raises(InputError, match=f"measured on {len(first)} clips"):
        choose(500, 1, count_so_far=len(first), asked=99)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--report_to", "wandb,comet"], "unknown --report_to comet"),
        (["--validation_prompt", " "], "empty"),
        (["--validation_file", "absent.txt"], "absent.txt"),
        (["--validation_prompt", "a", "--safety_checker", "absent:Checker"], "cannot import the safety checker"),
        (["--validation_prompt", "a", "--safety_checker", "json:JSONDecoder"], "check_text_safety"),
        (["--eval_fraction", 1], "--eval_fraction"),
        (["--eval_fraction", 0, "--early_stopping_patience", 2], "--early_stopping_patience"),
    ],
)
def test_bad_flags_are_refused_before_the_data_is_opened(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "no-data", tmp_path / "run", *flags, "--pretrained_model_name_or_path", "miniature")


def test_validation_steps_without_videos_are_refused_before_anything_is_encoded(yellow_cache, tmp_path):
    shape = "--height", 32, "--width", 32, "--num_frames", 9
    with pytest.raises(InputError, match="--validation_steps"):
        train(yellow_cache.with_name("clips"), tmp_path / "run", *shape, "--validation_steps", 5)
    assert not (tmp_path / "run").exists()


def test_early_stopping_without_held_out_clips_is_refused(yellow_cache, tmp_path):
    few = "--buckets", "9x32x32", "--max_samples", 4
    with pytest.raises(InputError, match="needs held-out clips"):
        train(yellow_cache.with_name("clips"), tmp_path, *few, "--early_stopping_patience", 2)
