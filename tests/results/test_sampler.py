"""The sampler is the stock pipeline's loop, and puts its clips together without a seam."""

import json
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from PIL import Image
from results.runs import PROMPT, RECORDER, decoded, gap, generate, save_world_model, stock_pipeline, stock_video
from safetensors.torch import load_file

import cosmos25
from cosmos25.convert.loading import load_weights
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.frames.video import read_clip
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.loading import Runtime
from cosmos25.generation.sampler import Sampler
from cosmos25.model import shapes
from cosmos25.model.actions import Normalizer
from cosmos25.model.distilled import DistilledScheduler
from cosmos25.model.files import EXTRA_FILE, MINIATURE_DIR
from cosmos25.storage.video_writer import write_mp4

CLIPS = np.stack([shapes.draw_clip((235, 30, 30), "ball", way, np.random.default_rng(0)) for way in ("left", "up")])
INFO = TrainingInfo(
    base_model="miniature", height=32, width=32, num_frames=9, caption=PROMPT, actions=Normalizer.from_scale([1])
)


def as_images(frames):
    return [Image.fromarray(frame) for frame in frames]


def start_from(start, folder):
    """The flags of generate.py, and the same as arguments of the stock pipeline."""
    if start == "image":
        Image.fromarray(CLIPS[0, 0]).save(folder / "start.png")
        return ["--image", folder / "start.png"], {"image": Image.fromarray(CLIPS[0, 0])}
    if start == "video":
        write_mp4(folder / "start.mp4", CLIPS[0])
        frames = read_clip(folder / "start.mp4", height=32, width=32, num_frames=9)
        return ["--video", folder / "start.mp4"], {"video": as_images(frames)}
    return [], {}


def record_passes(model):
    passes = []
    model.transformer.register_forward_pre_hook(
        lambda _, args, inputs: passes.append(dict(inputs)), with_kwargs=True, prepend=True
    )
    return passes


@pytest.mark.parametrize("start", ["text", "image", "video"])
@pytest.mark.parametrize(("guidance", "timestep"), [(1, -1), (7, 0.0001)])
def test_a_video_is_the_stock_pipelines(tmp_path, recorder, device, start, guidance, timestep):
    flags, options = start_from(start, tmp_path)
    flags += ["--guidance_scale", guidance, "--conditional_frame_timestep", timestep, "--num_inference_steps", 4]
    generate(tmp_path, "--prompt", PROMPT, "--seed", 3, "--forward", "stock", *flags, *RECORDER)
    options |= {"guidance_scale": guidance, "conditional_frame_timestep": timestep, "num_inference_steps": 4}
    expected = stock_video(stock_pipeline(device), seed=3, **options)
    assert gap(recorder.videos[0], expected) <= 1
    assert np.mean(recorder.videos[0] == expected) > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("start", ["text", "video"])
def test_a_distilled_video_is_the_stock_pipelines_with_that_scheduler(tmp_path, recorder, device, start):
    flags, options = start_from(start, tmp_path)
    generate(tmp_path, "--prompt", PROMPT, "--distilled", MINIATURE_DIR, "--num_inference_steps", 36, *flags, *RECORDER)
    pipeline = stock_pipeline(device)
    pipeline.scheduler = DistilledScheduler()
    assert gap(recorder.videos[0], stock_video(pipeline, guidance_scale=1, num_inference_steps=4, **options)) <= 1
    listed = json.loads((tmp_path / "videos.jsonl").read_text())
    assert (listed["num_inference_steps"], listed["guidance_scale"]) == (4, 1)


def test_each_chunk_of_a_long_video_is_the_stock_pipelines_continuation(tmp_path, recorder, device):
    generate(tmp_path, "--prompt", PROMPT, "--total_frames", 17, "--seed", 5, *RECORDER)
    first, second, third = recorder.videos
    pipeline = stock_pipeline(device)
    assert gap(first, stock_video(pipeline, seed=5)) <= 1
    assert gap(second, stock_video(pipeline, seed=6, video=as_images(first))) <= 1
    assert gap(third, stock_video(pipeline, seed=7, video=as_images(second))) <= 1


