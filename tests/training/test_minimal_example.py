"""examples/minimal_lora.py, without the package."""

import ast
import re
import runpy
import sys

import pytest
import torch
from runs import LORA, ROOT, column, train, weights, words

from cosmos25.model.files import MINIATURE_DIR

EXAMPLE = ROOT / "examples/minimal_lora.py"


def test_it_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert "diffusers" in modules and not any("cosmos25" in module for module in modules)


def test_it_gives_the_trainers_losses_and_an_adapter_for_the_stock_pipeline(
    cache, tmp_path, monkeypatch, capsys, load_pipeline, device
):
    steps = "--max_train_steps 10"  # into a second epoch
    flags = words("--pretrained_model_name_or_path", MINIATURE_DIR, "--dataset_name", cache, steps)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *flags, "--output_dir", str(tmp_path / "minimal")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    precision, tolerance = ("bf16", 0.05) if device.type == "cuda" else ("no", 1e-4)
    run = train(
        LORA, cache, tmp_path / "run", steps, "--eval_fraction 0 --learning_rate 1e-4 --mixed_precision", precision
    )
    assert losses == pytest.approx(column(run, "loss"), rel=tolerance)
    pipeline = load_pipeline()
    pipeline.load_lora_weights(tmp_path / "minimal")
    layer = "transformer_blocks.0.attn1.to_q"
    trained = weights(run)["pytorch_lora_weights.safetensors", f"transformer.{layer}.lora_B.weight"]
    loaded = pipeline.transformer.get_submodule(layer)
    assert list(loaded.scaling.values()) == [1]
    torch.testing.assert_close(loaded.lora_B.default_0.weight, trained, rtol=0, atol=tolerance / 10)
