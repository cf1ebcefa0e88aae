"""Find a model's files on disk or on the Hub, and tell one set of weights from another."""

import argparse
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
import torch
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects
from safetensors import SafetensorError, safe_open

from cosmos25.errors import InputError
from cosmos25.model.released_configs import POST_TRAINED, PRE_TRAINED, SIZES, released_bytes, released_size
from cosmos25.storage.hub import HUB_ERRORS, failing_with

MINIATURE_DIR = Path(__file__).parents[1] / "miniature_model"
# Beside trained weights: how they were trained, what the stock format cannot hold, and a world model's only caption.
INFO_FILE, EXTRA_FILE, CAPTION_FILE = "training_info.json", "extra_weights.safetensors", "caption_features.safetensors"
PROJECTION_KEYS = ("crossattn_proj.0.weight", "crossattn_proj.0.bias")
SIGMA, NEARLY_ZERO = -1.0, 0.0001  # as the stock pipeline's conditional_frame_timestep
OTHER_MODELS = re.compile(r"nvidia/cosmos[-_]?(3|1\.0|transfer|predict(1|2(?!\.5)))", re.IGNORECASE)
OUR_MODELS = "this project trains only Cosmos-Predict2.5, 2B and 14B, and not Cosmos 3, Predict2 or Transfer"
DEFAULT_MODEL = "nvidia/Cosmos-Predict2.5-2B"
MODEL_HELP = "A Hub id, a folder, or miniature. The default is that of the cache or the weights."


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--pretrained_model_name_or_path", help=MODEL_HELP)
    add("--revision", help="Name a Hub revision. NVIDIA's models default to diffusers/base/post-trained.")


def locate_model(name: str, revision: str | None, parts: Sequence[str]) -> Path:
    """The model's folder. From the Hub come its configs and, of the weights, only `parts`."""
    folder = MINIATURE_DIR if name == "miniature" else Path(name)
    if not folder.is_dir():
        if (folder.parent / "run.json").is_file() and folder.name == "best":
            raise InputError(
                f"{name} names weights, not a model: make one with `export.py --weights {name} --format diffusers`"
            )
        check_hub_id(name)
        if name.count("/") != 1 or name.startswith((".", "/", "~")):
            raise InputError(f"no model at {name!r}: pass a folder, or a Hub id such as nvidia/Cosmos-Predict2.5-2B")
        revision = default_revision(name, revision)
        with failing_with(
            f"cannot get {name} from the Hub. Check the spelling and --revision. If it is gated, accept its licence"
            f" at https://huggingface.co/{name} and run `hf auth login`."
        ):
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=_patterns_of(parts)))
    for index in folder.glob("*model_index.json"):
        pipeline = str(read_json(index).get("_class_name"))
        if pipeline.startswith("Cosmos") and not pipeline.startswith("Cosmos2_5_Predict"):
            raise InputError(f"{name} is a {pipeline}: {OUR_MODELS}")
    for needed in ("transformer/config.json", *parts):
        if not (folder / needed).exists():
            if any(folder.rglob("*.pt")) or "snapshots" in folder.parts:
                raise InputError(
                    f"{name} has no {needed}. NVIDIA's main branch has only its own .pt files: download the revision"
                    f" {POST_TRAINED}, or pass its Hub id, {DEFAULT_MODEL}. export.py --weights converts a .pt file"
                )
            raise InputError(
                f"{name} has no {needed}: pass a whole pipeline in the Diffusers layout (export.py converts others)"
            )
    return folder


def describe_model(name: str, revision: str | None) -> str:
    """The first line of a log."""
    if name == "miniature":
        return f"Model: the miniature, which is for trials. The real one is {DEFAULT_MODEL}"
    return f"Model: {name} at {revision}" if revision else f"Model: {name}"


def check_hub_id(name: str) -> None:
    """Before its licence is asked for, or anything is downloaded."""
    if OTHER_MODELS.match(name):
        raise InputError(f"{name} is another model: {OUR_MODELS}")


def is_miniature(model_dir: Path) -> bool:
    """True for the miniature and its fine-tunes, wherever they lie: they share its VAE or its text projection."""
    return any(fingerprint(model_dir, part) == fingerprint(MINIATURE_DIR, part) for part in ("vae", "projection"))


