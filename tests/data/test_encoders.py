"""The cache holds what the stock pipeline computes for the same clip and caption."""

import gc
import json
import shutil
import weakref
from unittest import mock

import av
import datasets
import numpy as np
import pytest
import torch
from diffusers import Cosmos2_5_PredictBasePipeline
from safetensors.torch import load_file
from transformers.integrations import is_fsdp_enabled

import preprocess
from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model import encoders
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.shapes import write_clips


@pytest.fixture(scope="module")
def pipeline(device):
    return Cosmos2_5_PredictBasePipeline.from_pretrained(MINIATURE_DIR, safety_checker=MiniatureChecker()).to(device)


@pytest.mark.parametrize("raw", [False, True])
@torch.no_grad()
def test_the_cache_equals_the_stock_pipeline(tmp_path, pipeline, device, raw):
    write_clips(tmp_path / "clips", 3, seed=0)
    (tmp_path / "clips/00001.txt").write_text("Ünïcode, and far too long. " * 200, encoding="utf-8")
    (tmp_path / "clips/00002.txt").write_text("")
    flags = ["--dataset_name", str(tmp_path / "clips"), "--output_dir", str(tmp_path / "cache")]
    preprocess.main(preprocess.parse_args(flags + ["--buckets", "9x32x32"] + ["--raw_text"] * raw))

    rows = datasets.load_dataset(str(tmp_path / "cache"), split="train")
    assert len(rows) == 3
    tolerance = {"rtol": 1e-4, "atol": 1e-4 if device.type == "cpu" else 1e-2}  # CUDA convolves in TF32.
    for row in rows:
        with av.open(tmp_path / "clips" / row["source"]) as container:
            # Without a range, PyAV below 17 takes BT.709 for BT.601.
            frames = [frame.to_image(dst_color_range="JPEG") for frame in container.decode(video=0)]
        video = pipeline.video_processor.preprocess_video(frames, 32, 32).to(device)
        shape = {"height": 32, "width": 32, "num_frames_in": 9, "num_frames_out": 9}
        _, latents, *_ = pipeline.prepare_latents(video, 1, **shape, dtype=torch.float32, device=device)
        cached = load_file(tmp_path / "cache" / row["latent_file"])["latents"]
        torch.testing.assert_close(cached, latents[0].cpu(), **tolerance)

        text, _ = pipeline.encode_prompt(row["caption"], do_classifier_free_guidance=False, device=device)
        text = text if raw else pipeline.transformer.crossattn_proj(text)
        cached = load_file(tmp_path / "cache" / row["text_files"][0])["text"]
        torch.testing.assert_close(cached, text[0].cpu(), rtol=0, atol=0)


def test_streamed_layers_give_the_same_features(device, monkeypatch):
    prompts = ["A red ball moves up.", ""]
    whole = list(encoders.encode_prompts(MINIATURE_DIR, prompts, device))
    monkeypatch.setattr(encoders, "free_memory", lambda device: 0)
    monkeypatch.setattr(encoders, "cpu_offload", offload := mock.Mock(wraps=encoders.cpu_offload))
    torch.testing.assert_close(list(encoders.encode_prompts(MINIATURE_DIR, prompts, device)), whole, rtol=0, atol=0)
    assert offload.called


def test_a_cache_keeps_the_precision_of_its_vae(tmp_path):
    write_clips(tmp_path / "clips", 1, seed=0)
    flags = ["--dataset_name", str(tmp_path / "clips"), "--output_dir", str(tmp_path / "cache"), "--buckets", "9x32x32"]
    for typed, files in [(["--vae_dtype", "bf16"], 1), ([], 1), (["--vae_dtype", "fp32"], 2)]:
        preprocess.main(preprocess.parse_args(flags + typed))
        assert len(list(tmp_path.glob("cache/latents/*/*"))) == files


def test_truncation_is_reported_from_the_first_token_lost(pipeline):
    def token_count(prompt):
        turns = {"system": encoders.SYSTEM_PROMPT, "user": prompt}
        chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns.items()]
        return len(pipeline.tokenizer.apply_chat_template(chat, return_dict=False))

    prompts = ["7" * length for length in range(300, 520)]
    expected = {prompt for prompt in prompts if token_count(prompt) > 512}
    assert 0 < len(expected) < len(prompts)
    assert encoders.truncated_prompts(MINIATURE_DIR, prompts) == expected


def test_only_the_language_model_is_held_and_then_freed(device):
    def alive():
        gc.collect()
        names = [type(thing).__name__ for thing in gc.get_objects()]
        return np.array(
            [names.count(f"Qwen2_5_{name}") for name in ("VLTextModel", "VisionTransformerPretrainedModel")]
        )

    before = alive()
    features = encoders.encode_prompts(MINIATURE_DIR, ["a", "b"], device)
    assert next(features).device.type == "cpu"
    assert (alive() - before).tolist() == [1, 0]
    assert len(list(features)) == 1
    assert (alive() - before).tolist() == [0, 0]


def test_a_launch_for_fsdp_does_not_empty_the_text_encoder(monkeypatch, device):
    (expected,) = encoders.encode_prompts(MINIATURE_DIR, ["a"], device)
    load, told_of_fsdp = encoders.Qwen2_5_VLForConditionalGeneration.from_pretrained, []

    def watch(*args, **kwargs):
        told_of_fsdp.append(is_fsdp_enabled())  # Older versions then skip the weights on this rank.
        return load(*args, **kwargs)

    monkeypatch.setattr(encoders.Qwen2_5_VLForConditionalGeneration, "from_pretrained", watch)
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        (found,) = encoders.encode_prompts(MINIATURE_DIR, ["a"], device)
        assert is_fsdp_enabled()
    finally:
        torch.distributed.destroy_process_group()
    assert told_of_fsdp == [False]
    assert torch.equal(found, expected)


def test_the_vae_is_gone_before_the_text_encoder_loads(tmp_path, monkeypatch):
    vaes, alive_at_text = [], []
    load_vae, encode_prompts = encoders.load_vae, encoders.encode_prompts

    def watch_vae(*args, **kwargs):
        vaes.append(weakref.ref(vae := load_vae(*args, **kwargs)))
        return vae

    def watch_prompts(*args, **kwargs):
        alive_at_text.extend(vae() for vae in vaes)
        return encode_prompts(*args, **kwargs)

    monkeypatch.setattr(encoders, "load_vae", watch_vae)
    monkeypatch.setattr(encoders, "encode_prompts", watch_prompts)
    write_clips(tmp_path, 1, seed=0)
    preprocess.main(
        preprocess.parse_args(
            ["--dataset_name", str(tmp_path), "--output_dir", str(tmp_path / "cache"), "--buckets", "9x32x32"]
        )
    )
    assert alive_at_text == [None]


def test_a_tokenizer_from_a_processor_and_without_a_pad_token(tmp_path):
    folder = shutil.copytree(MINIATURE_DIR / "tokenizer", tmp_path / "tokenizer")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": None}))
    tokenizer = encoders.load_tokenizer(tmp_path)
    assert (tokenizer.chat_template, tokenizer.pad_token) == (template, config["eos_token"])
