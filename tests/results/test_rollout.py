import numpy as np
import pytest
import torch
from PIL import Image
from results.runs import PROMPT, gap, roll_out, stock_pipeline, stock_video

from cosmos25.generation.fidelity import psnr, ssim
from cosmos25.generation.rollout import Rollout, round_trip
from cosmos25.model import shapes
from cosmos25.model.actions import add_action_embedder

CLIPS = np.stack([shapes.draw_clip((235, 30, 30), "ball", way, np.random.default_rng(0)) for way in ("left", "up")])


@pytest.fixture
def pipeline(device):
    return stock_pipeline(device)


def make_rollout(pipeline, **options):
    with torch.no_grad():
        text, negative = pipeline.encode_prompt(PROMPT)
    return Rollout(
        pipeline.transformer, pipeline.vae, pipeline.scheduler, text, 9, 3, negative_text=negative, **options
    )


@pytest.mark.parametrize(("guidance", "timestep"), [(1, -1), (7, 0.0001)])
def test_each_clip_of_a_batch_is_the_stock_pipelines(pipeline, guidance, timestep):
    options = {"guidance_scale": guidance, "conditional_frame_timestep": timestep}
    videos = roll_out(make_rollout(pipeline, **options), CLIPS[:, 0], None, seed=[3, 4])
    assert np.array_equal(videos[:, 0], CLIPS[:, 0])
    for video, seed in zip(videos, (3, 4), strict=True):
        expected = stock_video(pipeline, seed=seed, image=Image.fromarray(video[0]), num_inference_steps=3, **options)
        assert gap(video[1:], expected[1:]) <= 1


def test_chunks_chain_and_each_gets_its_own_actions(pipeline):
    add_action_embedder(pipeline.transformer, 1)
    seen = []
    pipeline.transformer.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(dict(inputs)), with_kwargs=True, prepend=True
    )
    rollout = make_rollout(pipeline)
    video = roll_out(rollout, CLIPS[:1, 0], torch.arange(11.0).view(1, 11, 1))
    assert video.shape == (1, 12, 32, 32, 3)
    assert [each["actions"].flatten().tolist() for each in seen[::3]] == [list(range(8)), [8, 9, *[10] * 6]]
    roll_out(rollout, video[:, 8], torch.zeros(1, 8, 1))
    assert torch.equal(seen[3]["hidden_states"][:, :, 0], seen[6]["hidden_states"][:, :, 0])
    assert roll_out(rollout, CLIPS[:1, 0], torch.zeros(1, 0, 1)).shape == (1, 1, 32, 32, 3)


def test_the_round_trip_beats_a_still_frame(pipeline):
    videos = np.concatenate([CLIPS, CLIPS[:, -2:-5:-1]], axis=1)
    assert (psnr(round_trip(pipeline.vae, videos, 9), videos) > psnr(videos[:, :1], videos) + 3)[:, 3:].all()


def test_psnr_and_ssim_are_scikit_images():
    """The figures are from scikit-image 0.26, with gaussian_weights=True and use_sample_covariance=False."""
    y, x, colour = np.indices((24, 32, 3))
    truth = ((7 * x + 3 * y * y + 40 * colour) % 256).astype(np.uint8)
    frames = np.stack([np.roll(truth, 1, axis=1), truth // 2, truth // 32 * 32, truth])
    assert psnr(frames, truth) == pytest.approx([15.2242754, 10.7202511, 23.0052937, 100], abs=1e-6)
    assert ssim(frames, truth) == pytest.approx([0.8396262, 0.6399508, 0.9831528, 1], abs=1e-6)
