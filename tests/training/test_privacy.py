"""What leaves the machine, and whose model a push may replace."""

import json
import shutil
import socket

import numpy as np
import pytest
import torch
import wandb
from results.runs import decoded, gap, write_picture
from results.test_trackers import wandb_records
from robots import write_robot
from runs import LORA, SHAPE, reset_accelerate, snapshot, train, weights, words
from training.conftest import make_cache

import train_cosmos25_t2w_lora as trainer
from cosmos25 import InputError

PUSH = "--max_train_steps 1 --rank 2 --push_to_hub"
ROBOT = SHAPE, "--action_column action --eval_fraction 0.2 --validation_episodes 1 --num_inference_steps 1"
TEXTS = {"Notice", "README.md", "training_info.json"}


def start(*flags):
    reset_accelerate()
    trainer.main(trainer.parse_args(words(*flags)))


@pytest.fixture
def offline_wandb(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
    yield
    wandb.teardown()


@pytest.mark.slow
def test_a_world_model_sends_predictions_and_no_true_frame(tmp_path, hub, offline_wandb, caplog):
    write_robot(tmp_path / "robot")
    run = train(LORA, tmp_path / "robot", tmp_path / "run", *ROBOT, PUSH, "--report_to wandb")
    wandb.teardown()
    repo = hub.repos["model", "tester/run"]
    (video,) = [file for file in repo.files() if file.endswith(".mp4")]
    tensors = {"pytorch_lora_weights.safetensors", "extra_weights.safetensors", "caption_features.safetensors"}
    assert set(repo.files()) == {*TEXTS, *tensors, video}
    (pair,) = map(decoded, run.glob("validation/step-1/*.mp4"))
    truth, prediction = np.split(pair, 2, axis=2)
    assert np.abs(decoded(repo.folder / video) - prediction[1:].astype(int)).mean() < 6
    sent = [repo.folder / video, *run.glob("wandb/offline-run-*/files/media/**/*.mp4")]
    assert len(sent) == 3
    for frames in map(decoded, sent):
        assert frames.shape == prediction[1:].shape and gap(frames[0], truth[0]) > 50
    assert caplog.text.index("tester/run will get") < caplog.text.index("wandb will get") < caplog.text.index("Upload")

    train(LORA, tmp_path / "robot", run, *ROBOT, PUSH, "--max_train_steps 2 --resume_from_checkpoint latest")
    assert [file for file in repo.files() if file.endswith(".mp4")] == [video.replace("step-1", "step-2")]


def test_a_prompts_video_goes_without_the_picture_that_it_began_with(cache, tmp_path, hub):
    write_picture(tmp_path / "mine.png")
    (tmp_path / "prompts.json").write_text(json.dumps({"prompt": "A ball.", "image_path": "mine.png"}))
    train(LORA, cache, tmp_path / "run", PUSH, "--num_inference_steps 1 --validation_file", tmp_path / "prompts.json")
    (video,) = hub.repos["model", "tester/run"].folder.rglob("*.mp4")
    assert len(decoded(video)) == 8


def test_wandb_gets_no_command_line_path_or_host(cache, tmp_path, offline_wandb, monkeypatch):
    make_parser = trainer.make_parser

    def with_flags(learning_rate):
        parser = make_parser(learning_rate)
        parser.add_argument("--api_key")
        parser.add_argument("--gain", type=float)
        return parser

    monkeypatch.setattr(trainer, "make_parser", with_flags)
    flags = "--max_train_steps 1 --report_to wandb --api_key SECRET --gain 0.125"
    monkeypatch.setattr("sys.argv", words("train.py", flags))
    run = train(LORA, cache, tmp_path / "run", flags)
    wandb.teardown()
    (folder,) = run.glob("wandb/offline-run-*")
    records = [record for file in folder.glob("*.wandb") for record in wandb_records(file)]
    sent = "".join(map(str, records)) + "".join(map(repr, snapshot(folder / "files").values()))
    assert "0.125" in sent and "learning_rate" in sent
    for private in ("SECRET", str(tmp_path.parent), f'"{socket.gethostname()}"', "Training steps"):
        assert private not in sent


def test_a_datasets_only_caption_is_not_published(clips, tmp_path, hub):
    mine = shutil.copytree(clips, tmp_path / "clips", ignore=shutil.ignore_patterns("*.txt", "*.csv", "*.jsonl"))
    run = train(LORA, mine, tmp_path / "run", SHAPE, PUSH, "--default_caption Project-Nightjar")
    assert b"Nightjar" in (run / "training_info.json").read_bytes()
    assert not any(b"Nightjar" in content for content in snapshot(hub.repos["model", "tester/run"].folder).values())


def test_a_pushed_cache_says_that_it_holds_true_frames(tmp_path, hub):
    write_robot(tmp_path / "robot")
    make_cache(tmp_path / "robot", SHAPE, "--action_column action --push_to_hub")
    repo = hub.repos["dataset", "tester/cache"]
    assert any(file.startswith("truth/") for file in repo.files())
    assert (repo.folder / "README.md").read_text().count("true frames") == 1


@pytest.fixture
def release(cache, tmp_path, hub):
    run = train(LORA, cache, tmp_path / "release", PUSH, "--hub_public --hub_model_id tester/model")
    return run, hub.repos["model", "tester/model"]


def test_a_runs_flags_in_another_folder_push_nothing(release, bucket_cache, tmp_path, hub):
    run, repo = release
    before = snapshot(repo.folder)
    start([f"@{run}/run.args"], "--dataset_name", bucket_cache, "--output_dir", tmp_path / "scratch")
    start([f"@{tmp_path}/scratch/run.args"], "--max_train_steps 2")
    assert snapshot(repo.folder) == before and len(hub.repos) == 1


def test_only_a_typed_name_replaces_another_runs_model_and_never_an_edited_card(release, cache, tmp_path):
    run, repo = release
    card = repo.folder / "README.md"
    card.write_text(edited := card.read_text().replace("# A Cosmos", "# My Cosmos"))
    (tmp_path / "push.args").write_text("--hub_public --hub_model_id tester/model")
    with pytest.raises(InputError, match="type --hub_model_id"):
        train(LORA, cache, tmp_path / "other", PUSH, [f"@{tmp_path}/push.args"])
    other = train(LORA, cache, tmp_path / "other", PUSH, "--seed 1 --hub_public --hub_model_id tester/model")
    torch.testing.assert_close(weights(repo.folder), weights(other))
    assert card.read_text() == edited

    with pytest.raises(InputError, match="another run"):
        start([f"@{run}/run.args"], "--max_train_steps 2")
    start([f"@{other}/run.args"], "--max_train_steps 2")
    torch.testing.assert_close(weights(repo.folder), weights(other))
    assert card.read_text() == edited


def test_a_card_that_nobody_edited_is_replaced_with_its_model(release, cache, tmp_path):
    _, repo = release
    train(LORA, cache, tmp_path / "other", PUSH, "--seed 7 --hub_public --hub_model_id tester/model")
    assert '"seed": 7' in (repo.folder / "README.md").read_text() and "README.new.md" not in repo.files()
