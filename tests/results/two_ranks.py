"""Run by each of two processes: the same short run under DDP, FSDP2 and context parallelism."""

import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from diffusers import AutoencoderKLWan

import train_cosmos25_t2w as trainer

LAYOUTS = {
    "ddp": [],
    "fsdp": [],
    "context": ["--context_parallel_size", "2", "--gradient_accumulation_steps", "2"],
}


class Saver:
    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        np.save(Path(os.environ["FRAMES_TO"]) / f"{frames.shape[2]}-{time.time_ns()}.npy", frames)
        return frames


def fail_on_second_use(method, layout):
    uses = itertools.count(1)

    def failing(*arguments):
        if next(uses) == 2:
            raise RuntimeError(f"only this rank fails under {layout}")
        return method(*arguments)

    return failing


if __name__ == "__main__":
    folder, *flags = sys.argv[1:]
    Accelerator.end_training = lambda self: None  # it would close the process group
    encode = AutoencoderKLWan.encode
    for layout, extra in LAYOUTS.items():
        (frames := Path(folder) / f"{layout}-frames").mkdir(exist_ok=True)
        os.environ.update(FRAMES_TO=str(frames), ACCELERATE_USE_FSDP=str(layout == "fsdp"), FSDP_VERSION="2")
        if layout != "ddp" and os.environ["RANK"] == "1":
            AutoencoderKLWan.encode = fail_on_second_use(encode, layout)
        trainer.main(trainer.parse_args([*flags, *extra, "--output_dir", f"{folder}/{layout}"]))
