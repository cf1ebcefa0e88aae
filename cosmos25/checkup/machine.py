"""The first check: what is installed, and what the other checks will run on."""

import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from cosmos25.cli.libraries import requirements

# isort: split
import psutil
import torch

from cosmos25.cli.device import choose_precision, describe_device, why_no_gpu

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


def version(name: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=name)), "missing")


def describe(scratch: Path) -> Iterator[str]:
    names = ["cosmos25", *(needed.name for needed in requirements()), "triton", "torchao"]
    memory = psutil.virtual_memory().total / 2**30
    yield f"- Python {platform.python_version()} on {platform.platform()}, {psutil.cpu_count()} cores, {memory:.0f} GiB"
    yield f"- {', '.join(f'{name} {version(name)}' for name in names)}"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.used,memory.total", "--format=csv,noheader"]
        for gpu in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            yield f"- nvidia-smi: {gpu}"
    yield f"- {describe_device(DEVICE, choose_precision(DEVICE, None))}"
    if ON_GPU:
        yield f"- CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    else:
        yield f"\n**No GPU was checked**, because {why_no_gpu()}. The checks below ran on the CPU at a small size."
