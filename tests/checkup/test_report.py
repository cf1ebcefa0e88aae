"""`make check-gpu`, on the CPU at its small size."""

import os
import sys
from pathlib import Path

import pytest
import torch
from runs import command, reset_accelerate

from cosmos25 import InputError
from cosmos25.checkup import machine, runs, steps
from cosmos25.checkup.report import PARTS, REPORT, Part, check
from cosmos25.tuned import disagreement

PRETEND = """
import os, time
def passes(scratch):
    yield f"All is well in {scratch}."
def crashes(scratch):
    yield "So far so good."
    print("CUDA error: an illegal memory access", flush=True)
    os.abort()
def hangs(scratch):
    time.sleep(60)
    yield "Too late."
def lacks(scratch):
    import no_such_library
    yield "Found."
"""


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    (tmp_path / "pretend.py").write_text(PRETEND)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}")
    return lambda name, share=1000: Part(name, f"pretend:{name}", share)


@pytest.mark.slow
def test_a_part_that_crashes_hangs_or_lacks_a_library_does_not_stop_the_rest(pretend, tmp_path):
    parts = [pretend("crashes"), pretend("hangs", share=5), pretend("lacks"), pretend("passes")]
    with pytest.raises(InputError, match="did not pass: crashes; hangs\\."):
        check(parts, tmp_path / "out", seconds=200)
    report = (tmp_path / "out" / REPORT).read_text()
    for row in ("crashes | FAILED", "hangs | timed out", "lacks | skipped", "passes | passed"):
        assert f"| {row} |" in report
    for text in ("So far so good.", "    CUDA error: an illegal", "needs `no_such_library`", "All is well in SCRATCH."):
        assert text in report


@pytest.mark.slow
def test_only_its_own_report_is_replaced(pretend, tmp_path):
    for _ in range(2):
        check([pretend("passes")], tmp_path / "ours", seconds=60)
    (tmp_path / REPORT).write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        check([pretend("passes")], tmp_path, seconds=60)
    assert (tmp_path / REPORT).read_text() == "mine"


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (machine.describe, f"torch {torch.__version__.partition('+')[0]}"),
        (steps.agreement, "Full"),
        (steps.speed, "1.00x"),
    ],
    ids=["machine", "agreement", "speed"],
)
def test_a_quick_part_passes(tmp_path, part, text):
    assert text in "\n".join(part(tmp_path))


def test_a_wrong_tuned_forward_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr("cosmos25.tuned.pointwise.gelu", torch.relu)
    with pytest.raises(InputError, match="--forward stock"):
        list(steps.agreement(tmp_path))


def test_tf32_is_off_for_both_comparisons_and_on_again_afterwards(tmp_path, monkeypatch):
    """A CPU has no TF32, so it is stood in for by an error of the same size in the tuned forward."""

    def gelu(hidden):
        return torch.nn.functional.gelu(hidden) * (1 if torch.get_float32_matmul_precision() == "highest" else 1.02)

    monkeypatch.setattr("cosmos25.tuned.pointwise.gelu", gelu)
    torch.set_float32_matmul_precision("high")
    try:
        assert "every gradient" in "".join(steps.agreement(tmp_path))
        assert disagreement(steps.build_model("narrow", machine.DEVICE, blocks=1), machine.DEVICE) is None
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_a_resume_that_forgets_the_optimiser_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check"])
    monkeypatch.setattr(torch.optim.AdamW, "load_state_dict", lambda optimizer, _: optimizer.state.clear())
    reset_accelerate()
    with pytest.raises(InputError, match="differs from the unbroken"):
        list(runs.resume(tmp_path))
    reset_accelerate()


@pytest.mark.slow
def test_every_part_passes(tmp_path):
    command([sys.executable, "-m", "cosmos25.checkup", "--minutes", 30, "--output_dir", tmp_path])
    report = (tmp_path / REPORT).read_text()
    lacks_two_gpus = torch.cuda.device_count() < 2
    assert ("memory under DDP | skipped" in report) == lacks_two_gpus
    assert report.count("| passed |") == len(PARTS) - lacks_two_gpus
    assert ("No GPU was checked" in report) != torch.cuda.is_available()


@pytest.mark.slow
def test_with_only_torch_and_hugging_faces_libraries_it_names_what_it_skips(tmp_path):
    absent = ["av", "bitsandbytes", "chardet", "tensorboard", "torchao", "wandb"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    launch = [sys.executable, "-m", "cosmos25.checkup", "--minutes", 30, "--output_dir", tmp_path / "out"]
    command(launch, "--parts machine training speed", environment={"PYTHONPATH": str(tmp_path)})
    report = (tmp_path / "out" / REPORT).read_text()
    assert report.count("| passed |") == 2 and "training | skipped" in report and "needs `av`" in report
