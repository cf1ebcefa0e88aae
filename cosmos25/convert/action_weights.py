"""What a world model's weights need beyond the stock transformer's: its embedders, and the scale of its actions."""

import dataclasses
import logging
from pathlib import Path
from typing import TypeVar

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import fail
from cosmos25.model.actions import BRIDGE_SCALE, EMBEDDERS, ActionSpec
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.files import INFO_FILE, SIGMA

logger = logging.getLogger(__name__)
NVIDIA_RECIPE = TrainingInfo(
    conditional_frame_timestep=SIGMA, height=256, width=320, num_frames=13, fps=5, caption="", framing="resize"
)
Value = TypeVar("Value")
FLATTENED_INPUTS = 12 * len(BRIDGE_SCALE)


def embedders_in(tensors: dict[str, Value]) -> dict[str, Value]:
    return {key: tensor for key, tensor in tensors.items() if key.startswith(EMBEDDERS)}


def with_nvidias_recipe(info: TrainingInfo, embedders: Tensors, path: Path) -> TrainingInfo:
    """NVIDIA's checkpoints hold only tensors, so all that tells one from another is the width of the first layer."""
    first_layer = embedders.get(f"{EMBEDDERS[0]}.fc1.weight")
    inputs = first_layer.shape[-1] if first_layer is not None and first_layer.ndim else 0
    if inputs == FLATTENED_INPUTS or inputs % FRAMES_PER_LATENT:
        fail(
            f"{path} is of the flattened variant in NVIDIA's tutorial, which embeds all of a clip's actions at once."
            " Only the per-frame variant is supported, such as robot/action-cond. If it is an export of this"
            f" project's, put its {INFO_FILE} beside it"
        )
    if not inputs:
        fail(f"{path} is damaged: it has part of an action embedder, without {EMBEDDERS[0]}.fc1.weight")
    size = inputs // FRAMES_PER_LATENT
    is_bridge = size == len(BRIDGE_SCALE)
    scale = "Bridge's scale" if is_bridge else "no scale, so pass them as the network received them in training"
    logger.warning(
        f"{path.name} has no {INFO_FILE} beside it, so NVIDIA's recipe is assumed: 13 frames of 256x320, an empty"
        f" caption, and actions of {size} numbers with {scale}"
    )
    return dataclasses.replace(
        NVIDIA_RECIPE,
        base_model=info.base_model,
        revision=info.revision,
        actions=ActionSpec.from_scale(BRIDGE_SCALE if is_bridge else [1.0] * size),
    )
