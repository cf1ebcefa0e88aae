import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from loopback_hub import TOKEN, LoopbackHub

OUTER_ENVIRONMENT = dict(os.environ)
# All this is set before torch and the Hub's client load. No test can reach the real Hub, or the user's token.
SCRATCH = Path(tempfile.mkdtemp(prefix="cosmos25-tests-"))
HUB = LoopbackHub(SCRATCH / "pushed")
os.environ.update(HF_ENDPOINT=HUB.url, HF_HOME=str(SCRATCH / "home"), HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", WANDB_MODE="offline")
os.environ["OMP_NUM_THREADS"] = "1"  # test processes run side by side, and one thread makes their sums repeatable
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # the same for a GPU's matmuls
# In the processes started from here, glibc keeps freed tensors' pages instead of faulting them in again and again.
os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25))
for inherited in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT"):
    os.environ.pop(inherited, None)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda runs the same tests on a GPU")


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_sessionstart():
    """What `start_script` does for the scripts, whose `main` the tests call."""
    from cosmos25.cli.libraries import import_libraries
    from cosmos25.storage.hub import retry_when_busy

    import_libraries()
    retry_when_busy()


def pytest_collection_modifyitems():
    gc.freeze()  # all is imported now; the code under test collects garbage often, and need not sweep the libraries


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its state for the whole process."""
    yield
    from runs import reset_accelerate

    reset_accelerate()


@pytest.fixture(scope="session")
def device(request):
    import torch

    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def repeatable(device):
    """For tests that compare two runs bit for bit: a GPU's usual backward kernels add up in no fixed order."""
    import torch

    torch.use_deterministic_algorithms(device.type == "cuda")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def hub():
    """An empty loopback Hub, and an empty download cache."""
    HUB.reset()
    shutil.rmtree(SCRATCH / "home" / "hub", ignore_errors=True)
    return HUB


@pytest.fixture(scope="session")
def shared_clips():
    folder = Path(os.getenv("COSMOS25_SAMPLE_CLIPS", Path(__file__).parents[2] / "shared" / "clips"))
    if not folder.is_dir():
        pytest.skip("needs the public sample clips: see CONTRIBUTING.md")
    return folder


@pytest.fixture(scope="session")
def outer_environment():
    """The variables as they were before the tests began, for a child process that must reach the real Hub."""
    return OUTER_ENVIRONMENT
