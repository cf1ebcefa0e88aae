"""Bad input ends in one message, before any model loads."""

import json
import shutil
import sys
from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from filelock import FileLock
from runs import FULL, LORA, SHAPE, column, command, train
from safetensors.torch import load_file, save_file

import train_cosmos25_t2w_lora
from cosmos25 import InputError, ranks
from cosmos25.cli import libraries
from cosmos25.model.clip_shape import MAX_TOKENS_AN_AXIS
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.released_configs import released_config


@pytest.fixture
def no_models(monkeypatch):
    for model in (AutoencoderKLWan, CosmosTransformer3DModel):
        monkeypatch.setattr(model, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))


def edited_model(tmp_path, part, edit):
    model = shutil.copytree(MINIATURE_DIR, tmp_path / "model")
    (file,) = (model / part).glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    edit(tensors)
    file.unlink()
    save_file(tensors, file, {"format": "pt"})
    return "--pretrained_model_name_or_path", model


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name no_such_folder", "no dataset 'no_such_folder'"),
        ("--dataset_name someone/misspelt", "check the spelling"),
        ("--pretrained_model_name_or_path ./nowhere", "no model at"),
        ("--pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2b-typo", "Check the spelling"),
        ("--pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B", "accept its licence .* `hf auth login`"),
        ("--mixed_precision fp16", "trained in bf16"),
        ("--train_batch_size 0", "--train_batch_size"),
        ("--learning_rate nan", "--learning_rate"),
        (f"--seed {2**64}", "--seed"),
        (f"--max_train_steps {10**30}", "--max_train_steps"),
        ("--learning_rate 1e39", "--learning_rate"),
        ("--conditional_frame_timestep nan", "--conditional_frame_timestep"),
        ('--lr_scheduler polynomial --lr_scheduler_kwargs {"power":NaN}', "learning rate by nan"),
        ("--resume_with_changes", "needs a run to resume"),
        ("--flow_shift 0", "--flow_shift"),
        ("--cfg_dropout 20", "--cfg_dropout"),
        ("--adam_beta2 1", "--adam_beta2"),
        ("--conditional_frame_probs 1,0", "three shares"),
        ("--dataset_probs 1,1", "one value for each dataset"),
        ("--height 64", "no clip in the cache has --height 64"),
        ("--context_parallel_size 2", "does not divide"),
        ("--forward stock --gradient_checkpointing selective", "needs the tuned forward"),
        ("--resume_from_checkpoint nowhere", "no checkpoint at nowhere"),
        ("--lr_scheduler polynomial --lr_warmup_steps 9 --max_train_steps 9", "cannot make the schedule"),
        ("--lr_scheduler piecewise_constant --lr_warmup_steps 9", "has no warm-up"),
        ("--hub_push_checkpoints", "needs --push_to_hub"),
    ],
)
@pytest.mark.parametrize("name", [LORA, FULL])
def test_bad_flags(cache, tmp_path, hub, no_models, name, flags, message):
    hub.serve("nvidia/Cosmos-Predict2.5-2B", MINIATURE_DIR, revision="diffusers/base/post-trained", gated=True)
    with pytest.raises(InputError, match=message):
        train(name, cache, tmp_path / "run", flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--buckets 9x32x32 --height 32", "drop --height"),
        ("--height 32 --width 32 --num_frames 10", "9 and 13"),
        ("--height 32 --width 2064 --num_frames 513", "positions, 2048; num_frames 513 is past the limit .* 509"),
        ("--height 32 --width 32 --num_frames 9 --init_lora typo", "no weights at 'typo'"),
        ("--height 32 --width 32 --num_frames 9 --rank 100000000", "--rank"),
        ("--height 40 --width 32 --num_frames 9", "32 and 48"),
    ],
)
def test_bad_shapes_for_raw_data(clips, tmp_path, no_models, flags, message):
    with pytest.raises(InputError, match=message):
        train(LORA, clips, tmp_path / "run", flags)


@pytest.mark.parametrize(
    ("folder", "key", "part"),
    [
        ("vae", "quant_conv.weight", "vae"),
        ("text_encoder", "mlp.up_proj.weight", "text_encoder"),
        ("transformer", "crossattn_proj.0.bias", "projection"),
    ],
)
def test_a_cache_made_for_other_weights(cache, tmp_path, no_models, folder, key, part):
    model = edited_model(tmp_path, folder, lambda tensors: next(x for k, x in tensors.items() if key in k).mul_(1.1))
    with pytest.raises(InputError, match=f"other weights .its {part} differs"):
        train(LORA, cache, tmp_path / "run", *model)


def test_training_needs_no_encoder_on_disk(cache, tmp_path):
    shutil.copytree(MINIATURE_DIR / "transformer", tmp_path / "model" / "transformer")
    run = train(
        LORA, cache, tmp_path / "run", "--max_train_steps 1 --pretrained_model_name_or_path", tmp_path / "model"
    )
    assert column(run, "step") == [1]


