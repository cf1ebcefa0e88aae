"""Know the device: refuse a CPU beside an unusable GPU, choose a precision with a fused kernel, and say what runs."""

import json
import logging
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import torch
from accelerate.utils import parse_flag_from_env
from torch.nn.attention import SDPBackend

from cosmos25.errors import InputError

logger = logging.getLogger(__name__)

SMI_FOUND_NOTHING = (6, 9)  # the statuses of nvidia-smi for no device, and for no driver
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_DISPLAY = re.compile("pci:v000010DE.*bc03")  # the vendor, and the class of device
TINY_WIDTH = 512  # the miniature and test models are narrower; 2B is 2,048 wide
FIRST_WITH_BF16 = (8, 0)
KERNEL_NAMES = {
    SDPBackend.FLASH_ATTENTION: "flash attention",
    SDPBackend.CUDNN_ATTENTION: "cuDNN attention",
    SDPBackend.EFFICIENT_ATTENTION: "memory-efficient attention",
    SDPBackend.MATH: "unfused attention, which is slow and needs far more memory",
}


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error


def check_device(device: torch.device, model_name: str, *, asked_for_cpu: bool = False) -> None:
    """A real model would take weeks on the CPU. Stop if it has landed there beside a GPU, and otherwise warn."""
    hides_gpus = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_wanted = asked_for_cpu or hides_gpus or parse_flag_from_env("ACCELERATE_USE_CPU")
    if device.type != "cpu" or is_wanted or not is_real_model(model_name):
        return
    if has_nvidia_gpu():
        raise InputError(
            f"{model_name} would run on the CPU, because {why_no_gpu()}."
            ' To use the CPU all the same, put CUDA_VISIBLE_DEVICES="" before the command.'
        )
    logger.warning(
        f"\n*** WARNING: this machine has no NVIDIA GPU, so {model_name} runs on the CPU. That is hundreds of times"
        " slower than a GPU, and of use only as a trial. ***\n"
    )


def has_nvidia_gpu() -> bool:
    """Whether or not torch can use it. The PCI bus lists one that has no driver, too."""
    if torch.cuda.is_available():
        return True
    if shutil.which("nvidia-smi") and subprocess.getstatusoutput("nvidia-smi -L")[0] not in SMI_FOUND_NOTHING:
        return True
    return any(NVIDIA_DISPLAY.match(card.read_text()) for card in PCI_DEVICES.glob("*/modalias"))


def is_real_model(name: str) -> bool:
    """Whether this is a model of NVIDIA's size. One that is not on disk is known only by its Hub id."""
    try:
        config = json.loads(Path(name, "transformer", "config.json").read_bytes())
        return config["num_attention_heads"] * config["attention_head_dim"] >= TINY_WIDTH
    except (OSError, ValueError, KeyError, TypeError):  # loading the model reports a damaged config
        return name.lower().startswith("nvidia/")


def why_no_gpu() -> str:
    """The likely cause, with the way out."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU-only build. Install a CUDA build of torch and torchvision"
    if torch.cuda.is_available():
        return "the launcher or a flag chose it, although there is a GPU. Check `accelerate env`"
    if shutil.which("nvidia-smi") is None:
        return "no NVIDIA driver was found. Install one, or start the container with --gpus all"
    if (visible := os.getenv("CUDA_VISIBLE_DEVICES")) and torch.cuda.device_count() == 0:
        return f"CUDA_VISIBLE_DEVICES={visible} names no GPU that `nvidia-smi` lists. Correct it or unset it"
    return (
        f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}, most likely since the driver is older."
        " Update the driver, or install a torch built for the CUDA version that `nvidia-smi` shows"
    )


def choose_precision(device: torch.device, asked: str | None) -> str:
    """The value of --mixed_precision: by default "bf16" on a GPU with bf16 kernels, and otherwise "no"."""
    if asked not in (None, "no", "bf16"):
        raise InputError(f"Cosmos was trained in bf16, whose range {asked} lacks: pass --mixed_precision bf16 or no")
    if device.type != "cuda":
        return asked or "no"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= FIRST_WITH_BF16:
        return asked or "bf16"
    if asked == "bf16":
        raise InputError(
            f"the {torch.cuda.get_device_name(device)} (sm_{major}{minor}) has no fused attention in bf16, and unfused"
            " attention needs over 24 GiB at 49x480x832. Pass --mixed_precision no, or use a GPU of sm_80 or newer."
        )
    return "no"


def describe_device(device: torch.device, precision: str) -> str:
    """One line for the start of a log: the device, the precision and the attention kernel."""
    dtype, dtype_name = (torch.bfloat16, "bf16") if precision == "bf16" else (torch.float32, "fp32")
    return f"Running on {device_name(device)} in {dtype_name}, with {attention_kernel(device, dtype)}"


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return f"the {device.type.upper()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor})"


def attention_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """The kernel that PyTorch picks for heads like the released models'."""
    if device.type not in ("cpu", "cuda"):
        return "PyTorch's default attention"
    heads = torch.empty(1, 256, 16, 128, device=device, dtype=dtype, requires_grad=True).transpose(1, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch explains each kernel that it passes over
        backend = SDPBackend(torch._fused_sdp_choice(heads, heads, heads))
    return KERNEL_NAMES.get(backend, backend.name.lower())
