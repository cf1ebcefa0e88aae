"""--dry_run makes the real run's checks, and the real run makes them before it encodes or downloads."""

import json
import shutil

import pytest
import torch
from runs import FULL, LORA, SHAPE, snapshot, train

from cosmos25 import InputError
from cosmos25.model.files import MINIATURE_DIR

NVIDIA = "--pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B"


@pytest.mark.parametrize("dry", ["--dry_run", ""])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name nowhere", "no dataset 'nowhere'"),
        ("--lora_layers to_x", "--lora_layers 'to_x'"),
        ("--lora_layers crossattn_proj.0", "--raw_text"),
        ("--validation_file absent.txt", "absent.txt"),
        (f"--validation_prompt a {NVIDIA}", "requires a guardrail"),
        ("--num_frames 13", "no usable clip"),
        ("--push_to_hub --hub_model_id a/b/c", "cannot push to a/b/c"),
        ("--output_dir README.md/run", "cannot be written to"),
    ],
)
def test_what_the_real_run_would_refuse(clips, tmp_path, monkeypatch, hub, dry, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "README.md").touch()
    with pytest.raises(InputError, match=message):
        train(LORA, clips, tmp_path / "run", SHAPE, flags, dry)
    assert not list(tmp_path.rglob("*.safetensors")) and not hub.downloads
    assert not (dry and (tmp_path / "run").exists())


@pytest.mark.parametrize("dry", ["--dry_run", ""])
@pytest.mark.parametrize("damage", ["missing", "cut", "zeroed", "nan"])
def test_a_damaged_cache_file_is_found_before_step_one(cache, tmp_path, dry, damage):
    copy = shutil.copytree(cache, tmp_path / "cache")
    file = min(copy.glob("latents/*/*"))
    content = file.read_bytes()
    file.unlink()
    header = content[: -16 * 3 * 4 * 4 * 4]
    if damage != "missing":
        file.write_bytes(
            content[:-9] if damage == "cut" else header.ljust(len(content), b"\xff\0"[damage == "zeroed" :][:1])
        )
    with pytest.raises(InputError, match=f"{file.name}.*run preprocess.py on it again"):
        train(LORA, copy, tmp_path / "run", dry)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_it_takes_its_shape_from_the_cache_and_counts_the_disk_that_the_run_then_takes(bucket_cache, tmp_path, capsys):
    flags = "--max_train_steps 1 --use_ema"
    train(FULL, bucket_cache, tmp_path / "run", flags, "--dry_run")
    printed = capsys.readouterr().out
    assert "9x48x48" in printed and "estimate" in printed.lower() and "H100" in printed
    run = train(FULL, bucket_cache, tmp_path / "run", flags)
    written = sum(map(len, snapshot(run / "checkpoint-1").values()))
    assert float(printed.partition("checkpoints of ")[2].partition(" MB")[0]) == pytest.approx(written / 1e6, rel=0.02)


@pytest.mark.slow
def test_nvidias_model_is_counted_from_raw_data_without_a_login(clips, tmp_path, hub, capsys):
    train(LORA, clips, tmp_path / "run", SHAPE, NVIDIA, "--dry_run --gpu_memory_gib 24 --max_train_steps 10")
    printed = capsys.readouterr().out
    assert "45,875,200 trained" in printed and "Would encode 8 clips" in printed
    assert 15 < float(printed.partition("Download, counted: ")[2].partition(" GB")[0]) < 30
    assert printed.count("A real run would stop") == 1 and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_cache_on_the_hub_is_checked_by_its_index_and_takes_a_revision_and_a_subfolder(cache, tmp_path, hub):
    shutil.copytree(cache, tmp_path / "v1" / "small")
    (tmp_path / "main").mkdir()
    hub.serve("tester/clips", tmp_path / "main", "dataset", others={"v1": tmp_path / "v1"})
    flags = "--dataset_revision v1 --max_train_steps 1"
    with pytest.raises(InputError, match="no clip in the cache has --height 64"):
        train(LORA, "tester/clips@small", tmp_path / "run", flags, "--height 64")
    assert hub.downloads and not any(file.endswith(".safetensors") for file in hub.downloads)
    assert (train(LORA, "tester/clips@small", tmp_path / "run", flags) / "checkpoint-1").exists()


def timestep(run):
    return json.loads((run / "run.json").read_text())["flags"]["conditional_frame_timestep"]


def test_clean_frames_get_sigma_for_14b_and_a_resumed_run_keeps_what_it_recorded(cache, tmp_path, hub):
    hub.serve("nvidia/Cosmos-Predict2.5-14B", MINIATURE_DIR, revision="diffusers/base/post-trained")
    model = "--pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-14B"
    assert timestep(train(LORA, cache, tmp_path / "new", model, "--max_train_steps 1")) == -1
    old = train(LORA, cache, tmp_path / "old", model, "--max_train_steps 1 --conditional_frame_timestep 0.0001")
    assert timestep(train(LORA, cache, old, model, "--max_train_steps 2 --resume_from_checkpoint latest")) == 0.0001


def test_the_first_lines_name_the_device_and_a_folders_timestep(cache, tmp_path, caplog, device):
    model = shutil.copytree(MINIATURE_DIR / "transformer", tmp_path / "model" / "transformer").parent
    train(LORA, cache, tmp_path / "run", "--max_train_steps 1 --pretrained_model_name_or_path", model)
    name = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name()
    assert str(model) in caplog.messages[0]
    assert caplog.messages[1].startswith(f"Running on {name}") and "fp32, with" in caplog.messages[1]
    assert "--conditional_frame_timestep" in caplog.text
