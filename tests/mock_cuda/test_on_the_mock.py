"""The README's commands at 2B's real shapes, on torch's own CUDA host code. Kernels do nothing, so no value is real."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from runs import FSDP, ROOT, column, command

HERE = Path(__file__).parent
CHECKER = "--safety_checker watched:Checker"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (
            sys.platform == "linux" and shutil.which("cc") and shutil.which("nm") and torch.__version__[-6:] == "+cu130"
        ),
        reason="the mock GPU needs Linux, cc, nm and PyPI's torch for CUDA 13",
    ),
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    command([sys.executable], HERE / "real_shapes.py", folder)
    return folder


def on_mock(card, *words, environment=None):
    return command([sys.executable], HERE / "run.py", card, HERE / "watched.py", *words, environment=environment)


def by_step(log, counter):
    totals = [json.loads(line)[counter] for line in re.findall(r"after a step: (\{.*\})", log)]
    return [after - before for before, after in zip(totals, totals[1:], strict=False)]


def assert_as_counted(log, run):
    counted = float(re.search(r"counted peak of ([\d.]+)", log)[1])
    assert max(column(run, "peak_memory_gib")) == pytest.approx(counted, rel=0.05)


@pytest.fixture(scope="module")
def cache(real):
    flags = "--pretrained_model_name_or_path", real / "model_fp32", "--dataset_name", real / "clips"
    on_mock("--gpu h100", ROOT / "preprocess.py", *flags, "--output_dir", real / "cache")
    return real / "cache"


def test_a_lora_trains_and_resumes_on_24_gb_with_one_sync_a_step(real, tmp_path):
    flags = "--pretrained_model_name_or_path", real / "model", "--dataset_name", real / "clips"
    script = ROOT / "train_cosmos25_t2w_lora.py"
    log = on_mock("--gpu 4090", script, *flags, CHECKER, "--max_train_steps 3 --output_dir", tmp_path)
    assert_as_counted(log, tmp_path)
    assert by_step(log, "syncs") == [1, 1] and max(by_step(log, "launches")) < 0.75 * 6777  # stock, checkpointing
    assert "streamed" not in log and list(tmp_path.glob("validation/step-3/*.mp4"))
    on_mock("--gpu 4090", script, [f"@{tmp_path / 'run.args'}"], "--max_train_steps 4")
    assert column(tmp_path, "step")[-1] == 4


def test_both_commands_fit_8_gb_from_raw_clips(real, tmp_path):
    flags = "--pretrained_model_name_or_path", real / "model", "--dataset_name", real / "clips", CHECKER
    run = tmp_path / "run"
    log = on_mock("--gib 7.7", ROOT / "train_cosmos25_t2w_lora.py", *flags, "--max_train_steps 2 --output_dir", run)
    assert "streamed" in log and list(run.glob("validation/step-2/*.mp4"))
    assert json.loads((run / "cache/manifest.json").read_text())["vae_dtype"] == "bf16"
    assert_as_counted(log, run)
    flags = "--prompt Towel. --num_inference_steps 2 --output_dir", tmp_path, CHECKER
    on_mock("--gib 7.7", ROOT / "generate.py", "--weights", run, *flags)
    assert list(tmp_path.glob("*.mp4"))


@pytest.mark.parametrize("environment", [{}, FSDP], ids=["ddp", "fsdp2"])
def test_a_full_fine_tune_saves_and_resumes_on_eight_of_80_gb(cache, tmp_path, environment):
    flags = "--dataset_name", cache, "--eval_fraction 0 --num_validation_videos 0 --checkpoints_total_limit 1"
    start = "--gpu h100 --ranks 8", ROOT / "train_cosmos25_t2w.py"
    log = on_mock(*start, *flags, "--max_train_steps 2 --output_dir", tmp_path, environment=environment)
    assert_as_counted(log, tmp_path)
    on_mock(*start, [f"@{tmp_path / 'run.args'}"], "--max_train_steps 3", environment=environment)
    assert column(tmp_path, "step") == [1, 2, 3]


PLAY = """
import sys, cosmos25, mock_cuda
envs = cosmos25.make_env(sys.argv[1], sys.argv[2], n_envs=50, safety_checker="watched:Checker", compile="off",
                         num_inference_steps=1, success_fn=lambda observation: False, allow_other_units=True)
envs.reset(seed=0)
for _ in range(2):
    before = mock_cuda.counters()
    envs.step(envs.action_space.sample())
print("GiB to the device:", mock_cuda.counters()["to_device_gib"] - before["to_device_gib"])
"""


def test_a_world_model_trains_with_one_sync_a_step_and_plays_50_episodes_on_24_gb(real, tmp_path):
    flags = "--pretrained_model_name_or_path", real / "model", "--dataset_name", real / "episodes", CHECKER
    robot = "--action_column action --state_column state --reward_column reward --context_frames 5 --compile off"
    shape = "--height 256 --width 320 --num_frames 13 --max_train_steps 3 --eval_fraction 0 --output_dir"
    log = on_mock("--gpu 4090", ROOT / "train_cosmos25_t2w_lora.py", *flags, robot, shape, tmp_path / "world")
    assert by_step(log, "syncs") == [1, 1]
    assert max(column(tmp_path / "world", "peak_memory_gib")) < 10  # The text encoder took 14 before.

    (tmp_path / "play.py").write_text(PLAY)
    log = on_mock("--gpu 4090", tmp_path / "play.py", tmp_path / "world", real / "episodes")
    assert float(re.search("GiB to the device: (.*)", log)[1]) < 0.1  # less than any part of the guardrail