def default_revision(name: str, revision: str | None) -> str | None:
    """NVIDIA's repositories have the Diffusers layout only on branches."""
    return POST_TRAINED if revision is None and name.lower().startswith("nvidia/cosmos-predict2.5") else revision


def _patterns_of(parts: Sequence[str]) -> list[str]:
    beside = [EXTRA_FILE, CAPTION_FILE] if "transformer" in parts else []
    return ["model_index.json", INFO_FILE, "*/*config.json", *beside, *(f"{part}/*" for part in parts)]


def download_bytes(name: str, revision: str | None, parts: Sequence[str]) -> int:
    """What `locate_model` would still have to download. It needs no login for NVIDIA's models."""
    if name == "miniature" or Path(name).is_dir():
        return 0
    revision, size = default_revision(name, revision), released_size(name)
    if not size or hub.get_token():
        with suppress(*HUB_ERRORS):
            entries = hub.list_repo_tree(name, revision=revision, recursive=True)
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
            wanted = filter_repo_objects(sizes, allow_patterns=_patterns_of(parts))
            return sum(sizes[file] for file in wanted if not _cached(name, revision, file))
    if not size:
        locate_model(name, revision, parts=())  # this names the cause, unless the model is in the cache
        return 0
    configs = [_cached(name, revision, f"{part}/config.json") for part in parts]
    cached = sum(file.stat().st_size for config in configs if config for file in config.parent.glob("*.safetensors"))
    return max(0, sum(released_bytes(size, part) for part in parts) - cached)


def _cached(name: str, revision: str | None, file: str) -> Path | None:
    found = hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def clean_frame_timestep(
    model_name: str, revision: str | None, transformer_config: Mapping[str, object]
) -> tuple[float, str | None]:
    """The timestep that a model expects for its clean frames and, where that is a guess, a sentence to log."""
    size, revision = released_size(model_name), default_revision(model_name, revision)
    if size == "14B" or revision == PRE_TRAINED:
        return SIGMA, None
    if model_name == "miniature" or (size, revision) == ("2B", POST_TRAINED):
        return NEARLY_ZERO, None
    info = None if size else locate_model(model_name, revision, parts=()) / INFO_FILE
    recorded = read_json(info).get("conditional_frame_timestep") if info and info.exists() else None
    if isinstance(recorded, int | float):
        return recorded, None
    if transformer_config.get("num_attention_heads") == SIZES["14B"][0] or "pre-trained" in (revision or ""):
        value, guess = SIGMA, "sigma, as in NVIDIA's pre-trained and 14B checkpoints. Pass 0.0001"
    else:
        value, guess = NEARLY_ZERO, "0.0001, as in NVIDIA's post-trained 2B. Pass -1, which means sigma,"
    return value, (
        f"{model_name} does not say which timestep its clean frames take, so they get {guess}"
        " as --conditional_frame_timestep if it comes from another checkpoint"
    )


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object")
    return content


def read_projection(model_dir: Path) -> list[torch.Tensor]:
    """The weight and bias of the text projection, read without the rest of the transformer."""
    tensors = dict(stored_tensors(model_dir / "transformer", "crossattn_proj."))
    if tensors.keys() != set(PROJECTION_KEYS):
        raise InputError(f"{model_dir} has no text projection in Diffusers' safetensors: {OUR_MODELS}")
    return [tensors[key] for key in PROJECTION_KEYS]


def stored_tensors(folder: Path, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors mapped from a folder's safetensors files: only what is looked at is read."""
    for path in sorted(folder.glob("[!.]*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.offset_keys() if key.startswith(prefix))
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}): download or export it again") from error


def fingerprint(model_dir: Path, part: str) -> str | None:
    """A hash of a subfolder's weights, or of the "projection". None when they are not on disk.

    It reads four slices of each tensor, as bf16: quick for 7B weights, and blind to sharding and storage type.
    """
    folder, prefix = ("transformer", "crossattn_proj.") if part == "projection" else (part, "")
    hashes = {}
    for key, tensor in stored_tensors(model_dir / folder, prefix):
        sample = torch.cat([piece[:1024] for piece in tensor.flatten().chunk(4)]).bfloat16().view(torch.int16)
        hashes[key] = hashlib.sha256(sample.numpy().tobytes()).hexdigest()
    if not hashes:
        return None
    config = json.loads((model_dir / folder / "config.json").read_text())
    described = [sorted(hashes.items()), config.get("latents_mean"), config.get("latents_std")]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]
