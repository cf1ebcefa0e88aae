"""The model that a fine-tune started from, as its run.json or its model card records it."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cosmos25.convert.locating import LORA_FILE
from cosmos25.errors import fail
from cosmos25.model.files import clean_frame_timestep, locate_model, read_json

logger = logging.getLogger(__name__)


@dataclass
class Base:
    name: str = "miniature"
    revision: str | None = None
    conditional_frame_timestep: float | None = None
    fingerprint: str | None = None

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
    """From the run.json or the model card of the folder that the weights lie in, perhaps under checkpoint-N/ema/."""
    folder = path.absolute().parent
    while re.fullmatch(r"ema|checkpoint-\d+", folder.name):
        folder = folder.parent
    if path.name == LORA_FILE and (folder / "model_index.json").is_file():  # an import that brought its own base
        return Base(str(folder))
    if (folder / "run.json").is_file():
        run = read_json(folder / "run.json")
        try:
            flags, model = run["flags"], "pretrained_model_name_or_path"
            return Base(
                flags[model], flags["revision"], flags["conditional_frame_timestep"], run["settings"].get(model)
            )
        except (KeyError, TypeError) as error:
            fail(f"{folder / 'run.json'} is damaged ({error!r}): remove it, and pass --pretrained_model_name_or_path")
    base = _base_in_card(folder / "README.md") if (folder / "README.md").is_file() else Base()
    if (checkpoint := path.with_name("checkpoint.json")).is_file():  # copied out of its run
        settings = read_json(checkpoint).get("settings", {})
        base.fingerprint = settings.get("pretrained_model_name_or_path")
        base.conditional_frame_timestep = settings.get("conditional_frame_timestep")
    return base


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
    fingerprint = re.search(r'"pretrained_model_name_or_path": "([0-9a-f]{32})"', body)
    base.fingerprint = fingerprint[1] if fingerprint else None
    return base
