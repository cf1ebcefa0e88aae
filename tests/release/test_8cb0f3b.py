"""What release 8cb0f3b wrote still opens, its runs and edits still give their losses, and its docs' programs still run.

Never edit or remake the files in 8cb0f3b/: users have their like on disk.
"""

import json
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from diffusers import Cosmos2_5_PredictBasePipeline, CosmosTransformer3DModel
from frozen import (
    CONTROLLED_VIDEO_FLAGS,
    LORA,
    ROBOT,
    ROBOT_CACHE_FLAGS,
    SIMULATOR_FLAGS,
    SIMULATOR_RUNS,
    assert_has_losses,
    move_to_here,
    run_script,
)

from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.files import MINIATURE_DIR

FROZEN = Path(__file__).with_name("8cb0f3b")
LOSSES = json.loads((FROZEN / "losses.json").read_text())
PROGRAMS = json.loads((FROZEN / "programs.json").read_text())
QUICK = ("world", "A control video")


def frames_of(pattern):
    (path,) = Path().glob(pattern)
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(float)


def assert_same_video(pattern, frozen_pattern):
    """But for what the codec makes of another processor's rounding."""
    ours, frozen = frames_of(pattern), frames_of(frozen_pattern)
    assert ours.shape == frozen.shape
    assert np.abs(ours - frozen).mean() < 1


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[] if run in QUICK else [pytest.mark.slow]) for run in SIMULATOR_RUNS]
)
def test_a_new_run_with_the_releases_diffs_gives_the_frozen_losses(run):
    trainer, flags, edit = SIMULATOR_RUNS[run]
    run_script(trainer, SIMULATOR_FLAGS, flags, "--validation_episodes 0 --output_dir again", edit=edit)
    assert_has_losses("again", LOSSES[run])


def test_the_frozen_run_resumes_from_its_own_flags_to_the_frozen_losses():
    move_to_here("world")
    run_script(LORA, "@world/run.args --max_train_steps 4")
    assert_has_losses("world", LOSSES["world"])
    assert len(list(Path("world/validation/step-4").glob("episode-?.mp4"))) == 1
    assert not Path("world/README.new.md").exists()


def test_preprocessing_again_keeps_every_file_that_the_index_names():
    before = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.safetensors")}
    run_script("preprocess", ROBOT_CACHE_FLAGS)
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.safetensors")} == before
    ours, frozen = (json.loads((folder / "cache/manifest.json").read_text()) for folder in (Path(), FROZEN))
    assert ours["index"] == frozen["index"]


def test_the_frozen_world_model_replays_an_episode_as_it_did():
    flags = "--weights world --pretrained_model_name_or_path base --num_inference_steps 2 --sampler stock"
    run_script("generate", flags, f"--dataset_name {ROBOT} --episode 1 --output_dir again")
    assert_same_video("again/*-compared.mp4", "replay/*-compared.mp4")
    ours, frozen = (pd.read_csv(next(Path(folder).glob("*.csv"))) for folder in ("again", "replay"))
    pd.testing.assert_frame_equal(ours, frozen, rtol=0, atol=1e-2)


@pytest.mark.slow
def test_the_frozen_weights_of_an_edited_trainer_run_with_its_diff_on_todays_trainer():
    run_script(LORA, "--dataset_name cache --dry_run", edit="A control video")  # which leaves mine.py
    run_script("generate", CONTROLLED_VIDEO_FLAGS, "--output_dir again")
    assert_same_video("again/*.mp4", "controlled_video/*.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "world-models.md"])
def test_the_programs_on_a_world_model_run(page):
    move_to_here("world")
    exec("\n".join(PROGRAMS[page]), names := {})
    assert names["envs"].num_envs == 8
    if page == "world-models.md":
        assert np.isfinite(names["returns"]).all()
        assert names["frames"]["image"].shape == (4, 32, 32, 3)


def test_the_program_on_a_cache_runs():
    exec(*PROGRAMS["cache-format.md"], names := {})
    assert names["latents"].shape == (16, 3, 4, 4) and len(names["text"]) == 512


@pytest.fixture
def pipe():
    pipeline = Cosmos2_5_PredictBasePipeline.from_pretrained("base", safety_checker=MiniatureChecker())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def test_the_programs_on_the_tuned_forward_run(pipe):
    training, sampling = PROGRAMS["memory-and-speed.md"]
    transformer = CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")
    names = {"transformer": transformer, "device": torch.device("cpu"), "pipe": pipe}
    exec(training, names)
    assert transformer.tuning
    exec(sampling.replace('towel."', 'towel.", height=32, width=32, num_frames=5, num_inference_steps=1'), names)
    assert len(names["frames"][0]) == 5


def test_the_program_that_attaches_a_head_runs(pipe):
    flags = "--pretrained_model_name_or_path base --dataset_name", FROZEN.with_name("b888e7b") / "cache"
    run_script(LORA, *flags, "--rank 2 --max_train_steps 1 --output_dir my_run", edit="A trainable head")
    exec(*PROGRAMS["editing.md"], {"pipe": pipe, "torch": torch, "safetensors": safetensors})
    saved = safetensors.torch.load_file("my_run/extra_weights.safetensors")
    assert torch.equal(pipe.transformer.sigma_head.weight, saved["sigma_head.weight"])


def test_the_program_on_the_stock_pipeline_runs(pipe, monkeypatch):
    """On the small model, in place of NVIDIA's."""
    flags = "--pretrained_model_name_or_path base --dataset_name", FROZEN.with_name("b888e7b") / "cache"
    run_script(LORA, *flags, "--rank 2 --max_train_steps 1 --output_dir my_lora")
    monkeypatch.setattr(Cosmos2_5_PredictBasePipeline, "from_pretrained", lambda *_, **__: pipe)
    (program,) = PROGRAMS["generate-and-export.md"]
    exec(program.replace("480, width=832, num_frames=49", "32, width=32, num_frames=5, num_inference_steps=1"), {})
    assert len(frames_of("video.mp4")) == 5
