"""Find what --weights names, and the base model that it belongs to, and check that the two fit."""

import argparse
import glob
import json
import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import yaml
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.adapter import Adapter, Tensors
from cosmos25.convert.reading import read_file
from cosmos25.errors import fail
from cosmos25.hub_errors import failing_with
from cosmos25.model_files import add_model_flags, fingerprint, locate_model, stored_tensors

logger = logging.getLogger(__name__)
LORA_FILE, NVIDIA_FILE, COMFYUI_FILE = "pytorch_lora_weights.safetensors", "model.pt", "comfyui_lora.safetensors"
ENTRIES = (LORA_FILE, "transformer", NVIDIA_FILE, COMFYUI_FILE)


@dataclass
class Base:
    """The model that a fine-tune started from."""

    name: str = "miniature"
    revision: str | None = None
    conditional_frame_timestep: float | None = None
    fingerprint: str | None = None

    def locate(self, *parts: str) -> Path:
        return locate_model(self.name, self.revision, parts)

    def timestep_of_clean_frames(self) -> float:
        """As trained, or else as the revision was: negative means sigma."""
        if self.conditional_frame_timestep is not None:
            return self.conditional_frame_timestep
        return -1.0 if "pre-trained" in (self.revision or "") else 0.0001

    def config(self) -> dict[str, Any]:
        return _read_json(self.locate() / "transformer" / "config.json")

    def tensors(self) -> Tensors:
        model_dir = self.locate("transformer")
        if self.fingerprint not in (None, fingerprint(model_dir, "transformer")):
            logger.warning(f"{self.name} is not the model that these weights were trained on")
        tensors = dict(stored_tensors(model_dir / "transformer"))
        _check_fit(tensors, shapes_of(self.config()), f"the transformer of {self.name} does not fit its own config")
        return tensors


@dataclass
class Weights:
    """A transformer: `own` tensors or, where there are none, the base's; and perhaps an adapter on top."""

    base: Base
    config: dict[str, Any]
    own: Tensors
    adapter: Adapter | None

    def tensors(self) -> Tensors:
        return self.own or self.base.tensors()


def add_weights_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_model_flags(parser)
    parser.set_defaults(pretrained_model_name_or_path=None)
    add = parser.add_argument_group("fine-tuned weights", "A run knows its base, so needs no model flags.").add_argument
    add(
        "--weights", required=required, help="a run, a checkpoint, a file, or a Hub id with or without a /path after it"
    )
    add("--use_ema", action="store_true", help="take the EMA weights")
    add("--lora_scale", type=float, default=1.0, help="the adapter's strength, as a factor on the trained one")
    add("--lora_alpha", type=float, help="for a LoRA whose file does not say it, such as NVIDIA's")


def open_weights(args: argparse.Namespace) -> Weights:
    """Maps the files, and checks every name and shape against the base's config."""
    if not math.isfinite(args.lora_scale) or not (args.lora_alpha is None or 0 < args.lora_alpha < math.inf):
        fail("--lora_scale must be a finite number, and --lora_alpha one above 0")
    path = locate_weights(args.weights, args.use_ema) if args.weights is not None else None
    base = _recorded_base(path) if path else Base()
    if args.pretrained_model_name_or_path not in (None, base.name):
        base.name, base.revision = args.pretrained_model_name_or_path, None
    base.revision = args.revision or base.revision
    logger.info(f"Base model: {base.name}" + (f" at {base.revision}" if base.revision else ""))
    weights = Weights(base, base.config(), {}, None)
    shapes = shapes_of(weights.config)
    if path and path.is_dir():
        weights.config, weights.own = _read_json(path / "config.json"), dict(stored_tensors(path))
        _check_fit(weights.own, shapes_of(weights.config), f"{path} does not fit its own config")
    elif path:
        weights.own, weights.adapter = read_file(path, use_ema=args.use_ema, lora_alpha=args.lora_alpha)
    misfit = f"{path} does not fit {base.name} (name its base with --pretrained_model_name_or_path)"
    if weights.own:
        _check_fit(weights.own, shapes, misfit)
    if weights.adapter:
        _check_fit(weights.adapter.tensors, weights.adapter.shapes_for(shapes), misfit)
        weights.adapter = weights.adapter if args.lora_scale == 1 else weights.adapter.scaled(args.lora_scale)
    elif args.lora_scale != 1 or args.lora_alpha or (args.use_ema and not path):
        fail("--lora_scale and --lora_alpha need an adapter in --weights, and --use_ema needs --weights")
    return weights


