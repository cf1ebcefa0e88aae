"""The real Hub client against a server on the loopback address."""

import re
import shlex

import pytest
import torch
from diffusers import Cosmos2_5_PredictBasePipeline
from huggingface_hub import ModelCard
from huggingface_hub.utils import _http
from runs import FULL, LORA, assert_identical, command, train, weights

from cosmos25 import InputError
from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.files import MINIATURE_DIR

PUSH = "--max_train_steps 2 --checkpointing_steps 1 --push_to_hub --hub_model_id tester/mine"
FILES = {LORA: ["pytorch_lora_weights.safetensors"]}
FILES[FULL] = ["transformer/config.json", "transformer/diffusion_pytorch_model.safetensors"]
TEXTS = ["Notice", "README.md", "training_info.json"]
PROMPT = 'A ball: "yellow"\n---\nlicense: mit {x} <b>'


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", [LORA, FULL])
def test_a_push_holds_the_result_and_a_card_whose_snippet_runs(cache, tmp_path, hub, monkeypatch, name):
    base = "nvidia/Cosmos-Predict2.5-2B"
    hub.serve(base, MINIATURE_DIR, revision="diffusers/base/post-trained")
    run = train(name, cache, tmp_path / "run", PUSH, "--eval_fraction 0.3 --pretrained_model_name_or_path", base)
    assert [file for file in hub.downloads if file.endswith("safetensors")] == FILES[FULL][1:]
    repo = hub.repos["model", "tester/mine"]
    assert repo.private and repo.files() == sorted([*TEXTS, *FILES[name]])
    text = (repo.folder / "README.md").read_text()
    card = ModelCard(text)
    assert (card.data.base_model, card.data.license_name) == (base, "nvidia-open-model-license")
    assert "Built on NVIDIA Cosmos" in text and "eld-out" in text and '"flow_shift": 5.0' in text
    assert "Licensed by NVIDIA Corporation under the NVIDIA Open Model License" in (repo.folder / "Notice").read_text()
    assert str(tmp_path.parent) not in text

    monkeypatch.setattr(f"{Cosmos2_5_PredictBasePipeline.__module__}.CosmosSafetyChecker", MiniatureChecker)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], scope := {})
    loaded = {key.replace(".default_0", ""): x for key, x in scope["pipe"].transformer.state_dict().items()}
    for (_, key), tensor in weights(run).items():
        torch.testing.assert_close(loaded[key.removeprefix("transformer.")], tensor.to(scope["pipe"].transformer.dtype))


def test_videos_and_checkpoints_go_up_without_optimiser_state_or_local_paths(cache, tmp_path, hub):
    model = "--pretrained_model_name_or_path", MINIATURE_DIR
    videos = ["--validation_prompt", PROMPT], "--num_inference_steps 1"
    train(LORA, cache, tmp_path / "run", PUSH, "--hub_push_checkpoints --hub_public", *model, *videos)
    repo = hub.repos["model", "tester/mine"]
    card = ModelCard.load(repo.folder / "README.md")
    (widget,) = card.data.widget
    assert (widget["text"], card.data.license, repo.private) == (PROMPT, "other", False)
    checkpoints = [f"checkpoint-{step}/{file}" for step in (1, 2) for file in (*FILES[LORA], TEXTS[2])]
    assert set(repo.files()) == {*TEXTS, *FILES[LORA], *checkpoints, widget["output"]["url"]}
    for secret in (MINIATURE_DIR, tmp_path.parent, "hf_loopback"):
        assert not any(str(secret).encode() in (repo.folder / file).read_bytes() for file in repo.files())


@pytest.mark.parametrize("problem", ["no login", "read only", "unreachable"])
def test_access_is_checked_before_step_one(cache, tmp_path, hub, monkeypatch, problem):
    if problem == "no login":
        monkeypatch.delenv("HF_TOKEN")
    elif problem == "read only":
        hub.serve("tester/mine", tmp_path, writable=False)
    else:
        hub.faults["/api/"] = "drop"
    cause = "the Hub cannot be reached" if problem == "unreachable" else "cannot push to tester/mine.*hf auth login"
    with pytest.raises(InputError, match=cause):
        train(LORA, cache, tmp_path / "run", PUSH)
    assert not (tmp_path / "run").exists()


def test_a_push_neither_goes_public_nor_replaces_a_model_unasked(cache, tmp_path, hub):
    hub.serve("tester/mine", tmp_path, private=False)
    with pytest.raises(InputError, match="is public"):
        train(LORA, cache, tmp_path / "run", PUSH)
    train(LORA, cache, tmp_path / "first" / "run", "--max_train_steps 1 --push_to_hub")
    with pytest.raises(InputError, match="tester/run already holds a model"):
        train(LORA, cache, tmp_path / "second" / "run", "--max_train_steps 1 --push_to_hub")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [403, "drop"])
def test_a_failed_upload_keeps_the_weights_and_prints_a_retry_that_works(cache, tmp_path, hub, fault):
    hub.faults["/commit/"] = fault
    with pytest.raises(InputError, match="Retry with") as stop:
        train(LORA, cache, run := tmp_path / "it's my run", PUSH, "--hub_push_checkpoints")
    hub.faults.clear()
    command(shlex.split(str(stop.value).splitlines()[-1]), environment={"HF_HUB_DISABLE_UPDATE_CHECK": "1"})
    repo = hub.repos["model", "tester/mine"]
    assert repo.files() == sorted([*TEXTS, *FILES[LORA]])
    torch.testing.assert_close(weights(repo.folder), weights(run))


@pytest.mark.slow
def test_a_cache_trains_by_its_hub_id(cache, tmp_path, hub, repeatable):
    hub.serve("tester/clips", cache, kind="dataset")
    by_id = train(LORA, "tester/clips", tmp_path / "by id", "--max_train_steps 2")
    assert_identical(by_id, train(LORA, cache, tmp_path / "local", "--max_train_steps 2"))


@pytest.mark.slow
def test_a_push_replaces_weights_whole_and_never_mixes_kinds(cache, tmp_path, hub):
    train(FULL, cache, tmp_path / "first", PUSH, "--use_ema --hub_push_checkpoints")
    repo = hub.repos["model", "tester/mine"]
    assert "subfolder='ema/transformer'" in (repo.folder / "README.md").read_text()
    assert "checkpoint-2/ema/transformer/config.json" in repo.files()
    second = train(FULL, cache, tmp_path / "second", PUSH, "--seed 1 --hub_push_checkpoints")
    assert not [file for file in repo.files() if "ema/" in file]
    torch.testing.assert_close(weights(repo.folder), weights(second))
    with pytest.raises(InputError, match="another kind of weights"):
        train(LORA, cache, tmp_path / "third", PUSH)


@pytest.mark.slow
def test_a_lengthened_run_pushes_to_its_own_repository(cache, tmp_path, hub):
    for steps in (1, 2):
        run = train(
            LORA, cache, tmp_path / "run", "--push_to_hub --resume_from_checkpoint latest --max_train_steps", steps
        )
    torch.testing.assert_close(weights(hub.repos["model", "tester/run"].folder), weights(run))
