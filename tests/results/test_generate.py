import json
import math
import re
import resource
import shutil
import subprocess

import av
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from PIL import Image
from results.runs import (
    LORA,
    PROMPT,
    RECORDER,
    decoded,
    export,
    gap,
    generate,
    stock_pipeline,
    stock_video,
    warnings_in,
    write_picture,
)
from transformers import Qwen2_5_VLForConditionalGeneration

import quickstart
import quickstart_robot
from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Base
from cosmos25.data.frames.video import read_clip
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model import encoders
from cosmos25.model.distilled import DISTILLED_FILE
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.storage.outputs import MARKS
from cosmos25.storage.video_writer import write_mp4


def test_an_adapter_at_a_scale_beside_its_base(lora_run, tmp_path, recorder, device):
    generate(tmp_path, "--weights", lora_run, "--lora_scale", 0.5, "--prompt", PROMPT, "--side_by_side", *RECORDER)
    pipeline = stock_pipeline(device, lora_run)
    at_full_strength = stock_video(pipeline)
    pipeline.set_adapters("ours", 0.5)
    tuned, base = recorder.videos
    assert gap(tuned, stock_video(pipeline)) <= 1 < gap(tuned, at_full_strength)
    assert gap(base, stock_video(stock_pipeline(device))) <= 1
    with av.open(tmp_path / "0001-a-yellow-ball-moves-left-seed0-compared.mp4") as container:
        stream = container.streams.video[0]
        found = stream.codec_context.name, stream.format.name, stream.average_rate, stream.width, stream.frames
    assert found == ("h264", "yuv420p", 16, 64, 9)


@pytest.mark.slow
@pytest.mark.parametrize("ema", [False, True])
def test_a_full_fine_tune_from_a_picture(full_run, tmp_path, recorder, device, ema):
    picture = write_picture(tmp_path / "start.png")
    flags = ["--weights", full_run if ema else full_run / "transformer", "--image", tmp_path / "start.png"]
    generate(tmp_path, *flags, "--prompt", PROMPT, *RECORDER)
    transformer = CosmosTransformer3DModel.from_pretrained(full_run / ("ema/transformer" if ema else "transformer"))
    assert gap(recorder.videos[0], stock_video(stock_pipeline(device, transformer=transformer), image=picture)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["model", "blocks"])
def test_offloading_an_adapter_that_goes_on_from_a_video(lora_run, yellow_cache, tmp_path, recorder, device, offload):
    clip = yellow_cache.parent / "clips" / "00001.mp4"
    flags = ["--weights", lora_run, "--video", clip, "--offload", offload, "--negative_prompt", "blur"]
    generate(tmp_path, *flags, "--prompt", PROMPT, *RECORDER)
    frames = [Image.fromarray(frame) for frame in read_clip(clip, height=32, width=32, num_frames=9)]
    expected = stock_video(stock_pipeline(device, lora_run), video=frames, negative_prompt="blur")
    assert gap(recorder.videos[0], expected) <= 1


@pytest.mark.slow
def test_several_prompts_and_seeds_overwrite_nothing(tmp_path, recorder, device, monkeypatch):
    monkeypatch.setattr("cosmos25.generation.video.PROMPTS_AT_A_TIME", 1)
    generate(tmp_path, "--prompt", "../a", "b", "--seed", 3, 4, "--num_frames", 1, *RECORDER)
    generate(tmp_path, "--prompt", "../a", "--seed", 3, "--num_frames", 1, "--mixed_precision", "bf16")
    index = [json.loads(line) for line in (tmp_path / "videos.jsonl").read_text().splitlines()]
    assert [(line["prompt"], line["seed"]) for line in index] == [
        ("../a", 3),
        ("../a", 4),
        ("b", 3),
        ("b", 4),
        ("../a", 3),
    ]
    assert [line["file"] for line in index] == sorted(path.name for path in tmp_path.glob("*.mp4"))
    assert gap(recorder.videos[3], stock_video(stock_pipeline(device), "b", seed=4, num_frames=1)) <= 1


