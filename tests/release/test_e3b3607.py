"""What release e3b3607 wrote still opens, its runs and edits still give their losses, and its programs still run.

Never edit or remake the files in e3b3607/: users have their like on disk.
"""

import json
import runpy
from pathlib import Path

import av
import datasets
import numpy as np
import pytest
import torch
from frozen import CACHE_FLAGS, WORLD_FLAGS, WORLD_RUNS, assert_has_losses, run_script
from runs import column, weights
from safetensors.torch import load_file

import cosmos25

FROZEN = Path(__file__).with_name("e3b3607")
LOSSES = json.loads((FROZEN / "losses.json").read_text())


def train(run, *flags):
    trainer, own_flags, edit = WORLD_RUNS[run]
    run_script(trainer, WORLD_FLAGS, own_flags, *flags, edit=edit)


@pytest.mark.parametrize("run", WORLD_RUNS)
@pytest.mark.slow
def test_a_new_run_gives_the_frozen_losses(run):
    train(run, "--output_dir again --validation_episodes 0 --max_eval_samples 1")  # as that release measured
    assert_has_losses("again", LOSSES[run])


def test_the_frozen_checkpoint_resumes_to_the_frozen_weights():
    train("world", "--output_dir resumed --resume_from_checkpoint world/checkpoint-2")
    assert_has_losses("resumed", LOSSES["world"])
    torch.testing.assert_close(weights(Path("resumed")), weights(FROZEN / "world"), rtol=0, atol=1e-4)


def test_the_frozen_run_resumes_in_its_own_folder():
    train("world", "--output_dir world --resume_from_checkpoint latest --max_train_steps 5")
    assert column(Path("world"), "loss")[:4] == LOSSES["world"]["loss"]
    assert json.loads(Path("world/training_info.json").read_text())["step"] == 5
    assert len(list(Path("world/validation/step-5").glob("episode-?.mp4"))) == 1


def test_a_program_that_uses_the_world_model_gets_the_frozen_frames(monkeypatch):
    monkeypatch.setitem(cosmos25.WorldModel.start.__kwdefaults__, "sampler", "stock")  # as CHANGELOG.md says
    frames, frozen = runpy.run_path("use_world_model.py")["frames"], np.load("frames.npz")
    assert frames.keys() == set(frozen)
    for name, found in frames.items():
        assert found.shape == frozen[name].shape and np.abs(found.astype(int) - frozen[name]).max() <= 1, name


def test_the_frozen_cache_opens_with_its_actions_and_masks():
    rows = datasets.load_dataset("cache", split="train")
    assert len(rows) == 8
    for row in rows:
        extra = load_file(f"cache/{row['extra_file']}")
        assert extra["actions"].shape == (8, 3)
        assert extra["mask"][0].sum() == 8 * (int(row["source"][0]) + 1)


def test_preprocessing_again_encodes_nothing_and_keeps_the_index(capsys):
    run_script("preprocess", CACHE_FLAGS)
    assert "Encoded 0 clips and 0 captions" in capsys.readouterr().out
    ours, frozen = (json.loads((folder / "cache/manifest.json").read_text()) for folder in (Path(), FROZEN))
    assert frozen.pop("actions").items() <= ours["actions"].items() and frozen.items() <= ours.items()


def test_preprocessing_pushes(hub):
    run_script("preprocess", CACHE_FLAGS, "--push_to_hub")
    assert "manifest.json" in hub.repos["dataset", "tester/cache"].files()


def test_the_frozen_world_model_replays_an_episode_and_follows_a_plan():
    flags = "--weights world --pretrained_model_name_or_path base --num_inference_steps 2 --output_dir"
    run_script("generate", flags, "replay --dataset_name episodes --episode 1")
    Path("plan.csv").write_text("100,0,700\n0,-100,700\n")
    run_script("generate", flags, "plan --video episodes/0.mp4 --actions plan.csv")
    for pattern, expected in {"replay/*-compared.mp4": [(32, 64)] * 17, "plan/*.mp4": [(32, 32)] * 3}.items():
        (path,) = Path().glob(pattern)
        with av.open(path) as video:
            assert [(frame.height, frame.width) for frame in video.decode(video=0)] == expected


def test_the_base_model_generates_a_long_video():
    run_script("generate", "--prompt Red. --num_inference_steps 1 --total_frames 13 --output_dir videos")
    with av.open(next(Path("videos").glob("*.mp4"))) as video:
        assert len(list(video.decode(video=0))) == 13


def test_the_frozen_world_model_exports_with_its_action_weights():
    flags = "--weights world --pretrained_model_name_or_path base --format merged --output_dir merged"
    run_script("export", flags)
    extra = "extra_weights.safetensors"
    torch.testing.assert_close(load_file(f"merged/{extra}"), load_file(f"world/{extra}"), rtol=0, atol=0)
