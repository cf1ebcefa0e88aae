"""What release b888e7b wrote still opens, its runs still give their losses, and its scripts still run.

Never edit or remake the files in b888e7b/: users have their like on disk.
"""

import importlib
import importlib.util
import inspect
import json
from pathlib import Path
from unittest import mock

import av
import datasets
import pytest
import torch
from frozen import COMMON_FLAGS, FULL, LORA, RUNS
from runs import column, reset_accelerate, weights, words
from safetensors.torch import load_file

FROZEN = Path(__file__).with_name("b888e7b")
BY_BOTH = pytest.mark.parametrize("version", ["today", "released"])


def load_script(name, version):
    if version == "today":
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"released_{name}", FROZEN / "scripts" / f"{name}.py")
    script = importlib.util.module_from_spec(spec)
    with mock.patch("diffusers.utils.check_min_version"):  # the copy's own floor, which is above the package's
        spec.loader.exec_module(script)
    return script


def run_script(name, version, *flags):
    script = load_script(name, version)
    reset_accelerate()
    try:
        script.main(script.parse_args(words(*flags)))
    finally:
        reset_accelerate()


def train(run, version, *flags):
    trainer, own_flags = RUNS[run]
    run_script(trainer, version, COMMON_FLAGS, own_flags, *flags)


def assert_reproduces(output, run):
    """To the rounding of another processor's sums, which Adam and its 8-bit codes enlarge in the weights."""
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(column(Path(output), key), column(FROZEN / run, key), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights(Path(output)), weights(FROZEN / run), rtol=0, atol=1e-4)


@BY_BOTH
@pytest.mark.parametrize("run", RUNS)
def test_a_new_run_gives_the_frozen_losses(run, version):
    train(run, version, "--output_dir again")
    assert_reproduces("again", run)


@BY_BOTH
@pytest.mark.parametrize("run", RUNS)
def test_a_frozen_checkpoint_resumes_to_the_frozen_losses(run, version):
    train(run, version, f"--output_dir resumed --resume_from_checkpoint {run}/checkpoint-2")
    assert_reproduces("resumed", run)


@BY_BOTH
@pytest.mark.parametrize("run", ["lora_8bit", "full_8bit_ema"])
def test_a_frozen_run_goes_on_in_its_own_folder(run, version):
    train(run, version, f"--output_dir {run} --resume_from_checkpoint latest --max_train_steps 6")
    train(run, version, "--output_dir unbroken --max_train_steps 6")
    assert column(Path(run), "loss")[:4] == column(FROZEN / run, "loss")
    torch.testing.assert_close(column(Path(run), "loss"), column(Path("unbroken"), "loss"), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights(Path(run)), weights(Path("unbroken")), rtol=0, atol=1e-4)


def test_a_frozen_run_keeps_its_split_and_a_card_that_may_have_been_edited():
    train("full", "today", "--output_dir full --resume_from_checkpoint latest --max_train_steps 5")
    assert json.loads(Path("full/run.json").read_text())["settings"]["held_out_by"] == "video"
    assert Path("full/README.md").read_bytes() == (FROZEN / "full/README.md").read_bytes()
    assert Path("full/checkpoint-2/metrics.jsonl").exists()


def test_a_released_trainers_added_flag_is_not_published():
    source = (FROZEN / "scripts/train_cosmos25_t2w_lora.py").read_text()
    exec(
        source.replace('    add("--seed"', '    add("--api_key")\n    add("--seed"').replace("check_min_version(", "("),
        script := {"__name__": __name__},
    )
    script["main"](script["parse_args"](words(COMMON_FLAGS, "--api_key SECRET --output_dir mine")))
    reset_accelerate()
    assert "SECRET" in Path("mine/run.json").read_text() and "SECRET" not in Path("mine/README.md").read_text()