def test_a_card_too_small_for_the_text_encoder_and_a_whole_decode(tmp_path, recorder, device, monkeypatch, caplog):
    expected = stock_video(stock_pipeline(device))
    decode = AutoencoderKLWan._decode

    def decode_only_in_tiles(vae, latents):
        if not vae.use_tiling:
            raise torch.OutOfMemoryError
        return decode(vae, latents)

    monkeypatch.setattr(encoders, "free_memory", lambda device: 0)
    monkeypatch.setattr(AutoencoderKLWan, "_decode", decode_only_in_tiles)
    generate(tmp_path, "--prompt", PROMPT, *RECORDER)
    assert gap(recorder.videos[0], expected) <= 1
    (on_the_vae,) = warnings_in(caplog)
    assert "--vae_tiling" in on_the_vae


def test_the_video_saved_is_the_one_that_the_checker_returns(tmp_path, recorder, monkeypatch):
    answers = iter([None, np.full((9, 32, 32, 3), 77, np.uint8)])
    monkeypatch.setattr(recorder, "check_video_safety", lambda self, frames: next(answers))
    with pytest.raises(InputError, match=r"\b1\b"):
        generate(tmp_path, "--prompt", "a", "b", *RECORDER)
    (saved,) = tmp_path.glob("*.mp4")
    assert saved.name == "0002-b-seed0.mp4" and gap(decoded(saved), 77) <= 3


