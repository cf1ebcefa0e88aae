"""The defaults that depend on the model, on the data, or on the run that is resumed."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cosmos25.cli.run_settings import Settings
from cosmos25.model.files import clean_frame_timestep, read_json
from cosmos25.training.checkpoints.run_record import recorded_settings
from cosmos25.training.clips.blend import epoch_size

logger = logging.getLogger(__name__)
TIMESTEP = "conditional_frame_timestep"
WITH_ACTIONS = {"conditional_frame_probs": [0.0, 1.0, 0.0], TIMESTEP: -1.0, "cfg_dropout": 0.0, "guidance_scale": 1.0}


def steps_between_checkpoints(samples_in_epoch: int, settings: Settings) -> int:
    if not settings.checkpointing_epochs or settings.was_typed("checkpointing_steps"):
        return settings.checkpointing_steps
    return math.ceil(settings.checkpointing_epochs * samples_in_epoch / settings.global_batch_size)


def defaults_for(model_dir: Path, caches: Sequence[Any], settings: Settings) -> dict[str, Any]:
    """New values for flags that were not typed."""
    defaults: dict[str, Any] = {}
    if "actions" in caches[0].manifest:
        defaults = {name: value for name, value in WITH_ACTIONS.items() if not settings.was_typed(name)}
        typed = ", ".join(f"--{name}" for name in WITH_ACTIONS if name not in defaults)
        logger.info(
            "The data has actions, so the defaults are NVIDIA's for them: one clean frame, whose timestep is sigma,"
            " no caption dropout and no guidance" + (f". What you typed wins: {typed}" if typed else "")
        )
    if settings.checkpointing_epochs:
        samples = epoch_size([len(cache.rows) for cache in caches], settings.dataset_probs, settings.stopping_strategy)
        defaults["checkpointing_steps"] = steps_between_checkpoints(samples, settings)
        logger.info(f"A checkpoint is saved every {defaults['checkpointing_steps']:,} steps")
    if settings.was_typed(TIMESTEP):
        return defaults
    if TIMESTEP in (recorded := recorded_settings(settings)):
        return defaults | {TIMESTEP: recorded[TIMESTEP]}
    if TIMESTEP in defaults or settings.conditional_frame_timestep != 0.0001:  # the trainer knew better by the name
        return defaults
    timestep, reason = clean_frame_timestep(*settings.model, read_json(model_dir / "transformer" / "config.json"))
    if reason:
        logger.info(reason)
    return defaults | {TIMESTEP: timestep}
