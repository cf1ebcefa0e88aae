"""What lies beside trained weights, so that they can be used without the run that made them."""

import dataclasses
import json
import re
from pathlib import Path

from cosmos25.errors import fail
from cosmos25.model.actions import ActionSpec
from cosmos25.model.files import CAPTION_FILE, EXTRA_FILE, INFO_FILE, read_json
from cosmos25.storage.outputs import write_file

__all__ = ["BEST_FILE", "CAPTION_FILE", "EXTRA_FILE", "INFO_FILE", "TrainingInfo"]
BEST_FILE = "best.json"  # in a run's folder: {"step": N}


@dataclasses.dataclass(frozen=True)
class TrainingInfo:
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
    actions: ActionSpec | None = None
    action_columns: list | None = None
    framing: str | None = None  # "resize" where frames were stretched to the shape, and not cropped
    distilled: bool | None = None  # needs the few-step sampler

    @property
    def shape(self) -> dict[str, int]:
        """The clips' shape, as far as it is known."""
        sides = {"height": self.height, "width": self.width, "num_frames": self.num_frames}
        return {name: value for name, value in sides.items() if value is not None}

    def with_trigger_word(self, prompt: str) -> str:
        """As the captions were in training."""
        word = " ".join((self.trigger_word or "").split())
        return prompt if re.match(rf"{re.escape(word)}(?!\w)", prompt) else f"{word} {prompt}".strip()

    def write(self, folder: Path) -> None:
        write_file(folder / INFO_FILE, json.dumps(dataclasses.asdict(self), indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "TrainingInfo":
        """Nothing is known of a folder without the file. Keys from a later version are passed over."""
        path = folder / INFO_FILE
        content = read_json(path) if path.exists() else {}
        try:
            if content.get("actions") is not None:
                content["actions"] = ActionSpec.from_json(content["actions"])
        except (KeyError, TypeError, ValueError) as error:
            fail(f"{path} is damaged: its actions cannot be read ({error!r}). Copy it again from the run")
        for field in dataclasses.fields(cls):
            value = content.get(field.name)
            as_float = float(value) if type(value) is int else value
            if not isinstance(value, field.type) and not isinstance(as_float, field.type):  # type: ignore[arg-type]
                fail(f"{path} is damaged: its {field.name} is {value!r}. Copy it again from the run")
        return cls(**{field.name: content.get(field.name) for field in dataclasses.fields(cls)})
