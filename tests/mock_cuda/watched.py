"""Run a trainer on the mock, and print what each step costs: `run.py watched.py TRAINER FLAGS`."""

import json
import runpy
import sys

import mock_cuda
import torch

from cosmos25.training import MetricsLogger

show_step = MetricsLogger.show_step


def show_counters(logger):
    show_step(logger)
    print("after a step:", json.dumps(mock_cuda.counters()), flush=True)


class Models:
    def __init__(self, mib):
        self.models = [torch.nn.Linear(2**18, mib, bias=False)]


class Checker:
    """With the parts and the sizes of NVIDIA's guardrail."""

    def __init__(self):
        self.text_guardrail = Models(1200)
        self.video_guardrail = Models(110)

    def check_text_safety(self, prompt):
        return self.text_guardrail.models[0].weight.is_cuda

    def check_video_safety(self, frames):
        return frames if self.video_guardrail.models[0].weight.is_cuda else None


if __name__ == "__main__":
    MetricsLogger.show_step = show_counters
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
