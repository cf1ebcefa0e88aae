"""What the scripts say and do about the device, with PyTorch's answers about the GPU stood in for."""

import json
from types import SimpleNamespace

import pytest
import torch

from cosmos25 import InputError
from cosmos25.cli.device import check_device, choose_precision, describe_device, device_name
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.released_configs import released_config

CPU, GPU, REAL = torch.device("cpu"), torch.device("cuda"), "nvidia/Cosmos-Predict2.5-2B"


@pytest.fixture(autouse=True)
def a_gpu_that_torch_cannot_use(monkeypatch, tmp_path):
    (card := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    (card / "modalias").write_text("pci:v000010DEd00002684sv00001043sd000088E2bc03sc00i00\n")
    monkeypatch.setattr("cosmos25.cli.device.PCI_DEVICES", card.parent)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def pretend_gpu(monkeypatch, name, major, minor):
    gpu = SimpleNamespace(name=name, major=major, minor=minor, total_memory=16 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)


@pytest.mark.parametrize(
    ("is_built", "driver", "visible", "cause"),
    [
        (False, "nvidia-smi", None, "CPU-only build"),
        (True, None, None, "no NVIDIA driver"),
        (True, "nvidia-smi", None, "the driver is older"),
        (True, "nvidia-smi", "7", "CUDA_VISIBLE_DEVICES=7 names no GPU"),
    ],
)
def test_a_real_model_on_the_cpu_stops_with_the_cause(monkeypatch, is_built, driver, visible, cause):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr("shutil.which", lambda _: driver)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match=f"would run on the CPU.*{cause}.*To use the CPU"):
        check_device(CPU, REAL)


@pytest.mark.parametrize(("smi_status", "has_gpu"), [(None, False), (6, False), (9, False), (0, True), (18, True)])
def test_a_real_model_runs_with_a_warning_where_there_is_no_gpu(monkeypatch, tmp_path, caplog, smi_status, has_gpu):
    (tmp_path / "pci/0000:01:00.0/modalias").write_text("pci:v00008086d000046A6sv00001028sd00000B19bc03sc00i00\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    if smi_status is not None:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {smi_status}")
        (tmp_path / "nvidia-smi").chmod(0o755)
    if has_gpu:
        with pytest.raises(InputError, match="would run on the CPU"):
            check_device(CPU, REAL)
    else:
        check_device(CPU, REAL)
        assert "WARNING: this machine has no NVIDIA GPU" in caplog.text


def test_a_folder_is_judged_by_its_width(tmp_path):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/config.json").write_text(json.dumps(released_config("2B") | {"attention_head_dim": 128}))
    with pytest.raises(InputError, match="would run on the CPU"):
        check_device(CPU, str(tmp_path))
    for tiny in ("miniature", str(MINIATURE_DIR)):
        assert check_device(CPU, tiny) is None


@pytest.mark.parametrize(("variable", "value"), [("CUDA_VISIBLE_DEVICES", ""), ("ACCELERATE_USE_CPU", "true")])
def test_the_cpu_is_allowed_when_asked_for(monkeypatch, variable, value):
    assert check_device(CPU, REAL, asked_for_cpu=True) is None
    assert check_device(GPU, REAL) is None
    monkeypatch.setenv(variable, value)
    assert check_device(CPU, REAL) is None


def test_a_gpu_without_bf16_kernels_gets_fp32_or_a_refusal(monkeypatch):
    pretend_gpu(monkeypatch, "Tesla T4", 7, 5)
    assert [choose_precision(GPU, asked) for asked in (None, "no")] == ["no", "no"]
    with pytest.raises(InputError, match=r"Tesla T4 \(sm_75\).*--mixed_precision no"):
        choose_precision(GPU, "bf16")
    assert device_name(GPU) == "Tesla T4 (16 GiB, sm_75)"


def test_other_devices_get_what_was_asked_for(monkeypatch):
    pretend_gpu(monkeypatch, "A100", 8, 0)
    assert [choose_precision(GPU, asked) for asked in (None, "no", "bf16")] == ["bf16", "no", "bf16"]
    assert [choose_precision(CPU, asked) for asked in (None, "no", "bf16")] == ["no", "no", "bf16"]
    with pytest.raises(InputError, match="fp16 lacks"):
        choose_precision(GPU, "fp16")


def test_the_kernel_that_is_named_is_the_one_pytorch_picks():
    assert describe_device(CPU, "no") == "Running on the CPU in fp32, with flash attention"
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "in bf16, with unfused attention" in describe_device(CPU, "bf16")
