"""What is on record beside trained weights, so that they can be used without the run that made them."""

import json
import logging
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml
from huggingface_hub import ModelCard
from pydantic import JsonValue, TypeAdapter, ValidationError

from cosmos25.errors import InputError
from cosmos25.model.actions import Normalizer
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, read_json
from cosmos25.storage.outputs import write_file

__all__ = ["CAPTION_FILE", "EXTRA_FILE"]
logger = logging.getLogger(__name__)
LORA_FILE = "pytorch_lora_weights.safetensors"
BEST_FILE = "best.json"  # in a run's folder: {"step": N}


@dataclass(frozen=True)
class Camera:
    name: str
    height: int  # of its own pictures
    width: int
    row: int = 0  # its place in a frame of tiles
    column: int = 0

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class TrainingInfo:
    """What is None was not recorded, or does not apply."""

    base_model: str | None = None  # a Hub id or "miniature": a local path is never published
    revision: str | None = None
    base_fingerprint: str | None = None
    conditional_frame_timestep: float | None = None
    step: int | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    trigger_word: str | None = None
    caption: str | None = None  # the only one, perhaps empty; None if there were several
    actions: Normalizer | None = None
    action_columns: list[str] | None = None
    framing: str | None = None  # "resize" where frames were stretched to the shape, and not cropped
    distilled: bool | None = None  # needs the few-step sampler
    cameras: tuple[Camera, ...] | None = None
    context_frames: tuple[int, ...] | None = None  # the numbers of clean frames that a clip could begin with
    extras: dict[str, str] | None = None  # by name: "whole" for a clip's, "array" or "video" for those aligned with it
    extra_names: dict[str, list[str]] | None = None  # of the numbers in a row of an aligned array
    trainer_flags: dict[str, JsonValue] | None = None  # if the prediction needs the code of an edited trainer
    states: Normalizer | None = None
    state_columns: list[str] | None = None
    rewards: Normalizer | None = None
    reward_column: str | None = None
    held_out: tuple[float, ...] | None = None  # each held-out episode's `split_hash`, which does not give its name away
    flow_shift: float | None = None
    input_modules: list[str] | None = None  # those that an edit added, and that shaped the network's input in training

    @property
    def shape(self) -> dict[str, int]:
        """The clips' shape, as far as it is known."""
        sides = {"height": self.height, "width": self.width, "num_frames": self.num_frames}
        return {name: value for name, value in sides.items() if value is not None}

    @property
    def framing_options(self) -> dict:
        """For the functions that read pictures."""
        return {"height": self.height, "width": self.width, "stretch": self.framing == "resize" or bool(self.tiles)}

    @property
    def specs(self) -> dict[str, Normalizer]:
        specs = {"actions": self.actions, "states": self.states, "rewards": self.rewards}
        return {kind: spec for kind, spec in specs.items() if spec}

    @property
    def tiles(self) -> tuple[Camera, ...]:
        """The cameras, if they share a frame. Otherwise a frame is any one of them."""
        cameras = self.cameras or ()
        return cameras if any(camera.row or camera.column for camera in cameras) else ()

    @property
    def contexts(self) -> list[int]:
        """The numbers of frames that a prediction was trained to start from, in rising order."""
        return sorted(filter(None, self.context_frames or ()))

    def describe_inputs(self) -> str:
        """A block of Markdown that is indented, so that users' text stays text."""
        inputs = self.shape | {
            "fps": self.fps,
            "trigger word": self.trigger_word,
            "context frames": self.contexts,
            "cameras": [camera.name for camera in self.cameras or ()],
            **{kind: spec.names for kind, spec in self.specs.items()},
            "extras": self.extras,
        }
        lines = [f"    {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in inputs.items() if value]
        return "\n".join(["Give it the inputs that it was trained on:\n", *lines]) if lines else ""

    def with_trigger_word(self, prompt: str) -> str:
        """As the captions were in training."""
        word = " ".join((self.trigger_word or "").split())
        return prompt if re.match(rf"{re.escape(word)}(?!\w)", prompt) else f"{word} {prompt}".strip()

    def write(self, folder: Path) -> None:
        # Any other flag may be a key or a path.
        numbers: dict = {
            name: value for name, value in (self.trainer_flags or {}).items() if isinstance(value, int | float)
        }
        content = asdict(replace(self, trainer_flags=numbers or None))
        write_file(folder / INFO_FILE, json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "TrainingInfo":
        """Nothing is known of a folder without the file. Keys from a later version are passed over."""
        path = folder / INFO_FILE
        content = read_json(path) if path.exists() else {}
        try:
            return TypeAdapter(cls).validate_json(json.dumps(content), strict=True)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{path} is damaged: its {first['loc'][0]} cannot be read ({first['msg']}). Copy it again from the run"
            ) from error


def recorded_info(path: Path) -> TrainingInfo:
    """Of weights that may lie under checkpoint-N/ema/. Here, `base_model` may be a local folder too."""
    run = folder = path.absolute().parent
    while re.fullmatch(r"ema|checkpoint-\d+", run.name):
        run = run.parent
    info = TrainingInfo.read(folder)
    if info == TrainingInfo():
        info = released_info(folder, run)
    # An import brings a whole pipeline. Its adapter belongs on that, and a world model then needs no other.
    is_import = (run / "model_index.json").is_file() and any(run.glob("vae/*.safetensors"))
    if is_import and (path.name == LORA_FILE or info.actions or not info.base_model):
        return replace(info, base_model=str(run), revision=None, base_fingerprint=None)
    if (run / "run.json").is_file():  # the only file that names a local base
        try:
            flags = read_json(run / "run.json")["flags"]
            name, revision = flags["pretrained_model_name_or_path"], flags["revision"]
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{run / 'run.json'} is damaged ({error!r}): remove it, and pass --pretrained_model_name_or_path"
            ) from error
        if info.trainer_flags:
            info = replace(info, trainer_flags=flags | info.trainer_flags)
        return replace(info, base_model=name, revision=revision or info.revision)
    return info


