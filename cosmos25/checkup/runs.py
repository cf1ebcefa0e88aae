"""Checks that run the real scripts on the miniature."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from diffusers import CosmosTransformer3DModel
from safetensors.torch import load_file

import cosmos25
from cosmos25.checkup.machine import ON_GPU
from cosmos25.checkup.part import SKIPPED_STATUS
from cosmos25.cli.commands import as_words, run_script, script_path
from cosmos25.errors import InputError
from cosmos25.model import shapes
from cosmos25.model.files import MINIATURE_DIR

TRAINER, ADAPTER = "train_cosmos25_t2w_lora.py", "pytorch_lora_weights.safetensors"
SHAPE = {"height": shapes.SIDE, "width": shapes.SIDE, "num_frames": shapes.NUM_FRAMES}
TRAINING = {"train_batch_size": 8, "rank": 8, "learning_rate": 2e-3, "compile": "off", "eval_fraction": 0.1}
TOLERANCE = 0.05  # a GPU's backward kernels add up in no fixed order
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
MOST_COPIES = 4.7
LEVELS_APART = 8  # far more than the rounding of bf16


def run(script: str, **flags: object) -> None:
    sys.argv[1:] = as_words(**flags)
    run_script(script)


def make_cache(scratch: Path) -> Path:
    clips, cache = scratch / "clips", scratch / "cache"
    if not (cache / "manifest.json").exists():
        shapes.write_clips(clips, 64 if ON_GPU else 16, seed=0, colors=["yellow"])
        run("preprocess.py", dataset_name=clips, output_dir=cache, **SHAPE)
    return cache


def train(scratch: Path, name: str, **flags: object) -> Path:
    run(TRAINER, dataset_name=make_cache(scratch), output_dir=scratch / name, **TRAINING, **flags)
    return scratch / name


def column(folder: Path, key: str) -> list[float]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
    return [line[key] for line in lines if key in line]


def quickstart(scratch: Path) -> Iterator[str]:
    steps = 200 if ON_GPU else 20
    folder = train(scratch, "quickstart", max_train_steps=steps, eval_steps=steps, lr_scheduler="cosine")
    first, *_, last = column(folder, "eval_loss")
    yield f"In {steps} steps on yellow shapes, the miniature's held-out loss went from {first:.4f} to {last:.4f}."
    if not last < 0.9 * first:
        raise InputError("the held-out loss should have fallen by a tenth at the least")


def resume(scratch: Path) -> Iterator[str]:
    flags = {"max_train_steps": 6, "checkpointing_steps": 3}
    unbroken = train(scratch, "unbroken", **flags)
    resumed = train(scratch, "resumed", resume_from_checkpoint=unbroken / "checkpoint-3", **flags)
    start, expected, found = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / ADAPTER).items())])
        for folder in (unbroken / "checkpoint-3", unbroken, resumed)
    )
    error = ((found - expected).norm() / (expected - start).norm()).item()
    for name, folder in (("unbroken", unbroken), ("resumed", resumed)):
        yield f"- Losses of steps 4 to 6, {name}: {', '.join(f'{loss:.5f}' for loss in column(folder, 'loss')[3:])}"
    yield f"- The two adapters differ by {error:.2%} of the way that they moved in those steps."
    if not error < TOLERANCE:
        raise InputError("the resumed run differs from the unbroken one")


def environment(scratch: Path) -> Iterator[str]:
    robot, world = scratch / "robot", scratch / "world"
    shapes.write_clips(robot, 4, seed=0)
    for video in list(robot.glob("*.mp4")):
        np.save(video.with_suffix(".action.npy"), np.random.default_rng(0).normal(size=(shapes.NUM_FRAMES, 2)))
    flags = {"action_column": "action", "max_train_steps": 1, "compile": "off"}
    run(TRAINER, dataset_name=robot, output_dir=world, **SHAPE, **flags)

    def predict(**options: object) -> np.ndarray:
        env = cosmos25.make_env(world, robot, n_envs=2, **options)
        env.reset(seed=0)
        for _ in range(shapes.NUM_FRAMES - 1):
            observation, *_ = env.step(np.zeros((2, 2)))
        return observation["pixels"]["image"].astype(float)

    distance = np.abs(predict() - predict(device="cpu", forward="stock")).mean()
    yield f"After a chunk of two episodes, the frames are {distance:.2f} of 255 levels from the stock model's on a CPU."
    if not distance < LEVELS_APART:
        raise InputError(
            'the environment predicts other frames on this device. Try forward="stock", and fast_vae=False.'
        )


def two_ranks(scratch: Path) -> Iterator[str]:
    if torch.cuda.device_count() == 1:
        yield "There is only one GPU, so DDP and FSDP2 are not checked."
        return
    (expected,) = column(train(scratch, "alone", max_train_steps=1, gradient_accumulation_steps=2), "grad_norm")
    for name in ("DDP", "FSDP2"):
        flags = as_words(dataset_name=make_cache(scratch), output_dir=scratch / name, max_train_steps=1, **TRAINING)
        variables = {"ACCELERATE_USE_CPU": str(not ON_GPU), "ACCELERATE_USE_FSDP": str(name == "FSDP2").lower()}
        variables["FSDP_VERSION"] = "2"
        subprocess.run([*TWO_RANKS, str(script_path(TRAINER)), *flags], check=True, env=os.environ | variables)
        (found,) = column(scratch / name, "grad_norm")
        yield f"- The gradient's norm in one step is {found:.5f} under {name}, and {expected:.5f} on one process."
        if not abs(found - expected) < TOLERANCE * expected:
            raise InputError(f"a step under {name} differs from the same step on one process")


def ddp_memory(scratch: Path) -> Iterator[str]:
    """On a transformer so large, and clips so small, that nearly all memory goes by the number of weights."""
    if torch.cuda.device_count() < 2:
        yield "It takes two GPUs to check that DDP holds the gradients only once."
        sys.exit(SKIPPED_STATUS)
    model = shutil.copytree(MINIATURE_DIR, scratch / "wide", ignore=shutil.ignore_patterns("transformer"))
    small = CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")
    wide = CosmosTransformer3DModel.from_config(small.config, num_attention_heads=64, num_layers=4)
    wide.crossattn_proj = small.crossattn_proj  # so that the miniature's cache suits it
    wide.save_pretrained(model / "transformer")

    flags = as_words(pretrained_model_name_or_path=model, dataset_name=make_cache(scratch), output_dir=scratch / "full")
    flags += as_words(max_train_steps=3, eval_fraction=0, num_validation_videos=0, compile="off")
    subprocess.run([*TWO_RANKS, str(script_path("train_cosmos25_t2w.py")), *flags], check=True)
    copies = max(column(scratch / "full", "peak_memory_gib")) * 2**30 / (4 * wide.num_parameters())
    yield f"A full fine-tune under DDP peaks at {copies:.2f} times its weights. With gradients and AdamW, that is 4."
    if copies > MOST_COPIES:
        raise InputError("DDP holds the gradients twice, so a run may run out. Pass a lower --gpu_memory_gib.")
