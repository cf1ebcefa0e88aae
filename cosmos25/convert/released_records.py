"""Version 0.1.0 wrote no training_info.json. Its facts are in run.json, in checkpoint.json, or in the card's text."""

import json
import logging
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.model.files import read_json

logger = logging.getLogger(__name__)


def released_info(folder: Path, run: Path) -> TrainingInfo:
    """Of the weights in `folder`, which is `run` or lies within it."""
    card = _read_card(run / "README.md")
    records = [read_json(file) for file in (run / "run.json", folder / "checkpoint.json") if file.is_file()]
    settings = _section(records, "settings")
    flags = _section(records, "flags")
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


def released_best_step(run: Path) -> int | None:
    """From metrics.jsonl, for a run without a best.json. Of equal losses, the earliest."""
    losses = []
    for line in (run / "metrics.jsonl").read_bytes().splitlines() if (run / "metrics.jsonl").is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a training step, or a line that a kill cut short
            row = json.loads(line)
            if row["step"] and math.isfinite(row["eval_loss"]):
                losses.append((row["eval_loss"], row["step"]))
    return min(losses)[1] if losses else None


def _section(records: list[dict[str, Any]], key: str) -> dict[str, Any]:
    """From the last record that has it."""
    return next((record[key] for record in reversed(records) if isinstance(record.get(key), dict)), {})


def _read_card(path: Path) -> ModelCard:
    try:
        if path.is_file() and (text := path.read_text(encoding="utf-8-sig", errors="replace")).startswith("---"):
            return ModelCard(text, ignore_metadata_errors=True)
    except (yaml.YAMLError, ValueError):
        logger.warning(f"Cannot read the header of {path}, so the base model is not taken from it")
    return ModelCard("---\n{}\n---\n")
