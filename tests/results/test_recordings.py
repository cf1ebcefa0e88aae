"""Weights know which episodes they saw, and how their dataset was read."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from results.runs import gap, train
from robots import write_arm, write_robot

import cosmos25
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.evaluation.split import hold_out
from cosmos25.generation.recordings import RawDataset
from cosmos25.storage.video_writer import write_mp4

ARM = ["--action_column", "action", "--height", 32, "--width", 32, "--num_frames", 9, "--rank", 2]
ARM += ["--validation_episodes", 0, "--checkpointing_steps", 2]


def held_out(run, data):
    info = TrainingInfo.read(run)
    return [each.id.is_held_out(info) for each in RawDataset(str(data), info, with_extras=False).recordings()]


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "data")


@pytest.fixture(scope="module")
def run(arm):
    return train(arm, arm.with_name("run"), *ARM, "--eval_fraction", 0.25)


@pytest.mark.slow
def test_what_an_ancestor_was_trained_on_is_never_held_out(arm, run, tmp_path):
    assert held_out(run, arm) == [False, False, False, True]
    continued = train(arm, tmp_path / "continued", *ARM, "--eval_fraction", 0.75, "--init_lora", run)
    resume = "--resume_from_checkpoint", run / "checkpoint-2", "--resume_with_changes", "--max_train_steps", 3
    resumed = train(arm, tmp_path / "resumed", *ARM, "--eval_fraction", 0.75, *resume)
    assert held_out(continued, arm) == held_out(resumed, arm) == [False, False, False, True]


@pytest.mark.slow
def test_an_episode_of_the_same_number_in_another_dataset_is_another(arm, tmp_path):
    small = write_arm(tmp_path / "small", units=[1.01] * 2)
    for number, path in enumerate(small.glob("videos/*high/*.mp4")):  # Copies of the other's would not be held out.
        write_mp4(path, np.full((25, 48, 64, 3), 50 * number, np.uint8), 10)
    blend = train(arm, tmp_path / "run", *ARM, "--dataset_name", arm, small, "--eval_fraction", 0.25)
    assert sum(held_out(blend, arm)) == sum(held_out(blend, small)) == 1
    assert held_out(blend, write_arm(tmp_path / "unseen", units=[1.02] * 4)) == [None] * 4


@pytest.mark.slow
def test_splits_that_both_count_from_zero_are_told_apart(tmp_path):
    for split, size in {"train": 3, "validation": 2}.items():
        write_robot(tmp_path / "data" / split, episodes=size)
    for path in tmp_path.glob("data/*/metadata.jsonl"):
        rows = pd.read_json(path, lines=True)
        rows.assign(episode_index=range(len(rows))).to_json(path, lines=True, orient="records")
    for number in range(2):  # Copies of training's videos would not be held out.
        write_mp4(tmp_path / f"data/validation/{number}.mp4", np.full((17, 32, 32, 3), 50 * number, np.uint8))
    info = TrainingInfo.read(train(tmp_path / "data", tmp_path / "run", *ARM))
    recordings = RawDataset(str(tmp_path / "data"), info, with_extras=False).recordings()
    answers = sorted((each.id.split, each.id.is_held_out(info)) for each in recordings)
    assert answers == [("train", False)] * 3 + [("validation", True)] * 2


@pytest.mark.slow
def test_weights_that_do_not_record_their_episodes_say_unknown_and_so_do_their_descendants(arm, run, tmp_path):
    older = shutil.copytree(run, tmp_path / "older", ignore=shutil.ignore_patterns("checkpoint-*", "cache", "run.json"))
    replace(TrainingInfo.read(run), datasets=None, knows_its_episodes=False).write(older)
    assert held_out(older, arm) == [None] * 4
    continued = train(arm, tmp_path / "continued", *ARM, "--eval_fraction", 0.25, "--init_lora", older)
    assert held_out(continued, arm) == [False, False, False, None]


@pytest.mark.parametrize(("count", "expected"), [(10, 2), (50, 10), (200, 20), (1000, 30)])
def test_enough_of_a_robots_episodes_are_held_out_for_a_verdict(count, expected):
    names = [f"episode_{number:06}" for number in range(count)]
    rows = Dataset.from_dict(dict.fromkeys(["source", "episode", "episode_key", "latent_file"], names))
    assert len(hold_out("robot", rows, None)[1]) == pytest.approx(expected, rel=0.3 * (count == 1000))


def test_the_environment_reads_the_columns_of_training_and_passes_over_what_it_skipped(tmp_path):
    data = tmp_path / "data"
    write_robot(data, episodes=3)
    write_mp4(data / "side.mp4", np.full((17, 32, 32, 3), 200, np.uint8))
    write_mp4(data / "short.mp4", np.full((2, 32, 32, 3), 90, np.uint8))
    rows = pd.read_json(data / "metadata.jsonl", lines=True)
    rows = rows.assign(other_view=["short.mp4", "side.mp4", "2.mp4"], order=["Go.", "Turn.", "Stop."])
    rows.to_json(data / "metadata.jsonl", lines=True, orient="records")
    flags = "--video_column", "other_view", "--caption_column", "order", "--eval_fraction", 0
    env = cosmos25.WorldEnv(train(data, tmp_path / "run", *ARM, *flags), data)
    starts = {}
    for _ in range(4):
        observation, info = env.reset()
        (starts[env.task],) = observation["pixels"].values()
    assert sorted(starts) == ["Stop.", "Turn."] and info["num_starts"] == 2
    assert gap(starts["Turn."], np.uint8(200)) <= 2


@pytest.mark.slow
def test_the_version_tag_is_read_and_its_commit_again_offline(arm, tmp_path, hub, monkeypatch):
    repo = hub.serve("lab/arm", write_arm(tmp_path / "main", units=[1.01] * 2), "dataset", others={"v2.1": arm})
    run = train("lab/arm", tmp_path / "run", *ARM, "--eval_fraction", 0.25)
    assert json.loads((run / "run.json").read_text())["dataset_commits"] == {"lab/arm": repo.at("v2.1").commit()}
    repo.others = {"earlier": arm, "v2.1": repo.folder}
    assert held_out(run, "lab/arm") == [False, False, False, True]

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert cosmos25.WorldEnv(run, "lab/arm").reset()[1]["is_held_out"] and not hub.requests


@pytest.mark.slow
def test_a_recording_that_was_never_pushed_is_found(arm, tmp_path, hub, monkeypatch):
    shutil.copytree(arm, tmp_path / "lerobot/lab/arm")
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
    run = train("lab/arm", tmp_path / "run", *ARM, "--eval_fraction", 0.25)
    assert held_out(run, "lab/arm") == [False, False, False, True]
