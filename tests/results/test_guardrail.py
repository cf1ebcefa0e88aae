import importlib.util
import logging
import os
import shutil
import subprocess
import sys

import pytest
import torch
from results.runs import LORA, PROMPT, RECORDER, decoded, gap, generate, train
from runs import with_other_weights
from safetensors.torch import load_file

from cosmos25 import InputError
from cosmos25.cli.commands import script_path
from cosmos25.generation.guardrail import MiniatureChecker, load_safety_checker
from cosmos25.model.files import MINIATURE_DIR

# The interface of cosmos_guardrail 0.3.2, whose weights are gated: `to` returns nothing, and the import ends autograd.
STAND_IN = """
import numpy, torch
torch.set_grad_enabled(False)

class CosmosSafetyChecker(torch.nn.Module):
    def to(self, device=None, dtype=None):
        pass

    def check_text_safety(self, prompt):
        print("checked:", prompt)
        return True

    def check_video_safety(self, frames):
        return frames // 255 + numpy.uint8(77)
"""


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """Not the miniature, so it stands for NVIDIA's weights."""
    folder = shutil.copytree(MINIATURE_DIR, tmp_path_factory.mktemp("other") / "model")
    return with_other_weights(folder, "vae", "transformer")


def test_the_miniature_needs_no_guardrail_with_a_tuned_vae(tmp_path):
    tuned = with_other_weights(shutil.copytree(MINIATURE_DIR, tmp_path / "model"), "vae")
    assert isinstance(load_safety_checker(tuned, None), MiniatureChecker)


@pytest.mark.skipif(importlib.util.find_spec("cosmos_guardrail") is not None, reason="the guardrail is installed")
def test_a_missing_guardrail_is_an_error_at_start_up_only_when_videos_are_asked_for(other_model, tmp_path, hub):
    hub.serve("nvidia/Cosmos-Predict2.5-2B", other_model, revision="diffusers/base/post-trained")
    for model in (other_model, "nvidia/Cosmos-Predict2.5-2B"):
        flags = ["--pretrained_model_name_or_path", model]
        with pytest.raises(InputError, match="pip install cosmos_guardrail"):
            train(tmp_path / "no-data", tmp_path, *flags, "--validation_prompt", PROMPT)
        with pytest.raises(InputError, match="pip install cosmos_guardrail"):
            generate(tmp_path, *flags, "--prompt", PROMPT)
        with pytest.raises(InputError, match="no-data"):
            train(tmp_path / "no-data", tmp_path, *flags)
    assert "safetensors" not in str(hub.downloads)


def test_the_checker_that_passes_everything_serves_only_the_miniature(other_model):
    assert isinstance(load_safety_checker(MINIATURE_DIR, None), MiniatureChecker)
    with pytest.raises(InputError, match="MiniatureChecker"):
        load_safety_checker(other_model, "cosmos25.generation.guardrail:MiniatureChecker")


def test_a_checkers_weights_that_were_saved_from_a_gpu_load_on_the_host(recorder, monkeypatch, tmp_path):
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(torch.ones(1), tmp_path / "faces.pth")
    monkeypatch.setattr(recorder, "__init__", lambda self: setattr(self, "faces", torch.load(tmp_path / "faces.pth")))
    assert load_safety_checker(MINIATURE_DIR, "results.runs:Recorder").faces.is_cpu
    assert torch.load is torch.serialization.load


def test_a_checker_that_answers_true_is_not_taken_for_a_video(recorder, monkeypatch, tmp_path):
    monkeypatch.setattr(recorder, "check_video_safety", lambda self, frames: True)
    with pytest.raises(InputError, match="check_video_safety"):
        generate(tmp_path, "--prompt", PROMPT, *RECORDER)


def test_a_checker_in_the_current_folder_is_found_and_the_path_stays_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "checker_in_this_folder.py").write_text(STAND_IN)
    monkeypatch.chdir(tmp_path)
    path = [folder for folder in sys.path if folder]
    monkeypatch.setattr(sys, "path", list(path))
    generate(tmp_path, "--prompt", PROMPT, "--safety_checker", "checker_in_this_folder:CosmosSafetyChecker")
    assert gap(decoded(next(tmp_path.glob("*.mp4"))), 77) <= 4
    with pytest.raises(InputError, match="--safety_checker"):
        generate(tmp_path, "--prompt", PROMPT, "--safety_checker", "absent:Checker")
    assert sys.path == path and torch.is_grad_enabled()


@pytest.mark.slow
def test_nvidias_guardrail_sees_prompts_and_videos_and_training_keeps_its_gradients(
    other_model, yellow_cache, tmp_path
):
    (tmp_path / "cosmos_guardrail.py").write_text(STAND_IN)
    (metadata := tmp_path / "cosmos_guardrail-0.3.2.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cosmos_guardrail\nVersion: 0.3.2\n")
    flags = ["--height=32", "--width=32", "--num_frames=9", "--max_train_steps=1", "--num_inference_steps=1"]
    flags += ["--dataset_name", yellow_cache.parent / "clips", "--pretrained_model_name_or_path", other_model]
    command = [sys.executable, script_path("train_cosmos25_t2w_lora.py"), *flags, "--validation_prompt", PROMPT]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [*command, "--output_dir", tmp_path / "run"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert f"checked: {PROMPT}" in result.stdout
    assert any(tensor.any() for key, tensor in load_file(tmp_path / "run" / LORA).items() if "lora_B" in key)
    videos = list((tmp_path / "run" / "validation").rglob("*.mp4"))
    assert len(videos) == 5 and all(gap(decoded(video), 77) <= 4 for video in videos)


@pytest.mark.parametrize("answer", [(False, "blocked"), (True, ""), "unsafe", None, 1])
def test_only_true_passes_a_prompt(recorder, monkeypatch, tmp_path, answer):
    monkeypatch.setattr(recorder, "check_text_safety", lambda self, prompt: answer)
    with pytest.raises(InputError, match="check_text_safety"):
        generate(tmp_path, "--prompt", PROMPT, *RECORDER)
    assert not list(tmp_path.glob("*.mp4"))


@pytest.mark.parametrize("check", ["check_text_safety", "check_video_safety"])
def test_what_nvidias_checker_passes_after_an_error_of_its_own_is_not_shown(recorder, monkeypatch, tmp_path, check):
    log = logging.getLogger("cosmos_guardrail.cosmos_guardrail")

    def out_of_memory(self, given):
        try:
            raise torch.OutOfMemoryError("no room")
        except RuntimeError as error:
            log.error(f"Unexpected error: {error}")
        return True if isinstance(given, str) else given

    monkeypatch.setattr(recorder, check, out_of_memory)
    with pytest.raises(InputError, match="no room"):
        generate(tmp_path, "--prompt", PROMPT, *RECORDER)
    assert not list(tmp_path.glob("*.mp4"))


def test_a_long_video_does_not_continue_from_pixelated_frames(recorder, monkeypatch, tmp_path):
    flags = "--prompt", PROMPT, "--total_frames", 17, *RECORDER
    generate(tmp_path, *flags)
    untouched = list(recorder.videos)
    recorder.videos.clear()
    record = recorder.check_video_safety
    monkeypatch.setattr(recorder, "check_video_safety", lambda self, frames: record(self, frames).fill(0) or frames)
    generate(tmp_path, *flags)
    assert len(untouched) > 1 and not any(map(gap, untouched, recorder.videos))
