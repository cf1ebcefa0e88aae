"""Checks that run the real scripts on the miniature."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import cosmos25.cli.libraries  # noqa: F401

# isort: split
import torch
from safetensors.torch import load_file

from cosmos25.checkup.machine import ON_GPU
from cosmos25.cli.commands import run_script
from cosmos25.errors import fail
from cosmos25.model import shapes

ADAPTER = "pytorch_lora_weights.safetensors"
TRAINING = {"train_batch_size": 8, "rank": 8, "learning_rate": 2e-3, "compile": "off", "eval_fraction": 0.1}
RESUMED_TOLERANCE = 0.05  # a GPU's backward kernels add up in no fixed order


def run(script: str, **flags: object) -> None:
    sys.argv[1:] = [str(word) for flag, value in flags.items() for word in (f"--{flag}", value)]
    run_script(script)


def train(scratch: Path, name: str, **flags: object) -> Path:
    clips, cache = scratch / "clips", scratch / "cache"
    if not (cache / "manifest.json").exists():
        shapes.write_clips(clips, 64 if ON_GPU else 16, seed=0, colours=["yellow"])
        shape = {"height": shapes.SIDE, "width": shapes.SIDE, "num_frames": shapes.NUM_FRAMES}
        run("preprocess.py", dataset_name=clips, output_dir=cache, **shape)
    run("train_cosmos25_t2w_lora.py", dataset_name=cache, output_dir=scratch / name, **TRAINING, **flags)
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
        fail("the held-out loss should have fallen by a tenth at the least")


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
    if not error < RESUMED_TOLERANCE:
        fail("the resumed run differs from the unbroken one")