def test_a_long_video_continues_from_its_own_frames_whatever_the_checker_does_to_them(tmp_path, recorder, monkeypatch):
    def black_out_in_place(self, frames):
        self.videos.append(frames.copy())
        frames[:] = 0
        return frames

    generate(tmp_path, "--prompt", PROMPT, "--total_frames", 13, *RECORDER)
    monkeypatch.setattr(recorder, "check_video_safety", black_out_in_place)
    generate(tmp_path, "--prompt", PROMPT, "--total_frames", 13, *RECORDER)
    assert np.array_equal(recorder.videos[:2], recorder.videos[2:])
    assert gap(decoded(next(tmp_path.glob("0002-*.mp4"))), 0) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("total", [6, 9, 10, 13, 30])
@pytest.mark.parametrize("keep_original", [False, True])
def test_no_frame_of_a_long_video_is_repeated_lost_or_kept(tmp_path, monkeypatch, total, keep_original):
    """Frame i has the level 2 * i. In place of the models, each clip counts on from its first frame."""

    def numbered(start, count):
        return (2 * np.arange(start, start + count)).astype(np.uint8).repeat(16 * 16 * 3).reshape(-1, 16, 16, 3)

    def encode(self, videos):
        return torch.full((1, 16, 2, 2, 2), videos[0, 0].mean() / 2)

    def decode(self, latents):
        assert sum(clip() is not None for clip in clips) <= 1
        clip = numbered(round(latents[0, 0, 0, 0, 0].item()), 4 * latents.shape[2] - 3)[None].copy()
        clips.append(weakref.ref(clip))
        return clip

    clips = []
    written = []
    monkeypatch.setattr(
        "cosmos25.generation.video_folder.write_mp4", lambda path, frames, fps: written.extend(map(np.mean, frames))
    )
    monkeypatch.setattr(Autoencoder, "encode", encode)
    monkeypatch.setattr(Autoencoder, "decode", decode)
    monkeypatch.setattr(Sampler, "_denoise", lambda self, noise, context_latents, *_: context_latents)
    write_mp4(tmp_path / "a.mp4", numbered(0, 70))
    flags = ["--video", tmp_path / "a.mp4", "--height", 16, "--width", 16, "--total_frames", total]
    generate(tmp_path, "--prompt", "a", "--forward", "stock", *flags, *["--keep_original"] * keep_original)
    assert np.divide(written, 2) == pytest.approx(range(0 if keep_original else 65, 65 + total), abs=0.75)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A world model whose actions have no effect yet, so that it is the base model."""
    folder = tmp_path_factory.mktemp("untrained")
    save_world_model(folder, INFO, spread=0)
    assert not load_file(folder / EXTRA_FILE)["action_embedder_B_D.fc2.weight"].any()
    return folder


def with_info(weights, folder, **changes):
    shutil.copytree(weights, folder / "weights")
    replace(INFO, **changes).write(folder / "weights")
    return cosmos25.WorldModel.from_pretrained(folder / "weights", mixed_precision="no")


@pytest.mark.slow
@pytest.mark.parametrize(("guidance", "timestep"), [(1, -1), (7, 0.0001)])
def test_each_video_of_a_batch_is_the_stock_pipelines(untrained, tmp_path, device, guidance, timestep):
    model = with_info(untrained, tmp_path, conditional_frame_timestep=timestep)
    options = {"guidance_scale": guidance, "num_inference_steps": 3}
    videos = model.rollout(CLIPS[:, 0], np.zeros((2, 8, 1)), seed=[3, 4], sampler="stock", **options)
    assert np.array_equal(videos[:, 0], CLIPS[:, 0])
    options["conditional_frame_timestep"] = timestep
    for video, seed in zip(videos, (3, 4), strict=True):
        expected = stock_video(stock_pipeline(device), seed=seed, image=Image.fromarray(video[0]), **options)
        assert gap(video[1:], expected[1:]) <= 1


def test_chunks_chain_and_each_gets_its_own_actions(untrained, tmp_path):
    model = with_info(untrained, tmp_path)
    passes = record_passes(model)
    video = model.rollout(CLIPS[0, 0], np.arange(11.0)[:, None], num_inference_steps=1)
    assert video.shape == (12, 32, 32, 3)
    assert [each["actions"].flatten().tolist() for each in passes] == [list(range(8)), [8, 9, *[10] * 6]]
    model.rollout(video[8], np.zeros((8, 1)), num_inference_steps=1)
    assert torch.equal(passes[1]["hidden_states"][:, :, 0], passes[2]["hidden_states"][:, :, 0])
    assert model.rollout(CLIPS[0, 0], np.zeros((0, 1))).shape == (1, 32, 32, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flow_shift", "sigmas"),
    [
        (None, [1]),
        (None, [1, 15 / 16, 5 / 6, 5 / 8]),
        (1.0, [1, 3 / 4, 1 / 2, 1 / 4]),
        (10.0, [1, 30 / 31, 10 / 11, 10 / 13]),
    ],
)
def test_euler_takes_even_steps_in_trainings_own_time(untrained, tmp_path, flow_shift, sigmas):
    model = with_info(untrained, tmp_path, flow_shift=flow_shift)
    passes = record_passes(model)
    model.rollout(CLIPS[0, 0], np.zeros((8, 1)), sampler="euler", num_inference_steps=len(sigmas))
    assert [each["timestep"].flatten()[-1].item() for each in passes] == pytest.approx(sigmas)


def test_an_offloaded_world_model_takes_turns_with_its_vae(untrained, device, monkeypatch):
    """On a CPU, its device is "cpu:0" and the host is "cpu", which only the calls to `to` tell apart."""
    device = torch.device(device.type, 0)
    runtime = Runtime(device, "no", offload="model", forward="stock")
    model = cosmos25.WorldModel(load_weights(str(untrained)), runtime)
    expected = cosmos25.WorldModel.from_pretrained(untrained, mixed_precision="no")
    expected = expected.rollout(CLIPS[0, 0], np.zeros((12, 1)), num_inference_steps=1)
    model.prepare([PROMPT])
    on_device, work = set(), []

    def watch(name, module, parts):
        def move(target, to=module.to):
            on_device.add(name) if target == device else on_device.discard(name)
            return to(target)

        monkeypatch.setattr(module, "to", move)
        for part in parts:
            part.register_forward_pre_hook(lambda *_: work.append((name, set(on_device))))

    watch("vae", model.vae, [model.vae.encoder, model.vae.decoder])
    watch("transformer", model.transformer, model.transformer.transformer_blocks)
    assert gap(model.rollout(CLIPS[0, 0], np.zeros((12, 1)), num_inference_steps=1), expected) <= 2
    assert {name for name, _ in work} == {"vae", "transformer"}
    assert all(present == {name} for name, present in work) and not on_device


@pytest.mark.parametrize(("offload", "is_by_block"), [("model", False), ("blocks", True)])
def test_generate_offloads_a_world_model_as_asked(untrained, tmp_path, monkeypatch, offload, is_by_block):
    calls = []
    monkeypatch.setattr(CosmosTransformer3DModel, "enable_group_offload", lambda *_, **__: calls.append(True))
    flags, _ = start_from("image", tmp_path)
    np.save(tmp_path / "plan.npy", np.zeros((2, 1)))
    flags += ["--actions", tmp_path / "plan.npy", "--offload", offload, "--device", "cpu"]
    generate(tmp_path, "--weights", untrained, *flags)
    assert bool(calls) == is_by_block


def test_the_round_trip_beats_a_still_frame(device):
    autoencoder = Autoencoder(AutoencoderKLWan.from_pretrained(MINIATURE_DIR / "vae").to(device), device)
    for clip in CLIPS:
        video = np.concatenate([clip, clip[-2:-5:-1]])
        errors = [np.square(guess - video.astype(float)) for guess in (autoencoder.round_trip(video, 9), video[0])]
        of_round_trip, of_still_frame = np.mean(errors, axis=(2, 3, 4))[:, 3:]
        assert (of_round_trip < of_still_frame / 2).all()
