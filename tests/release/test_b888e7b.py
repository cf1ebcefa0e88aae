"""What release b888e7b wrote still opens, and its runs still give their losses.

Never edit or remake the files in b888e7b/: users have their like on disk.
"""

import json
from pathlib import Path

import av
import datasets
import pytest
import torch
from frozen import COMMON_FLAGS, RUNS, run_script
from runs import column, weights
from safetensors.torch import load_file

from cosmos25.model.files import MINIATURE_DIR

FROZEN = Path(__file__).with_name("b888e7b")


def train(run, *flags):
    trainer, own_flags = RUNS[run]
    run_script(trainer, COMMON_FLAGS, own_flags, *flags)


def assert_reproduces(output, run):
    """To the rounding of another processor's sums, which Adam and its 8-bit codes enlarge in the weights."""
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(column(Path(output), key), column(FROZEN / run, key), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights(Path(output)), weights(FROZEN / run), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_new_run_gives_the_frozen_losses(run):
    train(run, "--output_dir again")
    assert_reproduces("again", run)


@pytest.mark.parametrize("run", RUNS)
def test_a_frozen_checkpoint_resumes_to_the_frozen_losses(run):
    train(run, f"--output_dir resumed --resume_from_checkpoint {run}/checkpoint-2")
    assert_reproduces("resumed", run)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["lora_8bit", "full_8bit_ema"])
def test_a_frozen_run_goes_on_in_its_own_folder(run):
    train(run, f"--output_dir {run} --resume_from_checkpoint latest --max_train_steps 6")
    train(run, "--output_dir unbroken --max_train_steps 6")
    assert column(Path(run), "loss")[:4] == column(FROZEN / run, "loss")
    torch.testing.assert_close(column(Path(run), "loss"), column(Path("unbroken"), "loss"), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights(Path(run)), weights(Path("unbroken")), rtol=0, atol=1e-4)


def test_a_frozen_run_keeps_its_split_and_a_card_that_may_have_been_edited():
    train("full", "--output_dir full --resume_from_checkpoint latest --max_train_steps 5")
    assert json.loads(Path("full/run.json").read_text())["settings"]["held_out_by"] == "video"
    assert Path("full/README.md").read_bytes() == (FROZEN / "full/README.md").read_bytes()
    assert Path("full/checkpoint-2/metrics.jsonl").exists()


def test_a_frozen_card_is_not_published_since_it_may_hold_what_is_private(hub):
    with open("lora/README.md", "a") as card:
        card.write("Nightjar")
    run_script("export", "--weights lora --push_to_hub")
    published = (hub.repos["model", "tester/lora"].folder / "README.md").read_text()
    assert "2.0% below" in published and "Nightjar" not in published


def test_the_frozen_cache_opens_as_the_docs_say():
    rows = datasets.load_dataset("cache", split="train")
    assert len(rows) == 5
    for row in rows:
        assert load_file(f"cache/{row['latent_file']}")["latents"].shape == (16, 3, 4, 4)
        assert load_file(f"cache/{row['text_files'][0]}")["text"].shape == (512, 32)


def test_preprocessing_again_keeps_the_frozen_cache_and_its_runs(capsys):
    run_script("preprocess", "--dataset_name clips --output_dir cache")
    assert "Encoded 0 clips and 0 captions" in capsys.readouterr().out
    ours, frozen = (json.loads((folder / "cache/manifest.json").read_text()) for folder in (Path(), FROZEN))
    assert frozen.items() <= ours.items()


def test_the_frozen_adapter_generates():
    flags = "--weights lora --prompt Yellow. --num_inference_steps 2 --side_by_side --output_dir videos"
    run_script("generate", flags)
    (compared,) = Path("videos").glob("*-compared.mp4")
    with av.open(compared) as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(32, 64)] * 9


def test_the_frozen_adapter_merges_at_its_trained_strength():
    run_script("export", "--weights lora --format merged --output_dir merged")
    file, layer = "transformer/diffusion_pytorch_model.safetensors", "transformer_blocks.0.attn1.to_q"
    adapter = load_file("lora/pytorch_lora_weights.safetensors")
    change = 4 / 2 * adapter[f"transformer.{layer}.lora_B.weight"] @ adapter[f"transformer.{layer}.lora_A.weight"]
    expected = load_file(MINIATURE_DIR / file)[f"{layer}.weight"] + change
    torch.testing.assert_close(load_file(f"merged/{file}")[f"{layer}.weight"], expected, rtol=0, atol=1e-6)


def test_the_frozen_average_exports_unchanged():
    flags = "--weights full_8bit_ema --use_ema --pretrained_model_name_or_path small_model"
    run_script("export", flags, "--format merged --output_dir merged")
    file = "transformer/diffusion_pytorch_model.safetensors"
    torch.testing.assert_close(load_file(f"merged/{file}"), load_file(f"full_8bit_ema/ema/{file}"), rtol=0, atol=0)
