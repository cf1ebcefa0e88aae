import os
from pathlib import Path

import pytest

# Before torch loads: test processes run side by side, and one thread each also makes their sums repeatable.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", HF_HUB_DISABLE_TELEMETRY="1")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda runs the same tests on a GPU")


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def device(request):
    import torch

    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def shared_clips():
    folder = Path(__file__).parents[2] / "shared" / "clips"
    if not folder.is_dir():
        pytest.skip("the public sample clips are not beside the checkout")
    return folder
