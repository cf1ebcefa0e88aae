"""What is on record about a file of weights: the model that it started from, and how it was trained."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from cosmos25.convert.locating import LORA_FILE
from cosmos25.convert.released_records import released_info
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import fail
from cosmos25.model.files import clean_frame_timestep, locate_model, read_json

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Base:
    name: str = "miniature"
    revision: str | None = None
    conditional_frame_timestep: float | None = None
    fingerprint: str | None = None

    @classmethod
    def of(cls, info: TrainingInfo) -> "Base":
        return cls(info.base_model or cls.name, info.revision, info.conditional_frame_timestep, info.base_fingerprint)

    def locate(self, *parts: str) -> Path:
        return locate_model(self.name, self.revision, parts)

    def timestep_of_clean_frames(self) -> float:
        """As trained, or else as the base was: negative means sigma."""
        if self.conditional_frame_timestep is not None:
            return self.conditional_frame_timestep
        timestep, reason = clean_frame_timestep(self.name, self.revision, self.config())
        if reason:
            logger.info(reason)
        return timestep

    def config(self) -> dict[str, Any]:
        return read_json(self.locate() / "transformer" / "config.json")


def recorded_base(path: Path) -> Base:
    return Base.of(recorded_info(path))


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
        return dataclasses.replace(info, base_model=str(run), revision=None, base_fingerprint=None)
    if (run / "run.json").is_file():  # the only file that names a local base
        try:
            flags = read_json(run / "run.json")["flags"]
            name, revision = flags["pretrained_model_name_or_path"], flags["revision"]
        except (KeyError, TypeError) as error:
            fail(f"{run / 'run.json'} is damaged ({error!r}): remove it, and pass --pretrained_model_name_or_path")
        return dataclasses.replace(info, base_model=name, revision=revision or info.revision)
    return info