@pytest.mark.parametrize(("manifest", "message"), [({"format_version": 2}, "format 2"), ([], "is damaged")])
def test_a_cache_that_cannot_be_read(tmp_path, no_models, manifest, message):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / ".cosmos25").mkdir()
    with pytest.raises(InputError, match=message):
        train(LORA, tmp_path, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("script", [LORA, FULL, "preprocess", "generate", "export", "quickstart"])
def test_a_library_that_is_too_old_is_named_before_it_is_imported(tmp_path, script):
    (tmp_path / "torch-1.13.0.dist-info").mkdir()
    (tmp_path / "torch-1.13.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 1.13.0\n")
    (tmp_path / "torch.py").write_text("raise SystemExit('the old torch was imported')")
    launch, old = [sys.executable, f"{script}.py"], {"PYTHONPATH": str(tmp_path)}
    assert "torch 1.13.0. Run `pip install 'torch>=" in command(launch, status=1, environment=old)
    allowed = old | {"COSMOS25_ALLOW_OLD_LIBRARIES": "1"}
    assert "the old torch was imported" in command(launch, status=1, environment=allowed)


def test_a_torchvision_for_another_torch_is_named(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    said = command(sys.executable, f"{LORA}.py", status=1, environment={"PYTHONPATH": str(tmp_path)})
    assert "torchvision was built for another torch" in said and "Traceback" not in said


def test_a_transfer_that_breaks_off(cache, tmp_path, monkeypatch):
    def break_off(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")  # how hf_xet reports it

    monkeypatch.setattr("huggingface_hub.snapshot_download", break_off)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", break_off)
    for flag in ("--pretrained_model_name_or_path", "--dataset_name", "--init_lora"):
        with pytest.raises(InputError, match="CAS service error"):
            train(LORA, cache, tmp_path / "run", flag, "someone/something")


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def test_an_output_folder_with_another_run_is_left_alone(clips, cache, tmp_path):
    run = train(LORA, cache, tmp_path / "run", "--max_train_steps 2")
    before = contents(run)
    for name, data, flags, message in [
        (LORA, clips, SHAPE, "already holds a run"),
        (FULL, cache, "", "already holds a run"),
        (FULL, cache, "--resume_from_checkpoint latest", "another run: trained"),
        (LORA, cache, "--resume_from_checkpoint latest --seed 1", "seed was 0, is 1"),
    ]:
        with pytest.raises(InputError, match=message):
            train(name, data, run, flags)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["README.md", "pytorch_lora_weights.safetensors"])
def test_files_that_a_run_would_overwrite_are_left_alone(cache, tmp_path, no_models, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"already holds a {name}"):
        train(LORA, cache, tmp_path, "--resume_from_checkpoint latest")


def test_a_folder_in_use_by_a_live_run(cache, tmp_path, no_models):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another run is using"):
        train(LORA, cache, tmp_path, "--resume_from_checkpoint latest")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("to_q,to_x", "--lora_layers 'to_x'"),
        ("to_q,crossattn_proj.0", "no gradient"),
        ("crossattn_proj.0", "no gradient"),
        ("2", "--lora_layers '2'"),
    ],
)
def test_an_adapter_that_would_not_train(cache, tmp_path, layers, message):
    with pytest.raises(InputError, match=message):
        train(LORA, cache, tmp_path / "run", "--lora_layers", layers)
    assert column(train(LORA, cache, tmp_path / "run", "--max_train_steps 1"), "step") == [1]


def test_a_first_step_without_gradient_stops_the_run(cache, tmp_path, monkeypatch):
    loss = train_cosmos25_t2w_lora.flow_matching_loss
    monkeypatch.setattr(train_cosmos25_t2w_lora, "flow_matching_loss", lambda *inputs: 0 * loss(*inputs))
    with pytest.raises(InputError, match="first step has no gradient"):
        train(LORA, cache, tmp_path / "run")


def test_weights_with_a_missing_key(cache, tmp_path):
    model = edited_model(tmp_path, "transformer", lambda tensors: tensors.pop("norm_out.linear_1.weight"))
    with pytest.raises(InputError, match="norm_out.linear_1.weight"):
        train(FULL, cache, tmp_path / "run", *model)


def test_the_largest_bucket_is_tried_before_step_one(bucket_cache, tmp_path, monkeypatch):
    loss = train_cosmos25_t2w_lora.flow_matching_loss

    def small_card(model, batch, args):
        if batch["latents"].shape == (3, 16, 3, 6, 6):
            raise torch.OutOfMemoryError("no room")
        return loss(model, batch, args)

    monkeypatch.setattr(train_cosmos25_t2w_lora, "flow_matching_loss", small_card)
    with pytest.raises(InputError, match="9x48x48.* do not fit .*--gradient_checkpointing full"):
        train(LORA, bucket_cache, tmp_path / "run", "--train_batch_size 3")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("frames", "width"), [(128, 1), (1, 128)])
def test_the_limits_on_a_shape_are_the_stock_models(frames, width):
    with torch.device("meta"):
        rope = CosmosTransformer3DModel(**released_config("2B")).rope
    assert len(rope(torch.zeros(1, 1, frames, 2, 2 * width))[0]) == MAX_TOKENS_AN_AXIS
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        rope(torch.zeros(1, 1, frames + (frames > 1), 2, 2 * (width + (width > 1))))


def test_a_users_additions_to_requirements_are_read_as_pip_reads_them(tmp_path, monkeypatch):
    (tmp_path / "requirements.txt").write_text("\ufeff# mine\r\n\r\n--no-index\r\nnumpy >= 1.0  # why\r\n", "utf-8")
    monkeypatch.setattr(libraries, "__file__", str(tmp_path / "cli" / "libraries.py"))
    assert list(map(str, libraries.requirements())) == ["numpy>=1.0"]


def test_processes_that_cannot_connect_are_not_said_to_have_ended(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "new_group", mock.Mock(side_effect=RuntimeError("connectFullMesh failed")))
    with pytest.raises(InputError, match="GLOO_SOCKET_IFNAME.*connectFullMesh"):
        ranks.largest(1.0)