def released_info(folder: Path, run: Path) -> TrainingInfo:
    """Version 0.1.0 wrote no training_info.json. Its facts are in run.json, in checkpoint.json, or in the card's text.

    `folder` holds the weights, and is `run` or lies within it.
    """
    card = _read_card(run / "README.md")
    sections: dict[str, dict] = {}
    for file in filter(Path.is_file, (run / "run.json", folder / "checkpoint.json")):
        sections |= {key: value for key, value in read_json(file).items() if isinstance(value, dict)}
    settings = sections.get("settings", {})
    flags = sections.get("flags", {})
    base_model = card.data.get("base_model")
    base_model = base_model[0] if isinstance(base_model, list) and base_model else base_model

    def in_card(pattern: str) -> str | None:
        return next(iter(re.findall(pattern, card.text, re.MULTILINE)), None)

    fingerprint = in_card(r'"pretrained_model_name_or_path": "([0-9a-f]{32})"')
    timestep = in_card(r'"conditional_frame_timestep": (-?\d+(?:\.\d+)?(?:e-?\d+)?)')
    steps = in_card(r'^  "steps": (\d+)') if folder == run else None
    return TrainingInfo(
        base_model=base_model if isinstance(base_model, str) else None,
        revision=in_card(r"revision='([^']+)'"),
        base_fingerprint=settings.get("pretrained_model_name_or_path", fingerprint),
        conditional_frame_timestep=settings.get("conditional_frame_timestep", timestep and float(timestep)),
        step=int(steps) if steps else None,
        **{name: flags.get(name) for name in ("height", "width", "num_frames", "trigger_word")},
    )


def _read_card(path: Path) -> ModelCard:
    try:
        if path.is_file() and (text := path.read_text(encoding="utf-8-sig", errors="replace")).startswith("---"):
            return ModelCard(text, ignore_metadata_errors=True)
    except (yaml.YAMLError, ValueError):
        logger.warning(f"Cannot read the header of {path}, so the base model is not taken from it")
    return ModelCard("---\n{}\n---\n")
