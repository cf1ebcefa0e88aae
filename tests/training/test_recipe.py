"""The training step against the stock pipeline and worked values."""

import math
from statistics import NormalDist

import numpy as np
import pytest
import runs
import torch
from diffusers import CosmosTransformer3DModel

import train_cosmos25_t2w_lora as trainer
from cosmos25.data.frames.video import read_clip
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.training.data.training_data import Draw


def open_data(folder, *flags):
    args, data = runs.open_data(folder, *flags)
    return args, data.caches[0]


def batch_of(cache, args, seed=0):
    sample = trainer.load_sample(cache, cache.rows[0], np.random.default_rng(seed), args)
    return torch.utils.data.default_collate([sample])


def record_calls(transformer):
    calls = []
    transformer.register_forward_hook(lambda _, __, inputs, output: calls.append((inputs, output[0])), with_kwargs=True)
    return calls


@pytest.mark.parametrize("revision", ["post-trained", "pre-trained"])
@pytest.mark.parametrize("clean_frames", [0, 1, 2])
def test_every_input_is_what_the_stock_pipeline_gives(clips, cache, load_pipeline, clean_frames, revision):
    probs = ",".join("1" if count == clean_frames else "0" for count in range(3))
    args, opened = open_data(
        cache, "--cfg_dropout 0 --conditional_frame_probs", probs, f"--revision diffusers/base/{revision}"
    )
    batch, row, pipeline = batch_of(opened, args), opened.rows[0], load_pipeline()
    pixels = read_clip(clips / row["source"], height=32, width=32, num_frames=9)
    video = pipeline.video_processor.preprocess_video(pixels / np.float32(255), 32, 32)
    with torch.no_grad():
        stock_latents = pipeline.prepare_latents(video, 1, 16, 32, 32, 9, 9, dtype=torch.float32)[1]
    torch.testing.assert_close(batch["latents"], stock_latents, rtol=1e-4, atol=1e-4)

    pipeline.scheduler.set_timesteps(1)
    batch["sigma"] = sigma = pipeline.scheduler.sigmas[:1]
    stock_calls = record_calls(pipeline.transformer)
    pipeline(
        prompt=row["caption"],
        video=video[:, :, : 4 * clean_frames - 3] if clean_frames else None,
        num_latent_conditional_frames=max(clean_frames, 1),
        latents=(1 - sigma) * stock_latents + sigma * batch["noise"],
        **({"conditional_frame_timestep": -1} if revision == "pre-trained" else {}),
        **{"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 1, "guidance_scale": 1},
    )
    (theirs, velocity), *_ = stock_calls
    transformer = CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")
    transformer.register_to_config(use_crossattn_projection=False)
    calls = record_calls(transformer)
    loss = trainer.flow_matching_loss(transformer, batch, args)

    ours = calls[0][0]
    theirs["encoder_hidden_states"] = pipeline.transformer.crossattn_proj(theirs["encoder_hidden_states"])
    theirs["timestep"] = theirs["timestep"].view(1, 1, -1, 1, 1).expand(1, 1, 3, 1, 1)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours["timestep"], theirs["timestep"], rtol=0, atol=0)
    squared = (velocity - (batch["noise"] - stock_latents))[:, :, clean_frames:] ** 2
    torch.testing.assert_close(loss[0], squared.sum() / velocity.numel(), rtol=1e-3, atol=0)


def test_a_dropped_caption_is_zeros_before_the_projection(cache, raw_text_cache, load_pipeline):
    args, raw = open_data(raw_text_cache, "--cfg_dropout 1")
    zeros, projection = batch_of(raw, args)["text"], load_pipeline().transformer.crossattn_proj
    assert zeros.shape == (1, 512, projection[0].in_features) and not zeros.any()
    args, projected = open_data(cache, "--cfg_dropout 1")
    torch.testing.assert_close(batch_of(projected, args)["text"], projection(zeros))


def test_sigma_is_logit_normal_shifted_by_five(cache):
    args, _ = open_data(cache)
    rng = np.random.default_rng(0)
    sigmas = np.array([trainer.draw_sigma(rng, args.flow_shift, args.high_sigma_prob) for _ in range(40_000)])
    assert np.median(sigmas) == pytest.approx(5 / 6, abs=0.003)
    assert (sigmas > 0.9).mean() == pytest.approx(1 - NormalDist().cdf(math.log(9 / 5)), abs=0.007)


def test_the_high_sigma_option_moves_its_share_to_the_top():
    rng = np.random.default_rng(0)
    top = np.array([trainer.draw_sigma(rng, 5, 1) for _ in range(2000)])
    assert 0.98 <= top.min() < 0.981 and 0.999 < top.max() <= 1
    mixed = np.array([trainer.draw_sigma(rng, 5, 0.05) for _ in range(40_000)])
    already_there = 1 - NormalDist().cdf(math.log(49 / 5))
    assert (mixed >= 0.98).mean() == pytest.approx(0.05 + 0.95 * already_there, abs=0.004)


def test_dropout_conditioning_and_caption_are_drawn_afresh_for_one_clip(cache):
    _, data = runs.open_data(cache, "--conditional_frame_probs 0.5,0.25,0.25")
    opened = data.caches[0]
    row = opened.rows[0] | {"text_files": [opened.rows[0]["text_files"][0], opened.rows[1]["text_files"][0]]}
    samples = data.load_batch([Draw(index, opened, row) for index in range(1000)], step=1).batch
    texts, counts = samples["text"][:, 100].unique(dim=0, return_counts=True)
    assert (counts.sort().values / 1000).tolist() == pytest.approx([0.2, 0.4, 0.4], abs=0.04)
    assert torch.equal(texts[counts.argmin()], opened.null_text)
    clean = samples["clean"].flatten(1).sum(1).bincount() / 1000
    assert clean.tolist() == pytest.approx([0.5, 0.25, 0.25], abs=0.04)
    assert len(samples["noise"].flatten(1).unique(dim=0)) == 1000
    assert samples["noise"].std().item() == pytest.approx(1, abs=0.01)


def test_a_short_clip_keeps_a_frame_to_predict(bucket_cache):
    args, opened = open_data(bucket_cache, "--conditional_frame_probs 0,0,1")
    row = next(row for row in opened.rows if row["num_frames"] == 5)
    assert trainer.load_sample(opened, row, np.random.default_rng(0), args)["clean"].flatten().tolist() == [True, False]