def test_a_released_trainer_may_still_train_a_parameter_outside_the_transformer(caplog):
    source = (FROZEN / "scripts/train_cosmos25_t2w_lora.py").read_text().replace("check_min_version(", "(")
    source = source.replace('    options = {"lr"', '    parameters.append(GAIN)\n    options = {"lr"')
    source = source.replace("    return error.square()", "    return GAIN * error.square()")
    exec(source, script := {"__name__": __name__, "GAIN": torch.nn.Parameter(torch.ones(()))})
    script["main"](script["parse_args"](words(COMMON_FLAGS, "--output_dir mine")))
    reset_accelerate()
    assert script["GAIN"] < 1 and "would never be saved" in caplog.text


@pytest.mark.parametrize("name", [LORA, FULL])
def test_the_trainers_functions_take_the_released_arguments(name):
    released, today = (load_script(name, version) for version in ("released", "today"))
    functions = {
        key: each for key, each in vars(released).items() if getattr(each, "__module__", "") == released.__name__
    }
    assert len(functions) > 35
    for key, function in functions.items():
        was, now = (list(inspect.signature(each).parameters.values()) for each in (function, getattr(today, key)))
        assert [each.name for each in now[: len(was)]] == [each.name for each in was], key
        assert all(each.default is not each.empty for each in now[len(was) :]), key


def test_the_frozen_cache_opens_as_the_docs_say():
    rows = datasets.load_dataset("cache", split="train")
    assert len(rows) == 5
    for row in rows:
        assert load_file(f"cache/{row['latent_file']}")["latents"].shape == (16, 3, 4, 4)
        assert load_file(f"cache/{row['text_files'][0]}")["text"].shape == (512, 32)


@BY_BOTH
def test_preprocessing_again_keeps_the_frozen_cache_and_its_runs(version, capsys):
    run_script("preprocess", version, "--dataset_name clips --output_dir cache")
    assert "Encoded 0 clips and 0 captions" in capsys.readouterr().out
    ours, frozen = (json.loads((folder / "cache/manifest.json").read_text()) for folder in (Path(), FROZEN))
    assert frozen.items() <= ours.items()


@BY_BOTH
def test_the_frozen_adapter_generates(version):
    flags = "--weights lora --prompt Yellow. --num_inference_steps 2 --side_by_side --output_dir videos"
    run_script("generate", version, flags)
    (compared,) = Path("videos").glob("*-compared.mp4")
    with av.open(compared) as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(32, 64)] * 9


@BY_BOTH
def test_the_frozen_adapter_merges_at_its_trained_strength(version):
    from cosmos25.model.miniature import MINIATURE_DIR

    run_script("export", version, "--weights lora --format merged --output_dir merged")
    file, layer = "transformer/diffusion_pytorch_model.safetensors", "transformer_blocks.0.attn1.to_q"
    adapter = load_file("lora/pytorch_lora_weights.safetensors")
    change = 4 / 2 * adapter[f"transformer.{layer}.lora_B.weight"] @ adapter[f"transformer.{layer}.lora_A.weight"]
    expected = load_file(MINIATURE_DIR / file)[f"{layer}.weight"] + change
    torch.testing.assert_close(load_file(f"merged/{file}")[f"{layer}.weight"], expected, rtol=0, atol=1e-6)


@BY_BOTH
def test_the_frozen_average_exports_unchanged(version):
    flags = "--weights full_8bit_ema --use_ema --pretrained_model_name_or_path small_model"
    run_script("export", version, flags, "--format merged --output_dir merged")
    file = "transformer/diffusion_pytorch_model.safetensors"
    torch.testing.assert_close(load_file(f"merged/{file}"), load_file(f"full_8bit_ema/ema/{file}"), rtol=0, atol=0)


def test_every_released_module_imports():
    for name in (FROZEN / "modules.txt").read_text().split():
        assert importlib.import_module(name).__doc__
    assert load_script("quickstart", "released").parse_args([]).max_train_steps == 200
