"""Run the real scripts in this process, and read what they leave."""

import json

import av
import numpy as np
import torch
from accelerate.state import AcceleratorState
from diffusers import CosmosTransformer3DModel
from diffusers.loaders import CosmosLoraLoaderMixin
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file

import export as export_script
import generate as generate_script
import train_cosmos25_t2w
import train_cosmos25_t2w_lora
from cosmos25.generation.guardrail import MiniatureChecker, autograd_preserved
from cosmos25.model.actions import add_action_embedder
from cosmos25.model.files import EXTRA_FILE, MINIATURE_DIR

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
    fixed += ["--num_validation_videos", 0]
    fixed += ["--sampler", "stock"]  # so that videos can be held against the stock pipeline
    try:
        script.main(script.parse_args([str(flag) for flag in [*fixed, *flags]]))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return folder


def generate(folder, *flags):
    fixed = ["--output_dir", folder, "--num_inference_steps", 2, "--sampler", "stock", "--mixed_precision", "no"]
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


def save_world_model(folder, info, spread=0.02):
    """Random weights, saved as a LoRA run saves them. Returns the model."""
    torch.manual_seed(0)
    model = CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")
    config = LoraConfig(r=2, lora_alpha=4, target_modules=["to_v"])
    model.add_adapter(config)
    add_action_embedder(model, info.actions.width)
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += spread * torch.randn_like(parameter)
    adapter = get_peft_model_state_dict(model)
    CosmosLoraLoaderMixin.save_lora_weights(folder, adapter, transformer_lora_adapter_metadata=config.to_dict())
    save_file({key: each for key, each in model.state_dict().items() if "action" in key}, folder / EXTRA_FILE)
    info.write(folder)
    return model


def warnings_in(caplog):
    ours = [record for record in caplog.records if record.name.startswith("cosmos25")]
    return [record.message for record in ours if record.levelname == "WARNING"]


def gap(one, other):
    """The largest difference between two videos, in levels of 255."""
    return np.abs(one.astype(int) - other).max()
