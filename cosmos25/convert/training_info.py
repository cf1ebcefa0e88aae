"""What is on record beside trained weights, so that they can be used without the run that made them."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml
from huggingface_hub import ModelCard
from pydantic import JsonValue, TypeAdapter, ValidationError

from cosmos25 import migrations
from cosmos25.data.keys import camera_key
from cosmos25.data.trigger_words import with_trigger_word
from cosmos25.errors import InputError
from cosmos25.model.actions import Normalizer
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, read_json
from cosmos25.records.checkpoint_info import CheckpointInfo
from cosmos25.records.dataset_record import DatasetRecord
from cosmos25.records.run_info import RUN_FILE, RunInfo
from cosmos25.storage.outputs import write_file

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
        return camera_key(self.name)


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
    successes: Normalizer | None = None
    success_column: str | None = None
    datasets: tuple[DatasetRecord, ...] | None = None
    knows_its_episodes: bool = False  # whether `datasets` has all that it was ever trained on
    held_out: tuple[float, ...] | None = None  # the `split_hash` of each name that the last start held out
    flow_shift: float | None = None
    input_modules: list[str] | None = None  # those that an edit added, and that shaped the network's input in training
    trigger_words: list[str] | None = None  # where `trigger_word` joins those of several datasets or adapters
    run_id: str | None = None  # on the Hub: of the run that pushed them

    @property
    def shape(self) -> dict[str, int]:
        """The clips' shape, as far as it is known."""
        sides = {"height": self.height, "width": self.width, "num_frames": self.num_frames}
        return {name: value for name, value in sides.items() if value is not None}

    @property
    def framing_options(self) -> dict:
        """For the functions that read pictures."""
        return {"height": self.height, "width": self.width, "resize": self.framing == "resize" or bool(self.tiles)}

    @property
    def specs(self) -> dict[str, Normalizer]:
        specs = {"actions": self.actions, "states": self.states, "rewards": self.rewards, "successes": self.successes}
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
        for word in reversed(self.each_trigger_word):
            prompt = with_trigger_word(prompt, word)
        return prompt

    @property
    def each_trigger_word(self) -> list[str]:
        return self.trigger_words or list(filter(None, [self.trigger_word]))

    def with_trigger_words(self, words: Iterable[str | None]) -> "TrainingInfo":
        distinct = list(dict.fromkeys(filter(None, words)))
        several = distinct if len(distinct) > 1 else None
        return replace(self, trigger_word=" ".join(distinct) or None, trigger_words=several)

    def public(self) -> "TrainingInfo":
        """A dataset's caption is published only with a world model, which cannot run without it."""
        datasets = tuple(record.public() for record in self.datasets) if self.datasets else None
        return replace(self, caption=self.caption if self.actions else None, datasets=datasets)

    def write(self, folder: Path) -> None:
        write_file(folder / INFO_FILE, self.to_json())

    def to_json(self) -> bytes:
        # Any other flag may be a key or a path.
        numbers: dict = {
            name: value for name, value in (self.trainer_flags or {}).items() if isinstance(value, int | float)
        }
        content = asdict(replace(self, trainer_flags=numbers or None))
        return json.dumps(content, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, folder: Path) -> "TrainingInfo":
        """Of the weights in this folder. Keys from a later version are passed over."""
        path = folder / INFO_FILE
        content = read_json(path) if path.exists() else {}
        run = run_folder_of(folder)
        run_info = RunInfo.load(run)
        settings = run_info.settings if run_info else {}
        with suppress(InputError):
            settings = CheckpointInfo.load(folder).settings
        flags = run_info.flags if run_info else {}
        card = _read_card(run / "README.md")
        content = migrations.upgrade_training_info(content, settings, flags, card, is_final=folder.absolute() == run)
        try:
            return TypeAdapter(cls).validate_json(json.dumps(content), strict=True)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{path} is damaged: its {first['loc'][0]} cannot be read ({first['msg']}). Copy it again from the run"
            ) from error


def weight_entries(folder: Path) -> list[Path]:
    """What a folder has of trained weights and the files that go with them."""
    names = (LORA_FILE, "transformer", "ema", EXTRA_FILE, CAPTION_FILE, INFO_FILE)
    return [folder / name for name in names if (folder / name).exists()]


def run_folder_of(folder: Path) -> Path:
    """Weights may lie under checkpoint-N/ema/."""
    run = folder.absolute()
    while re.fullmatch(r"ema|checkpoint-\d+", run.name):
        run = run.parent
    return run


def recorded_info(path: Path) -> TrainingInfo:
    """Of a file or a folder of weights, with what only their run's folder knows, such as a local base model."""
    info = TrainingInfo.read(path.absolute().parent)
    run = run_folder_of(path.absolute().parent)
    # An import brings a whole pipeline. Its adapter belongs on that, and a world model then needs no other.
    is_import = (run / "model_index.json").is_file() and any(run.glob("vae/*.safetensors"))
    if is_import and (path.name == LORA_FILE or info.actions or not info.base_model):
        return replace(info, base_model=str(run), revision=None, base_fingerprint=None)
    if not (run / RUN_FILE).is_file():
        return info
    run_info = RunInfo.load(run)
    if not run_info or "pretrained_model_name_or_path" not in run_info.flags:
        raise InputError(f"{run / RUN_FILE} is damaged: remove it, and pass --pretrained_model_name_or_path")
    flags = run_info.flags
    if info.trainer_flags:
        info = replace(info, trainer_flags=flags | info.trainer_flags)
    if revision := flags.get("revision"):
        info = replace(info, revision=str(revision))
    return replace(info, base_model=str(flags["pretrained_model_name_or_path"]))


def _read_card(path: Path) -> ModelCard:
    try:
        if path.is_file() and (text := path.read_text(encoding="utf-8-sig", errors="replace")).startswith("---"):
            return ModelCard(text, ignore_metadata_errors=True)
    except (yaml.YAMLError, ValueError):
        logger.warning(f"Cannot read the header of {path}, so the base model is not taken from it")
    return ModelCard("---\n{}\n---\n")
