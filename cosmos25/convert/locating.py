"""Find the file or the folder that --weights or --init_lora names, on disk or on the Hub."""

import glob
import logging
import posixpath
from pathlib import Path

import huggingface_hub as hub

from cosmos25 import migrations
from cosmos25.convert.training_info import (
    BEST_FILE,
    LORA_FILE,
    TrainingInfo,
)
from cosmos25.errors import InputError
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, check_hub_id, read_json
from cosmos25.records.checkpoint_info import checkpoints_in
from cosmos25.records.run_info import METRICS_FILE
from cosmos25.storage.hub import failing_with

logger = logging.getLogger(__name__)
NVIDIA_FILE, COMFYUI_FILE = "model.pt", "comfyui_lora.safetensors"
PEFT_FILE, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ENTRIES = (LORA_FILE, "transformer", NVIDIA_FILE, COMFYUI_FILE, PEFT_FILE)


def locate_weights(name: str, use_ema: bool) -> Path:
    """A file of weights, or a transformer's folder."""
    if Path(name).name == "best" and not Path(name).exists() and Path(name).parent.is_dir():
        name = str(best_checkpoint(Path(name).parent))
    path = Path(name) if name and Path(name).exists() else _download(name, use_ema)
    if not path.is_dir():
        return path
    checkpoints = checkpoints_in(path)
    newest = max(checkpoints, default=0)
    finished = TrainingInfo.read(path).step if checkpoints else None
    if finished is not None and finished < newest:  # the run was lengthened, and has not finished again
        logger.warning(f"The weights in {name} are of step {finished}, and {checkpoints[newest]} is newer")
    if (path / "ema").is_dir():
        if use_ema:
            return path / "ema" / "transformer"
        logger.info(f"{name} also has EMA weights, which its evaluation used and --use_ema would take")
    found = path if (path / "config.json").is_file() else next(filter(Path.exists, (path / e for e in ENTRIES)), None)
    if found and found.is_dir() and use_ema:
        raise InputError(f"{name} has no separate EMA weights: drop --use_ema")
    if found:
        return found
    if checkpoints:
        raise InputError(
            f"the run in {name} has not finished: name one of its checkpoints, such as {checkpoints[newest]}"
        )
    if any(path.glob("*.distcp")) or any(path.glob("model/*.distcp")):
        raise InputError(
            f"{name} is a sharded checkpoint: make a model.pt of it with NVIDIA's scripts/convert_distcp_to_pt.py"
        )
    raise InputError(f"{name} holds none of {', '.join(ENTRIES)}: name a run, a checkpoint, or the file itself")


def best_checkpoint(run: Path) -> Path:
    """The folder whose weights had the lowest held-out loss: what RUN/best means."""
    step = None
    if (run / BEST_FILE).exists():
        step = read_json(run / BEST_FILE).get("step")
    elif (run / METRICS_FILE).is_file():
        step = migrations.best_step((run / METRICS_FILE).read_bytes())
    if not isinstance(step, int):
        raise InputError(
            f"{run} has no best step, as it measured no held-out loss: name the run itself, or one of its checkpoints"
        )
    logger.info(f"The lowest held-out loss in {run} was at step {step}")
    if checkpoint := checkpoints_in(run).get(step):
        return checkpoint
    if step != TrainingInfo.read(run).step:
        raise InputError(
            f"the best step of {run} is {step}, but checkpoint-{step} is no longer there: name another checkpoint"
        )
    return run


def _download(name: str, use_ema: bool) -> Path:
    check_hub_id(name)
    owner, repo, inside = [*name.split("/", 2), "", ""][:3]
    if not repo or name.startswith((".", "/", "~")) or ".." in inside.split("/") or Path(owner).is_dir():
        raise InputError(f"no weights at {name!r}: pass a run's folder, a checkpoint, a file or a Hub id")
    beside = [INFO_FILE, EXTRA_FILE, CAPTION_FILE, PEFT_CONFIG]
    wanted = ["transformer/*", *ENTRIES, *beside]
    wanted = [NVIDIA_FILE, *(f"ema/{each}" for each in wanted)] if use_ema else wanted
    place = glob.escape(inside.strip("/"))
    patterns = ["README.md", place, *(posixpath.join(place, each) for each in wanted)]
    if posixpath.basename(place) == "transformer" or posixpath.splitext(place)[1]:  # the weights themselves
        patterns += [f"{place}/*", *(posixpath.join(posixpath.dirname(place), each) for each in beside)]
    with failing_with(f"{name!r} is neither on disk nor to be had from the Hub: check it, or run `hf auth login`."):
        path = Path(hub.snapshot_download(f"{owner}/{repo}", allow_patterns=list(filter(None, patterns)))) / inside
    if not path.exists():
        raise InputError(f"the Hub's {owner}/{repo} has no weights at {inside!r}")
    return path
