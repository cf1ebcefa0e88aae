"""Find the file or the folder that --weights or --init_lora names, on disk or on the Hub."""

import glob
import logging
import posixpath
from pathlib import Path

import huggingface_hub as hub

from cosmos25.convert.training_info import (
    BEST_FILE,
    LORA_FILE,
    TrainingInfo,
    weight_entries,
)
from cosmos25.errors import InputError
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, check_hub_id, read_json
from cosmos25.records.checkpoint_info import checkpoints_in
from cosmos25.records.choice import choose_step
from cosmos25.records.history import History
from cosmos25.records.run_info import METRICS_FILE
from cosmos25.storage.hub import failing_with

logger = logging.getLogger(__name__)
NVIDIA_FILE, COMFYUI_FILE = "model.pt", "comfyui_lora.safetensors"
PEFT_FILE, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ENTRIES = (LORA_FILE, "transformer", NVIDIA_FILE, COMFYUI_FILE, PEFT_FILE)


def locate_weights(name: str, use_ema: bool = False) -> Path:
    """A file of weights, or a transformer's folder. Of a run with an EMA, that is the average, which was evaluated."""
    if Path(name).name == "best" and not Path(name).exists() and Path(name).parent.is_dir():
        path = best_checkpoint(Path(name).parent)
    elif name and Path(name).exists():
        path = chosen_folder(Path(name))
    else:
        path = _download(name)
    if not path.is_dir():
        return path
    if (path / "ema" / "transformer").is_dir():
        logger.info(f"Taking the EMA weights of {name}. {path / 'transformer'} names the others")
        return path / "ema" / "transformer"
    found = path if (path / "config.json").is_file() else next(filter(Path.exists, (path / e for e in ENTRIES)), None)
    if found and found.is_dir() and use_ema and found.parent.name != "ema":
        raise InputError(f"{name} has no separate EMA weights: drop --use_ema")
    if found:
        return found
    if any(path.glob("*.distcp")) or any(path.glob("model/*.distcp")):
        raise InputError(
            f"{name} is a sharded checkpoint: make a model.pt of it with NVIDIA's scripts/convert_distcp_to_pt.py"
        )
    raise InputError(f"{name} holds none of {', '.join(ENTRIES)}: name a run, a checkpoint, or the file itself")


def saved_steps(run: Path, history: History) -> dict[int, Path]:
    """The folder of each step that the run has weights of. Those at its top may be left from before a rollback."""
    folders = checkpoints_in(run)
    top = TrainingInfo.read(run).step
    if top and top <= history.last_step and weight_entries(run):
        folders[top] = run
    return folders


def chosen_folder(path: Path) -> Path:
    """What a run's name stands for. Any other path stands for itself."""
    if not path.is_dir() or not checkpoints_in(path):
        return path
    history = History.read(path / METRICS_FILE)
    folders = saved_steps(path, history)
    step = choose_step(history, folders)
    if step != max(folders):
        logger.warning(f"{path} ended worse than it began, so it stands for step {step}. A checkpoint names any other")
    elif history.is_clearly_worse(step):
        logger.warning(f"The weights of {path} are clearly worse than those that it began with: see its report.html")
    elif folders[step] != path:
        logger.info(f"{path} has not finished, so it stands for its latest checkpoint, of step {step}")
    return folders[step]


def best_checkpoint(run: Path) -> Path:
    """The folder whose weights had the lowest held-out loss: what RUN/best means."""
    history = History.read(run / METRICS_FILE)
    step = read_json(run / BEST_FILE).get("step") if (run / BEST_FILE).exists() else history.best_step
    if not isinstance(step, int):
        raise InputError(f"{run} has no best step, as it measured no held-out loss: name the run, or a checkpoint")
    if history.is_clearly_worse(step):
        raise InputError(f"{run} has no best step, as all are clearly worse than step 0: name one of its checkpoints")
    logger.info(f"The lowest held-out loss in {run} was at step {step}")
    folders = saved_steps(run, history) | checkpoints_in(run)
    if step not in folders:
        raise InputError(f"the best step of {run} is {step}, but checkpoint-{step} is gone: name another checkpoint")
    return folders[step]


def _download(name: str) -> Path:
    check_hub_id(name)
    owner, repo, inside = [*name.split("/", 2), "", ""][:3]
    if not repo or name.startswith((".", "/", "~")) or ".." in inside.split("/") or Path(owner).is_dir():
        raise InputError(f"no weights at {name!r}: pass a run's folder, a checkpoint, a file or a Hub id")
    beside = [INFO_FILE, EXTRA_FILE, CAPTION_FILE, PEFT_CONFIG]
    place = glob.escape(inside.strip("/"))

    def fetch(wanted: list[str]) -> Path:
        patterns = ["README.md", place, *(posixpath.join(place, each) for each in wanted)]
        if posixpath.basename(place) == "transformer" or posixpath.splitext(place)[1]:  # the weights themselves
            patterns += [f"{place}/*", *(posixpath.join(posixpath.dirname(place), each) for each in beside)]
        return Path(hub.snapshot_download(f"{owner}/{repo}", allow_patterns=list(filter(None, patterns)))) / inside

    with failing_with(f"{name!r} is neither on disk nor to be had from the Hub: check it, or run `hf auth login`."):
        path = fetch(["ema/*"])
        if not (path / "ema").is_dir():
            path = fetch(["transformer/*", *ENTRIES, *beside])
    if not path.exists():
        raise InputError(f"the Hub's {owner}/{repo} has no weights at {inside!r}")
    return path
