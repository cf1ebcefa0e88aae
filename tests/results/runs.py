"""Run the real scripts in this process, and read what they leave."""

import json

import av
import numpy as np
import torch
from accelerate.state import AcceleratorState
from PIL import Image

import export as export_script
import generate as generate_script
import train_cosmos25_t2w
import train_cosmos25_t2w_lora
from cosmos25.generation.extras import Extras
from cosmos25.generation.guardrail import MiniatureChecker, autograd_preserved
from cosmos25.model.files import MINIATURE_DIR

with autograd_preserved():
    from diffusers import Cosmos2_5_PredictBasePipeline

PROMPT = "A yellow ball moves left."
LORA = "pytorch_lora_weights.safetensors"
RECORDER = ["--safety_checker", "results.runs:Recorder"]


class Recorder:
    """A user's checker. It keeps the exact frames, which an mp4 does not."""

    prompts, videos = [], []

    def check_text_safety(self, prompt):
        self.prompts.append(prompt)
        return "forbidden" not in prompt

    def check_video_safety(self, frames):
        torch.rand(1)  # NVIDIA's checker draws from the global generator too
        self.videos.append(frames.copy())
        return frames


def train(cache, folder, *flags, full=False):
    script = train_cosmos25_t2w if full else train_cosmos25_t2w_lora
    fixed = ["--dataset_name", cache, "--output_dir", folder, "--mixed_precision", "no", "--compile", "off"]
    fixed += ["--max_train_steps", 2, "--learning_rate", 1e-3 if full else 1e-2, "--num_inference_steps", 2]
    try:
        script.main(script.parse_args([str(flag) for flag in [*fixed, *flags]]))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return folder


def generate(folder, *flags):
    fixed = ["--output_dir", folder, "--num_inference_steps", 2, "--mixed_precision", "no"]
    generate_script.main(generate_script.parse_args([str(flag) for flag in [*fixed, *flags]]))
    return folder


def export(weights, kind, folder, *flags):
    argv = ["--weights", weights, "--format", kind, "--output_dir", folder, *flags]
    export_script.main(export_script.parse_args([str(flag) for flag in argv]))
    return folder


def evaluations(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k != "eval_seconds"} for line in lines if "eval_loss" in line]


def stock_pipeline(device, adapter=None, **parts):
    pipeline = Cosmos2_5_PredictBasePipeline.from_pretrained(MINIATURE_DIR, safety_checker=MiniatureChecker(), **parts)
    if adapter:
        pipeline.load_lora_weights(str(adapter), weight_name=LORA, adapter_name="ours")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def stock_video(pipeline, prompt=PROMPT, seed=0, **options):
    options = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 2} | options
    frames = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).frames[0]
    return np.stack(frames)


def write_picture(path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return Image.fromarray(pixels)


def decoded(path):
    with av.open(path) as container:
        frames = container.decode(video=0)  # Without a range, PyAV below 17 takes BT.709 for BT.601.
        return np.stack([frame.to_ndarray(format="rgb24", dst_color_range="JPEG") for frame in frames])


def roll_out(rollout, first_frames, actions, seed=0):
    """Each first frame, and the frames that a `Rollout` predicts from it."""
    tracks = rollout.begin(list(first_frames[:, None]), seed, [Extras()] * len(first_frames))
    return np.concatenate([first_frames[:, None], rollout.advance(tracks, actions).frames], axis=1)


def gap(one, other):
    """The largest difference between two videos, in levels of 255."""
    return np.abs(one.astype(int) - other).max()