def test_a_hub_id_brings_its_base(lora_run, tmp_path, hub, recorder, device):
    repo = shutil.copytree(lora_run, tmp_path / "repo")
    (repo / "run.json").unlink()
    TrainingInfo("lab/base", "v2", conditional_frame_timestep=-1.0).write(repo)
    hub.serve("lab/base", MINIATURE_DIR, revision="v2")
    hub.serve("lab/adapter", repo)
    picture = write_picture(tmp_path / "start.png")
    generate(tmp_path, "--weights", "lab/adapter", "--prompt", PROMPT, "--image", tmp_path / "start.png", *RECORDER)
    expected = stock_video(stock_pipeline(device, lora_run), image=picture, conditional_frame_timestep=-1)
    assert gap(recorder.videos[0], expected) <= 1
    assert "optimizer" not in str(hub.downloads) and "vae" in str(hub.downloads)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--height", 40], "height.*32.*48"),
        (["--image", "absent.png"], "absent.png"),
        (["--image", "a.png", "--video", "a.mp4"], "--video.*--image"),
        (["--video", "a.mp4", "--num_frames", 5], "a.mp4.*num_frames"),
        (["--weights", "./absent"], "./absent"),
        (["--weights", ""], "''"),
        (["--weights", "lab/absent"], "lab/absent"),
        (["--side_by_side"], "--side_by_side.*--weights"),
        (["--use_ema"], "--use_ema.*--weights"),
        (["--lora_scale", 2], "--lora_scale.*--weights"),
        (["--lora_scale", "nan"], "--lora_scale"),
        (["--lora_alpha", 0], "--lora_alpha"),
        (["--seed", -1], "--seed"),
        (["--seed", 2**64], "--seed"),
        (["--conditional_frame_timestep", "nan"], "--conditional_frame_timestep"),
        (["--num_inference_steps", 10**12], "--num_inference_steps"),
        (["--guidance_scale", -1], "--guidance_scale"),
        (["--total_frames", 0], "--total_frames"),
        (["--total_frames", 20, "--num_frames", 5], "num_frames.*9"),
        (["--fps", "nan"], "--fps"),
        (["--keep_original"], "--keep_original.*--video"),
        (["--distilled", MINIATURE_DIR, "--guidance_scale", 3], "--guidance_scale"),
        (["--weights", "a", "--weights", "b", "--lora_scale", 0.5], "--lora_scale.*--weights"),
        (["--wieghts", "a"], "--weights"),
        (["--device", "gpu"], "--device"),
        (["--prompt", "A forbidden ball", *RECORDER], "A forbidden ball"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(tmp_path, hub, monkeypatch, flags, message):
    monkeypatch.setattr(Qwen2_5_VLForConditionalGeneration, "from_pretrained", None)
    with pytest.raises(InputError, match=message):
        generate(tmp_path / "out", "--prompt", PROMPT, *flags)
    assert not (tmp_path / "out").exists()


def test_a_run_that_starts_before_another_has_saved_takes_other_names(tmp_path, recorder, monkeypatch):
    def start_another(self, frames):
        generate(tmp_path, "--prompt", "a", "--num_frames", 1)
        return frames

    monkeypatch.setattr(recorder, "check_video_safety", start_another)
    generate(tmp_path, "--prompt", "a", "--num_frames", 5, *RECORDER)
    assert [len(decoded(path)) for path in sorted(tmp_path.glob("*.mp4"))] == [5, 1]


def test_a_datasets_own_list_of_videos_is_left_alone(tmp_path):
    (tmp_path / "videos.jsonl").write_text('{"video": "a.mp4"}\n')
    with pytest.raises(InputError, match="videos.jsonl"):
        generate(tmp_path, "--prompt", PROMPT)
    assert [path.name for path in tmp_path.iterdir()] == ["videos.jsonl"]


def test_a_video_that_cannot_be_written_is_named_and_leaves_no_piece(tmp_path, monkeypatch, capsys):
    def write_to_a_small_disk(*args):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        try:
            write_mp4(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr("cosmos25.generation.video_folder.write_mp4", write_to_a_small_disk)
    with pytest.raises(InputError, match=r"seed0\.mp4.*too large"):
        generate(tmp_path, "--prompt", PROMPT)
    assert [path.name for path in tmp_path.iterdir()] == [MARKS] and "Traceback" not in capsys.readouterr().err


def test_a_real_model_runs_on_the_cpu_only_when_asked(tmp_path, hub, monkeypatch):
    hub.serve("nvidia/Cosmos-Predict2.5-2B", MINIATURE_DIR, revision="diffusers/base/post-trained")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    flags = ["--pretrained_model_name_or_path", "nvidia/Cosmos-Predict2.5-2B", "--prompt", "forbidden", *RECORDER]
    monkeypatch.setattr("cosmos25.cli.device.has_nvidia_gpu", lambda: True)
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        generate(tmp_path, *flags)
    with pytest.raises(InputError, match="forbidden"):
        generate(tmp_path, *flags, "--device", "cpu")


def test_14b_gets_sigma_for_clean_frames_unless_its_run_recorded_otherwise(hub):
    hub.serve("nvidia/Cosmos-Predict2.5-14B", MINIATURE_DIR, revision="diffusers/base/post-trained")
    assert Base("nvidia/Cosmos-Predict2.5-14B").timestep_of_clean_frames() == -1
    assert Base("nvidia/Cosmos-Predict2.5-14B", None, 0.0001).timestep_of_clean_frames() == 0.0001


@pytest.mark.parametrize("script", [quickstart, quickstart_robot])
def test_a_quickstart_removes_only_its_own_work(tmp_path, monkeypatch, script):
    def stop(*_, **__):
        raise InterruptedError

    def start(folder):
        script.main(script.parse_args(["--output_dir", str(folder)]))

    monkeypatch.setattr(subprocess, "run", stop)
    monkeypatch.setattr(quickstart, "NUM_CLIPS", 1)
    monkeypatch.setattr(quickstart_robot, "TRAINING_EPISODES", 1)
    for _ in range(2):
        with pytest.raises(InterruptedError):
            start(tmp_path / "ours")
        assert not (tmp_path / "ours/cache").exists()
        (tmp_path / "ours/cache").mkdir()
    (tmp_path / "theirs/cache").mkdir(parents=True)
    with pytest.raises(InputError, match="theirs.*cache"):
        start(tmp_path / "theirs")
    assert (tmp_path / "theirs/cache").exists()
    for flag in ("--max_train_steps=0", "--seed=-1"):
        with pytest.raises(InputError, match=flag.partition("=")[0]):
            script.parse_args([flag])


def test_a_prompt_files_name_and_negative_prompt_reach_the_video(tmp_path, recorder, device):
    (tmp_path / "p.json").write_text(json.dumps({"name": "../one", "prompt": PROMPT, "negative_prompt": "blur"}))
    generate(tmp_path, "--prompt_file", tmp_path / "p.json", *RECORDER)
    assert gap(recorder.videos[0], stock_video(stock_pipeline(device), negative_prompt="blur")) <= 1
    assert (tmp_path / "0001-one-seed0.mp4").exists()


def test_stacked_adapters_are_diffusers_own_stack(lora_run, full_run, tmp_path, recorder, device):
    other = lora_run / "checkpoint-1"
    flags = ["--weights", full_run / "transformer", lora_run, "--weights", other, "--lora_scale", 1, 0.5, -2]
    generate(tmp_path, *flags, "--prompt", PROMPT, *RECORDER)
    transformer = CosmosTransformer3DModel.from_pretrained(full_run / "transformer")
    pipeline = stock_pipeline(device, lora_run, transformer=transformer)
    alone = stock_video(pipeline)
    pipeline.load_lora_weights(str(other), weight_name=LORA, adapter_name="other")
    pipeline.set_adapters(["ours", "other"], [0.5, -2])
    assert gap(recorder.videos[0], stock_video(pipeline)) <= 1 < gap(recorder.videos[0], alone)
    listed = json.loads((tmp_path / "videos.jsonl").read_text())
    assert (listed["weights"], listed["lora_scale"]) == (
        [str(full_run / "transformer"), str(lora_run), str(other)],
        [1, 0.5, -2],
    )
    with pytest.raises(InputError, match="--weights"):
        generate(tmp_path, "--weights", full_run, full_run, "--prompt", PROMPT)


def test_as_trained_takes_the_runs_shape_rate_and_trigger_word(lora_run, tmp_path):
    shutil.copy(lora_run / LORA, tmp_path)
    TrainingInfo(height=16, width=32, num_frames=5, fps=10, trigger_word="sks").write(tmp_path)
    generate(tmp_path, "--weights", tmp_path, "--prompt", "A ball", "sks, a car", "--as_trained", "--width", 48)
    with av.open(tmp_path / "0001-sks-a-ball-seed0.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.frames, stream.height, stream.width, stream.average_rate) == (5, 16, 48, 10)
    assert (tmp_path / "0002-sks-a-car-seed0.mp4").exists()
    generate(tmp_path, "--weights", tmp_path, "--prompt", "A ball", "--no_as_trained")
    assert decoded(tmp_path / "0003-a-ball-seed0.mp4").shape == (9, 32, 32, 3)


def test_the_same_seed_gives_the_same_file(tmp_path):
    for _ in range(2):
        generate(tmp_path, "--prompt", PROMPT, "--total_frames", 12)
    one, other = sorted(tmp_path.glob("*.mp4"))
    assert one.read_bytes() == other.read_bytes() and len(decoded(one)) == 12


@torch.no_grad()
def sample_in_trigflow(pipeline, picture):
    """The distilled sampler in the form that NVIDIA states it in: by angles, and not by sigmas."""
    start = encoders.encode_clips(pipeline.vae, np.array(picture)[None, None]).to(pipeline.device)
    clean = torch.tensor([1.0, 0, 0]).view(1, 1, 3, 1, 1).to(start)
    inputs = {"condition_mask": clean.expand(1, 1, 3, 4, 4), "padding_mask": start.new_zeros(1, 1, 32, 32)}
    state = noise = torch.randn(1, 16, 3, 4, 4, generator=torch.Generator().manual_seed(0)).to(start)
    angles = [math.pi / 2, math.atan(15), math.atan(5), math.atan(5 / 3), 0]
    for angle, next_angle in zip(angles, angles[1:], strict=False):
        gain = 1 / (math.cos(angle) + math.sin(angle))
        timestep = clean * 0.0001 + (1 - clean) * gain * math.sin(angle)
        scaled = clean * start + (1 - clean) * gain * state
        output = pipeline.transformer(scaled, timestep, pipeline.encode_prompt(PROMPT)[0], **inputs).sample
        video = clean * start + (1 - clean) * gain * (state - math.sin(angle) * output)
        state = math.cos(next_angle) * video + math.sin(next_angle) * noise
    return Autoencoder(pipeline.vae, pipeline.device).decode(state)[0]


def test_the_distilled_model_under_an_adapter_samples_as_nvidia_does(
    lora_run, full_run, tmp_path, hub, recorder, device
):
    (folder := tmp_path / "hub/base/distilled").mkdir(parents=True)
    (export(full_run, "nvidia", tmp_path / "native") / "model.pt").rename(folder / DISTILLED_FILE)
    hub.serve("nvidia/Cosmos-Predict2.5-2B", tmp_path / "hub")
    picture = write_picture(tmp_path / "start.png")
    flags = ["--prompt", PROMPT, "--image", tmp_path / "start.png", "--num_inference_steps", 36, *RECORDER]
    generate(tmp_path, "--weights", lora_run, "--distilled", "--side_by_side", *flags)
    imported = export(folder / DISTILLED_FILE, "diffusers", tmp_path / "imported")
    generate(tmp_path, "--pretrained_model_name_or_path", imported, *flags)
    adapted, alone, from_import = recorder.videos
    pipeline = stock_pipeline(
        device, lora_run, transformer=CosmosTransformer3DModel.from_pretrained(full_run / "transformer")
    )
    assert gap(adapted, sample_in_trigflow(pipeline, picture)) <= 1 < gap(adapted, alone)
    pipeline.disable_lora()
    assert gap(alone, sample_in_trigflow(pipeline, picture)) <= 1 and gap(from_import, alone) <= 1


def test_the_manuals_example_runs_with_stock_diffusers(lora_run, tmp_path, monkeypatch):
    (code,) = re.findall(
        r"```python\n(.*?)```", (MINIATURE_DIR.parents[1] / "docs/generate-and-export.md").read_text(), re.DOTALL
    )
    code = re.sub(r'"nvidia/.*', "MINIATURE_DIR, safety_checker=MiniatureChecker()", code)
    code = code.replace(
        "height=480, width=832, num_frames=49", "height=32, width=32, num_frames=5, num_inference_steps=2"
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_lora").symlink_to(lora_run)
    exec(code, {"MINIATURE_DIR": MINIATURE_DIR, "MiniatureChecker": MiniatureChecker})
    assert decoded(tmp_path / "video.mp4").shape == (5, 32, 32, 3)


@pytest.mark.parametrize("forward", ["tuned", "stock"])
def test_each_text_is_projected_once_a_video(lora_run, tmp_path, recorder, device, monkeypatch, forward):
    calls = []
    monkeypatch.setattr(
        torch.nn.GELU, "forward", lambda _, text: calls.append(text.shape[1]) or torch.nn.functional.gelu(text)
    )
    generate(tmp_path, "--weights", lora_run, "--prompt", PROMPT, "--forward", forward, *RECORDER)
    assert calls.count(512) == 2  # The comparison at the start has shorter texts.
    assert gap(recorder.videos[0], stock_video(stock_pipeline(device, lora_run))) <= 1
