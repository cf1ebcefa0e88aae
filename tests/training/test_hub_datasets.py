"""Runs on a dataset that is on the Hub."""

import json
import logging
import shutil

import huggingface_hub
import pytest
from data.test_lerobot_reading import FLAGS, write_v3
from runs import LORA, assert_identical, column, finish, start, train

from cosmos25 import InputError

RUN = f"{FLAGS} --checkpointing_steps 2 --eval_fraction 0 --max_train_steps"
RESUME = "--resume_from_checkpoint latest"


@pytest.fixture
def arm(tmp_path, hub):
    return hub.serve("lab/arm", write_v3(tmp_path / "arm"), "dataset")


def owner_pushes(repo, tmp_path):
    """The earlier commit stays on the Hub, as it does on the real one."""
    repo.others["earlier"] = repo.folder
    repo.folder = write_v3(tmp_path / "pushed", count=6)


@pytest.mark.slow
def test_a_run_resumes_from_its_own_cache_without_the_hub(arm, tmp_path, hub, monkeypatch, repeatable):
    whole = train(LORA, "lab/arm", tmp_path / "whole", RUN, 4)
    run = train(LORA, "lab/arm", tmp_path / "run", RUN, 2)
    commits = {"lab/arm": arm.commit()}
    assert json.loads((run / "run.json").read_text())["dataset_commits"] == commits
    owner_pushes(arm, tmp_path)
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_identical(train(LORA, "lab/arm", run, RUN, 4, RESUME), whole)
    assert not hub.requests and json.loads((run / "run.json").read_text())["dataset_commits"] == commits


@pytest.mark.slow
def test_a_lost_cache_is_made_again_from_the_commit_that_was_read(arm, tmp_path):
    run = train(LORA, "lab/arm", tmp_path / "run", RUN, 2)
    owner_pushes(arm, tmp_path)
    next(run.glob("cache/latents/*/*")).unlink()
    assert column(train(LORA, "lab/arm", run, RUN, 3, RESUME), "loss")[2:]
    with pytest.raises(InputError, match="another run: dataset_name"):
        train(LORA, "lab/arm", run, RUN, 4, RESUME, "--dataset_revision main")
    train(LORA, "lab/arm", run, RUN, 4, RESUME, "--dataset_revision main --resume_with_changes")
    assert json.loads((run / "run.json").read_text())["settings"]["clips"] == [18]


@pytest.mark.slow
def test_a_cache_on_the_hub_stays_at_its_commit(cache, bucket_cache, tmp_path, hub, monkeypatch):
    repo = hub.serve("lab/cache", cache, "dataset")
    run = train(LORA, "lab/cache", tmp_path / "run", "--max_train_steps 1")
    repo.others["earlier"], repo.folder = cache, bucket_cache
    train(LORA, "lab/cache", run, "--max_train_steps 2", RESUME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert column(train(LORA, "lab/cache", run, "--max_train_steps 3", RESUME), "step") == [1, 2, 3]


def test_a_trainer_says_what_is_wasted_and_what_is_skipped(tmp_path, caplog):
    data = write_v3(tmp_path / "arm", count=9, length=[13] * 4 + [12] * 5)
    with caplog.at_level(logging.INFO):
        train(LORA, data, tmp_path / "run", RUN, 1, "--allow_skipped")
    waste, summary, begun, skipped = (
        [place for place, message in enumerate(caplog.messages) if text in message]
        for text in ("see only 1 of the 12 clips", "Layout: LeRobot", "Training steps", "skipped: 5 of 9 videos")
    )
    assert waste < summary < skipped < begun and len(skipped) == 1
    assert "--max_samples 1 --shuffle_seed 0" in caplog.messages[waste[0]]


@pytest.mark.slow
def test_a_trainer_takes_a_subset_and_its_dry_run_no_footage(arm, tmp_path, hub, capsys):
    train(LORA, "lab/arm", tmp_path / "run", RUN, 1, "--max_samples 2 --dry_run")
    assert "in 2 files" in capsys.readouterr().out and all(name.startswith("meta/") for name in hub.downloads)
    run = train(LORA, "lab/arm", tmp_path / "run", RUN, 1, "--max_samples 2")
    assert json.loads((run / "run.json").read_text())["settings"]["clips"] == [6]
    assert "data/1.parquet" not in hub.downloads


@pytest.mark.slow
def test_two_ranks_ask_the_hub_no_more_than_one(arm, tmp_path, hub):
    asked = []
    for ranks in (1, 2):
        shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE, ignore_errors=True)
        hub.requests.clear()
        finish(start(LORA, "lab/arm", tmp_path / f"run{ranks}", RUN, 1, ranks=ranks))
        asked.append(sorted(hub.requests))
    assert asked[0] and asked[0] == asked[1]


@pytest.mark.slow
def test_a_branch_encodes_its_own_cache_offline(arm, tmp_path, hub, monkeypatch):
    run = train(LORA, "lab/arm", tmp_path / "run", RUN, 2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    branch = train(LORA, "lab/arm", tmp_path / "branch", RUN, 3, "--resume_from_checkpoint", run / "checkpoint-2")
    assert column(branch, "step") == [1, 2, 3]


@pytest.mark.slow
def test_a_cache_that_an_earlier_release_made_is_resumed_on_although_the_data_now_reads_otherwise(tmp_path):
    data = write_v3(tmp_path / "arm")
    run = train(LORA, data, tmp_path / "run", RUN, 1)
    write_v3(data, task_of=lambda frame: frame // 7)
    with pytest.raises(InputError, match="another run: dataset_name"):
        train(LORA, data, run, RUN, 2, RESUME)
    record = json.loads((run / "run.json").read_text())
    del record["dataset_commits"], record["keeps_own_cache"]  # as e3b3607 wrote it
    (run / "run.json").write_text(json.dumps(record))
    for steps in (2, 3):
        assert column(train(LORA, data, run, RUN, steps, RESUME), "step")[-1] == steps
