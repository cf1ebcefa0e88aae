"""The tuned forward for making videos, against the stock model and the stock pipeline."""

import copy
from unittest import mock

import pytest
import torch
from diffusers import Cosmos2_5_PredictBasePipeline
from tuned.small_model import action_model, make_inputs, make_model

from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.tuned import apply_tuned_forward, forward, reusing_text, tune_for_inference
from cosmos25.tuned.block import text_heads


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_same(tuned, stock, inputs):
    torch.testing.assert_close(tuned(**inputs).sample, stock(**inputs).sample, rtol=1e-4, atol=1e-4)


def test_the_pipeline_gives_the_same_frames_and_computes_each_text_once(device):
    pipeline = Cosmos2_5_PredictBasePipeline.from_pretrained(MINIATURE_DIR, safety_checker=MiniatureChecker()).to(
        device
    )
    options = {"prompt": "A red ball moves up.", "height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 4}

    def frames():
        return pipeline(
            **options, guidance_scale=2, generator=torch.Generator().manual_seed(0), output_type="pt"
        ).frames

    expected = frames()
    assert tune_for_inference(pipeline.transformer, compile=False) is None
    with reusing_text(pipeline.transformer), mock.patch.object(forward, "text_heads", wraps=text_heads) as spy:
        torch.testing.assert_close(frames(), expected, rtol=0, atol=1 / 255)
    assert spy.call_count == 2 * len(pipeline.transformer.transformer_blocks)


def test_no_text_outlives_its_video_or_stands_in_for_another(device):
    stock = make_model(True, device).eval()
    tune_for_inference(tuned := copy.deepcopy(stock), compile=False)
    texts = [make_inputs(device, seed=seed) for seed in range(3)]
    with reusing_text(tuned), reusing_text(stock):
        for inputs in texts * 2:
            assert_same(tuned, stock, inputs)
    stock.disable_adapters(), tuned.disable_adapters()
    with reusing_text(tuned):
        assert_same(tuned, stock, texts[-1])


def test_a_hook_on_the_texts_keys_runs_at_every_step():
    tune_for_inference(model := make_model(True))
    calls, inputs = [], make_inputs()
    model.transformer_blocks[0].attn2.to_k.register_forward_hook(lambda *_: calls.append(1))
    with reusing_text(model):
        model(**inputs), model(**inputs)
    assert len(calls) == 2


def test_a_model_that_cannot_be_tuned_stays_as_it_is():
    model = make_model(False, config={"img_context_dim_in": 8})
    assert "img_context_dim_in" in tune_for_inference(model) and "forward" not in vars(model)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_rollout_follows_its_actions(device, backend):
    stock, inputs = action_model().to(device).eval(), make_inputs(device)
    apply_tuned_forward(tuned := copy.deepcopy(stock), compile=True, compile_backend=backend)
    with reusing_text(tuned):
        for _ in range(2):
            assert_same(tuned, stock, inputs | {"actions": torch.randn(2, 8, 2, device=device)})


def test_a_change_to_diffusers_arithmetic_keeps_the_stock_forward(monkeypatch):
    monkeypatch.setattr("diffusers.models.embeddings.apply_rotary_emb", lambda heads, *_, **__: heads)
    model = make_model(True).eval()
    assert "off the model's own" in tune_for_inference(model) and not hasattr(model, "tuning")
