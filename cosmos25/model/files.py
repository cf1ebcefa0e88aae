"""Find a model's files on disk or on the Hub, and tell one set of weights from another.

The trainers must run without this package, so they carry the last two functions too. A test keeps them equal.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub as hub
import torch
from safetensors import SafetensorError, safe_open

from cosmos25.errors import fail
from cosmos25.storage.hub import failing_with

MINIATURE_DIR = Path(__file__).parents[1] / "miniature_model"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--pretrained_model_name_or_path", default="miniature", help="a Hub id, a folder, or the built-in miniature")
    add("--revision", help="Hub revision; diffusers/base/post-trained for NVIDIA's repositories")


def locate_model(name: str, revision: str | None, parts: Sequence[str]) -> Path:
    """The model's folder. From the Hub come its configs and, of the weights, only `parts`."""
    folder = MINIATURE_DIR if name == "miniature" else Path(name)
    if not folder.is_dir():
        if name.count("/") != 1 or name.startswith((".", "/", "~")):
            fail(f"no model at {name!r}: pass a folder, or a Hub id such as nvidia/Cosmos-Predict2.5-2B")
        if revision is None and name.lower().startswith("nvidia/cosmos-predict2.5"):
            revision = "diffusers/base/post-trained"
        patterns = ["model_index.json", "*/*config.json", *(f"{part}/*" for part in parts)]
        with failing_with(
            f"cannot get {name} from the Hub. Check the spelling and --revision. If it is gated, accept its licence"
            f" at https://huggingface.co/{name} and run `hf auth login`."
        ):
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    for needed in ("transformer/config.json", *parts):
        if not (folder / needed).exists():
            fail(f"{name} has no {needed}: pass a whole pipeline in the Diffusers layout (export.py converts others)")
    return folder


def stored_tensors(folder: Path, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors mapped from a folder's safetensors files: only what is looked at is read."""
    for path in sorted(folder.glob("[!.]*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.offset_keys() if key.startswith(prefix))
        except SafetensorError as error:
            fail(f"{path} is damaged ({error}): download or export it again")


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
