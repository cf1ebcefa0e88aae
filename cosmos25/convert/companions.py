"""What an export puts beside the weights: how they were trained, their extra weights, a model card and a notice."""

import dataclasses
import filecmp
import logging
import os
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData
from safetensors.torch import save_file

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.loading import Weights
from cosmos25.convert.training_info import CAPTION_FILE, EXTRA_FILE, INFO_FILE, TrainingInfo
from cosmos25.errors import fail

logger = logging.getLogger(__name__)
NOTICE = "Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n"
ELSEWHERE = "pass another --output_dir"


def write_companions(weights: Weights, extra: Tensors, scratch: Path, output_dir: Path) -> None:
    """Into `scratch`, less what `output_dir` already has: a run's own card says more, and may have been edited."""
    info = _public_info(weights)
    info.write(scratch)
    if extra:
        save_file({key: tensor.contiguous() for key, tensor in extra.items()}, scratch / EXTRA_FILE)
    elif (output_dir / EXTRA_FILE).exists() and not (weights.unfrozen or weights.added or weights.embedders):
        fail(f"{output_dir / EXTRA_FILE} belongs to other weights, and would be loaded with these: {ELSEWHERE}")
    if weights.caption_features is not None:
        save_file({"text": weights.caption_features}, scratch / CAPTION_FILE)
    _card(info).save(scratch / "README.md")
    (scratch / "Notice").write_text(NOTICE)
    for file in list(scratch.iterdir()):
        if not os.path.lexists(there := output_dir / file.name):
            continue
        if file.name not in ("README.md", "Notice") and not filecmp.cmp(file, there, shallow=False):
            if extra or info.actions:
                fail(f"{there} is already there, and belongs to other weights: {ELSEWHERE}")
            logger.warning(f"{there} stays, although it describes other weights")
        file.unlink()


def _public_info(weights: Weights) -> TrainingInfo:
    base = weights.base
    is_local = base.name != "miniature" and Path(base.name).exists()
    return dataclasses.replace(
        weights.info,
        base_model=None if is_local else base.name,
        revision=None if is_local else base.revision,
        conditional_frame_timestep=base.conditional_frame_timestep,
    )


def _card(info: TrainingInfo) -> ModelCard:
    data = ModelCardData(
        base_model=None if info.base_model == "miniature" else info.base_model,
        license="other",
        license_name="nvidia-open-model-license",
        license_link="https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license",
    )
    text = f"# A Cosmos-Predict2.5 fine-tune\n\nBuilt on NVIDIA Cosmos. `{INFO_FILE}` says how it was trained."
    return ModelCard(f"---\n{data}\n---\n\n{text}\n")
