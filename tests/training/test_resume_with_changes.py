"""From a run to the next step: run.args, --resume_with_changes, and choosing a checkpoint."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from robots import write_arm
from runs import LORA, SHAPE, assert_identical, column, reset_accelerate, snapshot, train, words

import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError
from cosmos25.convert.locating import locate_weights
from cosmos25.model import shapes
from cosmos25.records.checkpoint_info import checkpoints_in
from cosmos25.records.history import History

LATEST = "--resume_from_checkpoint latest"


def go_on(run, *flags):
    trainer.main(trainer.parse_args(words([f"@{run}/run.args"], *flags)))
    reset_accelerate()
    return run


@pytest.mark.slow
def test_run_args_resumes_from_any_folder_and_after_a_move(cache, tmp_path, monkeypatch, repeatable):
    flags = "--rank 2 --conditional_frame_timestep=-1 --lr_scheduler lambda_linear --lr_scheduler_kwargs"
    flags = flags, ['{"cycle_lengths": 9, "f_min": 0.5}']
    monkeypatch.chdir(cache.parent)
    train(LORA, cache.name, tmp_path / "my run", *flags, "--max_train_steps 1")
    monkeypatch.chdir(tmp_path)
    run = (tmp_path / "my run").rename(tmp_path / "moved")
    go_on(run, "--max_train_steps 2")
    go_on(run, "--max_train_steps 3")
    assert_identical(go_on(run), train(LORA, cache, tmp_path / "unbroken", *flags, "--max_train_steps 3"))
    assert (run / "run.args").read_text().count("--dataset_name") == 1 and not (tmp_path / "my run").exists()


@pytest.mark.slow
def test_after_an_edit_of_run_args_the_log_names_the_file_that_resumes(cache, tmp_path, caplog):
    run = train(LORA, cache, tmp_path / "run", "--rank 2 --max_train_steps 1")
    (run / "run.args").write_text((run / "run.args").read_text() + "# my note\n")
    go_on(run, "--max_train_steps 2")
    assert f"To resume later, pass @{run}/run.new.args" in caplog.text
    assert "--max_train_steps 2" in (run / "run.new.args").read_text()


def test_a_change_is_refused_then_allowed_recorded_and_marked(cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--rank 2 --max_train_steps 2 --lr_scheduler cosine")
    changes = "--learning_rate 1e-4 --max_train_steps 4 --checkpointing_steps 1"
    with pytest.raises(InputError, match="learning_rate was 0.001, is 0.0001.*--resume_with_changes.*--init_lora"):
        go_on(run, changes)
    with pytest.raises(InputError, match="fits no other rank"):
        go_on(run, changes, "--resume_with_changes --rank 4")
    go_on(run, changes, "--resume_with_changes")
    assert column(run, "lr") == pytest.approx([1e-3, 0.5e-3, 0.5e-4, (1 - 0.5**0.5) / 2 * 1e-4])
    assert torch.load(run / "checkpoint-4" / "optimizer.pt")[0]["step"] == 4
    expected = [
        {"step": 2, "setting": "learning_rate", "was": 1e-3, "now": 1e-4},
        {"step": 2, "setting": "max_train_steps", "was": 2, "now": 4},
    ]
    for preempted in ([], ["checkpoint-3", "checkpoint-4"]):  # before its first new checkpoint, too
        for name in preempted:
            shutil.rmtree(run / name)
        assert json.loads((go_on(run) / "run.json").read_text())["changes"] == expected
    assert "After step 2, learning_rate changed from 0.001 to 0.0001" in (run / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_new_clips_are_refused_before_they_are_encoded_and_then_taken(clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "clips")
    flags = "--rank 2 --max_train_steps 1 --eval_fraction 0.4 --max_eval_samples 2 --trigger_word sks"
    run = train(LORA, data, tmp_path / "run", SHAPE, flags)
    shapes.write_clips(data / "more", 8, seed=7)
    before = snapshot(run)
    with pytest.raises(InputError, match="dataset_name was.*--resume_with_changes"):
        go_on(run, "--max_train_steps 2")
    assert snapshot(run) == before
    go_on(run, "--max_train_steps 2 --resume_with_changes")
    first, second = (json.loads((run / f"checkpoint-{step}/checkpoint.json").read_text()) for step in (1, 2))
    assert second["settings"]["clips"] > first["settings"]["clips"]
    assert second["held_out"]["clips"] == first["held_out"]["clips"]
    assert "trigger word: sks" in (run / "README.md").read_text() and "sks" in (run / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_branch_that_was_killed_before_its_first_checkpoint_resumes_from_its_source(cache, tmp_path, repeatable):
    flags = "--rank 2 --max_train_steps 3"
    source = train(LORA, cache, tmp_path / "source", flags, "--checkpointing_steps 1")
    branch = flags, "--seed 1 --resume_with_changes --resume_from_checkpoint", source / "checkpoint-1"
    whole = train(LORA, cache, tmp_path / "whole", *branch)
    run = shutil.copytree(whole, tmp_path / "run")
    for again in (lambda: go_on(run), lambda: train(LORA, cache, run, *branch)):
        shutil.rmtree(run / "checkpoint-3")
        for result in ("README.md", "pytorch_lora_weights.safetensors"):
            (run / result).unlink()
        assert_identical(again(), whole)


@pytest.mark.slow
def test_an_abandoned_checkpoint_keeps_its_own_history(cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--rank 2 --max_train_steps 3 --checkpointing_steps 1")
    go_on(run, "--resume_from_checkpoint checkpoint-1 --learning_rate 0.01 --resume_with_changes")
    assert column(next(run.glob("abandoned-*-checkpoint-2")), "lr") == [1e-3, 1e-3]


@pytest.mark.slow
def test_losses_from_before_a_change_in_what_is_measured_are_not_compared(cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--rank 2 --max_train_steps 1 --eval_fraction 0.3")
    go_on(run, "--max_train_steps 2 --conditional_frame_probs 0,0,1 --resume_with_changes")
    card = (go_on(run, "--max_train_steps 3") / "README.md").read_text()
    assert "Losses up to step 1 are left out" in card and "% below" not in card


@pytest.mark.slow
def test_a_held_out_clip_whose_caption_was_rewritten_is_not_compared_with_its_earlier_self(clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "data")
    run = train(LORA, data, tmp_path / "run", SHAPE, "--rank 2 --max_train_steps 1 --eval_fraction 0.3")
    assert "of the base model" in (run / "report.html").read_text("utf-8")
    for caption in data.glob("*.txt"):
        caption.write_text("Something else.")
    go_on(run, "--max_train_steps 2 --resume_with_changes")
    for page in ((run / name).read_text("utf-8") for name in ("report.html", "README.md")):
        assert "Losses up to step 1 are left out" in page and "base model" not in page and "step 0" not in page
    assert [line["step"] for line in History.read(run / "metrics.jsonl").comparable] == [2]


@pytest.mark.slow
def test_the_best_checkpoint_resumes_by_that_name(cache, tmp_path):
    flags = "--rank 2 --eval_fraction 0.3 --checkpointing_steps 1"
    run = train(LORA, cache, tmp_path / "run", flags, "--max_train_steps 2")
    (run / "best.json").write_text('{"step": 1}')
    branch = train(
        LORA, cache, tmp_path / "branch", flags, "--max_train_steps 2 --resume_from_checkpoint", run / "best"
    )
    assert_identical(branch, run)
    assert [path.name for path in branch.glob("checkpoint-*")] == ["checkpoint-2"]
    unmeasured = train(LORA, cache, tmp_path / "unmeasured", "--rank 2 --max_train_steps 1 --eval_fraction 0")
    with pytest.raises(InputError, match="has no best step"):
        go_on(unmeasured, "--resume_from_checkpoint best")


@pytest.mark.slow
def test_a_run_that_stopped_early_says_so_and_a_change_renews_its_patience(cache, tmp_path, caplog):
    flags = "--rank 2 --max_train_steps 9 --eval_fraction 0.3 --eval_steps 1 --early_stopping_patience 1"
    run = go_on(train(LORA, cache, tmp_path / "run", flags, "--learning_rate 0"))
    assert len(column(run, "loss")) == 1 and "raise --early_stopping_patience" in caplog.text
    assert len(column(go_on(run, "--seed 1 --resume_with_changes"), "loss")) == 2


@pytest.mark.slow
def test_of_the_checkpoints_for_a_lower_loss_only_the_best_stays(cache, tmp_path, monkeypatch):
    real, losses = trainer.flow_matching_loss, torch.tensor([9.0, 8, 7, 6, 5, 4, 6, 7])

    def scripted(model, batch, args):
        return real(model, batch, args) if torch.is_grad_enabled() else losses[batch["step"].cpu()]

    monkeypatch.setattr(trainer, "flow_matching_loss", scripted)
    flags = "--rank 2 --max_train_steps 7 --checkpointing_steps 3 --eval_fraction 0.3 --eval_steps 1"
    run = train(
        LORA, cache, tmp_path / "run", flags, "--validation_prompt a --num_inference_steps 1 --validation_steps 5"
    )
    assert list(checkpoints_in(run)) == [3, 5, 6, 7]
    with pytest.raises(InputError, match="names weights, not a model.*export.py"):
        train(LORA, cache, tmp_path / "other", "--pretrained_model_name_or_path", run / "best")
    assert locate_weights(f"{run}/best", use_ema=False).parent.name == "checkpoint-5"
    assert sorted(path.parent.name for path in run.glob("*/metrics.jsonl") if path.stat().st_size) == [
        "checkpoint-5",
        "checkpoint-7",
    ]
    page = (run / "report.html").read_text("utf-8")
    assert (
        "<details open>\n<summary>Step 7<" in page and "Step 5 (best)" in page and "learning_rate</span> 0.001" in page
    )


def test_the_headline_has_the_standard_error_of_its_clips():
    rng = np.random.default_rng(0)
    before = rng.uniform(0.5, 1.5, 200)
    after = before * rng.normal(0.8, 0.2, 200)
    lines = [{"step": step, "eval_loss": each.mean(), "eval_clips": 200} for step, each in enumerate([before, after])]
    history = History.parse("\n".join(map(json.dumps, lines)).encode())
    history.clip_losses = {0: before.tolist(), 1: after.tolist()}
    resampled = rng.integers(200, size=(20_000, 200))
    bootstrap = 100 * (after[resampled].sum(axis=1) / before[resampled].sum(axis=1)).std()
    stated = re.search(r"standard error is (\S+) percentage points, from 200 clips\.", history.verdict("base", 1))
    assert float(stated[1]) == pytest.approx(bootstrap, abs=0.07)  # it is rounded to one decimal
    history.evaluations[1]["eval_clips"] = 1
    assert "one clip, so its uncertainty is unknown" in history.verdict("base", 1)


@pytest.mark.slow
def test_a_change_in_raw_data_is_found_without_the_caches_state_folder(clips, tmp_path):
    own = shutil.copytree(clips, tmp_path / "clips")
    run = train(LORA, own, tmp_path / "run", SHAPE, "--rank 1 --max_train_steps 1")
    shutil.rmtree(run / "cache/.cosmos25")
    next(own.glob("*.txt")).write_text("Another caption.")
    with pytest.raises(InputError, match="dataset_name was"):
        go_on(run, "--max_train_steps 2")


def test_a_change_in_the_actions_names_is_found(tmp_path):
    robot = write_arm(tmp_path / "robot", units=[1, 1])
    flags = "--rank 1 --max_train_steps 1 --action_column action --eval_fraction 0"
    run = train(LORA, robot, tmp_path / "run", SHAPE, flags)
    info = robot / "meta/info.json"
    info.write_text(info.read_text().replace('"lift", "pan"', '"pan", "lift"'))
    with pytest.raises(InputError, match="columns was .*lift.*pan.* is .*pan.*lift"):
        go_on(run, "--max_train_steps 2")


def test_a_change_in_the_validation_split_is_found(tmp_path):
    shapes.write_clips(tmp_path / "data/train", 2, seed=0)
    shapes.write_clips(tmp_path / "data/validation", 1, seed=1)
    run = train(LORA, tmp_path / "data", tmp_path / "run", SHAPE, "--rank 1 --max_train_steps 1 --eval_steps 1")
    shapes.write_clips(tmp_path / "data/validation", 1, seed=2)
    with pytest.raises(InputError, match="held_out_files was"):
        go_on(run, "--max_train_steps 2")