def empty_transformer(config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return CosmosTransformer3DModel.from_config(config)


def shapes_of(config: dict[str, Any]) -> dict[str, torch.Size]:
    if not config.get("use_crossattn_projection"):
        fail("this is not Cosmos-Predict2.5: the transformer's config has no text projection")
    return {key: tensor.shape for key, tensor in empty_transformer(config).state_dict().items()}


def _check_fit(tensors: Tensors, shapes: dict[str, torch.Size], complaint: str) -> None:
    found = {key: tensor.shape for key, tensor in tensors.items()}
    if wrong := sorted(key for key in found.keys() | shapes.keys() if found.get(key) != shapes.get(key)):
        has, needs = (list(each[wrong[0]]) if wrong[0] in each else "absent" for each in (found, shapes))
        fail(f"{complaint}. {len(wrong)} tensors differ: {wrong[0]} is {has}, and should be {needs}")


def locate_weights(name: str, use_ema: bool) -> Path:
    """A file of weights, or a transformer's folder."""
    path = Path(name) if name and Path(name).exists() else _download(name, use_ema)
    if not path.is_dir():
        return path
    if (path / "ema").is_dir():
        if use_ema:
            return path / "ema" / "transformer"
        logger.info(f"{name} also has EMA weights, which its evaluation used and --use_ema would take")
    found = path if (path / "config.json").is_file() else next(filter(Path.exists, (path / e for e in ENTRIES)), None)
    if found and found.is_dir() and use_ema:
        fail(f"{name} has no separate EMA weights: drop --use_ema")
    if found:
        return found
    if checkpoints := [each for each in path.glob("checkpoint-*") if each.name.partition("-")[2].isdecimal()]:
        newest = max(checkpoints, key=lambda each: int(each.name.partition("-")[2]))
        fail(f"the run in {name} has not finished: name one of its checkpoints, such as {newest}")
    if any(path.glob("*.distcp")) or any(path.glob("model/*.distcp")):
        fail(f"{name} is a sharded checkpoint: make a model.pt of it with NVIDIA's scripts/convert_distcp_to_pt.py")
    fail(f"{name} holds none of {', '.join(ENTRIES)}: name a run, a checkpoint, or the file itself")


def _download(name: str, use_ema: bool) -> Path:
    owner, repo, inside = [*name.split("/", 2), "", ""][:3]
    if not repo or name.startswith((".", "/", "~")) or ".." in inside.split("/") or Path(owner).is_dir():
        fail(f"no weights at {name!r}: pass a run's folder, a checkpoint, a file or a Hub id")
    wanted = ["ema/transformer/*"] if use_ema else ["transformer/*", LORA_FILE, COMFYUI_FILE]
    place = glob.escape(inside.strip("/"))
    patterns = ["README.md", place, *(f"{place}/{each}".lstrip("/") for each in [*wanted, NVIDIA_FILE])]
    with failing_with(f"{name!r} is neither on disk nor to be had from the Hub: check it, or run `hf auth login`."):
        path = Path(hub.snapshot_download(f"{owner}/{repo}", allow_patterns=list(filter(None, patterns)))) / inside
    if not path.exists():
        fail(f"the Hub's {owner}/{repo} has no weights at {inside!r}")
    return path


def _recorded_base(path: Path) -> Base:
    """From the run.json or the model card of the folder that the weights lie in, perhaps under checkpoint-N/ema/."""
    folder = path.absolute().parent
    while re.fullmatch(r"ema|checkpoint-\d+", folder.name):
        folder = folder.parent
    if path.name == LORA_FILE and (folder / "model_index.json").is_file():  # an import that brought its own base
        return Base(str(folder))
    if (folder / "run.json").is_file():
        run = _read_json(folder / "run.json")
        try:
            flags, model = run["flags"], "pretrained_model_name_or_path"
            return Base(
                flags[model], flags["revision"], flags["conditional_frame_timestep"], run["settings"].get(model)
            )
        except (KeyError, TypeError) as error:
            fail(f"{folder / 'run.json'} is damaged ({error!r}): remove it, and pass --pretrained_model_name_or_path")
    return _base_in_card(folder / "README.md") if (folder / "README.md").is_file() else Base()


def _base_in_card(card: Path) -> Base:
    text = card.read_text(encoding="utf-8-sig", errors="replace")
    header = re.match(r"---\n(.*?)\n---\n", text, re.DOTALL)
    try:
        data = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        logger.warning(f"Cannot read the header of {card}, so the base model is not taken from it")
        data = None
    if not header or not isinstance(data, dict):
        return Base()
    name, body = data.get("base_model"), text[header.end() :]
    name = name[0] if isinstance(name, list) and name else name
    revision = re.search(r"revision='([^']+)'", body)
    timestep = re.search(r'"conditional_frame_timestep": (-?\d+(\.\d+)?(e-?\d+)?)', body)
    base = Base(name, revision[1] if revision else None) if isinstance(name, str) else Base()
    base.conditional_frame_timestep = float(timestep[1]) if timestep else None
    return base


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        fail(f"cannot read {path}: {error}")
    if not isinstance(content, dict):
        fail(f"{path} is not a JSON object")
    return content
